"""Scores of generated text. Shares run from 0 to 1; BLEU, chrF and TER are on sacreBLEU's 100."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sacrebleu
from rapidfuzz.distance import Levenshtein

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.step.logical_forms import Malformed, canonical_cogs, canonical_funql, close_brackets

Scores = dict[str, float]
#: (predictions, gold) -> scores, of which the first is the headline.
Scorer = Callable[[Sequence[str], Sequence[str]], Scores]

_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_CHUNK = re.compile(r"\(([^()]*)\)")


def scored_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """As the authors compare it: no special tokens, and no space before punctuation or clitics."""
    special = set(tokenizer.special_ids)
    text = " ".join(tokenizer.decode([i for i in ids if i not in special]).split())
    for spaced in _JOINED:
        text = text.replace(spaced, spaced.strip())
    return text


def exact_match(predictions: Sequence[str], gold: Sequence[str]) -> float:
    return float(np.mean([a == b for a, b in zip(predictions, gold, strict=True)]))


def edit_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    distances = np.array(list(map(Levenshtein.distance, predictions, gold)))
    return {
        "exact_match": exact_match(predictions, gold),
        "edit_distance": distances.mean(),
        "edit_distance_per_character": np.mean(distances / [max(1, len(each)) for each in gold]),
    }


def text_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    metrics = {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF(), "ter": sacrebleu.TER()}
    scores = {name: each.corpus_score(predictions, [gold]).score for name, each in metrics.items()}
    return {"exact_match": exact_match(predictions, gold), **scores}


def chunk_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    """Micro-averaged over multisets of innermost brackets. Positions and case are ignored."""

    def chunks(text: str) -> collections.Counter[str]:
        return collections.Counter(filter(None, map(str.strip, _CHUNK.findall(text.lower()))))

    found, wanted = list(map(chunks, predictions)), list(map(chunks, gold))
    shared = sum((a & b).total() for a, b in zip(found, wanted, strict=True))
    guesses, answers = (sum(each.total() for each in side) for side in (found, wanted))
    return {
        "exact_match": exact_match(predictions, gold),
        "precision": shared / max(1, guesses),
        "recall": shared / max(1, answers),
        "f1": 2 * shared / max(1, guesses + answers),
    }


def _tree_match(
    canonical: Callable[[str], str], predictions: Sequence[str], gold: Sequence[str]
) -> float:
    """A prediction that does not parse is wrong. Gold that does not parse is an error."""
    right = 0
    for prediction, answer in zip(predictions, map(canonical, gold), strict=True):
        with contextlib.suppress(Malformed):
            right += canonical(prediction) == answer
    return right / len(gold)


def cogs_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    closed, as_set = (
        [*map(close_brackets, predictions)],
        functools.partial(canonical_cogs, as_set=True),
    )
    return {
        "tree_match": _tree_match(canonical_cogs, closed, gold),
        "set_tree_match": _tree_match(as_set, closed, gold),
        "string_match": exact_match(closed, gold),
    }


def funql_scores(
    arities: Mapping[str, int], predictions: Sequence[str], gold: Sequence[str]
) -> Scores:
    canonical = functools.partial(canonical_funql, arities=arities)
    return {
        "tree_match": _tree_match(canonical, predictions, gold),
        "string_match": exact_match(predictions, gold),
    }
