"""The attention probe (Clark et al., 2019; Chen et al., 2024): which heads point at parents?"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.corpus.sentence import ROOT, Word, is_punctuation, tree_scheme
from syntaxjax.errors import UserError, require_choice
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import DataSummary, NumberedTree, Text
from syntaxjax.losses.attention_penalty import word_attention
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention import Heads
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import ModelInput
from syntaxjax.probes.base import TREE_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, controlled
from syntaxjax.runs.loading import Model, ModelLike, load_model

log = logging.getLogger(__name__)

#: Each variant's directions, in the order that breaks ties.
VARIANTS = {
    "standard": ("dependent_to_parent", "parent_to_dependent"),
    "dependent_to_parent": ("dependent_to_parent",),
    "symmetric": ("symmetric",),
    "continuous": ("dependent_to_parent", "parent_to_dependent"),
}
OFFSETS = (-3, -2, -1, 1, 2, 3)


class Arc(NamedTuple):
    sentence: int
    relation: str
    offset: int  # from the word to its parent; 0 for a root
    credit: np.ndarray  # [directions, L, H]; see `credit_of_heads`


@dataclasses.dataclass
class Tally:
    """By relation: scored words, and the credit of each head and of each offset."""

    words: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    heads: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [directions, L, H]
    offsets: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [offsets]
    read: DataSummary = dataclasses.field(default_factory=dict)


@with_help(TREE_HELP)
def attention_uas(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    select_on: TextData | None = None,
    variant: str = "standard",
    all_words: bool = False,
    control: bool = False,
    encoding: str = "utf-8",
) -> Result:
    """The share of words whose parent is named by the best head for their relation.

    A head names the word that a word attends to most, or the word that attends to it most.
    Heads are chosen on `data` itself, or on `select_on` (of a dataset, its training part).
    Read the result against `offset_floor`, which needs no model.
    `symmetric` takes the larger of the two directions' weights, and `continuous` averages the
    weight on the true arc; its floor is the untrained model.

    Args:
        select_on: Choose the heads on these trees (of a dataset, its training part); by default on
            the scored ones.
        variant: `standard`, `dependent_to_parent`, `symmetric` or `continuous`.
        all_words: Score roots and punctuation too.
    """
    require_choice("variant", variant, VARIANTS)
    model = load_model(model)
    text = Text(model, data, limit, encoding)
    other = text.separate(select_on, limit, "--select_on") if is_named(select_on) else None

    def measure(model: Model) -> Result:
        scored = tally_of(model, text, variant, all_words)
        selection = tally_of(model, other, variant, all_words) if other else scored
        if scored.read["tree_scheme"] != selection.read["tree_scheme"]:
            log.warning("--data and --select_on have trees of different schemes.")
        values, relations = summarise(scored, selection, VARIANTS[variant])
        if variant == "continuous":  # a weight cannot be read against hit rates
            for table in (values, *relations.values()):
                for key in ("offset_floor", "next_word_floor", "offset"):
                    table.pop(key, None)
        values |= {"variant": variant, "all_words": all_words, **scored.read}
        if other:
            values["selected_on"] = selection.read
        return values | {"relations": relations}

    return controlled(model, measure, control or variant == "continuous", "uas")


def summarise(
    scored: Tally, selection: Tally, directions: tuple[str, ...]
) -> tuple[Result, dict[str, dict[str, float | str]]]:
    """The overall figures, and each relation's."""
    total = scored.words.total()

    def best(table: Mapping[str, np.ndarray], relation: str | None = None) -> tuple[int, ...]:
        """The first of the best. A relation that selection never met gets the best overall."""
        overall = np.sum(list(table.values()), axis=0)
        credit = overall if relation is None else table.get(relation, overall)
        return tuple(map(int, np.unravel_index(np.argmax(credit), credit.shape)))

    def named(head: tuple[int, ...]) -> dict[str, int | str]:
        return {"layer": head[1], "head": head[2], "direction": directions[head[0]]}

    relations, correct, by_offset = {}, 0.0, 0.0
    for relation, words in sorted(scored.words.items(), key=lambda item: (-item[1], item[0])):
        head, offset = best(selection.heads, relation), best(selection.offsets, relation)
        correct += scored.heads[relation][head]
        by_offset += scored.offsets[relation][offset]
        relations[relation] = {
            "words": words,
            "uas": scored.heads[relation][head] / words,
            **named(head),
            "offset_floor": scored.offsets[relation][offset] / words,
            "offset": OFFSETS[offset[0]],
        }
    single = best(selection.heads)
    overall = {
        "uas": correct / total,
        "offset_floor": by_offset / total,
        "next_word_floor": sum(hits[OFFSETS.index(1)] for hits in scored.offsets.values()) / total,
        "words": total,
        "best_head": {"uas": sum(c[single] for c in scored.heads.values()) / total} | named(single),
    }
    return overall, relations


def is_scored(word: Word, all_words: bool = False) -> bool:
    return word.head >= 0 and (all_words or (word.head != ROOT and not is_punctuation(word)))


def scored_arcs(
    model: Model,
    trees: Iterable[tuple[NumberedTree, ModelInput]],
    variant: str,
    all_words: bool = False,
) -> Iterator[Arc]:
    for (number, sentence), credit in map_rows(credit_of_heads, model, trees, variant):
        for index, word in enumerate(sentence.words):
            if is_scored(word, all_words):
                offset = 0 if word.head == ROOT else word.head - 1 - index
                yield Arc(number, word.relation.lower(), offset, credit[index].astype(np.float64))


def tally_of(model: Model, text: Text, variant: str, all_words: bool) -> Tally:
    tally = Tally()
    for _, relation, offset, credit in scored_arcs(model, text.trees(model), variant, all_words):
        tally.words[relation] += 1
        tally.heads[relation] = tally.heads.get(relation, 0) + credit
        tally.offsets[relation] = tally.offsets.get(relation, 0) + np.equal(OFFSETS, offset)
    tally.read = text.trees_summary() | {"tree_scheme": tree_scheme(tally.words)}
    if not tally.words:
        raise UserError(f"The sentences of {text.name} have no arcs to score.")
    return tally


@functools.partial(jax.jit, static_argnums=(0, 3))
def credit_of_heads(
    architecture: Architecture, params: Params, rows: Rows, variant: str
) -> jax.Array:
    """[B, W, directions, L, H]: 1 where the head names the word's parent, or its weight on it."""
    words = rows["tokens"].shape[1]
    parent_B1W = rows["parents"][:, None, :] - 1
    has_pieces = (rows["word_ids"][:, :, None] == jnp.arange(words)).any(axis=1)
    visible = has_pieces[:, :, None] & has_pieces[:, None, :] & ~jnp.eye(words, dtype=bool)
    visible &= jnp.tri(words, dtype=bool) | (rows["causal"] == 0)[:, None, None]

    def observe(heads: Heads) -> jax.Array:
        between_words = word_attention(heads.weights, rows["word_ids"], words)
        upward = jnp.where(visible[:, None], between_words, -1)
        candidates = {
            "dependent_to_parent": upward,
            "parent_to_dependent": upward.mT,
            "symmetric": jnp.maximum(upward, upward.mT),
        }
        credits = []
        for direction in VARIANTS[variant]:
            attention = candidates[direction]
            on_parent = jnp.where(parent_B1W[..., None] == jnp.arange(words), attention, -1).max(-1)
            hit = (attention.argmax(-1) == parent_B1W) & (on_parent >= 0)
            credits.append(jnp.maximum(on_parent, 0) if variant == "continuous" else hit)
        return jnp.stack(credits, 1)

    observed = bind(architecture, params).body(rows, observe=observe).observed
    return jnp.stack(observed, 2).transpose(0, 4, 1, 2, 3)


class AttentionUas(Probe):
    """How often attention heads point at a word's parent."""

    name = "uas"
    measure = staticmethod(attention_uas)
    needs = ("treebank",)
    headline = Headline(
        key="uas",
        label="Attention UAS (%)",
        scale=100,
        digits=1,
        control="offset_floor",
        control_label="The best fixed offset for each relation",
        onset="structure",
        trials="words",
    )
    comparable = ("words",)
    rank = 20
