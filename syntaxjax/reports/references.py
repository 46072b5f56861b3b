"""Models from outside a study, measured on its items, as rows to read its arms against."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from syntaxjax.config.catalogue import References
from syntaxjax.errors import UserError
from syntaxjax.evaluation.final import study_probes
from syntaxjax.evaluation.measurement import LazyModel, Measurement
from syntaxjax.evaluation.store import ResultStore
from syntaxjax.probes.records import ProbeRecord, differences
from syntaxjax.reports.arms import Comparison
from syntaxjax.reports.summary import REFERENCE, Difference
from syntaxjax.reports.tidy import ReportedMeasure
from syntaxjax.runs.loading import load_model
from syntaxjax.storage.paths import without_folders
from syntaxjax.storage.records import write_text
from syntaxjax.storage.results import RESULTS

#: By each model's label, its results by probe.
ReferenceResults = Mapping[str, Mapping[str, ProbeRecord]]


def measure_references(
    names: Sequence[str], comparison: Comparison, folder: Path, components: References
) -> tuple[ReferenceResults, list[str]]:
    """Their results, which stay in `folder`, and notes of what failed.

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
    by_model, notes = dict[str, dict[str, ProbeRecord]](), []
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
                by_model.setdefault(label, {})[probe.name] = record
            except UserError as error:
                notes.append(f"Not measured on {name}, {probe.name}: {error}")
    if (results := folder / RESULTS).is_file():
        write_text(results, without_folders(results.read_text()))
    return by_model, notes


def reference_rows(
    measure: ReportedMeasure, by_model: ReferenceResults, comparison: Comparison
) -> Iterator[Difference]:
    """A model has neither seeds nor earlier checkpoints, so some measures get no row."""
    definition, first = measure.definition, comparison.arms[0].runs[0]
    if definition.last > 1 or measure.is_share_of_seeds:
        return
    for name, results in by_model.items():
        whole = results.get(definition.probe)
        if not whole or not (record := definition.as_headline(whole, first.run.catalogue)):
            continue
        keys, of_arm = [*record.comparable, *record.may_differ], first.results[record.probe]
        yield Difference(
            measure=measure.name,
            arm=name,
            seeds=1,
            mean=record.score,
            verdict=REFERENCE,
            caveat="; ".join(differences(record.values, of_arm.values, keys, "and the arms'")),
            partial=record.values.get("partial", ""),
            exploratory=not measure.is_primary,
            items=record.items,
        )
