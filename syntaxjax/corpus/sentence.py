"""A sentence with its annotation, and the inventories of tags and relations."""

from collections.abc import Collection
from typing import NamedTuple

ROOT = 0
NO_HEAD = -1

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


class Word(NamedTuple):
    """A syntactic word. Missing annotation is an empty string, or `NO_HEAD`."""

    form: str
    start: int  # `text[start:end]` spells it; empty for "le" in French "du"
    end: int
    lemma: str = ""
    tag: str = ""  # UD part of speech
    head: int = NO_HEAD  # counted from 1, as in CoNLL-U
    relation: str = ""


class Sentence(NamedTuple):
    """Text with its words, or without words if nothing has annotated it."""

    text: str
    words: tuple[Word, ...] = ()
    starts_document: bool = False

    @property
    def has_tree(self) -> bool:
        return any(word.head != NO_HEAD for word in self.words)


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
