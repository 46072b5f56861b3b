"""Syntactic Smoothing x brief suppression of syntactic attention, which neither paper tried.

The paper's scale is the smoothing paper's. Its release step is our choice: 1% of the run, the
share that 3,000 steps are of Chen et al.'s.
"""

from typing import Any

from syntaxjax.configs.studies import MASKED_LAPTOP, PAPER, at_scale

_CURVES = {"probes.names": "uas,pairs,anisotropy", "probes.pairs_limit": 10}


def _arms(**penalty: Any) -> dict[str, dict[str, Any]]:
    smoothing = {"smoothing.kind": "syntactic"}
    brief = {f"attention_penalty.{key}": value for key, value in penalty.items()}
    return {"baseline": {}, "smoothing": smoothing, "suppression": brief, "both": smoothing | brief}


def get_study(scale: str = "laptop") -> dict[str, Any]:
    return at_scale(
        scale,
        "Do Syntactic Smoothing and brief suppression of syntactic attention add up?",
        laptop={
            "config": "laptop:masked",
            "overrides": MASKED_LAPTOP | _CURVES,
            "arms": _arms(weight=0.5, normalize="arc", release_step=100),
        },
        paper={
            "config": "smoothing:baseline",
            "overrides": PAPER,
            "arms": _arms(weight=0.064, release_step=2000),
            "limit": 0,
        },
    )
