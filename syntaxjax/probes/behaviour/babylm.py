"""BabyLM's zero-shot tasks, from the folder that the challenge's pipeline reads."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.babylm import (
    CONTEXTS,
    MultipleChoice,
    first_of_each_group,
    read_entity_tracking,
    read_wugs,
)
from syntaxjax.eval_data.reading_times import SELF_PACED
from syntaxjax.inference.batches import chunks, with_progress
from syntaxjax.inference.scoring import (
    count_past_training,
    encode_whole,
    scoring_of,
    sentence_score,
    token_scores,
    warn_of_untrained_positions,
)
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.behaviour.pairs import minimal_pairs
from syntaxjax.probes.behaviour.reading_times import reading_times
from syntaxjax.probes.dynamics.acquisition import age_of_acquisition
from syntaxjax.probes.results import Result, bootstrap_interval, pearson, result, wilson_interval
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike, local_path

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 512
_ACCURACIES = ("blimp", "supplement", "ewok", "comps", "entity_tracking")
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
    `failed`. `mean_accuracy` is over BLiMP, its supplement, EWoK, COMPS and entity tracking, and is
    undefined unless all five are there. Unlike in the pipeline, a tie is never correct.

    Args:
        data: The pipeline's evaluation_data folder, or its full_eval or fast_eval.
        limit: Use the first N items of each subset. Reading times always use all.
        scoring: As for `pairs`. The pipeline's backend `mlm` is `original`.
        series: For age of acquisition: a run, a folder of exports, or a Hugging Face name.
        revisions: The series' checkpoints, if it is a published model, such as chck_1M,chck_2M.
    """
    require_positive(limit=limit)
    folder, model = _data_folder(data), load_model(model)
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
    return result(model, values | {"tasks": tasks, "absent": absent, "failed": failed})


def _data_folder(data: Paths) -> Path:
    folders = [local_path(name) for name in as_list(data)]
    if len(folders) != 1 or not folders[0].is_dir():
        raise UserError("Name one folder with --data: the pipeline's evaluation_data.")
    inner = (folders[0] / name for name in ("full_eval", "fast_eval"))
    return next(filter(Path.is_dir, inner), folders[0])


def _mean_of_accuracies(scores: list[_Score]) -> dict[str, float | list[float] | None]:
    """The tasks' items are independent, so their errors add as squares."""
    rows = [row for row in scores if row.task in _ACCURACIES]
    if len(rows) < len(_ACCURACIES):
        return {"mean_accuracy": None}
    accuracies, chances = 100 * np.array([(row.score, row.control) for row in rows]).T
    errors = 100 * np.array([row.interval for row in rows]) - accuracies[:, None]
    below, above = np.linalg.norm(errors, axis=0) / len(rows)
    mean, chance = accuracies.mean(), chances.mean()
    return {"mean_accuracy": mean, "interval": [mean - below, mean + above], "chance": chance}


def _pairs(name: str, path: Path, settings: _Settings) -> Iterator[_Score]:
    model, scoring, limit, encoding, *_ = settings
    pairs = minimal_pairs(model, path, limit=limit, scoring=scoring, encoding=encoding)
    notes: dict[str, int | str] = {key: pairs[key] for key in ("ties", "partial") if key in pairs}
    notes |= {key: pairs[key] for key in _COUNTS if pairs[key]}
    yield _Score(name, "accuracy", pairs["accuracy"], pairs["interval"], 0.5, pairs["pairs"], notes)


def _scored(
    read: Callable[[Path, str], Iterator[MultipleChoice]], path: Path, settings: _Settings
) -> Iterator[tuple[MultipleChoice, np.ndarray]]:
    """Each choice, with the score of each of its texts."""
    model, past_training = settings.model, 0
    chosen = list(first_of_each_group(read(path, settings.encoding), settings.limit))
    if not chosen:
        raise UserError(f"{path} has no items.")
    for chunk in chunks(with_progress(chosen, "items"), _SCORED_AT_ONCE):
        texts = [(text, choice.place, choice.prefix) for choice in chunk for text in choice.texts]
        sequences = encode_whole(model, *zip(*texts, strict=True))
        past_training += count_past_training(model, sequences)
        scores = iter(token_scores(model, sequences, settings.scoring))
        for choice in chunk:
            yield choice, np.array([sentence_score(next(scores)) for _ in choice.texts])
    warn_of_untrained_positions(model, past_training)


def _entity_tracking(name: str, path: Path, settings: _Settings) -> Iterator[_Score]:
    """The mean over the files of the mean over the numbers of operations."""
    tallies: dict[tuple[str, ...], np.ndarray] = collections.defaultdict(lambda: np.zeros(4))
    for choice, (first, *rest) in _scored(read_entity_tracking, path, settings):
        rival = np.max(rest)
        tallies[choice.group] += 1, first > rival, first == rival, 1 / len(choice.texts)
    groups_in = collections.Counter(file for file, _ in tallies)
    weights = np.array([1 / (len(groups_in) * groups_in[file]) for file, _ in tallies])
    counts, correct, ties, chance = np.transpose(list(tallies.values()))
    accuracy = weights @ (correct / counts)
    interval = wilson_interval(accuracy, 1 / np.sum(weights**2 / counts))
    control, notes = weights @ (chance / counts), {"ties": int(ties.sum())}
    yield _Score(name, "accuracy", accuracy, interval, control, int(counts.sum()), notes)


def _wugs(name: str, path: Path, settings: _Settings) -> Iterator[_Score]:
    """Log-odds have the ranks of the first form's share, and do not round to a tie at 0 or 1."""
    scored = list(_scored(read_wugs, path, settings))
    ours = np.array([scores[0] - special.logsumexp(scores[1:]) for _, scores in scored])
    human = np.array([choice.human_share for choice, _ in scored])

    def spearman(rows: np.ndarray | slice) -> float:
        return pearson(stats.rankdata(ours[rows]), stats.rankdata(human[rows]))

    interval = bootstrap_interval(spearman, len(ours))
    yield _Score(name, "Spearman", spearman(slice(None)), interval, control=0, items=len(ours))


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
    yield _Score(name, "Pearson", ages["pearson"], ages["interval"], control, ages["words"], notes)


#: By name: where the pipeline keeps a task, in its full and its fast data; and what scores it.
_TASKS = {
    "blimp": (("blimp_filtered", "blimp_fast"), _pairs),
    "supplement": (("supplement_filtered", "supplement_fast"), _pairs),
    "ewok": (("ewok_filtered", "ewok_fast"), _pairs),
    "comps": (("comps",), _pairs),
    "entity_tracking": (("entity_tracking", "entity_tracking_fast"), _entity_tracking),
    "wug_adjectives": (("wug_adj_nominalization",), _wugs),
    "wug_past_tense": (("wug_past_tense",), _wugs),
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
    may_differ = ("scoring",)
    in_every_study = False
    rank = 11
