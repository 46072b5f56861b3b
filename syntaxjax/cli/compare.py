"""`syntaxjax compare`."""

from collections.abc import Mapping
from typing import Any

from syntaxjax.cli.flags import (
    COMPONENTS,
    COUNT,
    ENCODING_HELP,
    MODELS,
    PATHS,
    PROBE_FILES,
    SWITCH,
    Commands,
    add_command,
    add_pair_options,
    listed,
)
from syntaxjax.cli.tables import render


def add_to(commands: Commands) -> None:
    summary = "Compare runs or published models on the same items, with paired intervals."
    parser = add_command(commands, "compare", summary, "compare")
    parser.set_defaults(render=render_comparison)
    add = parser.add_argument
    models = "runs, checkpoints, or Hugging Face names or folders"
    add("--models", required=True, help=models, **MODELS)
    add("--pairs", required=True, help="minimal pairs, such as BLiMP's data folder", **PATHS)
    add("--limit", help="the first N pairs of each paradigm (default: all)", **COUNT)
    add("--scoring", help="for all models, or for each (default: its own)", **listed(str, "NAME"))
    add_pair_options(parser)
    add("--probes", help="further probes, such as uas,structural", **listed(str, "NAME"))
    add("--treebank", help="trees, for those probes", **PATHS)
    add("--text", help="text, for those probes", **PATHS)
    add("--counts", help="a corpus to count tokens in, for those probes", **PATHS)
    add("--files", **PROBE_FILES)
    add("--sentences", help="how many those probes read (default: all)", **COUNT)
    add("--control", help="make them measure the untrained models too", **SWITCH)
    add("--encoding", help=ENCODING_HELP)
    add("--components", **COMPONENTS)


def render_comparison(result: Mapping[str, Any]) -> str:
    """Of each further probe, its headline with its interval and its control."""
    tables: dict[str, list[dict[str, Any]]] = {}
    for found in (each for each in result["probes"] if "headline" in each):
        headline = found["headline"]
        key, controls = headline["key"], (headline["control"], f"untrained_{headline['key']}")
        keys = (
            "model",
            key,
            "interval",
            *controls,
            *headline["comparable"],
            *headline["may_differ"],
        )
        row = {key: found[key] for key in keys if key in found}
        tables.setdefault(found["probe"], []).append(row)
    hidden = ("probes", "read", "data_hash")
    return render({key: value for key, value in result.items() if key not in hidden} | tables)
