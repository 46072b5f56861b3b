"""A series of checkpoints: a run's, a folder of exports, or revisions of a published model."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from syntaxjax.config.catalogue import References
from syntaxjax.errors import UserError, abridged
from syntaxjax.models.families.base import SECTION
from syntaxjax.runs.huggingface import read_config
from syntaxjax.runs.loading import (
    Intervention,
    Model,
    ModelLike,
    load_checkpoint,
    load_model,
    weights_id,
    with_interventions,
)
from syntaxjax.runs.run import Run, find_run
from syntaxjax.storage.paths import local_path

log = logging.getLogger(__name__)

#: Pythia's step1000, our step_1000, checkpoint-1000, MultiBERTs' step_20k, or a bare number.
_STEP = re.compile(
    r"(?:(?:step|checkpoint)[_-]?|^(?=\d+$))(\d+(?:[_,]\d{3})*+(?:\.\d+)?+)([km]?+)(?![a-z\d])",
    re.IGNORECASE,
)
_FACTORS = {"": 1, "k": 1000, "m": 1_000_000}
#: BabyLM's chck_10M.
_WORDS = re.compile(r"chck_(\d*\.?\d+(?:e-?\d+)?)M", re.IGNORECASE)


class Series(NamedTuple):
    name: str
    unit: str  # what the checkpoints' numbers count: `steps` or `words`
    checkpoints: dict[int, str]  # by rising number, what `load_model` takes
    run: Run | None
    components: References = ()
    interventions: tuple[Intervention, ...] = ()  # made in each checkpoint

    def load(self, number: int) -> Model:
        """Its `step` is its number in the series."""
        if self.run:
            model = load_checkpoint(self.run, number)
        else:
            model = load_model(self.checkpoints[number], components=self.components)
        return with_interventions(dataclasses.replace(model, step=number), self.interventions)

    def models(self) -> Iterator[Model]:
        seen: dict[str, int] = {}
        for number in self.checkpoints:
            model = self.load(number)
            self.warn_if_seen(number, weights_id(model), seen)
            yield model

    def warn_if_seen(self, number: int, weights: str, seen: dict[str, int]) -> None:
        """`seen` gathers the first checkpoint that had each hash of weights."""
        if (first := seen.setdefault(weights, number)) != number:
            log.warning(
                "%s has the same weights as %s, so any curve is flat between them. One may have "
                "been saved or uploaded in place of the other.",
                self.checkpoints[number],
                self.checkpoints[first],
            )


def open_run(model: ModelLike, components: References = ()) -> Run:
    if isinstance(model, Model):
        model.require_unedited("its run's folder holds what was measured without it")
    name = model.name if isinstance(model, Model) else str(model)
    run, step = find_run(name, components) or (None, None)
    if run is None or step is not None:
        raise UserError(f"{name} is not a run. Name the --workdir of `syntaxjax train`.")
    return run


def open_series(
    model: ModelLike, revisions: Sequence[str] = (), components: References = ()
) -> Series:
    """`revisions` are a published model's branches, or some of the sub-folders of a folder."""
    if isinstance(model, Model):
        series = open_series(model.unedited_name, revisions, components)
        return series._replace(interventions=model.interventions)
    name = str(model)
    revisions = revisions.split(",") if isinstance(revisions, str) else revisions
    revisions = [str(revision).strip() for revision in revisions]
    run, step = find_run(name, components) or (None, None)
    if run and step is None:
        if revisions:
            raise UserError(f"{name} is a run, which has its own checkpoints. Drop --revisions.")
        return Series(name, "steps", {n: f"{name}, step {n}" for n in run.steps}, run)
    if (folder := local_path(name)).is_dir():
        exports = sorted(path.parent.name for path in folder.glob("[!.]*/config.json"))
        if not revisions and (others := [export for export in exports if not _number_of(export)]):
            log.info("Leaving out %s: no step or word count is in the name.", abridged(others))
        chosen = revisions or filter(_number_of, exports)
        name, sources = str(folder), {export: str(folder / export) for export in chosen}
        if absent := [export for export in sources if export not in exports]:
            raise UserError(f"{folder} has no exported model {absent[0]}.")
    else:
        sources = {revision: f"{name}@{revision}" for revision in revisions}
    if not sources:
        raise UserError(
            f"{name} is not a run or a folder of exports. Name the --workdir of `syntaxjax train`, "
            "or a published model with --revisions step1000,step2000."
        )
    unit, checkpoints = _numbered(sources)
    if unit == "words":
        checkpoints = _by_words_seen(checkpoints)
    return Series(name, unit, checkpoints, run=None, components=components)


def _by_words_seen(checkpoints: dict[int, str]) -> dict[int, str]:
    """Our exports fill the names past a run's end with its last weights, and record that."""
    by_words: dict[int, str] = {}
    for words, source in checkpoints.items():
        seen = read_config(source).values.get(SECTION, {}).get("words_seen", words)
        if by_words.setdefault(seen, source) != source:
            log.info("Leaving out %s: the run had ended after %s words.", source, f"{seen:,}")
    return by_words


def _number_of(revision: str) -> tuple[str, int] | None:
    if words := _WORDS.search(revision):
        return "words", round(float(words[1]) * 1e6)
    if not (step := _STEP.search(revision)):
        return None
    return "steps", round(float(step[1].replace(",", "")) * _FACTORS[step[2].lower()])


def _numbered(sources: dict[str, str]) -> tuple[str, dict[int, str]]:
    units, checkpoints = set(), dict[int, str]()
    for revision, source in sources.items():
        if not (saved_at := _number_of(revision)):
            raise UserError(
                f"The revision {revision!r} does not say when it was saved. Use names such as "
                "step1000 or chck_10M."
            )
        unit, number = saved_at
        units.add(unit)
        if len(units) > 1:
            raise UserError(
                "Some checkpoints count steps and others words. Choose with --revisions."
            )
        if checkpoints.setdefault(number, source) != source:
            raise UserError(f"{checkpoints[number]} and {source} have the same number. Drop one.")
    return units.pop(), dict(sorted(checkpoints.items()))
