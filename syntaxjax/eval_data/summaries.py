"""What a reader of rows understood: a dictionary for the result, and two lines for the log."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from syntaxjax.errors import abridged
from syntaxjax.eval_data.rows import RowSource

log = logging.getLogger(__name__)

_LONGEST_SHOWN = 100


def unused_columns(sources: Iterable[RowSource]) -> list[str]:
    unused = (name for each in sources for name in each.columns if name not in each.columns_used)
    return [name for name in dict.fromkeys(unused) if name]


def summarise(
    sources: Sequence[RowSource], counts: Mapping[str, int], first_item: Mapping[str, Any]
) -> dict[str, Any]:
    """Logs what was read, and returns it as JSON's own types, without any path."""
    formats = ", ".join(dict.fromkeys(source.format for source in sources))
    used = list(dict.fromkeys(name for source in sources for name in source.columns_used))
    unused = unused_columns(sources)

    names = [source.path.name if source.path else source.name for source in sources]
    amounts = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
    columns = ""
    if used:
        columns = f" Columns used: {', '.join(used)}; unused: {', '.join(unused) or 'none'}."
    log.info("Read %s (%s): %s.%s", abridged(names, 3), formats, amounts, columns)
    shown = (f"{name} {_shortened(value)}" for name, value in first_item.items())
    log.info("The first item: %s.", ", ".join(shown))
    return {
        "format": formats,
        "columns_used": used,
        "columns_unused": unused,
        "counts": dict(counts),
        "first_item": dict(first_item),
    }


def _shortened(value: object) -> str:
    if isinstance(value, str) and len(value) > _LONGEST_SHOWN:
        return repr(value[:_LONGEST_SHOWN] + "...")
    return repr(value)
