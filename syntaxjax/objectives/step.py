"""The objectives of a T5: STEP (Lindemann et al., 2024), and its baselines."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from syntaxjax.config.component import Role, field
from syntaxjax.config.keys import Config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.combined import Losses
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture
from syntaxjax.objectives.base import BaseObjective, Framed, ModelInput, TaskFacts, TrainingTasks
from syntaxjax.objectives.mixture import Mixture
from syntaxjax.objectives.mlm import masked_question
from syntaxjax.step.examples import (
    DenoisingSource,
    ExampleMaker,
    ExampleSource,
    TreeExample,
    TreeSource,
)
from syntaxjax.step.packing import Example
from syntaxjax.step.task import EMBEDDINGS, Seq2SeqPipeline, Seq2SeqTask, layout_for
from syntaxjax.step.transformations import OPERATION_NAMES, RuleSpace, StepFacts
from syntaxjax.training.data import budgeted_steps
from syntaxjax.training.mesh import Mesh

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
        "freeze_embeddings",
        "pad_prefix",
        "alternate",
        "alternate_batch_size",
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

    def adapt(self, architecture: Architecture, dataset: Dataset) -> Architecture:
        """With a vector for each relation that a rule can name."""
        assert isinstance(architecture, Seq2SeqArchitecture)
        relations: tuple[str, ...] = ()
        if self.objective == "transform":
            in_dataset = sorted(dataset.training_labels("word_relation"))
            relations = architecture.relations or tuple(in_dataset)
            if new := [name for name in in_dataset if name not in relations]:
                raise UserError(f"model.pretrained has no rules for the relation {new[0]}.")
        return architecture.replace(relations=relations, tuned_prefix=0)

    def example_maker(
        self, tokenizer: Tokenizer, relations: Sequence[str], max_source: int
    ) -> ExampleMaker:
        space = RuleSpace(tuple(relations), self.max_rules, self.pad_prefix)
        return ExampleMaker(tokenizer, space, self.objective, max_source, self.target_length)

    def tasks(
        self,
        config: Config,
        mixture: Mixture,
        architecture: Architecture,
        losses: Losses,
        mesh: Mesh,
    ) -> TrainingTasks:
        assert isinstance(architecture, Seq2SeqArchitecture)
        sources, held_out, facts = self._sources(config, mixture.main, architecture.relations)
        frozen = EMBEDDINGS if self.freeze_embeddings else ()
        tasks = []
        for source in sources:
            layout = layout_for(source, mesh, config.train.accumulate)
            pipeline = Seq2SeqPipeline(source, layout, architecture.padding_id)
            tasks.append(Seq2SeqTask(pipeline, architecture, frozen, losses=losses))
        main = tasks[0].pipeline
        batches = functools.partial(main.layout.held_out_batches, held_out, architecture.padding_id)
        return TrainingTasks(
            main=tasks[0],
            alternate=tasks[1] if tasks[1:] else None,
            steps=budgeted_steps(config.train, main.progress),
            longest_input=architecture.max_positions,
            held_out=batches if held_out else None,
            facts=facts,
        )

    def _sources(
        self, config: Config, dataset: Dataset, relations: Sequence[str]
    ) -> tuple[list[ExampleSource], list[Example], TaskFacts]:
        """The main source and any alternate, the held-out examples, and facts for the record."""
        tokenizer, batch_size = self.tokenizer(dataset.tokenizer), config.data.batch_size
        facts = TaskFacts(
            step={"frozen_embeddings": self.freeze_embeddings}, tokenizer=tokenizer.record
        )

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
            denoising = windows(batch_size, first_sentence=0)
            return [denoising], denoising.held_out(config.eval.tokens), facts
        maker = self.example_maker(tokenizer, relations, config.data.sequence_length)
        trees = TreeSource(dataset, maker, batch_size, config.seed, self.held_out_examples)
        _check_examples(trees, dataset)
        facts["examples"] = trees.counts
        if self.objective == "transform":
            facts["step"] |= _rule_facts(maker, trees.splits["dev"])
        sources: list[ExampleSource] = [trees]
        if self.alternate == "denoise":
            sources.append(windows(self.alternate_batch_size, trees.sentences[0]))
        elif self.alternate == "parse":
            sources.append(trees.with_objective("parse", self.alternate_batch_size))
        return sources, [drawn.example for drawn in trees.splits["dev"]], facts

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> ModelInput:
        """The mask is a sentinel, after which the decoder predicts the token."""
        return masked_question(tokenizer, sequence, position)

    def questions(
        self, tokenizer: Tokenizer, sequence: Framed, scoring: str
    ) -> Iterator[ModelInput]:
        for position in sequence.text_positions.tolist():
            row = dict(masked_question(tokenizer, sequence, position))
            if scoring == "within_word_l2r":  # one sentinel stands for a whole span
                row["tokens"] = np.delete(row["tokens"], sequence.rest_of_word(position))
            yield row


def _check_examples(source: TreeSource, dataset: Dataset) -> None:
    counts, shares = source.counts, source.counts["dropped_shares"]
    if shares.get("no_lemma", 0) > _MOST_WITHOUT_LEMMAS:
        raise UserError(f"Two of STEP's operations need lemmas, and {dataset.path} lacks them.")
    lost = ", ".join(f"{share:.1%} {cause.replace('_', ' ')}" for cause, share in shares.items())
    if not source.sample:
        raise UserError(
            f"{dataset.path} gives no example ({lost}). Raise data.sequence_length or "
            "data.target_length."
        )
    log.info(
        f"{len(source.sentences)} training sentences; {counts['sentences_without_tree']} have no "
        f"tree and {counts['sentences_with_too_many_words']} too many words. Examples dropped: "
        f"{lost or 'none in a sample'}."
    )
    if dataset.manifest["tree_schemes"] != ["UD"]:
        log.warning(
            "STEP was designed for UD trees, and these are %s. `syntaxjax parser` trains a UD "
            "parser for `prepare`.",
            " and ".join(dataset.manifest["tree_schemes"]),
        )


def _rule_facts(maker: ExampleMaker, dev: list[TreeExample]) -> StepFacts:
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
        "slot_relations": relations.tolist(),
        "slot_operations": operations.tolist(),
    }
