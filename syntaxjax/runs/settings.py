"""What a config means: its architecture, optimiser and schedules."""

import dataclasses
import math

from ml_collections import ConfigDict

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.layers.fused_attention import KERNELS, obstacle
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import (
    Optimizer,
    adafactor,
    adamw,
    lamb,
    muon,
    rate_schedule,
    with_average,
)

_ACCELERATOR_TILE = 128
_MOST_UPDATES_PER_CALL, _FLOPS_PER_CALL = 25, 1e13

#: The `model` keys that a pretrained model decides.
SHAPE_KEYS = (
    "family",
    "layers",
    "width",
    "heads",
    "feedforward",
    "max_positions",
    "pre_norm",
    "tie_embeddings",
    "norm_epsilon",
)


def new_shape(config: ConfigDict, tokenizer: Tokenizer) -> Architecture:
    """The `model` keys' values, for a family to fill its design into."""
    return Architecture(
        **{key: config.model[key] for key in SHAPE_KEYS},
        vocab_size=tokenizer.size,
        padding_id=tokenizer.padding_id,
        end_id=tokenizer.special("end"),
    )


def as_configured(config: ConfigDict, shape: Architecture, mesh: Mesh) -> Architecture:
    """With the settings that change how a network runs, and none of its weights."""
    model = config.model
    if config.data.sequence_length > shape.max_positions:
        raise UserError(
            f"data.sequence_length is {config.data.sequence_length}, and the model has "
            f"{shape.max_positions} positions. Lower it, or raise model.max_positions."
        )
    mesh.require_splits(shape.width, shape.key_value_heads or shape.heads, shape.feedforward)
    on_cpu = mesh.platform == "cpu"
    multiple = model.vocab_multiple or (1 if on_cpu else _ACCELERATOR_TILE)
    configured = dataclasses.replace(
        shape,
        dropout=model.dropout,
        attention_dropout=model.dropout
        if model.attention_dropout is None
        else model.attention_dropout,
        dtype=model.dtype if model.dtype != "auto" else "float32" if on_cpu else "bfloat16",
        remat=model.remat,
        vocab_multiple=multiple * mesh.tensor,
    )
    return dataclasses.replace(configured, attention=_attention(config, configured, mesh))


def _attention(config: ConfigDict, architecture: Architecture, mesh: Mesh) -> str:
    if config.model.attention == "plain":
        return "plain"
    device = mesh.grid.devices.flat[0]
    if reason := obstacle(architecture, config.data.sequence_length, device, mesh.platform):
        raise UserError(f"model.attention cannot be fused: {reason}.")
    return KERNELS[mesh.platform]


def updates_per_call(config: ConfigDict, parameters: int, mesh: Mesh) -> int:
    """By default, few enough that a call ends within seconds, for a pre-emption to be heard."""
    flops = 6 * parameters * config.data.batch_size * config.data.sequence_length / mesh.size
    fitting = max(1, min(_MOST_UPDATES_PER_CALL, int(_FLOPS_PER_CALL / flops)))
    most = config.train.updates_per_call or (1 if mesh.platform == "cpu" else fitting)
    return min(most, config.train.log_every)


def optimizer_of(config: ConfigDict) -> Optimizer:
    chosen, steps = config.optimizer, config.train.steps
    warmup = chosen.warmup_steps
    warmup = round(chosen.warmup_fraction * steps) if warmup is None else warmup
    schedule = rate_schedule(
        *(chosen.learning_rate, warmup, chosen.decay_steps or steps),
        *(chosen.decay, chosen.cooldown_fraction),
    )
    keys = ("beta1", "beta2", "epsilon", "weight_decay", "clip_norm")
    of_adam = {key: chosen[key] for key in keys}
    optimizer = {
        "adamw": adamw(schedule, **of_adam),
        "lamb": lamb(schedule, **of_adam),
        "muon": muon(schedule, **of_adam, momentum=chosen.momentum, muon_factor=chosen.muon_factor),
        "adafactor": adafactor(schedule),
    }[chosen.kind]
    return with_average(optimizer, chosen.average_decay) if chosen.average_decay else optimizer


def scheduled_steps(steps: int, every: int, per_decade: int = 0) -> set[int]:
    """0, the last step, multiples of `every`, and `per_decade` steps in each factor of ten."""
    chosen = {0, steps, *(range(0, steps, every) if every else ())}
    return chosen | {
        round(10 ** (i / per_decade)) for i in range(math.ceil(math.log10(steps) * per_decade))
    }
