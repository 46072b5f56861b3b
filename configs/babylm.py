"""A BabyLM entry: ten epochs of the corpus, with the checkpoints that the challenge asks for.

    syntaxjax train --config=babylm:hybrid --config.data.path=DATASET --workdir=RUN
    syntaxjax export --model RUN --out DIR --by_words

hybrid: `hybrid:small`, the best recipe that we know for the strict-small track's 10M words.
hybrid_strict: `hybrid:base`, for the strict track's 100M words.
masked, causal: `mlm:small` and `causal:small`, for 10M words.

None of them is tuned.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

VARIANTS = {
    "masked": "mlm:small",
    "causal": "causal:small",
    "hybrid": "hybrid:small",
    "hybrid_strict": "hybrid:base",
}
_MILLIONS = (*range(1, 10), *range(10, 101, 10))
ENTRY: dict[str, object] = {
    "data.context": "document",
    "train.epochs": 10.0,
    "train.words": 100_000_000,
    "checkpoint.every": 0,
    "checkpoint.words": tuple(millions * 1_000_000 for millions in _MILLIONS),
}
# Short examples teach faster, and the challenge's pipeline fine-tunes on 512 tokens.
_SHORT_THEN_LONG = {"data.sequence_length": 512, "data.short_epochs": 8, "data.short_length": 128}
_FURTHER: dict[str, dict[str, object]] = {
    "hybrid": {**_SHORT_THEN_LONG, "data.batch_size": 32},
    "hybrid_strict": {
        **_SHORT_THEN_LONG,
        "data.batch_size": 256,
        "train.words": 1_000_000_000,
        "checkpoint.words": tuple(n * 1_000_000 for n in (*_MILLIONS, *range(200, 1001, 100))),
    },
}


def get_config(variant: str = "masked") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of babylm must be one of: {', '.join(VARIANTS)}.")
    return load_config(VARIANTS[variant], ENTRY | _FURTHER.get(variant, {}))
