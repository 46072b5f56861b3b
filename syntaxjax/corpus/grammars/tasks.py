"""Question formation and tense reinflection: their lines, and the sets that those are drawn for.

A line is a source, a word that names what to do with it, and a target. It has one tree, whose root
is that word. The main verbs of the source and the target depend on the root.
"""

import dataclasses
import itertools
import random
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar, NamedTuple

from syntaxjax.corpus.grammars.clauses import Grammar, Modifier, Phrase, spelling
from syntaxjax.corpus.sentence import ROOT, Sentence, Word

#: In words, with the final mark. A line then has at most 31.
_LONGEST_SOURCE = 15
_COPIED_SHARE = 0.5
_HELD_OUT_LINES = {"dev": 500, "test": 1000, "gen": 1000}


class Line(NamedTuple):
    source: list[Word]  # heads count from 1 within the source
    instruction: str
    target: list[Word]

    @property
    def source_text(self) -> str:
        return " ".join(word.form for word in self.source)

    def as_row(self) -> str:
        """In McCoy's layout."""
        target = " ".join(word.form for word in self.target)
        return f"{self.source_text} {self.instruction}\t{target}\n"

    def as_sentence(self) -> Sentence:
        root = len(self.source) + 1
        words = [
            *(word._replace(head=word.head or root) for word in self.source),
            Word(self.instruction, 0, 0, self.instruction, "X", ROOT, "root"),
            *(word._replace(head=word.head + root) for word in self.target),
        ]
        placed, start = [], 0
        for word in words:
            placed.append(word._replace(start=start, end=start + len(word.form)))
            start += len(word.form) + 1
        return Sentence(" ".join(word.form for word in words), tuple(placed))


def _sentence(clause: Phrase, verb_form: str, mark: str = ".") -> list[Word]:
    clause = dataclasses.replace(clause, right=[*clause.right, Phrase(mark, "PUNCT", "punct")])
    words = list(clause.words())
    heads = {child: i for i, word in enumerate(words, 1) for child in word.left + word.right}
    return [
        Word(spelling(w, verb_form), 0, 0, w.lemma, w.tag, heads.get(w, ROOT), w.relation)
        for w in words
    ]


class Task:
    """Half of the lines copy their source, and half transform it."""

    auxiliaries: ClassVar[bool]

    def __init__(self, rng: random.Random, centre_embedded: float) -> None:
        self._rng, self._centre_embedded = rng, centre_embedded
        self._grammar = Grammar(rng, self.auxiliaries)

    def ambiguous(self) -> Line:
        """A line that both rules fit."""
        raise NotImplementedError

    def deciding(self) -> Line:
        """A line that only the hierarchical rule fits."""
        raise NotImplementedError

    def _on_subject(self, relative_share: float) -> Modifier:
        if self._rng.random() < relative_share:
            return "relative"
        return self._rng.choice(("none", "preposition"))

    def _clauses(self, on_subject: Modifier) -> Iterator[Phrase]:
        while True:
            clause = self._grammar.clause(on_subject)
            if len(list(clause.words())) < _LONGEST_SOURCE:
                yield clause


class Questions(Task):
    """Front the main clause's auxiliary (hierarchical), or the first auxiliary (linear)."""

    auxiliaries = True

    def ambiguous(self) -> Line:
        if self._rng.random() >= _COPIED_SHARE:
            return self._question(next(self._clauses(self._on_subject(0))))
        source = _sentence(next(self._clauses(self._on_subject(self._centre_embedded))), "bare")
        return Line(source, "decl", source)

    def deciding(self) -> Line:
        """The first and the main auxiliary differ in negation alone, so number is no clue."""
        clause = next(self._clauses("relative"))
        subject, main = clause.left
        relative = subject.right[0]
        for dependent in relative.left:  # the first auxiliary, and any subject of its own
            for word in dependent.words():
                word.plural = main.plural
        relative.left[-1].negated = not main.negated
        return self._question(clause)

    def _question(self, clause: Phrase) -> Line:
        subject, auxiliary = clause.left
        inverted = dataclasses.replace(clause, left=[auxiliary, subject])
        return Line(_sentence(clause, "bare"), "quest", _sentence(inverted, "bare", "?"))


class Tense(Task):
    """A verb agrees with its subject (hierarchical), or with the last noun before it (linear)."""

    auxiliaries = False

    def ambiguous(self) -> Line:
        clauses = self._clauses(self._on_subject(self._centre_embedded))
        if self._rng.random() >= _COPIED_SHARE:
            return self._present(next(c for c in clauses if not _has_attractor(c)))
        source = _sentence(next(clauses), "past")
        return Line(source, "PAST", source)

    def deciding(self) -> Line:
        clauses = self._clauses(self._rng.choice(("preposition", "relative")))
        return self._present(next(filter(_has_attractor, clauses)))

    def _present(self, clause: Phrase) -> Line:
        return Line(_sentence(clause, "past"), "PRESENT", _sentence(clause, "present"))


def _has_attractor(clause: Phrase) -> bool:
    """Whether the last noun before the main verb has another number than the subject."""
    nouns = [word for word in clause.left[0].words() if word.tag == "NOUN"]
    return nouns[-1].plural != clause.plural


TASKS: dict[str, type[Task]] = {"questions": Questions, "tense": Tense}


def draw_sets(task: str, centre_embedded: float, lines: int, seed: int) -> dict[str, list[Line]]:
    """`train`, `dev` and `test` fit both rules, and `gen` only the hierarchical one."""
    # Each set has a stream of its own, so that other settings leave `gen` nearly as it is.
    streams = {name: random.Random(f"{name} {seed}") for name in ("train", *_HELD_OUT_LINES)}
    tasks = {name: TASKS[task](stream, centre_embedded) for name, stream in streams.items()}
    sets = {"train": [tasks["train"].ambiguous() for _ in range(lines)]}
    for name, count in _HELD_OUT_LINES.items():
        seen = {line.source_text for line in itertools.chain(*sets.values())}
        draw = tasks[name].deciding if name == "gen" else tasks[name].ambiguous
        sets[name] = _unseen(draw, count, seen)
    return sets


def _unseen(draw: Callable[[], Line], count: int, seen: Collection[str]) -> list[Line]:
    by_source: dict[str, Line] = {}
    while len(by_source) < count:
        line = draw()
        if line.source_text not in seen:
            by_source[line.source_text] = line
    return list(by_source.values())
