"""Generating text: a causal model continues a prompt, and a T5 answers an input."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from syntaxjax.corpus.readers.frames import Sentences, sentence_list
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.batches import map_rows, with_progress
from syntaxjax.models.causal_decoding import continue_prompts
from syntaxjax.models.decoding import decode
from syntaxjax.models.edits import EDITS
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.packing import Example
from syntaxjax.step.transformations import Rules, RuleSpace, read_rules

log = logging.getLogger(__name__)

MAX_TOKENS = 256
_MOST_ROWS, _SHORTEST_BUCKET = 64, 32
_CACHE_SIZE = 2**28  # numbers in a batch's key-value cache: 1 GB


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
    """One output for each text; an empty text gives an empty one.

    A causal or hybrid model continues each text greedily, up to its end token or its length limit.
    The output is the continuation alone. A run's prompt follows a start token, as in training.
    A published model's does so only if its tokenizer adds one, as in transformers.

    For a T5, `<extra_id_N>` is a sentinel. A STEP model takes `rules`, with the text's words and
    punctuation set apart by spaces. A fine-tuned model uses its tuned prefix.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        texts: The inputs, in a list, a Series or a DataFrame.
        rules: For a STEP model, such as `obj=rev,nsubj=bracket-1`.
        beams: For a T5; 1 is greedy decoding.
        length_penalty: A finished beam scores log p / length ** penalty.
        max_tokens: The most new tokens. Longer outputs are cut, and counted.
    """
    texts = sentence_list(texts)
    require_positive(beams=beams, max_tokens=max_tokens)
    if not math.isfinite(length_penalty):
        raise UserError("length_penalty must be a finite number.")
    model = load_model(model)
    if model.objective.writes_text:
        return _answers(model, texts, rules, beams, length_penalty, max_tokens)
    require_causal(model)
    if rules is not None or beams > 1:
        raise UserError(f"--rules and --beams are for a T5, which {model.name} is not. Drop them.")
    return _continuations(model, texts, max_tokens)


def require_causal(model: Model) -> None:
    objective = model.objective
    if not any(map(objective.scores_left_to_right, objective.scorings)):
        raise UserError(
            f"{model.name} was trained to fill in masks only, so it cannot continue a text. Name a "
            "causal model, a hybrid with causal rows, or a T5."
        )


def _continuations(model: Model, texts: Sequence[str], max_tokens: int) -> list[str]:
    tokenizer, limit = model.tokenizer, model.architecture.max_positions
    start = model.objective.frame(tokenizer)[0]
    if start and not (model.run or tokenizer.frames_text):
        model, start = _without_start_token(model), []
    encodings = zip(texts, tokenizer.encode(texts), strict=True)
    prompts = [start + encoding.ids if text.strip() else [] for text, encoding in encodings]
    outputs = generate_tokens(model, prompts, max_tokens)

    lengths = [len(prompt + ids) for prompt, ids in zip(prompts, outputs, strict=True)]
    _warn_of_cuts(sum(len(ids) == max_tokens for ids in outputs), max_tokens)
    if full := lengths.count(limit):
        log.warning("%d outputs were cut at the model's limit of %d tokens in all.", full, limit)
    if too_long := sum(length > model.trained_length for length in lengths):
        message = "%d texts reach untrained positions: the model was trained on %d tokens."
        log.warning(message, too_long, model.trained_length)
    prompts = [prompt[len(start) :] for prompt in prompts]
    _warn_of_unknown(model, prompts)
    # Decoded alone, a continuation could lose its first space, or the join with a word's start.
    return [
        tokenizer.decode(prompt + ids).removeprefix(tokenizer.decode(prompt))
        for prompt, ids in zip(prompts, outputs, strict=True)
    ]


def _without_start_token(model: Model) -> Model:
    """Its edits stay with the same tokens of a text, which each come one position earlier."""
    if EDITS not in model.params:
        return model
    edits = tuple(
        edit if edit.positions is None else dataclasses.replace(edit, positions=edit.positions[1:])
        for edit in model.params[EDITS]
    )
    return dataclasses.replace(model, params=model.params | {EDITS: edits})


def generate_tokens(
    model: Model, prompts: Sequence[Sequence[int]], max_tokens: int = MAX_TOKENS
) -> list[list[int]]:
    """A causal model's greedy continuation of each prompt's ids, without the end token."""
    require_causal(model)
    architecture, limit = model.architecture, model.architecture.max_positions
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) >= limit:
            raise UserError(
                f"Input {number} has {len(prompt)} tokens, and the model takes {limit} with its "
                "output. Shorten it."
            )
    longest = min(max([_SHORTEST_BUCKET, *map(len, prompts)]) + max_tokens, limit)
    cached = 2 * architecture.layers * architecture.heads * architecture.head_size * longest
    size = min(_MOST_ROWS, max(1, _CACHE_SIZE // cached), _power_of_two(len(prompts)))
    rows = ((index, {"tokens": prompt}) for index, prompt in enumerate(prompts) if len(prompt))
    settings = max_tokens, model.tokenizer.special("end")
    batches = map_rows(
        continue_prompts, model, rows, *settings, batch_rows=size, shortest=_SHORTEST_BUCKET
    )
    outputs: list[list[int]] = [[] for _ in prompts]
    for index, (tokens, length) in with_progress(batches, "prompts", len(prompts)):
        outputs[index] = tokens[len(prompts[index]) : length].tolist()
    return outputs


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _warn_of_unknown(model: Model, inputs: Sequence[Sequence[int]]) -> None:
    if unknown := sum(model.tokenizer.unknown_id in ids for ids in inputs):
        log.warning("%d inputs have characters that the tokenizer does not know.", unknown)


def _warn_of_cuts(cut: int, max_tokens: int) -> None:
    if cut:
        log.warning("%d outputs were cut at %d tokens. Raise --max_tokens.", cut, max_tokens)


def _answers(
    model: Model,
    texts: Sequence[str],
    rules: str | Rules | None,
    beams: int,
    length_penalty: float,
    max_tokens: int,
) -> list[str]:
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
    _warn_of_unknown(model, [example.source for example in inputs])
    outputs = decode_examples(model, inputs, max_tokens, beams, length_penalty)
    _warn_of_cuts(sum(output.cut for output in outputs), max_tokens)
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
    size = min(max(1, _MOST_ROWS // beams), _power_of_two(len(examples)))
    settings = max_tokens, beams, length_penalty
    batches = map_rows(decode, model, rows, *settings, batch_rows=size, shortest=_SHORTEST_BUCKET)
    outputs, end = {}, model.t5.end_id
    for index, tokens in with_progress(batches, "inputs", len(examples)):
        ids = [*tokens.tolist(), end]
        outputs[index] = Output(ids[: ids.index(end)], cut=ids.index(end) == max_tokens)
    return [outputs[index] for index in range(len(examples))]
