"""Models from outside a study, measured on its items, as rows to read its arms against."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from syntaxjax.config.catalogue import References
from syntaxjax.errors import UserError
from syntaxjax.evaluation.final import study_probes
from syntaxjax.evaluation.measurement import LazyModel, Measurement
from syntaxjax.evaluation.store import ResultStore
from syntaxjax.probes.records import ProbeRecord, differences
from syntaxjax.reports.arms import Comparison
from syntaxjax.reports.summary import REFERENCE, Difference
from syntaxjax.runs.loading import load_model
from syntaxjax.storage.paths import without_folders
from syntaxjax.storage.records import write_text
from syntaxjax.storage.results import RESULTS


def reference_rows(
    names: Sequence[str], comparison: Comparison, folder: Path, components: References
) -> tuple[dict[str, list[Difference]], list[str]]:
    """By probe, a row for each model; and notes of what failed. The results stay in `folder`.

    The models read the first arm's held-out text. Its training text stands in for their counts.
    """
    first, store = comparison.arms[0].runs[0], ResultStore(folder)
    path = first.run.values["data.path"]
    request = dataclasses.replace(comparison.request, treebank=path, text=path, counts=path)
    probes = [
        probe
        for probe in study_probes(first.run, request)
        if probe.headline and probe.has_verdict and probe.name in first.results
    ]
    rows, notes = collections.defaultdict(list), []
    labels = [without_folders(name) for name in names]
    for number, (name, label) in enumerate(zip(names, labels, strict=True), start=1):
        label += f" ({number})" if labels.count(label) > 1 else ""
        try:
            model = LazyModel(load_model(name, components=components))
        except UserError as error:  # one from an earlier report may have been removed since
            notes.append(f"The reference {name} is left out: {error}")
            continue
        for probe in probes:
            try:
                first.run.dataset()  # checks that the path still holds the run's own
                options = probe.study_options(request.limit or None)
                record = store.measure_or_load(Measurement(probe, request, options), model)
                store.save_all([record])
                rows[probe.name].append(_row(label, record, first.results[probe.name]))
            except UserError as error:
                notes.append(f"Not measured on {name}, {probe.name}: {error}")
    if (results := folder / RESULTS).is_file():
        write_text(results, without_folders(results.read_text()))
    return rows, notes


def _row(name: str, record: ProbeRecord, of_arm: ProbeRecord) -> Difference:
    assert record.headline
    keys = [*record.comparable, *record.may_differ]
    caveats = differences(record.values, of_arm.values, keys, word="and the arms'")
    return Difference(
        measure=record.headline.label,
        arm=name,
        seeds=1,
        mean=record.score,
        verdict=REFERENCE,
        caveat="; ".join(caveats),
        partial=record.values.get("partial", ""),
    )
