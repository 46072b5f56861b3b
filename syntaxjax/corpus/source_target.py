"""Source-target pairs, from tables and from CoNLL-2000's chunk tags."""

import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus import files, tables
from syntaxjax.errors import UserError

log = logging.getLogger(__name__)

_SOURCE, _TARGET = ("source", "src", "input"), ("target", "trg", "tgt", "output")
_CHUNK_TAG = re.compile(r"O|([BI])-(\S+)")


class Pair(NamedTuple):
    source: str
    target: str
    category: str = ""
    place: str = ""  # for messages


def read_pairs(path: Path, columns: Sequence[str] = (), encoding: str = "utf-8") -> list[Pair]:
    """A table with a header, or a TSV without one: source, target and optionally a category."""
    if len(columns) not in (0, 2, 3):
        raise UserError("--columns takes the source's, the target's and optionally a category's.")
    if not path.is_file():
        raise UserError(f"{path} is not a file. For a task's folder, add --task.")
    named: list[Sequence[str]] = [(tables.column_name(name),) for name in columns]
    required = named or [_SOURCE, _TARGET]
    category = named[2][0] if len(named) == 3 else "category"

    def is_header(present: Collection[str]) -> bool:
        return all(tables.first_present(names, present) for names in required)

    needs = "the columns " + " and ".join(names[0] for names in required)
    headless = files.extension(path) == ".tsv" and not columns
    headless = headless and not tables.has_header(path, is_header, encoding)
    records = tables.read_table(path, is_header, needs, encoding)
    if headless:
        records = tables.read_headless_tsv(path, ("source", "target", category), encoding)
    pairs = []
    for place, cells in records:
        names = (tables.first_present(names, cells) or "" for names in required[:2])
        source, target = (" ".join(tables.text_cell((place, cells), n).split()) for n in names)
        group = "" if cells.get(category) is None else str(cells[category]).strip()
        pairs.append(Pair(source, target, group, place))
    if not pairs:
        raise UserError(f"{path} has no rows.")
    if headless:
        log.info("%s has no header with %s; its first source is %r.", path, needs, pairs[0].source)
    return pairs


def read_chunks(path: Path, encoding: str = "utf-8") -> list[Pair]:
    """Lines of `word ... tag`, as `The ferry left` -> `( NP The ferry ) ( VP left )`."""
    pairs = []
    lines = files.read_lines(path, encoding)
    for blank, block in itertools.groupby(lines, key=lambda item: not item[1].strip()):
        if not blank:
            numbered = list(block)
            source = " ".join(line.split()[0] for _, line in numbered)
            target = " ".join(_bracketed(path, numbered))
            pairs.append(Pair(source, target, place=f"{path}, line {numbered[0][0]}"))
    if not pairs:
        raise UserError(f"{path} has no sentences.")
    return pairs


def _bracketed(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[str]:
    """As in conlleval, an I- tag that continues no chunk of its type begins one."""
    inside = None
    for number, line in lines:
        word, *rest = line.split()
        if not rest or not (tag := _CHUNK_TAG.fullmatch(rest[-1].upper())):
            raise UserError(
                f"{path}, line {number}: expected a word first and B-TYPE, I-TYPE or O last."
            )
        if (tag[1], tag[2]) != ("I", inside):
            yield from [")"] * bool(inside) + ["(", tag[2]] * bool(tag[2])
        inside = tag[2]
        yield word
    yield from [")"] * bool(inside)


def read_arities(path: Path, encoding: str = "utf-8") -> dict[str, int]:
    """A table with the columns symbol and arity."""
    arities: dict[str, int] = {}
    is_header = {"symbol", "arity"}.issubset
    for record in tables.read_table(path, is_header, "the columns symbol and arity", encoding):
        symbol, arity = (tables.text_cell(record, name) for name in ("symbol", "arity"))
        if not re.fullmatch(r"[0-9]{1,3}", arity):
            raise UserError(f"{record[0]}: the arity {arity!r} is not a whole number.")
        if arities.setdefault(symbol, int(arity)) != int(arity):
            raise UserError(f"{record[0]}: {symbol} already has another arity.")
    return arities
