"""The tables that list a report's arms and runs."""

from collections.abc import Iterator, Sequence

from syntaxjax.probes.reporting.exhibits import Table
from syntaxjax.reports.arms import Comparison, Member
from syntaxjax.reports.summary import Measure


def run_tables(comparison: Comparison, measures: Sequence[Measure]) -> Iterator[Table]:
    first = comparison.arms[0]
    if changes := [list(row) for row in changed_settings(comparison).items()]:
        yield Table(
            "arms", f"How each arm differs from {first.label}.", ["Arm", "Settings"], changes
        )
    rows = []
    for arm, member in comparison.members():
        words = [each["words_seen"] for each in member.records if "words_seen" in each]
        facts = [member.step, round(words[-1]) if words else None, member.run.record["device"]]
        values = [reading.value if (reading := each.read(member)) else None for each in measures]
        rows.append([arm.label, member.seed, *values, *facts])
    columns = ["Arm", "Seed", *(each.name for each in measures), "Steps", "Words seen", "Device"]
    yield Table("runs", "Every run, at its last step.", columns, rows)


def changed_settings(comparison: Comparison) -> dict[str, str]:
    """By label, the settings in which each later arm differs from the first."""
    first, *others = comparison.arms
    return {arm.label: _changes(first.members[0], arm.members[0]) for arm in others}


def _changes(first: Member, other: Member) -> str:
    before, now = first.run.identity, other.run.identity
    changes = [
        f"{key}={now.settings.get(key, now.values.get(key))}"
        for key in dict.fromkeys([*now.settings, *before.settings])
        if before.settings.get(key) != now.settings.get(key) and key in now.values
    ]
    changes += [f"other settings until step {step}" for step, _ in other.run.history]
    return ", ".join(changes)
