"""The report: one HTML file that needs no other, and its figures and tables as files."""

import base64
import dataclasses
import importlib.resources
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from syntaxjax import __version__
from syntaxjax.corpus.files import Paths
from syntaxjax.errors import UserError
from syntaxjax.probes.results import Result
from syntaxjax.storage import (
    PathLike,
    location,
    read_versioned,
    require_empty,
    write_bytes,
    write_json,
)
from syntaxjax.studies.report import exhibits, summary
from syntaxjax.studies.report.arms import Comparison, collect
from syntaxjax.studies.report.attention import attention, lookup_heads
from syntaxjax.studies.report.exhibits import Exhibit, Table
from syntaxjax.studies.report.frequency import frequency
from syntaxjax.studies.report.over_time import over_time

FORMAT_VERSION = 1
RECORD, PAGE = "report.json", "index.html"

_SECTIONS = {
    "Over training": over_time,
    "Frequency and anisotropy": frequency,
    "Attention": attention,
    "STEP's look-up heads": lookup_heads,
}


def report(
    runs: Paths,
    out: PathLike,
    *,
    baseline: str | None = None,
    pairs: Paths | None = None,
    limit: int | None = None,
) -> Result:
    """Writes `out`/index.html, with its figures as PNG and PDF and its tables as CSV and LaTeX.

    Args:
        runs: Studies' folders and runs. Runs that differ only in their seed form an arm.
        out: A new folder, or an earlier report's, which is replaced.
        baseline: An arm's name; by default the first.
        pairs: Minimal pairs, for runs that have not been scored on them.
        limit: Score N pairs of each paradigm and 10 N sentences; 0 is all. By default a run keeps
            the measurements that it has, and else N is 200.

    Returns:
        The page's path, and the `summary`: each arm's mean and its difference from the baseline.
    """
    if limit is not None and limit < 0:
        raise UserError(f"limit is {limit}, but must not be negative.")
    folder = location(out)
    is_report = (folder / RECORD).is_file()
    earlier = read_versioned(folder / RECORD, FORMAT_VERSION)["files"] if is_report else []
    if not is_report:
        require_empty(folder)
    comparison = collect(runs, baseline, pairs, limit)
    measures = [
        (measure, rows)
        for measure in summary.measures(comparison)
        if (rows := list(summary.differences(measure, comparison.arms)))
    ]
    rows = [row for _, each in measures for row in each]
    with matplotlib.rc_context(exhibits.STYLE):
        sections = {title: list(make(comparison.arms)) for title, make in _SECTIONS.items()}
        sections["Runs"] = list(_runs(comparison, [measure for measure, _ in measures]))
        shown: list[Exhibit] = [_table_of(rows), *(e for each in sections.values() for e in each)]
        files = {name: data for each in shown for name, data in each.files().items()}
    notes = list(_notes(comparison))
    files[PAGE] = _html(
        comparison=comparison,
        notes=notes,
        measures=measures,
        findings=[(arm, summary.in_words(arm.name, rows)) for arm in comparison.arms[1:]],
        tested=sum(row.low is not None for row in rows),
        sections=sections,
        embedded=lambda name: base64.b64encode(files[name]).decode(),
    ).encode()
    values = {"baseline": comparison.arms[0].name, "notes": notes}
    values["summary"] = list(map(dataclasses.asdict, rows))  # type: ignore[arg-type]
    _replace(folder, files, earlier, values)
    return {**values, "report": str(folder / PAGE)}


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
    first = comparison.arms[0].members[0].settings
    changes = [
        [
            arm.name,
            ", ".join(f"{k}={v}" for k, v in arm.members[0].settings.items() if first[k] != v),
        ]
        for arm in comparison.arms[1:]
    ]
    if changes:
        yield Table("arms", "How each arm differs from the baseline.", ["Arm", "Settings"], changes)
    rows = []
    for arm, member in comparison.members():
        words = [each["words_seen"] for each in member.records if "words_seen" in each]
        facts = [member.step, round(words[-1]) if words else None, member.run.record["device"]]
        values = [reading.value if (reading := each.read(member)) else None for each in measures]
        rows.append([arm.name, member.seed, *values, *facts])
    columns = ["Arm", "Seed", *(each.name for each in measures), "Steps", "Words seen", "Device"]
    yield Table("runs", "Every run, at its last step.", columns, rows)


def _notes(comparison: Comparison) -> Iterator[str]:
    members = [member for _, member in comparison.members()]
    if any(member.run.record["dataset"]["synthetic"] for member in members):
        yield "The text is synthetic, so these figures say nothing about a natural language."
    for reason, runs in comparison.left_out.items():
        yield f"Left out, by arm and seed: {', '.join(runs)}. Reason: {reason}"
    if len({member.step for member in members}) > 1:
        yield "The runs were measured after different numbers of steps."
    if len({member.settings["dataset"] for member in members}) > 1:
        yield "The runs were trained on different datasets, and each is measured on its own."
    for arm, member in comparison.members():
        if member.step < member.settings["train.steps"]:
            yield f"{arm.name}, seed {member.seed}, has stopped at step {member.step:,}."
    if not any(member.result("pairs") or member.run.architecture.seq2seq for member in members):
        yield "Minimal pairs and frequency bias were not measured. Name some with --pairs."
    missing = {name: why for member in members for name, why in member.final["missing"].items()}
    yield from (f"Not measured in every run, {name}: {why}" for name, why in missing.items())
    scored = (member.result("pairs") for member in members)
    if past := max(each.get("sentences_past_trained_length", 0) for each in scored):
        yield f"{past:,} sentences of the pairs are longer than any that a model trained on."
