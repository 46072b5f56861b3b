import dataclasses

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from support import SENTENCES, log_probabilities, reference, write

import syntaxjax
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.text import token_counts
from syntaxjax.probes.behaviour.frequency_bias import accuracy_gap, pair_delta
from syntaxjax.probes.frequency.frequency_direction import (
    held_out_predictions,
    pca_direction,
    probe_table,
)


@pytest.mark.parametrize(("pair_filter", "name"), [("default", "default"), ("authors", "compat")])
def test_bias_matches_the_reference(pair_filter, name):
    stored = reference("frequency_bias")
    pairs, expected = stored["pairs"], stored["expected"][name]
    words = sorted({word for pair in pairs for word in f"{pair['good']} {pair['bad']}".split()})
    log_counts = np.log([max(1, stored["token_counts"].get(word, 0)) for word in words])
    ids = [
        [list(map(words.index, pair[side].split())) for side in ("good", "bad")] for pair in pairs
    ]
    deltas = np.array([pair_delta(*both, log_counts, pair_filter) for both in ids])
    np.testing.assert_allclose(deltas, np.array(expected["delta"], float), atol=1e-5)
    kept = ~np.isnan(deltas)
    gap = accuracy_gap(deltas[kept], np.array([pair["correct"] for pair in pairs])[kept])
    assert gap.bias == pytest.approx(expected["bias"], abs=1e-5)
    for group, threshold in zip(("low", "high"), gap.thresholds, strict=True):
        assert gap.groups[group]["pairs"] == expected[f"n_{group}"]
        assert threshold == pytest.approx(expected[f"threshold_{group}"], abs=1e-5)


def with_table(model, table):
    body = model.params["body"] | {"tokens": {"embedding": table.astype(np.float32)}}
    return dataclasses.replace(model, params=model.params | {"body": body})


def test_a_unigram_model_is_fully_biased_and_an_untrained_one_is_not(masked, tmp_path):
    counts, tokenizer = masked.run.token_counts, masked.tokenizer
    unigram = with_table(masked, np.zeros((420, 16)))
    unigram.params["output_bias"] = np.log(counts + 1.0).astype(np.float32)
    words = [tokenizer.decode([i]).strip() for i in range(420) if tokenizer.piece(i)[0] == "▁"]
    words = [word for word in words if word.isalpha()][:24]
    rows = "".join(f"{good},{bad}\n" for good in words for bad in words)
    result = syntaxjax.frequency_bias(unigram, write(tmp_path / "p.csv", f"good,bad\n{rows}"))
    assert (result["bias"], result["within_paradigm_bias"], result["interval"]) == (1, 1, [1, 1])
    assert (result["pairs"], result["pairs_kept"]) == (24 * 24, 24 * 23)
    assert result["frequency_correlation"] < -0.99
    assert abs(result["untrained_bias"]) < 0.6


def test_bias_without_both_groups_is_undefined(masked, tmp_path):
    result = syntaxjax.frequency_bias(masked, write(tmp_path / "p.csv", "good,bad\nSame.,Same."))
    assert (result["bias"], result["interval"], result["pairs_kept"]) == (None, None, 0)


def test_counting_the_corpus_gives_the_runs_counts(masked, synthetic):
    np.testing.assert_array_equal(token_counts(masked, synthetic[0]), masked.run.token_counts)


@pytest.fixture
def planted():
    generator = np.random.default_rng(0)
    counts = np.floor(10 ** generator.uniform(0, 5, 3000))
    noise, direction = generator.normal(size=(3000, 40)), np.linalg.qr(np.ones((40, 1)))[0][:, 0]
    return noise, noise + 3 * np.outer(np.log10(counts + 1), direction), counts, direction


def test_a_planted_direction_is_found_and_its_controls_are_near_zero(planted):
    noise, table, counts, direction = planted
    values = probe_table(table, noise, True, counts, 1000, seed=0)
    signal = 3 * np.log10(counts + 1).std()
    assert values["held_out_pearson"] == pytest.approx(signal / np.hypot(signal, 1), abs=0.005)
    assert values["well_trained_pearson"] > 0.8
    assert values["displacement_pearson"] == pytest.approx(1)
    assert max(abs(values["untrained_pearson"]), abs(values["shuffled_counts_pearson"])) < 0.06
    assert pca_direction(table, np.log10(counts + 1))[0] @ direction > 0.99


def test_a_wide_random_table_fits_in_sample_and_not_held_out():
    generator = np.random.default_rng(0)
    table, y = generator.normal(size=(600, 300)), generator.normal(size=600)
    assert np.corrcoef(table @ np.linalg.lstsq(table, y)[0], y)[0, 1] > 0.6
    assert abs(np.corrcoef(held_out_predictions(table, y, 0), y)[0, 1]) < 3 / np.sqrt(600)


def test_the_pca_method_is_that_of_the_definition():
    generator = np.random.default_rng(0)
    table = generator.normal(size=(400, 12)) * np.arange(1, 13)
    y = table @ generator.normal(size=12) + 20 * generator.normal(size=400)
    centred = table - table.mean(0)
    axes = np.linalg.svd(centred, full_matrices=False)[2]
    kept = axes[[stats.pearsonr(centred @ axis, y).pvalue <= 0.05 / 12 for axis in axes]]
    expected = np.linalg.lstsq(centred @ kept.T, y - y.mean())[0] @ kept
    direction, components = pca_direction(table, y)
    assert 0 < components == len(kept) < 12
    np.testing.assert_allclose(direction, expected / np.linalg.norm(expected), atol=1e-9)


def test_a_trained_table_knows_frequency(masked):
    result = syntaxjax.frequency_direction(masked)
    assert result["held_out_pearson"] > 0.8 > 0.2 > abs(result["untrained_pearson"])
    assert sum(row["tokens"] for row in result["tied"]["by_count"].values()) == result["tokens"]


def test_a_token_moved_among_the_unused_ones_ranks_first(causal):
    table = np.random.default_rng(0).normal(size=(420, 16))
    table[333] = table[causal.tokenizer.never_used_ids].mean(0)
    result = syntaxjax.undertrained_tokens(with_table(causal, table), verify=True)
    assert result["candidates"][0]["id"] == 333
    # This model repeats nothing, so failing to repeat a token shows nothing.
    assert result["confirmed"] == 0


def test_steering_shifts_frequency_in_the_direction_of_its_sign(causal, tmp_path):
    text = write(tmp_path / "one.txt", "The\n")
    result = syntaxjax.frequency_steering(causal, text)
    first = softmax(log_probabilities(causal, [causal.tokenizer.special("start")])[0])
    assert len(causal.tokenizer.encode(["The"])[0]) == 1
    expected = first @ np.log10(causal.run.token_counts + 1)
    assert result["expected_log10_count"] == pytest.approx(expected, abs=1e-5)
    rows = syntaxjax.frequency_steering(causal, write(text, "\n".join(SENTENCES)))["strengths"]
    assert all(np.sign(row["shift"]) == np.sign(row["strength"]) for row in rows)


@pytest.mark.slow
def test_gpt2s_glitch_tokens_are_candidates():
    candidates = syntaxjax.undertrained_tokens("gpt2")["candidates"]
    assert len(candidates) <= 0.02 * 50257
    assert {30905, 30212} <= {candidate["id"] for candidate in candidates}


@pytest.mark.slow
def test_the_filters_keep_the_known_numbers_of_blimp_pairs(public_data):
    tokenizer, pairs = load_tokenizer("bert-base-uncased"), list(PairFiles(public_data / "blimp"))
    good, bad = (tokenizer.encode([pair[side] for pair in pairs]) for side in (0, 1))
    counts = np.ones(tokenizer.size)
    for name, kept in (("default", 48_844), ("authors", 54_134)):
        deltas = [pair_delta(g.ids, b.ids, counts, name) for g, b in zip(good, bad, strict=True)]
        assert np.isfinite(deltas).sum() == kept
