"""The commands for trained models: `eval`, `compare`, `track`, `report`, `generate`, `export`."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import syntaxjax
from syntaxjax.cli.flags import (
    COMPONENTS,
    PATHS,
    USUAL_HELP,
    Flag,
    Form,
    Parser,
    add_flags,
    command_flags,
    flags_of,
    set_command,
)
from syntaxjax.cli.tables import Json, Printable, render_comparison, render_report
from syntaxjax.corpus.readers.files import read_lines
from syntaxjax.errors import UserError
from syntaxjax.storage.paths import local_path

ABLATION_FLAGS = [
    Flag(
        "ablate",
        "Heads to remove from the model, such as 2.3,4.1. Layers and heads count from 0.",
        Form(action="extend", nargs="+", metavar="LAYER.HEAD,..."),
    ),
    Flag(
        "ablate_with",
        "What those heads put out instead. Default: mean.",
        Form(choices=("zero", "mean")),
    ),
    Flag(
        "ablate_data",
        "Text for the mean; by default a run's held-out text, and for other models --data.",
        PATHS,
    ),
]


def evaluate(parser: Parser, arguments: Sequence[str]) -> None:
    """Measure a model with one probe."""
    parser.epilog = "For a probe of your own, add --components FILE."
    subparsers = parser.add_subparsers(metavar="PROBE", required=True)
    for probe in _probes_to_offer(arguments):
        summary = (probe.__doc__ or "").strip().partition("\n")[0]
        subparser = subparsers.add_parser(
            probe.name, help=summary.replace("%", "%%"), description=summary
        )
        first, *options = flags_of(probe().measure).values()  # the first may have any name
        model = Flag("model", first.help or USUAL_HELP["model"], required=True)
        flags = [model, *options, *_ablation_flags(probe()), COMPONENTS]
        set_command(subparser, functools.partial(_evaluate, probe), flags)


def _ablation_flags(probe: "syntaxjax.Probe") -> list[Flag]:
    """None for a probe that has a use of its own for one of their names."""
    arguments = inspect.signature(probe.measure).parameters
    return [] if any(flag.argument in arguments for flag in ABLATION_FLAGS) else ABLATION_FLAGS


def _probes_to_offer(arguments: Sequence[str]) -> list[type["syntaxjax.Probe"]]:
    """The probe that the arguments name, so that no other is imported; or else all of them."""
    from syntaxjax.config.catalogue import Catalogue

    # A user's files must run before their probes' flags are known.
    early = Parser(add_help=False)
    add_flags(early, [COMPONENTS])
    catalogue = Catalogue(getattr(early.parse_known_args(arguments)[0], "components", ()))
    if arguments and arguments[0] in catalogue.names(syntaxjax.Probe):
        named = catalogue.find(syntaxjax.Probe, arguments[0])
        if "eval" in named.commands:
            return [named]
    return [probe for probe in catalogue.all(syntaxjax.Probe) if "eval" in probe.commands]


def _evaluate(
    probe_class: type["syntaxjax.Probe"],
    /,
    model: str,
    components: Sequence[str] = (),
    **options: Any,
) -> Printable:
    from syntaxjax.evaluation.measurement import run_probe

    probe = probe_class()
    # An argument that may be None, as `data` and `limit` may in a study, needs no default.
    parameters = inspect.signature(probe.measure).parameters
    for name in list(flags_of(probe.measure))[1:]:
        if parameters[name].default is inspect.Parameter.empty:
            options.setdefault(name, None)
    names = [flag.argument for flag in _ablation_flags(probe)]
    ablation = {name: options.pop(name) for name in names if name in options}
    if not (probe.reads_weights or ablation):
        return dict(probe.measure(model, **options))
    loaded = syntaxjax.load_model(model, components=components)
    if ablation:
        loaded = _ablated(loaded, probe, options, **ablation)
    return run_probe(probe, loaded, options, control=True)


def _ablated(
    model: "syntaxjax.Model",
    probe: "syntaxjax.Probe",
    options: Mapping[str, Any],
    ablate: Sequence[str] = (),
    ablate_with: str = "mean",
    ablate_data: Sequence[str] | None = None,
) -> "syntaxjax.Model":
    """`options` are the probe's. Without a run, the mean is over the sentences that it reads."""
    from syntaxjax.eval_data.minimal_pairs.reader import PairFiles

    if not ablate:
        raise UserError("Name the heads to remove with --ablate, as in --ablate 2.3,4.1.")
    data: Any = ablate_data
    encoding = options.get("encoding") or "utf-8"
    if ablate_with == "mean" and not (data or model.run) and options.get("data"):
        if "pairs" in probe.needs:
            layout = options.get("order"), options.get("columns") or ()
            data = PairFiles(options["data"], None, encoding, *layout)
        elif {"text", "treebank"} & set(probe.needs):
            data = options["data"]
    heads = listed_heads(ablate)
    return syntaxjax.ablate(model, heads, replace_with=ablate_with, data=data, encoding=encoding)


def listed_heads(values: Sequence[str]) -> list[str]:
    return [head for listed in values for head in listed.split(",") if head.strip()]


def compare(parser: Parser) -> None:
    """Compare runs or published models on the same items, with paired intervals."""
    set_command(
        parser, syntaxjax.compare, command_flags(syntaxjax.compare).values(), render_comparison
    )


def track(parser: Parser) -> None:
    """Run probes over a series of checkpoints, skipping what is already measured."""
    flags = command_flags(syntaxjax.track)
    flags["limit"].help = flags["limit"].help.replace("None", "0")  # a flag cannot be None
    set_command(parser, _track, flags.values())


def _track(model: str, **options: Any) -> Printable:
    from syntaxjax.evaluation.track import results_folder
    from syntaxjax.runs.series import open_series
    from syntaxjax.storage.results import RESULTS

    if options.get("limit") == 0:
        options["limit"] = None
    rows: dict[int, dict[str, Json]] = {}
    marks = {}
    for record in syntaxjax.track(model, **options):
        row = rows.setdefault(record["step"], {"step": record["step"]})
        if "partial" in record:
            marks["partial"] = record["partial"]
        if "headline" in record:
            row[record["probe"]] = record[record["headline"]["key"]]
            further = (
                headline["key"] for headline in record["headline"].get("further_headlines", ())
            )
            row |= {f"{record['probe']}.{key}": record[key] for key in further if key in record}
    series = open_series(model, options.get("revisions", ()))
    folder = results_folder(series, options.get("out"))
    figures = {} if series.run else {"figures": str(folder / "figures"), "step_counts": series.unit}
    return {
        "results": str(folder / RESULTS),
        **figures,
        **marks,
        "headlines": list(rows.values()),
    }


def report(parser: Parser) -> None:
    """Compare runs on one HTML page, with figures and tables for a paper."""
    flags = command_flags(syntaxjax.report)
    flags["labels"].form = Form(action="extend", nargs="+", metavar="ARM=TEXT")
    set_command(parser, _report, flags.values(), render_report)


def _report(labels: Sequence[str] = (), **options: Any) -> Printable:
    by_arm = {}
    for label in labels:
        arm, equals, text = label.partition("=")
        if not equals:
            raise UserError(f"--labels takes ARM=TEXT, not {label!r}. Quote a label with spaces.")
        by_arm[arm] = text
    return syntaxjax.report(labels=by_arm or None, **options)


def generate(parser: Parser) -> None:
    """Continue prompts with a causal model, or decode with a T5: one line for each input."""
    flags = flags_of(syntaxjax.generate)
    del flags["texts"]
    flags["encoding"] = Flag("encoding", "The encoding of --data. Default: utf-8.")
    set_command(parser, _generate, flags.values(), _render_outputs)
    text = Flag("text", "Inputs, each in quotes.", Form(action="extend", nargs="+"))
    data = Flag("data", "A file with one input on each line.", Form(metavar="FILE"))
    add_flags(parser.add_mutually_exclusive_group(required=True), [text, data])


def _generate(
    text: Sequence[str] = (), data: str = "", encoding: str = "utf-8", **options: Any
) -> Printable:
    texts = text or [line for _, line in read_lines(local_path(data), encoding)]
    return {"outputs": syntaxjax.generate(texts=texts, **options)}


def _render_outputs(result: dict[str, list[str]]) -> str:
    return "\n".join(output.replace("\n", "\\n") for output in result["outputs"])


def export(parser: Parser) -> None:
    """Write a model as a folder that Hugging Face transformers loads."""
    flags = flags_of(syntaxjax.export)
    flags["head"].name = "as"
    flags["head"].form = Form(choices=("masked", "causal"))
    set_command(parser, _export, [*flags.values(), COMPONENTS])


def _export(model: str, components: Sequence[str] = (), **options: Any) -> Printable:
    folders = syntaxjax.export(syntaxjax.load_model(model, components=components), **options)
    return {"exported": [{"folder": str(folder)} for folder in folders]}
