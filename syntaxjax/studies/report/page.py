"""The report: one HTML file that needs no other, and its figures and tables as files."""

import base64
import dataclasses
import importlib.resources
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from syntaxjax import __version__
from syntaxjax.components.catalogue import Catalogue, References
from syntaxjax.components.probe import Probe
from syntaxjax.components.user_code import code_as_loaded, explained
from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.corpus.readers.pairs import PairData
from syntaxjax.corpus.readers.passages import is_named
from syntaxjax.errors import UserError
from syntaxjax.probes.measuring.results import Result
from syntaxjax.probes.reporting import exhibits
from syntaxjax.probes.reporting.exhibits import Exhibit, Table
from syntaxjax.probes.tracking import ProbeFiles
from syntaxjax.runs.models import require_model
from syntaxjax.runs.plateau import plateau_warning
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, location
from syntaxjax.storage.records import read_versioned, write_bytes, write_json
from syntaxjax.studies.report import summary
from syntaxjax.studies.report.arms import Comparison, Member, collect
from syntaxjax.studies.report.over_time import over_time
from syntaxjax.studies.report.references import reference_rows
from syntaxjax.studies.request import Asked

FORMAT_VERSION = 1
RECORD, PAGE = "report.json", "index.html"
_OWN_TABLES = ("summary", "onsets", "arms", "runs")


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

    Returns:
        The page's path, and the `summary`: each arm's mean and its difference from the baseline.
    """
    if limit is not None and limit < 0:
        raise UserError(f"limit is {limit}, but must not be negative.")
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
        comparison = collect(runs, baseline, asked, components)
        notes = list(_notes(comparison))
        if references:  # their results are kept in the folder, which must be known as a report's
            claim(folder, RECORD, {"format_version": FORMAT_VERSION, "files": []})
        outside = list(reference_rows(references, comparison, folder, components, notes))
    measures = [
        (measure, [*rows, *(row for row in outside if row.measure == measure.name)])
        for measure in summary.measures(comparison)
        if (rows := list(summary.differences(measure, comparison)))
    ]
    rows = [row for _, each in measures for row in each]
    with matplotlib.rc_context(exhibits.STYLE):
        sections = {"Over training": list(over_time(comparison.arms))}
        sections |= _of_probes(comparison, Catalogue(components))
        sections["Runs"] = list(_runs(comparison, [measure for measure, _ in measures]))
        shown: list[Exhibit] = [_table_of(rows), *(e for each in sections.values() for e in each)]
        made = {name: data for each in shown for name, data in each.files().items()}
    compared = comparison.arms[1:] if comparison.has_baseline else []
    made[PAGE] = _html(
        comparison=comparison,
        notes=notes,
        measures=measures,
        findings=[(arm, summary.in_words(arm.name, rows)) for arm in compared],
        tested=sum(row.low is not None for row in rows),
        sections=sections,
        embedded=lambda name: base64.b64encode(made[name]).decode(),
    ).encode()
    values: Result = {"baseline": comparison.baseline, "notes": notes}
    values["summary"] = list(map(dataclasses.asdict, rows))
    _replace(folder, made, earlier["files"], values | {"references": references})
    return {**values, "report": str(folder / PAGE)}


def _as_stored(model: str) -> str:
    """A folder's name means the same from any working folder."""
    return str(location(model)) if location(model).exists() else model


def _of_probes(comparison: Comparison, catalogue: Catalogue) -> dict[str, list[Exhibit]]:
    """Each probe's own figures, by section."""
    sections: dict[str, list[Exhibit]] = {}
    names = set()
    for probe in catalogue.all(Probe):
        arms = [found for arm in comparison.arms if (found := arm.results_of(probe.name))]
        with explained():
            drawn = list(probe().figures(arms)) if arms else []
        for exhibit in drawn:
            is_ours = exhibit.name.endswith("_over_time") or exhibit.name in _OWN_TABLES
            if is_ours or exhibit.name in names or not re.fullmatch(r"[\w+-]+", exhibit.name):
                raise UserError(
                    f"The probe {probe.name} calls a figure {exhibit.name!r}. Use a name of "
                    "letters, digits and underscores that no other figure has."
                )
            names.add(exhibit.name)
            sections.setdefault(probe.section, []).append(exhibit)
    return sections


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
    environment.filters |= {"cell": exhibits.cell, "colour": exhibits.colour}
    return environment.from_string(source).render(version=__version__, **context)


def _table_of(rows: Sequence[summary.Difference]) -> Table:
    names = [field.name.replace("_", " ") for field in dataclasses.fields(summary.Difference)]
    return Table("summary", "", list(map(str.capitalize, names)), [*map(dataclasses.astuple, rows)])


def _runs(comparison: Comparison, measures: Sequence[summary.Measure]) -> Iterator[Table]:
    first = comparison.arms[0]
    changes = [
        [arm.name, _changes(first.members[0], arm.members[0])] for arm in comparison.arms[1:]
    ]
    if changes:
        yield Table(
            "arms", f"How each arm differs from {first.name}.", ["Arm", "Settings"], changes
        )
    rows = []
    for arm, member in comparison.members():
        words = [each["words_seen"] for each in member.records if "words_seen" in each]
        facts = [member.step, round(words[-1]) if words else None, member.run.record["device"]]
        values = [reading.value if (reading := each.read(member)) else None for each in measures]
        rows.append([arm.name, member.seed, *values, *facts])
    columns = ["Arm", "Seed", *(each.name for each in measures), "Steps", "Words seen", "Device"]
    yield Table("runs", "Every run, at its last step.", columns, rows)


def _changes(first: Member, other: Member) -> str:
    before, now = first.run.identity, other.run.identity
    changes = [
        f"{key}={now.settings.get(key, now.values.get(key))}"
        for key in dict.fromkeys([*now.settings, *before.settings])
        if before.settings.get(key) != now.settings.get(key) and key in now.values
    ]
    changes += [f"other settings until step {step}" for step, _ in other.run.history]
    return ", ".join(changes)


def _notes(comparison: Comparison) -> Iterator[str]:
    members = [member for _, member in comparison.members()]
    if not comparison.has_baseline:
        yield f"The baseline, {comparison.baseline}, has no finished run, so there are no verdicts."
    if any(member.run.record["dataset"]["synthetic"] for member in members):
        yield "The text is synthetic, so these figures say nothing about a natural language."
    for reason, runs in comparison.left_out.items():
        yield f"Left out, by arm and seed: {', '.join(runs)}. Reason: {reason}"
    for arm in comparison.arms:
        if not arm.is_uniform:
            yield f"The seeds of {arm.name} differ in their settings, so they are not averaged."
    if len({member.step for member in members}) > 1:
        yield "The runs were measured after different numbers of steps."
    if len({member.run.values["dataset"] for member in members}) > 1:
        yield "The runs were trained on different datasets, and each is measured on its own."
    for arm, member in comparison.members():
        if member.step < member.run.values["train.steps"]:
            yield f"{arm.name}, seed {member.seed}, has stopped at step {member.step:,}."
    for arm in comparison.arms:
        if seeds := [str(m.seed) for m in arm.members if plateau_warning(m.run, m.records)]:
            yield (
                f"{arm.name} has learned little more than token frequencies (seeds: "
                f"{', '.join(seeds)}). Its held-out loss is near the unigram entropy, or above it."
            )
    results = [result for member in members for result in member.final.results.values()]
    if any("inputs" not in result for result in results):
        yield "Some figures are as an earlier release stored them: they cannot be measured again."
    for partial in dict.fromkeys(each["partial"] for each in results if "partial" in each):
        yield f"{partial}. A published score on BLiMP is of all its pairs."
    is_scored = any("data_hash" in result for result in results)
    if not (is_scored or any(member.run.writes_text for member in members)):
        yield "Minimal pairs and frequency bias were not measured. Name some with --pairs."
    missing = {name: why for member in members for name, why in member.final.missing.items()}
    yield from (f"Not measured in every run, {name}: {why}" for name, why in missing.items())
    if past := max((each.get("sentences_past_trained_length", 0) for each in results), default=0):
        yield f"{past:,} sentences of the pairs are longer than any that a model trained on."
