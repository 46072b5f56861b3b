"""The report: one HTML file that needs no other, and its figures and tables as files."""

import base64
import dataclasses
import importlib.resources
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from syntaxjax import __version__
from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded
from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.corpus.readers.passages import is_named
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.request import Asked
from syntaxjax.evaluation.selection import ProbeFiles
from syntaxjax.probes.reporting import exhibits, formats
from syntaxjax.probes.reporting.exhibits import Table
from syntaxjax.probes.results import Result
from syntaxjax.reports import summary
from syntaxjax.reports.arms import Arm, Comparison, collect
from syntaxjax.reports.figures import drawn_points, figures_by_section
from syntaxjax.reports.methods import methods_paragraph
from syntaxjax.reports.notes import notes_on
from syntaxjax.reports.over_time import curve_points
from syntaxjax.reports.references import reference_rows
from syntaxjax.reports.results_table import results_table
from syntaxjax.reports.run_tables import run_tables
from syntaxjax.runs.loading import require_model
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, location
from syntaxjax.storage.records import read_versioned, write_bytes, write_json
from syntaxjax.studies.design import require_labels

FORMAT_VERSION = 1
RECORD, PAGE = "report.json", "index.html"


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

    Args:
        runs: Studies' folders and runs. Runs that differ only in their seed form an arm.
        out: A new folder, or an earlier report's, which is replaced.
        baseline: An arm's name; by default the first.
        pairs: Minimal pairs; by default those that the runs were last scored on.
        limit: Score N pairs of each paradigm and 10 N sentences; 0 is all. By default it is as
            the runs were last measured, or 200. All runs are measured alike.
        order: `good_first` or `bad_first`, for pairs that do not say which sentence is which.
        columns: The pairs' good and bad column, if they have unusual names.
        components: Files of your own probes, to measure them and to draw their figures. Their
            stored results are shown without these.
        probes: Further probes to measure on the last weights, such as `structural`.
        files: By name, the data of probes that read their own, as in `{"syntaxgym": "suites"}`.
        references: Published models or other runs, to measure on the same items as rows of their
            own; by default those of the last report in this folder.
        labels: By arm, what figures and tables call it; by default as the study's design does.

    Returns:
        The page's path; the `summary`, with each arm's mean and its difference from the baseline;
        the differences from `controls`; and a paragraph of `methods`.
    """
    if limit is not None and limit < 0:
        raise UserError(f"limit is {limit}, but must not be negative.")
    require_labels(labels or {})
    folder = location(out)
    claim(folder, RECORD)
    is_report = (folder / RECORD).is_file()
    earlier = read_versioned(folder / RECORD, FORMAT_VERSION) if is_report else {"files": []}
    references = [_as_stored(name) for name in as_list(references)]
    for name in references:
        require_model(name, components)
    references = references or earlier.get("references", [])
    asked = Asked(limit, pairs if is_named(pairs) else None, order, columns, probes, files)
    with code_as_loaded():
        comparison = collect(runs, baseline, asked, components, labels)
        notes = list(notes_on(comparison))
        if references:  # their results are kept in the folder, which must be known as a report's
            claim(folder, RECORD, {"format_version": FORMAT_VERSION, "files": []})
        outside = list(reference_rows(references, comparison, folder, components, notes))
    found = summary.all_findings(comparison)
    for each in found:
        each.rows.extend(row for row in outside if row.measure == each.measure.name)
    methods = methods_paragraph(comparison)
    made = _files(comparison, found, notes, methods, Catalogue(components))
    values: Result = {"baseline": comparison.baseline, "notes": notes, "methods": methods}
    values["summary"] = [dataclasses.asdict(row) for each in found for row in each.rows]
    values["controls"] = [dataclasses.asdict(row) for each in found for row in each.controls]
    _replace(folder, made, earlier["files"], values | {"references": references})
    return {**values, "report": str(folder / PAGE)}


def _files(
    comparison: Comparison,
    found: Sequence[summary.Findings],
    notes: Sequence[str],
    methods: str,
    catalogue: Catalogue,
) -> dict[str, bytes]:
    """By their paths in the report's folder."""
    rows = [row for each in found for row in each.rows]
    controls = [row for each in found for row in each.controls]
    results = results_table(comparison, found)
    tables = [_table_of("summary", rows), *([_table_of("controls", controls)] if controls else [])]
    with matplotlib.rc_context(exhibits.STYLE):
        sections = figures_by_section(comparison, catalogue)
        sections["Runs"] = list(run_tables(comparison, [each.measure for each in found]))
        shown = [*tables, *(exhibit for each in sections.values() for exhibit in each)]
        made = results.files() | {name: x for each in shown for name, x in each.files().items()}
    made["tables/curves.csv"] = formats.as_csv(curve_points(comparison.arms)).encode()
    made["tables/drawn_points.csv"] = formats.as_csv(drawn_points(shown)).encode()
    made["methods.txt"] = f"{methods}\n".encode()

    def in_words(arm: Arm, other: Arm, among: Sequence[summary.Difference]) -> str:
        own = [row for row in among if row.arm == arm.name and row.against in ("", other.name)]
        return summary.in_words(own)

    first, *others = comparison.arms
    made[PAGE] = _html(
        comparison=comparison,
        notes=notes,
        found=found,
        results=results,
        methods=methods,
        in_words=[(arm, in_words(arm, first, rows)) for arm in others if comparison.has_baseline],
        of_controls=[(*two, in_words(*two, controls)) for two in comparison.controls()],
        tested=sum(row.p is not None for row in (*rows, *controls)),
        sections=sections,
        embedded=lambda name: base64.b64encode(made[name]).decode(),
    ).encode()
    return made


def _as_stored(model: str) -> str:
    """A folder's name means the same from any working folder."""
    return str(location(model)) if location(model).exists() else model


def _replace(folder: Path, files: dict[str, bytes], earlier: list[str], values: Result) -> None:
    """A figure of an earlier report must not pass for one of this."""
    for kind in ("figures", "tables"):
        (folder / kind).parent.mkdir(parents=True, exist_ok=True)
        for file in (folder / kind).glob("*"):
            if f"{kind}/{file.name}" in earlier:
                file.unlink()
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "files": list(files), **values})
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_bytes(folder / name, content)


def _html(**context: Any) -> str:
    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": formats.cell, "colour": exhibits.colour}
    return environment.from_string(source).render(version=__version__, **context)


def _table_of(name: str, rows: Sequence[summary.Difference]) -> Table:
    names = [field.name.replace("_", " ") for field in dataclasses.fields(summary.Difference)]
    return Table(name, "", list(map(str.capitalize, names)), [*map(dataclasses.astuple, rows)])
