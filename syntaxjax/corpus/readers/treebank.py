"""CoNLL-U, CoNLL-U Plus and CoNLL-X, checked line by line and turned into text with offsets."""

import difflib
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.corpus.readers import penn
from syntaxjax.corpus.readers.files import read_many_lines
from syntaxjax.corpus.readers.reading import Malformed, ReadStatistics, refuse_sentence
from syntaxjax.corpus.scripts import continues_character, is_latin
from syntaxjax.corpus.sentence import (
    KNOWN_TAGS,
    MAX_SENTENCE_WORDS,
    NO_BRACKETS,
    NO_HEAD,
    ROOT,
    Sentence,
    Word,
    as_words,
    universal_tag,
)
from syntaxjax.errors import UserError

_ID = re.compile(r"([0-9]{1,9})(?:([-.])([0-9]{1,9}))?")
_TEXT = re.compile(r"#\s*text\s*=(.*)")
_CONSTITUENCY = re.compile(r"#\s*constituency\s*=\s*(\(.*)")  # as Stanza writes it
_COLUMN_NAMES = re.compile(r"#[^\S\n]*global\.columns\s*=(.*)")
_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_READ_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "MISC")
_SPACE_TAGS = {"SPACE", "_SP"}  # spaCy makes a token of a second space

#: The usual spellings of IDs and heads, which are compared and looked up faster than parsed.
_USUAL_IDS = [str(number) for number in range(1, MAX_SENTENCE_WORDS + 1)]
_NUMBERS = {"_": NO_HEAD} | {str(number): number for number in range(MAX_SENTENCE_WORDS + 1)}

#: A token as it is written, which spells one word or several: its form, which is empty for white
#: space; its MISC column; and its first and last words, counted from 1.
_Token = tuple[str, str, int, int]


class ConlluBlock(NamedTuple):
    """The lines of one sentence."""

    source: str
    first_line: int
    text: str


class _Layout:
    """The columns of a file."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns
        self.used = [name for name in columns if name in _READ_COLUMNS]
        self._indices = [columns.index(name) if name in columns else -1 for name in _READ_COLUMNS]

    def split(self, lines: Sequence[str], line_numbers: Sequence[int]) -> list[list[str]]:
        """The cells of each of `_READ_COLUMNS`. A missing column is all underscores."""
        rows, width = [line.rstrip().split("\t") for line in lines], len(self.columns)
        if set(map(len, rows)) != {width}:
            row, number = next(
                x for x in zip(rows, line_numbers, strict=True) if len(x[0]) != width
            )
            expected = "CoNLL-U has" if self.columns is _COLUMNS else "global.columns names"
            raise Malformed(number, f"{len(row)} tab-separated columns, where {expected} {width}")
        columns = [*zip(*rows, strict=True), ["_"] * len(rows)]
        cells = [list(map(str.strip, columns[index])) for index in self._indices]
        if not all(forms := columns[self._indices[1]]):
            for number, form, *tags in zip(line_numbers, forms, *cells[3:5], strict=True):
                if not form and _SPACE_TAGS.isdisjoint(tags):
                    raise Malformed(number, "the form is empty")
        return cells


def read_treebank(path: Path, encoding: str = "utf-8") -> Iterator[Sentence]:
    return parse_blocks(blocks_of(path, encoding), refuse_sentence, ReadStatistics())


def blocks_of(path: Path, encoding: str) -> Iterator[ConlluBlock]:
    source, block, first_line = str(path), list[str](), 1
    for number, lines in read_many_lines(path, encoding):
        start = 0
        for blank in [index for index, line in enumerate(lines) if not line or line.isspace()]:
            if block := block + lines[start:blank]:
                yield ConlluBlock(source, first_line, "\n".join(block))
            block, start, first_line = [], blank + 1, number + blank + 1
        block += lines[start:]
    if block:
        yield ConlluBlock(source, first_line, "\n".join(block))


def batches_of(path: Path, encoding: str, characters: int) -> Iterator[list[ConlluBlock]]:
    """Of about as many characters. Each repeats the columns' names, and so can be parsed alone."""
    header, batch, size = list[ConlluBlock](), list[ConlluBlock](), 0
    for block in blocks_of(path, encoding):
        if size >= characters:
            yield batch
            batch, size = header.copy(), 0
        if names := _COLUMN_NAMES.match(block.text):
            header = [block._replace(text=names[0])]
        batch.append(block)
        size += len(block.text)
    yield batch


def parse_blocks(
    blocks: Iterable[ConlluBlock], on_bad: Callable[[str], None], reading: ReadStatistics
) -> Iterator[Sentence]:
    """`on_bad` gets the message for each malformed sentence."""
    layout, recorded = _Layout(_COLUMNS), None
    for block in blocks:
        if header := _COLUMN_NAMES.match(block.text):
            columns = header[1].upper().split()
            if not {"ID", "FORM"} <= set(columns):
                raise UserError(
                    f"{block.source}, line {block.first_line}: add the columns ID and FORM."
                )
            layout = _Layout(columns)
        try:
            sentence = _parse(block, layout, reading)
        except Malformed as error:
            on_bad(f"{block.source}, {error}")
            continue
        if not sentence.words:
            continue
        converted = 0
        if not KNOWN_TAGS.issuperset([word.tag for word in sentence.words]):
            sentence, converted = _with_universal_tags(sentence)
        if layout is not recorded:
            reading.add_fields(layout.used, [n for n in layout.columns if n not in layout.used])
            recorded = layout
        split = split_fused_tokens(sentence)
        pairs = () if split is sentence else zip(split.words, sentence.words, strict=True)
        reading.counts["tags_converted"] += converted
        reading.counts["fused_words_split"] += sum(new.start != old.start for new, old in pairs)
        yield split


def _with_universal_tags(sentence: Sentence) -> tuple[Sentence, int]:
    """And how many tags that changes."""
    words = tuple(
        word._replace(tag=universal_tag(word.tag, word.fine_tag.upper())) for word in sentence.words
    )
    return sentence._replace(words=words), sum(map(operator.ne, words, sentence.words))


def _parse(block: ConlluBlock, layout: _Layout, reading: ReadStatistics) -> Sentence:
    """The sentence with its tags as they are written. It works on whole columns, for speed."""
    text, starts_document, constituency = "", False, None
    lines, line_numbers = list[str](), list[int]()
    for number, line in enumerate(block.text.split("\n"), block.first_line):
        if line[0] != "#":
            lines.append(line)
            line_numbers.append(number)
        elif match := _TEXT.fullmatch(line):
            text = " ".join(match[1].split())
        elif match := _CONSTITUENCY.fullmatch(line):
            constituency = match[1], number
        else:
            starts_document |= line[1:].lstrip().startswith("newdoc")
    if not lines:
        return Sentence("")

    ids, *columns, miscs = layout.split(lines, line_numbers)
    positions = range(1, len(ids) + 1)
    tokens = list(zip(columns[0], miscs, positions, positions, strict=True))
    if ids != _USUAL_IDS[: len(ids)]:
        tokens, is_word = _tokens(ids, columns[0], miscs, line_numbers)
        if not any(is_word):
            return Sentence("")
        columns = [list(itertools.compress(column, is_word)) for column in columns]
        line_numbers = list(itertools.compress(line_numbers, is_word))

    forms, lemmas, tags, fine_tags, features, written_heads, relations = columns
    heads = _heads(written_heads, line_numbers)
    if "_" in lemmas:
        lemmas = [
            x if x != "_" or form == "_" else "" for x, form in zip(lemmas, forms, strict=True)
        ]
    tags, relations, fine_tags, features = map(_blanked, (tags, relations, fine_tags, features))
    text, *located = _locate_words(text, tokens, forms)
    fields = lemmas, map(str.upper, tags), heads, relations, fine_tags, features
    words = tuple(as_words(zip(*located, *fields, [NO_BRACKETS] * len(forms), strict=True)))
    if not all(forms):
        words = _without_spaces(words)
        reading.counts["space_tokens_dropped"] += len(forms) - len(words)
    if constituency:
        words = _with_brackets(words, *constituency)
    return Sentence(text, words, starts_document)


def _blanked(cells: list[str]) -> list[str]:
    return ["" if cell == "_" else cell for cell in cells] if "_" in cells else cells


def _tokens(
    ids: Sequence[str], forms: Sequence[str], miscs: Sequence[str], line_numbers: Sequence[int]
) -> tuple[list[_Token], list[bool]]:
    """And which lines are words, and not multi-word tokens or empty nodes."""
    tokens, is_word = list[_Token](), [False] * len(ids)
    position, last_word = 1, 0
    for index, (name, number) in enumerate(zip(ids, line_numbers, strict=True)):
        range_end = None
        if _NUMBERS.get(name) != position:
            match = _ID.fullmatch(name)
            if match and match[2] == ".":  # an empty node is not in the text or in the basic tree
                continue
            if not match or int(match[1]) != position:
                raise Malformed(number, f"the ID is {name!r}, where word {position} should come")
            if position > MAX_SENTENCE_WORDS:
                raise Malformed(number, f"the sentence has over {MAX_SENTENCE_WORDS:,} words")
            range_end = int(match[3]) if match[2] else None
        if last_word < position:
            last_word = max(position, range_end) if range_end else position
            tokens.append((forms[index], miscs[index], position, last_word))
        if range_end is None:
            is_word[index] = True
            position += 1
    if last_word >= position:
        raise Malformed(line_numbers[-1], "a multi-word token reaches past the last word")
    return tokens, is_word


def _heads(cells: Sequence[str], line_numbers: Sequence[int]) -> list[int]:
    try:
        heads = [_NUMBERS[cell] for cell in cells]
    except KeyError:
        for cell, number in zip(cells, line_numbers, strict=True):
            if not re.fullmatch(r"_|[0-9]{1,9}", cell):
                raise Malformed(number, f"the head is {cell!r}, not a word's number") from None
        heads = [_NUMBERS.get(cell) or int(cell) for cell in cells]
    _check_tree(heads, line_numbers)
    return heads


def _with_brackets(words: Sequence[Word], tree: str, line: int) -> tuple[Word, ...]:
    """Whether the tree has labels shows in which reading gives it a leaf for each word."""
    has_labels = len(tree.replace("(", " ").replace(")", " ").split()) != len(words)
    trees = penn.read_trees(tree, line, has_labels)
    if [len(tree.words) for tree in trees] != [len(words)]:
        raise Malformed(line, f"the brackets are not one tree over the {len(words)} words")
    return tuple(
        word._replace(shared_brackets=leaf.shared_brackets)
        for word, leaf in zip(words, trees[0].words, strict=True)
    )


def _check_tree(heads: Sequence[int], line_numbers: Sequence[int]) -> None:
    for head, number in zip(heads, line_numbers, strict=True) if max(heads) > len(heads) else ():
        if head > len(heads):
            raise Malformed(number, f"the head is {head}, in a sentence of {len(heads)} words")
    first_reached_from = [0] * (len(heads) + 1)
    for start in range(1, len(heads) + 1):
        word = start
        while word > ROOT and not first_reached_from[word]:
            first_reached_from[word] = start
            word = heads[word - 1]
        if word > ROOT and first_reached_from[word] == start:
            raise Malformed(line_numbers[word - 1], "the heads form a cycle")


def format_sentence(sentence: Sentence) -> str:
    """A CoNLL-U block, for a sentence whose words are all spelled in its text."""
    lines = ["# newdoc"] if sentence.starts_document else []
    lines.append(f"# text = {sentence.text}")
    if sentence.has_brackets:
        lines.append(f"# constituency = {penn.format_brackets(sentence.words)}")
    for position, word in enumerate(sentence.words, 1):
        joined = sentence.text[word.end : word.end + 1].strip()
        head = "" if word.head == NO_HEAD else str(word.head)
        misc = "SpaceAfter=No" if joined else ""
        fields = (str(position), word.form, word.lemma, word.tag, word.fine_tag, word.features)
        lines.append("\t".join(field or "_" for field in (*fields, head, word.relation, "", misc)))
    return "\n".join(lines) + "\n\n"


def _locate_words(
    text: str, tokens: Sequence[_Token], forms: Sequence[str]
) -> tuple[str, Sequence[str], list[int], list[int]]:
    """The text, and the words' forms, starts and ends in it.

    If `text` is not these tokens, the text is the one that they spell.
    """
    written = [token for token in tokens if token[0]]
    as_written = [token[0] for token in written]
    # A treebank's text may be decomposed where its forms are not, or the reverse.
    for normal_form in (None, "NFC", "NFD"):
        spellings = _normal(as_written, normal_form)
        if token_starts := _token_starts(text, spellings):
            forms = _normal(forms, normal_form)
            break
    else:
        text, spellings = "", as_written
        for form, misc, _, _ in tokens:
            text += form
            if ("SpaceAfter=No" not in misc or not form) and not text.endswith(" "):
                text += " "
        text = text.strip()
        token_starts = _token_starts(text, spellings)
    if len(written) == len(forms):  # each token is one word
        return text, forms, token_starts, [*map(operator.add, token_starts, map(len, spellings))]
    starts, ends = [0] * len(forms), [0] * len(forms)
    for (_, _, first, last), token, start in zip(written, spellings, token_starts, strict=True):
        token_end = start + len(token)
        if first == last:
            starts[first - 1], ends[first - 1] = start, token_end
            continue
        concatenates = "".join(forms[first - 1 : last]) == token
        for index in range(first - 1, last):
            # "du" = "de" + "le": the first word takes the whole token.
            end = start + len(forms[index]) if concatenates else token_end
            starts[index], ends[index], start = start, end, end
    return text, forms, starts, ends


def _normal(texts: Sequence[str], normal_form: Any) -> Sequence[str]:
    return [unicodedata.normalize(normal_form, text) for text in texts] if normal_form else texts


def _token_starts(text: str, tokens: Sequence[str]) -> list[int]:
    """Nothing, unless the text is these tokens and white space."""
    starts, cursor = [], 0
    for token in tokens:
        start = text.find(token, cursor)
        if start != cursor and (start < 0 or not text[cursor:start].isspace()):
            return []
        starts.append(start)
        cursor = start + len(token)
    return [] if text[cursor:].strip() else starts


def _without_spaces(words: Sequence[Word]) -> tuple[Word, ...]:
    """What depended on a token of white space now depends on that token's head."""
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
    starts = [index for index, word in enumerate(words) if word.start < word.end]
    if len(starts) == len(words):
        return sentence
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
