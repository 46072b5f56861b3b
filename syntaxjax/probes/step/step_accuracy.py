"""How well a pre-trained model carries out transformations."""

import collections
from collections.abc import Sequence

import numpy as np

from syntaxjax.config.keys import KeyValues
from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.inference.generation import decode_examples, rule_space
from syntaxjax.inference.text import DataSummary, MissingData, Text
from syntaxjax.objectives.step import Step
from syntaxjax.probes.base import TREE_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, result
from syntaxjax.probes.sentence_groups import noise_of_share
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.examples import SPLITS, TREE_OBJECTIVES, ExampleMaker, TreeExample, TreeSource
from syntaxjax.step.metrics import edit_scores, scored_text
from syntaxjax.step.packing import Example
from syntaxjax.step.transformations import RuleSpace

STEP_HELP = TREE_HELP | {
    "limit": "Use the first N examples.",
    "rules": "The task's rules, such as `obj=rev`; by default those of a transformation task.",
    "min_count": "The look-ups that a head must make.",
    "min_share": "The share of its confident attention that they must be.",
    "draws": "How often each control is drawn.",
    "whole_head": "Zero a head at every key, and not only on the prefix.",
    "pad_prefix": "Pad the rules with fillers, as in training.",
}


@with_help(STEP_HELP)
def step_accuracy(
    model: ModelLike,
    data: TextData | None = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    encoding: str = "utf-8",
) -> Result:
    """Greedy exact match and character edit distance, beside two floors.

    One floor gives each example another's prefix, and the other copies the input. The examples
    are a `split` of the model's run (dev, test or easy_dev), or one for each tree of `data`.

    Args:
        split: Of the run's examples: `dev` (the default), `test` or `easy_dev`.
    """
    model = load_model(model)
    maker, drawn, summary = held_out_examples(model, data, split, limit, encoding)
    examples = [tree.example for tree in drawn]
    inputs = {"own prefix": examples}
    if maker.objective != "parse" and len(examples) > 1:
        # Neighbours share a sentence, so the other prefix comes from far away.
        others = examples[len(examples) // 2 :] + examples[: len(examples) // 2]
        inputs["another's prefix"] = list(map(_with_rules_of, examples, others))
    gold = [scored_text(model.tokenizer, example.target) for example in examples]
    scores, texts = {}, {}
    for name, rows in inputs.items():
        outputs = decode_examples(model, rows, maker.max_target + 1)
        texts[name] = [scored_text(model.tokenizer, output.ids) for output in outputs]
        scores[name] = edit_scores(texts[name], gold) | {"cut": sum(o.cut for o in outputs)}
    scores["copy"] = edit_scores([scored_text(model.tokenizer, e.source) for e in examples], gold)
    is_right = [text == target for text, target in zip(texts["own prefix"], gold, strict=True)]
    sentences = sentence_numbers(drawn)
    values: Result = {"exact_match": scores["own prefix"]["exact_match"]}
    values |= noise_of_share(np.bincount(sentences, is_right), np.bincount(sentences))
    return result(model, {**values, "objective": maker.objective, **summary, "scores": scores})


def sentence_numbers(examples: Sequence[TreeExample]) -> list[int]:
    """From 0, in the order in which they occur. Examples with the same words share a number."""
    numbers: dict[tuple[str, ...], int] = {}
    forms = (tuple(word.form for word in tree.words) for tree in examples)
    return [numbers.setdefault(sentence, len(numbers)) for sentence in forms]


def _with_rules_of(example: Example, other: Example) -> Example:
    if example.prefix:
        return example._replace(prefix=other.prefix)
    return example._replace(source=[other.source[0], *example.source[1:]])  # Simple STEP's marker


def held_out_examples(
    model: Model, data: TextData | None, split: str | None, limit: int | None, encoding: str
) -> tuple[ExampleMaker, list[TreeExample], DataSummary]:
    """Returns the object that made the held-out examples, the examples, and a description."""
    require_positive(limit=limit)
    architecture, run, facts = model.t5, model.run, model.step_facts
    objective = run.values["step.objective"] if run else "transform"
    if objective not in TREE_OBJECTIVES:
        raise UserError(f"{model.name} was not trained on trees.")
    if is_named(data):
        if split:
            raise UserError("--split is of the run's own dataset. Drop it, or --data.")
        space = rule_space(model) if objective == "transform" else RuleSpace(())
        limits = [facts.get("max_source", 0), facts.get("max_target", 0)]
        if run:
            limits = [run.values["data.sequence_length"], run.values["data.target_length"]]
        maker = ExampleMaker(model.tokenizer, space, objective, *limits)
        text, generator = Text(model, data, limit, encoding), np.random.default_rng(0)
        drawn = [maker.draw(sentence.words, generator) for _, sentence in text.sentences()]
        examples = [tree for tree in drawn if not isinstance(tree, str)]
        dropped = collections.Counter(reason for reason in drawn if isinstance(reason, str))
        summary = text.summary() | {"dropped": dict(dropped)}
    elif run:
        require_choice("split", split := split or SPLITS[0], SPLITS)
        step = Step.from_config(run.values)
        length = run.values["data.sequence_length"]
        maker = step.example_maker(model.tokenizer, architecture.relations, length)
        source = TreeSource(run.dataset(), maker, 1, run.values["seed"], step.held_out_examples)
        examples = source.splits[split][:limit]
        synthetic = " (synthetic)" * run.record["dataset"]["synthetic"]
        summary = {"data": run.config.data.path + synthetic, "split": split}
    else:
        raise MissingData(f"{model.name} has no held-out trees.", "Name a treebank with --data.")
    if not examples:
        raise MissingData(
            f"There is no example to score: {summary}.", "Name a treebank with --data."
        )
    return maker, examples, {"examples": len(examples), **summary}


class StepAccuracy(Probe):
    """How well a STEP model carries out transformations."""

    name = "step"
    measure = staticmethod(step_accuracy)
    needs = ("treebank",)
    headline = Headline(
        key="exact_match",
        label="Pre-training task: exact match (%)",
        scale=100,
        digits=1,
        control="",
    )
    better = {"exact_match": "higher"}
    comparable = ("examples", "objective")
    commands = ("eval",)
    reads_training_part = True
    rank = 70
    version = 2

    def suits(self, run_config: KeyValues, writes_text: bool) -> bool:
        return writes_text and run_config["step.objective"] in TREE_OBJECTIVES

    def study_options(self, limit: int | None) -> dict[str, int | None]:
        return {"limit": limit}
