"""Controlled rearing, after Patil et al. (2024): no demonstrative is ever seen with an adjective.

The baseline is the filtered arm. Its control has as many tokens and keeps the construction, so it
shows what the filter costs. Tree planting shows whether a syntactic loss recovers any of that. Its
weight is the one that a pilot of `which_syntax` chose. It needs a parse, and BLiMP as `--pairs`.
"""

from typing import Any

from syntaxjax.configs.studies import at_scale

from syntaxjax.corpus.derivation.filters import FILTERS

FILTER = "demonstrative_adjective"
DESIGN = {
    "arms": {"baseline": {}, "tree_planting": {"tree_planting.weight": 0.5}},
    "controls": {"baseline": "size", "tree_planting": "wrong"},
    "labels": {"baseline": "Filtered", "baseline_control": "Unfiltered"}
    | {"tree_planting": "Tree planting"},
    "seeds": [0, 1, 2, 3, 4],
    "primary": {"name": "pairs", "only": FILTERS[FILTER].paradigms, "difference": 2}
    | {"label": "Determiner agreement across an adjective (%)"},
}


def get_study(scale: str = "laptop") -> dict[str, Any]:
    filtered = {"derive": {"remove": FILTER}}
    laptop = {"train.steps": 1500, "eval.every": 500, "eval.tokens": 20_000}
    return at_scale(
        scale,
        "Does a syntactic loss recover what a model loses when it never sees a construction?",
        laptop=DESIGN | {"config": "laptop", "overrides": filtered | laptop, "limit": 300},
        paper=DESIGN | {"config": "babylm:hybrid", "overrides": filtered, "limit": 0},
    )
