"""Each token's frequency beside what its embedding says of it, for a report's scatter plot."""

from collections.abc import Iterator, Sequence

import numpy as np

from syntaxjax.inference.hidden_states import embedding_tables, ordinary_ids
from syntaxjax.inference.text import token_counts
from syntaxjax.probes import plots
from syntaxjax.probes.base import Probe
from syntaxjax.probes.frequency.frequency_direction import held_out_predictions
from syntaxjax.probes.frequency.undertrained import undertrained_tokens
from syntaxjax.probes.plots import GREY, ArmResults, Plot
from syntaxjax.runs.loading import Model

_MOST_POINTS = 5000


def frequency_points(model: Model) -> dict[str, int | np.ndarray]:
    """Each token's count, and the ridge probe's held-out guess at log10(count + 1)."""
    ids = ordinary_ids(model)
    counts, table = token_counts(model, None)[ids], next(iter(embedding_tables(model).values()))
    guesses = held_out_predictions(table[ids], np.log10(counts + 1), seed=0)
    suspects = [token["id"] for token in undertrained_tokens(model)["candidates"]]
    is_suspect = np.isin(ids, suspects)
    kept = is_suspect | (np.arange(len(ids)) % -(-len(ids) // _MOST_POINTS) == 0)
    points = {"count": counts, "guess": guesses.round(3), "undertrained": is_suspect.astype(int)}
    return {"tokens": len(ids)} | {name: values[kept] for name, values in points.items()}


class FrequencyPoints(Probe):
    """The frequency direction, token by token."""

    name = "frequency_points"
    measure = staticmethod(frequency_points)
    needs = ("counts",)
    commands = ()
    suits_t5 = False
    rank = 51
    section = "Frequency and anisotropy"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        for arm in arms:
            points = arm.first
            true, guess = np.log10(np.array(points["count"]) + 1), np.array(points["guess"])
            suspect = np.array(points["undertrained"], bool)
            axes = plots.new_axes("log10(count + 1)", "Read from the embedding", title=arm.name)
            colour = plots.colour(arm)
            axes.plot(true, guess, ".", ms=3, alpha=0.3, c=colour, rasterized=True, label="a token")
            rings = true[suspect], guess[suspect]
            axes.plot(*rings, "o", ms=5, mfc="white", mec="black", label="under-trained")
            axes.axline((0, 0), slope=1, color=GREY, linestyle=":", label="exact")
            plots.add_legend(axes)
            caption = (
                f"{arm.first_run}: a ridge probe's held-out guess at each token's frequency, for "
                f"{len(true):,} of {points['tokens']:,} tokens. Rings mark the 2% that look least "
                "trained."
            )
            yield Plot(f"frequency_scatter_{arm.file_name}", caption, axes)
