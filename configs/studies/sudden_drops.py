"""Suppressing, promoting and releasing syntactic attention (Chen et al., 2024).

At the paper's scale, a release at 3,000 steps is reported to be best; the other steps are our
choice. That release is half-way to the step at which the suppressed run's loss drops.

The laptop's settings come from pilots with another seed. A weight of 0.5 holds UAS to about half
the baseline's. Under it, the loss's second drop is steepest from step 200 to 250. So the releases
are half-way to that drop, at its end, and long after it.
"""

from typing import Any

from syntaxjax.configs.studies import MASKED_LAPTOP, PAPER, at_scale

_DENSE_CURVES = {
    "probes.names": "uas,beyond_offsets",
    "probes.per_decade": 10,
    "checkpoint.per_decade": 10,  # so that `track` can add other curves later
}
#: Fewer pairs are too noisy to show an onset, and these take half as long as the training.
_WITH_PAIRS = {"probes.names": "uas,beyond_offsets,pairs", "probes.pairs_limit": 20}


def _arms(suppress: float, promote: float, releases: tuple[int, ...], **shared: Any) -> dict:
    def penalty(**settings: Any) -> dict[str, Any]:
        return {f"attention_penalty.{key}": value for key, value in (shared | settings).items()}

    return {
        "baseline": {},
        "promote": penalty(weight=promote),
        "suppress": penalty(weight=suppress),
        **{f"release_{step}": penalty(weight=suppress, release_step=step) for step in releases},
    }


def _laptop_arms() -> dict[str, dict[str, Any]]:
    """Each release is a branch of its seed's suppressed run."""
    releases = (100, 300, 1000)
    arms = _arms(0.5, -0.1, releases, normalize="arc")
    arms["baseline"] = _WITH_PAIRS
    arms["suppress"]["checkpoint.keep_state"] = releases
    suppressed = "{study}/suppress/seed_{seed}"
    for step in releases:
        arms[f"release_{step}"]["train.branch_from"] = f"{suppressed}/checkpoints/{step}"
    return arms


def get_study(scale: str = "laptop") -> dict[str, Any]:
    return at_scale(
        scale,
        "Does learning depend on syntactic attention, and does briefly suppressing it help?",
        laptop={
            "config": "laptop:masked",
            "overrides": MASKED_LAPTOP | _DENSE_CURVES,
            "arms": _laptop_arms(),
            "seeds": [0, 1, 2, 3, 4],
            "primary": {"name": "pairs", "difference": 1},
            "measures": ["pairs.margin", "uas", "beyond_offsets"],
        },
        paper={
            "config": "sudden_drops:baseline",
            "overrides": PAPER,
            "arms": _arms(0.064, -0.064, (1000, 3000, 6000, 15_000)),
            "limit": 0,
        },
    )
