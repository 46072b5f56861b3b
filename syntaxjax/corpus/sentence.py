"""A sentence with its annotation, and the sets of tags and relations."""

import itertools
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

ROOT = 0
NO_HEAD = -1
NO_BRACKETS = -1
MAX_SENTENCE_WORDS = 5_000

#: The columns of the token x POS matrix.
POS_COLUMNS = ("NOUN", "VERB", "ADJ", "ADV", "PRON", "DET", "ADP", "NUM", "CONJ", "PRT", ".", "X")
_COLUMN_OF_UD_TAG = {
    "PROPN": "NOUN",
    "AUX": "VERB",
    "CCONJ": "CONJ",
    "SCONJ": "ADP",
    "PART": "PRT",
    "PUNCT": ".",
}

_CLEARNLP_ONLY = {"acomp", "attr", "dative", "npadvmod", "pcomp", "pobj", "poss", "prep", "relcl"}
UD_RELATIONS = frozenset(
    "acl advcl advmod amod appos aux case cc ccomp clf compound conj cop csubj dep det "  # noqa: SIM905
    "discourse dislocated expl fixed flat goeswith iobj list mark nmod nsubj nummod obj obl "
    "orphan parataxis punct reparandum root vocative xcomp".split()
)

_PENN_TAGS_OF_UD_TAG = {
    "ADJ": "JJ JJR JJS AFX",
    "ADP": "IN RP",
    "ADV": "RB RBR RBS WRB",
    "AUX": "MD",
    "CCONJ": "CC",
    "DET": "DT PDT WDT",
    "INTJ": "UH",
    "NOUN": "NN NNS",
    "NUM": "CD",
    "PART": "TO POS",
    "PRON": "PRP PRP$ WP WP$ EX",
    "PROPN": "NNP NNPS",
    "PUNCT": ". , : `` '' \" ( ) -LRB- -RRB- HYPH NFP",
    "SYM": "$ # SYM",
    "VERB": "VB VBD VBG VBN VBP VBZ",
    "X": "FW LS ADD GW XX",
}
_UD_TAG_OF_PENN_TAG = {
    penn: ud for ud, penn_tags in _PENN_TAGS_OF_UD_TAG.items() for penn in penn_tags.split()
}
#: UD's tags, and the two that only the older universal set of twelve has.
KNOWN_TAGS = frozenset({*_PENN_TAGS_OF_UD_TAG, "SCONJ", "CONJ", "PRT"})

# UD's label, CoNLL-X's, and Prague's.
_PUNCTUATION_RELATIONS = {"punct", "punc", "p", "auxg", "auxk", "auxx"}
_OTHER_ENGLISH_RELATIONS = (
    "acomp agent attr auxpass csubjpass dative dobj intj meta neg npadvmod nsubjpass oprd pcomp "
    "pobj poss preconj predet prep prt quantmod relcl"
)
# Schemes that use these have a label for punctuation too, so a word with one of these is none.
_WORD_RELATIONS = {*UD_RELATIONS, *_OTHER_ENGLISH_RELATIONS.split()} - {"dep"}


class Word(NamedTuple):
    """A syntactic word. Missing annotation is an empty string, or -1."""

    form: str
    start: int  # `text[start:end]` spells it; empty for "le" in French "du"
    end: int
    lemma: str = ""
    tag: str = ""  # UD part of speech
    head: int = NO_HEAD  # counted from 1, as in CoNLL-U
    relation: str = ""
    fine_tag: str = ""  # the treebank's or the parser's own, such as VBN
    features: str = ""  # morphological, as in "Number=Sing|Person=3"
    #: How many constituents hold both this word and the one before it; 0 for the first word.
    shared_brackets: int = NO_BRACKETS


def as_words(rows: Iterable[tuple[object, ...]]) -> Iterator[Word]:
    """From tuples of all their fields, without a call of Python code for each."""
    return map(tuple.__new__, itertools.repeat(Word), rows)


class Sentence(NamedTuple):
    """Text with its words, or without words if nothing has annotated it."""

    text: str
    words: tuple[Word, ...] = ()
    starts_document: bool = False

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(word.start, word.end) for word in self.words]

    @property
    def has_tree(self) -> bool:
        """Whether it has dependency arcs."""
        return any(word.head != NO_HEAD for word in self.words)

    @property
    def has_brackets(self) -> bool:
        return bool(self.words) and self.words[0].shared_brackets != NO_BRACKETS


def pos_column(tag: str) -> int:
    """The column of a UD or universal tag. Unknown tags count as X."""
    name = _COLUMN_OF_UD_TAG.get(tag, tag)
    return POS_COLUMNS.index(name if name in POS_COLUMNS else "X")


def tree_scheme(relations: Collection[str]) -> str:
    """`UD`, `ClearNLP` or `other`. The schemes differ in heads, not only in names."""
    names = {relation.lower().partition(":")[0] for relation in relations if relation}
    if names & _CLEARNLP_ONLY:
        return "ClearNLP"
    return "UD" if names and names <= UD_RELATIONS else "other"


def universal_tag(tag: str, fine_tag: str = "") -> str:
    """The UD tag for a word's two columns of tags. One that is unknown stays as it is.

    >>> [universal_tag(*tags) for tags in [("NOUN", "VB"), ("NNS", ""), ("V", "MD"), ("ART", "")]]
    ['NOUN', 'NOUN', 'AUX', 'ART']
    """
    if tag in KNOWN_TAGS:
        return tag
    return _UD_TAG_OF_PENN_TAG.get(fine_tag) or _UD_TAG_OF_PENN_TAG.get(tag, tag)


def is_punctuation(word: Word) -> bool:
    """By its relation; where that does not tell, by its tag; and else by its characters."""
    relation = word.relation.lower().partition(":")[0]
    if relation in _PUNCTUATION_RELATIONS:
        return True
    if relation in _WORD_RELATIONS and not word.relation.isupper():  # CoNLL-X's NMOD is not UD's
        return False
    tag = universal_tag(word.tag)
    if tag in KNOWN_TAGS and tag != "X":
        return tag == "PUNCT"
    return all(unicodedata.category(character).startswith("P") for character in word.form)
