"""Plain text, JSON Lines, CoNLL-U and TFDS as one stream of passages.

A passage is a line of raw text, or a treebank's sentence.
"""

import collections
import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from syntaxjax.corpus import files, tfds
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.tfds_treebank import conllu_lines, is_tree
from syntaxjax.corpus.treebank import parse_blocks, read_treebank
from syntaxjax.errors import UserError

log = logging.getLogger(__name__)

#: Longer lines are cut, which bounds the parser's memory.
MAX_PASSAGE_CHARACTERS = 8_000

TREEBANK_EXTENSIONS = (".conllu", ".conll")
_JSON_EXTENSIONS = (".jsonl", ".ndjson", ".json")
_TEXT_EXTENSIONS = (".txt", ".text", ".train", ".dev", ".valid", ".test")
_NOT_TEXT_EXTENSIONS = (".csv", ".tsv", ".parquet", ".xlsx", ".docx", ".pdf", ".zip", ".tar")
_CUT_AFTER = (re.compile(r".*[.!?][\"')\]]* "), re.compile(r".* "))


def find_sources(paths: files.Paths) -> list[str]:
    """The files and TFDS datasets that `paths` name."""
    names = files.as_list(paths)
    extensions = _TEXT_EXTENSIONS + _JSON_EXTENSIONS + TREEBANK_EXTENSIONS
    found = files.find_files([name for name in names if not tfds.is_tfds(name)], extensions)
    return [*map(str, found), *filter(tfds.is_tfds, names)]


@dataclasses.dataclass
class PassageReader:
    """Reads sources, and counts in `counts` what it had to cut or skip."""

    encoding: str = "utf-8"
    text_field: str = "text"
    skip_bad: bool = False
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first_bad: str = ""

    def read(self, source: str) -> Iterator[Sentence]:
        for index, passage in enumerate(self._passages(source)):
            yield passage if index else passage._replace(starts_document=True)

    def report(self) -> None:
        if skipped := self.counts["bad_sentences_skipped"]:
            log.warning("Skipped %d malformed sentences. The first: %s", skipped, self.first_bad)
        if cut := self.counts["long_lines_cut"]:
            log.info("Cut %d lines of over %d characters into parts.", cut, MAX_PASSAGE_CHARACTERS)
        if empty := self.counts["empty_records"]:
            log.info("%d records have no text.", empty)

    def _passages(self, source: str) -> Iterator[Sentence]:
        path = Path(source)
        if tfds.is_tfds(source):
            return self._of_tfds(source)
        if files.extension(path) in TREEBANK_EXTENSIONS:
            return read_treebank(path, self.encoding, self._skip if self.skip_bad else None)
        if files.extension(path) in _JSON_EXTENSIONS:
            return self._documents(f"{path}, line", files.read_json_lines(path, self.encoding))
        if files.extension(path) in _NOT_TEXT_EXTENSIONS:
            raise UserError(f"{path} is not plain text, JSON Lines or CoNLL-U. Convert it to one.")
        return self._lines(line for _, line in files.read_lines(path, self.encoding))

    def _of_tfds(self, source: str) -> Iterator[Sentence]:
        for number, record in enumerate(tfds.read_records(source), 1):
            if is_tree(record):
                block = f"{source}, example {number}", enumerate(conllu_lines(record), 1)
                # TFDS shuffles, so no sentence follows from the one before.
                for sentence in parse_blocks([block], self._skip if self.skip_bad else None):
                    yield sentence._replace(starts_document=True)
            else:
                yield from self._documents(f"{source}, example", [(number, record)])

    def _skip(self, message: str) -> None:
        self.counts["bad_sentences_skipped"] += 1
        self.first_bad = self.first_bad or message

    def _documents(
        self, place: str, records: Iterable[tuple[int, dict[str, Any]]]
    ) -> Iterator[Sentence]:
        for number, record in records:
            text = record.get(self.text_field.lower())
            if not isinstance(text, str):
                raise UserError(
                    f"{place} {number}: no text in the field {self.text_field!r}. The fields are "
                    f"{', '.join(record)}; name another with `prepare --text_field`."
                )
            self.counts["empty_records"] += not text.strip()
            lines = (line for line in re.split(r"[\r\n]", text) if line.strip())
            yield from self._lines(lines)

    def _lines(self, lines: Iterable[str]) -> Iterator[Sentence]:
        """A blank line ends a document. Runs of white space become one space."""
        starts_document = True
        for line in lines:
            # Files joined with `cat` keep their byte-order marks.
            line = re.sub(r"\s{2,}|[^\S ]", " ", line.lstrip("\ufeff")).strip()
            self.counts["long_lines_cut"] += len(line) > MAX_PASSAGE_CHARACTERS
            for part in _cut(line):
                yield Sentence(part, starts_document=starts_document)
                starts_document = False
            starts_document = not line


def _cut(line: str) -> Iterator[str]:
    """Parts within the limit, ended after a sentence if possible, or else after a word."""
    start = 0
    while len(line) - start > MAX_PASSAGE_CHARACTERS:
        limit = start + MAX_PASSAGE_CHARACTERS
        matches = (pattern.match(line, start, limit) for pattern in _CUT_AFTER)
        end = next((match.end() for match in matches if match), limit)
        if part := line[start:end].strip():
            yield part
        start = end
    if rest := line[start:].strip():
        yield rest
