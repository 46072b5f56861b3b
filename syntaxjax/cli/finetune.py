"""`syntaxjax finetune`."""

from syntaxjax.cli.flags import (
    COUNT,
    ENCODING_HELP,
    MODEL_HELP,
    SWITCH,
    Commands,
    add_command,
    listed,
)


def add_to(commands: Commands) -> None:
    summary = "Fine-tune on GLUE or on your own labelled rows. Repeat the command to resume."
    add = add_command(commands, "finetune", summary, "finetune").add_argument
    add("--model", required=True, help=MODEL_HELP)
    add("--data", required=True, metavar="PATH", help="GLUE's folder, tfds:glue, or your own file")
    add("--out", required=True, metavar="DIR", help="a new folder")
    add(
        "--task", help="of GLUE: cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli; a list; or all"
    )
    add("--dev", metavar="FILE", help="your own held-out rows")
    add("--columns", help="your one or two text columns, then the label", **listed(str, "NAME"))
    add("--regression", help="your labels are scores, not classes", **SWITCH)
    add("--seeds", help="one run for each (default: 0)", **listed(int, "N"))
    add("--limit", help="train on a fixed random sample of N rows", **COUNT)
    add("--epochs", type=float, metavar="X", help="default: 3")
    add("--batch_size", help="default: 32", **COUNT)
    add("--learning_rate", type=float, metavar="X", help="default: 2e-5")
    add("--max_length", help="in tokens; longer rows are cut and counted (default: 128)", **COUNT)
    add("--encoding", help=ENCODING_HELP)
