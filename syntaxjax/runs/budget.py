"""Steps from amounts of data: a run's length, and its checkpoints by words seen."""

import bisect
import logging

from ml_collections import ConfigDict

from syntaxjax.errors import UserError
from syntaxjax.training.task import Task

log = logging.getLogger(__name__)

_MOST_STEPS = 1 << 31
# Ten epochs of a "10M-word" corpus end a little short of 100M words.
_SHORTFALL = 0.01


def _last_step_within(task: Task, key: str, amount: float) -> int:
    def is_past(step: int) -> bool:
        return task.progress(step)[key] > amount

    beyond = 1
    while not is_past(beyond):
        if (beyond := 2 * beyond) >= _MOST_STEPS:
            raise UserError(f"A budget of {amount:,} is more than {_MOST_STEPS // 2:,} steps.")
    return bisect.bisect_left(range(beyond), True, lo=beyond // 2, key=is_past) - 1


def budgeted_steps(config: ConfigDict, task: Task) -> int:
    """The most that stay within `train.words` and `train.epochs`; `train.steps` without either."""
    budgets = {"words_seen": config.train.words, "epochs": config.train.epochs}
    allowed = [_last_step_within(task, key, amount) for key, amount in budgets.items() if amount]
    if 0 in allowed:
        raise UserError("One batch is more than train.words or train.epochs allows. Raise that.")
    return min(allowed, default=config.train.steps)


def word_checkpoints(config: ConfigDict, task: Task) -> dict[int, int]:
    """For each of `checkpoint.words` that the run reaches, the last step that has seen no more."""
    steps, found = config.train.steps, {}
    total = task.progress(steps)["words_seen"]
    for words in sorted(config.checkpoint.words):
        step = min(steps, _last_step_within(task, "words_seen", min(words, total)))
        if words * (1 - _SHORTFALL) <= total and step:
            found[words] = step
    if absent := [f"{words:,}" for words in config.checkpoint.words if words not in found]:
        log.warning(
            "The run sees %s words. It has no checkpoint at %s; `export --by_words` gives a name "
            "past the end the last weights.",
            *(f"{total:,}", "; ".join(absent)),
        )
    return found
