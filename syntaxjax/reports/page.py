"""The report: one HTML file that needs no other, and its figures and tables as files."""

import base64
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from syntaxjax import __version__
from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded
from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.final import is_of_earlier_release
from syntaxjax.evaluation.request import DATA_HELP, ProbeFiles, Request, files_by_probe, probe_names
from syntaxjax.probes import plots, table_formats
from syntaxjax.probes.base import with_help
from syntaxjax.probes.results import Result
from syntaxjax.reports import tables
from syntaxjax.reports.arms import Comparison, collect
from syntaxjax.reports.figures import drawn_points, figures_by_section
from syntaxjax.reports.measures import held_out_id, tidy_table
from syntaxjax.reports.methods import methods_paragraph
from syntaxjax.reports.references import reference_rows
from syntaxjax.reports.summary import all_findings, in_words
from syntaxjax.runs.loading import require_model
from syntaxjax.runs.run import plateau_warning, worsening_warning
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, is_remote, location, without_folders
from syntaxjax.storage.records import read_versioned, write_bytes, write_json

FORMAT_VERSION = 1
RECORD, PAGE = "report.json", "index.html"


@with_help(DATA_HELP)
def report(
    runs: Paths,
    out: PathLike,
    *,
    baseline: str | None = None,
    pairs: PairData | None = None,
    limit: int | None = None,
    order: str | None = None,
    columns: Sequence[str] = (),
    components: References = (),
    probes: Sequence[str] = (),
    files: ProbeFiles = (),
    references: Sequence[str] = (),
    labels: Mapping[str, str] | None = None,
) -> Result:
    """Writes `out`/index.html, with its figures as PNG and PDF and its tables as CSV and LaTeX.

    It returns the page's path; the `summary`, with each arm's mean and its difference from the
    baseline; the differences from `controls`; and a paragraph of `methods`.

    Args:
        runs: Studies' folders and runs. Runs that differ only in their seed form an arm.
        out: A new folder, or an earlier report's, which is replaced.
        baseline: An arm's name; by default the first.
        pairs: Minimal pairs, such as BLiMP's data folder; by default those that the runs were last
            scored on, as their files are now.
        limit: Score N pairs of each paradigm and 10 N sentences; 0 is all. By default it is as
            the runs were last measured, or 200. All runs are measured alike.
        components: Files of your own probes, to measure them and to draw their figures. Their
            stored results are shown without these.
        labels: By arm, what figures and tables call it; by default as the study's design does.
    """
    if limit is not None and limit < 0:
        raise UserError(f"limit is {limit}, but must not be negative.")
    folder = location(out)
    claim(folder, RECORD)
    is_report = (folder / RECORD).is_file()
    earlier = read_versioned(folder / RECORD, FORMAT_VERSION) if is_report else {"files": []}
    # A folder's name is stored, so it must mean the same from any working folder.
    references = [str(location(x)) if location(x).exists() else x for x in as_list(references)]
    for name in references:
        require_model(name, components)
    references = references or [_from_report(x, folder) for x in earlier.get("references", [])]

    with code_as_loaded():
        catalogue = Catalogue(components)
        named = Request(
            probes=probe_names(probes),
            limit=limit,
            pairs=pairs,
            order=order,
            columns=columns,
            files=files_by_probe(files, catalogue),
        )
        comparison = collect(runs, baseline, named, components, labels)
        if references:  # their results are kept in the folder, which must be known as a report's
            claim(folder, RECORD, {"format_version": FORMAT_VERSION, "files": []})
        of_references, failures = reference_rows(references, comparison, folder, components)
    notes = [*_notes_on_runs(comparison), *_notes_on_results(comparison), *failures]
    methods = without_folders(methods_paragraph(comparison))

    tidy = tidy_table(comparison)
    findings = all_findings(tidy, comparison)
    for of_measure in findings:
        of_measure.rows.extend(of_references.get(of_measure.measure.key, []))
    rows = [row for of_measure in findings for row in of_measure.rows]
    controls = [row for of_measure in findings for row in of_measure.controls]

    results, made = tables.results_table(comparison, findings)
    shown: list[plots.PlotOrTable] = [tables.differences_table("summary", rows)]
    shown += [tables.differences_table("controls", controls)] if controls else []
    with matplotlib.rc_context(plots.STYLE):
        sections = figures_by_section(comparison, findings, catalogue)
        sections["Runs"] = list(tables.run_tables(comparison, tidy))
        shown += [item for section in sections.values() for item in section]
        for item in shown:
            made |= item.files()
    made["tables/curves.csv"] = table_formats.as_csv(tables.curve_points(comparison)).encode()
    made["tables/drawn_points.csv"] = table_formats.as_csv(drawn_points(shown)).encode()
    made["methods.txt"] = f"{methods}\n".encode()
    made[PAGE] = _html(
        comparison=comparison,
        notes=list(map(without_folders, notes)),
        findings=findings,
        results=results,
        methods=methods,
        against_baseline=lambda arm: in_words(rows, arm, comparison.arms[0]),
        against_control=lambda arm, control: in_words(controls, arm, control),
        sections=sections,
        embedded=lambda name: base64.b64encode(made[name]).decode(),
    ).encode()

    values: Result = {"baseline": comparison.baseline, "notes": notes, "methods": methods}
    values["summary"] = [dataclasses.asdict(row) for row in rows]
    values["controls"] = [dataclasses.asdict(row) for row in controls]
    stored = {"notes": list(map(without_folders, notes))}
    stored["references"] = [_relative(name, folder) for name in references]
    _replace(folder, made, earlier["files"], values | stored)
    return {**values, "report": str(folder / PAGE)}


def _relative(reference: str, folder: Path) -> str:
    """A report is shared, so it finds a local model from its own folder."""
    is_local = Path(reference).is_absolute() and not is_remote(folder)
    return f"./{os.path.relpath(reference, folder)}" if is_local else reference


def _from_report(reference: str, folder: Path) -> str:
    return os.path.normpath(folder / reference) if reference.startswith("./") else reference


def _notes_on_runs(comparison: Comparison) -> Iterator[str]:
    """What a reader must know of the training before trusting the figures."""
    runs = [measured for _, measured in comparison.runs()]
    if not comparison.has_baseline:
        yield f"The baseline, {comparison.baseline}, has no finished run, so there are no verdicts."
    if any(measured.run.record["dataset"]["synthetic"] for measured in runs):
        yield "The text is synthetic, so these figures say nothing about a natural language."
    for reason, names in comparison.left_out.items():
        yield f"Left out, by arm and seed: {', '.join(names)}. Reason: {reason}"
    for arm in comparison.arms:
        if not arm.is_uniform:
            yield f"The seeds of {arm.label} differ in their settings, so they are not averaged."
    if len({measured.step for measured in runs}) > 1:
        yield "The runs were measured after different numbers of steps."
    if len({measured.run.record["dataset"]["fingerprint"] for measured in runs}) > 1:
        if len(set(map(held_out_id, runs))) > 1:
            yield "The runs were trained on different datasets, and each is measured on its own."
        else:
            yield "The runs were trained on different datasets, with the same held-out text."
    for arm, measured in comparison.runs():
        if measured.step < measured.run.values["train.steps"]:
            yield f"{arm.label}, seed {measured.seed}, has stopped at step {measured.step:,}."
    for arm in comparison.arms:
        if seeds := [str(m.seed) for m in arm.runs if plateau_warning(m.run, m.history.log)]:
            yield (
                f"{arm.label} has learned little more than token frequencies (seeds: "
                f"{', '.join(seeds)}). Its held-out loss is near theirs, or above it."
            )
        if seeds := [str(m.seed) for m in arm.runs if worsening_warning(m.run, m.history.log)]:
            yield (
                f"{arm.label} ends with a higher held-out loss than it began with (seeds: "
                f"{', '.join(seeds)}). Its learning rate is probably too high."
            )


def _notes_on_results(comparison: Comparison) -> Iterator[str]:
    """What a reader must know of the measuring."""
    request, runs = comparison.request, [measured for _, measured in comparison.runs()]
    records = [record for measured in runs for record in measured.results.values()]
    if earlier := sorted({record.probe for record in records if is_of_earlier_release(record)}):
        yield (
            "Some figures are as an earlier release stored them, since they cannot be measured "
            f"again: {', '.join(earlier)}. The changelog says how those probes have changed."
        )
    if request.stored_hash:
        paths = ", ".join(request.pair_paths)
        yield f"The pairs are no longer at {paths}, so their figures are those last measured."
    for arm, measured in comparison.runs():
        if measured.request.digest != request.digest:
            yield (
                f"{arm.label}, seed {measured.seed}, has no weights, so its figures are of the "
                "pairs and the limit that it was last measured on, and not of the present ones."
            )
    for probe in sorted({probe for measured in runs for probe in measured.incomplete_curves}):
        yield (
            f"The curve of {probe} was measured on other data than the tables. Those points are "
            "left out, and only those that have a checkpoint could be measured again."
        )
    for path in dict.fromkeys(measured.own_pairs for measured in runs if measured.own_pairs):
        yield f"Some curves are of the pairs that the design names, {path}, unlike the tables."
    for partial in dict.fromkeys(r.values["partial"] for r in records if "partial" in r.values):
        yield f"{partial}. A published score is of the whole suite."
    has_pairs = any("pairs" in record.inputs.data for record in records)
    if not (has_pairs or any(measured.run.writes_text for measured in runs)):
        yield "Minimal pairs and frequency bias were not measured. Name some with --pairs."
    defined = {record.probe for record in records if record.score is not None}
    if undefined := sorted({r.probe for r in records if r.headline and r.has_verdict} - defined):
        yield f"Undefined in every run, and so in no table: {', '.join(undefined)}."
    missing = {name: why for measured in runs for name, why in measured.missing.items()}
    yield from (f"Not measured in every run, {name}: {why}" for name, why in missing.items())
    if past := max((r.values.get("sentences_past_trained_length", 0) for r in records), default=0):
        yield (
            f"{past:,} sentences of the pairs are longer than any that a model trained on, and "
            "were read through a sliding window."
        )


def _replace(folder: Path, files: dict[str, bytes], earlier: list[str], values: Result) -> None:
    """A figure of an earlier report must not pass for one of this."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in (*folder.glob("figures/*"), *folder.glob("tables/*")):
        if f"{file.parent.name}/{file.name}" in earlier:
            file.unlink()
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "files": list(files), **values})
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_bytes(folder / name, content)


def _html(**context: Any) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    environment.filters |= {"cell": table_formats.cell, "colour": plots.colour}
    return environment.from_string(source).render(version=__version__, **context)
