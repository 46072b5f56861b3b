"""Checks of a config that need no data and no compilation."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.corpus.packing import CONTEXTS
from syntaxjax.errors import UserError, require_choice
from syntaxjax.layers.architecture import CAUSAL_FAMILIES, MASKED_FAMILIES, SEQ2SEQ_FAMILIES
from syntaxjax.losses import attention, schedules
from syntaxjax.runs.config import flat_config
from syntaxjax.runs.defaults import default_config
from syntaxjax.seq2seq.examples import TREE_OBJECTIVES
from syntaxjax.training.language_task import NORMALIZATIONS, SMOOTHING_KINDS
from syntaxjax.training.optimizer import DECAYS, KINDS

log = logging.getLogger(__name__)

DECAYS_EARLY = "optimizer.decay_steps is below train.steps, so the last steps would learn nothing."

_CHOICES: dict[str, Collection[str]] = {
    "data.context": CONTEXTS,
    "model.family": MASKED_FAMILIES + CAUSAL_FAMILIES + SEQ2SEQ_FAMILIES,
    "model.dtype": ("auto", "float32", "bfloat16"),
    "model.attention": ("plain", "fused"),
    "smoothing.kind": SMOOTHING_KINDS,
    "smoothing.pacing": schedules.PACINGS,
    "attention_penalty.kind": attention.KINDS,
    "attention_penalty.direction": attention.DIRECTIONS,
    "attention_penalty.normalize": NORMALIZATIONS,
    "step.objective": (*TREE_OBJECTIVES, "denoise"),
    "step.alternate": ("denoise", "parse", "none"),
    "optimizer.kind": KINDS,
    "optimizer.decay": DECAYS,
}

# Each rule covers the keys that end in one of its names. Any other number must not be negative.
_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    ("may be any number", lambda x: True, "weight"),
    ("must be from 0 to 4294967295", lambda x: 0 <= x < 2**32, "seed"),
    ("must be at least 4", lambda x: x >= 4, "sequence_length target_length"),
    ("must be from 4 to 2000", lambda x: 4 <= x <= 2000, "denoising_length"),
    ("must be above 0 and at most 1", lambda x: 0 < x <= 1, "masking.rate"),
    ("must be at least 0 and below 1", lambda x: 0 <= x < 1, "dropout beta1 beta2"),
    ("must be from 0 to 1", lambda x: 0 <= x <= 1, "alpha fraction share"),
    (
        "must be above 0",
        lambda x: x > 0,
        "batch_size layers width heads feedforward max_positions epsilon temperature "
        "train.steps decay_steps log_every accumulate max_rules held_out_examples fsdp tensor",
    ),
    ("must not be negative", lambda x: x >= 0, ""),
]


def validate(config: ConfigDict) -> None:
    values = flat_config(config)
    for key, choices in _CHOICES.items():
        require_choice(key, values[key], choices)
    for key, value in values.items():
        if isinstance(value, int | float):
            rule, holds, _ = next(r for r in _RANGES if key.endswith(tuple(r[2].split(" "))))
            if not holds(value):
                raise UserError(f"{key} is {value}, but {rule}.")
    for broken, message in _conflicts(config):
        if broken:
            raise UserError(message)
    _warn_of_idle_settings(config, values)


def _is_step(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _are_changes(changes: tuple[Any, ...]) -> bool:
    pairs = all(
        isinstance(c, tuple | list)
        and len(c) == 2
        and _is_step(c[0])
        and isinstance(c[1], int | float)
        for c in changes
    )
    return pairs and [c[0] for c in changes] == sorted({c[0] for c in changes})


def _conflicts(config: ConfigDict) -> list[tuple[bool, str]]:
    model, penalty = config.model, config.attention_penalty
    t5, window = model.family in SEQ2SEQ_FAMILIES, config.train.profile
    releases = [penalty.release_step, penalty.release_fraction, penalty.changes or None]
    return [
        (
            not config.data.path,
            "Name a dataset with --config.data.path=DATASET; `syntaxjax prepare` makes one.",
        ),
        (
            model.width % model.heads != 0 and not model.pretrained,
            f"model.heads ({model.heads}) must divide model.width ({model.width}).",
        ),
        (
            model.family not in MASKED_FAMILIES and not model.pre_norm,
            "GPT-2 and T5 have no post-LayerNorm form. Set model.pre_norm to true.",
        ),
        (
            t5 and bool(config.smoothing.kind != "none" or penalty.weight or penalty.changes),
            "Smoothing and the attention penalty are for masked and causal models, not for T5.",
        ),
        (
            t5 and config.step.objective == "denoise" and config.step.alternate != "none",
            "Denoising alone has no alternate task. Set step.alternate to none.",
        ),
        (
            t5 and model.attention_dropout not in (None, model.dropout),
            "T5 has one dropout rate. Set model.dropout, and not model.attention_dropout.",
        ),
        (
            config.masking.mask_share + config.masking.random_share > 1 + 1e-9,
            "masking.mask_share and masking.random_share must not add up to more than 1.",
        ),
        (
            config.smoothing.start_fraction >= config.smoothing.end_fraction,
            "smoothing.start_fraction must be below smoothing.end_fraction.",
        ),
        (
            sum(release is not None for release in releases) > 1,
            "Set one of attention_penalty.release_step, .release_fraction and .changes.",
        ),
        (
            not _are_changes(penalty.changes),
            "attention_penalty.changes must be (step, weight) pairs with rising steps, such as "
            "((100,0.064),(500,0)).",
        ),
        (
            not all(map(_is_step, config.checkpoint.keep_state)),
            "checkpoint.keep_state must be steps, such as (100,200).",
        ),
        (
            not all(_is_step(words) and words for words in config.checkpoint.words),
            "checkpoint.words must be whole numbers of words, such as (1000000,2000000).",
        ),
        (
            bool(window)
            and not (len(window) == 2 and all(map(_is_step, window)) and window[0] < window[1]),
            "train.profile must be a step and a later one, such as (100,110).",
        ),
        (
            not (config.train.words or config.train.epochs) and decays_early(config),
            DECAYS_EARLY,
        ),
    ]


def decays_early(config: ConfigDict) -> bool:
    optimizer, steps = config.optimizer, config.train.steps
    return optimizer.decay != "constant" and (optimizer.decay_steps or steps) < steps


def _warn_of_idle_settings(config: ConfigDict, values: dict[str, Any]) -> None:
    defaults = flat_config(default_config())
    smoothing, penalty = config.smoothing, config.attention_penalty
    pacing = ("smoothing.final_alpha", "smoothing.start_fraction", "smoothing.end_fraction")
    t5 = config.model.family in SEQ2SEQ_FAMILIES
    of_t5 = ("step.", "data.target_length", "model.decoder_layers", "model.gated")
    of_adamw = tuple(f"optimizer.{key}" for key in ("beta", "epsilon", "weight_decay", "clip_norm"))
    idle: list[tuple[bool, tuple[str, ...], str]] = [
        (smoothing.kind == "none", ("smoothing.",), "smoothing.kind is none"),
        (smoothing.pacing == "constant", pacing, "smoothing.pacing is constant"),
        (not (penalty.weight or penalty.changes), ("attention_penalty.",), "its weight is 0"),
        (config.model.family in CAUSAL_FAMILIES, ("masking.",), "the model is causal"),
        (t5, ("masking.", "data.context"), "the model is a T5"),
        (not t5, of_t5, "the model is not a T5"),
        (config.optimizer.kind != "adamw", of_adamw, "optimizer.kind is not adamw"),
        (not config.probes.names, ("probes.",), "probes.names is empty"),
    ]
    for applies, prefixes, reason in idle:
        changed = [k for k in values if k.startswith(prefixes) and values[k] != defaults[k]]
        if applies and changed:
            log.warning("%s has no effect, because %s.", ", ".join(changed), reason)
