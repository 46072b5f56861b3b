"""Steering along the frequency direction."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.hidden_states import embedding_tables, ordinary_ids, unit_rows
from syntaxjax.inference.text import Text, counts_source, token_counts
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.edits import Edit, with_edits
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import ModelInput
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.frequency.frequency_direction import ridge_weights
from syntaxjax.probes.results import Result, result, seeded
from syntaxjax.probes.sentence_groups import GROUPS, noise_of_mean
from syntaxjax.runs.loading import ModelLike, load_model


@with_help(TEXT_HELP)
def frequency_steering(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = 500,
    counts: TextData | None = None,
    strengths: Sequence[float] = (-4, -2, -1, 1, 2, 4),
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Adds the output table's frequency direction to the last hidden state, and measures the shift.

    The shift is that of the expected log10(count + 1) of the predicted token, at one random
    position in each sentence. Strength 1 changes the logits with a standard deviation of 1. The
    control is a random direction of the same length. `shift` is that at strength 1.

    Args:
        strengths: Multiples of the direction to add, as in --strengths=-1,1.
    """
    model = load_model(model)
    text, generator = Text(model, data, limit, encoding), seeded(seed)
    log_counts, ids = np.log10(token_counts(model, counts, encoding) + 1), ordinary_ids(model)
    table = list(embedding_tables(model).values())[-1][ids]
    if not np.ptp(log_counts[ids]):
        raise UserError("All tokens have the same count, so there is no direction to steer along.")
    direction = unit_rows(ridge_weights(table, log_counts[ids]))
    length = 1 / np.std(table @ direction)
    directions = length * np.stack([direction, unit_rows(generator.normal(size=len(direction)))])
    scales = sorted({0.0, 1.0, *map(float, strengths)})
    additions = np.multiply.outer(scales, directions).reshape(2 * len(scales), -1)

    def rows() -> Iterator[tuple[int, ModelInput]]:
        for place, sequence in text.sequences(model):
            position = generator.choice(sequence.text_positions)
            row = model.objective.question(model.tokenizer, sequence, position)
            yield place.number % GROUPS, row

    total, positions = np.zeros((GROUPS, len(scales), 2, 3)), np.zeros(GROUPS, int)
    for group, sums in map_rows(_steered, model, rows(), *map(jnp.array, (additions, log_counts))):
        total[group] += sums.reshape(len(scales), 2, 3)
        positions[group] += 1
    means = total.sum(axis=0) / positions.sum()
    unsteered = means[scales.index(0), 0, 0]
    shifts = [
        {
            "strength": scale,
            "shift": steered[0] - unsteered,
            "random_shift": random[0] - unsteered,
            "top_token_log10_count": steered[1],
            "nats_per_token": steered[2],
        }
        for scale, (steered, random) in zip(scales, means, strict=True)
    ]
    values = {key: shifts[scales.index(1)][key] for key in ("shift", "random_shift")}
    expected = total[:, :, 0, 0]
    values |= noise_of_mean(expected[:, scales.index(1)] - expected[:, scales.index(0)], positions)
    values |= {"expected_log10_count": unsteered, "vector_length": length}
    values["positions"] = positions.sum()
    return result(
        model, values | counts_source(counts, model) | text.summary() | {"strengths": shifts}
    )


@functools.partial(jax.jit, static_argnums=0)
def _steered(
    architecture: Architecture, params: Params, rows: Rows, additions: jax.Array, y: jax.Array
) -> jax.Array:
    """[B, additions, 3]: the expected y, the y of the likeliest token, and the loss."""
    hidden = bind(architecture, params).hidden_at(rows, rows["at"])

    def measure(addition: jax.Array) -> jax.Array:
        steering = Edit("features", lambda x, layer, vector: x + vector, addition)
        logits = bind(architecture, with_edits(params, steering)).logits(hidden)
        loss = cross_entropy(logits, rows["label"])
        return jnp.stack([jax.nn.softmax(logits) @ y, y[logits.argmax(-1)], loss], -1)

    return jax.lax.map(measure, additions).swapaxes(0, 1)


class Steering(Probe):
    """How predictions shift along the frequency direction."""

    name = "steering"
    measure = staticmethod(frequency_steering)
    needs = ("text", "counts")
    headline = Headline(key="shift", label="Steered shift in log10 count", control="")
    in_every_study = False
    version = 2
