"""The tidy table that a report is made from: one row for each measure, arm and seed."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas

from syntaxjax.evaluation.final import MeasuredRun
from syntaxjax.probes.records import HELD_OUT_LOSS, LOSS_HEADLINE, dataset_hashes, scaled_jackknife
from syntaxjax.probes.results import ratio_jackknife
from syntaxjax.reports.arms import Comparison
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import digest_of, read_json
from syntaxjax.training.logs import HELD_OUT_GROUPS


@dataclasses.dataclass(frozen=True)
class Measure:
    key: str  # for the names of files; a probe's is its name
    name: str
    control_label: str = ""
    digits: int = 1


LOSS = Measure("loss", LOSS_HEADLINE.label, control_label="Token frequencies alone", digits=3)


class TidyRow(NamedTuple):
    """The table's columns."""

    measure: Measure
    arm: str
    seed: int
    value: float | None  # scaled as it is shown; None if it is undefined
    basis: str  # equal for values that were measured alike, which alone are compared
    control: float | None = None
    partial: str = ""  # says so if the value is of a part of a suite
    settings: Mapping[str, object] = {}  # those in which two arms may differ
    jackknife: Sequence[float] = ()  # these three are as in `ProbeRecord`
    standard_error: float | None = None
    resolution: float = 0.0


def tidy_table(comparison: Comparison) -> pandas.DataFrame:
    """Its measures are in the report's order: fine-tuning, the held-out loss, and the probes."""
    runs = [(arm.name, measured) for arm, measured in comparison.runs()]
    rows = [*_tuned_rows(runs), *_loss_rows(runs), *_probe_rows(runs)]
    defined = {row.measure for row in rows if row.value is not None}
    table = pandas.DataFrame([x for x in rows if x.measure in defined], columns=TidyRow._fields)
    return table.astype({"value": float, "control": float, "standard_error": float})


def _tuned_rows(runs: list[tuple[str, MeasuredRun]]) -> Iterator[TidyRow]:
    metrics = {task: tuned["metric"] for _, run in runs for task, tuned in run.tuned.items()}
    for task, metric in metrics.items():
        key = "tuned_" + re.sub(r"[^\w-]", "_", task)
        measure = Measure(key, f"Fine-tuned on {task}: {metric.replace('_', ' ')} (%)")
        for arm, measured in runs:
            if tuned := measured.tuned.get(task):
                basis = digest_of([tuned["metric"], tuned["series"]])
                score = None if tuned["score"] is None else 100 * tuned["score"]
                jackknife = scaled_jackknife(tuned.get("jackknife"), scale=100)
                yield TidyRow(measure, arm, measured.seed, score, basis, jackknife=jackknife)


def _loss_rows(runs: list[tuple[str, MeasuredRun]]) -> Iterator[TidyRow]:
    for arm, measured in runs:
        run, points = measured.run, measured.history.points
        losses = [p for p in points if (p.probe, p.step) == (HELD_OUT_LOSS, measured.step)]
        if not losses:
            continue
        objective = run.component_record("objective")
        keys = ["data.context", "data.sequence_length", *objective["target_keys"]]
        keys += ["data.short_length"] if run.values["data.short_epochs"] else []
        targets = [objective["name"], objective["source"], *map(run.values.get, keys)]
        basis = digest_of([held_out_id(measured), targets, losses[-1].series])
        loss = losses[-1].score
        jackknife = _loss_jackknife(run, loss)
        yield TidyRow(LOSS, arm, measured.seed, loss, basis, run.unigram_loss, jackknife=jackknife)


def _loss_jackknife(run: Run, loss: float | None) -> list[float]:
    """Over groups of held-out rows, if the run has stored those of this very loss."""
    file = run.path / HELD_OUT_GROUPS
    if loss is None or not file.is_file():
        return []
    groups = read_json(file)
    totals, counts = np.array(groups["totals"], float), np.array(groups["counts"], float)
    is_of_this_loss = np.isclose(totals.sum() / counts.sum(), loss, rtol=1e-4)
    return ratio_jackknife(totals, counts) if is_of_this_loss else []


def held_out_id(measured: MeasuredRun) -> str:
    """Equal for runs whose held-out losses are of the same text, in the same tokens."""
    run = measured.run
    whole = run.record["dataset"]["fingerprint"]
    if run.writes_text:  # its held-out examples are drawn from the whole dataset
        return whole
    may_read_trees = run.component_record("objective")["source"]  # as a user's objective can
    return dataset_hashes(run).get("treebank" if may_read_trees else "text", whole)


def _probe_rows(runs: list[tuple[str, MeasuredRun]]) -> Iterator[TidyRow]:
    latest = {name: record for _, run in runs for name, record in run.results.items()}
    for example in sorted(latest.values(), key=lambda record: record.rank):
        if not (headline := example.headline) or not example.has_verdict:
            continue
        measure = Measure(example.probe, headline.label, headline.control_label, headline.digits)
        for arm, measured in runs:
            record = measured.results.get(example.probe)
            if record is None:
                continue
            # A model with a decoder reads another frame, and has learnt another kind of task.
            counts = [record.values.get(key) for key in record.comparable]
            yield TidyRow(
                measure,
                arm,
                measured.seed,
                record.score,
                basis=digest_of([record.series, measured.run.writes_text, counts]),
                control=record.control_score,
                partial=record.values.get("partial", ""),
                settings={key: record.values.get(key) for key in record.may_differ},
                jackknife=record.jackknife,
                standard_error=record.standard_error,
                resolution=record.resolution,
            )
