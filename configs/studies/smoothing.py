"""Syntactic Smoothing (Diehl Martinez et al., 2024), with plain label smoothing as control."""

from typing import Any

from syntaxjax.configs.smoothing import VARIANTS
from syntaxjax.configs.studies import LAPTOP, PAPER, at_scale


def get_study(scale: str = "laptop") -> dict[str, Any]:
    arms = {
        name if name.startswith(("baseline", "uniform", "paced")) else f"syntactic_{name}": settings
        for name, settings in VARIANTS.items()
    }
    fewer = {name: arms[name] for name in arms if name not in ("paced_low", "paced_high")}
    return at_scale(
        scale,
        "Does Syntactic Smoothing reduce frequency bias and anisotropy?",
        laptop={"config": "mlm:tiny", "overrides": LAPTOP, "arms": fewer},
        paper={"config": "smoothing:baseline", "overrides": PAPER, "arms": arms, "limit": 0},
    )
