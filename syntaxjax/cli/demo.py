"""`syntaxjax demo`."""

from syntaxjax.cli.flags import COUNT, Commands, add_command


def add_to(commands: Commands) -> None:
    summary = "Prepare, train and score on built-in synthetic text, with no network."
    add = add_command(commands, "demo", summary, "demo").add_argument
    add("--out", required=True, metavar="DIR", help="a new folder")
    add("--steps", help="of training (default: 1500)", **COUNT)
