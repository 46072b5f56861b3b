"""Both sides of a pair are scored on the same text, and only at positions that were trained."""

import dataclasses

import numpy as np
import pytest
import tokenizers
from support import SENTENCES, log_probabilities, write
from tokenizers import models, pre_tokenizers

import syntaxjax
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.objectives.hybrid import Hybrid

SCORINGS = {
    "masked": ("original", "within_word_l2r"),
    "causal": ("causal", "causal_no_bos"),
}


def with_joined_marks(model):
    """It reads characters, but `),` and `".` are one token each."""
    pieces = ["[CLS]", "[SEP]", "[MASK]", "[PAD]", *'abcdefgh(),."Ġ', "),", '".']
    merges = [(")", ","), ('"', ".")]
    backend = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return dataclasses.replace(model, tokenizer=Tokenizer(backend, {}))


def pair(prefix_good, good, prefix_bad, bad):
    names = "prefix_good", "continuation_good", "prefix_bad", "continuation_bad"
    return dict(zip(names, (prefix_good, good, prefix_bad, bad), strict=True))


@pytest.mark.parametrize("kind", SCORINGS)
def test_a_token_across_the_end_of_a_prefix_counts_on_both_sides_or_on_neither(kind, request):
    model = with_joined_marks(request.getfixturevalue(kind))
    expected = [
        (pair("a (b)", ", c", "a (b)", "c"), "),Ġc", ")Ġc"),
        (pair("a (b)", "c", "a (b)", ", c"), ")Ġc", "),Ġc"),
        (pair("a (b)", ", c", "a (b)", ", d"), "),Ġc", "),Ġd"),
        (pair("a (b)", "c", "a (b)", "d"), "Ġc", "Ġd"),
        (pair("a (b)", ", c", "e (f)", "c"), "),Ġc", ")Ġc"),
        (pair("a (b)", ", c", "a b", ", c"), "Ġc", "Ġc"),
        (pair("a b", ", c", "a (b)", ", d"), "Ġc", "Ġd"),
    ]
    for scoring in SCORINGS[kind]:
        rows = [row for row, *_ in expected]
        table = syntaxjax.score_pairs(model, rows, scoring=scoring, tokens=True, per_byte=True)
        for found, (_, good, bad) in zip(table.itertuples(), expected, strict=True):
            assert ("".join(found.good_tokens), "".join(found.bad_tokens)) == (good, bad)
            assert found.good_score == pytest.approx(sum(found.good_token_scores) / len(good))
    with pytest.raises(syntaxjax.UserError, match="row 1: one token spans the end of a prefix"):
        syntaxjax.score_pairs(model, [pair("a (b)", ",", "a b", ",")])


def test_after_one_prefix_the_difference_is_that_of_the_whole_sentences(causal):
    model = with_joined_marks(causal)
    (row,) = syntaxjax.score_pairs(model, [pair("a (b)", ", c", "a (b)", "c")]).itertuples()
    good, bad = syntaxjax.score_sentences(model, ["a (b), c", "a (b) c"])
    assert row.good_score - row.bad_score == pytest.approx(good - bad, abs=1e-4)


def scores_in_windows(model, text, scoring):
    (encoding,) = model.tokenizer.encode([text])
    ids, words, scores = encoding.ids, encoding.word_ids, []
    start, end, mask = map(model.tokenizer.special, ("start", "end", "mask"))
    for at, label in enumerate(ids):
        if scoring == "causal":
            seen = [start, *ids[:at][-(model.trained_length - 2) :]]
            scores.append(log_probabilities(model, seen)[len(seen) - 1, label])
            continue
        room = model.trained_length - 2
        first = np.clip(at - room // 2, 0, len(ids) - room)
        hides_rest = scoring == "within_word_l2r"
        hidden = [
            i == at or (hides_rest and i > at and w == words[at]) for i, w in enumerate(words)
        ]
        seen = [start, *np.where(hidden, mask, ids)[first : first + room], end]
        scores.append(log_probabilities(model, seen)[1 + at - first, label])
    return scores


@pytest.mark.parametrize(
    ("kind", "scoring"),
    [("causal", "causal"), ("masked", "original"), ("masked", "within_word_l2r")],
)
def test_a_long_sentence_is_read_through_a_window_of_the_trained_length(kind, scoring, request):
    model = dataclasses.replace(request.getfixturevalue(kind), trained_length=12)
    long = SENTENCES[2]
    expected = scores_in_windows(model, long, scoring)
    assert len(expected) > 12
    table = syntaxjax.score_pairs(model, [(long, "Birds fly.")], scoring=scoring, tokens=True)
    np.testing.assert_allclose(table.good_token_scores[0], expected, atol=1e-4, rtol=0)
    alone = syntaxjax.score_sentences(model, [long], scoring=scoring)
    assert alone == pytest.approx([sum(expected)], abs=1e-3)


def test_a_hybrids_perplexity_is_causal(causal, tmp_path):
    hybrid = dataclasses.replace(causal, objective=Hybrid())
    text = write(tmp_path / "text.txt", "\n".join(SENTENCES))
    found, expected = (syntaxjax.perplexity(model, text) for model in (hybrid, causal))
    assert found["scoring"] == "causal"
    assert found["perplexity"] == pytest.approx(expected["perplexity"])


def test_a_jackknife_is_the_headline_without_one_item(causal, tmp_path):
    texts = [write(tmp_path / f"{n}.txt", "\n".join(SENTENCES[:n])) for n in (4, 3)]
    for probe, key in ((syntaxjax.perplexity, "perplexity"), (syntaxjax.context_window, "gain")):
        whole, fewer = (probe(causal, text) for text in texts)
        assert whole["jackknife"][3] == pytest.approx(fewer[key], rel=1e-4)
