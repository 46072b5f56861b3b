"""The error that a user can fix."""

import difflib
from collections.abc import Collection, Sequence


class UserError(ValueError):
    """A mistake in the input or the settings. The message names the cause and the fix."""


class Diverged(UserError):
    """Training has stopped, because a loss or a gradient is no longer finite."""


def suggestion(name: str, known: Collection[str]) -> str:
    """' Did you mean X?' for the closest known name, or nothing if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def require_choice(setting: str, value: str, choices: Collection[str], hint: str = "") -> None:
    """`hint` is shown if no choice is close to the value."""
    if value not in choices:
        raise UserError(
            f"{setting} is {value!r}, but must be one of: {', '.join(choices)}."
            + (suggestion(str(value), choices) or f" {hint}".rstrip())
        )


def require_positive(**settings: float | None) -> None:
    """Refuses any setting that is given and is not above zero."""
    for setting, value in settings.items():
        if value is not None and not value > 0:
            raise UserError(f"{setting} is {value}, but must be above 0.")


def abridged(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
