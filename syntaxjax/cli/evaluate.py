"""`syntaxjax eval PROBE`. A probe's flags are the arguments of its `measure`."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

import syntaxjax
from syntaxjax.cli.flags import COMPONENTS, Commands, add_command
from syntaxjax.cli.signatures import add_arguments_of
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import UserError
from syntaxjax.probes.base import Probe


def add_to(commands: Commands, components: Sequence[str] = ()) -> None:
    """`components` are the user's files, which are executed to find their probes."""
    summary = "Measure a model with one probe."
    parser = commands.add_parser("eval", help=summary, description=summary)
    parser.epilog = "For a probe of your own, add --components FILE."
    probes = parser.add_subparsers(metavar="PROBE", required=True)
    declared = {}
    for own in Catalogue(components).all(Probe):
        about = (own.__doc__ or "").strip().partition("\n")[0]
        declared[own.name] = about, _definition(own), own.commands
    for name, (about, measure, uses) in declared.items():
        if "eval" in uses:
            command = add_command(
                probes, name, about.replace("%", "%%"), functools.partial(run, name)
            )
            add_arguments_of(measure, command)
            command.add_argument("--components", **COMPONENTS)


def _definition(probe: type[Probe]) -> ast.FunctionDef:
    node = ast.parse(textwrap.dedent(inspect.getsource(probe.measure))).body[0]
    if not isinstance(node, ast.FunctionDef):
        raise UserError(f"Write measure() of the probe {probe.name} with def.")
    return node


def run(name: str, /, model: str, components: Sequence[str] = (), **options: Any) -> dict[str, Any]:
    from syntaxjax.evaluation.measurement import run_probe

    probe = Catalogue(components).find(Probe, name)()
    if not probe.reads_weights:
        return dict(probe.measure(model, **options))
    # An argument that the probe's code always gets in a study may have no default of its own.
    for argument in inspect.signature(probe.measure).parameters.values():
        if argument.name in ("data", "limit", "counts") and argument.default is argument.empty:
            options.setdefault(argument.name, None)
    return run_probe(probe, syntaxjax.load_model(model, components=components), options, True)
