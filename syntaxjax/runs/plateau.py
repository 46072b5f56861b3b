"""Whether a run has learned more than how often each token occurs."""

from collections.abc import Mapping, Sequence
from typing import Any

from syntaxjax.runs.folder.run import Run

_NEAR = 0.95


def plateau_warning(run: Run, records: Sequence[Mapping[str, Any]]) -> str | None:
    """What to say if the last held-out loss in its log is near the unigram entropy, or above it."""
    losses = [record["dev_cross_entropy"] for record in records if "dev_cross_entropy" in record]
    entropy = run.record["dataset"]["unigram_entropy"]
    if run.writes_text or not losses or losses[-1] < _NEAR * entropy:
        return None
    return (
        f"The held-out loss is {losses[-1]:.2f}, and token frequencies alone give {entropy:.2f}, "
        "so the model has learned little else. Train for longer, or try --config=laptop, a "
        "smaller vocabulary or shorter rows."
    )
