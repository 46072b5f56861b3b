"""A probe's result as it is stored, and reading back what a run or a series has stored."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeGuard, cast

import numpy as np

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import UserError
from syntaxjax.probes.base import Headline, Probe
from syntaxjax.probes.results import Z_95, Result, wilson_interval
from syntaxjax.runs.loading import Model, ModelLike, stored_weights_id
from syntaxjax.runs.run import Run
from syntaxjax.runs.series import open_run
from syntaxjax.storage.migrations.results import earlier_lines, earlier_request, upgrade_line
from syntaxjax.storage.paths import location
from syntaxjax.storage.records import digest_of, plain, read_records, read_versioned
from syntaxjax.storage.results import REQUEST, REQUEST_VERSION, RESULTS, Inputs, LastMeasured
from syntaxjax.training.logs import METRICS

#: The folder of a run, or of a series of exports, that holds its results.
PROBES = "probes"
#: Marks the results of a series that is not a run.
SERIES_RECORD, SERIES_VERSION = "series.json", 1
#: The keys of a line that say what the rest of it is.
METADATA_KEYS = ("probe", "series", "inputs", "headline")
#: The held-out loss has a curve as a probe does, under a name that no probe can have.
HELD_OUT_LOSS = "held-out loss"
LOSS_HEADLINE = Headline(
    key="dev_cross_entropy",
    label="Held-out cross-entropy (nats)",
    control="",
    control_label="Token frequencies alone",
    onset="alternative_strategy",
)


@dataclasses.dataclass(frozen=True)
class ProbeRecord:
    """One probe's result on one model.

    The probe's declarations are stored with it, so that a report needs none of the probe's code.
    `Probe` says what those mean.
    """

    step: int | None
    series: str  # equal for results that differ in their weights alone
    inputs: Inputs
    values: Result  # what the probe returned
    headline: Headline | None = None
    further_headlines: Sequence[Headline] = ()
    comparable: Sequence[str] = ()
    may_differ: Sequence[str] = ()
    has_verdict: bool = True
    rank: int = 0
    untrained: str | None = None  # identifies the model of its `untrained_*` values

    @property
    def probe(self) -> str:
        return self.inputs.probe

    def with_headline(self, key: str) -> Self | None:
        """As if the headline of this key were its first. None if it does not have that one."""
        if self.headline and key in ("", self.headline.key):
            return self
        headline = next((x for x in self.further_headlines if x.key == key), None)
        if not headline or key not in self.values:
            return None
        label = headline.label or f"{self.probe}: {key}".replace("_", " ")
        noise = {name: self.values.get(f"{key}_{name}") for name in ("interval", "jackknife")}
        headline = headline._replace(label=label)
        return dataclasses.replace(self, headline=headline, values=self.values | noise)

    @property
    def score(self) -> float | None:
        """The headline, scaled as tables and figures show it."""
        return self._scaled(self.headline.key) if self.headline else None

    @property
    def control_score(self) -> float | None:
        return self._scaled(self.headline.control_key) if self.headline else None

    @property
    def jackknife(self) -> list[float]:
        """The score with each group of items left out."""
        scale = self.headline.scale if self.headline else 1
        return scaled_jackknife(self.values.get("jackknife"), scale)

    @property
    def items(self) -> str:
        """What the score is over, such as `6,700 pairs`; empty if the result does not say."""
        for key in (self.headline.trials if self.headline else "", "pairs", "sentences", "items"):
            if isinstance(count := self.values.get(key), int):
                return f"{count:,} {key.replace('_', ' ')}"
        return ""

    @property
    def resolution(self) -> float:
        """What one item adds to the score, if that is a share of items; otherwise 0."""
        trials = self.values.get(self.headline.trials) if self.headline else None
        return self.headline.scale / trials if self.headline and trials else 0.0

    @property
    def standard_error(self) -> float | None:
        """The score's, from the choice of items, if its `interval` or its `trials` tell."""
        if not self.headline or self.score is None:
            return None
        interval, trials = self.values.get("interval"), self.values.get(self.headline.trials)
        if not (_all_numbers(interval) and len(interval) == 2):
            share = self.values[self.headline.key]
            interval = wilson_interval(share, trials) if trials and 0 <= share <= 1 else None
        return self.headline.scale * (interval[1] - interval[0]) / 2 / Z_95 if interval else None

    def _scaled(self, key: str) -> float | None:
        value = self.values.get(key)
        return None if value is None or not self.headline else self.headline.scale * value

    @property
    def is_final(self) -> bool:
        """A table's results are measured with their controls. A curve's control is its step 0."""
        return self.inputs.settings.get("control", False)

    def as_line(self) -> Result:
        """The form that files hold and `track` returns, with the values beside the metadata."""
        inputs = self.inputs._asdict() | ({"untrained": self.untrained} if self.untrained else {})
        line: Result = {"step": self.step, "probe": self.probe, "series": self.series}
        line["inputs"] = inputs
        if self.headline:
            line["headline"] = self.headline._asdict() | declarations(self)
            if further := line["headline"].pop("further_headlines"):
                line["headline"]["further_headlines"] = [x._asdict() for x in further]
        return plain(line | self.values)


def scaled_jackknife(values: object, scale: int) -> list[float]:
    """Empty unless all the values are defined."""
    return [scale * value for value in values] if _all_numbers(values) else []


def _all_numbers(values: object) -> TypeGuard[list[float]]:
    return isinstance(values, list) and all(isinstance(value, int | float) for value in values)


def declarations(source: Probe | ProbeRecord) -> Result:
    """What a result keeps of its probe's attributes, besides the headline."""
    names = ("further_headlines", "comparable", "may_differ", "has_verdict", "rank")
    return {name: getattr(source, name) for name in names}


def differences(
    mine: Result, theirs: Result, keys: Iterable[str], word: str = "against"
) -> list[str]:
    """For each key in which two results differ, a phrase such as `words: 214, against 2168`."""
    return [
        f"{key.replace('_', ' ')}: {mine.get(key, 'unset')}, {word} {theirs.get(key, 'unset')}"
        for key in keys
        if mine.get(key) != theirs.get(key)
    ]


def _shipped_headline(name: str) -> Result | None:
    shipped = Catalogue()
    probe = shipped.find(Probe, name)() if name in shipped.names(Probe) else None
    if not (probe and probe.headline):
        return None
    return probe.headline._asdict() | declarations(probe) | {"further_headlines": []}


def parse_lines(lines: Iterable[Result], run: Run | None = None) -> list[ProbeRecord]:
    """The reverse of `as_line`. `run` is the one that they were measured on, if any."""
    hashes = functools.cache(lambda: dataset_hashes(run) if run else {})
    records = []
    for stored in lines:
        line = upgrade_line(stored, _shipped_headline, hashes)
        inputs, declared = dict(line["inputs"]), dict(line["headline"] or {})
        if declared:
            fields = {name: declared.pop(name) for name in Headline._fields}
            declared["headline"] = Headline(**fields)
            further = declared.get("further_headlines", ())
            declared["further_headlines"] = [Headline(**fields) for fields in further]
        declared["untrained"] = inputs.pop("untrained", None)
        values = {key: line[key] for key in line if key not in ("step", *METADATA_KEYS)}
        record = ProbeRecord(line["step"], line["series"], Inputs(**inputs), values, **declared)
        records.append(record)
    return records


def read_results(folder: Path, run: Run | None = None) -> list[ProbeRecord]:
    """All that a store holds, oldest first."""
    return parse_lines([*earlier_lines(folder), *read_records(folder / RESULTS)], run)


def last_measured(run: Run) -> LastMeasured | None:
    """What the last study or report asked of the run."""
    folder = run.path / PROBES
    if (folder / REQUEST).is_file():
        return cast(LastMeasured, read_versioned(folder / REQUEST, REQUEST_VERSION))
    return earlier_request(folder, lambda line: parse_lines([line], run)[0].series)


def dataset_hashes(run: Run) -> dict[str, str]:
    """By kind of data, hashes of the run's held-out `text` and `treebank`, and of its `counts`.

    They are remembered once the run has been measured. Before that they need the dataset, and
    without it the result is empty.
    """
    file = run.path / PROBES / REQUEST
    if file.is_file() and (remembered := read_versioned(file, REQUEST_VERSION)["dataset"]):
        return remembered
    try:
        dataset = run.dataset()
    except UserError:
        return {}
    key = digest_of(dataset.manifest)
    if key not in _hashes_by_manifest:
        _hashes_by_manifest[key] = dataset.hashes()
    return _hashes_by_manifest[key]


_hashes_by_manifest: dict[str, dict[str, str]] = {}


class History(NamedTuple):
    """What was logged and measured over the steps of a run, or of a published series."""

    log: list[dict[str, float]]  # the training and held-out lines
    points: list[ProbeRecord]  # of all curves, that of the held-out loss included

    @classmethod
    def of(cls, log: list[dict[str, float]], records: Iterable[ProbeRecord]) -> Self:
        inputs = Inputs(weights=None, data={}, probe=HELD_OUT_LOSS, settings={})
        losses = []
        for line in log:
            if LOSS_HEADLINE.key in line:
                series = str(line.get("dev_targets"))  # other held-out text has another count
                losses.append(ProbeRecord(int(line["step"]), series, inputs, line, LOSS_HEADLINE))
        return cls(log, losses + [record for record in records if not record.is_final])

    def curves(self, probe: str) -> dict[str, dict[int, ProbeRecord]]:
        """The probe's points by series and by step. Only one series makes one curve."""
        curves: dict[str, dict[int, ProbeRecord]] = collections.defaultdict(dict)
        for point in self.points:
            if point.probe == probe and point.score is not None and point.step is not None:
                curves[point.series][point.step] = point
        return curves


def run_history(run: Run, until: float = np.inf) -> History:
    """Its log and its store, without what was measured on weights that were since made again."""
    lines = [line for line in read_records(run.path / METRICS) if line["step"] <= until]
    records = parse_lines([line for line in lines if "probe" in line], run)
    saved, weights_at = run.steps, functools.cache(functools.partial(stored_weights_id, run))
    for record in read_results(run.path / PROBES, run):
        if record.is_final or record.step is None or record.step > until:
            continue
        weights = record.inputs.weights
        if weights is None or record.step not in saved or weights == weights_at(record.step):
            records.append(record)
    return History.of([line for line in lines if "probe" not in line], records)


def history_of(model: ModelLike) -> tuple[Path, History]:
    """The folder and the history of a run, or of a published series that `track` has measured."""
    path = location(model.name if isinstance(model, Model) else model)
    for folder in (path, path / PROBES):
        if (folder / SERIES_RECORD).is_file():
            weights = read_versioned(folder / SERIES_RECORD, SERIES_VERSION)["weights"]
            records = read_results(folder)
            current = [r for r in records if weights.get(str(r.step)) == r.inputs.weights]
            return folder, History.of([], current)
    run = open_run(model)
    history, last = run_history(run), last_measured(run)
    outdated = last["outdated"] if last else []  # the curves that its last report left out
    points = [point for point in history.points if point.series not in outdated]
    return run.path, history._replace(points=points)
