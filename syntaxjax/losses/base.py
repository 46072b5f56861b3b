"""A loss: further terms that training minimises, and what it can read of a batch and its words.

Shape letters: B rows, T tokens, W words.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from syntaxjax.config.component import Component, Role, field
from syntaxjax.errors import UserError
from syntaxjax.losses.checks import require_shape
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.batch import Batch
from syntaxjax.models.transformer import Outputs

#: Where the losses' own parameters lie, beside the network's.
LOSS_PARAMS = "losses"
ANNOTATIONS = ("tags", "heads", "relations", "depths", "distances", "shared_brackets")


class Words:
    """Annotation aligned with a batch's tokens. A word's entries are at its first piece.

    Everything else is -1: later pieces, special tokens, padding, and what is not annotated. An arc
    is lost if a row ends inside it, or if one of its words has no piece of its own.

    Args:
        batch: Packed rows.
        asked: The annotation that the loss named in `Reads(words=...)`.
    """

    def __init__(self, batch: Batch, asked: Collection[str]) -> None:
        self._batch, self._asked = batch, asked

    @property
    def ids(self) -> jax.Array:
        """[B, T] for every piece of a word, the position of that word's first piece."""
        if "word_ids" not in self._batch:
            raise UserError("This objective's batches have no words for a loss to read.")
        return self._batch["word_ids"]

    @property
    def is_word(self) -> jax.Array:
        """[B, T] true at each word's first piece."""
        return self.ids == jnp.arange(self.ids.shape[1])

    @property
    def tags(self) -> jax.Array:
        """[B, T] indices into the loss's `context.tags`."""
        self._require("tags")
        return self._batch["tags"]

    @property
    def relations(self) -> jax.Array:
        """[B, T] indices into the loss's `context.relations`."""
        self._require("relations")
        return self._batch["relations"]

    @property
    def heads(self) -> jax.Array:
        """[B, T] the position of the parent's first piece; -1 for a root."""
        self._require("heads")
        return self._batch["parents"] - 1

    @property
    def depths(self) -> jax.Array:
        """[B, T] the number of arcs up to the root."""
        self._require("depths")
        ancestors = self._ancestors()
        is_rooted = (ancestors * self._batch["roots"][:, None, :]).any(axis=2)
        return jnp.where(is_rooted, ancestors.sum(axis=2) - 1, -1).astype(jnp.int32)

    @property
    def distances(self) -> jax.Array:
        """[B, T, T] the number of arcs between two words of one tree."""
        self._require("distances")
        ancestors = self._ancestors()
        shared, counts = ancestors @ ancestors.mT, ancestors.sum(axis=2)
        distances = counts[:, :, None] + counts[:, None, :] - 2 * shared
        return jnp.where(shared > 0, distances, -1).astype(jnp.int32)

    @property
    def shared_brackets(self) -> jax.Array:
        """[B, T] how many constituents hold the word and the one before; 0 for a tree's first."""
        self._require("shared_brackets")
        return self._batch["shared_brackets"]

    def mean(self, x_BTD: jax.Array) -> jax.Array:
        """[B, T, D] at each word's first piece, the mean of `x` over its pieces; 0 elsewhere."""
        require_shape("What words.mean gets", x_BTD, (*self.ids.shape, *x_BTD.shape[-1:]))
        return word_shares(self.ids, self.ids.shape[1]) @ x_BTD

    def attention(self, weights_BHTT: jax.Array) -> jax.Array:
        """[B, H, T, T] between words: the mean over a word's pieces, summed over the other's."""
        rows, length = self.ids.shape
        shape = rows, *weights_BHTT.shape[1:2], length, length
        require_shape("What words.attention gets", weights_BHTT, shape)
        return between_words(weights_BHTT, self.ids, length)

    def _ancestors(self) -> jax.Array:
        """[b, i, j] is 1 if word j is word i or one of its ancestors."""
        length = self.ids.shape[1]
        to_parent = jax.nn.one_hot(self._batch["parents"] - 1, length)
        is_in_tree = to_parent.any(axis=2) | to_parent.any(axis=1) | (self._batch["roots"] > 0)
        reached = to_parent + jnp.eye(length) * is_in_tree[:, :, None]
        for _ in range(math.ceil(math.log2(length))):  # each pass doubles the paths' length
            reached = jnp.minimum(reached @ reached, 1)
        return reached

    def _require(self, annotation: str) -> None:
        if annotation not in self._asked:
            raise UserError(
                f"A loss reads words.{annotation} without asking for it. Return "
                f'Reads(words=["{annotation}"]) from its reads().'
            )


def word_shares(word_ids_BT: jax.Array, words: int) -> jax.Array:
    """[B, W, T] is 1 / n if the token is one of the word's n pieces."""
    member = jax.nn.one_hot(word_ids_BT, words, axis=1)
    return member / jnp.maximum(member.sum(axis=2, keepdims=True), 1)


def between_words(weights_BHTT: jax.Array, word_ids_BT: jax.Array, words: int) -> jax.Array:
    """[B, H, W, W] the mean over a word's pieces, summed over the other's."""
    shares = word_shares(word_ids_BT, words)[:, None]
    return shares @ weights_BHTT @ (shares > 0).mT.astype(weights_BHTT.dtype)


class LossTerm(NamedTuple):
    """Adds weight * total / divisor to the loss, and logs total / divisor.

    The total and the divisor are each summed over all devices and accumulated parts before the
    division, so the result does not depend on how a batch is split.

    Args:
        total: A sum over the batch.
        divisor: What the sum is over, such as the number of words. It must depend on the batch
            alone. A divisor of 0 gives 0, and None leaves the total undivided.
        weight: None logs the term without training on it.
    """

    total: ArrayLike
    divisor: ArrayLike | None
    weight: ArrayLike | None = 1.0

    def mean(self) -> jax.Array:
        """total / divisor, without the weight, for a training loop of your own."""
        divisor = jnp.asarray(1 if self.divisor is None else self.divisor)
        return jnp.asarray(self.total) / jnp.where(divisor == 0, jnp.inf, divisor)


def mean_over_labels(values_BM: jax.Array, batch: Batch) -> LossTerm:
    """The mean of one value for each label, weighted as the objective weights its rows."""
    require_shape("What mean_over_labels gets", values_BM, batch["labels"].shape)
    weights = batch["labels"] >= 0
    if "row_weights" in batch:
        weights = weights * batch["row_weights"][:, None]
    return LossTerm((values_BM * weights).sum(), weights.sum())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reads:
    """What a loss asks for. A run computes and keeps nothing else for it.

    Negative numbers count layers from the last, as in Python.

    Args:
        hidden: The layers whose hidden states it reads. 0 is the embeddings, 1 the first block.
        final: Whether it reads the last hidden state after the final norm, as the head does.
        attention: The blocks whose attention weights it reads. 0 is the first block.
        queries_and_keys: The blocks whose queries and keys it reads.
        heads: The attention heads to give of those blocks; by default all.
        logits: Whether it reads the logits at the scored positions.
        words: Any of `tags`, `heads`, `relations`, `depths`, `distances` and `shared_brackets`.
    """

    hidden: Sequence[int] = ()
    final: bool = False
    attention: Sequence[int] = ()
    queries_and_keys: Sequence[int] = ()
    heads: Sequence[int] | None = None
    logits: bool = False
    words: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class LossContext:
    """What a loss knows of its run."""

    architecture: Architecture
    tags: tuple[str, ...]  # the dataset's, in the order of their numbers
    relations: tuple[str, ...]
    pos_counts: np.ndarray  # [V, 12] how often each token has each coarse part of speech
    share_with_brackets: float = 0.0  # of the training sentences


@dataclasses.dataclass(frozen=True)
class LossInputs:
    """What a loss sees of one batch. Layers are under the numbers by which `Reads` named them.

    Shape letters: B rows, T tokens, M scored positions, D width, H chosen heads, d head width.

    Args:
        batch: [B, T] `tokens` as the model saw them, `positions`, and `segments`, which numbers
            the sentences packed in a row and is 0 at padding. [B] `causal`. [B, M] `labels`, which
            is -1 in unused slots, and `scored`, the positions that predict them.
        words: The annotation, aligned with the tokens.
        hidden: By layer, [B, T, D].
        attention: By block, [B, H, T, T] weights, or what `reduce_attention` made of them.
        queries: By block, [B, T, H, d], after any rotation by position.
        keys: Likewise.
        logits: [B, M, V], or what `reduce_logits` made of them. None unless asked for.
        final: [B, T, D]. None unless asked for.
        scheduled: What the loss's `schedule` gave for this step.
        step: The number of finished updates.
        key: A random key of this loss's own, new in each step.
        network_params: The parameters of the network.
        outputs: All that the network returned, for losses that read every layer. Its last layer
            has every position only with `Reads(final=True)`.
    """

    batch: Batch
    words: Words
    hidden: Mapping[int, jax.Array]
    attention: Mapping[int, jax.Array]
    queries: Mapping[int, jax.Array]
    keys: Mapping[int, jax.Array]
    logits: Any
    final: Any
    scheduled: Mapping[str, jax.Array]
    step: jax.Array
    key: jax.Array
    network_params: Params
    outputs: Outputs

    def mean_over_labels(self, values_BM: jax.Array) -> LossTerm:
        """A term that weights each label's value as the objective weights its cross-entropy."""
        return mean_over_labels(values_BM, self.batch)


class Loss(Component):
    """A loss with a schedule of its own. Most losses subclass `WeightedLoss` instead.

    Attributes:
        name: The section of its config keys, and its name in the log.
        replaces: Terms that are only logged while this loss is on, such as `cross_entropy`.
        context: The run's `architecture`, and the names of its `tags` and `relations`.
    """

    component_type = "loss"
    usual_role = Role.BRANCH
    replaces: ClassVar[tuple[str, ...]] = ()
    context: LossContext

    def is_used(self) -> bool:
        """Whether its keys turn it on at any step. If not, the run is as it is without it."""
        return True

    def schedule(self, step: int, steps: int) -> Mapping[str, float] | None:
        """Numbers for the update after `step` finished ones of `steps`; None turns the loss off.

        They are logged, and are inputs of the compiled update. One called `weight` multiplies the
        loss's terms.
        """
        return {}

    def reads(self) -> Reads:
        return Reads()

    def needs(self) -> Collection[str]:
        """The annotation that the dataset must have."""
        return self.reads().words

    def initial_params(self, key: jax.Array) -> Params:
        """Its own float32 parameters, which are trained with the network's."""
        return {}

    def reduce_attention(self, weights: jax.Array, words: Words) -> Any:
        """Override it to keep less than a block's [B, H, T, T] weights."""
        return weights

    def reduce_logits(
        self, logits: jax.Array, labels: jax.Array, scheduled: Mapping[str, jax.Array]
    ) -> jax.Array:
        """Override it to keep less than the [B, M, V] logits: an array that starts [B, M].

        It may be given some of the positions at a time, and logits of -1e30 past the vocabulary.
        """
        return logits[..., : self.context.architecture.vocab_size]

    def terms(self, params: Params, seen: LossInputs) -> LossTerm | Mapping[str, LossTerm]:
        """One term, which is logged under the loss's name, or several by name."""
        raise UserError(f"The loss {self.name} must define terms(self, params, seen).")


class WeightedLoss(Loss):
    """A loss that its key `NAME.weight` turns on, and that can be released or rescheduled."""

    weight: float = field(0.0, "What the loss is multiplied by. 0 turns it off.")
    release_step: int | None = field(
        None, "The weight is 0 after this many updates.", at_least=0, is_step=True
    )
    release_fraction: float | None = field(
        None, "The weight is 0 after this share of the updates.", at_least=0, at_most=1
    )
    changes: tuple[Any, ...] = field(
        (), 'Any other schedule of (step, weight), such as "((100,0.064),(500,0))".', is_step=True
    )

    def is_used(self) -> bool:
        return self.weight != 0 or any(weight != 0 for _, weight in self.changes)

    def schedule(self, step: int, steps: int) -> Mapping[str, float] | None:
        changes = self.changes
        if self.release_step is not None:
            changes = ((self.release_step, 0.0),)
        elif self.release_fraction is not None:
            changes = ((round(self.release_fraction * steps), 0.0),)
        weights = [self.weight, *(weight for start, weight in changes if step >= start)]
        return {"weight": weights[-1]} if weights[-1] else None

    def check(self, config: Any) -> None:
        schedules = [self.release_step, self.release_fraction, self.changes or None]
        if sum(schedule is not None for schedule in schedules) > 1:
            raise UserError(f"Set one of {self.name}.release_step, .release_fraction and .changes.")
        if not _are_changes(self.changes):
            raise UserError(
                f"{self.name}.changes must be (step, weight) pairs with rising steps, such as "
                "((100,0.064),(500,0))."
            )


def _are_changes(changes: tuple[Any, ...]) -> bool:
    steps = []
    for change in changes:
        match change:
            case [int(step), int() | float()] if step >= 0:
                steps.append(step)
            case _:
                return False
    return steps == sorted(set(steps))
