import jax
import numpy as np
import pytest
from support import reference

import syntaxjax
from syntaxjax.losses.attention_penalty import arc_attention, word_attention

REFERENCE = reference("attention_penalty")
INPUTS = {name: np.array(value) for name, value in REFERENCE["inputs"].items()}
EXPECTED = REFERENCE["expected"]


def penalty(q, k, **options):
    rest = (INPUTS[name] for name in ("word_ids", "parents", "token_mask"))
    return syntaxjax.attention_penalty(q.swapaxes(2, 3), k.swapaxes(2, 3), *rest, **options)


def assert_matches(found, name):
    np.testing.assert_allclose(found, EXPECTED[name], atol=1e-5, rtol=0)


def test_word_attention():
    found = [word_attention(layer, INPUTS["word_ids"], 4) for layer in INPUTS["attention"]]
    assert_matches(found, "word_attention")


@pytest.mark.parametrize("on_cpu", [False, True])
def test_arcs_and_their_gradient_are_those_of_the_attention_between_words(on_cpu):
    word_ids, parents = (
        np.pad(INPUTS["word_ids"], ((0, 0), (0, 4)), constant_values=-1),
        INPUTS["parents"],
    )
    weights, factors = (np.random.default_rng(0).random((3, 2, *n)) for n in ((12, 12), (2, 4)))
    is_parent = (parents[:, None, :, None] - 1 == np.arange(4)) * 1.0

    def expected(weights):
        between = word_attention(weights, word_ids, 4)
        return jax.numpy.stack([(x * is_parent).sum(axis=3) for x in (between, between.mT)], 2)

    def with_gradient(function):
        return jax.jit(
            lambda x: (function(x), jax.grad(lambda x: (function(x) * factors).sum())(x))
        )

    found = with_gradient(lambda x: arc_attention(x, word_ids, parents, on_cpu))(weights)
    for ours, wanted in zip(found, with_gradient(expected)(weights), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-6)


def test_penalty_of_each_sequence():
    assert_matches(penalty(INPUTS["q"], INPUTS["k"]), "penalty_per_sequence")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"direction": "dependent_to_parent"}, "penalty_sum_dependent_to_parent_only"),
        ({"direction": "parent_to_dependent"}, "penalty_sum_parent_to_dependent_only"),
        ({"kind": "uniform"}, "penalty_sum_over_all_layers_and_heads_instead_of_max"),
    ],
)
def test_variants(options, name):
    assert_matches(penalty(INPUTS["q"], INPUTS["k"], **options).sum(), name)


def test_gradients():
    q, k = jax.jit(jax.grad(lambda q, k: penalty(q, k).sum(), (0, 1)))(INPUTS["q"], INPUTS["k"])
    assert_matches(q, "grad_q_of_penalty_sum")
    assert_matches(k, "grad_k_of_penalty_sum")
