"""Hierarchical generalisation (McCoy, Frank and Linzen, 2020): which rule has a model learned?"""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.rule_tests import Item, find_tests, read_items
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.generation import require_causal
from syntaxjax.inference.scoring import tokens_before
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import (
    Result,
    item_writer,
    ratio_jackknife,
    read_as_written,
    result,
    wilson_interval,
)
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike

log = logging.getLogger(__name__)

_ITEM_KEYS = ("set", "prompt", "deciding_word", "accuracy")
_SHORTEST_ROW = 32  # which holds nearly any line, so that one program serves them all


@with_help(COMMON_HELP)
def hierarchical_generalisation(
    model: ModelLike,
    data: Paths,
    *,
    limit: int | None = None,
    items: PathLike | None = None,
    encoding: str = "utf-8",
) -> Result:
    """How often a causal model writes the word that the hierarchical rule gives.

    The deciding word is a question's first word, or a reinflected sentence's main verb. The model
    reads the prompt and the target up to that word, and chooses greedily from its whole vocabulary.
    On the generalisation set, `accuracy` is the share of lines in which it writes the right word,
    and `linear` the share in which it writes the linear rule's. `exact` is the share in which its
    whole greedy output is the target. `test_accuracy` and `test_exact` are of the in-distribution
    test. Lines that only copy their source are left out, and so are those questions of the
    generalisation set in which both rules give the same word.

    Args:
        data: A testbed, a folder with files in McCoy's layout such as `question.gen` and
            `question.test`, or the generalisation set's file.
        limit: Use the first N lines of each set.
        items: A JSON Lines file that gets each line's outcome.
    """
    require_positive(limit=limit)
    paths = find_tests(data)
    sets = read_items(paths, encoding)
    sets["gen"] = _where_the_rules_disagree(sets["gen"], paths["gen"])
    model = load_model(model)
    require_causal(model)
    values: Result = {}
    with item_writer(items, list(paths.values()), _ITEM_KEYS) as write:
        for name, all_items in sets.items():
            chosen, prefix = all_items[:limit], "" if name == "gen" else f"{name}_"
            outcomes = _outcomes(model, chosen, with_linear=name == "gen")
            for key, holds in outcomes.items():
                values |= _share(prefix + key, holds, chosen)
            values[f"{prefix}lines"] = len(chosen)
            for number, (line, deciding, _) in enumerate(chosen if items else ()):
                texts = {"prompt": " ".join(line.prompt), "target": " ".join(line.target)}
                of_line = {key: holds[number] for key, holds in outcomes.items()}
                write({"set": name, **texts, "deciding_word": line.target[deciding], **of_line})
    values |= {"chance": 0.5, "data": " ".join(as_list(data))}
    return read_as_written(model, result(model, values))


def _where_the_rules_disagree(items: Sequence[Item], path: Path) -> list[Item]:
    kept = [item for item in items if item.linear != item.line.target[item.deciding]]
    if not kept:
        raise UserError(
            f"The linear rule gives the right word in every line of {path}, so it is no "
            "generalisation set. Name one in which the two rules disagree."
        )
    if len(kept) < len(items):
        log.warning(
            f"Left out {len(items) - len(kept):,} of the {len(items):,} lines of {path}, in which "
            "the linear rule gives the right word too."
        )
    return kept


def _share(key: str, holds: np.ndarray, items: Sequence[Item]) -> Result:
    noise = "" if key == "accuracy" else f"{key}_"
    prompts = [tuple(item.line.prompt) for item in items]
    return {
        key: holds.mean(),
        f"{noise}interval": wilson_interval(holds.mean(), len(set(prompts))),
        f"{noise}jackknife": ratio_jackknife(holds, np.ones(len(holds)), prompts),
    }


def _outcomes(model: Model, items: Sequence[Item], with_linear: bool) -> dict[str, np.ndarray]:
    """By the result's key, [items] booleans."""
    written = _written_words(model, items, [item.line.target for item in items])
    accuracy = np.array([words[x.deciding] for x, words in zip(items, written, strict=True)])
    outcomes = {"accuracy": accuracy, "exact": np.array([words.all() for words in written])}
    if with_linear and all(item.linear for item in items):
        outcomes["linear"] = np.zeros_like(accuracy)
        undecided = np.flatnonzero(~accuracy)
        wrong = [items[number] for number in undecided.tolist()]
        by_rule = [[*item.line.target[: item.deciding], item.linear] for item in wrong]
        written = _written_words(model, wrong, by_rule)
        outcomes["linear"][undecided] = [words[-2] for words in written]
    return outcomes


def _written_words(
    model: Model, items: Sequence[Item], outputs: Sequence[Sequence[str]]
) -> list[np.ndarray]:
    """For each item, [words + 1]: whether the model writes each word of its output, and then ends.

    Each word is predicted from the given words before it. Greedy decoding gives the output exactly
    if all of these hold, so one pass does the work of generating.
    """
    tokenizer = model.tokenizer
    start, end = model.objective.frame(tokenizer)[0], tokenizer.special("end")
    texts = [" ".join([*x.line.prompt, *words]) for x, words in zip(items, outputs, strict=True)]
    encodings = tokenizer.encode(texts)
    for item, encoding in zip(items, encodings, strict=True):
        _require_readable(model, item, [*start, *encoding.ids])
    rows = enumerate({"tokens": start + x.ids, "causal": True} for x in encodings)
    predicted = dict(map_rows(_likeliest_next, model, rows, shortest=_SHORTEST_ROW))

    # A word is whole only if the next piece begins another: "does" may go on to "doesn't".
    ends_word = np.full(model.architecture.vocab_size, not tokenizer.word_start_ids)
    ends_word[[*tokenizer.word_start_ids, end]] = True
    written = []
    for number, (item, text, encoding) in enumerate(zip(items, texts, encodings, strict=True)):
        first = tokens_before(text, len(" ".join(item.line.prompt)), encoding)
        best = predicted[number][len(start) + first - 1 : len(start) + len(encoding.ids)]
        # For each piece of the output, the number of spaces in the text up to its last character.
        spaces = [text.count(" ", 0, piece_end) for _, piece_end in encoding.offsets[first:]]
        word_of = np.array(spaces) - len(item.line.prompt)
        faults = np.bincount(word_of, best[:-1] != encoding.ids[first:])
        is_whole = ends_word[best[np.cumsum(np.bincount(word_of))]]
        written.append(np.append((faults == 0) & is_whole, best[-1] == end))
    return written


def _require_readable(model: Model, item: Item, ids: Sequence[int]) -> None:
    if model.tokenizer.unknown_id in ids[1:] and model.tokenizer.unknown_id != ids[0]:
        raise UserError(
            f"{item.line.place}: {model.name} has no token for one of its words. Name the lines of "
            "the task that it was trained on."
        )
    if len(ids) > model.trained_length:
        raise UserError(
            f"{item.line.place}: {len(ids)} tokens, and the model was trained on "
            f"{model.trained_length}. Train with a larger data.sequence_length."
        )


@functools.partial(jax.jit, static_argnums=0)
def _likeliest_next(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, T] the token that greedy decoding would write after each position."""
    network = bind(architecture, params)
    return network.logits(network.body(rows).final).argmax(axis=-1)


def _percentage(key: str, label: str, trials: str = "lines") -> Headline:
    return Headline(key, f"{label} (%)", 100, 1, control="", control_label="", trials=trials)


class Hierarchy(Probe):
    """Whether a model has learned the hierarchical rule or the linear one."""

    name = "hierarchy"
    measure = staticmethod(hierarchical_generalisation)
    needs = ("files",)
    headline = _percentage("accuracy", "Generalisation accuracy")._replace(
        control="chance", control_label="Either rule at random"
    )
    further_headlines = (
        _percentage("linear", "Use of the linear rule"),
        _percentage("exact", "Generalisation exact match"),
        _percentage("test_accuracy", "In-distribution accuracy", "test_lines"),
        _percentage("test_exact", "In-distribution exact match", "test_lines"),
    )
    better = {
        **dict.fromkeys(("accuracy", "exact", "test_accuracy", "test_exact"), "higher"),
        "linear": "lower",
    }
    in_every_study = False
    suits_t5 = False
    rank = 13

    def item_texts(self, path: Path) -> Iterator[str]:
        """Those of the generalisation set, which decides."""
        return (" ".join(item.line.prompt) for item in read_items(find_tests(path))["gen"])

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterator[str]:
        yield (
            f"Generalisation accuracy is the share of {result['lines']:,} lines, on which the "
            "linear and the hierarchical rule disagree, for which the model wrote the deciding "
            "word: a question's first word, or a reinflected sentence's main verb."
        )
        yield (
            "It chose greedily from its whole vocabulary, given the true words before that one. "
            "Exact match is of the whole greedy output."
        )
        if "test_lines" in result:
            yield f"The in-distribution test had {result['test_lines']:,} lines."
