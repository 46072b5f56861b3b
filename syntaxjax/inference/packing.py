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
#: The output layer is computed for this many inputs in each row, however many it holds.
INPUTS_IN_A_ROW = 8


class PackedRow(NamedTuple):
    #: The number of each input that it holds, with the places of that input's labels in `labels`.
    inputs: list[tuple[int, np.ndarray | slice]]
    #: [T] `tokens`, `positions` and `segments`; [M] `labels`, and the positions `at` that predict.
    arrays: ModelInput


def _usual_length(lengths: Sequence[int]) -> int:
    """Attention costs more in a long row, and a row that holds under three inputs packs badly."""
    wanted = 3 * sum(lengths) / len(lengths)
    return next((length for length in _ROW_LENGTHS if length >= wanted), _ROW_LENGTHS[-1])


def side_by_side(inputs: Sequence[ModelInput]) -> Iterator[PackedRow]:
    """Inputs with one `label` each, as segments."""
    lengths = [len(row["tokens"]) for row in inputs]
    for size, rows in _fill_rows(lengths).items():
        numbers, counts = list(itertools.chain(*rows)), np.array(list(map(len, rows)))
        chosen, sizes = [inputs[n] for n in numbers], np.take(lengths, numbers)
        # Of each input: its row, its place among that row's inputs, and its first token's place.
        row_of, slot = np.arange(len(rows)).repeat(counts), _count_within(counts)
        before = np.cumsum(sizes) - sizes
        start = before - before[slot == 0][row_of]
        positions = _count_within(sizes)
        cells, slots = (row_of * size + start).repeat(sizes) + positions, row_of * size + slot
        shape = len(rows), size
        arrays = {
            "tokens": _placed(np.concatenate([row["tokens"] for row in chosen]), cells, shape),
            "positions": _placed(positions, cells, shape),
            "segments": _placed(slot.repeat(sizes) + 1, cells, shape),
            "at": _placed(start + [row["at"] for row in chosen], slots, shape),
            "labels": _placed(np.array([row["label"] for row in chosen]), slots, shape, -1),
        }
        for row, held in enumerate(rows):
            yield PackedRow(
                [(number, slice(i, i + 1)) for i, number in enumerate(held)],
                {name: array[row] for name, array in arrays.items()},
            )


def _fill_rows(lengths: Sequence[int]) -> dict[int, list[list[int]]]:
    """By their length, rows as lists of inputs. A row takes the longest that fits, in turn."""
    usual, waiting = _usual_length(lengths), collections.defaultdict(list)
    for number, length in enumerate(lengths):
        waiting[length].append(number)
    available, rows = sorted(waiting), collections.defaultdict(list)
    while available:
        size = free = _row_length(available[-1], usual)
        row: list[int] = []
        while len(row) < INPUTS_IN_A_ROW and (fit := bisect.bisect(available, free)):
            length = available[fit - 1]
            row.append(waiting[length].pop())
            free -= length
            if not waiting[length]:
                available.remove(length)
        rows[size].append(row)
    return rows


def _row_length(longest: int, usual: int) -> int:
    return usual if longest <= usual else bucket_length(longest, 2 * longest)


def _count_within(sizes: np.ndarray) -> np.ndarray:
    """[0, 1, 0, 1, 2] for [2, 3]."""
    return np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes)


def _placed(
    values: np.ndarray | int, places: np.ndarray, shape: tuple[int, int], padding: int = 0
) -> np.ndarray:
    """`places` count through the whole array, row after row."""
    array = np.full(shape, padding, np.int32)
    array.put(places, values)
    return array


def prefix_trees(
    inputs: Sequence[ModelInput], usual: int = _ROW_LENGTHS[-1]
) -> Iterator[PackedRow]:
    """Causal inputs with `labels`. The tokens with which several of them start are read once.

    Sorted inputs are the paths of a prefix tree, and a row holds a part of that tree in depth-first
    order. `The dogs sleep`, `The dogs sleeps` and `The cat sleeps` make this row:

        tokens     <s>  The  cat  dogs
        positions  0    1    2    2
        labels     The  cat  sleeps  dogs  sleep  sleeps
        at         0    1    2       1     3      3

    A row has the `usual` length, unless an input needs more.
    """
    by_size = collections.defaultdict(list)
    for number, row in enumerate(inputs):
        by_size[_row_length(len(row["tokens"]), usual)].append(number)
    for size, numbers in by_size.items():
        yield from _trees(inputs, np.array(numbers), size)


def _trees(inputs: Sequence[ModelInput], numbers: np.ndarray, size: int) -> list[PackedRow]:
    """Rows of `size` tokens and twice as many labels, for N inputs of at most L tokens."""
    chosen = [inputs[number] for number in numbers.tolist()]
    lengths = np.array([len(row["tokens"]) for row in chosen])
    depth = np.arange(lengths.max())
    paths_NL2 = np.full((len(chosen), len(depth), 2), -1, np.int32)  # a token, and then its label
    paths_NL2[depth < lengths[:, None]] = np.transpose(
        [np.concatenate([row[name] for row in chosen]) for name in ("tokens", "labels")]
    )
    order = np.argsort(paths_NL2.reshape(len(chosen), -1).view(f"S{paths_NL2[0].nbytes}")[:, 0])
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

    nodes, slots = places(old_tokens, size), places(old_labels, 2 * size)
    tokens, labels = paths_NL2[is_used_NL].T
    path_of, positions = is_used_NL.nonzero()
    by_token, by_label = (len(firsts), size), (len(firsts), 2 * size)
    arrays = {
        "tokens": _placed(tokens, nodes, by_token),
        "positions": _placed(positions, nodes, by_token),
        "segments": _placed(1, nodes, by_token),
        "at": _placed(nodes % size, slots, by_label),
        "labels": _placed(labels, slots, by_label, -1),
    }
    asked = slots[labels >= 0] % (2 * size)
    ends = np.searchsorted(path_of[labels >= 0], np.arange(len(order) + 1)).tolist()
    held = [(n, asked[a:b]) for n, a, b in zip(numbers.tolist(), ends, ends[1:], strict=False)]
    return [
        PackedRow(held[first:last], {name: array[row] for name, array in arrays.items()})
        for row, (first, last) in enumerate(itertools.pairwise([*firsts, len(order)]))
    ]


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
