"""Packing the inputs that a model is asked about into rows with little padding.

An input is a row of `Objective.questions`. Shape letters: T tokens in a packed row, M its labels.
"""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.inference.batches import bucket_length
from syntaxjax.objectives.base import ModelInput

_ROW_LENGTHS = (64, 128, 256)
#: A row has room for one input in this many tokens.
TOKENS_PER_INPUT = 6


class PackedRow(NamedTuple):
    #: The number of each input that it holds, with the places of that input's labels in `labels`.
    inputs: list[tuple[int, np.ndarray | slice]]
    #: [T] `tokens`, `positions` and `segments`; [M] `labels`, and the positions `at` that predict.
    arrays: ModelInput


def _usual_length(lengths: Sequence[int]) -> int:
    """Attention costs more in a long row, and a row that holds under three inputs packs badly."""
    wanted = 3 * sum(lengths) / len(lengths)
    return next((length for length in _ROW_LENGTHS if length >= wanted), _ROW_LENGTHS[-1])


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    array = np.zeros(length, np.int32)
    array[: len(values)] = values
    return array


def side_by_side(inputs: Sequence[ModelInput]) -> Iterator[PackedRow]:
    """Inputs with one `label` each, as segments. A row takes the longest that fits, in turn."""
    lengths = [len(row["tokens"]) for row in inputs]
    usual, waiting = _usual_length(lengths), collections.defaultdict(list)
    for number, length in enumerate(lengths):
        waiting[length].append(number)
    available = sorted(waiting)
    while available:
        size = free = max(usual, bucket_length(available[-1], 2 * available[-1]))
        numbers: list[int] = []
        while len(numbers) < size // TOKENS_PER_INPUT and (fit := bisect.bisect(available, free)):
            length = available[fit - 1]
            numbers.append(waiting[length].pop())
            free -= length
            if not waiting[length]:
                available.remove(length)
        rows, sizes = [inputs[n] for n in numbers], [lengths[n] for n in numbers]
        starts = np.cumsum([0, *sizes[:-1]])
        arrays = {
            "tokens": _padded(np.concatenate([row["tokens"] for row in rows]), size),
            "positions": _padded(np.arange(size - free) - starts.repeat(sizes), size),
            "segments": _padded(np.arange(1, len(rows) + 1).repeat(sizes), size),
            "at": starts + [row["at"] for row in rows],
            "labels": [row["label"] for row in rows],
        }
        yield PackedRow([(number, np.s_[i : i + 1]) for i, number in enumerate(numbers)], arrays)


def prefix_trees(inputs: Sequence[ModelInput]) -> Iterator[PackedRow]:
    """Causal inputs with `labels`. The tokens with which several of them start are read once.

    Sorted inputs are the paths of a prefix tree, and a row holds a part of that tree in depth-first
    order. `The dogs sleep`, `The dogs sleeps` and `The cat sleeps` make this row:

        tokens     <s>  The  cat  dogs
        positions  0    1    2    2
        labels     The  cat  sleeps  dogs  sleep  sleeps
        at         0    1    2       1     3      3
    """
    lengths = [len(row["tokens"]) for row in inputs]
    usual, by_size = _usual_length(lengths), collections.defaultdict(list)
    for number, length in enumerate(lengths):
        by_size[usual if length <= usual else bucket_length(length, 2 * length)].append(number)
    for size, numbers in by_size.items():
        yield from _trees(inputs, np.array(numbers), size)


def _trees(inputs: Sequence[ModelInput], numbers: np.ndarray, size: int) -> Iterator[PackedRow]:
    """Rows of `size` tokens and twice as many labels, for N inputs of at most L tokens."""
    chosen = [inputs[number] for number in numbers.tolist()]
    lengths = np.array([len(row["tokens"]) for row in chosen])
    depth = np.arange(lengths.max())
    paths_NL2 = np.full((len(chosen), len(depth), 2), -1, np.int32)  # a token, and then its label
    paths_NL2[depth < lengths[:, None]] = np.transpose(
        [np.concatenate([row[name] for row in chosen]) for name in ("tokens", "labels")]
    )
    order = np.argsort([path.tobytes() for path in paths_NL2], kind="stable")
    paths_NL2, lengths, numbers = paths_NL2[order], lengths[order], numbers[order]

    # How many tokens, and how many labels, each path shares with the one before it in its row.
    steps = paths_NL2.reshape(len(order), -1)
    alike = np.logical_and.accumulate(steps == np.roll(steps, 1, axis=0), axis=1).sum(axis=1)
    old_tokens, old_labels = np.minimum([(alike + 1) // 2, alike // 2], lengths)
    firsts = _first_paths(lengths, lengths - old_tokens, lengths - old_labels, size)
    old_tokens[firsts] = old_labels[firsts] = 0
    row_of = np.searchsorted(firsts, np.arange(len(order)), side="right") - 1
    is_used_NL = depth < lengths[:, None]

    def places(old: np.ndarray, width: int) -> np.ndarray:
        """Of the paths' entries in a flat [rows, width] array. Old ones lie where they were."""
        new = lengths - old
        before = np.cumsum(new) - new
        start = row_of * width + before - before[firsts][row_of]
        is_new_NL = is_used_NL & (depth >= old[:, None])
        own_NL = np.where(is_new_NL, (start - old)[:, None] + depth, 0)
        return np.maximum.accumulate(own_NL, axis=0)[is_used_NL]

    def rows(values: np.ndarray | int, places: np.ndarray, width: int, pad: int = 0) -> np.ndarray:
        array = np.full((len(firsts), width), pad, np.int32)
        array.put(places, values)
        return array

    nodes, slots = places(old_tokens, size), places(old_labels, 2 * size)
    tokens, labels = paths_NL2[is_used_NL].T
    path_of, positions = is_used_NL.nonzero()
    arrays = {
        "tokens": rows(tokens, nodes, size),
        "positions": rows(positions, nodes, size),
        "segments": rows(1, nodes, size),
        "at": rows(nodes % size, slots, 2 * size),
        "labels": rows(labels, slots, 2 * size, pad=-1),
    }
    asked = slots[labels >= 0] % (2 * size)
    ends = np.searchsorted(path_of[labels >= 0], np.arange(len(order) + 1)).tolist()
    for row, (first, last) in enumerate(itertools.pairwise([*firsts, len(order)])):
        held = [(numbers[path], asked[ends[path] : ends[path + 1]]) for path in range(first, last)]
        yield PackedRow(held, {name: array[row] for name, array in arrays.items()})


def _first_paths(
    lengths: np.ndarray, new_tokens: np.ndarray, new_labels: np.ndarray, size: int
) -> list[int]:
    """The paths that start a row, because the row before has no room for them."""
    firsts, tokens, labels = [], size + 1, 0
    for path, (length, more_tokens, more_labels) in enumerate(
        zip(lengths.tolist(), new_tokens.tolist(), new_labels.tolist(), strict=True)
    ):
        tokens, labels = tokens + more_tokens, labels + more_labels
        if tokens > size or labels > 2 * size:
            firsts.append(path)
            tokens = labels = length
    return firsts
