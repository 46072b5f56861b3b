"""What a fine-tuned prefix says, and whether the look-up heads still read it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.source_target import SourceTargetRows, pairs_of, shown
from syntaxjax.eval_data.tables import RowSource, summarise
from syntaxjax.inference.generation import require_fits, rule_space
from syntaxjax.inference.hidden_states import unit_rows
from syntaxjax.inference.interventions import note_on_weights
from syntaxjax.models.encoder_decoder import bind_t5
from syntaxjax.probes.base import Probe, with_help
from syntaxjax.probes.results import Result, result, seeded
from syntaxjax.probes.step.head_masking import HeadMasker
from syntaxjax.probes.step.lookup_heads import discover, heads_by_relation
from syntaxjax.probes.step.step_accuracy import STEP_HELP, held_out_examples
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.packing import pair_example
from syntaxjax.step.transformations import Rules, RuleSpace, read_rules


def _tuned(model: ModelLike) -> Model:
    model = load_model(model)
    if not (model.t5.tuned_prefix and model.t5.relations):
        raise UserError(
            f"{model.name} is not a fine-tuned STEP model. Name a seed's `model` folder from "
            "`syntaxjax finetune`."
        )
    return model


def _true_rules(model: Model, rules: str | Rules | None) -> dict[str, str]:
    chosen = read_rules(rules or model.step_facts.get("finetuned", {}).get("rules") or {})
    RuleSpace(model.t5.relations).prefix(chosen)  # refuses an unknown relation
    return chosen


@with_help(STEP_HELP)
def read_prefix(model: ModelLike, *, rules: str | Rules | None = None) -> Result:
    """Each tuned vector as the pre-trained rule with the highest cosine to it.

    The set of these, without fillers, is scored against `rules` or those of a synthetic task.
    """
    model = _tuned(model)
    space, true = RuleSpace(model.t5.relations), set(_true_rules(model, rules).items())
    network = bind_t5(model.t5, model.params)
    tuned = unit_rows(np.asarray(network.prefix.embedding[...], np.float64))
    cosines = tuned @ unit_rows(np.asarray(network.rules(), np.float64)).T
    nearest = [space.rule_of(slot) for slot in cosines.argmax(axis=1).tolist()]
    read = {rule for rule in nearest if rule[0]}
    values: Result = {"rules": ",".join(map("=".join, sorted(read)))}
    if true:
        shared = len(read & true)
        values["true_rules"] = ",".join(map("=".join, sorted(true)))
        values |= {"precision": shared / max(1, len(read)), "recall": shared / len(true)}
        values["f1"] = 2 * shared / (len(read) + len(true))
    values["vectors"] = [
        {"relation": relation or "(filler)", "operation": operation, "cosine": cosine}
        for (relation, operation), cosine in zip(nearest, cosines.max(axis=1), strict=True)
    ]
    return result(model, values | note_on_weights(model))


@with_help(STEP_HELP)
def prefix_masking(
    model: ModelLike,
    data: SourceTargetRows,
    *,
    heads_from: ModelLike,
    trees: TextData | None = None,
    rules: str | Rules | None = None,
    limit: int | None = None,
    min_count: int = 1,
    min_share: float = 0.0,
    draws: int = 20,
    whole_head: bool = False,
    pad_prefix: bool = False,
    seed: int = 0,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Result:
    """Exact match on the source-target file `data` with look-up heads masked on the tuned prefix.

    The heads are found on `heads_from`, the model before fine-tuning, with its dev examples or
    `trees`. Masked are those of the relations in `rules` or in a synthetic task's, or else all.

    Args:
        data: Sources and targets.
        heads_from: The model before fine-tuning.
        trees: Trees to find the heads on; by default that run's dev examples.
        columns: The source's and the target's column, if they have unusual names.
    """
    require_positive(limit=limit, draws=draws)
    model, before, generator = _tuned(model), load_model(heads_from), seeded(seed)
    space = dataclasses.replace(rule_space(before), padded=pad_prefix)
    tables = [t5.params["rules"]["relations"]["embedding"] for t5 in (model, before)]
    if not np.array_equal(*tables):
        raise UserError(f"{model.name} was not fine-tuned from {before.name}.")
    table, examples = RowSource(data, encoding), []
    pairs = pairs_of(table, columns)
    read = summarise([table], {"rows": len(pairs)}, shown(pairs[0]))
    for pair in pairs[:limit]:
        examples.append(pair_example(model.tokenizer, pair, model.t5.tuned_prefix))
        require_fits(model, examples[-1], pair.place)
    maker, dev, _ = held_out_examples(before, trees, None, None, encoding)
    maker = dataclasses.replace(maker, space=space)
    by_relation = heads_by_relation(discover(before, maker, dev, min_count, min_share))
    relations = sorted(_true_rules(model, rules) or by_relation)
    heads = {head for name in relations for head in by_relation.get(name, ())}
    if not heads:
        raise UserError(f"{before.name} has no look-up heads for this task, so none can be masked.")
    others = set().union(*by_relation.values()) - heads
    masker = HeadMasker(model, examples, whole_head)
    scores = masker.compare(examples, heads, others, draws, generator)
    return result(model, {"data": table.name, **scores, "relations": relations, "read": read})


class PrefixMasking(Probe):
    """What masking look-up heads costs a fine-tuned STEP model."""

    name = "prefix_masking"
    measure = staticmethod(prefix_masking)
    commands = ("eval",)
    in_every_study = False


class ReadPrefix(Probe):
    """A tuned prefix, read back as rules."""

    name = "read_prefix"
    measure = staticmethod(read_prefix)
    commands = ("eval",)
    in_every_study = False
