"""`syntaxjax transform`."""

from typing import Any

import syntaxjax
from syntaxjax.cli.flags import ENCODING_HELP, PATHS, Commands, add_command


def add_to(commands: Commands) -> None:
    summary = "Rewrite sentences by rules over their trees, as STEP does: one line for each."
    parser = add_command(commands, "transform", summary, run)
    parser.set_defaults(render=lambda result: "\n".join(result["sentences"]))
    parser.add_argument("--data", required=True, help="CoNLL-U files", **PATHS)
    parser.add_argument("--rules", required=True, help="such as obj=rev,nsubj=bracket-1")
    parser.add_argument("--encoding", help=ENCODING_HELP)


def run(**options: Any) -> dict[str, Any]:
    return {"sentences": syntaxjax.transform(**options)}
