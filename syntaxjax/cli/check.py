"""`syntaxjax check`."""

from syntaxjax.cli.flags import COMPONENTS, Commands, add_command, listed


def add_to(commands: Commands) -> None:
    summary = "Test this machine's GPUs or TPUs against its CPU, and measure their speed."
    parser = add_command(commands, "check", summary, "check")
    parser.add_argument("--families", help="only these (default: all)", **listed(str, "NAME"))
    parser.add_argument("--components", **COMPONENTS)
