"""Encoder heads through which a word finds the rule for its own relation."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.batches import map_rows, with_progress
from syntaxjax.inference.generation import rule_space
from syntaxjax.models.architecture import Params
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture, bind_t5
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.base import Probe, with_help
from syntaxjax.probes.plots import ArmResults, Plot, head_map
from syntaxjax.probes.results import Result, result, seeded
from syntaxjax.probes.step.head_masking import Head, HeadMasker, MaskingScores
from syntaxjax.probes.step.step_accuracy import STEP_HELP, held_out_examples, sentence_numbers
from syntaxjax.probes.table_formats import Cell, Table
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.examples import ExampleMaker, TreeExample
from syntaxjax.step.packing import Example
from syntaxjax.step.transformations import OPERATION_NAMES

_LEAST_WEIGHT, _MOST_PIECES = 0.5, 60
_END, _TOKEN = " end", " token"  # no relation starts with a space


class LookupHead(TypedDict):
    relation: str
    layer: int
    head: int
    count: int  # of confident queries that land on the relation's rule
    in_sample_share: float  # of all its confident queries, in the examples that it was found on


@with_help(STEP_HELP)
def lookup_heads(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    min_count: int = 1,
    min_share: float = 0.0,
    draws: int = 20,
    whole_head: bool = False,
    pad_prefix: bool = False,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Finds each relation's look-up heads, and masks them on examples with that one rule.

    They are found on the run's dev examples, and their `share` and the masking are measured on its
    test sentences. Of `data`, every second sentence serves for each, and none for both. `draws=0`
    skips the masking. Prefixes are unpadded, as in the paper, unless `pad_prefix`.
    """
    if draws < 0:
        raise UserError(f"draws is {draws}, but must not be negative.")
    model, generator = load_model(model), seeded(seed)
    space = dataclasses.replace(rule_space(model), padded=pad_prefix)
    maker, examples, summary = held_out_examples(model, data, None, limit, encoding)
    maker = dataclasses.replace(maker, space=space)
    if is_named(data):
        numbered = list(zip(sentence_numbers(examples), examples, strict=True))
        examples, others = ([tree for n, tree in numbered if n % 2 == half] for half in (0, 1))
    else:
        test = held_out_examples(model, None, "test", limit, encoding)[1]
        numbers = sentence_numbers([*examples, *test])
        in_dev = set(numbers[: len(examples)])
        numbered = list(zip(numbers[len(examples) :], test, strict=True))
        others = [tree for n, tree in numbered if n not in in_dev]
    found = discover(model, maker, examples, min_count, min_share)
    landings, discovered = _landings(model, maker, others) if found and others else {}, []
    for row in found:
        seen = landings.get((row["relation"], row["layer"], row["head"]))
        discovered.append({**row, "share": seen[row["relation"]] / seen.total() if seen else None})
    by_relation = heads_by_relation(found)
    every = {head for heads in by_relation.values() for head in heads}
    values = {"lookup_heads": len(every), "encoder_heads": model.t5.layers * model.t5.heads}
    if not draws:
        return result(model, {**values, **summary, "heads": discovered})

    relations = [name for name in by_relation if name != "root"]  # its rule does nothing
    sets = {name: [*_one_rule_examples(maker, others, name, generator)] for name in relations}
    masking = {}
    if sample := [example for name in relations for example in sets[name]]:
        masker = HeadMasker(model, sample, whole_head)
        for name in with_progress([name for name in relations if sets[name]], "relations"):
            heads = by_relation[name]
            masking[name] = masker.compare(sets[name], heads, every - heads, draws, generator)
    scores = {"mean_loss": _losses(masking.values()), "masking": masking, "heads": discovered}
    return result(model, {**values, **summary, **scores})


def _losses(rows: Collection[MaskingScores]) -> dict[str, dict[str, float | None]]:
    """The fall in accuracy under each mask, over the relations for which it is defined."""
    losses = {}
    for mask in ("masked", "random_heads", "other_lookup_heads"):
        falls = [row["unmasked"] - score for row in rows if (score := row[mask]) is not None]
        losses[mask] = {"loss": float(np.mean(falls)) if falls else None, "relations": len(falls)}
    return losses


def heads_by_relation(discovered: Sequence[LookupHead]) -> dict[str, set[Head]]:
    heads = collections.defaultdict(set)
    for row in discovered:
        heads[row["relation"]].add((row["layer"], row["head"]))
    return dict(heads)


def discover(
    model: Model,
    maker: ExampleMaker,
    examples: Sequence[TreeExample],
    min_count: int = 1,
    min_share: float = 0.0,
) -> list[LookupHead]:
    """Heads whose confident attention from words of a relation lands most often on its rule."""
    require_positive(min_count=min_count)
    if not 0 <= min_share <= 1:
        raise UserError(f"min_share is {min_share}, but must be from 0 to 1.")
    discovered: list[LookupHead] = []
    for (relation, layer, head), seen in sorted(_landings(model, maker, examples).items()):
        count, share = seen[relation], seen[relation] / seen.total()
        rival = max((seen[name] for name in seen if name != relation), default=0)
        if count > rival and count >= min_count and share >= min_share:
            discovered.append(
                LookupHead(
                    relation=relation, layer=layer, head=head, count=count, in_sample_share=share
                )
            )
    return discovered


def _landings(
    model: Model, maker: ExampleMaker, examples: Sequence[TreeExample]
) -> dict[tuple[str, int, int], collections.Counter[str]]:
    """By a word's relation, the layer and the head: on what its confident attention lands."""
    counts: dict[tuple[str, int, int], collections.Counter[str]]
    counts = collections.defaultdict(collections.Counter)
    prefixed = [tree.example._replace(prefix=maker.space.prefix(tree.rules)) for tree in examples]
    rows = enumerate(example.encoder_row() for example in prefixed)
    for index, (keys_TLH, weights_TLH) in map_rows(_most_attended, model, rows):
        example = prefixed[index]
        classes = [maker.space.rule_of(slot)[0] for slot in example.prefix]
        classes += [*[_TOKEN] * (len(example.source) - 1), _END]
        pieces = ((p, w.relation) for w in examples[index].words for p in maker.pieces(w.form))
        for query, (piece, relation) in enumerate(pieces, len(example.prefix)):
            if model.tokenizer.piece(piece).strip("▁Ġ"):
                for layer, head in np.argwhere(weights_TLH[query] >= _LEAST_WEIGHT).tolist():
                    counts[relation, layer, head][classes[keys_TLH[query, layer, head]]] += 1
    return counts


@functools.partial(jax.jit, static_argnums=0)
def _most_attended(
    architecture: Seq2SeqArchitecture, params: Params, rows: Rows
) -> tuple[jax.Array, jax.Array]:
    """Each query's key and its weight, as [B, T, layers, H]."""
    network = bind_t5(architecture, params)
    layers = network.encode(
        rows, observe=lambda h: (h.weights.argmax(-1).mT, h.weights.max(-1).mT)
    ).observed
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=2), *layers)


def _one_rule_examples(
    maker: ExampleMaker, trees: Sequence[TreeExample], relation: str, generator: np.random.Generator
) -> Iterator[Example]:
    for words in dict.fromkeys(tuple(tree.words) for tree in trees):
        if any(word.relation == relation for word in words):
            made = maker.make(words, {relation: str(generator.choice(OPERATION_NAMES[1:]))})
            if not isinstance(made, str) and len(made.example.source) - 1 <= _MOST_PIECES:
                yield made.example


class LookupHeads(Probe):
    """The heads that find a word's rule, and what masking them costs."""

    name = "lookup_heads"
    measure = staticmethod(lookup_heads)
    needs = ("treebank",)
    commands = ("eval",)
    reads_training_part = True
    rank = 80
    version = 2
    section = "STEP's look-up heads"

    def suits(self, run_config: Mapping[str, Any], writes_text: bool) -> bool:
        return writes_text and run_config["step.objective"] == "transform"

    def study_options(self, limit: int | None) -> dict[str, int | None]:
        return {"limit": limit, "draws": 0}

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot | Table]:
        rows: list[list[Cell]] = []
        for arm in arms:
            first, shape = arm.first, (arm.architecture["layers"], arm.architecture["heads"])
            relations: dict[str, np.ndarray] = {}
            for head in first["heads"]:
                shares = relations.setdefault(head["relation"], np.zeros(shape))
                shares[head["layer"], head["head"]] = head["share"] or 0
                keys = "relation", "layer", "head", "count", "share"
                rows.append([arm.name, *(head[key] for key in keys)])
            if not relations:
                rows.append([arm.name, "none found", None, None, None, None])
                continue
            caption = (
                f"{arm.first_run}: {first['lookup_heads']} of {first['encoder_heads']} encoder "
                "heads attend from a word to the rule for its relation."
            )
            axes = head_map(arm, relations, "Confident attention on the rule (%)")
            yield Plot(f"lookup_heads_{arm.file_name}", caption, axes)
        caption = "Look-up heads: the words that each was found by, and its share on others."
        columns = ["Arm", "Relation", "Layer", "Head", "Words", "Share"]
        yield Table("lookup_heads", caption, columns, rows)
