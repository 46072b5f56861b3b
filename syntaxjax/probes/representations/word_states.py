"""Hidden states and attention by word, beside each sentence's tree, for probes of your own."""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.corpus.sentence import ROOT
from syntaxjax.corpus.tags import is_punctuation
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import Text
from syntaxjax.inference.trees import tree_rows, trees_summary
from syntaxjax.losses.attention_penalty import word_attention, word_membership
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.layers.attention import Heads
from syntaxjax.models.layers.transformer import Rows
from syntaxjax.models.networks import bind
from syntaxjax.runs.loading import Model, ModelLike, load_model


class WordStates(NamedTuple):
    """One sentence of W words, in a model of L blocks with H heads.

    Args:
        forms: The words.
        tags: Their parts of speech.
        relations: Their relations to their parents.
        heads: [W] the index of each word's parent, from 0; -1 for a root or a word without one.
        distances: [W, W] the number of arcs between two words; -1 if no path joins them.
        hidden: [L + 1, W, D] the mean over a word's pieces: the embeddings, then each block.
        attention: [L, H, W, W] the mean over a word's pieces, summed over the other's; or None.
        is_punctuation: [W]
    """

    forms: list[str]
    tags: list[str]
    relations: list[str]
    heads: np.ndarray
    distances: np.ndarray
    hidden: np.ndarray
    attention: np.ndarray | None
    is_punctuation: np.ndarray


def word_states(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    attention: bool = False,
    encoding: str = "utf-8",
) -> Iterator[WordStates]:
    """Yields each sentence of a treebank with the model's states, short sentences often first.

    Sentences without a tree, or too long for the model, are left out and counted in the log. A
    word that the tokenizer gives no piece has a state of zeros, and no arcs.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: CoNLL-U files or a dataset; by default the run's held-out trees.
        limit: Use the first N sentences of files, or N evenly spaced ones of a dataset.
        attention: Whether to give the attention between words too.
        encoding: The encoding of the input files.
    """
    model = load_model(model)
    text, skipped = Text(model, data, limit, encoding), collections.Counter[str]()
    yield from (states for _, states in numbered_states(model, text, skipped, attention))
    trees_summary(text, skipped)


def numbered_states(
    model: Model, text: Text, skipped: collections.Counter[str], attention: bool = False
) -> Iterator[tuple[int, WordStates]]:
    """Each with its place among the sentences that have a tree and fit the model."""
    trees = enumerate(tree_rows(model, text, skipped))
    rows = (((number, sentence), row) for number, (sentence, row) in trees)
    for (number, sentence), (hidden, weights) in map_rows(_by_word, model, rows, attention):
        words, count = sentence.words, len(sentence.words)
        heads = np.array([max(word.head, ROOT) - 1 for word in words])
        distances = csgraph.shortest_path(heads[:, None] == np.arange(count), directed=False)
        states = WordStates(
            forms=[word.form for word in words],
            tags=[word.tag for word in words],
            relations=[word.relation for word in words],
            heads=heads,
            distances=np.where(np.isfinite(distances), distances, -1).astype(int),
            hidden=hidden[:, :count].copy(),
            attention=weights[:, :, :count, :count].copy() if attention else None,
            is_punctuation=np.array(list(map(is_punctuation, words))),
        )
        yield number, states


@functools.partial(jax.jit, static_argnums=(0, 3))
def _by_word(
    architecture: Architecture, params: Params, rows: Rows, attention: bool
) -> tuple[jax.Array, jax.Array | None]:
    word_ids, words = rows["word_ids"], rows["tokens"].shape[1]
    rows = {**rows, "segments": rows["segments"] * (jnp.arange(words) < rows["length"][:, None])}

    def observe(heads: Heads) -> jax.Array:
        return word_attention(heads.weights, word_ids, words)

    outputs = bind(architecture, params).body(rows, observe=observe if attention else None)
    member = word_membership(word_ids, words)
    shares = member / jnp.maximum(member.sum(axis=1, keepdims=True), 1)
    hidden = jnp.einsum("btw,bltd->blwd", shares, jnp.stack(outputs.layers, 1))
    return hidden, jnp.stack(outputs.observed, 1) if attention else None
