"""Syntactic Smoothing (Diehl Martinez et al., 2024), with plain label smoothing as control.

At the laptop's scale, `syntactic_mid` also has a control with false tags.
"""

from typing import Any

from syntaxjax.configs.smoothing import VARIANTS
from syntaxjax.configs.studies import MASKED_LAPTOP, PAPER, at_scale

_CURVES = {"probes.names": "frequency_bias,anisotropy", "probes.pairs_limit": 10}


def get_study(scale: str = "laptop") -> dict[str, Any]:
    arms = {
        name if name.startswith(("baseline", "uniform", "paced")) else f"syntactic_{name}": settings
        for name, settings in VARIANTS.items()
    }
    fewer = {name: arms[name] for name in arms if name not in ("paced_low", "paced_high")}
    return at_scale(
        scale,
        "Does Syntactic Smoothing reduce frequency bias and anisotropy?",
        laptop={
            "config": "laptop:masked",
            "overrides": MASKED_LAPTOP | _CURVES,
            "arms": fewer,
            "controls": ["syntactic_mid"],
            "seeds": [0, 1, 2, 3, 4],
            "primary": "frequency_bias",
            "measures": ["pairs", "pairs.margin", "anisotropy"],
        },
        paper={"config": "smoothing:baseline", "overrides": PAPER, "arms": arms, "limit": 0},
    )
