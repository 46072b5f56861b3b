"""What an intervention does to a model's scores, beside random interventions of the same size."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.text import MissingData, Text
from syntaxjax.probes import plots
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe
from syntaxjax.probes.behaviour.pairs import PAIR_HELP, MinimalPairs, minimal_pairs
from syntaxjax.probes.behaviour.perplexity import perplexity
from syntaxjax.probes.figure_files import FIGURE_HELP, new_figure, save_figure
from syntaxjax.probes.plots import GREY, ArmResults, Plot
from syntaxjax.probes.results import Result, jackknife_interval
from syntaxjax.runs.loading import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EFFECT_HELP = {
    **PAIR_HELP,
    **TEXT_HELP,
    **FIGURE_HELP,
    "data": "The text for the loss: files or a dataset; by default the run's held-out text.",
    "limit": "How many sentences to score, and pairs of each paradigm; by default all.",
    "pairs": "Minimal pairs to score too, in any form that the probe `pairs` reads.",
    "pairs_limit": "It replaces `limit` for the pairs.",
    "draws": "How many random controls to measure.",
}
#: By the name of a score: its label, what it is multiplied by there, and its decimals.
_SHOWN_AS = {
    "loss": ("held-out loss (nats)", 1, 4),
    "accuracy": ("minimal-pair accuracy (points)", 100, 1),
    "margin": ("minimal-pair margin (nats)", 1, 2),
    "bias": ("frequency bias (points)", 100, 1),
}
_MOST_PHENOMENA_DRAWN = 30


class Score(NamedTuple):
    value: float  # NaN if it is undefined
    jackknife: np.ndarray  # [groups of items]; empty if the noise is unknown

    @classmethod
    def of(cls, value: float | None, jackknife: Sequence[float | None] | None) -> Self:
        return cls(np.nan if value is None else value, np.array(jackknife or [], float))

    def minus_mean(self, others: Sequence["Score"]) -> "Score":
        """All leave out the same groups of items, so the difference is a paired one."""
        value = self.value - float(np.mean([other.value for other in others]))
        if any(len(other.jackknife) != len(self.jackknife) for other in others):
            return Score(value, np.empty(0))
        return Score(value, self.jackknife - np.mean([other.jackknife for other in others], axis=0))

    @property
    def interval(self) -> list[float] | None:
        return jackknife_interval(self.value, self.jackknife.tolist())


class Scores(NamedTuple):
    """Of one model."""

    overall: dict[str, Score]
    by_phenomenon: dict[str, Score]  # accuracies
    facts: Result  # what was scored, and how


@dataclasses.dataclass(frozen=True)
class ScoredItems:
    """The text and the pairs on which every model is scored."""

    data: TextData | None
    limit: int | None
    pairs: PairFiles | None
    scoring: str | None
    encoding: str

    def scores(self, model: Model) -> Scores:
        text = perplexity(
            model, self.data, limit=self.limit, scoring=self.scoring, encoding=self.encoding
        )
        loss = Score(text["nats_per_token"], np.log(np.array(text["jackknife"], float)))
        facts = {key: text[key] for key in ("scoring", "scored_tokens")}
        facts["read"] = {"text": text["data"], "sentences": text["sentences"]}
        if self.pairs is None:
            return Scores({"loss": loss}, {}, facts)

        scored = minimal_pairs(model, self.pairs, scoring=self.scoring)
        overall = {
            "loss": loss,
            "accuracy": Score.of(scored["accuracy"], scored["jackknife"]),
            "margin": Score.of(scored["margin"], scored["margin_jackknife"]),
        }
        by_phenomenon = {}
        for name in scored["phenomena"]:
            tallies = [tally for tally in scored["tallies"] if tally["phenomenon"] == name]
            part = MinimalPairs().restricted({"tallies": tallies}, [name])
            by_phenomenon[name] = Score.of(part["accuracy"], part["jackknife"])
        facts["pairs_scoring"] = scored["scoring"]
        facts["read"] |= {"minimal_pairs": scored["data"], "pairs": scored["pairs"]}
        if "partial" in scored:
            facts["partial"] = scored["partial"]
        return Scores(overall, by_phenomenon, facts)

    def other_text(self, model: Model, treebank: TextData | None, limit: int) -> Text:
        """Sentences that are not scored: those of `treebank`, or a dataset's training part."""
        scored = Text(model, self.data, self.limit, self.encoding)
        if not is_named(treebank):
            treebank = self.data if scored.dataset else None
        try:
            return scored.separate(treebank, limit, "--treebank")
        except MissingData:
            raise MissingData(
                "This probe is fitted on other sentences than it scores, and there are none.",
                "Name some with --treebank.",
            ) from None


def measure_effects(
    score: Callable[[Model], Scores], model: Model, changed: Model, controls: Sequence[Model]
) -> tuple[Result, Result]:
    """The headlines of `changed` against `model` and the `controls`; and the tables behind them."""
    measured = [score(one) for one in with_progress([model, changed, *controls], "models")]
    intact, after, *random = measured
    headlines: Result = {}
    for name, value in after.overall.items():
        excess = value.minus_mean([scores.overall[name] for scores in random])
        prefix = "" if name == "loss" else f"{name}_excess_"  # the loss is the first headline
        headlines[f"{name}_excess"] = excess.value
        headlines[f"{prefix}interval"] = excess.interval
        headlines[f"{prefix}jackknife"] = excess.jackknife
    tables = {"effects": _table([scores.overall for scores in measured])}
    if intact.by_phenomenon:
        tables["phenomena"] = _table([scores.by_phenomenon for scores in measured])
    return headlines | {"chance_excess": 0.0}, tables | intact.facts


def _table(by_model: Sequence[Mapping[str, Score]]) -> Result:
    """A row for each score. The models are the intact one, the changed one, and the controls."""
    table = {}
    for name in by_model[0]:
        intact, after, *random = (scores[name] for scores in by_model)
        change, excess = after.minus_mean([intact]), after.minus_mean(random)
        random_changes = np.array([control.value - intact.value for control in random])
        table[name] = {
            "intact": intact.value,
            "change": change.value,
            "interval": change.interval,
            "random_change": random_changes.mean(),
            "random_range": [random_changes.min(), random_changes.max()],
            "excess": excess.value,
            "excess_interval": excess.interval,
        }
    return table


def excess_headlines(intervention: str, control: str, *scores: str) -> list[Headline]:
    return [
        Headline(
            key=f"{score}_excess",
            label=f"{intervention}: excess change in {_SHOWN_AS[score][0]}",
            scale=_SHOWN_AS[score][1],
            digits=_SHOWN_AS[score][2],
            control="chance_excess",
            control_label=control,
        )
        for score in scores
    ]


class EffectProbe(Probe):
    """Its result comes from `measure_effects`."""

    needs = ("text",)
    reads_training_part = reorders_pairs = True
    comparable = ("scoring", "scored_tokens")
    may_differ = ("pairs_scoring",)
    in_every_study = in_all = False  # it scores everything several times
    suits_t5 = False
    section = "Causal tests"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        for panel in _panels(arms):
            caption = (
                f"What {self.name} does to {panel.subject}: the mean and the range over seeds. "
                "Hollow marks are the random controls. With one seed, the bars are the 95% "
                "interval and the range of the random draws."
            )
            yield Plot(f"{self.name}_{panel.name}", caption, _draw(panel, arms))


def save_effects(result: Mapping[str, Any], title: str, name: str, path: Path) -> None:
    """The figures of a report, side by side, for one model."""
    arms = [ArmResults(name, 1, {0: result}, {})]
    panels = _panels(arms)
    height = max(_height(panel, arms) for panel in panels)
    with new_figure(len(panels), height=height + 0.6) as figure:
        figure.suptitle(f"{title}\nBars: a 95% interval, and the range of the draws", fontsize=10)
        for panel in panels:
            axes = _draw(panel, arms)
            if _height(panel, arms) < height:  # its one row is not stretched
                axes.set(box_aspect=0.15, anchor="N")
            legend = axes.get_legend()
            assert legend
            legend.remove()  # it would hide marks, and all panels have the same
        figure.legend(handles=plots.named_lines(axes), loc="outside lower center", ncols=2)
    save_figure(figure, path)


class _Panel(NamedTuple):
    name: str
    subject: str
    x_label: str
    scale: int
    rows: list[tuple[str, str, str]]  # a label, a table of the result, and a row of that table


def _panels(arms: Sequence[ArmResults]) -> list[_Panel]:
    """Of what all the results have."""
    results = [result for arm in arms for result in arm.results.values()]
    scores, phenomena = (
        set.intersection(*(set(result.get(table, ())) for result in results))
        for table in ("effects", "phenomena")
    )
    rows = [("held-out loss", "effects", "loss")]
    panels = [_Panel("loss", "the held-out loss", "Change (nats)", 1, rows)]
    if "probe" in scores:
        rows = [(results[0]["further_probe"], "effects", "probe")]
        panels.append(_Panel("probe", "the further probe", "Change", 1, rows))
    if "accuracy" in scores:
        rows = [("frequency bias", "effects", "bias")] if "bias" in scores else []
        rows.append(("accuracy on all pairs", "effects", "accuracy"))
        if 1 < len(phenomena) <= _MOST_PHENOMENA_DRAWN:
            rows += [(name.replace("_", " "), "phenomena", name) for name in sorted(phenomena)]
        panels.append(_Panel("pairs", "the minimal pairs", "Change (points)", 100, rows))
    return panels


def _height(panel: _Panel, arms: Sequence[ArmResults]) -> float:
    return 1.6 + 0.2 * len(arms) + 0.2 * len(panel.rows) * (len(arms) + 0.5)


def _draw(panel: _Panel, arms: Sequence[ArmResults]) -> "Axes":
    """In each row, each arm's change lies above that of its random controls."""
    axes = plots.new_axes(panel.x_label, "", _height(panel, arms))
    count, spacing = len(panel.rows), 0.8 / len(arms)
    for place, arm in enumerate(arms):
        seeds = [
            [seed[table][row] for _, table, row in panel.rows] for seed in arm.results.values()
        ]
        centres = np.arange(count) + spacing * (place - (len(arms) - 1) / 2)
        name = plots.label(arm.name)
        for key, bar, label, fill, y in (
            ("change", "interval", name, "full", centres - spacing / 5),
            ("random_change", "random_range", f"{name}, random", "none", centres + spacing / 5),
        ):
            values = panel.scale * np.array([[row[key] for row in rows] for rows in seeds], float)
            low, high = values.min(axis=0), values.max(axis=0)
            if len(seeds) == 1:
                bars = [row[bar] or [None, None] for row in seeds[0]]
                low, high = panel.scale * np.array(bars, float).T
            colour, marker = plots.colour(arm), plots.marker(arm)
            means = values.mean(axis=0)
            axes.plot(means, y, marker, markersize=4, color=colour, fillstyle=fill, label=label)
            axes.hlines(y, low, high, color=colour, linewidth=1)
    axes.axvline(0, color=GREY, linestyle=":")
    axes.set_yticks(range(count), [plots.label(label) for label, _, _ in panel.rows])
    axes.set_ylim(count - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=4)
    for row in range(1, count, 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
    plots.add_legend(axes)
    return axes
