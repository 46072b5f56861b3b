"""How well a pre-trained model carries out transformations."""

import collections
from typing import Any

import numpy as np

from syntaxjax.corpus import files
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.probes.generation import decode_examples, rule_space
from syntaxjax.probes.results import Result, result, wilson_interval
from syntaxjax.probes.text import Text
from syntaxjax.runs.models import Model, ModelLike, load_model
from syntaxjax.runs.step_setup import tree_source
from syntaxjax.seq2seq.examples import TREE_OBJECTIVES, ExampleMaker, TreeExample
from syntaxjax.seq2seq.metrics import edit_scores, scored_text
from syntaxjax.seq2seq.packing import Example
from syntaxjax.seq2seq.rules import RuleSpace
from syntaxjax.seq2seq.sources import SPLITS


def step_accuracy(
    model: ModelLike,
    data: files.Paths | None = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    encoding: str = "utf-8",
) -> Result:
    """Greedy exact match and character edit distance, beside two floors.

    One floor gives each example another's prefix, and the other copies the input. The examples
    are a `split` of the model's run (dev, test or easy_dev), or one for each tree of `data`.
    """
    model = load_model(model)
    maker, drawn, summary = held_out_examples(model, data, split, limit, encoding)
    examples = [each.example for each in drawn]
    inputs = {"own prefix": examples}
    if maker.objective != "parse" and len(examples) > 1:
        # Neighbours share a sentence, so the other prefix comes from far away.
        others = examples[len(examples) // 2 :] + examples[: len(examples) // 2]
        inputs["another's prefix"] = list(map(_with_rules_of, examples, others))
    gold = [scored_text(model.tokenizer, each.target) for each in examples]
    scores = {}
    for name, rows in inputs.items():
        outputs = decode_examples(model, rows, maker.max_target + 1)
        texts = [scored_text(model.tokenizer, output.ids) for output in outputs]
        scores[name] = edit_scores(texts, gold) | {"cut": sum(each.cut for each in outputs)}
    scores["copy"] = edit_scores([scored_text(model.tokenizer, e.source) for e in examples], gold)
    share = scores["own prefix"]["exact_match"]
    values = {"exact_match": share, "interval": wilson_interval(share, len(examples))}
    return result(model, values | summary | {"scores": scores})


def _with_rules_of(example: Example, other: Example) -> Example:
    if example.prefix:
        return example._replace(prefix=other.prefix)
    return example._replace(source=[other.source[0], *example.source[1:]])  # Simple STEP's marker


def held_out_examples(
    model: Model, data: files.Paths | None, split: str | None, limit: int | None, encoding: str
) -> tuple[ExampleMaker, list[TreeExample], dict[str, Any]]:
    """With their maker, and what they are."""
    require_positive(limit=limit)
    architecture, run, facts = model.t5, model.run, model.step_facts
    objective = run.config["step"]["objective"] if run else "transform"
    if objective not in TREE_OBJECTIVES:
        raise UserError(f"{model.name} was not trained on trees.")
    if data:
        if split:
            raise UserError("--split is of the run's own dataset. Drop it, or --data.")
        space = rule_space(model) if objective == "transform" else RuleSpace(())
        limits = [facts.get("max_source", 0), facts.get("max_target", 0)]
        if run:
            limits = [run.config["data"][key] for key in ("sequence_length", "target_length")]
        maker = ExampleMaker(model.tokenizer, space, objective, *limits)
        text, generator = Text(model, data, limit, encoding), np.random.default_rng(0)
        drawn = [maker.draw(sentence.words, generator) for _, sentence in text.sentences()]
        examples = [each for each in drawn if not isinstance(each, str)]
        dropped = collections.Counter(each for each in drawn if isinstance(each, str))
        summary = text.summary() | {"dropped": dict(dropped)}
    elif run:
        require_choice("split", split := split or SPLITS[0], SPLITS)
        source = tree_source(run.config, run.dataset(), model.tokenizer, architecture, objective, 1)
        maker, examples = source.maker, source.splits[split][:limit]
        synthetic = " (synthetic)" * run.record["dataset"]["synthetic"]
        summary = {"data": run.config["data"]["path"] + synthetic, "split": split}
    else:
        raise UserError(f"{model.name} has no held-out trees. Name a treebank with --data.")
    if not examples:
        raise UserError(f"There is no example to score: {summary}. Name a treebank with --data.")
    return maker, examples, {"examples": len(examples), **summary}
