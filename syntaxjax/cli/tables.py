"""A result as aligned text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

_MOST_ROWS = 100


def render(result: Mapping[str, Any]) -> str:
    """Single values first, and then a titled section for each table."""
    lines = {key: value for key, value in result.items() if not _is_section(value)}
    width = max(map(len, lines), default=0)
    blocks = ["\n".join(f"{_label(key):{width}}  {_cell(value)}" for key, value in lines.items())]
    for key, value in result.items():
        if key not in lines and value:
            blocks.append(f"{_label(key)}\n{textwrap.indent(_section(value), '  ')}")
    return "\n\n".join(filter(None, blocks))


def _is_section(value: Any) -> bool:
    nested = isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    return nested or isinstance(value, dict)


def _section(value: Any) -> str:
    if isinstance(value, dict):
        if not all(isinstance(row, dict) for row in value.values()):
            return render(value)
        return _table([{"": name} | row for name, row in value.items()])
    if isinstance(value[0], list):
        return _table([{"": n} | {str(i): x for i, x in enumerate(r)} for n, r in enumerate(value)])
    more = len(value) - _MOST_ROWS
    return _table(value[:_MOST_ROWS]) + (f"\n... and {more:,} more in --json" if more > 0 else "")


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = []
    for key in dict.fromkeys(key for row in rows for key in row):
        cells = [_label(key), *(_cell(row[key], key) if key in row else "" for row in rows)]
        values = (row.get(key) for row in rows)
        align = str.ljust if any(map(_is_text, values)) else str.rjust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _label(key: str) -> str:
    return _cell(key).replace("_", " ")


def _cell(value: Any, key: str = "") -> str:
    if isinstance(value, list):
        return "  ".join(map(_cell, value))
    if value is None:
        return "undefined"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:,.4f}"
    if isinstance(value, int):
        return str(value) if key in ("id", "step") else f"{value:,}"
    # Control characters in a user's text must not reach the terminal.
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
