"""`syntaxjax compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import syntaxjax
from syntaxjax.cli.flags import COUNT, Commands, add_command
from syntaxjax.cli.train import add_config, config_of


def add_to(commands: Commands) -> None:
    summary = "Compile a run's update for a TPU slice that you do not have, to see if it fits."
    parser = add_command(commands, "compile", summary, run)
    add_config(parser)
    parser.add_argument("--topology", required=True, help="such as v5e:2x4, v6e:4x4 or cpu:8")
    parser.add_argument("--vocab_size", help="without a dataset (default: the family's)", **COUNT)


def run(
    config: str,
    overrides: Mapping[str, str] | None = None,
    components: Sequence[str] = (),
    **options: Any,
) -> dict[str, Any]:
    import jax

    jax.config.update("jax_platforms", "cpu")  # an accelerator here may be busy, and is not needed
    return syntaxjax.compile_update(config_of(config, overrides, components), **options)
