"""The commands that train: `train`, `compile`, `check`, `study`, `demo` and `finetune`."""

import argparse
import inspect
import logging
import os
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import syntaxjax
from syntaxjax.cli.flags import (
    COMPONENTS,
    INTEGER,
    SWITCH,
    Flag,
    Form,
    Parser,
    add_flags,
    command_flags,
    flags_of,
    set_command,
)
from syntaxjax.cli.tables import Printable, render_report
from syntaxjax.errors import UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

log = logging.getLogger(__name__)

_PREFIX = "--config."
_TRY_AGAIN = 75  # EX_TEMPFAIL
_CONFIG = Flag(
    "config",
    "laptop, laptop:masked, mlm:tiny|small|base, causal:..., llama:..., hybrid:..., "
    "smoothing:..., sudden_drops:..., step:..., babylm:..., continued:causal|masked|t5, or "
    "FILE.py.",
    Form(metavar="NAME[:VARIANT]"),
    required=True,
)
_HOSTS = (
    Flag("detect_cluster", "Ask Slurm or the TPU VM who the others are.", SWITCH),
    Flag("coordinator", "Or name process 0,", Form(metavar="HOST:PORT")),
    Flag("processes", "their number,", INTEGER),
    Flag("process_id", "and this one, from 0.", INTEGER),
)


def train(parser: Parser) -> None:
    """Train a model. Repeat the command to resume."""
    _list_config_keys(parser)
    set_command(parser, _train, [_CONFIG, flags_of(syntaxjax.train)["workdir"], COMPONENTS])
    add_flags(parser.add_argument_group("several hosts, each with this command"), _HOSTS)


def _train(
    config: str,
    workdir: str,
    overrides: Mapping[str, str] | None = None,
    components: Sequence[str] = (),
    detect_cluster: bool = False,
    **processes: Any,
) -> Printable:
    import jax

    from syntaxjax.training import hosts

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
        if jax.process_count() == 1:
            raise
        cause = str(error).strip().splitlines()[0]
        message = f"Error: {cause}\nA host may be lost. Start them all again."
        print(message, file=sys.stderr, flush=True)
        os._exit(_TRY_AGAIN)  # a usual exit would wait minutes for the lost host
    return _last_losses(model)


def _last_losses(model: "syntaxjax.Model") -> Printable:
    from syntaxjax.storage.records import read_records
    from syntaxjax.training.logs import METRICS

    assert model.run
    latest: dict[str, float] = {}
    for record in read_records(model.run.path / METRICS):
        if "probe" not in record:
            latest |= record
    components = model.run.record["components"]
    losses = [component["name"] for component in components if component["type"] == "loss"]
    shown = ("step", "loss", "cross_entropy", *losses, "dev_cross_entropy")
    values = {key: latest[key] for key in shown if key in latest}
    if (floor := model.run.unigram_loss) is not None:
        values["unigram_entropy"] = floor
    return {"run": str(model.run.path), **values}


def compile_update(parser: Parser) -> None:
    """Compile a run's update for a TPU slice that you do not have, to see if it fits."""
    _list_config_keys(parser)
    flags = flags_of(syntaxjax.compile_update) | {"config": _CONFIG, "components": COMPONENTS}
    set_command(parser, _compile_update, flags.values())


def _compile_update(
    config: str,
    overrides: Mapping[str, str] | None = None,
    components: Sequence[str] = (),
    **options: Any,
) -> Printable:
    import jax

    jax.config.update("jax_platforms", "cpu")  # an accelerator here may be busy, and is not needed
    return syntaxjax.compile_update(config_of(config, overrides, components), **options)


def check(parser: Parser) -> None:
    """Test this machine's GPUs or TPUs against its CPU, and measure their speed."""
    set_command(parser, syntaxjax.check, command_flags(syntaxjax.check).values())


def study(parser: Parser) -> None:
    """Train arms x seeds, probe them and write a report. Repeat the command to resume."""
    flags = command_flags(syntaxjax.study)
    del flags["overrides"]
    flags["pairs"].form = Form(metavar="PATH")
    parser.epilog = (
        "Set a key for all arms with --config.KEY=VALUE, such as --config.data.path=DIR."
    )
    set_command(parser, syntaxjax.study, flags.values(), render_report)


def demo(parser: Parser) -> None:
    """Show a model learning the wrong rule, and the right one with trees. It needs no data."""
    set_command(parser, syntaxjax.demo, flags_of(syntaxjax.demo).values(), render_report)


def finetune(parser: Parser) -> None:
    """Fine-tune on GLUE, STEP's tasks or your own rows. Repeat the command to resume."""
    classifier, t5 = flags_of(syntaxjax.finetune), flags_of(syntaxjax.finetune_seq2seq)
    shared = [flag for name, flag in classifier.items() if name in t5]
    for flag in shared:
        if flag.help != t5[flag.argument].help:
            flag.help += f" For a T5: {t5[flag.argument].help}"
    set_command(parser, _finetune, [*shared, COMPONENTS])
    classifier_only = [flag for name, flag in classifier.items() if name not in t5]
    t5_only = [flag for name, flag in t5.items() if name not in classifier]
    add_flags(parser.add_argument_group("masked and causal models"), classifier_only)
    add_flags(parser.add_argument_group("T5"), t5_only)


def _finetune(model: str, components: Sequence[str] = (), **options: Any) -> Printable:
    loaded = syntaxjax.load_model(model, components=components)
    writes_text = loaded.objective.writes_text
    function: Any = syntaxjax.finetune_seq2seq if writes_text else syntaxjax.finetune
    if foreign := sorted(options.keys() - inspect.signature(function).parameters.keys()):
        raise UserError(f"--{foreign[0]} is not for a {loaded.family.name} model. Drop it.")
    return function(loaded, **options)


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


def config_of(
    name: str, overrides: Mapping[str, str] | None, components: Sequence[str]
) -> "ConfigDict":
    """`--components` adds to the key `components`."""
    from syntaxjax.config.catalogue import Catalogue
    from syntaxjax.config.loading import flat_config, override

    keys = dict(overrides or {})
    config = syntaxjax.load_config(name, {"components": keys.pop("components", ())})
    override(config, {**keys, "components": components})
    for loss in Catalogue(config.components).of_user(syntaxjax.WeightedLoss):
        if not loss.from_config(flat_config(config)).is_used():
            log.warning("The loss %s is off. Set --config.%s.weight.", loss.name, loss.name)
    return config


def _list_config_keys(parser: Parser) -> None:
    from syntaxjax.config.keys import all_fields

    lines = ["Set any key with --config.KEY=VALUE, such as --config.data.path=DATASET.", ""]
    for key, field in sorted(all_fields().items()):
        default = "" if field.default in (None, "", ()) else f" = {field.default}"
        text = f"{field.help} {field.range.capitalize()}." if field.range else field.help
        lines += [f"  {key}{default}", textwrap.indent(textwrap.fill(text, 72), " " * 6)]
    parser.epilog = "\n".join(lines)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
