"""Scoring a causal pair in one row, so that the tokens before its difference are read once.

The row holds the shared tokens, the rest of the first sentence, and the rest of the second. Each
rest keeps its own positions, and sees the shared tokens and itself. A score then
depends on the pair's other sentence in its last digits, and on nothing else in the data.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from syntaxjax.inference.batches import is_costly, map_rows
from syntaxjax.inference.scoring import log_probabilities, token_scores
from syntaxjax.models.networks import Network, network_class
from syntaxjax.objectives.base import Framed, Row
from syntaxjax.runs.loading import Model

_SHARED, _FIRST, _SECOND = range(3)


def pair_token_scores(model: Model, sequences: Sequence[Framed], scoring: str) -> list[np.ndarray]:
    """What `token_scores` gives, for sequences that come in twos."""
    is_causal = model.objective.scores_left_to_right(scoring)
    if not (is_causal and is_costly(model) and _takes_branches(model)):
        return token_scores(model, sequences, scoring)
    rows = [_only_row(model, sequence, scoring) for sequence in sequences]
    joined = {
        index: _joined(first, second)
        for index in range(0, len(rows), 2)
        if (first := rows[index]) and (second := rows[index + 1])
    }
    scores = {}
    for index, values in map_rows(log_probabilities, model, joined.items(), close_fit=True):
        branches, labels = joined[index]["branches"], joined[index]["labels"]
        for own, other_branch in ((index, _SECOND), (index + 1, _FIRST)):
            asked = np.flatnonzero((branches != other_branch) & (labels >= 0))
            scores[own] = values[asked].astype(np.float64)
    if left := [index for index in range(len(rows)) if index not in scores]:
        scores |= zip(left, token_scores(model, [sequences[i] for i in left], scoring), strict=True)
    return [scores[index] for index in range(len(rows))]


def _takes_branches(model: Model) -> bool:
    """Relative biases and local windows go by a token's place in the row, not by its position."""
    architecture = model.architecture
    has_our_body = network_class(architecture).make_body.__code__ is Network.make_body.__code__
    has_windows = any(map(architecture.is_local, range(architecture.layers)))
    return has_our_body and architecture.positions != "relative" and not has_windows


def _only_row(model: Model, sequence: Framed, scoring: str) -> Row | None:
    """If one row of tokens and labels scores the whole sequence."""
    rows = [*itertools.islice(model.objective.questions(model.tokenizer, sequence, scoring), 2)]
    is_plain = len(rows) == 1 and rows[0].keys() - {"causal"} == {"tokens", "labels"}
    return rows[0] if is_plain and rows[0].get("causal", model.objective.causal) else None


def _joined(first: Row, second: Row) -> Row:
    lengths = len(first["tokens"]), len(second["tokens"])
    shorter = min(lengths)
    differs = [first[name][:shorter] != second[name][:shorter] for name in ("tokens", "labels")]
    shared = int(np.append(np.any(differs, axis=0), True).argmax())
    sizes = shared, lengths[0] - shared, lengths[1] - shared
    return {
        "tokens": np.concatenate([first["tokens"], second["tokens"][shared:]]),
        "labels": np.concatenate([first["labels"], second["labels"][shared:]]),
        "positions": np.concatenate([np.arange(lengths[0]), np.arange(shared, lengths[1])]),
        "branches": np.repeat([_SHARED, _FIRST, _SECOND], sizes),
        "causal": True,
    }
