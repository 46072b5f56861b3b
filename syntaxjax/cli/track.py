"""`syntaxjax track`."""

from typing import Any

import syntaxjax
from syntaxjax.cli.flags import (
    COMPONENTS,
    COUNT,
    ENCODING_HELP,
    PATHS,
    PROBE_FILES,
    Commands,
    add_command,
    add_pair_options,
    listed,
)


def add_to(commands: Commands) -> None:
    summary = "Run probes over a series of checkpoints, skipping what is already measured."
    parser = add_command(commands, "track", summary, run)
    add = parser.add_argument
    add("--model", required=True, help="a run, a folder of exports, or a Hugging Face name")
    add(
        "--revisions",
        help="a published model's, such as step1000 or chck_10M",
        **listed(str, "NAME"),
    )
    add("--out", metavar="DIR", help="for the results and figures of a series that is not a run")
    add(
        "--probes",
        metavar="NAME,NAME,...",
        help="those of `eval` that measure one model (default: all but structural and linear)",
    )
    add("--pairs", help="minimal pairs, for pairs and frequency_bias", **PATHS)
    add("--treebank", help="trees (default: the run's held-out trees)", **PATHS)
    add("--text", help="for the other probes (default: the run's held-out text)", **PATHS)
    add("--counts", help="a corpus to count tokens in (default: the training text)", **PATHS)
    add("--files", **PROBE_FILES)
    add("--encoding", help=ENCODING_HELP)
    add("--limit", help="sentences, and pairs of each paradigm (default: 200; 0: all)", **COUNT)
    add_pair_options(parser)
    add("--components", **COMPONENTS)


def run(model: str, limit: int = 200, **options: Any) -> dict[str, Any]:
    from syntaxjax.evaluation.track import results_folder
    from syntaxjax.runs.history import TRACKED
    from syntaxjax.runs.series import open_series

    rows: dict[int, dict[str, Any]] = {}
    marks = {}
    for record in syntaxjax.track(model, limit=limit or None, **options):
        row = rows.setdefault(record["step"], {"step": record["step"]})
        if "partial" in record:
            marks["partial"] = record["partial"]
        if "headline" in record:
            row[record["probe"]] = record[record["headline"]["key"]]
    series = open_series(model, options.get("revisions", ()))
    folder = results_folder(series, options.get("out"))
    figures = {} if series.run else {"figures": str(folder / "figures"), "step_counts": series.unit}
    return {
        "results": str(folder / TRACKED.name),
        **figures,
        **marks,
        "headlines": list(rows.values()),
    }
