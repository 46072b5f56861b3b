"""When token frequency becomes a direction in the embeddings, and what that depends on.

An untied input row is moved only when its token is read, so it is the control for the pull of the
softmax. The paper's scale is GPT-2's, in which the direction was first reported.
"""

from typing import Any

from syntaxjax.configs.studies import PAPER, at_scale

ARMS = {
    "tied": {},
    "untied": {"model.tie_embeddings": False},
    "uniform": {"smoothing.kind": "uniform", "smoothing.alpha": 0.5},
    "syntactic": {"smoothing.kind": "syntactic", "smoothing.alpha": 0.5},
}
_LAPTOP = {
    "data.batch_size": 72,
    "data.sequence_length": 32,
    "optimizer.warmup_fraction": 0.1,
    "optimizer.beta2": 0.98,
    "train.steps": 2000,
    "eval.every": 50,
    "eval.tokens": 20_000,
    "checkpoint.every": 1000,
    "probes.every": 100,
    "probes.per_decade": 4,
    "probes.limit": 300,
    "probes.pairs_limit": 5,
}
_WATCHED = {"probes.names": "frequency_direction,anisotropy"}


def get_study(scale: str = "laptop") -> dict[str, Any]:
    return at_scale(
        scale,
        "When does token frequency become a direction in the embeddings?",
        laptop={"config": "causal:tiny", "overrides": _LAPTOP | _WATCHED, "arms": ARMS},
        paper={"config": "causal:base", "overrides": PAPER | _WATCHED, "arms": ARMS, "limit": 0},
    )
