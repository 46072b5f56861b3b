"""`syntaxjax train`."""

from collections.abc import Mapping
from typing import Any

import syntaxjax
from syntaxjax.cli.flags import Commands, add_command
from syntaxjax.errors import UserError

_PREFIX = "--config."


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "train", "Train a model. Repeat the command to resume.", run)
    parser.epilog = "Set any key with --config.KEY=VALUE, such as --config.data.path=DATASET."
    configs = (
        "mlm:tiny|small|base, causal:..., smoothing:..., sudden_drops:..., step:..., or FILE.py"
    )
    parser.add_argument("--config", required=True, metavar="NAME[:VARIANT]", help=configs)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder")


def split_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`, whose keys argparse cannot know."""
    if arguments[:1] != ["train"]:
        return arguments, {}
    rest, overrides, remaining = [], {}, iter(arguments)
    for argument in remaining:
        if not argument.startswith(_PREFIX):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(_PREFIX).partition("=")
        overrides[key] = value if equals else next(remaining, "--")
        if not equals and overrides[key].startswith("--"):
            raise UserError(f"{argument} needs a value: {argument}=VALUE.")
    return rest, overrides


def run(config: str, workdir: str, overrides: Mapping[str, str] | None = None) -> dict[str, Any]:
    from syntaxjax.storage import read_records
    from syntaxjax.training.metrics_log import METRICS

    model = syntaxjax.train(syntaxjax.load_config(config, overrides), workdir)
    latest: dict[str, Any] = {}
    for record in read_records(model.run.path / METRICS):
        latest |= {} if "probe" in record else record
    shown = ("step", "loss", "cross_entropy", "attention_penalty", "dev_cross_entropy")
    values = {key: latest[key] for key in shown if key in latest}
    if not model.architecture.seq2seq:
        values["unigram_entropy"] = model.run.record["dataset"]["unigram_entropy"]
    return {"run": str(model.run.path), **values}
