"""CoNLL-U, checked line by line and turned into text with word offsets."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus.files import read_lines
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Sentence, Word
from syntaxjax.errors import UserError

MAX_SENTENCE_WORDS = 5_000
_ID = re.compile(r"([0-9]{1,9})(?:([-.])([0-9]{1,9}))?")
_TEXT = re.compile(r"#\s*text\s*=(.*)")


class _Malformed(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _Surface(NamedTuple):
    """A token as it is written, which spells one word or several."""

    form: str
    space_after: bool
    first_word: int  # counted from 1
    last_word: int


def read_treebank(
    path: Path, encoding: str = "utf-8", on_bad: Callable[[str], None] | None = None
) -> Iterator[Sentence]:
    """The sentences of a file. A malformed one is an error, unless `on_bad` takes its message."""
    groups = itertools.groupby(read_lines(path, encoding), key=lambda item: not item[1].strip())
    return parse_blocks(((str(path), block) for blank, block in groups if not blank), on_bad)


def parse_blocks(
    blocks: Iterable[tuple[str, Iterable[tuple[int, str]]]], on_bad: Callable[[str], None] | None
) -> Iterator[Sentence]:
    """Each block is where a sentence is from, and its numbered lines."""
    for path, block in blocks:
        try:
            sentence = _parse(block)
        except _Malformed as error:
            if on_bad is None:
                raise UserError(
                    f"{path}, {error}. Mend it, or skip such sentences with --skip_bad."
                ) from None
            on_bad(f"{path}, {error}")
            continue
        if sentence.words:
            yield sentence


def _parse(block: Iterable[tuple[int, str]]) -> Sentence:
    text, starts_document = "", False
    words: list[Word] = []
    surfaces: list[_Surface] = []
    line_numbers: list[int] = []
    for number, line in block:
        if line.startswith("#"):
            starts_document |= line[1:].lstrip().startswith("newdoc")
            if match := _TEXT.fullmatch(line):
                text = " ".join(match[1].split())
            continue
        fields = [field.strip() for field in line.rstrip().split("\t")]
        if len(fields) != 10:
            raise _Malformed(number, f"{len(fields)} tab-separated columns, where CoNLL-U has 10")
        match = _ID.fullmatch(fields[0])
        if match and match[2] == ".":  # an empty node is not in the text or in the basic tree
            continue
        position = len(words) + 1
        if not match or int(match[1]) != position:
            raise _Malformed(number, f"the ID is {fields[0]!r}, where word {position} should come")
        if position > MAX_SENTENCE_WORDS:
            raise _Malformed(number, f"the sentence has over {MAX_SENTENCE_WORDS:,} words")
        if not fields[1]:
            raise _Malformed(number, "the form is empty")
        if not surfaces or surfaces[-1].last_word < position:
            last_word = max(position, int(match[3] or 0))
            surfaces.append(
                _Surface(fields[1], "SpaceAfter=No" not in fields[9], position, last_word)
            )
        if not match[2]:
            words.append(_word(number, fields))
            line_numbers.append(number)
    if surfaces and surfaces[-1].last_word > len(words):
        raise _Malformed(number, "a multi-word token reaches past the last word")
    _check_tree([word.head for word in words], line_numbers)
    if "".join(text.split()) != "".join("".join(s.form for s in surfaces).split()):
        text = ""
    return _locate(text, surfaces, words)._replace(starts_document=starts_document)


def _word(number: int, fields: Sequence[str]) -> Word:
    _, form, lemma, tag, _, _, head, relation, _, _ = fields
    if not re.fullmatch(r"_|[0-9]{1,9}", head):
        raise _Malformed(number, f"the head is {head!r}, not a word's number")
    return Word(
        form=form,
        start=0,
        end=0,
        lemma="" if lemma == "_" and form != "_" else lemma,
        tag="" if tag == "_" else tag.upper(),
        head=NO_HEAD if head == "_" else int(head),
        relation="" if relation == "_" else relation,
    )


def _check_tree(heads: Sequence[int], line_numbers: Sequence[int]) -> None:
    for head, number in zip(heads, line_numbers, strict=True):
        if head > len(heads):
            raise _Malformed(number, f"the head is {head}, in a sentence of {len(heads)} words")
    rooted = {ROOT, NO_HEAD}
    for word in range(1, len(heads) + 1):
        path = set()
        while word not in rooted:
            if word in path:
                raise _Malformed(line_numbers[word - 1], "the heads form a cycle")
            path.add(word)
            word = heads[word - 1]
        rooted |= path


def _locate(text: str, surfaces: Sequence[_Surface], words: Sequence[Word]) -> Sentence:
    """Gives each word its offsets in `text`, or in the text that the forms spell if it fails."""
    spelled = "".join(s.form + " " * s.space_after for s in surfaces).rstrip()
    located, cursor = [], 0
    for surface in surfaces:
        start = (text or spelled).find(surface.form, cursor)
        if text and (start < 0 or text[cursor:start].strip()):
            return _locate("", surfaces, words)
        cursor = start + len(surface.form)
        parts = words[surface.first_word - 1 : surface.last_word]
        concatenates = "".join(word.form for word in parts) == surface.form
        for word in parts:
            # "du" = "de" + "le": the first word takes the whole token.
            end = start + len(word.form) if concatenates else cursor
            located.append(word._replace(start=start, end=end))
            start = end
    return Sentence(text or spelled, tuple(located))


def format_sentence(sentence: Sentence) -> str:
    """A CoNLL-U block, for a sentence whose words are all spelled in its text."""
    lines = ["# newdoc"] * sentence.starts_document + [f"# text = {sentence.text}"]
    for position, word in enumerate(sentence.words, 1):
        joined = sentence.text[word.end : word.end + 1].strip()
        head = "" if word.head == NO_HEAD else str(word.head)
        misc = "SpaceAfter=No" if joined else ""
        fields = (
            str(position),
            word.form,
            word.lemma,
            word.tag,
            "",
            "",
            head,
            word.relation,
            "",
            misc,
        )
        lines.append("\t".join(field or "_" for field in fields))
    return "\n".join(lines) + "\n\n"
