"""The attention probe (Clark et al., 2019; Chen et al., 2024): which heads point at parents?

Shape letters: G groups of sentences, L layers, H heads.
"""

import collections
import dataclasses
import functools
import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.corpus.sentence import ROOT, Sentence, Word, is_punctuation, tree_scheme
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
from syntaxjax.probes.sentence_groups import GROUPS, folds_of, noise_of_mean, noise_of_share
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

#: By relation, [G, ...] what each candidate gets right: each head, or each offset.
Credits = Mapping[str, np.ndarray]


class Arc(NamedTuple):
    tree: NumberedTree
    relation: str
    offset: int  # from the word to its parent; 0 for a root
    credit: np.ndarray  # [directions, L, H]; see `credit_of_heads`


@dataclasses.dataclass
class Tally:
    """By relation and group: scored words, and the credit of each head and of each offset."""

    words: dict[str, np.ndarray]  # [G]
    heads: dict[str, np.ndarray]  # [G, directions, L, H]
    offsets: dict[str, np.ndarray]  # [G, offsets]
    read: DataSummary = dataclasses.field(default_factory=dict)

    @property
    def all_words(self) -> np.ndarray:
        """[G]"""
        return total_of(self.words)

    def commonest_first(self) -> list[str]:
        return sorted(self.words, key=lambda relation: (-self.words[relation].sum(), relation))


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
    Each fifth of the sentences is scored with the heads that are best on the other four.
    `in_sample_uas` chooses them on the scored sentences, as the papers do, and so is too high.
    Read `uas` against `offset_floor`, which needs no model and is chosen in the same way.
    `symmetric` takes the larger of the two directions' weights, and `continuous` averages the
    weight on the true arc; its floor is the untrained model.

    Args:
        select_on: Choose the heads on these trees (of a dataset, its training part), in place of
            cross-validation.
        variant: `standard`, `dependent_to_parent`, `symmetric` or `continuous`.
        all_words: Score roots and punctuation too.
    """
    require_choice("variant", variant, VARIANTS)
    model = load_model(model)
    text = Text(model, data, limit, encoding)
    other = text.separate(select_on, limit, "--select_on") if is_named(select_on) else None

    def measure(model: Model) -> Result:
        scored = tally_of(model, text, variant, all_words)
        selection = tally_of(model, other, variant, all_words) if other else None
        schemes = {tally.read["tree_scheme"] for tally in (scored, selection) if tally}
        if schemes == {"UD", "ClearNLP"}:
            raise UserError(
                "--data and --select_on have UD and ClearNLP trees, which give words other "
                "parents. Select on trees of the same scheme, or drop --select_on."
            )
        if len(schemes) > 1:
            log.warning("--data and --select_on may have trees of different schemes.")
        values, relations = summarise(scored, selection, variant)
        if np.isnan(values["uas"]):
            log.warning("%s has too few different sentences to choose heads on others.", text.name)
        values |= {"variant": variant, "all_words": all_words, **scored.read}
        if selection:
            values["selected_on"] = selection.read
        return values | {"relations": relations}

    return controlled(model, measure, control or variant == "continuous", "uas", "in_sample_uas")


def summarise(
    scored: Tally, selection: Tally | None, variant: str
) -> tuple[Result, dict[str, Result]]:
    """The overall figures, and each relation's. Without a `selection`, they are cross-validated."""
    chooser, words = selection or scored, scored.all_words
    has_offsets = variant != "continuous"  # a weight cannot be read against hit rates

    def held_out(credits: Credits, to_select_on: Credits, counts: Credits) -> Credits:
        if selection:
            return credit_of_best(credits, to_select_on)
        return cross_validated(credits, counts)

    def named(head: tuple[int, ...]) -> dict[str, int | str]:
        return {"layer": head[1], "head": head[2], "direction": VARIANTS[variant][head[0]]}

    right = {
        "uas": held_out(scored.heads, chooser.heads, scored.words),
        "in_sample_uas": credit_of_best(scored.heads, scored.heads),
    }
    if has_offsets:
        right["offset_floor"] = held_out(scored.offsets, chooser.offsets, scored.words)
        right["in_sample_offset_floor"] = credit_of_best(scored.offsets, scored.offsets)
    relations: dict[str, Result] = {}
    for relation in scored.commonest_first():
        count = scored.words[relation].sum()
        row = {key: credit[relation].sum() / count for key, credit in right.items()}
        relations[relation] = {"words": count, **row, **named(best(chooser.heads, relation))}
        if has_offsets:
            relations[relation]["offset"] = OFFSETS[best(chooser.offsets, relation)[0]]

    shares = {key: total_of(credit).sum() / words.sum() for key, credit in right.items()}
    overall: Result = {"uas": shares["uas"], "interval": None, "jackknife": []}
    if np.isfinite(shares["uas"]):
        overall |= (noise_of_share if has_offsets else noise_of_mean)(total_of(right["uas"]), words)
    overall |= shares
    if has_offsets:
        next_word = total_of(scored.offsets)[:, OFFSETS.index(1)]
        overall["next_word_floor"] = next_word.sum() / words.sum()
    pooled, pooled_chooser = {"": total_of(scored.heads)}, {"": total_of(chooser.heads)}
    best_head = {
        "uas": held_out(pooled, pooled_chooser, {"": words})[""].sum() / words.sum(),
        "in_sample_uas": credit_of_best(pooled, pooled)[""].sum() / words.sum(),
        **named(best(pooled_chooser, "")),
    }
    return overall | {"words": words.sum(), "best_head": best_head}, relations


def total_of(by_relation: Credits) -> np.ndarray:
    return functools.reduce(np.add, by_relation.values())


def best(credits: Credits, relation: str) -> tuple[int, ...]:
    """The first of the best candidates. A relation that was never met gets the best overall."""
    credit = (credits[relation] if relation in credits else total_of(credits)).sum(axis=0)
    return tuple(map(int, np.unravel_index(np.argmax(credit), credit.shape)))


def credit_of_best(scored: Credits, chooser: Credits) -> Credits:
    """By relation, [G] the credit of the candidate that is best in `chooser`."""
    return {name: np.moveaxis(scored[name], 0, -1)[best(chooser, name)] for name in scored}


def in_groups(credits: Credits, words: Credits, is_kept: np.ndarray) -> Credits:
    """Some groups as one, with the relations that occur in them."""
    names = (name for name in credits if words[name][is_kept].any())
    return {name: credits[name][is_kept].sum(axis=0, keepdims=True) for name in names}


def cross_validated(credits: Credits, words: Credits) -> Credits:
    """By relation, [G] the credit of the candidate that is best in the other folds."""
    folds = folds_of(total_of(words))
    held_out = {relation: np.full(len(folds), np.nan) for relation in credits}
    for fold in np.unique(folds):
        if others := in_groups(credits, words, folds != fold):
            for relation, credit in credit_of_best(credits, others).items():
                held_out[relation][folds == fold] = credit[folds == fold]
    return held_out


def group_of(sentence: Sentence) -> int:
    """It follows from the words, so that a repeated sentence never chooses heads for itself."""
    return zlib.crc32(" ".join(word.form for word in sentence.words).encode()) % GROUPS


def is_scored(word: Word, all_words: bool = False) -> bool:
    return word.head >= 0 and (all_words or (word.head != ROOT and not is_punctuation(word)))


def scored_arcs(
    model: Model,
    trees: Iterable[tuple[NumberedTree, ModelInput]],
    variant: str,
    all_words: bool = False,
) -> Iterator[Arc]:
    for tree, credit in map_rows(credit_of_heads, model, trees, variant):
        for index, word in enumerate(tree.sentence.words):
            if is_scored(word, all_words):
                offset = 0 if word.head == ROOT else word.head - 1 - index
                yield Arc(tree, word.relation.lower(), offset, credit[index].astype(np.float64))


def tally_of(model: Model, text: Text, variant: str, all_words: bool) -> Tally:
    tally, group, last = Tally({}, {}, {}), 0, None
    for tree, relation, offset, credit in scored_arcs(model, text.trees(model), variant, all_words):
        if tree is not last:
            group, last = group_of(tree.sentence), tree
        if relation not in tally.words:
            tally.words[relation] = np.zeros(GROUPS, int)
            tally.heads[relation] = np.zeros((GROUPS, *credit.shape))
            tally.offsets[relation] = np.zeros((GROUPS, len(OFFSETS)))
        tally.words[relation][group] += 1
        tally.heads[relation][group] += credit
        tally.offsets[relation][group] += np.equal(OFFSETS, offset)
    counts = collections.Counter({name: int(words.sum()) for name, words in tally.words.items()})
    tally.read = text.trees_summary() | {"tree_scheme": tree_scheme(counts)}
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
    better = {"uas": "higher"}
    comparable = ("words",)
    rank = 20
    version = 2
