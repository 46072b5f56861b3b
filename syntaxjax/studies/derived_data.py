"""Arms that change the data: their datasets, and the measures that their filters call for."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.derivation.derive import derive
from syntaxjax.corpus.derivation.filters import Filter, load_filter
from syntaxjax.errors import UserError
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.behaviour.pairs import MinimalPairs
from syntaxjax.studies.design import FILTER_KEYS, Design
from syntaxjax.studies.own_data import made_once

log = logging.getLogger(__name__)

_OTHER_PARADIGMS = "Minimal-pair accuracy on the other paradigms (%)"


def with_derived_data(design: Design, arms: Collection[str], study: Path) -> Design:
    """Each of these arms that derives its data gets the `data.path` of that, which is made once."""
    needed = {*arms, *map(design.true_arm, arms)}
    if design.search and design.search.inherit:
        needed.add(design.search.baseline)
    changed = {
        arm: {**design.arms[arm], "data.path": _path_of(design, arm, study)}
        for arm in design.arms
        if arm in needed and design.derivation_of(arm)
    }
    return dataclasses.replace(design, arms={**design.arms, **changed})


def _path_of(design: Design, arm: str, study: Path, waiting: Sequence[str] = ()) -> str:
    """Of the arm's dataset. `waiting` are the arms that take their size from it."""
    path, options = design.config_of(arm, 0).data.path, dict(design.derivation_of(arm))
    if not options:
        return path
    if not path or path != design.config_of(arm, 1).data.path:
        raise UserError(
            f"The arm {arm} derives its data from one dataset for all seeds. Name that with "
            "--config.data.path."
        )
    if arm in waiting:
        raise UserError(f"The arm {arm} takes its size from itself. Change its size_of.")
    if isinstance(other := options.get("size_of"), str) and other in design.arms:
        options["size_of"] = _path_of(design, other, study, [*waiting, arm])

    # Datasets and patterns count by their contents, wherever they lie.
    recipe: dict[str, Any] = {**options, "data": _contents(path)}
    recipe |= {key: load_filter(options[key]) for key in FILTER_KEYS if key in options}
    recipe |= {"size_of": _contents(options["size_of"])} if "size_of" in options else {}

    def make(folder: Path) -> Path:
        try:
            made = derive(path, folder, **options)
        except UserError as error:
            raise UserError(f"The data of the arm {arm} cannot be derived. {error}") from None
        log.info("%s: %s", arm, made["description"])
        return folder

    return made_once(study, make, sorted(recipe.items()))


def _contents(path: str) -> list[object]:
    manifest = Dataset(path).manifest
    return [manifest["fingerprint"], manifest["tags"], manifest["relations"]]


def filters_of(design: Design) -> Iterator[Filter]:
    derivations: list[Mapping[str, Any]] = list(map(design.derivation_of, design.arms))
    return (load_filter(x[key]) for x in derivations for key in FILTER_KEYS if key in x)


def with_filter_measures(design: Design, request: Request) -> Design:
    """A filter should change its own paradigms and no others, so each set gets a measure.

    The first filter's are the primary measure, unless the design has one.
    """
    if not request.pairs or request.stored_hash:
        return design
    phenomena = {pair.paradigm: pair.phenomenon for pair in request.opened_pairs}
    measures = [Measure.of(x) for x in (design.primary, *design.measures) if x]
    for shipped in (chosen for chosen in filters_of(design) if chosen.paradigms):
        own = Measure(MinimalPairs.name, tuple(x for x in shipped.paradigms if x in phenomena))
        if not own.only:
            log.info("The pairs have none of the paradigms that test the filter %s.", shipped.name)
        elif not any(x.name == own.name and {*x.only} == {*own.only} for x in measures):
            measures.insert(len(measures) if design.primary else 0, own)
            design = dataclasses.replace(design, primary=design.primary or own)
    tested = {part for x in measures if x.probe == MinimalPairs.name for part in x.only}
    others = tuple(x for x in sorted(phenomena) if not {x, phenomena[x]} & tested)
    if tested and others:
        measures.append(Measure(MinimalPairs.name, others, label=_OTHER_PARADIGMS))
    return dataclasses.replace(design, measures=measures[1:] if design.primary else measures)
