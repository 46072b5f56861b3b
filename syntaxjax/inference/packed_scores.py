"""The programs that give the log-probabilities of the labels in packed rows.

Shape letters: B rows, T tokens, M labels in a row, D width, V vocabulary.
"""

import jax
import jax.numpy as jnp

from syntaxjax.inference.batches import on_cpu
from syntaxjax.inference.packing import INPUTS_IN_A_ROW
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention import KeysValues
from syntaxjax.models.attention_mask import AttentionMask
from syntaxjax.models.cpu_kernels import barrier
from syntaxjax.models.layers import take_positions
from syntaxjax.models.networks import LanguageModel, MaskedLM, bind
from syntaxjax.models.transformer import Rows

#: The most tokens in an input of `score_short_trees`.
SHORT = 48
_SPAN = 32
_VOCABULARY_PART = 128


def score_segments(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, M] for the rows of `side_by_side`."""
    at, labels = rows["at"][:, :INPUTS_IN_A_ROW], rows["labels"][:, :INPUTS_IN_A_ROW]
    network = bind(architecture, params)
    return _of_labels(network, network.body(rows, at=at).final, jnp.indices(at.shape)[1], labels)


def score_trees(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, M] for the rows of `prefix_trees`."""
    network = bind(architecture, params)
    hidden = network.body(rows, mask=_tree_mask(architecture, rows["positions"])).final
    return _of_labels(network, hidden, rows["at"], rows["labels"])


def score_short_trees(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """As `score_trees`, at a cost for each token that does not grow with the row's length.

    A row is cut into spans. What a token sees before its own span is a part of the path to that
    span's first token, so a span's keys are those of that path, and then its own.
    """
    count, length = rows["tokens"].shape
    spans = {name: rows[name].reshape(-1, _SPAN) for name in ("tokens", "positions", "segments")}

    # The path has, at each depth, the last token of that depth in the spans before.
    own = jnp.broadcast_to(jnp.arange(length), (count, length)).reshape(count, -1, _SPAN)
    is_at_depth = rows["positions"].reshape(*own.shape, 1) == jnp.arange(SHORT)
    last_in_span = jnp.where(is_at_depth, own[..., None], 0).max(axis=2)
    path = jnp.roll(jax.lax.cummax(last_in_span, axis=1), 1, axis=1)
    keys = jnp.concatenate([path, own], axis=-1).reshape(count, -1)

    def with_path(x: jax.Array) -> jax.Array:
        by_row = x.reshape(count, length, *x.shape[2:])
        by_span = take_positions(by_row, keys).reshape(-1, SHORT + _SPAN, *x.shape[2:])
        return barrier(by_span, architecture)  # or it is gathered while it is transposed, slowly

    def update_cache(block: int, new: KeysValues) -> KeysValues:
        return jax.tree.map(with_path, new)

    network, mask = bind(architecture, params), _tree_mask(architecture, spans["positions"], SHORT)
    hidden = network.body(spans, mask=mask, update_cache=update_cache).final
    return _of_labels(network, hidden.reshape(count, length, -1), rows["at"], rows["labels"])


def _tree_mask(architecture: Architecture, depths_BT: jax.Array, before: int = 0) -> AttentionMask:
    """Each token sees itself and its ancestors. `before` more keys come first: depth 0, 1, ..."""
    path = jnp.broadcast_to(jnp.arange(before), (len(depths_BT), before))
    depths = jnp.concatenate([path, depths_BT], axis=1)
    keys = jnp.arange(depths.shape[1])
    # In depth-first order, a token's subtree ends at the next token that is no deeper than it.
    is_past = (keys > keys[:, None]) & (depths[:, None, :] <= depths[:, :, None])
    ends, queries = jnp.where(is_past, keys, len(keys)).min(axis=-1), keys[before:, None]
    return AttentionMask(
        visible=(keys <= queries) & (queries < ends[:, None, :]),
        positions=depths_BT if architecture.positions == "rotary" else None,
    )


def _of_labels(
    network: LanguageModel, hidden_BTD: jax.Array, at_BM: jax.Array, labels_BM: jax.Array
) -> jax.Array:
    """[B, M] the log-probability of each label at its place `at`; 0 where there is no label."""
    row, project = jnp.arange(len(at_BM))[:, None], type(network).project
    if on_cpu() and project in (LanguageModel.project, MaskedLM.project):
        features = network.edited_features(hidden_BTD)
        output = network.body.tokens if network.architecture.tie_embeddings else network.output
        table = output.embedding[...]
        bias = network.output_bias[...] if isinstance(network, MaskedLM) else jnp.zeros(len(table))
        of_labels = jnp.sum(features[row, at_BM] * table[labels_BM], axis=-1) + bias[labels_BM]
        totals = _logsumexp_in_cache(features, table, bias)
    else:
        logits = network.logits(hidden_BTD)
        of_labels, totals = logits[row, at_BM, labels_BM], jax.nn.logsumexp(logits, axis=-1)
    return jnp.where(labels_BM >= 0, of_labels - totals[row, at_BM], 0)


def _logsumexp_in_cache(
    features_BTD: jax.Array, table_VD: jax.Array, bias_V: jax.Array
) -> jax.Array:
    """[B, T] logsumexp(features . table + bias), by parts of the vocabulary that fit a CPU's cache.

    The first part's maximum stands in for that of all, so each later part is read once. The result
    is infinite if a logit is about 80 above it.
    """
    features = features_BTD.reshape(-1, features_BTD.shape[-1])

    def logits(start: int | jax.Array, size: int) -> jax.Array:
        table, bias = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in (table_VD, bias_V))
        return features @ table.T + bias

    later_parts = max(0, len(table_VD) // _VOCABULARY_PART - 1)
    first = logits(0, len(table_VD) - later_parts * _VOCABULARY_PART)
    shift = first.max(axis=1, keepdims=True)

    def add_part(part: jax.Array, sums: jax.Array) -> jax.Array:
        start = first.shape[1] + part * _VOCABULARY_PART
        return sums + jnp.exp(logits(start, _VOCABULARY_PART) - shift)

    total = jnp.exp(first - shift).sum(axis=1)
    if later_parts:
        zeros = jnp.zeros((len(features), _VOCABULARY_PART))
        total += jax.lax.fori_loop(0, later_parts, add_part, zeros).sum(axis=1)
    return (shift[:, 0] + jnp.log(total)).reshape(features_BTD.shape[:2])
