"""What a reader must know before trusting a report's figures."""

from collections.abc import Callable, Iterator, Sequence

from syntaxjax.evaluation.final import is_of_earlier_release
from syntaxjax.evaluation.measures import held_out_id
from syntaxjax.reports.arms import Comparison
from syntaxjax.reports.phrases import listed
from syntaxjax.reports.summary import Findings
from syntaxjax.runs.run import plateau_warning, worsening_warning


def all_notes(comparison: Comparison, findings: Sequence[Findings]) -> list[str]:
    of_design = _notes_on_design(comparison, findings)
    return [*_notes_on_runs(comparison), *of_design, *_notes_on_results(comparison)]


def _notes_on_design(comparison: Comparison, findings: Sequence[Findings]) -> Iterator[str]:
    if comparison.primary_is_late:
        yield "The primary measure was chosen after results were seen, so treat it as exploratory."
    searches = [(arm.label, arm.search) for arm in comparison.arms if arm.search]
    if edges := [f"{label} ({listed(x['at_edge'])})" for label, x in searches if x["at_edge"]]:
        yield (
            f"The search chose a value at the edge of its range for {listed(edges)}. A better one "
            "may lie beyond it."
        )
    rates = {arm.runs[0].run.values["optimizer.learning_rate"] for arm in comparison.arms}
    if searches and len(rates) > 1:
        yield "The arms have different learning rates, which may also explain a difference."
    reported = {of_measure.measure.definition.quantity for of_measure in findings}
    for measure in comparison.named_measures:
        if measure.quantity not in reported:
            hint = (
                f" Its curve needs {measure.last} points after step 0." if measure.last > 1 else ""
            )
            yield f"No run has a value of the measure {measure.label or measure.name}.{hint}"


def _notes_on_runs(comparison: Comparison) -> Iterator[str]:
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
        if len({held_out_id(measured.run) for measured in runs}) > 1:
            yield "The runs were trained on different datasets, and each is measured on its own."
        else:
            yield "The runs were trained on different datasets, with the same held-out text."
    if reordered := [arm.label for arm in comparison.arms if arm.runs[0].run.reordering]:
        yield (
            f"The words were reordered for {listed(reordered)}, in training, in held-out text and "
            "in minimal pairs. A measure of any other text is not comparable. Nor is the held-out "
            "loss of two word orders, which is of other rows: compare their perplexity."
        )
    if mixed := [arm.label for arm in comparison.arms if arm.runs[0].run.other_datasets]:
        yield (
            f"{listed(mixed)} read several datasets. The held-out text, and the token counts of "
            "the measures of frequency, are those of the main one alone."
        )
    for arm, measured in comparison.runs():
        if measured.step < measured.run.values["train.steps"]:
            yield f"{arm.label}, seed {measured.seed}, has stopped at step {measured.step:,}."
    for arms, seeds in _runs_with(plateau_warning, comparison):
        yield (
            f"{listed(arms)} {'have' if arms[1:] else 'has'} learned little more than token "
            f"frequencies (seeds: {seeds}). The held-out loss is near theirs, or above it."
        )
    for arms, seeds in _runs_with(worsening_warning, comparison):
        yield (
            f"{listed(arms)} {'end' if arms[1:] else 'ends'} with a higher held-out loss than at "
            f"the start (seeds: {seeds}). The learning rate is probably too high."
        )


def _runs_with(
    warning: Callable[..., str | None], comparison: Comparison
) -> list[tuple[list[str], str]]:
    """The labels of the arms in which the same seeds get the warning, with those seeds."""
    by_seeds: dict[str, list[str]] = {}
    for arm in comparison.arms:
        if seeds := [str(m.seed) for m in arm.runs if warning(m.run, m.history.log)]:
            by_seeds.setdefault(", ".join(seeds), []).append(arm.label)
    return [(labels, seeds) for seeds, labels in by_seeds.items()]


def _notes_on_results(comparison: Comparison) -> Iterator[str]:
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
    if not (has_pairs or request.only_named or any(measured.run.writes_text for measured in runs)):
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
