"""Suppressing, promoting and releasing syntactic attention (Chen et al., 2024).

At the paper's scale, a release at 3,000 steps is reported to be best; the other steps are our
choice. The laptop's fall before, during and after that model's own onset.
"""

from typing import Any

from syntaxjax.configs.studies import LAPTOP, PAPER, at_scale


def _arms(suppress: float, promote: float, releases: tuple[int, ...], **shared: Any) -> dict:
    def penalty(**settings: Any) -> dict[str, Any]:
        return {f"attention_penalty.{key}": value for key, value in (shared | settings).items()}

    return {
        "baseline": {},
        "promote": penalty(weight=promote),
        "suppress": penalty(weight=suppress),
        **{f"release_{step}": penalty(weight=suppress, release_step=step) for step in releases},
    }


def get_study(scale: str = "laptop") -> dict[str, Any]:
    return at_scale(
        scale,
        "Does learning depend on syntactic attention, and does briefly suppressing it help?",
        laptop={
            "config": "mlm:tiny",
            "overrides": LAPTOP,
            "arms": _arms(2.0, -0.1, (300, 600, 1000), normalize="arc"),
        },
        paper={
            "config": "sudden_drops:baseline",
            "overrides": PAPER,
            "arms": _arms(0.064, -0.064, (1000, 3000, 6000, 15_000)),
            "limit": 0,
        },
    )
