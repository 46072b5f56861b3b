"""`syntaxjax study` and `syntaxjax report`."""

import argparse
from collections.abc import Mapping
from typing import Any

from syntaxjax.cli.flags import (
    COMPONENTS,
    COUNT,
    MODELS,
    PATHS,
    PROBE_FILES,
    Commands,
    add_command,
    add_pair_options,
    listed,
)
from syntaxjax.cli.tables import render

_STUDIES = (
    "which_syntax, smoothing, sudden_drops, step, frequency_direction or combined, each :laptop "
    "or :paper; or FILE.py"
)
_PAIRS = "minimal pairs, such as BLiMP's data folder"
_LIMIT = "at the end, score N pairs of each paradigm and 10 N sentences; 0: all"


class _Labels(argparse.Action):
    def __call__(self, parser: Any, flags: argparse.Namespace, values: Any, _: Any = None) -> None:
        if wrong := [each for each in values if "=" not in each]:
            parser.error(f"--labels takes ARM=TEXT, not {wrong[0]!r}. Quote a label with spaces")
        flags.labels = vars(flags).get("labels", {}) | dict(x.split("=", 1) for x in values)


def add_to(commands: Commands) -> None:
    summary = "Train arms x seeds, probe them and write a report. Repeat the command to resume."
    parser = add_command(commands, "study", summary, "study")
    parser.set_defaults(render=render_report)
    parser.epilog = (
        "Set a key for all arms with --config.KEY=VALUE, such as --config.data.path=DIR."
    )
    add = parser.add_argument
    add("--design", required=True, metavar="NAME[:SCALE]", help=_STUDIES)
    add("--out", required=True, metavar="DIR", help="the study's folder, or gs://...")
    add("--pairs", metavar="PATH", help=_PAIRS)
    add("--tasks", metavar="DIR", help="holds the data of a study that fine-tunes")
    add("--arms", help="only these; the first is the baseline", **listed(str, "NAME"))
    add("--seeds", help="in place of the study's", **listed(int, "N"))
    add("--limit", help=_LIMIT, **COUNT)
    add_pair_options(parser)
    _add_further_measures(parser)
    add("--shard", metavar="I/N", help="do every Nth run from run I, and write no report")
    add("--parallel", help="do N runs at once, each on its own cores or accelerator", **COUNT)
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler, whose workers do the runs")

    summary = "Compare runs on one HTML page, with figures and tables for a paper."
    parser = add_command(commands, "report", summary, "report")
    parser.set_defaults(render=render_report)
    add = parser.add_argument
    add("--runs", required=True, help="studies' folders and runs", **PATHS)
    add("--out", required=True, metavar="DIR", help="a new folder, or an earlier report's")
    add("--baseline", metavar="ARM", help="default: the first")
    labels = "what figures and tables call those arms"
    add("--labels", nargs="+", metavar="ARM=TEXT", action=_Labels, help=labels)
    add("--pairs", help=_PAIRS, **PATHS)
    add("--limit", help=f"{_LIMIT} (default: as last measured, or 200)", **COUNT)
    add_pair_options(parser)
    _add_further_measures(parser)
    add("--components", **COMPONENTS)


def _add_further_measures(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--probes", help="to measure at the end too, such as structural", **listed(str, "NAME"))
    add("--files", **PROBE_FILES)
    add(
        "--references",
        help="published models, to show beside the arms",
        **MODELS,
    )


def render_report(result: Mapping[str, Any]) -> str:
    """A table for each measure, and the page's path last."""
    if "report" not in result:
        return render(result)
    tables: dict[str, list[dict[str, Any]]] = {}
    titled = [(row["measure"], row) for row in result["summary"]]
    titled += [(f"{row['measure']}, against false syntax", row) for row in result["controls"]]
    for title, row in titled:
        shown = {key: row[key] for key in ("arm", "seeds", "mean", "difference", "low", "high")}
        shown = {key: value for key, value in shown.items() if value is not None}
        tables.setdefault(title, []).append(shown | {"verdict": _verdict(row)})
    ordered = {
        name: [{key: row.get(key, "") for key in max(rows, key=len)} for row in rows]
        for name, rows in tables.items()
    }
    notes = [{"note": note} for note in result["notes"]]
    blocks = render({"Notes": notes}) if notes else "", render(ordered)
    return "\n\n".join([*filter(None, blocks), render({"Report:": result["report"]})])


def _verdict(row: Mapping[str, Any]) -> str:
    remarks = [row["caveat"]] if row["caveat"] else []
    if row["p"] is not None and row["low"] <= 0 <= row["high"]:
        remarks.append(f"could detect {row['detectable']:.3g}")
    elif row["p"] is not None and row["corrected_p"] >= 0.05:
        remarks.append("not after correction")
    return f"{row['verdict']} ({'; '.join(remarks)})" if remarks else row["verdict"]
