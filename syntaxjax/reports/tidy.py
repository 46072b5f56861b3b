"""The tidy table that a report is made from: one row for each measure, arm and seed."""

import dataclasses
from collections.abc import Iterator

import pandas

from syntaxjax.evaluation.measures import FINETUNE, Measure, Score, measures_of
from syntaxjax.probes.plots import file_names
from syntaxjax.probes.records import HELD_OUT_LOSS
from syntaxjax.reports.arms import Comparison


@dataclasses.dataclass(frozen=True)
class ReportedMeasure:
    definition: Measure
    name: str  # its label; no other measure has the same
    file_name: str
    control_label: str = ""  # that of its floor
    digits: int = 1
    is_primary: bool = False

    @property
    def is_share_of_seeds(self) -> bool:
        return self.definition.threshold is not None

    @property
    def better(self) -> str:
        """More seeds that succeed are better, even if success is a low value."""
        return "higher" if self.is_share_of_seeds else self.definition.better


def tidy_table(comparison: Comparison) -> pandas.DataFrame:
    """Its columns are `measure`, `arm`, `seed` and the fields of `Score`.

    A measure that is undefined in every run has no rows.
    """
    distinct: dict[Measure, Measure] = {}
    for definition in _in_order(comparison):
        distinct.setdefault(definition.quantity, definition)
    stems = file_names(definition.file_name for definition in distinct.values())
    rows, names = [], set()
    for definition, stem in zip(distinct.values(), stems, strict=True):
        of_runs = ((arm.name, run.seed, definition.score(run)) for arm, run in comparison.runs())
        scores = [(arm, seed, score) for arm, seed, score in of_runs if score]
        if all(score.value is None for *_, score in scores):
            continue
        headline = scores[-1][2].headline
        name = f"{headline.label} [{stem}]" if headline.label in names else headline.label
        names.add(name)
        is_primary = definition is comparison.primary
        measure = ReportedMeasure(
            definition, name, stem, headline.control_label, headline.digits, is_primary
        )
        rows += [(measure, arm, seed, *score) for arm, seed, score in scores]
    table = pandas.DataFrame(rows, columns=["measure", "arm", "seed", *Score._fields])
    return table.astype({"value": float, "control": float, "standard_error": float})


def _in_order(comparison: Comparison) -> Iterator[Measure]:
    """The primary measure, other named ones, fine-tuning, the held-out loss, and the probes."""
    runs = [measured for _, measured in comparison.runs()]
    yield from comparison.named_measures
    yield from (Measure(FINETUNE + task) for measured in runs for task in measured.tuned)
    yield Measure(HELD_OUT_LOSS)
    records = [record for measured in runs for record in measured.results.values()]
    for record in sorted(records, key=lambda record: record.rank):
        yield from measures_of(record) if record.has_verdict else ()
