"""A design's `search`: the values that are tried for each arm, and on which terms."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from syntaxjax.config.keys import KeyValues
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation.measures import MeasureLike
from syntaxjax.finetuning.seeds import require_seeds
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.records import plain

MOST_CANDIDATES = 64  # of one arm
_EXAMPLE = '{"arms": {"baseline": {"optimizer.learning_rate": [0.003, 0.01, 0.03]}, ...}}'


@dataclasses.dataclass(frozen=True)
class Search:
    """docs/studies.md describes the fields."""

    arms: Mapping[str, Mapping[str, Sequence[Any]]]  # by arm and key, the values to try
    seeds: Sequence[int] = (1000,)
    length: float = 1.0
    share: float = 0.1
    files: Mapping[str, PathLike] = dataclasses.field(default_factory=dict)
    measure: "MeasureLike | None" = None
    inherit: bool = False

    @classmethod
    def of(cls, given: Any, arms: Mapping[str, KeyValues]) -> Self:
        """From a design's dictionary. `arms` are all the design's, but for its controls."""
        grids = given.get("arms") if isinstance(given, Mapping) else None
        if not (isinstance(grids, Mapping) and all(isinstance(x, Mapping) for x in grids.values())):
            raise UserError(f"A study's search must be like {_EXAMPLE}.")
        for key in given:
            require_choice("A search's key", key, [field.name for field in dataclasses.fields(cls)])
        for arm in grids:
            require_choice("A searched arm", arm, arms, "A control takes its arm's winner.")
        search = cls(**{**given, "arms": {arm: _grid(arm, grids.get(arm, {})) for arm in arms}})
        search._check()
        for arm in arms:
            if both := sorted(search.inherited_keys(arm) & {*arms[arm], *search.arms[arm]}):
                raise UserError(
                    f"The arm {arm} would inherit {both[0]} from {search.baseline}, but has values "
                    "of its own for it. Drop those, or drop the search's inherit."
                )
        return search

    @property
    def baseline(self) -> str:
        return next(iter(self.arms))

    def inherited_keys(self, arm: str) -> set[str]:
        """Those for which the arm takes the baseline's winning values."""
        return set(self.arms[self.baseline]) if self.inherit and arm != self.baseline else set()

    def _check(self) -> None:
        sizes = {arm: math.prod(map(len, grid.values())) for arm, grid in self.arms.items()}
        for arm, size in sizes.items():
            if size > MOST_CANDIDATES:
                raise UserError(
                    f"The search of {arm} has {size:,} combinations of values, and the most is "
                    f"{MOST_CANDIDATES}. List fewer values or fewer keys."
                )
        if len(set(sizes.values())) > 1:
            counts = ", ".join(f"{arm} has {size}" for arm, size in sizes.items())
            raise UserError(
                f"A search must try equally many candidates for every arm, but {counts}. An arm "
                "with no key of its own, as the baseline, can try optimizer.learning_rate, and "
                'with "inherit": True the others take its choice.'
            )
        if set(sizes.values()) == {1}:
            raise UserError(f"A search needs two values or more for each arm, as in {_EXAMPLE}.")
        if not (isinstance(self.seeds, Sequence) and all(type(x) is int for x in self.seeds)):
            raise UserError(f"The search's seeds are {self.seeds!r}, but must be like [100, 101].")
        require_seeds(self.seeds)
        if not isinstance(self.inherit, bool):
            raise UserError(f"The search's inherit is {self.inherit!r}, but must be True or False.")
        if not (isinstance(self.length, int | float) and 0 < self.length <= 1):
            raise UserError(
                f"The search's length is {self.length!r}, but must be above 0 and at most 1. It is "
                "a share of the reported runs' steps."
            )
        if not (isinstance(self.share, int | float) and 0 < self.share < 1):
            raise UserError(
                f"The search's share is {self.share!r}, but must be above 0 and below 1, so that "
                "some pairs are tuned on and the others are reported."
            )

    def candidates(self, arm: str) -> list[KeyValues]:
        """Every combination of the arm's values. The last key's vary fastest."""
        grid = self.arms[arm]
        return [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]


def _grid(arm: str, given: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    grid: dict[str, Sequence[Any]] = {}
    for key, listed in given.items():
        values = listed.tolist() if hasattr(listed, "tolist") else listed
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise UserError(
                f"The search of {arm} must give {key} a list of values, not {listed!r}."
            )
        if len(values) > MOST_CANDIDATES:  # it is refused, and may be too long to copy
            grid[key] = values
        else:
            grid[key] = [os.fspath(x) if isinstance(x, os.PathLike) else x for x in values]
    return grid


def keys_at_edge(grid: Mapping[str, Sequence[Any]], winner: KeyValues) -> list[str]:
    """Those whose winning value is the least or the greatest of several numbers."""
    keys = []
    for key, values in plain(grid).items():
        numbers = [value for value in values if type(value) in (int, float)]
        if len(numbers) > 1 and winner[key] in (min(numbers), max(numbers)):
            keys.append(key)
    return keys
