"""TFDS's `universal_dependencies` examples, as the lines of CoNLL-U that they came from.

TFDS keeps the lines of multi-word tokens and empty nodes, and drops every line's ID.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_FIELDS = ("tokens", "lemmas", "upos", "head", "deprel")


def is_tree(example: Mapping[str, Any]) -> bool:
    return all(field in example for field in _FIELDS)


def conllu_lines(example: Mapping[str, Any]) -> list[str]:
    rows = list(zip(*(example[field] for field in _FIELDS), strict=True))
    if any(head != "None" for *_, head, _ in rows):
        rows = [row for row in rows if row[3] != "None" or _is_multiword(row)]  # no empty nodes
    forms = ["".join(row[0].split()) for row in rows]
    lines, text = [f"# text = {example.get('text', '')}"], "".join(example.get("text", "").split())
    number = covered = 0
    for index, row in enumerate(rows):
        form, lemma, tag, head, relation = row
        if number >= covered:
            text = text.removeprefix(forms[index])
        if _is_multiword(row):
            covered = number + _words_spanned(forms[index], forms[index + 1 :], text)
            name = f"{number + 1}-{covered}"
        else:
            name = str(number := number + 1)
        head = "_" if head == "None" else head
        lines.append("\t".join((name, form, lemma, tag, "_", "_", head, relation, "_", "_")))
    return lines


def _is_multiword(row: Sequence[str]) -> bool:
    return tuple(row[1:4]) == ("_", "_", "None")


def _words_spanned(token: str, later: Sequence[str], text_after: str) -> int:
    """As many as spell the token, or else the fewest after which the text goes on as written."""
    counts = range(2, len(later) + 1)
    spelling = (n for n in counts if "".join(later[:n]) == token)
    going_on = (n for n in counts if text_after.startswith("".join(later[n : n + 1]) or "\0"))
    return next(spelling, None) or next(going_on, 2 if text_after else len(later))
