"""A measure: what a design names, so that its arms are tuned or compared on it."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.keys import Config
from syntaxjax.errors import UserError, abridged, require_choice, require_positive, suggestion
from syntaxjax.evaluation.final import MeasuredRun
from syntaxjax.evaluation.request import Request, probe_names
from syntaxjax.probes.base import DIRECTIONS, Headline, Probe
from syntaxjax.probes.records import (
    HELD_OUT_LOSS,
    History,
    ProbeRecord,
    dataset_hashes,
    scaled_jackknife,
)
from syntaxjax.probes.results import NOT_COMPARABLE, ratio_jackknife
from syntaxjax.runs.run import Run
from syntaxjax.runs.train import scheduled_steps
from syntaxjax.storage.records import digest_of, plain, read_json
from syntaxjax.training.logs import HELD_OUT_GROUPS

#: A name, or a dictionary of the fields of `Measure`.
MeasureLike: TypeAlias = "str | Mapping[str, Any] | Measure"
FINETUNE = "finetune."
_TYPES: dict[str, tuple[Any, str]] = {
    "name": (str, "text"),
    "only": (list | tuple | str, "a list of names"),
    "last": (int, "a whole number"),
    "threshold": (int | float | None, "a number"),
    "difference": (int | float | None, "a number"),
    "label": (str, "text"),
    "better": (str, "text"),
}


class Score(NamedTuple):
    """A measure on one run."""

    headline: Headline  # its label, its digits and its floor's label
    value: float | None  # scaled as it is shown; None if it is undefined
    basis: str  # equal for values that were measured alike, which alone are compared
    control: float | None = None  # the floor
    items: str = ""  # such as `6,700 pairs`
    partial: str = ""  # says so if the value is of a part of a suite
    settings: Mapping[str, object] = {}  # those in which two arms may differ
    jackknife: Sequence[float] = ()  # these three are as in `ProbeRecord`
    standard_error: float | None = None
    resolution: float = 0.0
    has_verdict: bool = True  # False if the text was not in the model's word order


@dataclasses.dataclass(frozen=True)
class Measure:
    """docs/reports.md describes the fields."""

    name: str  # PROBE, PROBE.KEY, finetune.TASK, or that of the held-out loss
    only: tuple[str, ...] = ()
    last: int = 1
    threshold: float | None = None
    difference: float | None = None
    label: str = ""
    better: str = ""

    @classmethod
    def of(cls, given: MeasureLike) -> "Measure":
        if isinstance(given, Measure):
            return given
        fields = plain({"name": given} if isinstance(given, str) else given)
        if not isinstance(fields, dict) or "name" not in fields:
            raise UserError(
                f'A measure is {given!r}. Write a name, such as "pairs", or a dictionary, such as '
                '{"name": "pairs", "last": 3}.'
            )
        for key, value in fields.items():
            require_choice("A measure's key", key, _TYPES)
            kind, in_words = _TYPES[key]
            if isinstance(value, bool) or not isinstance(value, kind):
                raise UserError(f"A measure's {key} is {value!r}, but must be {in_words}.")
        only = fields.get("only", ())
        fields["only"] = (only,) if isinstance(only, str) else tuple(map(str, only))
        fields["name"] = HELD_OUT_LOSS if fields["name"] == "loss" else fields["name"]
        measure = cls(**fields)
        require_positive(last=measure.last, difference=measure.difference)
        if measure.threshold is not None and (measure.difference or 0) > 100:
            raise UserError("With a threshold, `difference` is a share of seeds: at most 100.")
        if measure.better:
            require_choice("A measure's better", measure.better, DIRECTIONS)
        return measure

    def as_record(self) -> dict[str, Any]:
        return plain(dataclasses.asdict(self))

    @property
    def task(self) -> str:
        """Empty unless it is the score of fine-tuning."""
        return self.name.removeprefix(FINETUNE) if self.name.startswith(FINETUNE) else ""

    @property
    def probe(self) -> str:
        """Empty for the held-out loss and for fine-tuning."""
        return "" if self.task or self.name == HELD_OUT_LOSS else self.name.partition(".")[0]

    @property
    def quantity(self) -> "Measure":
        """Equal for measures that have the same values."""
        side = "" if self.threshold is None else self.better
        return Measure(self.name, self.only, self.last, self.threshold, better=side)

    @property
    def plotted(self) -> "Measure":
        """What its curve is of."""
        is_itself = self.last == 1 and self.threshold is None
        return Measure(self.name, self.only, label=self.label if is_itself else "")

    @property
    def file_name(self) -> str:
        """For `plots.file_names`."""
        stem = f"tuned_{self.task}" if self.task else self.name if self.probe else "loss"
        words = [stem, *self.only[:1]]
        words += [f"and_{len(self.only) - 1}_more"] if self.only[1:] else []
        words += [f"last_{self.last}"] if self.last > 1 else []
        words += [] if self.threshold is None else [f"threshold_{self.threshold:g}"]
        return "_".join(words)

    # Before any training

    def checked(
        self,
        catalogue: Catalogue,
        request: Request,
        tasks: Collection[str] = (),
        configs: Collection[Config] = (),
    ) -> Self:
        """Refuses a measure that would have no value, and fills in which way is `better`.

        Args:
            catalogue: The probes that there are.
            request: The pairs and the files that they will read.
            tasks: The names of the tasks that the runs are fine-tuned on.
            configs: Those of the runs to be trained, for the points that their curves will have.
        """
        known = {"loss": (HELD_OUT_LOSS, "lower")}  # by name, its usual name and direction
        for probe in catalogue.all(Probe):
            for headline in probe().headlines if probe.has_verdict else ():
                name = f"{probe.name}.{headline.key}"
                usual = probe.name if headline is probe.headline else name
                known[usual] = known[name] = usual, probe.better.get(headline.key, "")
        known |= {FINETUNE + task: (FINETUNE + task, "higher") for task in tasks}
        if self.name not in (*known, HELD_OUT_LOSS):
            usual_names = [name for name in known if name in (known[name][0], "loss")]
            require_choice("A measure", self.name, usual_names)
        name, better = known.get(self.name, (HELD_OUT_LOSS, "lower"))
        if self.threshold is not None and not (self.better or better):
            raise UserError(
                f"The measure {name} has a threshold, and its probe does not say which way is "
                'better. Give the measure "better": "higher" or "lower".'
            )
        if self.task and self.last > 1:
            raise UserError(f"{name} is measured on the last weights alone. Drop its `last`.")
        self._check_data(catalogue, request)
        for config in configs if self.last > 1 else ():
            self._check_curve(config)
        return dataclasses.replace(self, name=name, better=self.better or better)

    def _check_data(self, catalogue: Catalogue, request: Request) -> None:
        parts: Collection[str] = ()
        if self.probe:
            probe = catalogue.find(Probe, self.probe)()
            for kind, flag in (("pairs", "--pairs"), ("files", f"--files {probe.name}=PATH")):
                if kind in probe.required_data and not request.names(kind, probe.name):
                    raise UserError(f"The measure {self.name} needs data. Name it with {flag}.")
            if not self.only or request.stored_hash:  # the pairs are gone, and cannot be asked
                return
            parts = probe.parts(request.data_for(next(iter(probe.needs), "files"), probe.name))
        if self.only and not parts:
            raise UserError(f"The measure {self.name} has no parts to choose. Drop its `only`.")
        for name in self.only:
            if name not in parts:
                hint = suggestion(name, parts) or f" They have: {abridged(sorted(parts), 20)}."
                raise UserError(f"The data of {self.name} have no part called {name!r}.{hint}")

    def _check_curve(self, config: Config) -> None:
        steps, keys = config.train.steps, config.probes
        if not self.probe:
            key, points = "eval.every", scheduled_steps(steps, config.eval.every)
        elif self.probe in probe_names(keys.names) or (
            keys.names == "all" and config.catalogue.find(Probe, self.probe).in_all
        ):
            key, points = "probes.every", scheduled_steps(steps, keys.every, keys.per_decade)
        else:
            raise UserError(
                f"A mean over the last {self.last} checkpoints needs the curve of {self.probe}. "
                "Add it to probes.names, and set probes.every."
            )
        if len(points) - 1 < self.last:
            raise UserError(
                f"A mean over the last {self.last} checkpoints needs that many after step 0, and "
                f"{self.name} would have {len(points) - 1}. Set {key} to "
                f"{max(1, steps // (2 * self.last))}, or lower `last`."
            )

    # On a run

    def value(self, measured: MeasuredRun) -> float | None:
        """As it is shown. None if it is undefined, or was not measured."""
        score = self.score(measured)
        return score.value if score else None

    def score(self, measured: MeasuredRun) -> Score | None:
        """None if it was not measured."""
        if self.task:
            score = _score_of_tuning(self.task, measured)
        elif records := self._records(measured):
            score = _mean_score(records, measured)
        else:
            return None
        if not score:
            return None
        headline = score.headline._replace(label=self.shown_as(score.headline))
        if self.threshold is None:
            return score._replace(headline=headline)
        sign = -1 if self.better == "lower" else 1
        share = None
        if score.value is not None:  # 100 x 0.57 is a little under 57
            is_equal = math.isclose(score.value, self.threshold)
            share = 100.0 * (is_equal or sign * score.value > sign * self.threshold)
        headline = Headline("", headline.label, digits=0, control="", control_label="")
        of_seeds = Score(headline, share, score.basis, None, score.items, score.partial)
        return of_seeds._replace(settings=score.settings, has_verdict=score.has_verdict)

    def shown_as(self, headline: Headline) -> str:
        """Its label, from that of the headline that it is made from."""
        if self.label:
            return self.label
        name, unit = name_and_unit(headline.label)
        name += f" on {abridged(self.only, 2).replace('_', ' ')}" if self.only else ""
        name += f" over the last {self.last} checkpoints" if self.last > 1 else ""
        if self.threshold is not None:
            bound = f"at {'most' if self.better == 'lower' else 'least'} {self.threshold:g}"
            name, unit = f"The share of seeds with {in_a_sentence(name)} of {bound}", "%"
        return f"{name} ({unit})" if unit else name

    def curves(self, history: History, catalogue: Catalogue) -> dict[str, dict[int, ProbeRecord]]:
        """By series and step, the points that have it. It is their headline."""
        curves = {}
        for series, curve in history.curves(self.probe or self.name).items():
            points = {step: self.as_headline(point, catalogue) for step, point in curve.items()}
            curves[series] = {n: p for n, p in points.items() if p and p.score is not None}
        return {series: curve for series, curve in curves.items() if curve}

    def _records(self, measured: MeasuredRun) -> list[ProbeRecord]:
        """The result of the last weights, or the last points of the curve that leads to them."""
        catalogue = measured.run.catalogue
        if self.probe and self.last == 1:
            final = measured.results.get(self.probe)
            record = self.as_headline(final, catalogue) if final else None
            return [record] if record else []
        curves = self.curves(measured.history, catalogue)
        for point in reversed(measured.history.points):
            curve = curves.get(point.series, {})
            steps = sorted(step for step in curve if step or self.last == 1)[-self.last :]
            if len(steps) == self.last and point.step == steps[-1] == measured.step:
                return [curve[step] for step in steps]
        return []

    def as_headline(self, record: ProbeRecord, catalogue: Catalogue) -> ProbeRecord | None:
        """Its probe's result, with this as the headline. None if the result cannot give it."""
        if self.only:
            has_code = self.probe in catalogue.names(Probe)
            probe = catalogue.find(Probe, self.probe)() if has_code else Probe()
            if not (of_parts := probe.restricted(record.values, self.only)):
                return None
            record = dataclasses.replace(record, values=record.values | of_parts)
        return record.with_headline(self.name.partition(".")[2])


def measures_of(record: ProbeRecord) -> list[Measure]:
    """One for each of its probe's headlines."""
    further = [Measure(f"{record.probe}.{headline.key}") for headline in record.further_headlines]
    return [Measure(record.probe), *further] if record.headline else []


def name_and_unit(label: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.*) \(([^(]*)\)", label)
    return (match[1], match[2]) if match else (label, "")


def in_a_sentence(text: str) -> str:
    """An abbreviation, or a name such as SyntaxGym or Syntactic Smoothing, keeps its capitals."""
    is_a_name = re.match(r"\w+[A-Z]|\w{4,} [A-Z][a-z]", text)
    return text if is_a_name else text[:1].lower() + text[1:]


def _mean_score(records: Sequence[ProbeRecord], measured: MeasuredRun) -> Score:
    """Of one headline at one step or several, on the same items."""
    last, run = records[-1], measured.run
    assert last.headline
    value = None if last.score is None else float(np.mean([r.score or 0 for r in records]))
    window = [measured.step - (record.step or 0) for record in records[:-1]]
    if last.probe == HELD_OUT_LOSS:
        # In another word order, long sentences are cut elsewhere, and so other rows are scored.
        basis = digest_of([held_out_id(run), _targets(run), last.series, window, run.reordering])
        items = f"{last.values['dev_targets']:,} tokens" if "dev_targets" in last.values else ""
        jackknife = _loss_jackknife(run, last.score)  # only the last step's groups are stored
        return Score(last.headline, value, basis, run.unigram_loss, items, jackknife=jackknife)

    # An arm's own arguments are a part of what is compared, so they are named, and not refused.
    own = measured.arguments.get(last.probe, {})
    shared = {key: setting for key, setting in last.inputs.settings.items() if key not in own}
    series = last.inputs._replace(settings=shared).series if own else last.series
    counts = [last.values.get(key) for key in last.comparable]
    jackknives = [record.jackknife for record in records]
    settings = {**own, **{key: last.values.get(key) for key in last.may_differ}}
    has_same_groups = len(set(map(len, jackknives))) == 1
    return Score(
        last.headline,
        value,
        # A model with a decoder reads another frame, and has learnt another kind of task.
        basis=digest_of([series, run.writes_text, counts, window]),
        control=last.control_score,
        items=last.items,
        partial=last.values.get("partial", ""),
        settings=settings | {"word_order": str(run.reordering or "as written")},
        jackknife=np.mean(jackknives, axis=0).tolist() if has_same_groups else [],
        standard_error=last.standard_error,
        resolution=last.resolution / len(records),
        has_verdict=NOT_COMPARABLE not in last.values,
    )


def _score_of_tuning(task: str, measured: MeasuredRun) -> Score | None:
    if not (tuned := measured.tuned.get(task)):
        return None
    label = f"Fine-tuned on {task}: {tuned['metric'].replace('_', ' ')} (%)"
    return Score(
        Headline(task, label, digits=1, control="", control_label=""),
        value=None if tuned["score"] is None else 100 * tuned["score"],
        basis=digest_of([tuned["metric"], tuned["series"]]),
        jackknife=scaled_jackknife(tuned.get("jackknife"), scale=100),
        has_verdict=not measured.run.reordering,
    )


def held_out_id(run: Run) -> str:
    """Equal for runs whose held-out losses are of the same text, in the same tokens."""
    whole = run.record["dataset"]["fingerprint"]
    if run.writes_text:  # its held-out examples are drawn from the whole dataset
        return whole
    may_read_trees = run.component_record("objective")["source"]  # as a user's objective can
    return dataset_hashes(run).get("treebank" if may_read_trees else "text", whole)


def _targets(run: Run) -> list[object]:
    """What decides which tokens of the held-out text are predicted, and from what."""
    objective = run.component_record("objective")
    keys = ["data.context", "data.sequence_length", *objective["target_keys"]]
    keys += ["data.short_length"] if run.values["data.short_epochs"] else []
    return [objective["name"], objective["source"], *map(run.values.get, keys)]


def _loss_jackknife(run: Run, loss: float | None) -> list[float]:
    """Over groups of held-out rows, if the run has stored those of this very loss."""
    file = run.path / HELD_OUT_GROUPS
    if loss is None or not file.is_file():
        return []
    groups = read_json(file)
    totals, counts = np.array(groups["totals"], float), np.array(groups["counts"], float)
    is_of_this_loss = np.isclose(totals.sum() / counts.sum(), loss, rtol=1e-4)
    return ratio_jackknife(totals, counts) if is_of_this_loss else []
