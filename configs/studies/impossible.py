"""English against four orders that no language has, after Kallini et al. (2024).

Each model is tested on the held-out sentences in its own order. They found the languages harder
in the order of the arms. The dataset needs no parse.
"""

from typing import Any

from syntaxjax.configs.studies import at_scale

ORDERS = {
    "window_3": "window:3",
    "window_10": "window:10",
    "fixed_shuffle": "fixed_shuffle",
    "fresh_shuffle": "shuffle",
}
DESIGN = {
    "arms": {"baseline": {}} | {arm: {"derive": {"reorder": x}} for arm, x in ORDERS.items()},
    "labels": {"baseline": "As written", "window_3": "Windows of 3", "window_10": "Windows of 10"}
    | {"fixed_shuffle": "Fixed shuffle", "fresh_shuffle": "Fresh shuffle"},
    "seeds": [0, 1, 2, 3, 4],
    "primary": "perplexity",
}


def get_study(scale: str = "laptop") -> dict[str, Any]:
    laptop = {"train.steps": 400, "eval.every": 100, "eval.tokens": 20_000, "probes.limit": 500}
    paper = {"train.steps": 3000, "eval.every": 100, "probes.limit": 1000}
    return at_scale(
        scale,
        "Is a language harder to learn when its word order is impossible?",
        laptop=DESIGN | {"config": "laptop", "overrides": laptop},
        paper=DESIGN | {"config": "causal:base", "overrides": paper, "limit": 1000},
    )
