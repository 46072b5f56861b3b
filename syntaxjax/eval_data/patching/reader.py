"""Reading items for patching: from rows, or from a file of templates."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.patching.items import Item, PatchingTask, Prompt
from syntaxjax.eval_data.patching.templates import AGREEMENT, generate_task
from syntaxjax.eval_data.stray_rows import StrayRows
from syntaxjax.eval_data.tables import (
    TABLE_EXTENSIONS,
    NamedRows,
    Row,
    RowSource,
    group_key,
    is_given,
    is_path,
    summarise,
    tidied,
)

_COLUMNS = ("base", "source", "base_next", "source_next")
_TYPE_COLUMNS = ("base_type", "source_type")
_SHIPPED = "the shipped template"


class PatchingData(NamedTuple):
    tasks: list[PatchingTask]
    paths: list[Path]
    summary: dict[str, Any]  # what a result says of its data


def read_tasks(
    data: files.Paths | NamedRows | None, names: Sequence[str], encoding: str
) -> PatchingData:
    """Rows make one task. Of a file of templates, it reads those of `names`, or else all."""
    names = names.split(",") if isinstance(names, str) else names
    if not is_given(data):
        return _of_templates({"agreement": AGREEMENT}, names, [])
    named: Any = data if isinstance(data, list | tuple) else [data]
    paths = files.find_files(named, TABLE_EXTENSIONS) if all(map(is_path, named)) else []
    if len(paths) == 1 and (templates := _templates_in(paths[0], encoding)):
        return _of_templates(templates, names, paths)
    if names:
        raise UserError("--tasks chooses among templates, but --data has rows. Drop --tasks.")

    tables: list[Any] = paths or [data]
    sources = [RowSource(table, encoding) for table in tables]
    name = " ".join(source.name for source in sources)
    items = [_item(number, row) for number, row in enumerate(_rows(sources), 1)]
    if not items:
        raise UserError(f"{name} has no rows.")
    base, source = items[0].base, items[0].source
    cells = base.text, source.text, base.next_word.strip(), source.next_word.strip()
    read = summarise(sources, {"rows": len(items)}, dict(zip(_COLUMNS, cells, strict=True)))
    return PatchingData([PatchingTask("rows", items)], paths, {"data": name, "read": read})


def _templates_in(path: Path, encoding: str) -> dict[str, Any]:
    """By task. Empty for a file of rows."""
    if files.extension(path) != ".json":
        return {}
    text = "\n".join(line for _, line in files.read_lines(path, encoding))
    if '"templates"' not in text:
        return {}
    try:
        content = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} must be one JSON object of templates by name: {error}.") from None
    return {files.stem(path): content} if "templates" in content else content


def _of_templates(
    templates: dict[str, Any], names: Sequence[str], paths: list[Path]
) -> PatchingData:
    origin = str(paths[0]) if paths else _SHIPPED
    for name in names:
        require_choice(f"A task of {origin}", name, templates)
    chosen = dict.fromkeys(names or templates)
    tasks = [generate_task(name, templates[name], f"{origin}, {name}") for name in chosen]
    return PatchingData(tasks, paths, {"data": origin, "templates": ", ".join(chosen)})


def _is_header(columns: Collection[str]) -> bool:
    return set(_COLUMNS).issubset(columns)


def _rows(sources: Sequence[RowSource]) -> Iterator[Row]:
    for source in sources:
        strays = StrayRows(_is_header)
        rows = list(source.rows(_is_header, f"the columns {', '.join(_COLUMNS)}", [_COLUMNS]))
        for row in rows:
            strays.see(row.place, [tidied(row.text(column)) for column in _COLUMNS])
        strays.refuse_any()
        source.use(*(name for name in (*_COLUMNS, *_TYPE_COLUMNS) if name in source.columns))
        yield from rows


def _item(number: int, row: Row) -> Item:
    place = row.place if row.place.endswith(f"row {number}") else f"{row.place} (row {number})"
    base, source = _prompt(row, "base"), _prompt(row, "source")
    if len(base.ends) != len(source.ends):
        raise UserError(
            f"{place}: base has {len(base.ends)} words and source has {len(source.ends)}, so they "
            "do not align. Give both equally many words."
        )
    return Item(place, base, source)


def _prompt(row: Row, side: str) -> Prompt:
    words = tidied(row.text(side)).split()
    next_word = " ".join(tidied(row.text(f"{side}_next")).split())
    space = " " if next_word.strip(".,;:!?") else ""
    type = group_key(row.name(f"{side}_type")) or next_word
    return Prompt.of([f" {word}" for word in words], space + next_word, type)
