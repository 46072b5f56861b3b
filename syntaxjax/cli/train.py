"""`syntaxjax train`."""

import argparse
import logging
import os
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import syntaxjax
from syntaxjax.cli.flags import COMPONENTS, COUNT, SWITCH, Commands, add_command
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.keys import all_fields
from syntaxjax.errors import UserError
from syntaxjax.losses.base import WeightedLoss

if TYPE_CHECKING:
    from ml_collections import ConfigDict

log = logging.getLogger(__name__)

_PREFIX = "--config."
_TRY_AGAIN = 75  # EX_TEMPFAIL


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "train", "Train a model. Repeat the command to resume.", run)
    add_config(parser)
    parser.add_argument(
        "--workdir", required=True, metavar="DIR", help="the run's folder, or gs://..."
    )
    add = parser.add_argument_group("several hosts, each with this command").add_argument
    add("--detect_cluster", help="ask Slurm or the TPU VM who the others are", **SWITCH)
    add("--coordinator", metavar="HOST:PORT", help="or name process 0,")
    add("--processes", help="their number,", **COUNT)
    add("--process_id", help="and this one, from 0", **COUNT)


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _keys_help()
    configs = (
        "laptop, mlm:tiny|small|base, causal:..., llama:..., hybrid:..., smoothing:..., "
        "sudden_drops:..., step:..., babylm:..., or FILE.py"
    )
    parser.add_argument("--config", required=True, metavar="NAME[:VARIANT]", help=configs)
    parser.add_argument("--components", **COMPONENTS)


def config_of(
    name: str, overrides: Mapping[str, str] | None, components: Sequence[str]
) -> "ConfigDict":
    """`--components` adds to the key `components`."""
    from syntaxjax.config.loading import flat_config

    keys: dict[str, Any] = dict(overrides or {})
    if components:
        named = {"components": keys["components"]} if "components" in keys else {}
        keys["components"] = [*syntaxjax.load_config(name, named).components, *components]
    config = syntaxjax.load_config(name, keys)
    for loss in Catalogue(config.components).own(WeightedLoss):
        if not loss.from_config(flat_config(config)).is_used():
            log.warning("The loss %s is off. Set --config.%s.weight.", loss.name, loss.name)
    return config


def _keys_help() -> str:
    lines = ["Set any key with --config.KEY=VALUE, such as --config.data.path=DATASET.", ""]
    for key, each in sorted(all_fields().items()):
        default = "" if each.default in (None, "", ()) else f" = {each.default}"
        text = f"{each.help} {each.range.capitalize()}." if each.range else each.help
        lines += [f"  {key}{default}", textwrap.indent(textwrap.fill(text, 72), " " * 6)]
    return "\n".join(lines).replace("%", "%%")


def split_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`, whose keys argparse cannot know."""
    if arguments[:1] not in (["train"], ["compile"], ["study"]):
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


def run(
    config: str,
    workdir: str,
    overrides: Mapping[str, str] | None = None,
    components: Sequence[str] = (),
    detect_cluster: bool = False,
    **processes: Any,
) -> dict[str, Any]:
    import jax

    from syntaxjax.storage.records import read_records
    from syntaxjax.training import hosts
    from syntaxjax.training.metrics_log import METRICS

    settings = config_of(config, overrides, components)
    if detect_cluster and processes:
        raise UserError("--detect_cluster finds the other processes. Drop it, or their flags.")
    if detect_cluster:
        hosts.join_detected()
    elif processes:
        hosts.join(**processes)
    if not hosts.is_primary():
        logging.getLogger("syntaxjax").setLevel(logging.ERROR)
    try:
        model = syntaxjax.train(settings, workdir)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        if jax.process_count() == 1:
            raise
        print(
            f"Error: {cause}\nA host may be lost. Start them all again.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(_TRY_AGAIN)  # a usual exit would wait minutes for the lost host
    assert model.run
    latest: dict[str, Any] = {}
    for record in read_records(model.run.path / METRICS):
        latest |= {} if "probe" in record else record
    losses = [each["name"] for each in model.run.record["components"] if each["sort"] == "loss"]
    shown = ("step", "loss", "cross_entropy", *losses, "dev_cross_entropy")
    values = {key: latest[key] for key in shown if key in latest}
    if not model.objective.writes_text:
        values["unigram_entropy"] = model.run.record["dataset"]["unigram_entropy"]
    return {"run": str(model.run.path), **values}
