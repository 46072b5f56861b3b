"""Whether a run has learned more than how often each token occurs."""

from collections.abc import Sequence

from syntaxjax.runs.run import Run
from syntaxjax.training.logs import LogLine

_NEAR = 0.95


def plateau_warning(run: Run, records: Sequence[LogLine]) -> str | None:
    """What to say if the last held-out loss in its log is near the unigram entropy, or above it."""
    lines = [record for record in records if "dev_cross_entropy" in record]
    if run.writes_text or not lines:
        return None
    kinds = {"dev_masked_cross_entropy": " of masked rows", "dev_cross_entropy": ""}
    loss, key = max((lines[-1][key], key) for key in kinds if key in lines[-1])
    entropy = run.record["dataset"]["unigram_entropy"]
    if loss < _NEAR * entropy:
        return None
    return (
        f"The held-out loss{kinds[key]} is {loss:.2f}, and token frequencies alone give "
        f"{entropy:.2f}, so the model has learned little else. Train for longer, or try "
        "--config=laptop, a smaller vocabulary or shorter rows."
    )
