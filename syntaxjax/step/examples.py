"""STEP's examples, made from trees and text, in streams that follow from the seed and the step."""

import collections
import copy
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypedDict

import numpy as np

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.scripts import without_speaker
from syntaxjax.corpus.sentence import NO_HEAD, Word
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.step.packing import Example
from syntaxjax.step.transformations import (
    OPERATION_NAMES,
    MissingLemma,
    Rules,
    RuleSpace,
    apply_rules,
    linearise,
)
from syntaxjax.training.data import HELD_OUT_STREAM, NOISE_STREAM, EpochOrder

TREE_OBJECTIVES = ("transform", "simple", "parse")
SIMPLE_OPERATIONS = tuple(name for name in OPERATION_NAMES if name != "ignore-dep")
_PARSE_SENTINEL, _FIRST_OPERATION_SENTINEL = 97, 99
_CACHED_WORDS = 1 << 18
SPLITS = ("dev", "test", "easy_dev")
NOISE_DENSITY, MEAN_SPAN = 0.15, 3
_SAMPLED_SENTENCES = 2000
_MOST_HELD_OUT = 0.1  # of the sentences, for each of dev and test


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
        self._pieces: dict[str, Sequence[int]] = {}  # unlike an lru_cache, it can be pickled

    def pieces(self, word: str) -> Sequence[int]:
        if (pieces := self._pieces.get(word)) is None:
            if len(self._pieces) >= _CACHED_WORDS:
                self.forget_words()
            pieces = self._pieces[word] = self.tokenizer.encode_word(word)
        return pieces

    def forget_words(self) -> None:
        self._pieces.clear()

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


class ExampleSource(Protocol):
    batch_size: int
    sample: list[Example]  # typical examples, the same for every seed
    longest: tuple[int, int]  # positions of an input and a target, if `sample` lacks them
    kept_share: float  # of the examples that are drawn, those that are not dropped

    def examples(self, step: int) -> tuple[list[Example], int]:
        """A step's examples, and how many more were drawn and dropped."""

    def progress(self, step: int) -> dict[str, float]: ...


class ExampleCounts(TypedDict):
    sentences_without_tree: int
    sentences_with_too_many_words: int
    training_sentences: int
    held_out: dict[str, int]  # examples, by split
    dropped_shares: dict[str, float]  # of the examples that are drawn, by cause


class TreeSource:
    """A new transformation each time that a sentence comes up.

    In corpus order, the first `held_out` examples are dev and the next are test, two for each
    sentence. Easy-dev has training sentences, with transformations of its own.
    """

    def __init__(
        self, dataset: Dataset, maker: ExampleMaker, batch_size: int, seed: int, held_out: int
    ) -> None:
        self.maker, self.batch_size, self.longest = maker, batch_size, maker.longest
        self._part, self._seed = dataset.train, seed
        fits = self._part.columns["sentence_words"] <= maker.max_source
        parsed = self._part.has_whole_tree()
        if not parsed.any():
            raise UserError(
                f"STEP needs dependency trees, and {dataset.path} has none. Prepare it from "
                "CoNLL-U, or with a --parser that `syntaxjax parser` trained."
            )
        usable = np.flatnonzero(parsed & fits)

        self.splits: dict[str, list[TreeExample]] = {}
        most = int(_MOST_HELD_OUT * len(usable))
        for split in SPLITS[:2]:
            self.splits[split], taken = self._hold_out(split, usable[:most], held_out, 2)
            usable = usable[taken:]
        if not len(usable):
            raise UserError(f"Every sentence of {dataset.path} is over data.sequence_length.")
        self._unseen = {_forms(drawn) for examples in self.splits.values() for drawn in examples}
        easy, _ = self._hold_out("easy_dev", usable, held_out, 1)
        self.splits["easy_dev"] = [drawn for drawn in easy if _forms(drawn) not in self._unseen]
        self.sentences, self._order = usable, EpochOrder(len(usable), seed)
        self.sample, dropped_shares = self._draw_sample()
        self.kept_share = len(self.sample) / _SAMPLED_SENTENCES
        self.counts = ExampleCounts(
            sentences_without_tree=int((~parsed).sum()),
            sentences_with_too_many_words=int((parsed & ~fits).sum()),
            training_sentences=len(usable),
            held_out={split: len(examples) for split, examples in self.splits.items()},
            dropped_shares=dropped_shares,
        )

    def with_objective(self, objective: str, batch_size: int) -> "TreeSource":
        """Other examples of the same training sentences."""
        other = copy.copy(self)
        other.maker = dataclasses.replace(self.maker, objective=objective)
        other.batch_size, other.longest = batch_size, other.maker.longest
        other.sample, _ = other._draw_sample()
        other.kept_share = len(other.sample) / _SAMPLED_SENTENCES
        return other

    def _hold_out(
        self, split: str, sentences: np.ndarray, examples: int, draws: int
    ) -> tuple[list[TreeExample], int]:
        generator = np.random.default_rng([0, HELD_OUT_STREAM, SPLITS.index(split)])
        held_out: list[TreeExample] = []
        taken = 0
        while len(held_out) < examples and taken < len(sentences):
            words = self._part[sentences[taken]].words
            drawn = [self.maker.draw(words, generator) for _ in range(draws)]
            held_out += [example for example in drawn if not isinstance(example, str)]
            taken += 1
        return held_out, taken

    def _draw(
        self, sentences: Iterable[int], *seed: int
    ) -> tuple[list[Example], collections.Counter[str]]:
        generator, examples = np.random.default_rng(seed), []
        dropped: collections.Counter[str] = collections.Counter()
        for index in sentences:
            drawn = self.maker.draw(self._part[index].words, generator)
            if isinstance(drawn, str):
                dropped[drawn] += 1
            elif _forms(drawn) in self._unseen:
                dropped["also_held_out"] += 1
            else:
                examples.append(drawn.example)
        return examples, dropped

    def examples(self, step: int) -> tuple[list[Example], int]:
        chosen = self.sentences[self._order.take(step * self.batch_size, self.batch_size)]
        examples, dropped = self._draw(chosen.tolist(), self._seed, NOISE_STREAM, step)
        return examples, dropped.total()

    def _draw_sample(self) -> tuple[list[Example], dict[str, float]]:
        """An even sample of the training examples, and the share that each cause drops."""
        places = np.linspace(0, len(self.sentences) - 1, _SAMPLED_SENTENCES).astype(int)
        kept, dropped = self._draw(self.sentences[places].tolist(), 0, HELD_OUT_STREAM, len(SPLITS))
        return kept, {cause: count / len(places) for cause, count in dropped.items()}

    def progress(self, step: int) -> dict[str, float]:
        epoch, rest = divmod(step * self.batch_size, len(self.sentences))
        begun = self.sentences[self._order.permutation(epoch)[:rest]]

        def seen(column: str) -> int:
            sizes = self._part.columns[column]
            return epoch * int(sizes[self.sentences].sum()) + int(sizes[begun].sum())

        values = {"tokens_seen": seen("sentence_tokens"), "words_seen": seen("sentence_words")}
        return values | {"epochs": step * self.batch_size / len(self.sentences)}


def _forms(drawn: TreeExample) -> tuple[str, ...]:
    return tuple(word.form for word in drawn.words)


class DenoisingSource:
    """T5's span corruption, on consecutive windows of the training text from `first_sentence`."""

    longest, kept_share = (0, 0), 1.0

    def __init__(
        self,
        dataset: Dataset,
        tokenizer: Tokenizer,
        length: int,
        batch_size: int,
        seed: int,
        first_sentence: int = 0,
    ) -> None:
        self._dataset, self._tokenizer, self._length, self._seed = dataset, tokenizer, length, seed
        self._text = dataset.train.columns["token_id"][dataset.train.token_bounds[first_sentence] :]
        self._windows, self.batch_size = len(self._text) // (length - 1), batch_size
        if not self._windows:
            raise UserError(f"{dataset.path} has under {length} tokens to denoise.")
        self._order = EpochOrder(self._windows, seed)
        self.sample = self._corrupted(self._text, [0], 0)

    def _corrupted(self, text: np.ndarray, windows: Iterable[int], *seed: int) -> list[Example]:
        generator, size = np.random.default_rng(seed), self._length - 1
        end, sentinels = self._tokenizer.special("end"), self._tokenizer.sentinels
        return [
            corrupt([*text[n * size : (n + 1) * size].tolist(), end], sentinels, end, generator)
            for n in windows
        ]

    def examples(self, step: int) -> tuple[list[Example], int]:
        windows = self._order.take(step * self.batch_size, self.batch_size)
        return self._corrupted(self._text, windows, self._seed, NOISE_STREAM, step, 1), 0

    def held_out(self, tokens: int) -> list[Example]:
        """About `tokens` of the dataset's held-out text (0: all)."""
        text = self._dataset.dev.columns["token_id"]
        windows = np.random.default_rng(0).permutation(len(text) // (self._length - 1))
        return self._corrupted(text, windows[: math.ceil(tokens / self._length) or None], 0)

    def progress(self, step: int) -> dict[str, float]:
        counts, windows = self._dataset.train.counts, step * self.batch_size
        tokens = windows * (self._length - 1)
        words = round(tokens * counts["whitespace_words"] / counts["tokens"])
        return {"tokens_seen": tokens, "words_seen": words, "epochs": windows / self._windows}


def corrupt(
    tokens: list[int], sentinels: list[int], end: int, generator: np.random.Generator
) -> Example:
    """Kept and noise spans alternate, from a kept one, with uniformly random positive lengths."""
    noise = max(1, round(NOISE_DENSITY * len(tokens)))
    spans = max(1, round(noise / MEAN_SPAN))

    def lengths(total: int) -> np.ndarray:
        cuts = np.sort(generator.permutation(total - 1)[: spans - 1]) + 1
        return np.diff([0, *cuts, total])

    alternating = np.stack([lengths(len(tokens) - noise), lengths(noise)], axis=1)
    bounds = [0, *np.cumsum(alternating).tolist()]
    source, target = [], []
    for span in range(spans):
        start, middle, stop = bounds[2 * span : 2 * span + 3]
        source += [*tokens[start:middle], sentinels[span]]
        target += [sentinels[span], *tokens[middle:stop]]
    return Example([*source, end], [*target, end])


class FixedSource:
    """A fine-tuning set. Every epoch has each example once, and its last batch may be smaller."""

    longest, kept_share = (0, 0), 1.0

    def __init__(self, examples: list[Example], batch_size: int, seed: int) -> None:
        self._examples = self.sample = examples
        self.batch_size = min(batch_size, len(examples))
        self._order = EpochOrder(len(examples), seed)
        self.steps_per_epoch = math.ceil(len(examples) / self.batch_size)

    def examples(self, step: int) -> tuple[list[Example], int]:
        epoch, number = divmod(step, self.steps_per_epoch)
        chosen = self._order.permutation(epoch)[number * self.batch_size :][: self.batch_size]
        return [self._examples[index] for index in chosen], 0

    def progress(self, step: int) -> dict[str, float]:
        return {"epochs": step / self.steps_per_epoch}
