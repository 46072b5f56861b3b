"""Probes over time: during training, or afterwards over a run's checkpoints."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from syntaxjax.components.catalogue import Catalogue, References
from syntaxjax.components.probe import DATA_KINDS, Probe
from syntaxjax.components.user_code import code_as_loaded
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers.pairs import PairData, PairFiles
from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.probes.measurement import Measurement
from syntaxjax.probes.measuring.results import Result
from syntaxjax.probes.measuring.text import content_hash
from syntaxjax.runs.folder.run import Run, find_run
from syntaxjax.runs.models import Model, ModelLike, load_checkpoint, stored_weights_id
from syntaxjax.storage.locks import exclusive
from syntaxjax.storage.records import read_records
from syntaxjax.storage.results import Results
from syntaxjax.training.metrics_log import METRICS

log = logging.getLogger(__name__)

TRACKED = Path("probes/results.jsonl")


class ProbeData(NamedTuple):
    """What a user has named. Text, trees and counts default to the run's own."""

    pairs: PairData | None = None
    treebank: TextData | None = None
    text: TextData | None = None
    counts: TextData | None = None
    encoding: str = "utf-8"
    order: str | None = None
    columns: Sequence[str] = ()


def probe_names(names: str | Sequence[str]) -> list[str]:
    """They may be separated by commas."""
    return (names if isinstance(names, str) else ",".join(names)).replace(",", " ").split()


def trackable(catalogue: Catalogue) -> dict[str, Probe]:
    return {each.name: each() for each in catalogue.all(Probe) if "track" in each.commands}


def tracked_measurements(
    names: str | Sequence[str],
    catalogue: Catalogue,
    data: ProbeData,
    limits: tuple[int | None, int | None],
    dataset: Dataset | None,
    is_pretrained: bool,
) -> list[Measurement]:
    """`limits` are of sentences, and of each paradigm's pairs. Step 0 is the control of a series.

    `all` leaves out the probes that have no data to read.
    """
    require_positive(limit=limits[0])
    probes, listed = trackable(catalogue), probe_names(names)
    named = {kind: each for kind in DATA_KINDS if is_named(each := getattr(data, kind))}
    held_out = dataset.dev.counts if dataset else {"arcs": 0, "tokens": 0}
    own = {"treebank": held_out["arcs"], "text": held_out["tokens"], "counts": not is_pretrained}
    lacking = [kind for kind in DATA_KINDS if kind not in named and not own.get(kind)]
    if listed == ["all"]:
        listed = [name for name, probe in probes.items() if not {*lacking} & {*probe.needs}]
        if left_out := [name for name in probes if name not in listed]:
            log.info("Leaving out %s: no %s.", ", ".join(left_out), " or ".join(lacking))
    if not listed:
        raise UserError(f"Name some probes, or all: {', '.join(probes)}.")
    for name in listed:
        require_choice("A probe", name, probes, "Name the file of one of your own in components.")
        if absent := [kind for kind in probes[name].needs if kind in lacking]:
            raise UserError(
                f"The probe {name} needs data. Name it with --{absent[0]} or probes.{absent[0]}."
            )

    chosen = [probes[name] for name in dict.fromkeys(listed)]
    needed = {"counts", *(kind for probe in chosen for kind in probe.needs)}
    named = {kind: each for kind, each in named.items() if kind in needed}
    hashes = {kind: content_hash(named[kind], data.encoding) for kind in named.keys() - {"pairs"}}
    if "pairs" in named:
        named["pairs"] = PairFiles(
            named["pairs"], limits[1], data.encoding, data.order, data.columns
        )
        hashes["pairs"] = named["pairs"].hash
    options = [
        {"limit": limits[1] if "pairs" in probe.needs else limits[0], "encoding": data.encoding}
        for probe in chosen
    ]
    return [Measurement(*each, named, hashes) for each in zip(chosen, options, strict=True)]


def open_run(model: ModelLike, components: References = ()) -> Run:
    name = model.name if isinstance(model, Model) else model
    found = find_run(str(name), components)
    if not found or found[1] is not None:
        raise UserError(f"{name} is not a run. Name the --workdir of `syntaxjax train`.")
    return found[0]


def run_history(run: Run) -> list[dict[str, Any]]:
    """Its log, and what `track` measured, except on weights that have since been made again."""
    saved, weights = run.steps, functools.cache(functools.partial(stored_weights_id, run))
    return read_records(run.path / METRICS) + [
        record
        for record in read_records(run.path / TRACKED)
        if "inputs" not in record
        or record["step"] not in saved
        or record["inputs"]["weights"] == weights(record["step"])
    ]


def track(
    model: ModelLike,
    probes: str | Sequence[str] = "all",
    *,
    pairs: PairData | None = None,
    treebank: TextData | None = None,
    text: TextData | None = None,
    counts: TextData | None = None,
    limit: int | None = 200,
    encoding: str = "utf-8",
    order: str | None = None,
    columns: Sequence[str] = (),
    components: References = (),
) -> list[Result]:
    """Runs probes on each checkpoint of a run, and returns their results in the order of steps.

    Results are kept in RUN/probes/results.jsonl. What is there for the same weights, data and
    settings is not measured again.

    Args:
        model: A run's folder.
        probes: Their names, or `all`.
        pairs: Minimal pairs, for the probes that need them.
        treebank: Trees; by default the run's held-out ones.
        text: Text; by default the run's held-out text.
        counts: A corpus to count tokens in; by default the run's training text.
        limit: Sentences, and pairs of each paradigm; None is all.
        encoding: The encoding of the input files.
        order: `good_first` or `bad_first`, for pairs that do not say which sentence is which.
        columns: The good and the bad column, and any paradigm's, if they have unusual names.
        components: Files of your own probes, and of any family or objective that the run needs.
    """
    run, dataset = open_run(model, components), None
    try:
        dataset = run.dataset()
    except UserError:
        log.info("The run's dataset has moved, so its held-out text is not available.")
    data = ProbeData(pairs, treebank, text, counts, encoding, order, columns)
    is_pretrained = bool(run.values["model.pretrained"])
    wanted = tracked_measurements(
        probes, run.catalogue, data, (limit, limit), dataset, is_pretrained
    )
    found = []
    with exclusive((run.path / TRACKED).parent), code_as_loaded():
        results = Results(run.path / TRACKED)
        for step in run.steps:
            weights = stored_weights_id(run, step)
            stored = [results.find(step, each.inputs(run, weights)) for each in wanted]
            missing = [each.probe.name for each, old in zip(wanted, stored, strict=True) if not old]
            log.info("Step %d: %s", step, ", ".join(missing) or "already measured")
            checkpoint = load_checkpoint(run, step) if missing else None
            for measurement, old in zip(wanted, stored, strict=True):
                found.append(old or results.add(measurement(cast(Model, checkpoint))))
    return found
