"""Choosing the tokens to hide: one by one, by whole words, or in spans.

Shape letters: B rows, T tokens, M slots for chosen tokens.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

#: Room for the last word or span of a row to run past the wanted number of tokens.
SPARE_SLOTS = 8


class Choice(NamedTuple):
    positions: np.ndarray  # [B, M]
    is_used: np.ndarray  # [B, M]
    fates: np.ndarray  # [B, M] uniform in [0, 1), and the same within a word or span


def slots_for(rate: float, length: int, spare: int = 0) -> int:
    return min(length, math.ceil(rate * length) + spare)


def choose_tokens(
    is_text_BT: np.ndarray, rate: float, slots: int, random: np.random.Generator
) -> Choice:
    """A row of n text tokens gets rate * n of them, rounded up or down at random.

    Each token is then chosen with probability `rate` exactly, and ceil(rate * T) slots are enough.
    """
    wanted = np.floor(rate * is_text_BT.sum(axis=1) + random.random(len(is_text_BT)))
    draws = np.where(is_text_BT, random.random(is_text_BT.shape), 2)
    positions = np.argsort(draws, axis=1, kind="stable")[:, :slots].astype(np.int32)
    return Choice(positions, np.arange(slots) < wanted[:, None], random.random(positions.shape))


def choose_units(
    is_text_BT: np.ndarray,
    starts_BT: np.ndarray,
    rate: float,
    slots: int,
    random: np.random.Generator,
) -> Choice:
    """Whole units in a random order, until a row of n text tokens has rate * n on average.

    A unit runs from one of `starts` to the next, or to the text's end. The unit that would pass
    rate * n is taken with the probability that keeps the mean, if it fits the slots.
    """
    is_text, at = is_text_BT > 0, np.arange(is_text_BT.shape[1])
    starts = starts_BT | ~is_text | ~np.roll(is_text, 1, axis=1)
    first = np.maximum.accumulate(np.where(starts, at, 0), axis=1)
    ends = np.where(np.roll(starts, -1, axis=1), at + 1, len(at))
    sizes = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1] - first

    def one_draw_a_unit() -> np.ndarray:
        return np.take_along_axis(random.random(is_text.shape), first, axis=1)

    draws = np.where(is_text, one_draw_a_unit(), 2)
    positions = np.argsort(draws, axis=1, kind="stable")[:, :slots].astype(np.int32)

    def in_slots(x_BT: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x_BT, positions, axis=1)

    before, size = np.arange(slots) - in_slots(at - first), in_slots(sizes)
    wanted = rate * is_text.sum(axis=1, keepdims=True)
    is_wanted = before + size * random.random(wanted.shape) < wanted
    is_used = in_slots(is_text) & is_wanted & (before + size <= slots)
    return Choice(positions, is_used, in_slots(one_draw_a_unit()))


def word_starts(rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """[B, T]. The pieces of a word that is longer than a row each count as a word."""
    word_ids = rows["word_ids"]
    return (word_ids == np.arange(word_ids.shape[1])) | (word_ids < 0)


def span_starts(shape: tuple[int, ...], longest: int, random: np.random.Generator) -> np.ndarray:
    """[B, T] cuts each row into spans whose lengths are uniform from 1 to `longest`."""
    rows, length = shape
    cuts = np.cumsum(random.integers(1, longest + 1, shape), axis=1)
    starts = np.zeros((rows, length + 1), bool)
    np.put_along_axis(starts, np.minimum(cuts, length), True, axis=1)
    return starts[:, :length]


def hidden(
    tokens_BT: np.ndarray,
    choice: Choice,
    mask_share: float,
    random_share: float,
    tokenizer: Tokenizer,
    random: np.random.Generator,
) -> dict[str, np.ndarray]:
    """The `tokens` that the model sees, and [B, M] `labels` with their positions, `scored`."""
    original = np.take_along_axis(tokens_BT, choice.positions, axis=1)
    fates = np.where(choice.is_used, choice.fates, np.inf)
    shown = np.select(
        [fates < mask_share, fates < mask_share + random_share],
        [tokenizer.special("mask"), random.choice(_ordinary_ids(tokenizer), fates.shape)],
        original,
    )
    tokens = tokens_BT.copy()
    np.put_along_axis(tokens, choice.positions, shown, axis=1)
    labels = np.where(choice.is_used, original, -1)
    return {"tokens": tokens, "scored": choice.positions, "labels": labels}


@functools.lru_cache(maxsize=2)
def _ordinary_ids(tokenizer: Tokenizer) -> np.ndarray:
    return np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)
