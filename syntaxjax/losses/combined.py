"""A run's losses together: what they ask of the network, and the terms that they add."""

import functools
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.errors import UserError, require_choice
from syntaxjax.losses.base import (
    ANNOTATIONS,
    LOSS_PARAMS,
    Loss,
    LossContext,
    LossInputs,
    LossTerm,
    Reads,
)
from syntaxjax.losses.words import Words
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch
from syntaxjax.models.layers.attention import Heads, Observer
from syntaxjax.models.layers.transformer import Outputs

#: What else a line of the log holds.
_LOGGED = (
    *("step", "loss", "learning_rate", "gradient_norm", "probe", "series", "epochs"),
    *("tokens_seen", "words_seen", "tokens_per_second", "dev_cross_entropy", "dev_targets"),
    "length_limit",
)


class Losses:
    def __init__(self, losses: Sequence[Loss] = (), context: LossContext | None = None) -> None:
        self.by_name = {loss.name: loss for loss in losses}
        self.reads: dict[str, Reads] = {}
        for loss in losses:
            assert context
            loss.context = context
            self.reads[loss.name] = loss.reads()
            _check(loss, self.reads[loss.name])

    @property
    def annotation(self) -> set[str]:
        """What the batches must hold."""
        return {name for reads in self.reads.values() for name in reads.words}

    def schedule(self, steps: int, step: int) -> dict[str, Mapping[str, float]]:
        found = {name: loss.schedule(step, steps) for name, loss in self.by_name.items()}
        return {name: values for name, values in found.items() if values is not None}

    def initial_params(self, key: jax.Array) -> Params:
        """To be joined with the network's. Its weights are the same with any losses or none."""
        own = {}
        for name, loss in self.by_name.items():
            params = loss.initial_params(_own_stream(key, name))
            if jax.tree.leaves(params):
                own[name] = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)
        return {LOSS_PARAMS: own} if own else {}


class ActiveLosses:
    """The losses that are on at one step, as they follow one batch through the network."""

    def __init__(self, losses: Losses, batch: Batch, scheduled: Mapping[str, Any]) -> None:
        self._batch, self._scheduled = batch, scheduled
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

    def _observe(self, block: int, heads: Heads) -> dict[str, dict[str, Any]]:
        kept: dict[str, dict[str, Any]] = {}
        for loss, reads in self._on:
            numbers = {block, block - loss.context.architecture.layers}
            chosen = slice(None) if reads.heads is None else np.array(reads.heads)
            own = kept[loss.name] = {}
            if numbers & set(reads.attention):
                words = Words(self._batch, reads.words)
                own["attention"] = loss.reduce_attention(heads.weights[:, chosen], words)
            if numbers & set(reads.queries_and_keys):
                own["queries"] = heads.queries[:, :, chosen]
                own["keys"] = heads.keys[:, :, chosen]
        return kept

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
        terms, key = dict(terms), jax.random.key(0) if key is None else key
        for loss, reads in self._on:
            name, scheduled = loss.name, self._scheduled[loss.name]
            seen = LossInputs(
                batch=self._batch,
                words=Words(self._batch, reads.words),
                hidden=_Asked("hidden", {n: outputs.layers[n] for n in reads.hidden}),
                attention=_observed(outputs, name, "attention", reads.attention),
                queries=_observed(outputs, name, "queries", reads.queries_and_keys),
                keys=_observed(outputs, name, "keys", reads.queries_and_keys),
                logits=of_logits.get(name),
                final=outputs.final if reads.final else None,
                scheduled=scheduled,
                step=step,
                key=_own_stream(key, name),
                network_params={k: v for k, v in params.items() if k != LOSS_PARAMS},
                outputs=outputs,
            )
            for replaced in loss.replaces:
                if replaced not in terms or terms[replaced].weight is None:
                    raise UserError(f"{name} replaces {replaced}, which is not being trained on.")
                terms[replaced] = terms[replaced]._replace(weight=None)
            given = loss.terms(params.get(LOSS_PARAMS, {}).get(name, {}), seen)
            for label, term in (given if isinstance(given, Mapping) else {name: given}).items():
                _check_term(name, label, term, terms)
                if term.weight is not None and "weight" in scheduled:
                    term = term._replace(weight=term.weight * scheduled["weight"])
                terms[label] = term
        return terms


class _Asked(dict[int, Any]):
    """Layers by number, with a message for one that `reads` did not name."""

    def __init__(self, what: str, layers: Mapping[int, Any]) -> None:
        super().__init__(layers)
        self._what = what

    def __missing__(self, layer: int) -> Any:
        raise UserError(
            f"A loss reads {self._what}[{layer}], but its reads() asks for {list(self) or 'none'}."
        )


def _observed(outputs: Outputs, loss: str, what: str, blocks: Sequence[int]) -> _Asked:
    return _Asked(what, {block: outputs.observed[block][loss][what] for block in blocks})


def _own_stream(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, 2**31), zlib.crc32(name.encode()))


def _check(loss: Loss, reads: Reads) -> None:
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
    if label in (*earlier, *_LOGGED):
        raise UserError(f"The loss term {label!r} already exists. Give yours another name.")
    if any(jnp.ndim(each) for each in term if each is not None):
        raise UserError(f"The loss term {label!r} must hold single numbers. Sum over the batch.")
