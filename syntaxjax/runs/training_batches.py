"""The batches of a run, with all their annotation, for a training loop of the user's own."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from syntaxjax.config.user_code import code_as_loaded, explained
from syntaxjax.errors import UserError
from syntaxjax.losses.base import ANNOTATIONS, Loss, Reads, Words
from syntaxjax.losses.treereg import binary_trees
from syntaxjax.runs.record import Components
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.validation import validate


class _AllAnnotation(Loss):
    """Stands in for the user's losses, so that the pipeline gives all that the dataset has."""

    name = "all_annotation"

    def reads(self) -> Reads:
        return Reads(words=ANNOTATIONS)

    def needs(self) -> Collection[str]:
        return ()


class TrainingBatches:
    """The batches that `train` sees with this config and its seed, one for each of its steps.

    Iterate over it, or take `batches[step]` to resume. A batch is a dictionary of JAX arrays, with
    B rows of T tokens and M scored positions. It lacks the annotation that the dataset lacks.

    - [B, T] `tokens`, of which some may be masked; `segments`, which numbers the sentences of a
      row from 1 and is 0 at padding; and `positions` in each. [B] `causal`.
    - [B, M] `labels`, -1 in unused slots; and `scored`, the positions that predict them. [B]
      `row_weights`, for a row's labels in the mean loss.
    - [B, T] `word_ids`: a word's number is the position of its first piece. -1 outside words.
    - [B, T] at each word's first piece: `parents`, counted from 1 and 0 for none; `tags`,
      `relations` and `depths`, -1 for none. [B, T, T] `distances`, -1 unless one tree has both.
    - [B, T] `shared_brackets`: how many constituents hold a word and the one before it.
    - `brackets`: the binary trees that `treereg_loss` takes.

    Args:
        config: From `load_config`, with a masked, causal or hybrid objective. It decides the
            batches alone: no model is built, and no loss is computed.

    Attributes:
        vocab_size: The size of the vocabulary, with the special tokens.
        tags: The names of the tags, in the order of their numbers.
        relations: Likewise.
        pos_counts: [vocab_size, 12], for `smoothed_cross_entropy`.
    """

    def __init__(self, config: ConfigDict) -> None:
        if not isinstance(config, ConfigDict):
            raise UserError(
                'TrainingBatches takes a config: load_config("mlm:tiny", {"data.path": DATASET}).'
            )
        reader = _AllAnnotation()
        with code_as_loaded(), explained():
            checked = validate(config)
            objective = Components.of(checked.values).objective
            if not objective.has_annotation:
                raise UserError(
                    f"The objective {objective.name} has no packed rows with annotation. Use a "
                    "masked, causal or hybrid config."
                )
            setup = set_up_run(checked, [reader])
        context, counts = reader.context, setup.dataset.train.counts
        self.vocab_size = setup.tokenizer.size
        self.tags, self.relations = context.tags, context.relations
        unseen = self.vocab_size - len(context.pos_counts)  # special tokens that the model adds
        self.pos_counts = jnp.pad(context.pos_counts.astype("float32"), ((0, unseen), (0, 0)))

        self._pipeline, self._steps = setup.tasks.main.pipeline, range(setup.tasks.steps)
        self._complete = functools.partial(
            _complete_batch,
            causal=objective.causal,
            has_tags=counts["tagged_tokens"] > 0,
            has_arcs=counts["arcs"] > 0,
            share_with_brackets=context.share_with_brackets,
        )

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: int) -> dict[str, Any]:
        """The batch of the update after `step` finished ones."""
        return self._complete(self._pipeline.batch(self._steps[step]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[step] for step in self._steps)


@jax.jit(static_argnames=("causal", "has_tags", "has_arcs", "share_with_brackets"))
def _complete_batch(
    rows: Any, *, causal: bool, has_tags: bool, has_arcs: bool, share_with_brackets: float
) -> dict[str, Any]:
    """The pipeline's rows, with what a run derives from them inside its update.

    Annotation that the dataset lacks is left out. A loss on it would silently be 0.
    """
    (count, length), words = rows["tokens"].shape, Words(rows, ANNOTATIONS)
    batch = {
        "causal": jnp.full(count, causal),
        "scored": jnp.broadcast_to(jnp.arange(length), (count, length)),
        "row_weights": jnp.ones(count),
        **rows,
    }
    del batch["roots"]
    if not has_tags:
        del batch["tags"]
    if has_arcs:
        batch |= {"depths": words.depths, "distances": words.distances}
    else:
        del batch["parents"], batch["relations"]
    if has_arcs or share_with_brackets:
        batch["brackets"] = binary_trees(words, share_with_brackets)
    return batch
