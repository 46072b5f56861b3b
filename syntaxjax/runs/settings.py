"""What a config means: its architecture, task, optimiser and schedules."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ml_collections import ConfigDict

from syntaxjax.causal.task import CausalTask
from syntaxjax.corpus.dataset import Dataset
from syntaxjax.corpus.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import CAUSAL_FAMILIES, Architecture
from syntaxjax.layers.fused_attention import KERNELS, obstacle
from syntaxjax.losses.schedules import Pacing, Stages
from syntaxjax.mlm.masking import Masking
from syntaxjax.mlm.task import MaskedTask
from syntaxjax.training.language_task import ExtraLoss, LanguageTask, Penalty, Smoothing
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import Optimizer, adafactor, adamw, rate_schedule
from syntaxjax.training.program import Turn
from syntaxjax.training.task import Task

Shape = TypeVar("Shape", bound=Architecture)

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


class Setup(NamedTuple):
    """What a family hands to the trainer."""

    architecture: Architecture
    tokenizer: Tokenizer
    task: Task
    parts: int  # of a batch, run one after another
    facts: dict[str, Any]  # for run.json
    held_out: Callable[[], Iterable[dict[str, np.ndarray]]] | None
    alternate: Turn | None = None


def architecture_of(
    config: ConfigDict, dataset: Dataset, pretrained: Architecture | None, mesh: Mesh
) -> Architecture:
    model, causal = config.model, config.model.family in CAUSAL_FAMILIES
    shape = pretrained or Architecture(
        **{key: model[key] for key in SHAPE_KEYS},
        vocab_size=dataset.tokenizer.size,
        padding_id=dataset.tokenizer.padding_id,
        activation="gelu_new" if causal else "gelu",
        token_types=0 if causal else 2,
    )
    return as_configured(config, shape, mesh)


def as_configured(config: ConfigDict, shape: Shape, mesh: Mesh) -> Shape:
    """With the settings that change how a network runs, and none of its weights."""
    model = config.model
    if config.data.sequence_length > shape.max_positions:
        raise UserError(
            f"data.sequence_length is {config.data.sequence_length}, and the model has "
            f"{shape.max_positions} positions. Lower it, or raise model.max_positions."
        )
    mesh.require_splits(shape.width, shape.heads, shape.feedforward)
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


def penalty_weight(config: ConfigDict) -> Stages:
    penalty = config.attention_penalty
    release = penalty.release_step
    if penalty.release_fraction is not None:
        release = round(penalty.release_fraction * config.train.steps)
    changes = penalty.changes if release is None else [(release, 0.0)]
    return Stages(penalty.weight, tuple((step, float(weight)) for step, weight in changes))


def losses_of(config: ConfigDict) -> dict[str, Any]:
    smoothing, penalty = config.smoothing, config.attention_penalty
    alpha = Pacing(
        smoothing.alpha,
        smoothing.final_alpha,
        smoothing.pacing,
        config.train.steps,
        smoothing.start_fraction,
        smoothing.end_fraction,
    )
    return {
        "smoothing": Smoothing(smoothing.kind, alpha, smoothing.temperature),
        "penalty": Penalty(
            penalty_weight(config), penalty.kind, penalty.direction, penalty.normalize
        ),
    }


def task_of(
    config: ConfigDict,
    dataset: Dataset,
    architecture: Architecture,
    devices: int = 1,
    extra_loss: ExtraLoss | None = None,
) -> LanguageTask:
    shared: dict[str, Any] = losses_of(config) | {
        "architecture": architecture,
        "dataset": dataset,
        "batch_size": config.data.batch_size,
        "sequence_length": config.data.sequence_length,
        "seed": config.seed,
        "context": config.data.context,
        "extra_loss": extra_loss,
        "splits": devices * config.train.accumulate,
    }
    if architecture.causal:
        return CausalTask(**shared)
    return MaskedTask(**shared, masking=Masking(**config.masking))


def optimizer_of(config: ConfigDict) -> Optimizer:
    chosen, steps = config.optimizer, config.train.steps
    warmup = chosen.warmup_steps
    warmup = round(chosen.warmup_fraction * steps) if warmup is None else warmup
    schedule = rate_schedule(
        chosen.learning_rate, warmup, chosen.decay_steps or steps, chosen.decay
    )
    if chosen.kind == "adafactor":
        return adafactor(schedule)
    keys = ("beta1", "beta2", "epsilon", "weight_decay", "clip_norm")
    return adamw(schedule, **{key: chosen[key] for key in keys})


def scheduled_steps(steps: int, every: int, per_decade: int = 0) -> set[int]:
    """0, the last step, multiples of `every`, and `per_decade` steps in each factor of ten."""
    chosen = {0, steps, *(range(0, steps, every) if every else ())}
    return chosen | {
        round(10 ** (i / per_decade)) for i in range(math.ceil(math.log10(steps) * per_decade))
    }
