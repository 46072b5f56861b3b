"""Source-target pairs, from tables and from CoNLL-2000's chunk tags."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data import headless, summaries, tables
from syntaxjax.eval_data.rows import NamedRows, RowSource
from syntaxjax.storage.paths import PathLike

#: A file; or a DataFrame, dictionaries, (source, target) or (source, target, category).
SourceTargetRows: TypeAlias = (
    PathLike | NamedRows | Iterable[tuple[str, str]] | Iterable[tuple[str, str, str]]
)

_SOURCE, _TARGET = ("source", "src", "input"), ("target", "trg", "tgt", "output")
_CHUNK_TAG = re.compile(r"O|([BI])-(\S+)")


class Pair(NamedTuple):
    source: str
    target: str
    category: str = ""
    place: str = ""  # for messages


def read_pairs(
    path: SourceTargetRows, columns: Sequence[str] = (), encoding: str = "utf-8"
) -> list[Pair]:
    """The pairs of one file or of rows in memory. Logs what it read."""
    table = RowSource(path, encoding)
    pairs = pairs_of(table, columns)
    summaries.summarise([table], {"rows": len(pairs)}, shown(pairs[0]))
    return pairs


def shown(pair: Pair) -> dict[str, str]:
    """A pair as the `first_item` of a summary."""
    cells = {"source": pair.source, "target": pair.target, "category": pair.category}
    return {name: value for name, value in cells.items() if value}


def pairs_of(table: RowSource, columns: Sequence[str] = ()) -> list[Pair]:
    """A table with a header, or a TSV without one: source, target and optionally a category."""
    named = tables.column_names(columns)
    if len(named) not in (0, 2, 3):
        raise UserError("--columns takes the source's, the target's and optionally a category's.")
    path = table.path
    if path and not path.is_file():
        raise UserError(f"{path} is not a file. For a task's folder, add --task.")
    required: list[Sequence[str]] = [(name,) for name in named] or [_SOURCE, _TARGET]
    source_name, target_name = required[0][0], required[1][0]
    category = named[2] if len(named) == 3 else "category"

    def is_header(present: Collection[str]) -> bool:
        return all(tables.first_present(names, present) for names in required)

    needs = "the columns " + " and ".join(names[0] for names in required)
    needs += "" if named else " (--columns names others)"
    tuple_columns = [(source_name, target_name), (source_name, target_name, category)]
    records = table.records(is_header, needs, tuple_columns)
    if path and files.extension(path) == ".tsv" and all(map(str.isdecimal, named)):
        top = tables.top_lines(path, table.encoding)
        if not tables.has_header(top, _is_numbered_by_pandas if named else is_header):
            table.format = "TSV without a header"
            records = headless.read_records(table, named)

    pairs = []
    for record in records:
        place, cells = record
        used = [tables.first_present(names, cells) or names[0] for names in required[:2]]
        source, target = (" ".join(tables.text_cell(record, name).split()) for name in used)
        group = tables.name_cell(record, category)
        table.use(*used, category if group else None)
        pairs.append(Pair(source, target, group, place))
    if not pairs:
        raise UserError(f"{table.name} has no rows.")
    spellings = tables.usual_spellings(collections.Counter(pair.category for pair in pairs))
    return [pair._replace(category=spellings[pair.category]) for pair in pairs]


def _is_numbered_by_pandas(cells: Collection[str]) -> bool:
    names = [name for name in cells if name]
    return len(names) > 1 and names == [str(number) for number in range(len(names))]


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
            if inside:
                yield ")"
            if tag[2]:
                yield from ("(", tag[2])
        inside = tag[2]
        yield word
    if inside:
        yield ")"


def read_arities(path: PathLike | NamedRows, encoding: str = "utf-8") -> dict[str, int]:
    """A table with the columns symbol and arity."""
    arities: dict[str, int] = {}
    is_header = {"symbol", "arity"}.issubset
    table = RowSource(path, encoding, "the arities")
    for record in table.records(is_header, "the columns symbol and arity"):
        symbol, arity = (tables.text_cell(record, name) for name in ("symbol", "arity"))
        if not re.fullmatch(r"[0-9]{1,3}", arity):
            raise UserError(f"{record[0]}: the arity {arity!r} is not a whole number.")
        if arities.setdefault(symbol, int(arity)) != int(arity):
            raise UserError(f"{record[0]}: {symbol} already has another arity.")
    return arities
