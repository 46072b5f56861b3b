"""`syntaxjax demo`."""

from syntaxjax.cli.flags import COUNT, Commands, add_command
from syntaxjax.cli.study import render_report


def add_to(commands: Commands) -> None:
    summary = "Run a small study on built-in synthetic text, with no network."
    parser = add_command(commands, "demo", summary, "demo")
    parser.set_defaults(render=render_report)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--steps", help="of the longest runs (default: 1500)", **COUNT)
