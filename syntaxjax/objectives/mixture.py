"""The datasets that a run trains on, and how many rows each step takes from each.

`data.path` is the main one. Any others are read in turn before it, or mixed into it.
"""

import functools
import itertools
import logging
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from syntaxjax.config.keys import DataKeys
from syntaxjax.corpus.datasets.dataset import Dataset, Part
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.corpus.overlap import RULES_VERSION, find_copies
from syntaxjax.errors import UserError
from syntaxjax.storage.paths import cache_folder
from syntaxjax.storage.records import digest_of, read_json, write_json

log = logging.getLogger(__name__)

#: They hold paths. It is the datasets that count, and not where they lie.
MIXTURE_KEYS = ("data.stages", "data.mixture")
#: The number of `data.path` among a run's datasets.
MAIN = 0

LabelColumn = Literal["word_tag", "word_relation"]


def parse_stages(text: str) -> list[tuple[str, int]]:
    """Each path in `data.stages`, with the step until which it is read."""
    form = "data.stages must be DATASET=STEP with rising steps, such as data/a=500,data/b=2000"
    stages = _paths_and_numbers(text, form)
    steps = [Fraction(0), *(step for _, step in stages)]
    if any(end <= start or end % 1 for start, end in itertools.pairwise(steps)):
        raise UserError(f"{form}, and is {text!r}. Steps count from the start of the run.")
    return [(path, int(step)) for path, step in stages]


def parse_shares(text: str) -> list[tuple[str, Fraction]]:
    """Each path in `data.mixture`, with its share of the rows."""
    form = "data.mixture must be DATASET=SHARE, such as data/a=0.25,data/b=0.1"
    shares = _paths_and_numbers(text, form)
    if any(share <= 0 for _, share in shares) or sum(share for _, share in shares) >= 1:
        raise UserError(
            f"The shares in data.mixture must be above 0 and add up to less than 1, since "
            f"data.path gets the rest. It is {text!r}."
        )
    return shares


def _paths_and_numbers(text: str, form: str) -> list[tuple[str, Fraction]]:
    entries = [entry.rpartition("=") for entry in text.split(",") if entry.strip()]
    try:
        if all(path.strip() for path, _, _ in entries):
            return [(path.strip(), Fraction(number)) for path, _, number in entries]
    except (ValueError, ZeroDivisionError):
        pass
    raise UserError(f"{form}, and is {text!r}.")


class DataStage(NamedTuple):
    dataset: int  # its number among the run's
    until_step: int


class DataShare(NamedTuple):
    dataset: int
    share: Fraction  # of the rows after the last stage


class Mixture:
    """A dataset that is named twice has one number, and goes on where it had stopped."""

    def __init__(self, keys: DataKeys, main: Dataset) -> None:
        self.main, self.datasets, self._batch_size = main, [main], keys.batch_size
        self.stages = [DataStage(self._add(path), x) for path, x in parse_stages(keys.stages)]
        self.shares = [DataShare(self._add(path), x) for path, x in parse_shares(keys.mixture)]
        mixed = [MAIN, *(number for number, _ in self.shares)]
        if repeated := [number for number in mixed if mixed.count(number) > 1]:
            raise UserError(
                f"The mixture has the text of {self.datasets[repeated[0]].path} twice. Name each "
                "dataset once in data.mixture, and leave out data.path, which gets the rest."
            )

    def _add(self, path: str) -> int:
        dataset = Dataset(path)
        known = [other.train.fingerprint for other in self.datasets]
        if not dataset.tokenizer.encodes_like(self.main.tokenizer):
            raise UserError(
                f"{dataset.path} was made with another tokenizer than {self.main.path}. Prepare "
                f"its text with `prepare --tokenizer {self.main.path}`."
            )
        if dataset.train.fingerprint in known:
            return known.index(dataset.train.fingerprint)
        self.datasets.append(dataset)
        return len(known)

    @property
    def digests(self) -> dict[str, str]:
        """By each key that is set, a hash of its numbers and of its datasets' contents."""
        fingerprints = [dataset.train.fingerprint for dataset in self.datasets]
        stages = [f"{fingerprints[number]}={step}" for number, step in self.stages]
        shares = [f"{fingerprints[number]}={share}" for number, share in self.shares]
        by_key = zip(MIXTURE_KEYS, (stages, shares), strict=True)
        return {key: digest_of(entries) for key, entries in by_key if entries}

    def rows_before(self, step: int) -> list[int]:
        """By dataset, the rows that the first `step` updates take from it.

        Nothing is drawn at random. Each share is rounded down, of what the earlier ones left, so
        no count ever falls from one step to the next.
        """
        rows, start = [0] * len(self.datasets), 0
        for number, end in self.stages:
            rows[number] += max(0, min(step, end) - start) * self._batch_size
            start = end
        rows_left, share_left = max(0, step - start) * self._batch_size, Fraction(1)
        for number, share in self.shares:
            taken = math.floor(rows_left * share / share_left)
            rows[number] += taken
            rows_left, share_left = rows_left - taken, share_left - share
        rows[MAIN] += rows_left
        return rows

    def steps_reading(self, number: int, steps: int) -> Iterator[int]:
        """Those of a run's `steps` whose batch may have rows of this dataset."""
        start = 0
        for staged, end in self.stages:
            if staged == number:
                yield from range(start, min(end, steps))
            start = end
        if number in (MAIN, *(mixed for mixed, _ in self.shares)):
            yield from range(start, steps)

    def labels(self, column: LabelColumn) -> tuple[str, ...]:
        """The main dataset's tags or relations, and after them those that only others have."""
        names = (name for dataset in self.datasets for name in dataset.training_labels(column))
        return tuple(dict.fromkeys(names))

    def label_numbers(self, dataset: Dataset, column: LabelColumn) -> np.ndarray:
        """By a dataset's own number of a label, the run's. The last entry keeps -1 for none."""
        numbers = map(self.labels(column).index, dataset.training_labels(column))
        return np.array([*numbers, -1], np.int32)

    @functools.cached_property
    def left_out(self) -> list[list[int]]:
        """By dataset, the training sentences that repeat the main one's held-out or test text."""
        return [[], *map(self._copies_of_held_out, self.datasets[1:])]

    def _copies_of_held_out(self, other: Dataset) -> list[int]:
        """Finding them reads all the text, so they are kept for the next run."""
        key = digest_of([RULES_VERSION, self.main.manifest["fingerprint"], other.train.fingerprint])
        file = cache_folder("held_out_copies") / f"{key}.json"
        if not file.is_file():
            log.info("Looking for held-out text in %s.", other.path)
            both = (dataset.manifest.get("derivations", ()) for dataset in (self.main, other))
            texts = functools.partial(_texts, in_any_order=any(map(Reordering.of, both)))
            held_out = itertools.chain(texts(self.main.dev), texts(self.main.test))
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, sorted(find_copies(held_out, texts(other.train))))
        if copies := read_json(file):
            log.warning(
                f"{len(copies):,} of the {len(other.train):,} sentences of {other.path} are not "
                f"trained on, because they repeat held-out text of {self.main.path}."
            )
        return copies


def _texts(part: Part, in_any_order: bool) -> Iterator[str]:
    for index in range(len(part)):
        text, _, _ = part.strings(index)
        yield " ".join(sorted(text.split())) if in_any_order else text
