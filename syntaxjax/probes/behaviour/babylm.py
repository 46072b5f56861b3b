"""BabyLM's zero-shot tasks, from the folder that the challenge's pipeline reads."""

import collections
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data import child_words, choices
from syntaxjax.eval_data.choices import Choice
from syntaxjax.eval_data.reading_times import SELF_PACED
from syntaxjax.inference.scoring import (
    count_past_training,
    encode_whole,
    scoring_of,
    sentence_score,
    token_scores,
    warn_of_untrained_positions,
)
from syntaxjax.inference.text import chunks, with_progress
from syntaxjax.probes.base import Headline, Probe
from syntaxjax.probes.behaviour.pairs import minimal_pairs
from syntaxjax.probes.behaviour.reading_times import reading_times
from syntaxjax.probes.dynamics.acquisition import age_of_acquisition
from syntaxjax.probes.results import Result, bootstrap_interval, pearson, result, wilson_interval
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike, local_path

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 512
_ACCURACIES = ("blimp", "supplement", "ewok", "comps", "entity_tracking")
_ACQUISITION, _CHILD_WORDS = "age_of_acquisition", (f"**/{child_words.CONTEXTS}",)
_COUNTS = ("non_finite", "sentences_with_unknown_tokens", "sentences_past_trained_length")

#: By name: `score`, `interval` and `control`, all times 100; the `metric`; and counts.
_Rows = dict[str, dict[str, Any]]


class _Settings(NamedTuple):
    model: Model
    scoring: str
    limit: int | None
    encoding: str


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
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: The pipeline's evaluation_data folder, or its full_eval or fast_eval.
        limit: Use the first N items of each subset. Reading times always use all.
        scoring: As for `pairs`. The pipeline's backend `mlm` is `original`.
        series: For age of acquisition: a run, a folder of exports, or a Hugging Face name.
        revisions: The series' checkpoints, if it is a published model, such as chck_1M,chck_2M.
        encoding: The encoding of the input files.
    """
    require_positive(limit=limit)
    folder, model = _data_folder(data), load_model(model)
    settings = _Settings(model, scoring_of(model, scoring), limit, encoding)
    series = series or (model.name.partition("@")[0] if revisions else None)
    of_series = functools.partial(_acquisition, series, revisions)
    tasks: _Rows = {}
    absent, failed = {}, {}
    for name, (places, measure) in (_TASKS | {_ACQUISITION: (_CHILD_WORDS, of_series)}).items():
        if not (path := next((each for place in places for each in folder.glob(place)), None)):
            absent[name] = f"there is no {' or '.join(places)}"
        elif name == _ACQUISITION and not series:
            absent[name] = "it needs checkpoints, which --series or --revisions names"
        else:
            log.info("Scoring %s.", name)
            try:
                tasks |= measure(name, path, settings)
            except UserError as error:  # the other tasks may have taken hours
                log.error("%s: %s", name, error)
                failed[name] = str(error)
    if not (tasks or failed):
        raise UserError(f"{folder} has none of BabyLM's tasks, such as blimp_filtered.")
    if absent:
        log.warning("Not measured: %s.", ", ".join(absent))
    values = _mean_of_accuracies(tasks) | {"scoring": settings.scoring, "data": str(folder)}
    if limit:
        values["partial"] = f"The first {limit:,} items of each subset"
    return result(model, values | {"tasks": tasks, "absent": absent, "failed": failed})


def _data_folder(data: Paths) -> Path:
    folders = [local_path(name) for name in as_list(data)]
    if len(folders) != 1 or not folders[0].is_dir():
        raise UserError("Name one folder with --data: the pipeline's evaluation_data.")
    inner = (folders[0] / name for name in ("full_eval", "fast_eval"))
    return next(filter(Path.is_dir, inner), folders[0])


def _row(
    metric: str, score: Any, interval: Any, control: Any, items: int, scale: int = 100, **more: Any
) -> dict[str, Any]:
    score, interval, control = (
        None if each is None else np.multiply(scale, each) for each in (score, interval, control)
    )
    values = {"metric": metric, "score": score, "interval": interval, "control": control}
    return values | {"items": items} | more


def _mean_of_accuracies(tasks: _Rows) -> dict[str, Any]:
    """The tasks' items are independent, so their errors add as squares."""
    if not set(_ACCURACIES) <= tasks.keys():
        return {"mean_accuracy": None}
    rows = [tasks[name] for name in _ACCURACIES]
    mean = np.mean([row["score"] for row in rows])
    below, above = np.linalg.norm([row["interval"] - row["score"] for row in rows], axis=0) / len(
        rows
    )
    chance = np.mean([row["control"] for row in rows])
    return {"mean_accuracy": mean, "interval": [mean - below, mean + above], "chance": chance}


def _pairs(name: str, path: Path, settings: _Settings) -> _Rows:
    model, scoring, limit, encoding = settings
    found = minimal_pairs(model, path, limit=limit, scoring=scoring, encoding=encoding)
    more: dict[str, Any] = {key: found[key] for key in ("ties", "partial") if key in found}
    more |= {key: found[key] for key in _COUNTS if found[key]}
    return {
        name: _row("accuracy", found["accuracy"], found["interval"], 0.5, found["pairs"], **more)
    }


def _scored(
    read: Callable[[Path, str], Iterator[Choice]], path: Path, settings: _Settings
) -> Iterator[tuple[Choice, np.ndarray]]:
    """Each choice, with the score of each of its texts."""
    model, past_training = settings.model, 0
    chosen = list(choices.first_of_each_group(read(path, settings.encoding), settings.limit))
    if not chosen:
        raise UserError(f"{path} has no items.")
    for chunk in chunks(with_progress(chosen, "items"), _SCORED_AT_ONCE):
        texts = [(text, choice.place, choice.prefix) for choice in chunk for text in choice.texts]
        sequences = encode_whole(model, *zip(*texts, strict=True))
        past_training += count_past_training(model, sequences)
        scores = iter(token_scores(model, sequences, settings.scoring))
        for choice in chunk:
            yield choice, np.array([sentence_score(next(scores), False) for _ in choice.texts])
    warn_of_untrained_positions(model, past_training)


def _entity_tracking(name: str, path: Path, settings: _Settings) -> _Rows:
    """The mean over the files of the mean over the numbers of operations."""
    tallies: dict[tuple[str, ...], np.ndarray] = collections.defaultdict(lambda: np.zeros(4))
    for choice, (first, *rest) in _scored(choices.read_entity_tracking, path, settings):
        tallies[choice.group] += (
            1,
            first > np.max(rest),
            first == np.max(rest),
            1 / len(choice.texts),
        )
    groups_in = collections.Counter(file for file, _ in tallies)
    weights = np.array([1 / (len(groups_in) * groups_in[file]) for file, _ in tallies])
    counts, correct, ties, chance = np.transpose(list(tallies.values()))
    accuracy = weights @ (correct / counts)
    interval = wilson_interval(accuracy, 1 / np.sum(weights**2 / counts))
    row = accuracy, interval, weights @ (chance / counts), int(counts.sum())
    return {name: _row("accuracy", *row, ties=int(ties.sum()))}


def _wugs(name: str, path: Path, settings: _Settings) -> _Rows:
    """Log-odds have the ranks of the first form's share, and do not round to a tie at 0 or 1."""
    scored = list(_scored(choices.read_wugs, path, settings))
    ours = np.array([scores[0] - special.logsumexp(scores[1:]) for _, scores in scored])
    human = np.array([choice.human_share for choice, _ in scored])

    def spearman(rows: Any) -> float:
        return pearson(stats.rankdata(ours[rows]), stats.rankdata(human[rows]))

    interval = bootstrap_interval(spearman, len(ours))
    return {name: _row("Spearman", spearman(slice(None)), interval, 0, len(ours))}


def _reading(name: str, path: Path, settings: _Settings) -> _Rows:
    found = reading_times(
        settings.model, path, scoring=settings.scoring, encoding=settings.encoding
    )
    parts = {"eye_tracking": found} if found["mean_of"] != [SELF_PACED] else {}
    if SELF_PACED in found["measures"]:
        parts["self_paced_reading"] = found["measures"][SELF_PACED]
    rows = {}
    for part, x in parts.items():
        measures = found["mean_of"] if x is found else [SELF_PACED]
        most = max(found["measures"][each]["incomplete"] for each in measures)
        values = x["gain"], x["interval"], x["shuffled_gain"], found["words"] - most
        rows[part] = _row("gain in fit", *values, scale=1, left_out=most)
    return rows


def _acquisition(
    series: Any, revisions: Sequence[str], name: str, path: Path, settings: _Settings
) -> _Rows:
    _, scoring, limit, encoding = settings
    found = age_of_acquisition(
        series, path.parent, revisions=revisions, limit=limit, scoring=scoring, encoding=encoding
    )
    row = found["pearson"], found["interval"], found["surprisal_pearson"], found["words"]
    return {name: _row("Pearson", *row, left_out=len(found["by_word"]) - found["words"])}


#: By name: where the pipeline keeps a task, in its full and its fast data; and what scores it.
_TASKS: dict[str, tuple[tuple[str, ...], Callable[[str, Path, _Settings], _Rows]]] = {
    "blimp": (("blimp_filtered", "blimp_fast"), _pairs),
    "supplement": (("supplement_filtered", "supplement_fast"), _pairs),
    "ewok": (("ewok_filtered", "ewok_fast"), _pairs),
    "comps": (("comps",), _pairs),
    "entity_tracking": (("entity_tracking", "entity_tracking_fast"), _entity_tracking),
    "wug_adjectives": (("wug_adj_nominalization",), _wugs),
    "wug_past_tense": (("wug_past_tense",), _wugs),
    "reading": (("reading/reading_data.csv",), _reading),
}


class BabyLm(Probe):
    """BabyLM's table of zero-shot tasks."""

    name = "babylm"
    measure = staticmethod(babylm_tasks)
    needs = ("files",)
    headline = Headline("mean_accuracy", "BabyLM: mean accuracy (%)", 1, 1, "chance", "Chance")
    may_differ = ("scoring",)
    in_every_study = False
    rank = 11
