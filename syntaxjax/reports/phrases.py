"""Lists and numbers as a report's sentences have them."""

from collections.abc import Iterable

from syntaxjax.evaluation.measures import in_a_sentence, name_and_unit


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def with_digits(number: float, digits: int) -> str:
    """With more decimals, if it would otherwise look like 0."""
    return f"{number:.{digits}f}" if round(number, digits) or not number else f"{number:.1g}"


def measure_name(label: str) -> str:
    """Without its unit, and as it is written inside a sentence."""
    return in_a_sentence(name_and_unit(label)[0])


def unit_of_differences(label: str) -> str:
    """Such as ` nats`; empty if the label's brackets hold no unit."""
    unit = name_and_unit(label)[1]
    return " points" if unit == "%" else f" {unit}" if unit.isalpha() else ""
