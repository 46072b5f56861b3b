"""A model's vectors: its embedding tables, and hidden states by token, word and sentence."""

import collections
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph

from syntaxjax.corpus.readers.frames import Sentences, sentence_list
from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.corpus.sentence import ROOT, is_punctuation
from syntaxjax.errors import UserError, require_choice
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.interventions import site_shapes
from syntaxjax.inference.scoring import count_past_training, encode_sentences
from syntaxjax.inference.text import Text
from syntaxjax.losses.attention_penalty import word_attention, word_membership
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention import Heads
from syntaxjax.models.edits import recorder, with_edits
from syntaxjax.models.layers import take_positions
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import Framed
from syntaxjax.runs.loading import Model, ModelLike, load_model

log = logging.getLogger(__name__)


def embedding_tables(model: Model) -> dict[str, np.ndarray]:
    """[tokenizer size, D] by name: `tied`, or `input` and `output`. They are float64."""
    tables = {"tied": model.params["body"]["tokens"]}
    if not model.architecture.tie_embeddings:
        tables = {"input": tables["tied"], "output": model.params["output"]}
    size = model.tokenizer.size
    return {name: np.asarray(t["embedding"], np.float64)[:size] for name, t in tables.items()}


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Each row scaled to length 1. A row of zeros is left as it is."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def ordinary_ids(model: Model) -> np.ndarray:
    """The tokens that are not special."""
    return np.setdiff1d(np.arange(model.tokenizer.size), model.tokenizer.special_ids)


class Activations(TypedDict):
    ids: list[int]
    tokens: list[str]
    hidden_states: np.ndarray
    attention: NotRequired[np.ndarray]
    logits: NotRequired[np.ndarray]
    sites: NotRequired[dict[str, np.ndarray]]


def activations(
    model: ModelLike,
    sentences: Sentences,
    *,
    attention: bool = False,
    logits: bool = False,
    sites: Sequence[str] = (),
) -> list[Activations]:
    """For each sentence: `ids` and `tokens` [T], with the start and end tokens, and NumPy arrays.

    `hidden_states` is [layers + 1, T, D]: the embeddings, then each block's output, before any
    final LayerNorm. On request, `attention` is [layers, heads, T, T] and `logits` is [T, V].

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        sentences: A list, a Series or a DataFrame.
        attention: Whether to give the attention weights.
        logits: Whether to give the logits.
        sites: Those of `intervene` to give under `sites`, after any edit. Each is [layers, T, D],
            and `heads` is [layers, T, heads, head width]. Of a T5, only the encoder is run.
    """
    sentences = sentence_list(sentences)
    model = load_model(model)
    if logits and model.objective.writes_text:
        raise UserError("Of a T5, activations reads the encoder, which has no logits.")
    sites = (sites,) if isinstance(sites, str) else tuple(sites)
    in_body = [name for name in site_shapes(model) if "." not in name and name != "features"]
    for site in sites:
        require_choice("A site to read", site, in_body)
    sequences = encode_sentences(model, sentences)
    if too_long := count_past_training(model, sequences):
        message = "%d sentences reach untrained positions: the model was trained on %d tokens."
        log.warning(message, too_long, model.trained_length)
    all_ids = [sequence.tokens.tolist() for sequence in sequences]
    rows = enumerate({"tokens": ids} for ids in all_ids)
    entries = {}
    for index, arrays in map_rows(_forward, model, rows, attention, logits, sites):
        ids, length = all_ids[index], len(all_ids[index])
        entry = entries[index] = Activations(
            ids=ids,
            tokens=list(map(model.tokenizer.piece, ids)),
            hidden_states=arrays["hidden_states"][:, :length].copy(),
        )
        if attention:
            entry["attention"] = arrays["attention"][:, :, :length, :length].copy()
        if logits:
            entry["logits"] = arrays["logits"][:length].copy()
        if sites:
            entry["sites"] = {site: arrays["sites"][site][:, :length].copy() for site in sites}
    return [entries[index] for index in range(len(all_ids))]


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5))
def _forward(
    architecture: Architecture,
    params: Params,
    rows: Rows,
    attention: bool,
    logits: bool,
    sites: Sequence[str],
) -> dict[str, Any]:
    recorded = {}
    for site in sites:
        record, recorded[site] = recorder(site)
        params = with_edits(params, record)
    network = bind(architecture, params)
    outputs = network.body(rows, observe=(lambda heads: heads.weights) if attention else None)
    arrays: dict[str, Any] = {"hidden_states": jnp.stack(outputs.layers, 1)}
    arrays["sites"] = {site: jnp.stack([*x.values()], 1) for site, x in recorded.items()}
    if attention:
        arrays["attention"] = jnp.stack(outputs.observed, 1)
    if logits:
        arrays["logits"] = network.logits(outputs.final)
    return arrays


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
    text = Text(model, data, limit, encoding)
    yield from (states for _, states in numbered_states(model, text, attention))
    text.trees_summary()


def numbered_states(
    model: Model, text: Text, attention: bool = False
) -> Iterator[tuple[int, WordStates]]:
    """Each with its place among the sentences that have a tree and fit the model."""
    rows = text.trees(model)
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

    def observe(heads: Heads) -> jax.Array:
        return word_attention(heads.weights, word_ids, words)

    outputs = bind(architecture, params).body(rows, observe=observe if attention else None)
    member = word_membership(word_ids, words)
    shares = member / jnp.maximum(member.sum(axis=1, keepdims=True), 1)
    hidden = jnp.einsum("btw,bltd->blwd", shares, jnp.stack(outputs.layers, 1))
    return hidden, jnp.stack(outputs.observed, 1) if attention else None


def sentence_vectors(model: Model, text: Text, pooling: str, distinct: bool) -> np.ndarray:
    """[blocks, sentences, D]. A sentence that comes in parts gets the mean of their vectors."""
    require_choice("pooling", pooling, ("cls", "mean"))
    parts: dict[int, list[Framed]] = collections.defaultdict(list)
    for place, sequence in text.sequences(model):
        parts[place.number].append(sequence)
    if len(parts) < text.counts["sentences"] and not distinct:
        raise UserError(f"{model.name} finds no tokens in a sentence of {text.name}. Remove it.")
    sentences = list(parts.values())
    if distinct:
        keys = (b"".join(part.tokens.tobytes() for part in sentence) for sentence in sentences)
        sentences = list(dict(zip(keys, sentences, strict=True)).values())
    vectors = np.zeros((model.architecture.layers, len(sentences), model.architecture.width))
    reads_last = model.objective.causal or not model.objective.starts_text
    if pooling == "cls" and not reads_last and not model.objective.frame(model.tokenizer)[0]:
        raise UserError(f"The tokenizer of {model.name} adds no start token. Set pooling to mean.")
    rows = (
        (index, part._asdict() | {"at": len(part.tokens) - 1 if reads_last else 0})
        for index, sentence in enumerate(sentences)
        for part in sentence
    )
    for index, pooled in map_rows(_pooled, model, rows, pooling):
        vectors[:, index] += pooled / len(sentences[index])
    return vectors


@functools.partial(jax.jit, static_argnums=(0, 3))
def _pooled(architecture: Architecture, params: Params, rows: Rows, pooling: str) -> jax.Array:
    """[B, blocks, D]"""
    states = jnp.stack(bind(architecture, params).body(rows).layers[1:], axis=2)
    if pooling == "cls":
        return take_positions(states, rows["at"][:, None])[:, 0]
    return states.mean(axis=1, where=(rows["word_ids"] >= 0)[..., None, None])
