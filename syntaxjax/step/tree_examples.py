"""Turning a parsed sentence into an example of STEP or of one of its baselines."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.markers import without_speaker
from syntaxjax.corpus.sentence import NO_HEAD, Word
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.step.packing import Example
from syntaxjax.step.rules import OPERATION_NAMES, Rules, RuleSpace
from syntaxjax.step.transformations import MissingLemma, apply_rules, linearise

TREE_OBJECTIVES = ("transform", "simple", "parse")
SIMPLE_OPERATIONS = tuple(name for name in OPERATION_NAMES if name != "ignore-dep")
_PARSE_SENTINEL, _FIRST_OPERATION_SENTINEL = 97, 99
_CACHED_WORDS = 1 << 18


class TreeExample(NamedTuple):
    example: Example
    words: Sequence[Word]
    rules: Rules


@dataclasses.dataclass
class ExampleMaker:
    """Each word is split into pieces on its own. The limits do not count the end token."""

    tokenizer: Tokenizer
    space: RuleSpace
    objective: str = "transform"
    max_source: int = 90
    max_target: int = 180

    def __post_init__(self) -> None:
        self._end = self.tokenizer.special("end")
        self.pieces = functools.lru_cache(_CACHED_WORDS)(self.tokenizer.encode_word)

    @property
    def longest(self) -> tuple[int, int]:
        """The most positions that an example's input and target can take."""
        before = self.space.max_rules if self.objective == "transform" else 1
        return before + self.max_source + 1, self.max_target + 1

    def _encode(self, words: Iterable[str]) -> list[int]:
        return [piece for word in words for piece in self.pieces(word)]

    def draw(self, words: Sequence[Word], generator: np.random.Generator) -> TreeExample | str:
        """An example with a random transformation, or why there is none. It is not redrawn."""
        words = without_speaker(words)
        if not words or any(word.head == NO_HEAD or not word.relation for word in words):
            return "no_tree"
        present, rules = {word.relation for word in words}, {}
        if self.objective == "transform":
            if not present.issubset(self.space.relations):
                return "unknown_relation"
            rules = dict(self.space.draw(present, generator))
        elif self.objective == "simple":
            rules = dict.fromkeys(present, str(generator.choice(SIMPLE_OPERATIONS)))
        return self.make(words, rules)

    def make(self, words: Sequence[Word], rules: Rules) -> TreeExample | str:
        source = self._encode(word.form for word in words)
        if max(len(source), len(words)) > self.max_source:
            return "source_too_long"
        try:
            output = linearise(words) if self.objective == "parse" else apply_rules(words, rules)
        except MissingLemma:
            return "no_lemma"
        target = self._encode(output)
        if len(target) > self.max_target:
            return "target_too_long"
        prefix, marker = [], []
        if self.objective == "transform":
            prefix = self.space.prefix(rules)
        elif self.objective == "simple":
            operation = SIMPLE_OPERATIONS.index(rules[words[0].relation])
            marker = [self.tokenizer.sentinels[_FIRST_OPERATION_SENTINEL - operation]]
        else:
            marker = [self.tokenizer.sentinels[_PARSE_SENTINEL]]
        example = Example([*marker, *source, self._end], [*target, self._end], prefix)
        return TreeExample(example, words, rules)
