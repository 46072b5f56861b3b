"""An objective: what a model predicts in training, and how it scores a sentence afterwards."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from syntaxjax.config.component import Component
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.combined import Losses
from syntaxjax.models.architecture import Architecture
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.task import Turn

#: One input: `tokens`, other arrays with an entry for each token, and scalars. All are integers.
Row = Mapping[str, Any]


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


def masked_question(tokenizer: Tokenizer, sequence: Framed, position: int) -> Row:
    tokens = sequence.tokens.copy()
    tokens[position] = tokenizer.special("mask")
    return {"tokens": tokens, "at": position, "label": sequence.tokens[position]}


class Materials(NamedTuple):
    """What an objective sets a run up from."""

    config: ConfigDict
    dataset: Dataset
    tokenizer: Tokenizer  # the model's
    mesh: Mesh


class Setup(NamedTuple):
    """What an objective hands to the trainer."""

    turns: list[Turn]  # the main task, then any that alternates with it
    facts: dict[str, Any]  # for run.json; they include `trained_length`
    held_out: Callable[[], Iterable[dict[str, np.ndarray]]] | None  # batches of the main task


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
    #: Those of its keys that do not decide which tokens the held-out loss is taken over.
    training_only: ClassVar[tuple[str, ...]] = ()

    @property
    def stock_heads(self) -> tuple[str, ...]:
        """All that `export --as` may name."""
        return (self.stock_head,)

    def tokenizer(self, of_dataset: Tokenizer) -> Tokenizer:
        """The model's tokenizer: the dataset's, with any special tokens that it lacks."""
        return of_dataset

    def adapt(self, architecture: Architecture, materials: Materials) -> Architecture:
        """The architecture, with any parts that the objective adds to it."""
        return architecture

    def set_up(self, architecture: Architecture, losses: Losses, materials: Materials) -> Setup:
        """The tasks that the trainer runs."""
        raise NotImplementedError

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> Row:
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

    def questions(self, tokenizer: Tokenizer, sequence: Framed, scoring: str) -> Iterator[Row]:
        """Inputs that together ask for the tokens at `scored_positions`, in their order.

        In place of `at` and `label`, a row may have `labels`: one for each token, or -1.
        """
        for position in self.scored_positions(sequence, scoring).tolist():
            yield self.question(tokenizer, sequence, position)

    def example(self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator) -> Row:
        """One sentence as a training example, in either form that `questions` allows."""
        return self.question(tokenizer, sequence, random.choice(sequence.text_positions))
