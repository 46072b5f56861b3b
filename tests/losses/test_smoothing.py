from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from support import reference

import syntaxjax
from syntaxjax.losses.attention_penalty import AttentionPenalty
from syntaxjax.losses.smoothing import Smoothing, uniform_cross_entropy

REFERENCE = reference("smoothing")
LOGITS, COUNTS = np.array(REFERENCE["logits"], np.float32), np.array(REFERENCE["counts"])
TOLERANCE = REFERENCE["tolerance"]


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: f"{c['objective']}-{c['alpha']}")
def test_losses_targets_and_gradients_match_the_reference(case):
    labels, expected = np.full(LOGITS.shape[:2], -100), case["default"]
    for row, position, label in case["scored"]:
        labels[row, position] = label
    scored = tuple(np.array(case["scored"]).T[:2])

    def losses(logits):
        return syntaxjax.smoothed_cross_entropy(
            logits, labels, COUNTS, alpha=case["alpha"], temperature=case["temperature"]
        )

    count = len(case["scored"])
    loss, gradient = jax.jit(jax.value_and_grad(lambda z: losses(z).sum() / count))(LOGITS)
    targets = (softmax(LOGITS, axis=-1) - count * gradient)[scored]
    assert loss == pytest.approx(expected["loss"], abs=TOLERANCE["loss_abs"])
    checks = [("losses", losses(LOGITS)[scored], "loss_abs"), ("targets", targets, "targets_abs")]
    if "grad_logits" in expected:
        checks.append(("grad_logits", gradient[scored], "grad_abs"))
    assert not gradient[labels < 0].any()
    for name, found, tolerance in checks:
        np.testing.assert_allclose(found, expected[name], atol=TOLERANCE[tolerance], rtol=0)


@pytest.mark.parametrize("case", REFERENCE["uniform_label_smoothing"]["cases"])
def test_uniform_smoothing_matches_the_reference(case):
    labels = np.array(REFERENCE["uniform_label_smoothing"]["labels"])
    loss = uniform_cross_entropy(LOGITS, labels, case["alpha"]).sum() / (labels >= 0).sum()
    assert loss == pytest.approx(case["loss"], abs=TOLERANCE["loss_abs"])


@given(st.integers(0, 2**16), st.floats(0, 1), st.floats(-20, 20))
def test_the_loss_is_linear_in_alpha_and_ignores_a_shift_of_the_logits(seed, alpha, shift):
    generator = np.random.default_rng(seed)
    logits, labels = generator.normal(size=(3, 12)), generator.integers(12, size=3)
    plain = -log_softmax(logits, axis=-1)[np.arange(3), labels]
    full = syntaxjax.smoothed_cross_entropy(logits, labels, COUNTS, alpha=1.0)
    found = syntaxjax.smoothed_cross_entropy(logits + shift, labels, COUNTS, alpha=alpha)
    np.testing.assert_allclose(found, (1 - alpha) * plain + alpha * full, atol=2e-5)


@pytest.mark.parametrize("temperature", [1e-3, 0.025, 5.0])
@pytest.mark.parametrize("counted", [1, 7], ids=["one token has counts", "most have"])
def test_training_smooths_as_the_formula_says(temperature, counted):
    counts = np.array([[4, 0, 0], [9, 0, 0], [0, 3, 0], [1, 0, 5], [0, 0, 2], [2, 0, 9], [7, 0, 1]])
    counts = np.pad(counts[:counted], ((0, 9 - counted), (0, 0)))
    logits = np.random.default_rng(0).normal(size=(9, 9)).astype(np.float32)
    targets, profiles = np.eye(9), counts / np.maximum(np.linalg.norm(counts, axis=1), 1)[:, None]
    for label in range(counted if counted > 1 else 0):
        others = np.delete(np.arange(counted), label)
        targets[label, others] = 0.3 * softmax(profiles[others] @ profiles[label] / temperature)
        targets[label, label] = 0.7

    loss = Smoothing(kind="syntactic", temperature=temperature)
    architecture = SimpleNamespace(vocab_size=9, vocab_padding=3)
    loss.context = SimpleNamespace(architecture=architecture, pos_counts=counts)
    padded = np.pad(logits, ((0, 0), (0, 3)), constant_values=-1e30)
    losses, backward = jax.vjp(
        jax.jit(lambda z: loss.reduce_logits(z, np.arange(9), {"alpha": 0.3})), padded
    )
    np.testing.assert_allclose(losses, -np.sum(targets * log_softmax(logits, 1), 1), atol=1e-5)
    (gradient,) = backward(np.ones(9, np.float32))
    np.testing.assert_allclose(gradient[:, :9], softmax(logits, 1) - targets, atol=1e-5)


@pytest.mark.parametrize("case", REFERENCE["pacing"]["cases"])
def test_pacing_matches_the_reference(case):
    for curve, gates in case["gate"].items():
        pacing = Smoothing(
            alpha=case["gate_start"],
            final_alpha=case["gate_end"],
            pacing=curve,
            start_fraction=case["start_fraction"],
            end_fraction=case["end_fraction"],
        )
        found = [pacing.schedule(step, case["total_steps"])["alpha"] for step in case["steps"]]
        np.testing.assert_allclose(found, gates, atol=TOLERANCE["pacing_abs"], rtol=0)


def test_a_weight_changes_at_its_step_and_0_turns_the_loss_off():
    loss = AttentionPenalty(weight=0.5, changes=((3, 0.0), (5, -1.0)))
    expected = [{"weight": 0.5}] * 3 + [None, None, {"weight": -1}]
    assert [loss.schedule(step, 6) for step in range(6)] == expected
