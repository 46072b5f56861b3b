"""`syntaxjax finetune`."""

import argparse
import inspect
from collections.abc import Sequence
from typing import Any

import syntaxjax
from syntaxjax.cli.flags import (
    COMPONENTS,
    COUNT,
    ENCODING_HELP,
    MODEL_HELP,
    SWITCH,
    Commands,
    add_command,
    listed,
)
from syntaxjax.errors import UserError

_TASKS = (
    "of GLUE: cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli; a list; or all. For a T5: "
    "chunking, passivisation, verb_emphasis, adjective_emphasis, slog, cogs, atis or transformation"
)
_COLUMNS = "your one or two text columns, then the label; for a T5, source, target and any category"
_RATE: dict[str, Any] = {"type": float, "metavar": "X"}


def add_to(commands: Commands) -> None:
    summary = "Fine-tune on GLUE, STEP's tasks or your own rows. Repeat the command to resume."
    parser = add_command(commands, "finetune", summary, run)
    add = parser.add_argument
    add("--model", required=True, help=MODEL_HELP)
    add(
        "--data", required=True, metavar="PATH", help="a task's folder, tfds:glue, or your own file"
    )
    add("--out", required=True, metavar="DIR", help="a new folder")
    add("--task", help=_TASKS)
    add("--dev", metavar="FILE", help="your own held-out rows; a T5's best epoch is chosen on them")
    add("--columns", help=_COLUMNS, **listed(str, "NAME"))
    add("--seeds", help="one run for each (default: 0)", **listed(int, "N"))
    add("--limit", help="train on N random rows; for a T5, each seed draws its own", **COUNT)
    add("--epochs", help="default: 3; for a T5, the task's", **_RATE)
    add("--batch_size", help="default: 32; for a T5, the task's", **COUNT)
    add("--learning_rate", help="default: 2e-5; for a T5, 1e-4", **_RATE)
    add("--encoding", help=ENCODING_HELP)
    add("--components", **COMPONENTS)

    add = parser.add_argument_group("masked and causal models").add_argument
    add("--regression", help="your labels are scores, not classes", **SWITCH)
    add("--max_length", help="in tokens; longer rows are cut and counted (default: 128)", **COUNT)

    add = parser.add_argument_group("T5").add_argument
    add("--test", metavar="FILE", help="the rows to score")
    add("--test_limit", help="score a fixed random sample of N rows", **COUNT)
    add("--scored_epochs", help="average the last N epochs' scores (default: the task's)", **COUNT)
    add("--max_tokens", help="of an output (default: 256)", **COUNT)
    add("--prefix_length", help="default: 10 for a STEP model, and 0 for others", **COUNT)
    add("--prefix_learning_rate", help="default: 10", **_RATE)
    add("--prefix_only", help="tune nothing else", **SWITCH)
    add(
        "--freeze_embeddings", action=argparse.BooleanOptionalAction, help="default: as pre-trained"
    )
    add("--arities", metavar="FILE", help="for atis: a table with the columns symbol and arity")
    add("--rules", help="for transformation (default: each seed draws its own)")


def run(model: str, components: Sequence[str] = (), **options: Any) -> dict[str, Any]:
    loaded = syntaxjax.load_model(model, components=components)
    writes_text = loaded.objective.writes_text
    function: Any = syntaxjax.finetune_seq2seq if writes_text else syntaxjax.finetune
    if foreign := sorted(options.keys() - inspect.signature(function).parameters.keys()):
        raise UserError(f"--{foreign[0]} is not for a {loaded.family.name} model. Drop it.")
    return function(loaded, **options)
