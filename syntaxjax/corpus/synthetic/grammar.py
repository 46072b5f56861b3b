"""The synthetic language: invented words with English inflection, in UD trees."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

from syntaxjax.corpus.sentence import ROOT, Sentence, Word

# (singular, plural)
DEMONSTRATIVES = (("this", "these"), ("that", "those"))
_DETERMINERS = (("the", "the"),) * 4 + DEMONSTRATIVES + (("a", "some"), ("every", "many"))
BE = (("is", "are"), ("was", "were"))
DO = ("does", "do")
HAVE = ("has", "have")
REFLEXIVES = ("itself", "themselves")
_PREPOSITIONS = ("near", "behind", "with", "beside", "under", "from")
_DEEPEST = 2

_ONSETS = "b bl br ch cl d dr f fl g gl gr j k l m n p pl pr r sk sl sn st t tr v w z".split()  # noqa: SIM905
_VOWELS = ("a", "e", "i", "o", "u", "oo", "ai", "ea")
# Suffixes attach to each of these without a change of spelling.
_CODAS = ("ck", "ld", "lk", "lp", "mp", "nd", "nk", "nt", "rb", "rk", "rm", "rn", "sk", "ft")

_CLASS_SIZES = {
    "animate": 200,
    "thing": 260,
    "transitive": 140,
    "intransitive": 70,
    "saying": 10,
    "adjective": 160,
    "adverb": 50,
    "name": 40,
}
_SHARED_STEMS = 30  # nouns that are also verbs, so that some tokens have mixed POS profiles


class Lexicon:
    """The same words for every seed; only the draws differ."""

    def __init__(self) -> None:
        stems = ["".join(parts) for parts in itertools.product(_ONSETS, _VOWELS, _CODAS)]
        random.Random(0).shuffle(stems)
        unused = iter(stems)
        self.lemmas = {
            word_class: list(itertools.islice(unused, size))
            for word_class, size in _CLASS_SIZES.items()
        }
        shared = self.lemmas["transitive"][:_SHARED_STEMS]
        self.lemmas["thing"][5 : 5 + 4 * _SHARED_STEMS : 4] = shared
        self.lemmas["adjective"] = [stem + "ish" for stem in self.lemmas["adjective"]]
        self.lemmas["adverb"] = [stem + "ly" for stem in self.lemmas["adverb"]]
        self.lemmas["name"] = [stem.capitalize() + "a" for stem in self.lemmas["name"]]
        self._cumulative = {
            word_class: list(itertools.accumulate(1 / rank for rank in range(1, size + 1)))
            for word_class, size in _CLASS_SIZES.items()
        }

    def draw(self, word_class: str, rng: random.Random) -> str:
        """A lemma, with probability proportional to 1 / rank."""
        return rng.choices(self.lemmas[word_class], cum_weights=self._cumulative[word_class])[0]


@dataclasses.dataclass(eq=False)
class Node:
    """A word with its dependents, each list in the order of the text."""

    form: str
    lemma: str
    tag: str
    relation: str = "root"
    left: list["Node"] = dataclasses.field(default_factory=list)
    right: list["Node"] = dataclasses.field(default_factory=list)

    def in_order(self) -> Iterator["Node"]:
        for child in self.left:
            yield from child.in_order()
        yield self
        for child in self.right:
            yield from child.in_order()

    def child(self, relation: str) -> "Node":
        return next(node for node in self.left + self.right if node.relation == relation)


def _function_word(form: str, tag: str, relation: str) -> Node:
    return Node(form, form, tag, relation)


def realise(root: Node, mark: str = ".") -> Sentence:
    """The sentence that a tree spells, with a capital and its final punctuation."""
    nodes = list(root.in_order())
    heads = {child: i for i, node in enumerate(nodes, 1) for child in node.left + node.right}
    words, start = [], 0
    for node in nodes:
        form = node.form if start else node.form.capitalize()
        head = heads.get(node, ROOT)
        words.append(
            Word(form, start, start + len(form), node.lemma, node.tag, head, node.relation)
        )
        start += len(form) + 1
    text = " ".join(word.form for word in words) + mark
    words.append(Word(mark, start - 1, start, mark, "PUNCT", nodes.index(root) + 1, "punct"))
    return Sentence(text, tuple(words))


class Grammar:
    """Verbs agree with their subjects and determiners with their nouns; only animates act."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.lexicon = Lexicon()

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sentence(self) -> Sentence:
        plural = self.chance(0.5)
        kind = self.rng.choices(("active", "passive", "question", "copular"), (6, 1.5, 1.5, 1))[0]
        subject = self.noun_phrase("nsubj", plural, animate=kind in ("active", "question"))
        clause = getattr(self, kind)(subject, plural)
        return realise(clause, "?" if kind == "question" else ".")

    def _word(self, word_class: str, tag: str, relation: str = "root", suffix: str = "") -> Node:
        lemma = self.lexicon.draw(word_class, self.rng)
        return Node(lemma + suffix, lemma, tag, relation)

    def simple_noun_phrase(self, relation: str, plural: bool, animate: bool = True) -> Node:
        """A determiner, perhaps adjectives, and a noun."""
        word_class = "animate" if animate or self.chance(0.3) else "thing"
        noun = self._word(word_class, "NOUN", relation, "s" * plural)
        forms = self.rng.choice(_DETERMINERS)
        lemma = forms[0] if forms in DEMONSTRATIVES else forms[plural]
        noun.left.append(Node(forms[plural], lemma, "DET", "det"))
        while len(noun.left) < 3 and self.chance(0.25):
            noun.left.append(self._word("adjective", "ADJ", "amod"))
        return noun

    def noun_phrase(
        self, relation: str, plural: bool, animate: bool = False, depth: int = 0
    ) -> Node:
        if not plural and self.chance(0.15):
            return self._word("name", "PROPN", relation)
        noun = self.simple_noun_phrase(relation, plural, animate)
        if depth < _DEEPEST and self.chance(0.18):
            noun.right.append(self.prepositional("nmod", self._any_noun_phrase(depth + 1)))
        elif depth < _DEEPEST and self.chance(0.15):
            other_plural = self.chance(0.5)
            other = self.noun_phrase("obj", other_plural, animate=True, depth=depth + 1)
            on_subject = noun.lemma in self.lexicon.lemmas["animate"] and self.chance(0.6)
            noun.right.append(
                self.subject_relative(plural, other)
                if on_subject
                else self.object_relative(other, other_plural)
            )
        return noun

    def _any_noun_phrase(self, depth: int, animate: bool = False) -> Node:
        return self.noun_phrase("obj", self.chance(0.5), animate, depth)

    def prepositional(self, relation: str, noun: Node, preposition: str = "") -> Node:
        noun.relation = relation
        noun.left.insert(
            0, _function_word(preposition or self.rng.choice(_PREPOSITIONS), "ADP", "case")
        )
        return noun

    def present_verb(self, word_class: str, subject: Node, plural: bool) -> Node:
        verb = self._word(word_class, "VERB", suffix="" if plural else "s")
        subject.relation = "nsubj"
        verb.left.append(subject)
        return verb

    def subject_relative(self, plural: bool, direct_object: Node) -> Node:
        """'that sees the dogs'"""
        verb = self.present_verb("transitive", _function_word("that", "PRON", "nsubj"), plural)
        verb.relation = "acl:relcl"
        verb.right.append(direct_object)
        return verb

    def object_relative(self, subject: Node, plural: bool) -> Node:
        """'that the dogs see'"""
        verb = self.present_verb("transitive", subject, plural)
        verb.relation = "acl:relcl"
        verb.left.insert(0, _function_word("that", "PRON", "obj"))
        return verb

    def active(self, subject: Node, plural: bool, word_class: str = "", depth: int = 0) -> Node:
        classes = ("transitive", "intransitive", "saying")
        word_class = word_class or self.rng.choices(classes, (6, 3, depth == 0))[0]
        verb = self.present_verb(word_class, subject, plural)
        tense = self.rng.choices(("present", "past", "perfect", "progressive"), (6, 1, 1, 1))[0]
        if tense != "present":
            verb.form = verb.lemma + ("ing" if tense == "progressive" else "ed")
        if tense == "perfect":
            verb.left.append(Node(HAVE[plural], "have", "AUX", "aux"))
        elif tense == "progressive":
            verb.left.append(self._be(plural, "aux"))
        self.complete(verb, word_class, plural, depth)
        return verb

    def complete(self, verb: Node, word_class: str, plural: bool, depth: int = 0) -> None:
        """Adds what follows the verb."""
        if word_class == "saying":
            inner_plural = self.chance(0.5)
            subject = self.noun_phrase("nsubj", inner_plural, animate=True, depth=depth + 1)
            clause = self.active(subject, inner_plural, depth=depth + 1)
            clause.relation = "ccomp"
            clause.left.insert(0, _function_word("that", "SCONJ", "mark"))
            verb.right.append(clause)
            return
        if word_class == "transitive":
            reflexive = _function_word(REFLEXIVES[plural], "PRON", "obj")
            verb.right.append(reflexive if self.chance(0.1) else self._any_noun_phrase(depth))
        if self.chance(0.25):
            verb.right.append(self._word("adverb", "ADV", "advmod"))
        if word_class == "intransitive" and self.chance(0.4):
            verb.right.append(self.prepositional("obl", self._any_noun_phrase(depth + 1)))

    def _be(self, plural: bool, relation: str) -> Node:
        return Node(self.rng.choice(BE)[plural], "be", "AUX", relation)

    def passive(self, subject: Node, plural: bool) -> Node:
        verb = self._word("transitive", "VERB", suffix="ed")
        subject.relation = "nsubj:pass"
        verb.left += [subject, self._be(plural, "aux:pass")]
        if self.chance(0.7):
            agent = self._any_noun_phrase(depth=1, animate=True)
            verb.right.append(self.prepositional("obl:agent", agent, "by"))
        return verb

    def question(self, subject: Node, plural: bool) -> Node:
        asks_what = self.chance(0.3)
        word_class = "transitive" if asks_what or self.chance(0.6) else "intransitive"
        verb = self._word(word_class, "VERB")
        verb.left += [Node(DO[plural], "do", "AUX", "aux"), subject]
        if asks_what:
            verb.left.insert(0, _function_word("what", "PRON", "obj"))
        else:
            self.complete(verb, word_class, plural)
        return verb

    def copular(self, subject: Node, plural: bool) -> Node:
        adjective = self._word("adjective", "ADJ")
        adjective.left += [subject, self._be(plural, "cop")]
        return adjective
