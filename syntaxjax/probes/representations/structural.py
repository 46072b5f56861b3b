"""The structural probe (Hewitt and Manning, 2019): is the tree in the geometry of the states?

Shape letters: L layers with the embeddings, W words, D width, R rank.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import require_positive
from syntaxjax.inference.hidden_states import WordStates
from syntaxjax.models.architecture import Params
from syntaxjax.probes.base import Headline, with_help
from syntaxjax.probes.plots import ArmResults, Plot, by_layer
from syntaxjax.probes.representations import fitting
from syntaxjax.probes.results import Result, controlled, ratio_interval, ratio_jackknife, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model

_RATE = 0.05
_SPEARMAN_LENGTHS = range(5, 51)  # as in the paper


class _Scores(NamedTuple):
    """Of one sentence. The arrays are [L]."""

    words: int
    arcs: int
    arcs_found: np.ndarray
    root_found: np.ndarray
    distance_spearman: np.ndarray
    depth_spearman: np.ndarray


@with_help(fitting.FITTING_HELP)
def structural_probe(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    train: TextData | None = None,
    train_limit: int | None = None,
    rank: int = 64,
    control: bool = True,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Fits |B(h_i - h_j)|^2 to the distances in the tree, and |C h_i|^2 to the depths, by layer.

    `uuas` is the share of the tree's edges, without punctuation, that the minimum spanning tree of
    the fitted distances has. It is that of the `layer` that is best on validation sentences. The
    `chain` figures are those of joining each word to the next, with the first as the root.

    Args:
        rank: The rows of B and of C, at most the model's width.
        seed: The seed of the probe's first weights and of its batches.
    """
    require_positive(rank=rank)
    seeded(seed)  # checked before the slow part
    model = load_model(model)
    splits = fitting.Splits(model, data, limit, train, train_limit, encoding)
    rank = min(rank, model.architecture.width)

    def measure(model: Model) -> Result:
        random = seeded(seed)
        with splits.states(model) as states:
            shape = states.layers, states.width, 2 * rank  # B and C, side by side
            first = random.normal(0, 1 / math.sqrt(states.width * rank), shape).astype(np.float32)
            maps = states.fit(_loss, {"maps": first}, _targets, _RATE, random)["maps"]
            on_validation = _means(_of_probe(states, maps, states.validation))
            scores = _of_probe(states, maps, states.test)
            chain = _means([_of_chain(sentence) for sentence in states.test])
        means, best = _means(scores), int(np.argmax(on_validation["uuas"]))
        arcs = [score.arcs for score in scores]
        values = {"uuas": means["uuas"][best], "layer": best}
        found = [score.arcs_found[best] for score in scores]
        values["interval"] = ratio_interval(*map(states.test.with_copies_summed, (found, arcs)))
        values["jackknife"] = ratio_jackknife(found, arcs, keys=states.test.texts)
        for name in means:
            values |= {name: means[name][best], f"chain_{name}": chain[name][0]}
        layers = [{"layer": n} | {k: v[n] for k, v in means.items()} for n in range(states.layers)]
        return values | {"arcs": sum(arcs), "rank": rank, **states.read, "per_layer": layers}

    keys = "uuas", "root_accuracy", "distance_spearman", "depth_spearman", "per_layer"
    return controlled(model, measure, control, *keys)


def _root(sentence: WordStates) -> int:
    """Of the largest tree, since a word that has no piece is cut off from the rest."""
    return int(np.argmax((sentence.heads < 0) * (sentence.distances >= 0).sum(axis=1)))


def _targets(sentences: Sequence[WordStates]) -> fitting.Targets:
    """The weights give each sentence's mean error, summed over the batch's sentences."""
    size = fitting.WORDS_IN_A_BATCH
    distances, pair_weights = np.zeros((2, size, size), np.float32)
    depths, word_weights = np.zeros((2, size), np.float32)
    start = 0
    for sentence in sentences:
        count = len(sentence.forms)
        words = slice(start, start + count)
        distances[words, words] = sentence.distances
        pair_weights[words, words] = (sentence.distances >= 0) / count**2
        depths[words] = sentence.distances[_root(sentence)]
        word_weights[words] = (depths[words] >= 0) / count
        start += count
    of_pairs = {"distances": distances, "pair_weights": pair_weights}
    return of_pairs | {"depths": depths, "word_weights": word_weights}


def _predictions(maps_LD2R: Any, hidden_LWD: Any) -> tuple[Any, Any]:
    """[L, W, W] squared distances and [L, W] squared norms, from NumPy's arrays or JAX's."""
    projected, rank = hidden_LWD @ maps_LD2R, maps_LD2R.shape[-1] // 2
    for_distance, for_depth = projected[..., :rank], projected[..., rank:]
    norms = (for_distance**2).sum(axis=-1)
    distances = norms[:, :, None] + norms[:, None, :] - 2 * for_distance @ for_distance.mT
    return distances, (for_depth**2).sum(axis=-1)


def _loss(params: Params, hidden_LWD: jax.Array, targets: fitting.Targets) -> jax.Array:
    distances, depths = _predictions(params["maps"], hidden_LWD)
    of_distances = jnp.abs(distances - targets["distances"]) * targets["pair_weights"]
    of_depths = jnp.abs(depths - targets["depths"]) * targets["word_weights"]
    return of_distances.sum() + of_depths.sum()


def _of_probe(states: fitting.States, maps: np.ndarray, trees: fitting.Spool) -> list[_Scores]:
    return [score_tree(tree, *_predictions(maps, states.standardised(tree))) for tree in trees]


def _of_chain(sentence: WordStates) -> _Scores:
    at = np.arange(len(sentence.forms), dtype=float)
    return score_tree(sentence, np.abs(at[:, None] - at)[None], at[None])


def score_tree(sentence: WordStates, distances_LWW: np.ndarray, depths_LW: np.ndarray) -> _Scores:
    """How well predicted distances and depths match a sentence's tree, in each layer."""
    root = _root(sentence)
    in_tree = np.flatnonzero(sentence.distances[root] >= 0)
    words = in_tree[~sentence.is_punctuation[in_tree] | (in_tree == root)]
    is_arc = sentence.distances[np.ix_(words, words)] == 1
    edges = spanning_trees(distances_LWW[:, words[:, None], words])
    true = sentence.distances[np.ix_(in_tree, in_tree)]
    return _Scores(
        words=len(in_tree),
        arcs=int(is_arc.sum()) // 2,
        arcs_found=is_arc[edges[..., 0], edges[..., 1]].sum(axis=1),
        root_found=words[depths_LW[:, words].argmin(axis=1)] == root,
        distance_spearman=_spearman(distances_LWW[:, in_tree[:, None], in_tree], true).mean(axis=1),
        depth_spearman=_spearman(depths_LW[:, in_tree], sentence.distances[root, in_tree]),
    )


def spanning_trees(distances_LWW: np.ndarray) -> np.ndarray:
    """[L, W - 1, 2] the edges of each layer's minimum spanning tree, by Prim's algorithm."""
    layers, count, _ = distances_LWW.shape
    layer, edges = np.arange(layers), np.zeros((layers, count - 1, 2), int)
    is_joined = np.tile(np.arange(count) == 0, (layers, 1))
    gaps, nearest = distances_LWW[:, 0], np.zeros((layers, count), int)
    for edge in range(count - 1):
        word = np.where(is_joined, np.inf, gaps).argmin(axis=1)
        edges[:, edge, 0], edges[:, edge, 1] = nearest[layer, word], word
        is_joined[layer, word] = True
        from_word = distances_LWW[layer, word]
        nearest = np.where(from_word < gaps, word[:, None], nearest)
        gaps = np.minimum(gaps, from_word)
    return edges


def _spearman(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Along the last axis; 0 where one side is constant."""
    x, y = (stats.rankdata(side, axis=-1) - (side.shape[-1] + 1) / 2 for side in (predicted, true))
    return (x * y).sum(-1) / np.maximum(np.sqrt((x * x).sum(-1) * (y * y).sum(-1)), 1e-12)


def _means(scores: Sequence[_Scores]) -> dict[str, np.ndarray]:
    """[L] each. A correlation is the mean over sentences of one length, then over the lengths."""
    right = np.sum([score.arcs_found for score in scores], axis=0)
    means = {
        "uuas": right / (sum(score.arcs for score in scores) or np.nan),
        "root_accuracy": np.mean([score.root_found for score in scores], axis=0),
    }
    for name in ("distance_spearman", "depth_spearman"):
        by_length = collections.defaultdict(list)
        for score in scores:
            if score.words in _SPEARMAN_LENGTHS:
                by_length[score.words].append(getattr(score, name))
        of_lengths = [np.mean(values, axis=0) for values in by_length.values()]
        means[name] = np.mean(of_lengths or [np.full(len(right), np.nan)], axis=0)
    return means


class Structural(fitting.FittedProbe):
    """Whether distances between hidden states give the tree."""

    name = "structural"
    measure = staticmethod(structural_probe)
    headline = Headline(
        key="uuas",
        label="Structural probe UUAS (%)",
        scale=100,
        digits=1,
        control="chain_uuas",
        control_label="Each word joined to the next",
        trials="arcs",
    )
    better = {"uuas": "higher"}
    comparable = ("arcs",)
    rank = 22
    version = 2

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        axes = by_layer(arms, "UUAS (%)", key="uuas", floors={"a chain of words": "chain_uuas"})
        caption = "The structural probe by layer: the mean and the range over seeds."
        yield Plot("structural_by_layer", caption, axes)
