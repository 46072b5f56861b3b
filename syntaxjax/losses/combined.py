"""A run's losses together: what they ask of the network, and the terms that they add."""

import functools
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.errors import UserError, require_choice
from syntaxjax.losses.base import (
    ANNOTATIONS,
    LOSS_PARAMS,
    Loss,
    LossContext,
    LossInputs,
    LossTerm,
    Reads,
    Words,
)
from syntaxjax.models.architecture import Params
from syntaxjax.models.attention import Heads, Observer
from syntaxjax.models.batch import Batch
from syntaxjax.models.transformer import Outputs

#: What else a line of the log holds, so that no term may have these names.
LOGGED = (
    "step", "loss", "learning_rate", "gradient_norm", "probe", "series", "epochs", "tokens_seen",
    "words_seen", "tokens_per_second", "dev_cross_entropy", "dev_targets", "length_limit",
)  # fmt: skip


class Losses:
    """All of a run's losses, with what each of them reads."""

    def __init__(self, losses: Sequence[Loss] = (), context: LossContext | None = None) -> None:
        self.by_name = {loss.name: loss for loss in losses}
        self.reads: dict[str, Reads] = {}
        for loss in losses:
            assert context
            loss.context = context
            self.reads[loss.name] = loss.reads()
            _check_reads(loss, self.reads[loss.name])

    @property
    def annotation(self) -> set[str]:
        """What the batches must hold."""
        return {name for reads in self.reads.values() for name in reads.words}

    def schedule(self, steps: int, step: int) -> dict[str, Mapping[str, float]]:
        """The scheduled numbers of the losses that are on at this step."""
        scheduled = {name: loss.schedule(step, steps) for name, loss in self.by_name.items()}
        return {name: values for name, values in scheduled.items() if values is not None}

    def initial_params(self, key: jax.Array) -> Params:
        """To be joined with the network's, whose weights are the same with any losses or none."""
        by_loss = {}
        for name, loss in self.by_name.items():
            params = loss.initial_params(_key_of_loss(key, name))
            if jax.tree.leaves(params):
                by_loss[name] = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)
        return {LOSS_PARAMS: by_loss} if by_loss else {}


class _Observed(NamedTuple):
    """What one loss keeps of one block's heads. Each is None unless the loss reads it."""

    attention: Any
    queries: jax.Array | None
    keys: jax.Array | None


class ActiveLosses:
    """The losses that are on at one step, as they follow one batch through the network.

    Give `observers()` to the network and its logits to `of_logits`, then call `with_terms`.
    """

    def __init__(
        self, losses: Losses, batch: Batch, scheduled: Mapping[str, Mapping[str, ArrayLike]]
    ) -> None:
        self._batch, self._scheduled = batch, jax.tree.map(jnp.asarray, scheduled)
        self._on = [(losses.by_name[name], losses.reads[name]) for name in scheduled]

    @property
    def needs_whole_output(self) -> bool:
        """Otherwise the last block need only be computed at the scored positions."""
        return any(
            reads.final or {-1, loss.context.architecture.layers} & set(reads.hidden)
            for loss, reads in self._on
        )

    def observers(self) -> dict[int, Observer]:
        """For the blocks whose heads some loss reads."""
        blocks = {
            block % loss.context.architecture.layers
            for loss, reads in self._on
            for block in (*reads.attention, *reads.queries_and_keys)
        }
        return {block: functools.partial(self._observe, block) for block in blocks}

    def _observe(self, block: int, heads: Heads) -> dict[str, _Observed]:
        by_loss = {}
        for loss, reads in self._on:
            numbers = {block, block - loss.context.architecture.layers}  # from either end
            chosen = functools.partial(_chosen_heads, reads.heads)
            attention = queries = keys = None
            if numbers & set(reads.attention):
                words = Words(self._batch, reads.words)
                attention = loss.reduce_attention(chosen(heads.weights, axis=1), words)
            if numbers & set(reads.queries_and_keys):
                queries, keys = chosen(heads.queries, axis=2), chosen(heads.keys, axis=2)
            by_loss[loss.name] = _Observed(attention, queries, keys)
        return by_loss

    def of_logits(self, logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
        """By loss, what it keeps of them."""
        return {
            loss.name: loss.reduce_logits(logits, labels, self._scheduled[loss.name])
            for loss, reads in self._on
            if reads.logits
        }

    def with_terms(
        self,
        terms: Mapping[str, LossTerm],
        params: Params,
        outputs: Outputs,
        of_logits: Mapping[str, jax.Array],
        step: jax.Array,
        key: jax.Array | None,
    ) -> dict[str, LossTerm]:
        """The objective's own `terms`, and those of the losses."""
        terms = dict(terms)
        key = jax.random.key(0) if key is None else key
        network_params = {name: part for name, part in params.items() if name != LOSS_PARAMS}
        for loss, reads in self._on:
            name, scheduled = loss.name, self._scheduled[loss.name]
            attention = {n: outputs.observed[n][name].attention for n in reads.attention}
            heads = {n: outputs.observed[n][name] for n in reads.queries_and_keys}
            seen = LossInputs(
                batch=self._batch,
                words=Words(self._batch, reads.words),
                hidden=_ByLayer("hidden", {n: outputs.layers[n] for n in reads.hidden}),
                attention=_ByLayer("attention", attention),
                queries=_ByLayer("queries", {n: heads[n].queries for n in heads}),
                keys=_ByLayer("keys", {n: heads[n].keys for n in heads}),
                logits=of_logits.get(name),
                final=outputs.final if reads.final else None,
                scheduled=scheduled,
                step=step,
                key=_key_of_loss(key, name),
                network_params=network_params,
                outputs=outputs,
            )
            _add_terms(terms, loss, params.get(LOSS_PARAMS, {}).get(name, {}), seen)
        return terms


def _chosen_heads(heads: Sequence[int] | None, x: jax.Array, axis: int) -> jax.Array:
    """As slices. An array of indices would gather, and its gradient scatter: both slow on a TPU."""
    if heads is None:
        return x
    return jnp.concatenate([jax.lax.index_in_dim(x, head, axis) for head in heads], axis)


def _add_terms(terms: dict[str, LossTerm], loss: Loss, params: Params, seen: LossInputs) -> None:
    """Adds the loss's terms, at its scheduled weight. Those that it replaces are only logged."""
    for label in loss.replaces:
        if label not in terms or terms[label].weight is None:
            raise UserError(f"{loss.name} replaces {label}, which is not being trained on.")
        terms[label] = terms[label]._replace(weight=None)
    returned = loss.terms(params, seen)
    by_label = returned if isinstance(returned, Mapping) else {loss.name: returned}
    for label, term in by_label.items():
        _check_term(loss.name, label, term, terms)
        if term.weight is not None and "weight" in seen.scheduled:
            term = term._replace(weight=term.weight * seen.scheduled["weight"])
        terms[label] = term


class _ByLayer(dict[int, jax.Array]):
    """Arrays by their layer's number, with a message for one that `reads` did not name."""

    def __init__(self, what: str, layers: Mapping[int, jax.Array]) -> None:
        super().__init__(layers)
        self._what = what

    def __missing__(self, layer: int) -> jax.Array:
        raise UserError(
            f"A loss reads {self._what}[{layer}], but its reads() asks for {list(self) or 'none'}."
        )


def _key_of_loss(key: jax.Array, name: str) -> jax.Array:
    """A random stream that no other loss, and no layer, draws from."""
    return jax.random.fold_in(jax.random.fold_in(key, 2**31), zlib.crc32(name.encode()))


def _check_reads(loss: Loss, reads: Reads) -> None:
    architecture = loss.context.architecture
    counts = {
        "hidden": architecture.layers + 1,
        "attention": architecture.layers,
        "queries_and_keys": architecture.layers,
        "heads": architecture.heads,
    }
    for what in (*counts, "words"):
        if isinstance(getattr(reads, what), int | str):
            raise UserError(f"In the Reads of {loss.name}, {what} must be a list. Add brackets.")
    for what, count in counts.items():
        if outside := [n for n in getattr(reads, what) or () if not -count <= n < count]:
            raise UserError(
                f"The loss {loss.name} reads {what} {outside[0]}, and the model has 0 to "
                f"{count - 1}."
            )
    for name in reads.words:
        require_choice(f"What {loss.name} reads of the words", name, ANNOTATIONS)


def _check_term(loss: str, label: str, term: Any, earlier: Collection[str]) -> None:
    if not isinstance(term, LossTerm):
        raise UserError(
            f"The loss {loss} must return LossTerm(total, divisor), or several by name."
        )
    if label in (*earlier, *LOGGED):
        raise UserError(f"The loss term {label!r} already exists. Give yours another name.")
    if any(jnp.ndim(number) for number in term if number is not None):
        raise UserError(f"The loss term {label!r} must hold single numbers. Sum over the batch.")
