"""Draws which_syntax.png from the study's two reports.

python docs/figures/which_syntax.py studies/which_syntax/report reports/zorro
"""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PAIRS = "Minimal-pair accuracy (%)"
COLOURS = {
    "Baseline": "#000000",
    "Smoothing": "#e69f00",
    "Parent head": "#d55e00",
    "Tree planting": "#0072b2",
    "Tag head": "#009e73",
    "TreeReg": "#cc79a7",
}

Table = dict[str, dict[str, str]]


def read_results(report: str) -> Table:
    with Path(report, "tables", "results.csv").open(encoding="utf-8-sig") as file:
        return {row["Arm"]: row for row in csv.DictReader(file)}


def draw_measure(axes: plt.Axes, table: Table, measure: str, ranking: list[str]) -> None:
    def draw_arm(arm: str, height: float, colour: str, fill: str) -> None:
        mean, low, high = (float(table[arm][measure + end]) for end in ("", ": low", ": high"))
        axes.plot([low, high], [height, height], color=colour, linewidth=1.2)
        axes.plot(mean, height, "o", color=colour, markerfacecolor=fill)

    axes.axvline(float(table["Baseline"][measure]), color="grey", linewidth=0.8)
    for rank, arm in enumerate(ranking):
        if arm == "Baseline":
            draw_arm(arm, rank, COLOURS[arm], COLOURS[arm])
        else:
            draw_arm(arm, rank - 0.15, COLOURS[arm], COLOURS[arm])
            draw_arm(f"{arm} (control)", rank + 0.15, COLOURS[arm], "white")
    axes.spines[["top", "right"]].set_visible(False)


def main(blimp_report: str, zorro_report: str) -> None:
    blimp, zorro = read_results(blimp_report), read_results(zorro_report)
    ranking = sorted(COLOURS, key=lambda arm: -float(blimp[arm][PAIRS]))
    panels = [
        (blimp, PAIRS, "BLiMP, %"),
        (zorro, PAIRS, "Zorro, %"),
        (blimp, "Held-out cross-entropy (nats)", "Held-out cross-entropy\n(lower is better)"),
        (blimp, "UAS beyond fixed offsets (%)", "UAS beyond offsets, %"),
        (blimp, "Structural probe UUAS (%)", "Structural probe,\nUUAS, %"),
    ]
    figure, row = plt.subplots(1, len(panels), figsize=(11, 3.4), sharey=True, layout="constrained")
    for axes, (table, measure, label) in zip(row, panels, strict=True):
        draw_measure(axes, table, measure, ranking)
        axes.set_xlabel(label)
    row[0].set_yticks(range(len(ranking)), ranking)
    row[0].invert_yaxis()
    for label, fill in (("True syntax", "0.3"), ("False syntax (control)", "white")):
        row[0].plot([], [], "o", color="0.3", markerfacecolor=fill, label=label)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
