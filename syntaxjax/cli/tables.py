"""A command's result as aligned text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tabulate import tabulate

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
#: What a command returns: one JSON object.
Printable: TypeAlias = Mapping[str, Json]

_MOST_ROWS = 100


def render(result: Printable) -> str:
    """Single values first, and then a titled section for each table."""
    lines, sections = [], []
    for key, value in result.items():
        if key.endswith("jackknife") or key == "tallies":  # they are for reports
            continue
        if not _is_section(value):
            lines.append([_label(key), _cell(value)])
        elif value:
            sections.append(f"{_label(key)}\n{textwrap.indent(_section(value), '  ')}")
    return "\n\n".join(filter(None, [_aligned(lines, ["left", "left"]), *sections]))


def render_comparison(result: Mapping[str, Any]) -> str:
    """Of each further probe, only its headline with its interval and its control."""
    tables: dict[str, list[Printable]] = {}
    for record in result["probes"]:
        if headline := record.get("headline"):
            keys = ["model", headline["key"], "interval"]
            keys += [headline["control"], f"untrained_{headline['key']}"]
            keys += [*headline["comparable"], *headline["may_differ"]]
            row = {key: record[key] for key in keys if key in record}
            if reason := record.get("not_comparable"):
                row["verdict"] = f"not comparable ({reason})"
            tables.setdefault(record["probe"], []).append(row)
    hidden = ("probes", "read", "data_hash")
    return render({key: value for key, value in result.items() if key not in hidden} | tables)


def render_report(result: Mapping[str, Any]) -> str:
    """The notes, a table for each measure, and last the answer and the page's path."""
    if "report" not in result:
        return render(result)
    columns = ("arm", "seeds", "mean", "difference", "low", "high")
    notes = [{"note": note} for note in result["notes"]]
    blocks = [render({"Notes": notes})] if notes else []
    for part, suffix in (("summary", ""), ("controls", ", against controls")):
        for measure in dict.fromkeys(row["measure"] for row in result[part]):
            rows = [row for row in result[part] if row["measure"] == measure]
            filled = [key for key in columns if any(row[key] is not None for row in rows)]
            table = []
            for row in rows:
                cells = {key: "" if row[key] is None else row[key] for key in filled}
                table.append(cells | {"verdict": _verdict(row)})
            is_marked = result["primary"] and rows[0]["exploratory"]
            blocks.append(
                render({f"{measure}{suffix}{', exploratory' if is_marked else ''}": table})
            )
    blocks.append(textwrap.fill(_cell(f"{result['answer']} {result['power']}"), 100))
    blocks.append(render({"Report:": result["report"]}))
    return "\n\n".join(blocks)


def _verdict(row: Mapping[str, Any]) -> str:
    remarks = [row["caveat"]] if row["caveat"] else []
    if row["corrected_p"] is not None:
        remarks.append(f"corrected p {row['corrected_p']:.2g}")
    if row["detectable"] and row["verdict"] not in ("higher", "lower"):
        remarks.append(f"could detect {row['detectable']:.3g}")
    if row["power"]:
        remarks.append(row["power"])
    if row["missing"]:
        remarks.append(f"without {row['missing']}")
    return f"{row['verdict']} ({'; '.join(remarks)})" if remarks else row["verdict"]


def _is_section(value: Json) -> bool:
    nested = isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    return nested or isinstance(value, dict)


def _section(value: Any) -> str:
    """Of a dictionary, a dictionary of rows, a matrix, or a list of rows."""
    if isinstance(value, dict):
        if not all(isinstance(row, dict) for row in value.values()):
            return render(value)
        return _table([{"": name} | row for name, row in value.items()])
    if isinstance(value[0], list):
        rows = [{str(column): cell for column, cell in enumerate(row)} for row in value]
        return _table([{"": number} | row for number, row in enumerate(rows)])
    more = len(value) - _MOST_ROWS
    return _table(value[:_MOST_ROWS]) + (f"\n... and {more:,} more in --json" if more > 0 else "")


def _table(rows: Sequence[Printable]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[_cell(row.get(key, ""), key) for key in keys] for row in rows]
    with_text = {
        key for row in rows for key, value in row.items() if isinstance(value, str) and value
    }
    sides = ["left" if key in with_text else "right" for key in keys]
    return _aligned([[_label(key) for key in keys], *cells], sides)


def _aligned(cells: list[list[str]], sides: list[str]) -> str:
    if not any(cells):
        return ""
    # A word such as "1e5" or " the" is shown as it is.
    return tabulate(
        cells, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True
    )


def _label(key: str) -> str:
    return _cell(key).replace("_", " ")


def _cell(value: Json, key: str = "") -> str:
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
