"""Fitting a small probe to the states of a treebank's words, in every layer at once.

Shape letters: L layers with the embeddings, W words in a batch, D width.
"""

import contextlib
import functools
import itertools
import math
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.hidden_states import WordStates, numbered_states
from syntaxjax.inference.text import DataSummary, Text
from syntaxjax.models.architecture import Params
from syntaxjax.probes.base import TREE_HELP, Probe
from syntaxjax.runs.loading import Model

FITTING_HELP = TREE_HELP | {
    "train": "Trees to fit on; by default a dataset's training part, or half of the files' trees.",
    "train_limit": "The sentences to fit on; by default twice the limit, or 10,000.",
}
WORDS_IN_A_BATCH = 256
_EPOCHS, _FEWEST_STEPS = 8, 300
_VALIDATION_EVERY = 10
_MOST_TRAINING_SENTENCES = 10_000

Targets = dict[str, np.ndarray]
#: (parameters, [L, W, D] states, targets) -> the sum over the layers of each one's loss.
ProbeLoss = Callable[[Params, jax.Array, Targets], jax.Array]


class FittedProbe(Probe):
    needs = ("treebank",)
    in_every_study = in_all = False  # fitting takes longer than all the rest
    reads_training_part = True
    section = "Syntax in the hidden states"


class Spool:
    """Sentences whose states are in a temporary file, since memory could not hold them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, list[int]()
        self.sizes: list[int] = []
        self.texts: list[str] = []

    def append(self, sentence: WordStates) -> None:
        self._offsets.append(self._file.seek(0, 2))
        self.sizes.append(len(sentence.forms))
        self.texts.append(" ".join(sentence.forms))
        pickle.dump(sentence, self._file, pickle.HIGHEST_PROTOCOL)

    def where(self, is_kept: np.ndarray) -> "Spool":
        part = Spool(self._file)
        part._offsets = list(itertools.compress(self._offsets, is_kept))
        part.sizes = list(itertools.compress(self.sizes, is_kept))
        part.texts = list(itertools.compress(self.texts, is_kept))
        return part

    def with_copies_summed(self, values: ArrayLike) -> np.ndarray:
        """From a value for each sentence. An interval must not take copies for new evidence."""
        numbers = _numbered(self.texts)
        return np.bincount([numbers[text] for text in self.texts], np.asarray(values))

    def read(self, index: int) -> WordStates:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)  # only what `append` wrote, to a file without a name

    def __iter__(self) -> Iterator[WordStates]:
        return map(self.read, range(len(self.sizes)))


class Splits:
    """Sentences to fit a probe on, a tenth as many to choose its layer on, and those to score.

    The first two come from `train`, or else from the training part of the dataset in `data`.
    Files that come without `train` are halved: every second sentence is scored.
    The copies of a sentence stay together.
    """

    def __init__(
        self,
        model: Model,
        data: TextData | None,
        limit: int | None,
        train: TextData | None,
        train_limit: int | None,
        encoding: str,
    ) -> None:
        require_positive(train_limit=train_limit)
        self._scored, self._fitted = Text(model, data, limit, encoding), None
        if is_named(train) or self._scored.dataset:
            train_limit = train_limit or (2 * limit if limit else _MOST_TRAINING_SENTENCES)
            source = train if is_named(train) else data
            self._fitted = self._scored.separate(source, train_limit, "--train")
        elif train_limit:
            raise UserError("--train_limit needs --train, or a dataset in --data.")

    @contextlib.contextmanager
    def states(self, model: Model) -> Iterator["States"]:
        with tempfile.TemporaryFile() as file:
            test, numbers, read = _spool(model, self._scored, file)
            fitted_on: DataSummary | str = "every second sentence"
            if self._fitted:
                fitted, numbers, fitted_on = _spool(model, self._fitted, file)
            else:
                is_even = numbers % 2 == 0
                fitted, test = test.where(is_even), test.where(~is_even)
                numbers = numbers[is_even] // 2
            validates = numbers % _VALIDATION_EVERY == 0
            train, validation = fitted.where(~validates), fitted.where(validates)
            if not (train.sizes and validation.sizes and test.sizes):
                raise UserError(
                    f"{self._scored.name} has too few trees to fit and score a probe. The copies "
                    "of a sentence count as one."
                )
            sizes = {"sentences_fitted": len(train.sizes), "sentences_scored": len(test.sizes)}
            yield States(train, validation, test, {**sizes, **read, "fitted_on": fitted_on})


def _spool(model: Model, text: Text, file: IO[bytes]) -> tuple[Spool, np.ndarray, DataSummary]:
    """The sentences, each one's place among the text's different sentences, and what was read."""
    spool, by_position = Spool(file), dict[int, str]()
    for position, sentence in numbered_states(model, text):  # not in the text's order
        by_position[position] = " ".join(sentence.forms)
        if len(sentence.forms) > WORDS_IN_A_BATCH:
            text.skipped["too_long"] += 1
        else:
            spool.append(sentence)
    numbers = _numbered([by_position[position] for position in sorted(by_position)])
    return spool, np.array([numbers[words] for words in spool.texts], int), text.trees_summary()


def _numbered(texts: Sequence[str]) -> dict[str, int]:
    return {text: number for number, text in enumerate(dict.fromkeys(texts))}


class States:
    """A model's states on the three splits. Probes read them standardised by dimension.

    A few dimensions of a trained model are far larger than the rest, and would set the step size.
    """

    def __init__(self, train: Spool, validation: Spool, test: Spool, read: DataSummary) -> None:
        self.train, self.validation, self.test, self.read = train, validation, test, read
        self.layers, _, self.width = train.read(0).hidden.shape
        total, squares = np.zeros((2, self.layers, self.width))
        for sentence in train:
            total += sentence.hidden.sum(axis=1, dtype=np.float64)
            squares += np.square(sentence.hidden, dtype=np.float64).sum(axis=1)
        mean = total / sum(train.sizes)
        deviation = np.sqrt(np.maximum(squares / sum(train.sizes) - mean**2, 0))
        is_constant = deviation <= 1e-6 * np.abs(mean)
        self._mean = mean[:, None].astype(np.float32)
        self._scale = (1 / np.where(is_constant, np.inf, deviation))[:, None].astype(np.float32)

    def standardised(self, sentence: WordStates) -> np.ndarray:
        """[L, words, D]"""
        return (sentence.hidden - self._mean) * self._scale

    def fit(
        self,
        loss: ProbeLoss,
        params: Params,
        targets_of: Callable[[Sequence[WordStates]], Targets],
        rate: float,
        random: np.random.Generator,
    ) -> Params:
        """By Adam, at `rate` / sqrt(D) falling linearly to 0.

        `targets_of` gets a batch's sentences, whose words lie end to end and are padded to W.
        """
        batches = [batch for _ in range(_EPOCHS) for batch in _batches(self.train.sizes, random)]
        while len(batches) < _FEWEST_STEPS:
            batches += _batches(self.train.sizes, random)
        opt_state = optax.adam(1.0).init(params)
        for step, batch in enumerate(with_progress(batches, "updates")):
            sentences = list(map(self.train.read, batch))
            hidden = np.concatenate(list(map(self.standardised, sentences)), axis=1)
            hidden = np.pad(hidden, [(0, 0), (0, WORDS_IN_A_BATCH - hidden.shape[1]), (0, 0)])
            targets = targets_of(sentences)
            step_size = np.float32(rate / math.sqrt(self.width) * (1 - step / len(batches)))
            jax.block_until_ready(params)  # keeps batches from queueing up in memory
            params, opt_state = _update(loss, params, opt_state, hidden, targets, step_size)
        return jax.device_get(params)


def _batches(sizes: Sequence[int], random: np.random.Generator) -> Iterator[list[int]]:
    """One epoch of the sentences' indices."""
    batch: list[int] = []
    words = 0
    for index in random.permutation(len(sizes)).tolist():
        if words + sizes[index] > WORDS_IN_A_BATCH:
            yield batch
            batch, words = [], 0
        batch.append(index)
        words += sizes[index]
    yield batch


@functools.partial(jax.jit, static_argnums=0)
def _update(
    loss: ProbeLoss,
    params: Params,
    opt_state: optax.OptState,
    hidden: jax.Array,
    targets: Targets,
    rate: jax.Array,
) -> tuple[optax.Params, optax.OptState]:
    updates, opt_state = optax.adam(rate).update(jax.grad(loss)(params, hidden, targets), opt_state)
    return optax.apply_updates(params, updates), opt_state
