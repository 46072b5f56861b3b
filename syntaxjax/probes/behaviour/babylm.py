"""BabyLM's zero-shot tasks, from the folder that the challenge's pipeline of 2026 reads."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.babylm import (
    CONTEXTS,
    MultipleChoice,
    first_of_each_group,
    read_entity_tracking,
    read_global_piqa,
)
from syntaxjax.eval_data.reading_times import SELF_PACED
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.inference.scoring import scoring_of
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.behaviour.pairs import minimal_pairs
from syntaxjax.probes.behaviour.reading_times import reading_times
from syntaxjax.probes.dynamics.acquisition import age_of_acquisition
from syntaxjax.probes.results import (
    Result,
    ratio_jackknife,
    read_as_written,
    result,
    wilson_interval,
)
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike, local_path

log = logging.getLogger(__name__)

#: The weights of the accuracies in their mean. GlobalPIQA's two parts are one task.
_WEIGHTS = {
    **dict.fromkeys(("blimp", "supplement", "ewok", "comps", "entity_tracking"), 1 / 6),
    **dict.fromkeys(("global_piqa_parallel", "global_piqa_nonparallel"), 1 / 12),
}
#: The pipeline reports 0 for a correlation with children whose p-value is higher.
_HIGHEST_P = 0.1
_COUNTS = ("non_finite", "sentences_with_unknown_tokens", "sentences_past_trained_length")


@dataclasses.dataclass
class _Score:
    """A row of the table. `scale` takes its three figures to the leaderboard's scale of 100."""

    task: str
    metric: str
    score: float | None
    interval: list[float] | None
    control: float | None
    items: int
    notes: Mapping[str, int | str] = dataclasses.field(default_factory=dict)
    scale: int = 100
    jackknife: Sequence[float] = ()

    def as_row(self) -> dict[str, str | int | np.ndarray]:
        figures = {"score": self.score, "interval": self.interval, "control": self.control}
        scaled = {key: self.scale * np.array(value, float) for key, value in figures.items()}
        return {"metric": self.metric, **scaled, "items": self.items, **self.notes}


class _Settings(NamedTuple):
    model: Model
    scoring: str
    limit: int | None
    encoding: str
    series: PathLike | None
    revisions: Sequence[str]


@with_help(COMMON_HELP)
def babylm_tasks(
    model: ModelLike,
    data: Paths,
    *,
    limit: int | None = None,
    scoring: str | None = None,
    series: PathLike | None = None,
    revisions: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Result:
    """A row for each of BabyLM's zero-shot tasks, on the leaderboard's scale of 100.

    Tasks whose data is missing are listed under `absent`, and those whose data is faulty under
    `failed`. `mean_accuracy` is over BLiMP, its supplement, EWoK, COMPS, entity tracking and
    GlobalPIQA, and is undefined unless all are there. Unlike in the pipeline, a tie is never
    correct.

    Args:
        data: The pipeline's evaluation_data folder, or its full_eval or fast_eval.
        limit: Use the first N items of each subset. Reading times always use all.
        scoring: As for `pairs`. One serves all tasks, as the pipeline's backend does. Its `mlm`
            is `original`.
        series: For age of acquisition: a run, a folder of exports, or a Hugging Face name.
        revisions: The series' checkpoints, if it is a published model, such as chck_1M,chck_2M.
    """
    require_positive(limit=limit)
    folder, model = _data_folder(data), load_model(model)
    if series or revisions:
        model.require_unedited("the checkpoints for age of acquisition would be loaded without it")
    series = series or (model.name.partition("@")[0] if revisions else None)
    settings = _Settings(model, scoring_of(model, scoring), limit, encoding, series, revisions)
    scores: list[_Score] = []
    absent, failed = {}, {}
    for name, (places, measure) in _TASKS.items():
        if not (path := next((path for place in places for path in folder.glob(place)), None)):
            absent[name] = f"there is no {' or '.join(places)}"
        elif measure is _acquisition and not series:
            absent[name] = "it needs checkpoints, which --series or --revisions names"
        else:
            log.info("Scoring %s.", name)
            try:
                scores += measure(name, path, settings)
            except UserError as error:  # the other tasks may have taken hours
                log.error("%s: %s", name, error)
                failed[name] = str(error)
    if not (scores or failed):
        raise UserError(f"{folder} has none of BabyLM's tasks, such as blimp_filtered.")
    if absent:
        log.warning("Not measured: %s.", ", ".join(absent))
    values = _mean_of_accuracies(scores) | {"scoring": settings.scoring, "data": str(folder)}
    if limit:
        values["partial"] = f"The first {limit:,} items of each subset"
    tasks = {score.task: score.as_row() for score in scores}
    values |= {"tasks": tasks, "absent": absent, "failed": failed}
    return read_as_written(model, result(model, values))


def _data_folder(data: Paths) -> Path:
    folders = [local_path(name) for name in as_list(data)]
    if len(folders) != 1 or not folders[0].is_dir():
        raise UserError("Name one folder with --data: the pipeline's evaluation_data.")
    inner = (folders[0] / name for name in ("full_eval", "fast_eval"))
    return next(filter(Path.is_dir, inner), folders[0])


def _mean_of_accuracies(scores: list[_Score]) -> Result:
    """The tasks' items are independent, so their errors add as squares."""
    rows = [row for row in scores if row.task in _WEIGHTS]
    if len(rows) < len(_WEIGHTS):
        return {"mean_accuracy": None}
    weights = 100 * np.array([_WEIGHTS[row.task] for row in rows])
    accuracies, chances = np.array([(row.score, row.control) for row in rows]).T
    errors = np.array([row.interval for row in rows]) - accuracies[:, None]
    below, above = np.linalg.norm(weights[:, None] * errors, axis=0)
    mean = weights @ accuracies
    # A task of few items has few groups. Leaving out a group that it lacks changes nothing.
    left_out = np.tile(accuracies, (max(len(row.jackknife) for row in rows), 1))
    for column, row in enumerate(rows):
        left_out[: len(row.jackknife), column] = row.jackknife
    return {
        "mean_accuracy": mean,
        "interval": [mean - below, mean + above],
        "jackknife": left_out @ weights,
        "chance": weights @ chances,
    }


def _pairs(name: str, path: Path, settings: _Settings) -> Iterator[_Score]:
    model, scoring, limit, encoding, *_ = settings
    pairs = minimal_pairs(model, path, limit=limit, scoring=scoring, encoding=encoding)
    notes: dict[str, int | str] = {key: pairs[key] for key in ("ties", "partial") if key in pairs}
    notes |= {key: pairs[key] for key in _COUNTS if pairs[key]}
    figures = pairs["accuracy"], pairs["interval"], 0.5, pairs["pairs"]
    yield _Score(name, "accuracy", *figures, notes, jackknife=pairs["jackknife"])


def _multiple_choice(
    name: str,
    path: Path,
    settings: _Settings,
    *,
    read: Callable[[Path, str], Iterator[MultipleChoice]],
    option_surprisal: Callable[[np.ndarray], float],
) -> Iterator[_Score]:
    """The mean over the files of the mean over their subsets, such as the numbers of operations.

    `option_surprisal` makes one number of the surprisals of an option's tokens.
    """
    choices = list(first_of_each_group(read(path, settings.encoding), settings.limit))
    if not choices:
        raise UserError(f"{path} has no items.")
    scorer = RegionScorer(settings.model, settings.scoring)
    scored = scorer(
        (None, Regions.of_continuation(choice.prefix, option))
        for choice in choices
        for option in choice.options
    )
    margins = np.zeros(len(choices))
    for number, choice in enumerate(with_progress(choices, "items")):
        options = [nats for _, (nats,) in itertools.islice(scored, len(choice.options))]
        if not all(map(len, options)):
            raise UserError(f"{choice.place}: the tokenizer finds no tokens in an option.")
        right, *rivals = map(option_surprisal, options)
        margins[number] = np.min(rivals) - right

    sizes = collections.Counter(choice.group for choice in choices)
    subsets_in = collections.Counter(file for file, _ in sizes)
    weights = np.array([1 / (subsets_in[x.group[0]] * sizes[x.group]) for x in choices])
    weights /= weights.sum()
    accuracy = float(np.average(margins > 0, weights=weights))
    interval = wilson_interval(accuracy, 1 / np.sum(weights**2))
    chance = weights @ [1 / len(choice.options) for choice in choices]
    counts = scorer.summary() | {"non_finite": int(np.sum(~np.isfinite(margins)))}
    notes: dict[str, int | str] = {"ties": int(np.sum(margins == 0))}
    notes |= {key: counts[key] for key in ("non_finite", "contexts_shortened") if counts[key]}
    left_out = ratio_jackknife((margins > 0) * weights, weights)
    figures = accuracy, interval, chance, len(choices)
    yield _Score(name, "accuracy", *figures, notes, jackknife=left_out)


_entity_tracking = functools.partial(
    _multiple_choice, read=read_entity_tracking, option_surprisal=np.sum
)
_global_piqa = functools.partial(_multiple_choice, read=read_global_piqa, option_surprisal=np.mean)


def _reading(name: str, path: Path, settings: _Settings) -> Iterator[_Score]:
    model, scoring, _, encoding, *_ = settings
    fits = reading_times(model, path, scoring=scoring, encoding=encoding)
    parts = {"eye_tracking": (fits, fits["mean_of"])} if fits["mean_of"] != [SELF_PACED] else {}
    if SELF_PACED in fits["measures"]:
        parts["self_paced_reading"] = fits["measures"][SELF_PACED], [SELF_PACED]
    for part, (fit, measures) in parts.items():
        left_out = max(fits["measures"][measure]["incomplete"] for measure in measures)
        gain, interval, control = fit["gain"], fit["interval"], fit["shuffled_gain"]
        items, notes = fits["words"] - left_out, {"left_out": left_out}
        yield _Score(part, "gain in fit", gain, interval, control, items, notes, scale=1)


def _acquisition(name: str, path: Path, settings: _Settings) -> Iterator[_Score]:
    _, scoring, limit, encoding, series, revisions = settings
    assert series
    ages = age_of_acquisition(
        series, path.parent, revisions=revisions, limit=limit, scoring=scoring, encoding=encoding
    )
    control, notes = ages["surprisal_pearson"], {"left_out": len(ages["by_word"]) - ages["words"]}
    if ages["p"] is None or ages["p"] > _HIGHEST_P:
        notes["in_the_pipeline"] = f"0, since p is not at most {_HIGHEST_P}"
    yield _Score(name, "Pearson", ages["pearson"], ages["interval"], control, ages["words"], notes)


#: By name: where the pipeline keeps a task, in its full and its fast data; and what scores it.
_TASKS: dict[str, tuple[Sequence[str], Callable[[str, Path, _Settings], Iterator[_Score]]]] = {
    "blimp": (("blimp_filtered", "blimp_fast"), _pairs),
    "supplement": (("supplement_filtered", "supplement_fast"), _pairs),
    "ewok": (("ewok_filtered", "ewok_fast"), _pairs),
    "comps": (("comps",), _pairs),
    "entity_tracking": (("entity_tracking", "entity_tracking_fast"), _entity_tracking),
    "global_piqa_parallel": (("global_piqa_parallel",), _global_piqa),
    "global_piqa_nonparallel": (("global_piqa_nonparallel",), _global_piqa),
    "reading": (("reading/reading_data.csv",), _reading),
    "age_of_acquisition": ((f"**/{CONTEXTS}",), _acquisition),
}


class BabyLm(Probe):
    """BabyLM's table of zero-shot tasks."""

    name = "babylm"
    measure = staticmethod(babylm_tasks)
    needs = ("files",)
    headline = Headline(
        key="mean_accuracy",
        label="BabyLM: mean accuracy (%)",
        digits=1,
        control="chance",
        control_label="Chance",
    )
    better = {"mean_accuracy": "higher"}
    may_differ = ("scoring",)
    in_every_study = False
    rank = 11
    version = 2
