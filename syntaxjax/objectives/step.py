"""The objectives of a T5: STEP (Lindemann et al., 2024), and its baselines."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from syntaxjax.config.fields import Role, field
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.combined import Losses
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture
from syntaxjax.objectives.base import BaseObjective, Framed, Materials, Row, Setup, masked_question
from syntaxjax.step.examples.packing import Example
from syntaxjax.step.examples.sources import DenoisingSource, Source, TreeSource
from syntaxjax.step.examples.trees import ExampleMaker, TreeExample
from syntaxjax.step.rules import OPERATION_NAMES, RuleSpace
from syntaxjax.step.task import EMBEDDINGS, Seq2SeqTask
from syntaxjax.training.task import Turn

log = logging.getLogger(__name__)

_AVERAGED_PREFIXES = 512
_MOST_WITHOUT_LEMMAS = 0.05
_DESCRIPTIONS = {
    "transform": "STEP: syntactic transformations, given as an embedded prefix",
    "simple": "Simple STEP: one operation on every arc",
    "parse": "Writing the dependency tree",
    "denoise": "Span denoising",
}


class Step(BaseObjective):
    """A decoder rewrites a sentence, writes its tree, or fills its gaps."""

    name = "step"
    starts_text = False
    writes_text = True
    stock_head = "seq2seq"
    scorings = ("original", "within_word_l2r")
    training_only = (
        *("freeze_embeddings", "pad_prefix", "alternate", "alternate_batch_size"),
        "denoising_path",
    )

    objective: str = field(
        "transform",
        "STEP's transformations, or a baseline: Simple STEP, writing the tree, or span denoising.",
        choices=("transform", "simple", "parse", "denoise"),
    )
    target_length: int = field(
        180, "The most tokens in one of STEP's targets.", at_least=4, key="data.target_length"
    )
    max_rules: int = field(20, "The most rules in one transformation.", above=0)
    pad_prefix: bool = field(True, "Whether fillers pad the prefix to step.max_rules vectors.")
    freeze_embeddings: bool = field(False, "Whether the token embeddings stay as they are.")
    held_out_examples: int = field(1000, "Examples in each of dev, test and easy_dev.", above=0)
    alternate: str = field(
        "denoise",
        "The task that gets an update after each of the objective's.",
        choices=("denoise", "parse", "none"),
    )
    alternate_batch_size: int = field(50, "Examples in one of the alternate's updates.", above=0)
    denoising_length: int = field(
        80, "Tokens in a window of text to denoise.", at_least=4, at_most=2000
    )
    denoising_path: str = field("", "A dataset to denoise, in place of data.path.", role=Role.LOCAL)

    def check(self, config: Any) -> None:
        if self.objective == "denoise" and self.alternate != "none":
            raise UserError("Denoising alone has no alternate task. Set step.alternate to none.")

    def describe(self) -> str:
        main = f"{_DESCRIPTIONS[self.objective]}."
        if self.alternate == "none":
            return main
        return f"{main} {_DESCRIPTIONS[self.alternate]}, in turn; its words are not counted."

    def tokenizer(self, of_dataset: Tokenizer) -> Tokenizer:
        return of_dataset.for_t5()

    def adapt(self, architecture: Architecture, materials: Materials) -> Architecture:
        """With a vector for each relation that a rule can name."""
        assert isinstance(architecture, Seq2SeqArchitecture)
        relations: tuple[str, ...] = ()
        if self.objective == "transform":
            found = sorted(filter(None, materials.dataset.manifest["relations"]))
            relations = architecture.relations or tuple(found)
            if new := [name for name in found if name not in relations]:
                pretrained = materials.config.model.pretrained
                raise UserError(f"{pretrained} has no rules for the relation {new[0]}.")
        return architecture.replace(relations=relations, tuned_prefix=0)

    def example_maker(
        self, tokenizer: Tokenizer, relations: Sequence[str], max_source: int
    ) -> ExampleMaker:
        space = RuleSpace(tuple(relations), self.max_rules, self.pad_prefix)
        return ExampleMaker(tokenizer, space, self.objective, max_source, self.target_length)

    def set_up(self, architecture: Architecture, losses: Losses, materials: Materials) -> Setup:
        assert isinstance(architecture, Seq2SeqArchitecture)
        config, mesh = materials.config, materials.mesh
        facts: dict[str, Any] = {"trained_length": architecture.max_positions}
        facts["step"] = {"frozen_embeddings": self.freeze_embeddings}
        sources, held_out = self._sources(architecture, materials, facts)
        tasks = [
            Seq2SeqTask(
                architecture,
                source,
                devices=mesh.row_shards,
                in_one_pass=mesh.platform != "cpu",
                accumulate=config.train.accumulate,
                frozen=EMBEDDINGS if self.freeze_embeddings else (),
                losses=losses,
            )
            for source in sources
        ]
        batches = functools.partial(tasks[0].layout.filled_parts, held_out, architecture.padding_id)
        turns = [Turn(task, task.layout.parts) for task in tasks]
        return Setup(turns, facts, batches if held_out else None)

    def _sources(
        self, architecture: Seq2SeqArchitecture, materials: Materials, facts: dict[str, Any]
    ) -> tuple[list[Source], list[Example]]:
        """The main source and any alternate, and the held-out examples. Adds to `facts`."""
        config, dataset, tokenizer, _ = materials

        def windows(batch_size: int, first_sentence: int) -> DenoisingSource:
            text = dataset
            if self.denoising_path:
                text, first_sentence = Dataset(self.denoising_path), 0
                if text.tokenizer.fingerprint != dataset.tokenizer.fingerprint:
                    raise UserError(f"{text.path} has another tokenizer than {dataset.path}.")
                facts["denoising_fingerprint"] = text.manifest["fingerprint"]
            length = self.denoising_length
            return DenoisingSource(text, tokenizer, length, batch_size, config.seed, first_sentence)

        if self.objective == "denoise":
            denoising = windows(config.data.batch_size, 0)
            return [denoising], denoising.held_out(config.eval.tokens)
        maker = self.example_maker(tokenizer, architecture.relations, config.data.sequence_length)
        trees = TreeSource(
            dataset, maker, config.data.batch_size, config.seed, self.held_out_examples
        )
        _check_examples(trees, dataset)
        facts["examples"] = trees.counts | {
            "training_sentences": len(trees.sentences),
            "held_out": {name: len(split) for name, split in trees.splits.items()},
            "dropped_shares": trees.dropped_shares,
        }
        if self.objective == "transform":
            facts["step"] |= _rule_facts(maker, trees.splits["dev"])
        sources: list[Source] = [trees]
        if self.alternate == "denoise":
            sources.append(windows(self.alternate_batch_size, trees.sentences[0]))
        elif self.alternate == "parse":
            sources.append(trees.with_objective("parse", self.alternate_batch_size))
        return sources, [each.example for each in trees.splits["dev"]]

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> Row:
        """The mask is a sentinel, after which the decoder predicts the token."""
        return masked_question(tokenizer, sequence, position)

    def questions(self, tokenizer: Tokenizer, sequence: Framed, scoring: str) -> Iterator[Row]:
        for position in sequence.text_positions.tolist():
            row = dict(masked_question(tokenizer, sequence, position))
            if scoring == "within_word_l2r":  # one sentinel stands for a whole span
                row["tokens"] = np.delete(row["tokens"], sequence.rest_of_word(position))
            yield row


def _check_examples(source: TreeSource, dataset: Dataset) -> None:
    shares = source.dropped_shares
    if shares.get("no_lemma", 0) > _MOST_WITHOUT_LEMMAS:
        raise UserError(f"Two of STEP's operations need lemmas, and {dataset.path} lacks them.")
    lost = ", ".join(f"{share:.1%} {cause.replace('_', ' ')}" for cause, share in shares.items())
    if not source.sample():
        raise UserError(
            f"{dataset.path} gives no example ({lost}). Raise data.sequence_length or "
            "data.target_length."
        )
    log.info(
        "%d training sentences; %d have no tree and %d too many words. Examples dropped: %s.",
        *(len(source.sentences), *source.counts.values(), lost or "none in a sample"),
    )
    if dataset.manifest["tree_schemes"] != ["UD"]:
        log.warning(
            "STEP was designed for UD trees, and these are %s. `syntaxjax parser` trains a UD "
            "parser for `prepare`.",
            " and ".join(dataset.manifest["tree_schemes"]),
        )


def _rule_facts(maker: ExampleMaker, dev: list[TreeExample]) -> dict[str, Any]:
    """With how often each relation and operation is in each slot, for the mean rule vectors."""
    space, padded = maker.space, dataclasses.replace(maker.space, padded=True)
    relations = np.zeros((space.max_rules, len(space.relations) + 1), int)
    operations = np.zeros((space.max_rules, len(OPERATION_NAMES)), int)
    for index in np.random.default_rng(0).permutation(len(dev))[:_AVERAGED_PREFIXES]:
        ids = np.divmod(padded.prefix(dev[index].rules), len(OPERATION_NAMES))
        for counts, chosen in zip((relations, operations), ids, strict=True):
            counts[np.arange(space.max_rules), chosen] += 1
    return {
        "max_rules": space.max_rules,
        "pad_prefix": space.padded,
        "max_source": maker.max_source,
        "max_target": maker.max_target,
        "slot_relations": relations,
        "slot_operations": operations,
    }
