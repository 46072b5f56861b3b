"""An idea of your own, in one file: a loss, a probe, and a study of them against a baseline.

    syntaxjax study --design examples/own_idea.py --config.data.path=DATASET --out DIR

The dataset needs trees. The idea is to train the hidden states so that, after a learned
projection, the squared distance between two words is their distance in the tree.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import syntaxjax


class TreeDistance(syntaxjax.WeightedLoss):
    """The mean of |tree distance - |P h_i - P h_j|^2| over the pairs of words in a sentence."""

    name = "tree_distance"

    # These become the config keys tree_distance.layer and .rank. The key .weight is inherited.
    layer: int = syntaxjax.field(-1, "The layer to train. 0 is the embeddings, and -1 the last.")
    rank: int = syntaxjax.field(32, "The width of the projection P.", above=0)

    def reads(self) -> syntaxjax.Reads:
        return syntaxjax.Reads(hidden=[self.layer], words=["distances"])

    def initial_params(self, key: jax.Array) -> dict[str, jax.Array]:
        width = self.context.architecture.width
        return {"projection": 0.05 * jax.random.normal(key, (width, self.rank))}

    def terms(self, params: dict[str, Any], seen: syntaxjax.LossInputs) -> syntaxjax.LossTerm:
        # [rows, tokens, rank]. A word's vector is at its first piece, as its annotation is.
        points = seen.words.mean(seen.hidden[self.layer]) @ params["projection"]
        squares = jnp.sum(points**2, axis=-1)
        predicted = squares[:, :, None] + squares[:, None, :] - 2 * points @ points.mT
        true = seen.words.distances  # [rows, tokens, tokens]; -1 unless both are in one tree
        is_pair = true > 0
        errors = jnp.abs(predicted - true)
        return syntaxjax.LossTerm(total=jnp.sum(errors * is_pair), divisor=jnp.sum(is_pair))


class TreeNeighbours(syntaxjax.Probe):
    """How often the word that is nearest to a word is its parent or its child."""

    name = "tree_neighbours"
    needs = ("treebank",)
    headline = syntaxjax.Headline("share", "Nearest word is a tree neighbour (%)", 100, digits=1)

    def measure(
        self, model: syntaxjax.Model, data: Any = None, limit: int | None = None, layer: int = -1
    ) -> dict[str, float]:
        """Nearness is Euclidean, without the loss's projection, so every arm is measured alike.

        Args:
            layer: The layer to read.
        """
        hits = words = 0
        for sentence in syntaxjax.word_states(model, data, limit=limit):
            states = sentence.hidden[layer]
            if len(states) < 3:
                continue  # any guess would be right
            gaps = np.linalg.norm(states[:, None] - states[None, :], axis=-1)
            np.fill_diagonal(gaps, np.inf)
            nearest = gaps.argmin(axis=1)
            hits += np.sum(sentence.distances[np.arange(len(states)), nearest] == 1)
            words += len(states)
        return {"share": hits / words, "words": words}


def get_study() -> dict[str, Any]:
    return {
        "question": "Does training on tree distances put the tree into the hidden states?",
        "components": [TreeDistance, TreeNeighbours],
        "config": "laptop:masked",
        "overrides": {
            "train.steps": 600,
            "eval.every": 100,
            "eval.tokens": 20_000,
            "probes.names": "tree_neighbours,uas",
            "probes.every": 100,
        },
        "arms": {"baseline": {}, "tree_distance": {"tree_distance.weight": 0.5}},
        "seeds": [0, 1, 2],
        "limit": 100,
    }
