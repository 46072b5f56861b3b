"""An objective: what a model predicts in training, and how it scores a sentence afterwards."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypedDict

import numpy as np

from syntaxjax.config.component import Component
from syntaxjax.config.keys import Config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.packing.rows import PackingSummary
from syntaxjax.corpus.tokenizers.tokenizer import Frame, Tokenizer, TokenizerRecord
from syntaxjax.errors import UserError
from syntaxjax.losses.combined import Losses
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.batch import HostBatch
from syntaxjax.objectives.input_pipeline import InputPipeline
from syntaxjax.objectives.mixture import Mixture
from syntaxjax.objectives.task import LanguageModelTask
from syntaxjax.objectives.unigram import unigram_losses
from syntaxjax.step.examples import ExampleCounts
from syntaxjax.step.transformations import StepFacts
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.train_step import Task

#: One input: `tokens`, other arrays with an entry for each token, and scalars. All are integers.
ModelInput = Mapping[str, Any]


class Framed(NamedTuple):
    """A text's tokens, between whichever start and end tokens the objective uses."""

    tokens: np.ndarray
    word_ids: np.ndarray  # the word of each token; -1 for what is not scored, such as a prefix

    @property
    def text_positions(self) -> np.ndarray:
        return (self.word_ids >= 0).nonzero()[0]

    def rest_of_word(self, position: int) -> np.ndarray:
        """The positions of the later pieces of the word at `position`."""
        return position + (self.word_ids[position:] == self.word_ids[position]).nonzero()[0][1:]


class TaskFacts(TypedDict, total=False):
    """What an objective adds to a run's record."""

    tokenizer: TokenizerRecord
    packing: PackingSummary
    false_syntax_unchanged: dict[str, float]  # of a control: by annotation, the share still true
    step: StepFacts
    examples: ExampleCounts
    denoising_fingerprint: str  # of the dataset in `step.denoising_path`


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingTasks:
    """What an objective hands to the trainer."""

    main: Task
    alternate: Task | None = None  # gets an update after each of the main task's
    steps: int  # `train.steps`, or those that a budget of data allows
    longest_input: int
    held_out: Callable[[], Iterable[HostBatch]] | None  # batches of the main task
    facts: TaskFacts
    #: What token frequencies alone give on the held-out targets, to be logged with their loss.
    unigram_losses: Callable[[], Mapping[str, float]] = dict


class BaseObjective(Component):
    """What every objective declares. Those on packed rows of text subclass `Objective`."""

    component_type = "objective"
    #: Whether a token sees earlier tokens only, in any row that has no `causal` flag of its own.
    causal: bool = False
    #: Whether position t predicts token t + 1, and not token t.
    predicts_next: ClassVar[bool] = False
    #: Whether a start token comes before a text, and an end token after it.
    starts_text: ClassVar[bool] = True
    ends_text: ClassVar[bool] = True
    #: Whether a decoder writes the targets. Such a model is fine-tuned to write text.
    writes_text: ClassVar[bool] = False
    #: The kind of transformers class that it exports to: `masked`, `causal` or `seq2seq`.
    stock_head: str = ""
    #: The ways to score a sentence. The first is the default.
    scorings: tuple[str, ...] = ("default",)
    #: Whether it can align words, tags and trees with its batches, for the losses.
    has_annotation: ClassVar[bool] = False
    #: Whether it reads `data.stages` and `data.mixture`.
    mixes_datasets: ClassVar[bool] = False
    #: Those of its keys that do not decide which tokens the held-out loss is taken over.
    training_only: ClassVar[tuple[str, ...]] = ()
    #: That of `model.pretrained`, in a run that goes on from one.
    pretrained_tokenizer: Tokenizer | None = None

    @property
    def stock_heads(self) -> tuple[str, ...]:
        """All that `export --as` may name."""
        return (self.stock_head,)

    def tokenizer(self, of_dataset: Tokenizer) -> Tokenizer:
        """That of a new run. A pretrained model keeps its special tokens."""
        tokenizer = self.pretrained_tokenizer or of_dataset
        if not self.ends_text:
            return tokenizer.for_causal()
        needs_start = self.causal or self.predicts_next  # or nothing predicts the first token
        keeps_its_frame = self.pretrained_tokenizer and not needs_start
        return tokenizer if keeps_its_frame else tokenizer.with_start_and_end()

    def frame(self, tokenizer: Tokenizer) -> Frame:
        """The ids before a text and after it. `tokenizer` is the model's."""
        if self.starts_text and self.ends_text:
            return tokenizer.own_frame
        before = [tokenizer.special("start")] if self.starts_text else []
        return before, [tokenizer.special("end")] if self.ends_text else []

    def adapt(self, architecture: Architecture, dataset: Dataset) -> Architecture:
        # An objective may add parts to the network.
        return architecture

    def tasks(
        self,
        config: Config,
        mixture: Mixture,
        architecture: Architecture,
        losses: Losses,
        mesh: Mesh,
    ) -> TrainingTasks:
        raise NotImplementedError

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> ModelInput:
        """The input from which the model predicts the token at `position`.

        Returns:
            `tokens`, the position `at` whose output is read, and the right answer, `label`.
        """
        raise UserError(f"The objective {self.name} must define question(), to score sentences.")

    def scores_left_to_right(self, scoring: str) -> bool:
        """Whether a token's score depends on earlier tokens only."""
        return self.causal

    def scored_positions(self, sequence: Framed, scoring: str) -> np.ndarray:
        return sequence.text_positions

    def questions(
        self, tokenizer: Tokenizer, sequence: Framed, scoring: str
    ) -> Iterator[ModelInput]:
        """Inputs that together ask for the tokens at `scored_positions`, in their order.

        In place of `at` and `label`, a row may have `labels`: one for each token, or -1.
        """
        for position in self.scored_positions(sequence, scoring).tolist():
            yield self.question(tokenizer, sequence, position)

    def example(
        self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator
    ) -> ModelInput:
        """One sentence as a training example, in either form that `questions` allows."""
        return self.question(tokenizer, sequence, random.choice(sequence.text_positions))


class Objective(BaseObjective):
    """Subclass it to predict something of your own, with the key `objective` set to its `name`.

    Define `labelled`, for training, and `question`, for scoring.

    Attributes:
        name: What the key `objective` calls it, and the section of its own config keys.
        causal: Whether a token sees earlier tokens only, unless `labelled` says so by row.
        ends_text: Whether an end token follows each text, after a start token and the text. If so,
            a pretrained masked model's text is framed as its own tokenizer frames it.
        stock_head: `masked` or `causal`, if that kind of transformers class reads it rightly.
        scorings: The names of its ways to score a sentence, with the default first.
    """

    has_annotation = True
    mixes_datasets = True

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

    def tasks(
        self,
        config: Config,
        mixture: Mixture,
        architecture: Architecture,
        losses: Losses,
        mesh: Mesh,
    ) -> TrainingTasks:
        mesh.require_divisible(config.data.batch_size, config.train.accumulate)
        dataset = mixture.main
        pipeline = InputPipeline(
            config=config,
            mixture=mixture,
            tokenizer=self.tokenizer(dataset.tokenizer),
            labelled=self.labelled,
            ends_text=self.ends_text,
            annotation=losses.annotation,
        )

        @functools.cache
        def floors() -> dict[str, float]:
            batches, counts = pipeline.held_out_batches(), dataset.token_counts
            return unigram_losses(
                batches, counts, pipeline.tokenizer, self.causal, self.predicts_next
            )

        facts = TaskFacts(tokenizer=pipeline.tokenizer.record, packing=pipeline.packing)
        if unchanged := pipeline.unchanged_shares():
            facts["false_syntax_unchanged"] = unchanged
        return TrainingTasks(
            main=LanguageModelTask(
                pipeline, architecture, self.causal, mesh.row_shards, losses=losses
            ),
            steps=pipeline.steps,
            longest_input=pipeline.packing["longest_segment"],
            held_out=pipeline.held_out_batches if dataset.dev.counts["tokens"] else None,
            facts=facts,
            unigram_losses=floors,
        )
