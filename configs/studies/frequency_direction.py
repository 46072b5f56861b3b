"""When token frequency becomes a direction in the embeddings, and what that depends on.

An untied input row is moved only when its token is read, so it is the control for the pull of the
softmax. The paper's scale is GPT-2's, in which the direction was first reported.
"""

from typing import Any

from syntaxjax.configs.studies import LAPTOP, PAPER, at_scale

ARMS = {
    "tied": {},
    "untied": {"model.tie_embeddings": False},
    "uniform": {"smoothing.kind": "uniform", "smoothing.alpha": 0.5},
    "syntactic": {"smoothing.kind": "syntactic", "smoothing.alpha": 0.5},
}
_UNMASKED = {key: value for key, value in LAPTOP.items() if not key.startswith("masking.")}
_WATCHED = {"probes.names": "frequency_direction,anisotropy"}


def get_study(scale: str = "laptop") -> dict[str, Any]:
    return at_scale(
        scale,
        "When does token frequency become a direction in the embeddings?",
        laptop={"config": "causal:tiny", "overrides": _UNMASKED | _WATCHED, "arms": ARMS},
        paper={"config": "causal:base", "overrides": PAPER | _WATCHED, "arms": ARMS, "limit": 0},
    )
