"""What a fine-tuned prefix says, and whether the look-up heads still read it."""

import dataclasses

import numpy as np

from syntaxjax.corpus import files
from syntaxjax.corpus.source_target import read_pairs
from syntaxjax.errors import UserError, require_positive
from syntaxjax.probes.generation import require_fits, rule_space
from syntaxjax.probes.head_masking import HeadMasker
from syntaxjax.probes.lookup_heads import discover, heads_by_relation
from syntaxjax.probes.results import Result, result, seeded
from syntaxjax.probes.step_accuracy import held_out_examples
from syntaxjax.runs.models import Model, ModelLike, load_model
from syntaxjax.seq2seq.model import T5
from syntaxjax.seq2seq.packing import pair_example
from syntaxjax.seq2seq.rules import Rules, RuleSpace
from syntaxjax.seq2seq.transformations import read_rules
from syntaxjax.storage import PathLike, local_path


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


def read_prefix(model: ModelLike, *, rules: str | Rules | None = None) -> Result:
    """Each tuned vector as the pre-trained rule with the highest cosine to it.

    The set of these, without fillers, is scored against `rules` or those of a synthetic task.
    """
    model = _tuned(model)
    space, true = RuleSpace(model.t5.relations), set(_true_rules(model, rules).items())
    network = T5.bind(model.t5, model.params)
    tuned, known = (
        np.asarray(vectors, np.float64) / np.linalg.norm(vectors, axis=1, keepdims=True)
        for vectors in (network.prefix.embedding[...], network.rules())
    )
    cosines = tuned @ known.T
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
    return result(model, values)


def prefix_masking(
    model: ModelLike,
    data: PathLike,
    *,
    heads_from: ModelLike,
    trees: files.Paths | None = None,
    rules: str | Rules | None = None,
    limit: int | None = None,
    min_count: int = 1,
    min_share: float = 0.0,
    draws: int = 20,
    whole_head: bool = False,
    pad_prefix: bool = False,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Exact match on the source-target file `data` with look-up heads masked on the tuned prefix.

    The heads are found on `heads_from`, the model before fine-tuning, with its dev examples or
    `trees`. Masked are those of the relations in `rules` or in a synthetic task's, or else all.
    """
    require_positive(limit=limit, draws=draws)
    model, before, generator = _tuned(model), load_model(heads_from), seeded(seed)
    space = dataclasses.replace(rule_space(before), padded=pad_prefix)
    tables = [each.params["rules"]["relations"]["embedding"] for each in (model, before)]
    if not np.array_equal(*tables):
        raise UserError(f"{model.name} was not fine-tuned from {before.name}.")
    examples = []
    for pair in read_pairs(local_path(data), encoding=encoding)[:limit]:
        examples.append(pair_example(model.tokenizer, pair, model.t5.tuned_prefix))
        require_fits(model, examples[-1], pair.place)
    maker, dev, _ = held_out_examples(before, trees, None, None, encoding)
    found = discover(before, dataclasses.replace(maker, space=space), dev, min_count, min_share)
    by_relation = heads_by_relation(found)
    relations = sorted(_true_rules(model, rules) or by_relation)
    heads = {head for name in relations for head in by_relation.get(name, ())}
    if not heads:
        raise UserError(f"{before.name} has no look-up heads for this task, so none can be masked.")
    others = set().union(*by_relation.values()) - heads
    scores = HeadMasker(model, examples, whole_head).compare(
        examples, heads, others, draws, generator
    )
    return result(model, {"data": str(data), **scores, "relations": relations})
