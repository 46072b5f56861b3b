"""Decoding with a T5."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from syntaxjax.corpus.readers.frames import Sentences, sentence_list
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.batches import map_rows, with_progress
from syntaxjax.models.decoding import decode
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.packing import Example
from syntaxjax.step.transformations import Rules, RuleSpace, read_rules

log = logging.getLogger(__name__)

MAX_TOKENS = 256
_MOST_ROWS, _SHORTEST_BUCKET = 64, 32


class Output(NamedTuple):
    ids: list[int]  # without the end token
    cut: bool


def generate(
    model: ModelLike,
    texts: Sentences,
    *,
    rules: str | Rules | None = None,
    beams: int = 1,
    length_penalty: float = 1.0,
    max_tokens: int = MAX_TOKENS,
) -> list[str]:
    """One output for each text; an empty text gives an empty one. `<extra_id_N>` is a sentinel.

    A STEP model takes `rules`, with the text's words and punctuation set apart by spaces. A
    fine-tuned model uses its tuned prefix.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        texts: The inputs, in a list, a Series or a DataFrame.
        rules: For a STEP model, such as `obj=rev,nsubj=bracket-1`.
        beams: 1 is greedy decoding.
        length_penalty: A finished beam scores log p / length ** penalty.
        max_tokens: Longer outputs are cut, and counted.
    """
    texts = sentence_list(texts)
    require_positive(beams=beams, max_tokens=max_tokens)
    if not math.isfinite(length_penalty):
        raise UserError("length_penalty must be a finite number.")
    model = load_model(model)
    prefix: Sequence[int] = range(model.t5.tuned_prefix)
    if rules is not None:
        space, chosen = rule_space(model), read_rules(rules)
        prefix = space.prefix(chosen)
        if len(chosen) > space.max_rules:
            log.warning("%s was trained on at most %d rules at once.", model.name, space.max_rules)
    examples = {}
    for index, text in enumerate(texts):
        if text.strip():
            ids = model.tokenizer.encode_with_sentinels(text.strip())
            examples[index] = Example([*ids, model.t5.end_id], (), prefix)
            require_fits(model, examples[index], f"Input {index + 1}")
    inputs = list(examples.values())
    if unknown := sum(model.tokenizer.unknown_id in example.source for example in inputs):
        log.warning("%d inputs have characters that the tokenizer does not know.", unknown)
    outputs = decode_examples(model, inputs, max_tokens, beams, length_penalty)
    if cut := sum(output.cut for output in outputs):
        log.warning("%d outputs were cut at %d tokens. Raise --max_tokens.", cut, max_tokens)
    decoded = [""] * len(texts)
    for index, output in zip(examples, outputs, strict=True):
        decoded[index] = " ".join(model.tokenizer.decode(output.ids).split())
    return decoded


def rule_space(model: Model) -> RuleSpace:
    if model.t5.tuned_prefix or "max_rules" not in model.step_facts:
        raise UserError(f"{model.name} takes no rules: only a STEP model does, before fine-tuning.")
    facts = model.step_facts
    return RuleSpace(model.t5.relations, facts["max_rules"], facts["pad_prefix"])


def require_fits(model: Model, example: Example, place: str) -> None:
    length, most = max(example.input_length, len(example.target)), model.t5.max_positions
    if length > most:
        raise UserError(f"{place} has {length} tokens, and the model takes {most}. Shorten it.")


def decode_examples(
    model: Model,
    examples: Sequence[Example],
    max_tokens: int,
    beams: int = 1,
    length_penalty: float = 1.0,
) -> list[Output]:
    """The targets are not read."""
    # A batch runs until its longest output ends, so inputs of like length go together.
    order = sorted(range(len(examples)), key=lambda index: examples[index].input_length)
    rows = ((index, examples[index].encoder_row()) for index in order)
    size = min(max(1, _MOST_ROWS // beams), 1 << (len(examples) - 1).bit_length())
    settings = max_tokens, beams, length_penalty
    batches = map_rows(decode, model, rows, *settings, batch_rows=size, shortest=_SHORTEST_BUCKET)
    outputs, end = {}, model.t5.end_id
    for index, tokens in with_progress(batches, "inputs", len(examples)):
        ids = [*tokens.tolist(), end]
        outputs[index] = Output(ids[: ids.index(end)], cut=ids.index(end) == max_tokens)
    return [outputs[index] for index in range(len(examples))]
