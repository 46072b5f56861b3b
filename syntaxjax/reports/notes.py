"""What a reader must know before trusting a report's figures."""

from collections.abc import Iterator

from syntaxjax.reports.arms import Comparison
from syntaxjax.runs.plateau import plateau_warning


def notes_on(comparison: Comparison) -> Iterator[str]:
    members = [member for _, member in comparison.members()]
    if not comparison.has_baseline:
        yield f"The baseline, {comparison.baseline}, has no finished run, so there are no verdicts."
    if any(member.run.record["dataset"]["synthetic"] for member in members):
        yield "The text is synthetic, so these figures say nothing about a natural language."
    for reason, runs in comparison.left_out.items():
        yield f"Left out, by arm and seed: {', '.join(runs)}. Reason: {reason}"
    for arm in comparison.arms:
        if not arm.is_uniform:
            yield f"The seeds of {arm.label} differ in their settings, so they are not averaged."
    if len({member.step for member in members}) > 1:
        yield "The runs were measured after different numbers of steps."
    if len({member.run.values["dataset"] for member in members}) > 1:
        yield "The runs were trained on different datasets, and each is measured on its own."
    for arm, member in comparison.members():
        if member.step < member.run.values["train.steps"]:
            yield f"{arm.label}, seed {member.seed}, has stopped at step {member.step:,}."
    for arm in comparison.arms:
        if seeds := [str(m.seed) for m in arm.members if plateau_warning(m.run, m.records)]:
            yield (
                f"{arm.label} has learned little more than token frequencies (seeds: "
                f"{', '.join(seeds)}). Its held-out loss is near the unigram entropy, or above it."
            )
    results = [result for member in members for result in member.final.results.values()]
    if any("inputs" not in result for result in results):
        yield "Some figures are as an earlier release stored them: they cannot be measured again."
    for partial in dict.fromkeys(each["partial"] for each in results if "partial" in each):
        yield f"{partial}. A published score is of the whole suite."
    is_scored = any("data_hash" in result for result in results)
    if not (is_scored or any(member.run.writes_text for member in members)):
        yield "Minimal pairs and frequency bias were not measured. Name some with --pairs."
    missing = {name: why for member in members for name, why in member.final.missing.items()}
    yield from (f"Not measured in every run, {name}: {why}" for name, why in missing.items())
    if past := max((each.get("sentences_past_trained_length", 0) for each in results), default=0):
        yield f"{past:,} sentences of the pairs are longer than any that a model trained on."
