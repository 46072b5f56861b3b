"""The base of the objectives that predict tokens in packed rows of text."""

import functools
import logging
from collections.abc import Mapping

import numpy as np

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.combined import Losses
from syntaxjax.models.architecture import Architecture
from syntaxjax.objectives.base import BaseObjective, Materials, Setup
from syntaxjax.objectives.packed.epochs import Short
from syntaxjax.objectives.packed.task import PackedTask
from syntaxjax.training.task import Turn

log = logging.getLogger(__name__)


class Objective(BaseObjective):
    """Subclass it to predict something of your own, with the key `objective` set to its `name`.

    Define `labelled`, for training, and `question`, for scoring.

    Attributes:
        name: What the key `objective` calls it, and the section of its own config keys.
        causal: Whether a token sees earlier tokens only, unless `labelled` says so by row.
        ends_text: Whether an end token follows each text. A start token always comes before it.
        stock_head: `masked` or `causal`, if that kind of transformers class reads it rightly.
        scorings: The names of its ways to score a sentence, with the default first.
    """

    has_annotation = True

    def labelled(
        self, rows: dict[str, np.ndarray], tokenizer: Tokenizer, random: np.random.Generator
    ) -> Mapping[str, np.ndarray]:
        """What is predicted in a batch.

        Args:
            rows: [B, T] `tokens`; `next_tokens`, which is -1 past a text's end; `is_text`, which
                is 0 at special tokens and padding; `positions`; `segments`; and `word_ids`. Also
                one number, `progress`: the share of training that is done, or 1 in held-out text.
            tokenizer: The model's.
            random: The only source of noise, so that a run can be resumed exactly.

        Returns:
            `labels` [B, T], with -1 where nothing is predicted; or `labels` [B, M] and the
            positions `scored` [B, M] that predict them. Optionally, changed `tokens`; `causal`
            [B]; and `row_weights` [B], for each row's labels in the mean loss. The shapes must be
            the same in every batch.
        """
        raise UserError(f"The objective {self.name} must define labelled().")

    def set_up(self, architecture: Architecture, losses: Losses, materials: Materials) -> Setup:
        config, dataset, tokenizer, mesh = materials
        data, parts = config.data, config.train.accumulate
        mesh.require_divisible(data.batch_size, parts)
        task = PackedTask(
            *(architecture, dataset, tokenizer, self.labelled, self.causal),
            specials=2 if self.ends_text else 1,
            losses=losses,
            batch_size=data.batch_size,
            sequence_length=data.sequence_length,
            context=data.context,
            seed=config.seed,
            splits=mesh.row_shards * parts,
            steps=lambda: config.train.steps,  # which a budget of words has yet to set
            short=Short(data.short_epochs, data.short_length),
            false_syntax=data.false_syntax,
        )
        packing = task.rows.summary()
        _describe_packing(packing, dataset.train.counts)
        if short := task.epochs.short_rows:
            log.info("In the first %d epochs:", data.short_epochs)
            _describe_packing(short.summary(), dataset.train.counts)
        held_out = functools.partial(
            task.held_out_batches, config.eval.tokens, data.batch_size // parts
        )
        return Setup(
            [Turn(task, parts)],
            {"packing": packing, "trained_length": packing["longest_segment"]},
            held_out if dataset.dev.counts["tokens"] else None,
        )


def _describe_packing(packing: Mapping[str, float], counts: Mapping[str, int]) -> None:
    log.info("Packed rows have %.1f%% padding.", 100 * packing["padding"])
    if packing["sentences_split"]:
        log.info(
            "%d of %d sentences are longer than a row and were split, which loses %d of %d arcs.",
            *(packing["sentences_split"], counts["sentences"]),
            *(packing["arcs_lost"], counts["arcs"]),
        )
