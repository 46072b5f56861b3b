"""Plain text, JSON Lines, Parquet, treebanks, TFDS and text in memory as one stream of passages.

A passage is a line of raw text, or a treebank's sentence.
"""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union, cast

from syntaxjax.corpus import scripts
from syntaxjax.corpus.readers import files, frames, penn, tabular, tfds, treebank
from syntaxjax.corpus.readers.frames import HOW_TO_PASS_SENTENCES, InMemory, in_memory
from syntaxjax.corpus.readers.reading import ReadStatistics, refuse_sentence
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)

#: Files, folders, globs or `tfds:NAME`; or sentences, or records that have a field of text.
TextData: TypeAlias = Union[
    files.Paths, Sequence[str], Sequence[Mapping[str, object]], "pandas.Series", "pandas.DataFrame"
]
#: One file, one TFDS dataset, or text in memory.
TextSource = str | InMemory
#: Each record's place for messages, and its fields.
_Records = Iterable[tuple[str, Mapping[str, object]]]

#: `prepare` cuts longer lines, which bounds the parser's memory.
MAX_PASSAGE_CHARACTERS = 8_000

TREEBANK_EXTENSIONS = (".conllu", ".conll")
_RARER_TREEBANK_EXTENSIONS = (".conllup", ".cupt", ".conllx")
_TEXT_EXTENSIONS = (".txt", ".text", ".train", ".dev", ".valid", ".test")
_NOT_TEXT_EXTENSIONS = (".csv", ".tsv", ".xlsx", ".docx", ".pdf", ".zip", ".tar")
_CUT_AFTER = (
    re.compile(r".*[.!?][\"')\]]* "),
    re.compile(".*[\u3002\uff01\uff1f][\u201d\u300d]*"),  # Chinese and Japanese
    re.compile(r".* "),
)


def is_named(data: object) -> bool:
    """Stands in for `if data`, which pandas refuses, where an empty list means the default."""
    return data is not None and not (isinstance(data, Sequence) and len(data) == 0)


def named_paths(data: TextData) -> list[str]:
    """The paths as they were given; none for text in memory."""
    is_pandas = frames.is_data_frame(data) or hasattr(data, "tolist")
    return [] if is_pandas or in_memory(data) else files.as_list(cast(files.Paths, data))


def text_sources(data: TextData) -> Sequence[TextSource]:
    """The text in memory, or else the files and TFDS datasets that `data` names."""
    if source := in_memory(data):
        return [source]
    names = files.as_list(cast(files.Paths, data))
    try:
        paths = files.find_files(
            [name for name in names if not tfds.is_tfds(name)],
            _TEXT_EXTENSIONS + frames.JSON_EXTENSIONS + TREEBANK_EXTENSIONS,
            # Beside other text, these tend to be a copy of it.
            or_else=(frames.PARQUET_EXTENSION, *_RARER_TREEBANK_EXTENSIONS, *penn.EXTENSIONS),
        )
    except UserError as error:
        if isinstance(data, list) and all(type(item) is str for item in data):
            raise UserError(f"{error} {HOW_TO_PASS_SENTENCES}") from None
        raise
    if pipe := next((path for path in paths if not path.is_file()), None):
        raise UserError(f"{pipe} is a pipe or a device, and text is read twice. Save it in a file.")
    return [*map(str, paths), *filter(tfds.is_tfds, names)]


def hash_of_sources(sources: Iterable[TextSource], encoding: str) -> str:
    """Of what the sources hold, wherever they lie."""
    digest = hashlib.sha256()
    for source in sources:
        digest.update(b"next source\n")
        for item in _hashed_items(source, encoding):
            digest.update(json.dumps(plain(item), default=str).encode() + b"\n")
    return digest.hexdigest()


def _hashed_items(source: TextSource, encoding: str) -> Iterable[object]:
    if isinstance(source, InMemory):
        return source.items
    if tfds.is_tfds(source):
        return (dict(sorted(record.items())) for record in tfds.read_examples(source))
    path = Path(source)
    if files.extension(path) == frames.PARQUET_EXTENSION:
        return frames.parquet_rows(path)
    # The extension decides how the lines are understood.
    lines = (line for _, line in files.read_lines(path, encoding))
    return itertools.chain([{"extension": files.extension(path)}], lines)


def find_treebanks(paths: files.Paths) -> list[Path]:
    return files.find_files(paths, TREEBANK_EXTENSIONS, or_else=_RARER_TREEBANK_EXTENSIONS)


def is_treebank(path: Path) -> bool:
    """Whether it is named as a dependency treebank."""
    return files.extension(path) in TREEBANK_EXTENSIONS + _RARER_TREEBANK_EXTENSIONS


class TreeFormat(NamedTuple):
    """A treebank is cut into batches of sentences' lines, which any process can then parse."""

    name: str
    batches_of: Callable[[Path, str, int], Iterator[list[Any]]]
    parse_blocks: Callable[..., Iterator[Sentence]]


_CONLLU = TreeFormat("CoNLL-U", treebank.batches_of, treebank.parse_blocks)
_PENN = TreeFormat("Penn brackets", penn.batches_of, penn.parse_blocks)


def tree_format(source: TextSource, encoding: str) -> TreeFormat | None:
    """None unless the source is a file of trees."""
    if isinstance(source, InMemory) or frames.record_format(source):
        return None
    path = Path(source)
    if is_treebank(path):
        return _CONLLU
    is_text = files.extension(path) not in _NOT_TEXT_EXTENSIONS
    return _PENN if is_text and penn.is_penn(path, encoding) else None


@dataclasses.dataclass
class PassageReader:
    """Reads sources. `counts` has what it cut or skipped, and `reading` what it read."""

    encoding: str = "utf-8"
    text_field: str = "text"
    skip_bad: bool = False
    cuts_long_lines: bool = False  # a parser needs that, but a probe's sentence must stay its line
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first_bad: str = ""
    reading: ReadStatistics = dataclasses.field(default_factory=ReadStatistics)

    def fresh(self) -> "PassageReader":
        """One with the same options, which has counted nothing."""
        return PassageReader(self.encoding, self.text_field, self.skip_bad, self.cuts_long_lines)

    def merge(self, later: "PassageReader") -> None:
        self.counts.update(later.counts)
        self.first_bad = self.first_bad or later.first_bad
        self.reading.merge(later.reading)

    def read(self, source: TextSource) -> Iterator[Sentence]:
        for passage in self.passages(source):
            self.reading.add_sentence(str(source), passage)
            yield passage

    def passages(self, source: TextSource) -> Iterator[Sentence]:
        """As `read`, without counting them."""
        for index, passage in enumerate(self._passages(source)):
            yield passage if index else passage._replace(starts_document=True)

    def read_trees(self, path: Path) -> Iterator[Sentence]:
        """Reads a file as CoNLL-U, whatever its extension."""
        if not is_treebank(path):
            files.refuse_markup(path, self.encoding, expected="CoNLL-U")
        yield from self.read_blocks(str(path), _CONLLU, treebank.blocks_of(path, self.encoding))

    def read_blocks(
        self, source: str, trees: TreeFormat, blocks: Iterable[object]
    ) -> Iterator[Sentence]:
        for sentence in self._trees(trees, blocks):
            self.reading.add_sentence(source, sentence)
            yield sentence

    def report(self, log: logging.Logger = log) -> None:
        self.reading.report(log)
        if skipped := self.counts["bad_sentences_skipped"]:
            log.warning("Skipped %d malformed sentences. The first: %s", skipped, self.first_bad)
        if cut := self.counts["long_lines_cut"]:
            log.info("Cut %d lines of over %d characters into parts.", cut, MAX_PASSAGE_CHARACTERS)
        if empty := self.counts["empty_records"]:
            log.info("%d records have no text.", empty)

    def _passages(self, source: TextSource) -> Iterator[Sentence]:
        if isinstance(source, InMemory):
            self.reading.add_format(source.kind)
            return self._of_memory(source)
        if record_format := frames.record_format(source):
            self.reading.add_format(record_format)
            records = frames.read_rows(source, self.encoding)
            return self._of_tfds(records) if tfds.is_tfds(source) else self._documents(records)
        path = Path(source)
        if trees := tree_format(source, self.encoding):
            batches = trees.batches_of(path, self.encoding, MAX_PASSAGE_CHARACTERS)
            return (sentence for batch in batches for sentence in self._trees(trees, batch))
        if files.extension(path) in _NOT_TEXT_EXTENSIONS:
            raise UserError(
                f"{path} is not plain text, JSON Lines, Parquet or a treebank. Convert it to one."
            )
        files.refuse_markup(path, self.encoding)
        tabular.refuse_table(path, self.encoding)
        self.reading.add_format("plain text")
        return self._lines(line for _, line in files.read_lines(path, self.encoding))

    def _of_memory(self, source: InMemory) -> Iterator[Sentence]:
        expected, name = (Mapping, "dictionary") if source.has_records else (str, "string")
        for number, item in enumerate(source.items, 1):
            if not isinstance(item, expected):
                raise UserError(
                    f"Item {number} of {source} is {item!r:.40}, not a {name}. Mend or remove it."
                )
        if source.has_records:
            numbered = enumerate(source.items, 1)
            return self._documents((f"In {source}, row {number}", row) for number, row in numbered)
        texts = (text.rstrip("\r\n") for text in source.items)
        return self._lines(line for text in texts for line in re.split(r"\r\n?|\n", text))

    def _of_tfds(self, records: _Records) -> Iterator[Sentence]:
        for place, record in records:
            if tfds.is_tree(record):
                block = treebank.ConlluBlock(place, 1, "\n".join(tfds.conllu_lines(record)))
                # TFDS shuffles, so no sentence follows from the one before.
                for tree in treebank.parse_blocks([block], self._on_bad, self.reading):
                    yield tree._replace(starts_document=True)
            else:
                yield from self._documents([(place, record)])

    def _trees(self, trees: TreeFormat, blocks: Iterable[object]) -> Iterator[Sentence]:
        self.reading.add_format(trees.name)
        return trees.parse_blocks(blocks, self._on_bad, self.reading)

    def _on_bad(self, message: str) -> None:
        if not self.skip_bad:
            refuse_sentence(message)
        self.counts["bad_sentences_skipped"] += 1
        self.first_bad = self.first_bad or message

    def _documents(self, records: _Records) -> Iterator[Sentence]:
        field = self.text_field.strip().lower()
        for place, record in records:
            cells = {str(key).strip().lower(): value for key, value in record.items()}
            text = cells.get(field)
            if not isinstance(text, str):
                raise UserError(
                    f"{place}: no text in the field {self.text_field!r}. The fields are "
                    f"{', '.join(cells)}. Mend it, or name another with `prepare --text_field`."
                )
            self.reading.add_fields([field], cells)
            self.counts["empty_records"] += not text.strip()
            lines = (line for line in re.split(r"[\r\n]", text) if line.strip())
            yield from self._lines(lines)

    def _lines(self, lines: Iterable[str]) -> Iterator[Sentence]:
        """A blank line ends a document, and a title starts one. White space becomes one space."""
        starts_document = True
        for line in lines:
            line = " ".join(line.lstrip("\ufeff").split())
            is_cut = self.cuts_long_lines and len(line) > MAX_PASSAGE_CHARACTERS
            self.counts["long_lines_cut"] += is_cut
            for part in _cut(line) if is_cut else filter(None, [line]):
                yield Sentence(part, starts_document=starts_document or scripts.is_title(part))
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
