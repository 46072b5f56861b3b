"""The report: one HTML file that needs no other, and its figures and tables as files."""

import base64
import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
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
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import DATA_HELP, ProbeFiles, Request, files_by_probe, probe_names
from syntaxjax.probes import plots, table_formats
from syntaxjax.probes.base import with_help
from syntaxjax.probes.results import Result
from syntaxjax.reports import figures, tables
from syntaxjax.reports.answer import answer, power_of_answer, primary_findings
from syntaxjax.reports.arms import Comparison, collect
from syntaxjax.reports.methods import methods_text
from syntaxjax.reports.notes import all_notes
from syntaxjax.reports.phrases import counted, with_digits
from syntaxjax.reports.primary_figure import PrimaryFigure, leading_findings
from syntaxjax.reports.references import measure_references, reference_rows
from syntaxjax.reports.summary import Findings, all_findings
from syntaxjax.reports.tidy import tidy_table
from syntaxjax.runs.loading import require_model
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
    primary: str | Mapping[str, Any] | None = None,
    measures: Sequence[str | Mapping[str, Any]] = (),
) -> Result:
    """Writes `out`/index.html, with its figures as PNG and PDF and its tables as CSV and LaTeX.

    It returns the page's path; the `answer` in one sentence; the `summary`, with each arm's mean
    and its difference from the baseline; the differences from `controls`; every run's `values`;
    and the `methods`.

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
        primary: The measure that leads the report, such as `pairs`; by default the study's. The
            report says that any other was chosen after the results.
        measures: Further measures, such as `pairs.margin`. In Python, each may be a dictionary
            that chooses paradigms, late checkpoints or a threshold.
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
        leading = None if primary is None else Measure.of(primary)
        given = [measures] if isinstance(measures, str | Mapping) else measures
        further = list(map(Measure.of, given))
        comparison = collect(runs, baseline, named, components, labels, leading, further)
        if references:  # their results are kept in the folder, which must be known as a report's
            claim(folder, RECORD, {"format_version": FORMAT_VERSION, "files": []})
        of_references, failures = measure_references(references, comparison, folder, components)

    findings = all_findings(tidy_table(comparison), comparison)
    for of_measure in findings:
        of_measure.rows.extend(reference_rows(of_measure.measure, of_references, comparison))
    notes = [*all_notes(comparison, findings), *failures]
    values = _values(comparison, findings)
    shared = values | {"notes": list(map(without_folders, notes))}
    made = _files(comparison, findings, shared, catalogue)
    shared["references"] = [_relative(name, folder) for name in references]
    _replace(folder, made, earlier["files"], shared)
    return {**values, "notes": notes, "report": str(folder / PAGE)}


def _values(comparison: Comparison, findings: Sequence[Findings]) -> Result:
    """Those that `report` returns and report.json has."""
    primary = primary_findings(findings)
    return {
        "answer": answer(comparison, findings),
        "power": power_of_answer(comparison, findings),
        "primary": primary.measure.name if primary else "",
        "baseline": comparison.baseline,
        "methods": without_folders(methods_text(comparison, findings)),
        "summary": [dataclasses.asdict(row) for x in findings for row in x.rows],
        "controls": [dataclasses.asdict(row) for x in findings for row in x.controls],
        "values": [
            {"measure": of_measure.measure.name, "arm": arm, "seed": seed, "value": value}
            for of_measure in findings
            for arm, by_seed in of_measure.values.items()
            for seed, value in by_seed.items()
        ],
    }


def _files(
    comparison: Comparison, findings: Sequence[Findings], values: Result, catalogue: Catalogue
) -> dict[str, bytes]:
    """All but report.json, by their paths in the report's folder."""
    results, made = tables.results_table(comparison, findings)
    rows = [row for of_measure in findings for row in of_measure.rows]
    controls = [row for of_measure in findings for row in of_measure.controls]
    saved: list[plots.PlotOrTable] = [tables.differences_table("summary", rows)]
    saved += [tables.differences_table("controls", controls)] if controls else []
    with matplotlib.rc_context(plots.STYLE):
        first_plots = []
        if leading := leading_findings(findings):
            figure = PrimaryFigure(comparison, leading)
            first_plots = [figure.plot(), figure.plot(is_narrow=True)]
        sections: dict[str, list[plots.PlotOrTable]] = {
            "The search": list(tables.search_tables(comparison)),
            **figures.figures_by_section(comparison, catalogue),
            "Arms and runs": list(tables.run_tables(comparison, findings)),
        }
        saved += [
            *figures.difference_plots(comparison, findings),
            *itertools.chain(*sections.values()),
        ]
        for item in (*first_plots, *saved):
            made |= item.files()
    tracked = list(itertools.chain(*figures.all_tracked(comparison, catalogue)))
    points = {
        "curves": tables.curve_points(comparison, tracked),
        "drawn_points": figures.drawn_points(saved),
    }
    made |= {f"tables/{name}.csv": table_formats.as_csv(x).encode() for name, x in points.items()}
    made["methods.txt"] = f"{values['methods']}\n".encode()
    made[PAGE] = _html(
        comparison=comparison,
        said=values,
        findings=findings,
        primary=primary_findings(findings),
        first_plots=first_plots,
        results=results,
        sections={title: items for title, items in sections.items() if items},
        embedded=lambda plot: base64.b64encode(made[f"figures/{plot.name}.png"]).decode(),
    ).encode()
    return made


def _relative(reference: str, folder: Path) -> str:
    """A report is shared, so it finds a local model from its own folder."""
    is_local = Path(reference).is_absolute() and not is_remote(folder)
    return f"./{os.path.relpath(reference, folder)}" if is_local else reference


def _from_report(reference: str, folder: Path) -> str:
    return os.path.normpath(folder / reference) if reference.startswith("./") else reference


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
    environment.filters |= {"counted": counted, "with_digits": with_digits}
    return environment.from_string(source).render(version=__version__, **context)
