"""Fitting a small probe to the states of a treebank's words, in every layer at once.

Shape letters: L layers with the embeddings, W words in a batch, D width.
"""

import collections
import contextlib
import functools
import itertools
import math
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import jax
import numpy as np
import optax

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.text import Text, with_progress
from syntaxjax.inference.trees import trees_summary
from syntaxjax.models.architecture import Params
from syntaxjax.probes.representations.word_states import WordStates, numbered_states
from syntaxjax.runs.loading import Model

WORDS_IN_A_BATCH = 256
_EPOCHS, _FEWEST_STEPS = 8, 300
_VALIDATION_EVERY = 10
_MOST_TRAINING_SENTENCES = 10_000

#: (parameters, [L, W, D] states, targets) -> the sum over the layers of each one's loss.
ProbeLoss = Callable[[Params, jax.Array, Any], jax.Array]


class Spool:
    """Sentences in a temporary file, so that memory does not grow with their number."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, list[int]()
        self.sizes: list[int] = []

    def append(self, sentence: WordStates) -> None:
        self._offsets.append(self._file.seek(0, 2))
        self.sizes.append(len(sentence.forms))
        pickle.dump(sentence, self._file, pickle.HIGHEST_PROTOCOL)

    def read(self, index: int) -> WordStates:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)  # only what `append` wrote, to a file without a name

    def __iter__(self) -> Iterator[WordStates]:
        return map(self.read, range(len(self.sizes)))


class Splits:
    """Sentences to fit a probe on, a tenth as many to choose its layer on, and those to score.

    The first two come from `train`, or else from the training part of the dataset in `data`.
    Files that come without `train` are halved: every second sentence is scored.
    """

    def __init__(
        self,
        model: Model,
        data: TextData | None,
        train: TextData | None,
        limits: tuple[int | None, int | None],
        encoding: str,
    ) -> None:
        """`limits` are of `data` and of `train`; the second is by default twice the first."""
        limit, train_limit = limits
        require_positive(train_limit=train_limit)
        self._scored, self._fitted = Text(model, data, limit, encoding), None
        if is_named(train) or self._scored.is_dataset:
            train_limit = train_limit or (2 * limit if limit else _MOST_TRAINING_SENTENCES)
            source = train if is_named(train) else data
            self._fitted = Text(model, source, train_limit, encoding, "train")
            if self._scored.shares_files_with(self._fitted):
                raise UserError("--train names a file of --data. Name other trees, or drop it.")
        elif train_limit:
            raise UserError("--train_limit needs --train, or a dataset in --data.")

    @contextlib.contextmanager
    def states(self, model: Model) -> Iterator["States"]:
        with contextlib.ExitStack() as files:
            train, validation, test = (
                Spool(files.enter_context(tempfile.TemporaryFile())) for _ in range(3)
            )

            def to_fit(number: int) -> Spool:
                return train if number % _VALIDATION_EVERY else validation

            if self._fitted:
                read = _spool(model, self._scored, lambda number: test)
                read["fitted_on"] = _spool(model, self._fitted, to_fit)
            else:
                read = _spool(model, self._scored, lambda n: test if n % 2 else to_fit(n // 2))
                read["fitted_on"] = "every second sentence"
            if not (train.sizes and validation.sizes and test.sizes):
                raise UserError(f"{self._scored.name} has too few trees to fit and score a probe.")
            sizes = {"sentences_fitted": len(train.sizes), "sentences_scored": len(test.sizes)}
            yield States(train, validation, test, sizes | read)


def _spool(model: Model, text: Text, place: Callable[[int], Spool]) -> dict[str, Any]:
    skipped = collections.Counter[str]()
    for number, sentence in numbered_states(model, text, skipped):
        if len(sentence.forms) > WORDS_IN_A_BATCH:
            skipped["too_long"] += 1
        else:
            place(number).append(sentence)
    return trees_summary(text, skipped)


class States:
    """A model's states on the three splits. Probes read them standardised by dimension.

    A few dimensions of a trained model are far larger than the rest, and would set the step size.
    """

    def __init__(self, train: Spool, validation: Spool, test: Spool, read: dict[str, Any]) -> None:
        self.train, self.validation, self.test, self.read = train, validation, test, read
        total: Any = 0
        squares: Any = 0
        for sentence in train:
            hidden = sentence.hidden.astype(np.float64)
            total, squares = total + hidden.sum(1), squares + np.square(hidden).sum(1)
        mean = total / sum(train.sizes)
        deviation = np.sqrt(np.maximum(squares / sum(train.sizes) - mean**2, 0))
        is_constant = deviation <= 1e-6 * np.abs(mean)
        self._mean = mean[:, None].astype(np.float32)
        self._scale = (1 / np.where(is_constant, np.inf, deviation))[:, None].astype(np.float32)
        self.layers, self.width = mean.shape

    def standardised(self, sentence: WordStates) -> np.ndarray:
        """[L, words, D]"""
        return (sentence.hidden - self._mean) * self._scale

    def fit(
        self,
        loss: ProbeLoss,
        params: Params,
        targets_of: Callable[[Sequence[WordStates]], Any],
        rate: float,
        random: np.random.Generator,
    ) -> Params:
        """By Adam, at `rate` / sqrt(D) falling linearly to 0.

        `targets_of` gets a batch's sentences, whose words lie end to end and are padded to W.
        """
        batches: list[list[int]] = []
        for epoch in itertools.count():
            if epoch >= _EPOCHS and len(batches) >= _FEWEST_STEPS:
                break
            batches += _batches(self.train.sizes, random)
        moments = optax.adam(1.0).init(params)
        for step, batch in enumerate(with_progress(batches, "updates")):
            sentences = list(map(self.train.read, batch))
            hidden, used = np.zeros((self.layers, WORDS_IN_A_BATCH, self.width), np.float32), 0
            for sentence in sentences:
                hidden[:, used : (used := used + len(sentence.forms))] = self.standardised(sentence)
            now = np.float32(rate / math.sqrt(self.width) * (1 - step / len(batches)))
            # Waiting for the last update keeps batches from queueing up in memory.
            inputs = jax.block_until_ready(params), moments, hidden, targets_of(sentences), now
            params, moments = _update(loss, *inputs)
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
    loss: ProbeLoss, params: Params, moments: Any, hidden: jax.Array, targets: Any, rate: jax.Array
) -> tuple[Any, Any]:
    changes, moments = optax.adam(rate).update(jax.grad(loss)(params, hidden, targets), moments)
    return optax.apply_updates(params, changes), moments
