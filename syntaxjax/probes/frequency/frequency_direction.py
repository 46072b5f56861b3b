"""Is token frequency a direction in an embedding table, and does steering along it work?

Throughout, the target is y = log10(count + 1), and special tokens are left out.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.hidden_states import embedding_tables, ordinary_ids, unit_rows
from syntaxjax.inference.text import Text, counts_source, frequency_bins, token_counts
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import Row
from syntaxjax.probes import plots
from syntaxjax.probes.base import COMMON_HELP, TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.frequency.undertrained import undertrained_tokens
from syntaxjax.probes.plots import GREY, ArmResults, Plot
from syntaxjax.probes.results import Result, pearson, result, seeded
from syntaxjax.runs.loading import Model, ModelLike, initial_model, load_model, untrained_model

_FOLDS = 5
_RIDGE = 1e-3
_FEWEST_TOKENS = 4 * _FOLDS
_MOST_POINTS = 5000


@with_help(COMMON_HELP)
def frequency_direction(
    model: ModelLike,
    *,
    counts: TextData | None = None,
    well_trained: int = 1000,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """How well a ridge probe on a token's embedding predicts its log count, on held-out tokens.

    `held_out_pearson` is that of the input table. Each table, under its name, has the PCA method
    too, and four controls: the untrained table and shuffled counts; tokens seen at least
    `well_trained` times alone; what norm and displacement explain; and displacement by count.
    Displacement needs a run's own step-0 weights.

    Args:
        well_trained: The count from which a token is well trained.
    """
    model = load_model(model)
    ids = ordinary_ids(model)
    frequencies = token_counts(model, counts, encoding)[ids]
    initial = initial_model(model)
    untrained = embedding_tables(initial or untrained_model(model))
    tables = {}
    for name, table in embedding_tables(model).items():
        rows, start = table[ids], untrained[name][ids]
        tables[name] = probe_table(rows, start, bool(initial), frequencies, well_trained, seed)
    first = next(iter(tables.values()))
    values = {key: first[key] for key in ("held_out_pearson", "untrained_pearson")}
    values |= {"tokens": len(ids), "unseen_tokens": (frequencies == 0).sum()}
    values["tokens_counted"] = frequencies.sum()
    return result(model, values | counts_source(counts) | tables)


def probe_table(
    table: np.ndarray,
    untrained: np.ndarray,
    started_there: bool,
    counts: np.ndarray,
    well_trained: int,
    seed: int,
) -> Result:
    """The result for one [V, D] table. `started_there` says that training began at `untrained`."""
    y = np.log10(counts + 1)
    predicted = held_out_predictions(table, y, seed)
    (generator,) = seeded(seed).spawn(1)
    shuffled, often = generator.permutation(y), counts >= well_trained
    as_many = generator.permutation(often)
    direction, components = pca_direction(table, y)
    sizes = {"norm": np.linalg.norm(table, axis=1)}
    if started_there:
        sizes["displacement"] = np.linalg.norm(table - untrained, axis=1)

    def held_out(rows: np.ndarray, target: np.ndarray) -> float:
        enough = len(target) >= _FEWEST_TOKENS
        return pearson(held_out_predictions(rows, target, seed), target) if enough else np.nan

    values = {
        "held_out_pearson": pearson(predicted, y),
        "held_out_spearman": pearson(stats.rankdata(predicted), stats.rankdata(y)),
        "held_out_r2": 1 - np.mean((predicted - y) ** 2) / y.var() if y.var() else None,
        "pca_in_sample_pearson": pearson(table @ direction, y),
        "pca_components": components,
        "untrained_pearson": held_out(untrained, y),
        "shuffled_counts_pearson": held_out(table, shuffled),
        "well_trained_pearson": held_out(table[often], y[often]),
        "as_many_random_pearson": held_out(table[as_many], y[as_many]),
        "well_trained_tokens": often.sum(),
        **{f"{name}_pearson": pearson(size, y) for name, size in sizes.items()},
        "partial_pearson": _partial_correlation(predicted, y, list(sizes.values())),
    }
    if started_there:
        cosines = np.sum(unit_rows(table) * unit_rows(untrained), axis=1)
        bins, names = frequency_bins(counts)
        values["by_count"] = {
            names[number]: {
                "tokens": np.sum(bins == number),
                "displacement": sizes["displacement"][bins == number].mean(),
                "cosine_to_start": cosines[bins == number].mean(),
            }
            for number in np.unique(bins)
        }
    return values


def ridge_weights(table: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[D], on centred rows E, with a penalty of 0.001 times the mean eigenvalue of E'E."""
    centred = table - table.mean(axis=0)
    gram = centred.T @ centred
    penalty = _RIDGE * np.trace(gram) / len(gram) or 1.0
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), centred.T @ (y - y.mean()))


def held_out_predictions(table: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    """[V], each from a ridge probe that was fitted and centred without that token's fold."""
    folds = seeded(seed).permutation(len(y)) % _FOLDS
    predicted = np.empty(len(y))
    for fold in range(_FOLDS):
        held = folds == fold
        rows, targets = table[~held], y[~held]
        weights = ridge_weights(rows, targets)
        predicted[held] = (table[held] - rows.mean(axis=0)) @ weights + targets.mean()
    return predicted


def pca_direction(table: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, int]:
    """Least squares on the principal components that predict y at p <= 0.05 / D; and how many."""
    centred, target = table - table.mean(axis=0), y - y.mean()
    variances, axes = np.linalg.eigh(centred.T @ centred)
    real = variances > variances[-1] * 1e-12
    variances, axes = variances[real], axes[:, real]
    products = (centred.T @ target) @ axes
    critical_t = stats.t.isf(0.05 / table.shape[1] / 2, len(y) - 2)
    critical_r2 = critical_t**2 / (critical_t**2 + len(y) - 2)
    kept = products**2 > critical_r2 * variances * (target @ target)
    return unit_rows(axes[:, kept] @ (products[kept] / variances[kept])), int(kept.sum())


def _partial_correlation(x: np.ndarray, y: np.ndarray, given: list[np.ndarray]) -> float:
    design, both = np.stack([np.ones(len(x)), *given], axis=1), np.stack([x, y], axis=1)
    residuals = both - design @ np.linalg.lstsq(design, both)[0]
    return pearson(*residuals.T) if np.ptp(y) else np.nan


class FrequencyDirection(Probe):
    """How well an embedding predicts its token's frequency."""

    name = "frequency_direction"
    measure = staticmethod(frequency_direction)
    needs = ("counts",)
    headline = Headline(
        key="held_out_pearson",
        label="Frequency direction (held-out r)",
        control="untrained_pearson",
    )
    suits_t5 = False
    rank = 50


def frequency_points(model: Model) -> dict[str, int | np.ndarray]:
    """Each token's count, and the ridge probe's held-out guess at log10(count + 1)."""
    ids = ordinary_ids(model)
    counts, table = token_counts(model, None)[ids], next(iter(embedding_tables(model).values()))
    guesses = held_out_predictions(table[ids], np.log10(counts + 1), seed=0)
    suspects = [token["id"] for token in undertrained_tokens(model)["candidates"]]
    is_suspect = np.isin(ids, suspects)
    kept = is_suspect | (np.arange(len(ids)) % -(-len(ids) // _MOST_POINTS) == 0)
    points = {"count": counts, "guess": guesses.round(3), "undertrained": is_suspect.astype(int)}
    return {"tokens": len(ids)} | {name: values[kept] for name, values in points.items()}


class FrequencyPoints(Probe):
    """The frequency direction, token by token."""

    name = "frequency_points"
    measure = staticmethod(frequency_points)
    needs = ("counts",)
    commands = ()
    suits_t5 = False
    rank = 51
    section = "Frequency and anisotropy"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        for arm in arms:
            points = arm.first
            true, guess = np.log10(np.array(points["count"]) + 1), np.array(points["guess"])
            suspect = np.array(points["undertrained"], bool)
            axes = plots.new_axes("log10(count + 1)", "Read from the embedding", title=arm.name)
            colour = plots.colour(arm)
            axes.plot(true, guess, ".", ms=3, alpha=0.3, c=colour, rasterized=True, label="a token")
            rings = true[suspect], guess[suspect]
            axes.plot(*rings, "o", ms=5, mfc="white", mec="black", label="under-trained")
            axes.axline((0, 0), slope=1, color=GREY, linestyle=":", label="exact")
            plots.add_legend(axes)
            caption = (
                f"{arm.first_run}: a ridge probe's held-out guess at each token's frequency, for "
                f"{len(true):,} of {points['tokens']:,} tokens. Rings mark the 2% that look least "
                "trained."
            )
            yield Plot(f"frequency_scatter_{arm.number}", caption, axes)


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

    def rows() -> Iterator[tuple[None, Row]]:
        for _, sequence in text.sequences(model):
            position = generator.choice(sequence.text_positions)
            yield None, model.objective.question(model.tokenizer, sequence, position)

    total, positions = np.zeros((len(additions), 3)), 0
    for _, values in map_rows(_steered, model, rows(), jnp.array(additions), jnp.array(log_counts)):
        total, positions = total + values, positions + 1
    means = total.reshape(len(scales), 2, 3) / positions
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
    values |= {"expected_log10_count": unsteered, "vector_length": length, "positions": positions}
    return result(model, values | counts_source(counts) | text.summary() | {"strengths": shifts})


@functools.partial(jax.jit, static_argnums=0)
def _steered(
    architecture: Architecture, params: Params, rows: Rows, additions: jax.Array, y: jax.Array
) -> jax.Array:
    """[B, additions, 3]: the expected y, the y of the likeliest token, and the loss."""
    network = bind(architecture, params)
    features = network.features(network.hidden_at(rows, rows["at"]))

    def measure(addition: jax.Array) -> jax.Array:
        logits = network.project(features + addition)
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
