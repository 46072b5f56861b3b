import dataclasses
import gzip
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import SENTENCES, command, log_probabilities, write

import syntaxjax
from syntaxjax.inference.batches import bucket_length
from syntaxjax.models.networks import param_shapes
from syntaxjax.probes.results import wilson_interval


def token_scores_one_by_one(model, text, scoring):
    (encoding,) = model.tokenizer.encode([text])
    ids, words, special = encoding.ids, encoding.word_ids, model.tokenizer.special
    if scoring.startswith("causal"):
        ids = [special("start")] * (scoring == "causal") + ids
        return log_probabilities(model, ids)[np.arange(len(ids) - 1), ids[1:]]
    scores = []
    for at, label in enumerate(ids):
        hidden = [
            i == at or (scoring == "within_word_l2r" and i > at and word == words[at])
            for i, word in enumerate(words)
        ]
        shown = [special("start"), *np.where(hidden, special("mask"), ids), special("end")]
        scores.append(log_probabilities(model, shown)[at + 1, label])
    return np.array(scores)


def default_scoring(model):
    return "causal" if model.objective.causal else "original"


def test_scores_are_those_of_the_definitions(model):
    other = "causal_no_bos" if model.objective.causal else "within_word_l2r"
    for scoring in (default_scoring(model), other):
        expected = [token_scores_one_by_one(model, text, scoring) for text in SENTENCES]
        for per_token, reduce in ((False, np.sum), (True, np.mean)):
            found = syntaxjax.score_sentences(
                model, SENTENCES, scoring=scoring, per_token=per_token
            )
            np.testing.assert_allclose(found, list(map(reduce, expected)), atol=1e-4, rtol=0)


@settings(max_examples=20)
@given(order=st.lists(st.sampled_from(SENTENCES), max_size=6))
def test_a_score_depends_on_the_other_sentences_by_rounding_alone(masked, causal, order):
    for model in (masked, causal):
        alone = [syntaxjax.score_sentences(model, [text])[0] for text in order]
        assert syntaxjax.score_sentences(model, order) == pytest.approx(alone, rel=1e-6)


@given(st.integers(1, 512))
def test_buckets_hold_their_sequences_with_little_padding(length):
    assert length <= bucket_length(length, 512) <= max(8, 1.5 * length)


@pytest.mark.parametrize(("text", "message"), [("", "no tokens"), ("word " * 99, "model takes")])
def test_what_cannot_be_scored_whole_is_an_error(masked, text, message):
    with pytest.raises(syntaxjax.UserError, match=f"Sentence 2.*{message}"):
        syntaxjax.score_sentences(masked, ["Fine.", text])


def test_a_scoring_of_the_other_kind_of_model_is_an_error(causal):
    with pytest.raises(syntaxjax.UserError, match="causal_no_bos"):
        syntaxjax.score_sentences(causal, SENTENCES, scoring="original")


@pytest.fixture
def pairs_file(tmp_path):
    short, long = SENTENCES[3], SENTENCES[2]
    rows = [(short, long, "a"), (short, short, "b"), (long, short, "b"), (short, long, "b")]
    keys = ("sentence_good", "sentence_bad", "UID")
    lines = (json.dumps(dict(zip(keys, row, strict=True), linguistics_term="p")) for row in rows)
    return write(tmp_path / "pairs.jsonl", "\n".join(lines))


def test_accuracy_is_the_mean_over_paradigms_and_ties_are_wrong(
    model, pairs_file, tmp_path, capsys
):
    items = tmp_path / "out" / "items.jsonl"
    arguments = ("--model", model.run.path, "--data", pairs_file, "--items", items)
    result = command(capsys, "eval", "pairs", *arguments)
    assert result["accuracy"] == result["phenomena"]["p"]["accuracy"] == pytest.approx(2 / 3)
    assert (result["pairs"], result["ties"], result["pooled_accuracy"]) == (4, 1, 0.5)
    lines = [json.loads(line) for line in items.read_text().splitlines()]
    assert [line["correct"] for line in lines] == [True, False, False, True]
    scores = syntaxjax.score_sentences(model, [SENTENCES[3], SENTENCES[2]])
    assert [lines[0]["good_score"], lines[0]["bad_score"]] == pytest.approx(scores, rel=1e-6)
    assert syntaxjax.minimal_pairs(model, pairs_file, limit=1)["pairs"] == 2


def test_non_finite_scores_are_counted_and_never_correct(masked, pairs_file):
    broken = dataclasses.replace(masked, params=jax.tree.map(lambda x: x * np.nan, masked.params))
    result = syntaxjax.minimal_pairs(broken, pairs_file)
    assert (result["accuracy"], result["non_finite"], result["ties"]) == (0, 4, 0)


def test_items_never_overwrite_the_input(masked, pairs_file):
    before = pairs_file.read_text()
    with pytest.raises(syntaxjax.UserError, match="one of the inputs"):
        syntaxjax.minimal_pairs(masked, pairs_file.parent, items=pairs_file)
    assert pairs_file.read_text() == before


@given(st.integers(1, 500), st.floats(0, 1))
def test_intervals_are_wilsons(trials, share):
    hits = round(share * trials)
    expected = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    np.testing.assert_allclose(wilson_interval(hits / trials, trials), expected, atol=1e-9)


def test_perplexity_and_its_frequency_effects(model, tmp_path):
    text = tmp_path / "text.txt.gz"
    text.write_bytes(gzip.compress("\n".join(SENTENCES).encode()))
    result = syntaxjax.perplexity(dataclasses.replace(model, trained_length=64), text)
    scores = [token_scores_one_by_one(model, each, default_scoring(model)) for each in SENTENCES]
    counts = [model.run.token_counts[each.ids] for each in model.tokenizer.encode(SENTENCES)]
    losses, seen = -np.concatenate(scores), np.concatenate(counts)
    assert result["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    correlation = stats.pearsonr(
        [np.log(np.maximum(each, 1)).mean() for each in counts], [-each.mean() for each in scores]
    )
    assert result["frequency_correlation"] == pytest.approx(correlation.statistic, abs=1e-4)
    hundreds = losses[(seen >= 100) & (seen < 1000)]
    expected = {"nats_per_token": pytest.approx(hundreds.mean()), "scored_tokens": len(hundreds)}
    assert result["by_count"]["100-999"] == expected


def test_perplexity_splits_a_long_line_and_loses_no_token(causal, tmp_path):
    line = " ".join(SENTENCES * 3)
    result = syntaxjax.perplexity(causal, write(tmp_path / "long.txt", line))
    assert result["scored_tokens"] == len(causal.tokenizer.encode([line])[0]) > 64
    assert result["sentences_split"] == 1


def test_positions_that_were_never_trained_are_avoided_or_reported(masked, tmp_path, caplog):
    long = f"{SENTENCES[2]} {SENTENCES[0]}"
    assert masked.trained_length == 32 < len(masked.tokenizer.encode([long])[0]) <= 62
    (exported,) = syntaxjax.export(masked, tmp_path / "model")
    text = write(tmp_path / "long.txt", long)
    for model in (masked, exported):
        assert syntaxjax.perplexity(model, text)["sentences_split"] == 1
    pairs = write(tmp_path / "pairs.tsv", f"good\tbad\n{long}\tBirds fly.")
    assert syntaxjax.minimal_pairs(masked, pairs)["sentences_past_trained_length"] == 1
    assert "untrained positions" not in caplog.text
    syntaxjax.activations(masked, [long])
    assert "untrained positions" in caplog.text


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"positions": "rotary"},
        {"positions": "relative"},
        {"local_window": 2, "global_every": 2},
    ],
    ids=str,
)
def test_sentences_that_share_a_row_score_as_they_do_alone(causal, design):
    architecture, random = causal.architecture.replace(**design), np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: random.normal(0, 0.3, x.shape).astype(np.float32), param_shapes(architecture)
    )
    model = dataclasses.replace(causal, architecture=architecture, params=params)
    long = "A teacher that the children like was seen."
    pairs = [
        ("The dogs near the river sleep.", "The dogs near the river sleeps."),
        ("The dogs sleep", "The dogs sleep well."),
        (long, f"The{long[1:]}"),
        ("Birds fly.", "Birds fly."),
        ("The", "The dogs"),  # without a start token, the first has nothing to score
    ]
    for scoring in ("causal", "causal_no_bos"):
        table = syntaxjax.score_pairs(model, pairs, scoring=scoring)
        found = table[["good_score", "bad_score"]].to_numpy(float)
        alone = [[token_scores_one_by_one(model, x, scoring) for x in pair] for pair in pairs]
        expected = [[x.sum() if len(x) else np.nan for x in pair] for pair in alone]
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
        assert found[3, 0] == found[3, 1]
