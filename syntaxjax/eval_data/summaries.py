"""What a reader of rows understood: a record for the result, and two lines for the log."""

import logging
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from syntaxjax.errors import abridged
from syntaxjax.eval_data.rows import RowSource

log = logging.getLogger(__name__)

_LONGEST_SHOWN = 100


class ReadSummary(TypedDict):
    """What a result keeps under `read`. It has JSON's own types, and no path."""

    format: str
    columns_used: list[str]
    columns_unused: list[str]
    counts: dict[str, int]
    first_item: dict[str, str | float]
    order: NotRequired[str | None]  # of minimal pairs
    classes: NotRequired[list[str]]  # of labelled rows


def summarise(
    sources: Sequence[RowSource], counts: Mapping[str, int], first_item: Mapping[str, str | float]
) -> ReadSummary:
    """Logs what was read, and returns it."""
    formats = ", ".join(dict.fromkeys(source.format for source in sources))
    used = list(dict.fromkeys(name for source in sources for name in source.columns_used))
    unused = [name for s in sources for name in s.columns if name and name not in s.columns_used]
    unused = list(dict.fromkeys(unused))

    names = [source.path.name if source.path else source.name for source in sources]
    amounts = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
    columns = f" Columns used: {', '.join(used)}; unused: {', '.join(unused) or 'none'}."
    log.info("Read %s (%s): %s.%s", abridged(names, 3), formats, amounts, columns if used else "")
    shown = (f"{name} {_shortened(value)!r}" for name, value in first_item.items())
    log.info("The first item: %s.", ", ".join(shown))
    if places := [source.separate_accent for source in sources if source.separate_accent]:
        log.warning(
            "%s: an accent is stored apart from its letter. It is kept, and some tokenizers then "
            "see another word. To join them, save the text in Unicode's form NFC.",
            places[0],
        )
    return ReadSummary(
        format=formats,
        columns_used=used,
        columns_unused=unused,
        counts=dict(counts),
        first_item=dict(first_item),
    )


def _shortened(value: str | float) -> str | float:
    is_long = isinstance(value, str) and len(value) > _LONGEST_SHOWN
    return f"{value:.{_LONGEST_SHOWN}}..." if is_long else value
