"""Finding input files, reading their lines, and refusing markup."""

import codecs
import glob
import gzip
import hashlib
import io
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.errors import UserError, abridged
from syntaxjax.storage.paths import PathLike, local_path

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 50_000_000
_CHARACTERS_AT_ONCE = 1 << 15
_PAPERWORK = re.compile(r"(readme|licen[cs]e|copying|changelog)(\..*)?", re.IGNORECASE)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_END_OF_FILE_MARK = "\x1a"  # Windows's `copy` appends it
_NAME_THE_ENCODING = "Save it as UTF-8. Or, in a command that has --encoding, name its encoding"

Paths = PathLike | Sequence[PathLike]


class FileName(str):
    """A path as it was typed on a command line, which is never taken for a sentence."""

    def __fspath__(self) -> str:
        return str(self)


def as_list(paths: Paths) -> list[str]:
    if isinstance(paths, Sequence) and not isinstance(paths, str):
        return [str(path) for path in paths]
    return [str(paths)]


def _without_gz(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def extension(path: Path) -> str:
    """`.txt` for `Book.TXT.gz`."""
    return _without_gz(path).suffix.lower()


def stem(path: Path) -> str:
    """`Book` for `Book.TXT.gz`."""
    return _without_gz(path).stem


def find_files(
    paths: Paths, extensions: Collection[str], recursive: bool = True, or_else: Collection[str] = ()
) -> list[Path]:
    """The files that paths, folders and globs name, each once and in a fixed order.

    A folder gives its files that have one of `extensions`, and the rest are reported. One that
    has none of those gives its files that have one of `or_else`.
    """
    unique: dict[object, Path] = {}
    for name in as_list(paths):
        path = local_path(name)
        matches = [path]
        if not path.exists():
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
            matches = [match for match in matches if not _is_leftover(match)]
        if not matches:
            raise UserError(f"{name}: no such file or folder.")
        for match in matches:
            is_folder = match.is_dir()
            for file in _in_folder(match, extensions, recursive, or_else) if is_folder else [match]:
                unique.setdefault(_identity(file), file)
    return list(unique.values())


def _identity(file: Path) -> object:
    """Equal for all names of one file, hard links too. Some file systems number no files."""
    if not file.exists():
        raise UserError(f"{file} is a link to a file that does not exist.")
    status = file.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else file.resolve()


def _is_leftover(path: Path) -> bool:
    """Office's lock files, and what macOS adds to a ZIP archive."""
    return path.name.startswith("~$") or "__MACOSX" in path.parts


def _in_folder(
    folder: Path, extensions: Collection[str], recursive: bool, or_else: Collection[str]
) -> list[Path]:
    def is_wanted(path: Path, wanted: Collection[str]) -> bool:
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_aside = hidden or _is_leftover(path) or _PAPERWORK.fullmatch(path.name)
        return not is_aside and extension(path) in wanted

    paths = sorted(folder.glob("**/*" if recursive else "*"))
    # A link to a folder is not followed, so it stays in the list of what was not read.
    paths = [path for path in paths if not (recursive and path.is_dir() and not path.is_symlink())]
    wanted = extensions if any(is_wanted(path, extensions) for path in paths) else or_else
    kept = [path for path in paths if is_wanted(path, wanted)]
    passed_over = [str(path.relative_to(folder)) for path in paths if not is_wanted(path, wanted)]
    if not kept:
        raise UserError(
            f"{folder} has no file ending in {', '.join([*extensions, *or_else])} (or those and "
            ".gz). Name the files themselves."
        )
    if passed_over:
        log.info("Not read in %s: %s", folder, abridged(passed_over))
    return kept


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """(line number from 1, line without its ending) of a plain or gzipped file.

    A byte-order mark decides the encoding, and a file that is plainly UTF-8 is read as that.
    """
    for number, lines in read_many_lines(path, encoding):
        yield from enumerate(lines, number)


def read_many_lines(path: Path, encoding: str) -> Iterator[tuple[int, list[str]]]:
    """As `read_lines`, in lists, each after the number of its first line."""
    try:
        "a".encode(encoding)
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as content:
            encoding = _encoding_of(content, encoding)
            number = 1
            for lines in _split_lines(io.TextIOWrapper(content, encoding, newline="")):
                if len(lines[0]) >= MAX_LINE_CHARACTERS:  # the others came from one short read
                    raise UserError(
                        f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. "
                        "Break it into lines."
                    )
                # Latin letters in UTF-16 are valid UTF-8 too, with a NUL beside each.
                for early, line in zip(range(number, 3), lines, strict=False):
                    if "\0" in line:
                        raise UserError(
                            f"{path}, line {early}: NUL characters, so this is not {encoding} "
                            f"text. {_NAME_THE_ENCODING}, such as utf-16-le or utf-16-be."
                        )
                # Files joined with `cat` keep their byte-order marks.
                yield number, [line.lstrip("\ufeff") for line in lines]
                number += len(lines)
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text. {_NAME_THE_ENCODING}, such as cp1252 or utf-16-le."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from None


def _split_lines(file: io.TextIOWrapper) -> Iterator[list[str]]:
    """Reads many lines at once, which is faster. It stops within a line that is past the limit."""
    begun, size = list[str](), 0  # the parts of a line that has not ended yet
    while size < MAX_LINE_CHARACTERS and (text := file.read(_CHARACTERS_AT_ONCE)):
        for _ in range(2):
            text += file.read(1) if text.endswith("\r") else ""
        # Windows ends a line in CR CR LF if a program wrote CR LF itself.
        *ended, rest = re.split(r"\r\r?\n|[\r\n]", text) if "\r" in text else text.split("\n")
        if ended:
            ended[0], begun, size = "".join([*begun, ended[0]]), [], 0
            yield ended
        begun.append(rest)
        size += len(rest)
    if last := "".join(begun).removesuffix(_END_OF_FILE_MARK):
        yield [last]


def _encoding_of(content: io.BufferedReader, named: str) -> str:
    """One encoding is named for all files, and most encodings read any bytes without an error."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if content.peek(len(mark)).startswith(mark):
            return encoding
    if codecs.lookup(named).name == "utf-8" or not content.seekable():
        return named
    decoder, is_ascii, has_nul = codecs.getincrementaldecoder("utf-8")(), True, False
    try:
        while not has_nul and (block := content.read(1 << 20)):
            is_ascii &= decoder.decode(block).isascii()
            has_nul = b"\0" in block
        decoder.decode(b"", final=True)
    except UnicodeError:
        return named
    finally:
        content.seek(0)
    is_wide = len("aa".encode(named)) > len("a".encode(named)) + 1  # as UTF-16 is
    return named if has_nul or (is_ascii and not is_wide) else "utf-8"


def read_json_lines(path: Path, encoding: str = "utf-8") -> Iterator[tuple[int, dict[str, Any]]]:
    """(line number, object) of a JSON Lines file, with the keys in lower case."""
    for number, line in read_lines(path, encoding):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except RecursionError:
            raise UserError(
                f"{path}, line {number}: the JSON is nested too deeply to be read. Flatten it, or "
                "remove the line."
            ) from None
        except ValueError as error:
            raise UserError(
                f"{path}, line {number}: not JSON ({error}). Write one object on each line."
            ) from None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {number}: expected one JSON object, in braces.")
        if re.search(r"[\ud800-\udfff]", "".join(v for v in record.values() if isinstance(v, str))):
            raise UserError(f"{path}, line {number}: half of a \\u surrogate pair. Remove it.")
        yield number, {key.lower(): value for key, value in record.items()}


class _Markup(NamedTuple):
    name: str
    extensions: str
    first_line: str  # a pattern
    remedy: str


KEEP_THE_TEXT = "Save its sentences alone, one on each line"
PENN_TREE_START = r"[( ]*\((TOP|ROOT|VROOT|S|SQ|SBARQ|SINV|SENT|FRAG|NP|IP)(-\w+)*\s*(\(|$)"
_MARKUPS = (
    _Markup(
        "Penn Treebank brackets",
        ".mrg .ptb .psd .trees",
        PENN_TREE_START,
        "Convert the trees to CoNLL-U",
    ),
    _Markup("a CHAT transcript", ".cha", r"@(UTF8|Begin)$", KEEP_THE_TEXT),
    _Markup(
        "CoNLL-U",
        "",
        r"# *(newdoc|newpar|(sent_id|text|global\.columns) *=)|1(-\d)?(\t[^\t]+){7}",
        "End its name in .conllu",
    ),
    _Markup("JSON Lines", "", r'\{\s*"[^"]*"\s*:.*\}$', "End its name in .jsonl"),
    _Markup("JSON", "", r'[\[{]$|\[\s*(\{\s*"|".*",.*"\s*\]$)', KEEP_THE_TEXT),
    _Markup("XML or HTML", ".xml .html .htm", r"<\?xml |<!DOCTYPE |<html", KEEP_THE_TEXT),
    _Markup("rich text", ".rtf", r"\{\\rtf", "Save it as plain text"),
    _Markup("subtitles", ".srt .vtt", r"WEBVTT$", KEEP_THE_TEXT),
    _Markup("tagged text, as word/TAG", ".pos", r"(\S+/[A-Z$.,:]+( +|$)){3,}$", KEEP_THE_TEXT),
    _Markup(
        "one tagged word on each line",
        ".iob .bio",
        r"-DOCSTART-|\S+\s([A-Z$]+\s){1,2}[BI]-[A-Z]+(\s\S+)?$",
        KEEP_THE_TEXT,
    ),
)


def refuse_markup(path: Path, encoding: str, expected: str = "plain text") -> None:
    """Markup would be trained on as prose. The extension or the first line tells its format."""
    lines = ((number, line.strip()) for number, line in read_lines(path, encoding))
    number, first = next(((number, line) for number, line in lines if line), (0, ""))
    for markup in _MARKUPS:
        if markup.name == expected:
            continue
        if extension(path) in markup.extensions.split():
            raise UserError(f"{path} holds {markup.name}, not {expected}. {markup.remedy}.")
        if re.match(markup.first_line, first):
            raise UserError(
                f"{path}, line {number}: this is {markup.name}, not {expected}. {markup.remedy}."
            )


def files_under(path: Path) -> list[Path]:
    """The file itself, or all in a folder and its sub-folders but for hidden ones."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    return list(filter(Path.is_file, sorted(path.rglob("[!.]*")) if path.is_dir() else [path]))


def hash_of_files(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of all that are in a folder."""
    digest = hashlib.sha256()
    for file in files_under(path):
        with file.open("rb") as content:
            digest.update(f"{file.relative_to(path).as_posix()}\n".encode())
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
