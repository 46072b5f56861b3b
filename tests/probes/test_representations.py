import dataclasses
import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from support import SENTENCES, command, log_probabilities, reference, write

import syntaxjax
from syntaxjax.inference.batches import stack
from syntaxjax.models.networks import bind
from syntaxjax.probes.behaviour.context import span_around
from syntaxjax.probes.representations.cka import linear_cka
from syntaxjax.runs.loading import untrained_model


@pytest.fixture(scope="module")
def masked(masked):
    return dataclasses.replace(masked, trained_length=64)  # so that no sentence is split


@pytest.fixture(scope="module")
def causal(causal):
    return dataclasses.replace(causal, trained_length=64)


@pytest.fixture
def text(tmp_path):
    return write(tmp_path / "text.txt", "\n".join(SENTENCES))


def text_states(model):
    """For each sentence, [layers + 1, text tokens, D]."""
    end = None if model.objective.causal else -1
    return [each["hidden_states"][:, 1:end] for each in syntaxjax.activations(model, SENTENCES)]


def test_anisotropy_is_the_mean_over_all_pairs_from_different_sentences(model, text):
    expected = [
        np.concatenate(
            [
                1 - cdist(a[layer], b[layer], "cosine").ravel()
                for a, b in itertools.combinations(text_states(model), 2)
            ]
        ).mean()
        for layer in range(3)
    ]
    result = syntaxjax.anisotropy(model, text)
    np.testing.assert_allclose(result["per_layer"], expected, atol=1e-6)
    assert result["anisotropy"] == pytest.approx(np.mean(expected[1:]), abs=1e-6)
    table = 1 - pdist(model.params["body"]["tokens"]["embedding"], "cosine").mean()
    assert result["embedding_tables"] == {"tied": pytest.approx(table)}
    untrained = syntaxjax.anisotropy(untrained_model(model), text)
    assert result["untrained_anisotropy"] == untrained["anisotropy"] != result["anisotropy"]


@pytest.mark.parametrize(
    ("probe", "key"), [("anisotropy", "anisotropy"), ("attention_entropy", "entropy")]
)
def test_the_jackknife_is_the_headline_without_each_sentence(causal, probe, key):
    sentences = ["The dog sleeps.", "Birds fly.", "A cat sees the birds.", "Dogs run."]
    measure = getattr(syntaxjax, probe)
    whole = measure(causal, sentences)
    without = [measure(causal, sentences[:n] + sentences[n + 1 :])[key] for n in range(4)]
    assert whole["jackknife"] == pytest.approx(without, abs=1e-5)
    assert whole["interval"][0] < whole[key] < whole["interval"][1]


@pytest.mark.slow
def test_berts_anisotropy_matches_the_reference(tmp_path, capsys):
    stored = reference("anisotropy")
    file = write(tmp_path / "text.txt", "\n".join(stored["sentences"]))
    result = command(capsys, "eval", "anisotropy", "--model", stored["model"], "--data", file)
    expected = stored["expected"]["cross_sentence"]
    np.testing.assert_allclose(result["per_layer"], expected["per_layer"], atol=1e-4, rtol=0)
    assert result["token_pairs"] == expected["n_ordered_pairs"]


@pytest.mark.parametrize(
    "probe", ["anisotropy", "perplexity", "attention_entropy", "minimal_pairs"]
)
def test_memory_does_not_grow_with_the_data(causal, tmp_path, probe, monkeypatch):
    for size in (
        "inference.text._ENCODED_AT_ONCE",
        "inference.pair_scores._SCORED_AT_ONCE",
        "probes.behaviour.perplexity._SCORED_AT_ONCE",
    ):
        monkeypatch.setattr(f"syntaxjax.{size}", 100)

    def peak(lines):
        line = '{"text": "Birds fly.", "good": "Birds fly.", "bad": "Birds flies."}\n'
        file = write(tmp_path / f"{lines}.jsonl", line * lines)
        tracemalloc.start()
        getattr(syntaxjax, probe)(causal, file, limit=None)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(750)  # the first call also pays for what is allocated once
    assert peak(3000) < 1.3 * peak(750)


@pytest.mark.parametrize("dimension", [1, 2, 5])
def test_twonn_recovers_the_dimension_of_a_sphere(dimension):
    generator = np.random.default_rng(0)
    points = generator.normal(size=(2000, dimension + 1))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    points = points @ np.linalg.qr(generator.normal(size=(30, dimension + 1)))[0].T
    assert syntaxjax.twonn(points) == pytest.approx(dimension, rel=0.1)
    halved = syntaxjax.twonn(points, distance="cosine")
    assert halved == pytest.approx(syntaxjax.twonn(points) / 2, rel=1e-3)


def test_intrinsic_dimension_takes_each_sentences_vector_once(model, text):
    at = -1 if model.objective.causal else 0
    vectors = [each["hidden_states"][-1, at] for each in syntaxjax.activations(model, SENTENCES)]
    result = syntaxjax.intrinsic_dimension(model, write(text, "\n".join(SENTENCES * 2)))
    assert result["points"] == len(SENTENCES)
    assert result["dimension"] == pytest.approx(syntaxjax.twonn(vectors), rel=1e-3)


def cka_from_gram_matrices(x, y):
    centre = np.eye(len(x)) - 1 / len(x)
    k, m = (centre @ z @ z.T @ centre for z in (x, y))
    return np.sum(k * m) / np.sqrt(np.sum(k * k) * np.sum(m * m))


@given(st.integers(0, 1000))
def test_cka_ignores_rotation_scale_and_shift(seed):
    x, y, rotation = np.random.default_rng(seed).normal(size=(3, 6, 6))
    moved = 3 * x @ np.linalg.qr(rotation)[0] + 1
    assert linear_cka(moved, y) == pytest.approx(cka_from_gram_matrices(x, y))


def test_cka_of_two_models(masked, causal, text):
    x, y = (np.array([s[-1].mean(0) for s in text_states(model)]) for model in (masked, causal))
    found = syntaxjax.cka(masked, text, other=causal)["cka"]
    assert found == pytest.approx(cka_from_gram_matrices(x, y), abs=1e-4)


def test_weight_norm_counts_a_tied_table_once(masked):
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(masked.params)])
    result = syntaxjax.weight_norm(masked)
    assert result["weight_norm"] == pytest.approx(np.linalg.norm(flat), rel=1e-6)
    assert 420 * 16 < result["parameters"] < 2 * 420 * 16 + 1000


def test_fisher_is_the_mean_squared_gradient_of_a_sentence(causal, text):
    def squared_gradient(ids):
        def loss(params):
            network = bind(causal.architecture, params)
            rows = stack([{"tokens": ids, "causal": True}], 1, len(ids))
            logits = network.logits(network.body(rows).final[0])
            return -jax.nn.log_softmax(logits)[np.arange(len(ids) - 1), np.array(ids[1:])].mean()

        gradient = jax.jit(jax.grad(loss))(causal.params)
        return sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient))

    squares = [
        squared_gradient(each["ids"]) for each in syntaxjax.activations(causal, SENTENCES[:2])
    ]
    result = syntaxjax.empirical_fisher(causal, text, limit=2, control=False)
    assert result["fisher"] == pytest.approx(np.mean(squares), rel=1e-4)
    assert result["standard_error"] == pytest.approx(stats.sem(squares), rel=1e-3)


def test_attention_entropy(model, text):
    maps = [each["attention"] for each in syntaxjax.activations(model, SENTENCES, attention=True)]
    expected = np.concatenate([stats.entropy(each, axis=-1) for each in maps], axis=-1).mean(-1)
    np.testing.assert_allclose(syntaxjax.attention_entropy(model, text)["per_head"], expected, 1e-5)
    # Small random weights attend evenly.
    untrained = syntaxjax.attention_entropy(model.run.path / "checkpoints" / "0", text)
    assert untrained["entropy"] == pytest.approx(untrained["uniform_entropy"], abs=1e-3)


@given(st.integers(1, 40), st.floats(0, 0.999), st.floats(0, 0.999))
def test_context_spans_are_nested_and_hold_the_target(length, place, share):
    target, inner = int(place * length), None
    for size in (1, 2, 4, 8, 16, 64):
        start, end = span_around(target, size, share, length)
        assert 0 <= start <= target < end <= length
        assert end - start == min(size + 1, length)
        assert not inner or (start <= inner[0] and inner[1] <= end)
        inner = start, end


def test_a_context_of_one_is_a_neighbour_alone(masked, text):
    ids, special = masked.tokenizer.encode(SENTENCES[:1])[0].ids, masked.tokenizer.special

    def score(span, at):
        shown = [special("start"), *span[:at], special("mask"), *span[at + 1 :], special("end")]
        return pytest.approx(log_probabilities(masked, shown)[at + 1, span[at]], abs=1e-5)

    sizes = syntaxjax.context_window(masked, text, limit=1, sizes=[1])["sizes"]
    (at,) = [at for at in range(len(ids)) if score(ids, at) == sizes["whole"]["log_probability"]]
    spans = [(ids[s : s + 2], at - s) for s in (at - 1, at) if 0 <= s < len(ids) - 1]
    assert sizes["1"]["log_probability"] in [score(*span) for span in spans]
