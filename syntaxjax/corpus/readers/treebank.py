"""CoNLL-U, CoNLL-U Plus and CoNLL-X, checked line by line and turned into text with offsets."""

import difflib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.corpus.readers.files import read_lines
from syntaxjax.corpus.readers.reading import ReadStatistics
from syntaxjax.corpus.scripts import continues_character, is_latin
from syntaxjax.corpus.sentence import KNOWN_TAGS, NO_HEAD, ROOT, Sentence, Word, universal_tag
from syntaxjax.errors import UserError

MAX_SENTENCE_WORDS = 5_000
_ID = re.compile(r"([0-9]{1,9})(?:([-.])([0-9]{1,9}))?")
_TEXT = re.compile(r"#\s*text\s*=(.*)")
_COLUMN_NAMES = re.compile(r"#\s*global\.columns\s*=(.*)")
_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_USED_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "HEAD", "DEPREL", "MISC")
_SPACE_TAGS = {"SPACE", "_SP"}  # spaCy makes a token of a second space

#: Where a sentence is from, and its numbered lines.
ConlluBlock = tuple[str, Iterable[tuple[int, str]]]


class _Surface(NamedTuple):
    """A token as it is written, which spells one word or several."""

    form: str  # empty for a token of white space
    space_after: bool
    first_word: int  # counted from 1
    last_word: int


class _Malformed(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_treebank(path: Path, encoding: str = "utf-8") -> Iterator[Sentence]:
    return parse_blocks(blocks_of(path, encoding), on_bad=None, reading=ReadStatistics())


def blocks_of(path: Path, encoding: str) -> Iterator[ConlluBlock]:
    # Files joined with `cat` keep their byte-order marks.
    lines = ((number, line.lstrip("\ufeff")) for number, line in read_lines(path, encoding))
    groups = itertools.groupby(lines, key=lambda item: not item[1].strip())
    return ((str(path), block) for blank, block in groups if not blank)


def parse_blocks(
    blocks: Iterable[ConlluBlock], on_bad: Callable[[str], None] | None, reading: ReadStatistics
) -> Iterator[Sentence]:
    """A malformed sentence is an error, unless `on_bad` takes its message."""
    columns: Sequence[str] = _COLUMNS
    for path, block in blocks:
        lines = list(block)
        if header := _COLUMN_NAMES.fullmatch(lines[0][1]):
            columns = header[1].upper().split()
            if not {"ID", "FORM"} <= set(columns):
                raise UserError(f"{path}, line {lines[0][0]}: add the columns ID and FORM.")
        try:
            as_written, fine_tags = _parse(lines, columns, reading)
        except _Malformed as error:
            if on_bad is None:
                raise UserError(
                    f"{path}, {error}. Mend it, or skip such sentences with --skip_bad."
                ) from None
            on_bad(f"{path}, {error}")
            continue
        if not as_written.words:
            continue
        words = [
            word if word.tag in KNOWN_TAGS else word._replace(tag=universal_tag(word.tag, fine_tag))
            for word, fine_tag in zip(as_written.words, fine_tags, strict=True)
        ]
        used = [name for name in columns if name in _USED_COLUMNS]
        if any(fine_tags) and tuple(words) != as_written.words:
            used.append("XPOS")
        reading.add_fields(used, [name for name in columns if name not in used])
        sentence = split_fused_tokens(as_written._replace(words=tuple(words)))
        pairs = list(zip(sentence.words, as_written.words, strict=True))
        reading.counts["tags_converted"] += sum(new.tag != old.tag for new, old in pairs)
        reading.counts["fused_words_split"] += sum(new.start != old.start for new, old in pairs)
        yield sentence


def _parse(
    lines: Sequence[tuple[int, str]], columns: Sequence[str], reading: ReadStatistics
) -> tuple[Sentence, list[str]]:
    """The sentence with its tags as they are written, and each word's XPOS."""
    text, starts_document = "", False
    words: list[Word] = []
    surfaces: list[_Surface] = []
    fine_tags: list[str] = []
    line_numbers: list[int] = []
    for number, line in lines:
        if line.startswith("#"):
            starts_document |= line[1:].lstrip().startswith("newdoc")
            if match := _TEXT.fullmatch(line):
                text = " ".join(match[1].split())
            continue
        fields = _fields(number, line, columns)
        match = _ID.fullmatch(fields["ID"])
        if match and match[2] == ".":  # an empty node is not in the text or in the basic tree
            continue
        position = len(words) + 1
        if not match or int(match[1]) != position:
            raise _Malformed(
                number, f"the ID is {fields['ID']!r}, where word {position} should come"
            )
        if position > MAX_SENTENCE_WORDS:
            raise _Malformed(number, f"the sentence has over {MAX_SENTENCE_WORDS:,} words")
        if not surfaces or surfaces[-1].last_word < position:
            last_word = max(position, int(match[3] or 0))
            space_after = "SpaceAfter=No" not in fields["MISC"]
            surfaces.append(_Surface(fields["FORM"], space_after, position, last_word))
        if not match[2]:
            words.append(_word(number, fields))
            fine_tags.append("" if fields["XPOS"] == "_" else fields["XPOS"].upper())
            line_numbers.append(number)
    if surfaces and surfaces[-1].last_word > len(words):
        raise _Malformed(number, "a multi-word token reaches past the last word")
    _check_tree([word.head for word in words], line_numbers)
    located = _locate_words(text, surfaces, words)
    reading.counts["space_tokens_dropped"] += len(words) - len(located.words)
    fine_tags = [tag for word, tag in zip(words, fine_tags, strict=True) if word.form]
    return located._replace(starts_document=starts_document), fine_tags


def _fields(number: int, line: str, columns: Sequence[str]) -> dict[str, str]:
    """By CoNLL-U's names. The form of a white-space token is empty."""
    cells = line.rstrip().split("\t")
    if len(cells) != len(columns):
        expected = "CoNLL-U has" if columns is _COLUMNS else "global.columns names"
        cause = f"{len(cells)} tab-separated columns, where {expected} {len(columns)}"
        raise _Malformed(number, cause)
    fields = dict.fromkeys(_COLUMNS, "_") | dict(zip(columns, map(str.strip, cells), strict=True))
    if not cells[columns.index("FORM")] and not _SPACE_TAGS & {fields["UPOS"], fields["XPOS"]}:
        raise _Malformed(number, "the form is empty")
    return fields


def _word(number: int, fields: dict[str, str]) -> Word:
    form, lemma, tag, head = (fields[name] for name in ("FORM", "LEMMA", "UPOS", "HEAD"))
    if not re.fullmatch(r"_|[0-9]{1,9}", head):
        raise _Malformed(number, f"the head is {head!r}, not a word's number")
    return Word(
        form=form,
        start=0,
        end=0,
        lemma="" if lemma == "_" and form != "_" else lemma,
        tag="" if tag == "_" else tag.upper(),
        head=NO_HEAD if head == "_" else int(head),
        relation="" if fields["DEPREL"] == "_" else fields["DEPREL"],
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


def format_sentence(sentence: Sentence) -> str:
    """A CoNLL-U block, for a sentence whose words are all spelled in its text."""
    lines = ["# newdoc"] if sentence.starts_document else []
    lines.append(f"# text = {sentence.text}")
    for position, word in enumerate(sentence.words, 1):
        joined = sentence.text[word.end : word.end + 1].strip()
        head = "" if word.head == NO_HEAD else str(word.head)
        misc = "SpaceAfter=No" if joined else ""
        fields = (str(position), word.form, word.lemma, word.tag, "", "", head, word.relation)
        lines.append("\t".join(field or "_" for field in (*fields, "", misc)))
    return "\n".join(lines) + "\n\n"


def _locate_words(text: str, surfaces: Sequence[_Surface], words: Sequence[Word]) -> Sentence:
    """Gives each word its offsets in `text`, or in the text that the forms spell if that fails."""
    written = [surface for surface in surfaces if surface.form]
    # A treebank's text may be decomposed where its forms are not, or the reverse.
    for normal_form in (None, "NFC", "NFD"):
        if starts := _token_starts(text, [_normal(s.form, normal_form) for s in written]):
            break
    else:
        text = ""
        for surface in surfaces:
            text += surface.form
            if (surface.space_after or not surface.form) and not text.endswith(" "):
                text += " "
        text, normal_form = text.strip(), None
        starts = _token_starts(text, [surface.form for surface in written])
    located = list(words)
    for surface, start in zip(written, starts, strict=True):
        token = _normal(surface.form, normal_form)
        indices = range(surface.first_word - 1, surface.last_word)
        forms = [_normal(words[index].form, normal_form) for index in indices]
        token_end, concatenates = start + len(token), "".join(forms) == token
        for index, form in zip(indices, forms, strict=True):
            # "du" = "de" + "le": the first word takes the whole token.
            end = start + len(form) if concatenates else token_end
            located[index] = words[index]._replace(form=form, start=start, end=end)
            start = end
    return Sentence(text, _without_spaces(located))


def _normal(text: str, normal_form: Any) -> str:
    return unicodedata.normalize(normal_form, text) if normal_form else text


def _token_starts(text: str, tokens: Sequence[str]) -> list[int]:
    """Nothing, unless the text is these tokens and white space."""
    starts, cursor = [], 0
    for token in tokens:
        start = text.find(token, cursor)
        if start < 0 or text[cursor:start].strip():
            return []
        starts.append(start)
        cursor = start + len(token)
    return [] if text[cursor:].strip() else starts


def _without_spaces(words: Sequence[Word]) -> tuple[Word, ...]:
    """What depended on a token of white space now depends on that token's head."""
    if all(word.form for word in words):
        return tuple(words)
    kept = [position for position, word in enumerate(words, 1) if word.form]
    renumbered = {old: new for new, old in enumerate(kept, 1)}

    def head_of(word: Word) -> int:
        while word.head > ROOT and word.head not in renumbered:
            word = words[word.head - 1]
        return renumbered.get(word.head, word.head)

    return tuple(word._replace(head=head_of(word)) for word in words if word.form)


def split_fused_tokens(sentence: Sentence) -> Sentence:
    """Gives each word of a token such as Hebrew "ba-gina" the characters that it is written with.

    In `sentence`, the first word of such a token has all of it, and the others are empty. A word
    that is not written stays empty, as the article between "b" and "gina" does.
    """
    words = list(sentence.words)
    if all(word.start < word.end for word in words):
        return sentence
    starts = [index for index, word in enumerate(words) if word.start < word.end]
    for first, after in zip(starts, [*starts[1:], len(words)], strict=False):
        parts, offset = words[first:after], words[first].start
        token = sentence.text[offset : parts[0].end]
        if len(parts) == 1 or _is_contraction(token, parts, first):
            continue
        forms = [_folded(word.form) for word in parts]
        word_starts = _word_starts(_folded(token), forms, 0, len(token))
        end = len(token)
        for index in reversed(range(len(parts))):
            start = word_starts[index] if index else 0
            if start is None or (start > 0 and continues_character(token[start])):
                start = end
            words[first + index] = parts[index]._replace(start=offset + start, end=offset + end)
            end = start
    return sentence._replace(words=tuple(words))


def _is_contraction(token: str, parts: Sequence[Word], first: int) -> bool:
    """French "des" and German "im" have no seam, and none of their words heads another."""
    positions = range(first + 1, first + len(parts) + 1)
    return is_latin(token[0]) and not any(word.head in positions for word in parts)


def _folded(text: str) -> str:
    return "".join(character.lower()[0] for character in text)


def _word_starts(token: str, forms: Sequence[str], low: int, high: int) -> list[int | None]:
    """Where each form starts in `token[low:high]`. The longest match is placed first."""
    matches = [
        difflib.SequenceMatcher(None, token, form, autojunk=False).find_longest_match(low, high)
        for form in forms
    ]
    if not any(match.size for match in matches):
        return [None] * len(forms)
    best = max(range(len(forms)), key=lambda index: matches[index].size)
    start, end = matches[best].a, matches[best].a + matches[best].size
    before = _word_starts(token, forms[:best], low, start)
    return [*before, start, *_word_starts(token, forms[best + 1 :], end, high)]
