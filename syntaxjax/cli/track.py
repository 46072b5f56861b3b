"""`syntaxjax track`."""

from typing import Any

import syntaxjax
from syntaxjax.cli.flags import (
    COMPONENTS,
    COUNT,
    ENCODING_HELP,
    PATHS,
    Commands,
    add_command,
    add_pair_options,
)


def add_to(commands: Commands) -> None:
    summary = "Run probes over all checkpoints of a run, skipping what is already measured."
    parser = add_command(commands, "track", summary, run)
    add = parser.add_argument
    add("--model", required=True, metavar="RUN", help="the run's folder")
    add(
        "--probes",
        metavar="NAME,NAME,...",
        help="those of `eval`, but onsets and STEP's (default: all)",
    )
    add("--pairs", help="minimal pairs, for pairs and frequency_bias", **PATHS)
    add("--treebank", help="trees, for uas (default: the run's held-out trees)", **PATHS)
    add("--text", help="for the other probes (default: the run's held-out text)", **PATHS)
    add("--counts", help="a corpus to count tokens in (default: the training text)", **PATHS)
    add("--encoding", help=ENCODING_HELP)
    add("--limit", help="sentences, and pairs of each paradigm (default: 200; 0: all)", **COUNT)
    add_pair_options(parser)
    add("--components", **COMPONENTS)


def run(model: str, limit: int = 200, **options: Any) -> dict[str, Any]:
    from syntaxjax.probes.tracking import TRACKED, open_run

    rows: dict[int, dict[str, Any]] = {}
    for record in syntaxjax.track(model, limit=limit or None, **options):
        row = rows.setdefault(record["step"], {"step": record["step"]})
        if "headline" in record:
            row[record["probe"]] = record[record["headline"]["key"]]
    return {"results": str(open_run(model).path / TRACKED), "headlines": list(rows.values())}
