"""Log odds by layer and word: their headline, their table, and their heat maps.

Shape letters: N items, L layers, C columns, which are words or heads.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.patching.items import Item, PatchingTask
from syntaxjax.inference.interventions import select
from syntaxjax.inference.next_words import Question
from syntaxjax.probes import plots
from syntaxjax.probes.base import COMMON_HELP, Probe
from syntaxjax.probes.figure_files import FIGURE_HELP, figure_path, new_figure, save_figure
from syntaxjax.probes.plots import ArmResults, Plot
from syntaxjax.probes.results import (
    Result,
    jackknife_groups,
    jackknife_interval,
    ratio_interval,
    ratio_jackknife,
)
from syntaxjax.runs.loading import Model
from syntaxjax.storage.paths import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SITE_HELP = {
    **COMMON_HELP,
    **FIGURE_HELP,
    "data": "Rows with `base`, `source`, `base_next` and `source_next`, or a JSON file of "
    "CausalGym's templates; by default our template for subject-verb agreement.",
    "tasks": "Which templates of that file to use; by default all.",
}
#: The maps that a result may have: its table, that table's key, and what the map is called.
_MAPS = (
    ("words", "log_odds", ""),
    ("words", "control_log_odds", "control task"),
    ("heads", "log_odds", "heads"),
)
_MOST_TASKS_DRAWN, _MOST_CELLS_WITH_NUMBERS = 4, 80


def chosen_layers(model: Model, layers: Sequence[int] | None, first: int = 0) -> list[int]:
    """In rising order. By default they are those from `first` on."""
    if layers is None:
        return list(range(first, model.architecture.layers + 1))
    return np.flatnonzero(np.asarray(select(model, "residual", layers).layers)).tolist()


def require_few_tasks(tasks: Sequence[object]) -> None:
    if len(tasks) > _MOST_TASKS_DRAWN:
        raise UserError(
            f"A figure holds {_MOST_TASKS_DRAWN} tasks, and there are {len(tasks)}. Choose some "
            "with `tasks`."
        )


class Sweep(NamedTuple):
    """Each item's log odds at each site of one task."""

    task: PatchingTask
    values: np.ndarray  # [N, L, C]; NaN where an item has no such word

    @classmethod
    def by_word(cls, task: PatchingTask, values: np.ndarray) -> "Sweep":
        has_word = np.zeros((len(task.items), 1, len(task.columns)), bool)
        for row, item in zip(has_word, task.items, strict=True):
            row[0, task.column_of(item)] = True
        return cls(task, np.where(has_word, values, np.nan))

    def at_best_words(self) -> np.ndarray:
        """[N] the mean over layers, at the word that is best in each on the other items."""
        groups = jackknife_groups([item.texts for item in self.task.items])
        values = np.nan_to_num(self.values)
        best = np.full(len(values), np.nan)
        if not groups.any() or np.isnan(self.values[:, :, -1]).any():  # each has a last word
            return best
        for group in np.unique(groups):
            columns = values[groups != group].sum(axis=0).argmax(axis=1)
            own = values[groups == group]
            best[groups == group] = own[:, np.arange(len(columns)), columns].mean(axis=1)
        return best

    def mean(self, layer: int, column: int) -> float:
        values = self.values[:, layer, column]
        return np.nan if np.isnan(values).all() else float(np.nanmean(values))

    def interval(self, layer: int, column: int) -> list[float] | None:
        """A pair's copies, in either direction, are not independent, so they count as one."""
        values, numbers = self.values[:, layer, column], dict[frozenset[str], int]()
        pairs = [numbers.setdefault(item.texts, len(numbers)) for item in self.task.items]
        counts = np.bincount(pairs, ~np.isnan(values))
        totals = np.bincount(pairs, np.nan_to_num(values))
        return ratio_interval(totals[counts > 0], counts[counts > 0])

    def word_rows(self, layers: Sequence[int], **others: "Sweep") -> Iterator[Result]:
        """With the means of `others` under their names."""
        for index, column in np.ndindex(self.values.shape[1:]):
            place = {"layer": layers[index], "word": column + 1, "text": self.task.columns[column]}
            means = {key: other.mean(index, column) for key, other in others.items()}
            yield {"task": self.task.name, **place, **self.at(index, column), **means}

    def at(self, layer: int, column: int) -> Result:
        return {"log_odds": self.mean(layer, column), "interval": self.interval(layer, column)}


def mean_over_tasks(tasks: Sequence[PatchingTask], values: Sequence[np.ndarray]) -> Result:
    """The `mean` of the tasks' means, with its `interval` and `jackknife`. Each has [N] values."""
    weights = np.concatenate([np.full(len(x), 1 / len(x)) for x in values])
    totals = np.concatenate(values) * weights
    keys = [(task.name, item.texts) for task in tasks for item in task.items]
    mean, left_out = totals.sum() / weights.sum(), ratio_jackknife(totals, weights, keys)
    return {"mean": mean, "interval": jackknife_interval(mean, left_out), "jackknife": left_out}


def headline(key: str, estimate: Result, is_first: bool = False) -> Result:
    """A `mean_over_tasks` under the keys that a report reads."""
    prefix = "" if is_first else f"{key}_"
    return {key: estimate["mean"]} | {prefix + x: estimate[x] for x in ("interval", "jackknife")}


def tokenizer_notes(model: Model, items: Sequence[Item], questions: Sequence[Question]) -> Result:
    """How many items the tokenizer reads in a way that can mislead. Counts of 0 are left out."""
    unknown = model.tokenizer.unknown_id
    texts = [text for item in items for text in (item.base.text, item.source.text)]
    is_unknown = np.reshape([unknown in x.ids for x in model.tokenizer.encode(texts)], (-1, 2))
    asked = np.bincount([question.item for question in questions])[: len(items)]
    counts = {
        "items_with_split_next_words": np.sum(asked > 1),
        "items_with_unknown_tokens": is_unknown.any(axis=1).sum(),
    }
    return {key: count for key, count in counts.items() if count}


class _Map(NamedTuple):
    name: str  # one of `_MAPS`
    is_of_heads: bool
    task: str
    layers: list[int]
    columns: list[str]
    values: np.ndarray  # [L, C]


def _maps(result: Mapping[str, Any], tasks: Sequence[str]) -> Iterator[_Map]:
    for task in tasks:
        for table, key, name in _MAPS:
            rows = [row for row in result.get(table, ()) if row["task"] == task and key in row]
            if layers := sorted({row["layer"] for row in rows}):
                values = np.array([row[key] for row in rows], float).reshape(len(layers), -1)
                columns = [str(row.get("head", row.get("text"))) for row in rows[: values.shape[1]]]
                yield _Map(name, table == "heads", task, layers, columns, values)


def _largest(maps: Sequence[_Map], like: _Map) -> float:
    """Maps of words share one scale of colours, and maps of heads another."""
    alike = [x.values for x in maps if (x.is_of_heads, x.task) == (like.is_of_heads, like.task)]
    return max(float(np.abs(np.nan_to_num(values)).max()) for values in alike) or 1.0


def _draw(heat: _Map, title: Sequence[str], largest: float) -> "Axes":
    labels = ("Head", "Block") if heat.is_of_heads else ("Word", "Layer (0 is the embeddings)")
    axes = plots.new_axes(*labels, height=3.8)
    axes.set_title("\n".join(plots.label(line) for line in title if line), fontsize=10)
    limits: dict[str, Any] = {"vmin": -largest, "vmax": largest}
    image = axes.imshow(heat.values, "RdBu_r", aspect="auto", origin="lower", **limits)
    axes.figure.colorbar(image, ax=axes, label="Log odds (nats)")
    names = [plots.label(name) for name in heat.columns]
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(names)), names, fontsize=9, **({} if heat.is_of_heads else slant))
    axes.set_yticks(range(len(heat.layers)), list(map(str, heat.layers)), fontsize=9)
    if heat.values.size <= _MOST_CELLS_WITH_NUMBERS:
        for (row, column), value in np.ndenumerate(heat.values):
            if abs(value) >= 0.05:
                colour = "white" if abs(value) > 0.6 * largest else "black"
                axes.text(column, row, f"{value:.1f}", ha="center", va="center", c=colour, size=8)
    return axes


def heat_map(
    results: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    *,
    tasks: Sequence[str] = (),
    titles: Sequence[str] = (),
    figure: PathLike | None = None,
) -> "Figure":
    """Draws the log odds by layer and word, and by head, as a figure that a notebook displays.

    Args:
        results: What `activation_patching` or `causal_direction` returned, or a list of such
            results. Their maps of words get one scale of colours.
        tasks: Which tasks to draw; by default all.
        titles: One for each result; by default its model's name.
        figure: A `.png` or `.pdf` file that gets the figure.
    """
    path, listed = figure_path(figure), [results] if isinstance(results, Mapping) else results
    if not listed or not all(isinstance(x, Mapping) and "words" in x for x in listed):
        raise UserError("heat_map draws the results of activation_patching and causal_direction.")
    if titles and len(titles) != len(listed):
        raise UserError(f"There are {len(listed)} results and {len(titles)} titles. Give one each.")
    panels = []
    for number, result in enumerate(listed):
        chosen = (tasks.split(",") if isinstance(tasks, str) else tasks) or list(result["tasks"])
        require_few_tasks(chosen)
        for task in chosen:
            require_choice("A task of this result", task, result["tasks"])
        for heat in _maps(result, chosen):
            title = titles[number] if titles else result.get("model", "")
            method = ", ".join(filter(None, [result["method"], heat.name]))
            panels.append((heat, [title, heat.task if len(result["tasks"]) > 1 else "", method]))
    with new_figure(len(panels), rows=-(-len(panels) // 2)) as drawn:
        for heat, lines in panels:
            _draw(heat, lines, _largest([other for other, _ in panels], heat))
    if path:
        save_figure(drawn, path)
    return drawn


class SiteProbe(Probe):
    """Its result has the tables `tasks` and `words`, and perhaps `heads`."""

    needs = ("files",)
    has_default_files = True
    comparable = ("method", "items", "templates")
    may_differ = ("scoring", "layers")
    in_every_study = in_all = False
    section = "Causal tests"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        tasks, drawn = list(arms[0].first["tasks"]), []
        for arm in arms:
            by_seed = (_maps(result, tasks[:_MOST_TASKS_DRAWN]) for result in arm.results.values())
            for first, *others in zip(*by_seed, strict=True):
                # Seeds put one job in different heads, so a mean over them would blur it.
                averaged = [first] if first.is_of_heads else [first, *others]
                heat = first._replace(values=np.mean([x.values for x in averaged], axis=0))
                drawn.append((arm, heat, [heat.task if len(tasks) > 1 else "", heat.name]))
        names = ("_".join(filter(None, [self.name, arm.file_name, *x])) for arm, _, x in drawn)
        for name, (arm, heat, details) in zip(plots.file_names(names), drawn, strict=True):
            axes = _draw(heat, [arm.name, *details], _largest([x for _, x, _ in drawn], heat))
            site = "a head's output" if heat.is_of_heads else "a word's state"
            shown = [arm.first_run if heat.is_of_heads else f"{arm.name}, over its seeds", *details]
            caption = (
                f"How far {arm.first['method']} of {site} moves the prediction to the source's "
                f"next word: {'; '.join(filter(None, shown))}."
            )
            yield Plot(name, caption, axes)
