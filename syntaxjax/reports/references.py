"""Models from outside a study, measured on its items, as rows to read its arms against."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.config.catalogue import References
from syntaxjax.errors import UserError
from syntaxjax.evaluation.final import measure, measurements_of
from syntaxjax.inference.text import content_hash
from syntaxjax.probes.results import declared_of
from syntaxjax.reports.arms import Comparison
from syntaxjax.reports.summary import REFERENCE, Difference
from syntaxjax.runs.loading import load_model, weights_id
from syntaxjax.storage.results import Results

STORED = "references.jsonl"


def reference_rows(
    names: Sequence[str],
    comparison: Comparison,
    folder: Path,
    components: References,
    notes: list[str],
) -> Iterator[Difference]:
    """On the pairs and the held-out text of the first arm. What fails is added to `notes`."""
    first, request = comparison.arms[0].members[0], comparison.request
    planned = [
        each
        for each in measurements_of(first.run, request)
        if each.probe.headline and each.probe.has_verdict and first.result(each.probe.name)
    ]
    results = Results(folder / STORED)
    for name in names:
        try:
            model = load_model(name, components=components)
        except UserError as error:  # one from an earlier report may have been removed since
            notes.append(f"The reference {name} is left out: {error}")
            continue
        weights, step = weights_id(model), model.step
        for each in planned:
            try:
                # The study's training text stands in for the counts of what the model saw.
                own = dict.fromkeys(("treebank", "text", "counts"), str(first.run.dataset().path))
                hashes = dict.fromkeys(own, content_hash(own["text"], "utf-8")) | dict(each.hashes)
                measurement = dataclasses.replace(each, data=own, hashes=hashes, control=False)
                measurement = measurement.with_files(dict(request.files).get(each.probe.name))
                found = results.find(step, measurement.inputs(model, weights))
                found = found or results.add(measure(measurement, model, request))
            except UserError as error:
                notes.append(f"Not measured on {name}, {each.probe.name}: {error}")
            else:
                declared = declared_of(each.probe)["headline"]
                yield _row(name, declared, found, first.result(each.probe.name))


def _row(
    name: str, declared: dict[str, Any], found: dict[str, Any], of_arm: dict[str, Any]
) -> Difference:
    unlike = [
        f"{key.replace('_', ' ')}: {found.get(key)}, and the arms' {of_arm.get(key)}"
        for key in (*declared["comparable"], *declared["may_differ"])
        if found.get(key) != of_arm.get(key)
    ]
    value = found[declared["key"]]
    value = None if value is None else declared["scale"] * value
    return Difference(
        declared["label"],
        name,
        1,
        value,
        REFERENCE,
        caveat="; ".join(unlike),
        partial=found.get("partial", ""),
    )
