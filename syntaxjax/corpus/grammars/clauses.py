"""A fragment of English with UD trees, after McCoy, Frank and Linzen (2020).

A subject or an object is bare, or has one prepositional phrase or one relative clause. The nouns
in those are bare.
"""

import dataclasses
import random
from collections.abc import Iterator
from typing import Literal

# fmt: off
_DETERMINERS = ("the", "this")
_NOUNS = (
    "goat", "hen", "mule", "otter", "badger", "heron", "rabbit", "lizard", "beaver", "falcon",
    "camel", "toad", "spider", "lion",
)
_INTRANSITIVE = ("wander", "jump", "shout", "yawn", "growl", "rest", "play", "laugh", "wait")
_TRANSITIVE = ("follow", "help", "greet", "visit", "call", "trust", "annoy", "warn", "lift")
_PREPOSITIONS = ("near", "behind", "with", "beside", "above", "below", "by", "around", "under")
_RELATIVE_PRONOUNS = ("that", "who")
# fmt: on

Modifier = Literal["none", "preposition", "relative"]


@dataclasses.dataclass(eq=False)
class Phrase:
    """A word with its dependents, each list in the order of the text."""

    lemma: str
    tag: str
    relation: str
    plural: bool = False  # a verb and its auxiliary have the number of their subject
    negated: bool = False  # of an auxiliary
    left: list["Phrase"] = dataclasses.field(default_factory=list)
    right: list["Phrase"] = dataclasses.field(default_factory=list)

    def words(self) -> Iterator["Phrase"]:
        for dependent in self.left:
            yield from dependent.words()
        yield self
        for dependent in self.right:
            yield from dependent.words()


class Grammar:
    """Draws clauses. With `auxiliaries`, every verb has a form of "do" before it."""

    def __init__(self, rng: random.Random, auxiliaries: bool) -> None:
        self._rng, self._auxiliaries = rng, auxiliaries

    def clause(self, on_subject: Modifier) -> Phrase:
        subject = self._noun_phrase("nsubj", on_subject)
        is_transitive = self._toss()
        verb = self._verb(is_transitive, subject.plural, "parataxis", before=[subject])
        if is_transitive:
            on_object: Modifier = self._rng.choice(("none", "preposition", "relative"))
            verb.right.append(self._noun_phrase("obj", on_object))
        return verb

    def _toss(self) -> bool:
        return self._rng.random() < 0.5

    def _noun_phrase(self, relation: str, modifier: Modifier = "none") -> Phrase:
        noun = Phrase(self._rng.choice(_NOUNS), "NOUN", relation, plural=self._toss())
        noun.left.append(Phrase(self._rng.choice(_DETERMINERS), "DET", "det", noun.plural))
        if modifier == "preposition":
            place = self._noun_phrase("nmod")
            place.left.insert(0, Phrase(self._rng.choice(_PREPOSITIONS), "ADP", "case"))
            noun.right.append(place)
        elif modifier == "relative":
            noun.right.append(self._relative_clause(noun.plural))
        return noun

    def _relative_clause(self, plural: bool) -> Phrase:
        """Half are like "that the hen helps", half like "that rests" or "that helps the hen"."""
        pronoun = Phrase(self._rng.choice(_RELATIVE_PRONOUNS), "PRON", "nsubj")
        if self._toss():
            pronoun.relation, subject = "obj", self._noun_phrase("nsubj")
            return self._verb(True, subject.plural, "acl:relcl", before=[pronoun, subject])
        is_transitive = self._toss()
        verb = self._verb(is_transitive, plural, "acl:relcl", before=[pronoun])
        if is_transitive:
            verb.right.append(self._noun_phrase("obj"))
        return verb

    def _verb(self, transitive: bool, plural: bool, relation: str, before: list[Phrase]) -> Phrase:
        lemma = self._rng.choice(_TRANSITIVE if transitive else _INTRANSITIVE)
        verb = Phrase(lemma, "VERB", relation, plural, left=before)
        if self._auxiliaries:
            verb.left.append(Phrase("do", "AUX", "aux", plural, negated=self._toss()))
        return verb


def spelling(word: Phrase, verb_form: str) -> str:
    """`verb_form` is `bare`, `past` or `present`."""
    if word.tag == "AUX":
        return ("do" if word.plural else "does") + ("n't" if word.negated else "")
    if word.lemma == "this" and word.plural:
        return "these"
    if word.tag == "NOUN" and word.plural:
        return word.lemma + "s"
    if word.tag == "VERB" and verb_form == "past":
        return word.lemma + "ed"
    if word.tag == "VERB" and verb_form == "present" and not word.plural:
        return word.lemma + "s"
    return word.lemma
