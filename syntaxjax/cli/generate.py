"""`syntaxjax generate`."""

from typing import Any

import syntaxjax
from syntaxjax.cli.flags import COUNT, ENCODING_HELP, MODEL_HELP, Commands, add_command


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "generate", "Decode with a T5: one line for each input.", run)
    parser.set_defaults(render=lambda result: "\n".join(result["outputs"]))
    add = parser.add_argument
    add("--model", required=True, help=MODEL_HELP)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--text", action="extend", nargs="+", help="inputs, each in quotes")
    inputs.add_argument("--data", metavar="FILE", help="one input on each line")
    add("--rules", help="for a STEP model, such as obj=rev,nsubj=bracket-1")
    add("--beams", help="default: 1, which is greedy", **COUNT)
    add("--length_penalty", type=float, metavar="X", help="of beam search (default: 1)")
    add("--max_tokens", help="longer outputs are cut and counted (default: 256)", **COUNT)
    add("--encoding", help=ENCODING_HELP)


def run(
    text: list[str] | None = None, data: str = "", encoding: str = "utf-8", **options: Any
) -> dict[str, Any]:
    from syntaxjax.corpus.readers.files import read_lines
    from syntaxjax.storage.paths import local_path

    texts = text or [line for _, line in read_lines(local_path(data), encoding)]
    return {"outputs": syntaxjax.generate(texts=texts, **options)}
