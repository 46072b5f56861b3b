"""A figure outside a report, which displays in a notebook and is saved as PNG or PDF."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from syntaxjax.errors import UserError
from syntaxjax.probes.plots import DPI, STYLE, Panels, rendered
from syntaxjax.storage.paths import PathLike, local_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_HELP = {"figure": "A `.png` or `.pdf` file that gets the figure."}
_MOST_PIXELS = 4e7


def figure_path(name: PathLike | None) -> Path | None:
    """Call it before measuring, so that a wrong name costs no time."""
    if not name:
        return None
    path = local_path(name)
    if path.suffix.lower() not in (".png", ".pdf") or path.is_dir():
        raise UserError(f"The figure's file is {name}. Name one that ends in .png or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def new_figure(
    panels: int = 1, width: float = 4.8, height: float = 3.8, rows: int = 1
) -> Iterator[Figure]:
    """Inside it, `new_axes` gives this figure's panels in reading order. Sizes are of a panel."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        columns = -(-panels // rows)
        figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        # A notebook shows a figure unasked only if pyplot has been used.
        vars(figure)["_repr_png_"] = lambda: notebook_png(figure)
        axes = {place: figure.add_subplot(rows, columns, place + 1) for place in range(panels)}
        with Panels(axes).in_use():
            yield figure


def notebook_png(figure: Figure) -> bytes:
    return _rendered(figure, "png", dpi=100)


def save_figure(figure: Figure, path: Path) -> None:
    path.write_bytes(_rendered(figure, path.suffix.lower()[1:], dpi=DPI))


def _rendered(figure: Figure, kind: str, dpi: int) -> bytes:
    import matplotlib

    highest_dpi = math.sqrt(_MOST_PIXELS / figure.get_size_inches().prod())
    with matplotlib.rc_context(STYLE):
        return rendered(figure, kind, min(dpi, highest_dpi))
