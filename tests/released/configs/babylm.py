"""A BabyLM strict-small entry: ten epochs of a 10M-word corpus, and at most 100M words seen.

    syntaxjax train --config=babylm:masked --config.data.path=DATASET --workdir=RUN
    syntaxjax export --model RUN --out DIR --by_words

The models are `mlm:small` and `causal:small`. Their settings are not tuned.
"""

from ml_collections import ConfigDict

from syntaxjax.errors import require_choice
from syntaxjax.runs.config import load_config

VARIANTS = {"masked": "mlm:small", "causal": "causal:small"}
_MILLIONS = (*range(1, 10), *range(10, 101, 10))
ENTRY: dict[str, object] = {
    "data.context": "document",
    "train.epochs": 10.0,
    "train.words": 100_000_000,
    "checkpoint.every": 0,
    "checkpoint.words": tuple(millions * 1_000_000 for millions in _MILLIONS),
}


def get_config(variant: str = "masked") -> ConfigDict:
    require_choice("The variant of babylm", variant, VARIANTS)
    return load_config(VARIANTS[variant], ENTRY)
