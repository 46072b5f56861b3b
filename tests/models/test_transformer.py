import dataclasses

import jax
import numpy as np
import pytest

from syntaxjax.models.layers import dropout, dropout_seeds
from syntaxjax.models.networks import bind


def rows_of(*sequences, padding=0):
    parts = [(s, np.arange(len(s)), np.full(len(s), n + 1)) for n, s in enumerate(sequences)]
    columns = (
        np.pad(np.concatenate(part), (0, padding))[None] for part in zip(*parts, strict=True)
    )
    return dict(zip(("tokens", "positions", "segments"), columns, strict=True))


def final(model, rows, at=None, **changes):
    architecture = dataclasses.replace(model.architecture, **changes)
    rows = rows | {"causal": model.objective.causal}
    run = jax.jit(lambda params: bind(architecture, params).body(rows, at=at).final)
    return np.asarray(run(model.params)[0], np.float32)


FIRST, SECOND = np.arange(300, 307), np.arange(340, 345)


def test_a_packed_sentence_gives_what_it_gives_alone(model):
    packed = final(model, rows_of(FIRST, SECOND, padding=4))
    np.testing.assert_allclose(packed[:7], final(model, rows_of(FIRST)), atol=1e-5)
    np.testing.assert_allclose(packed[7:12], final(model, rows_of(SECOND)), atol=1e-5)


def test_chosen_positions_are_those_of_the_whole_output(model):
    chosen = final(model, rows_of(FIRST), at=np.array([[5, 1]]))
    np.testing.assert_allclose(chosen, final(model, rows_of(FIRST))[[5, 1]], atol=1e-5)


def test_only_a_masked_model_sees_later_tokens(model):
    changed = final(model, rows_of(np.append(FIRST[:-1], 400)))[:-1]
    assert np.array_equal(changed, final(model, rows_of(FIRST))[:-1]) == model.objective.causal


@pytest.mark.parametrize("dtype", ["bfloat16", "bfloat16_products"])
def test_bfloat16_is_close_to_float32_and_not_equal(masked, dtype):
    exact, rounded = (final(masked, rows_of(FIRST), dtype=d) for d in ("float32", dtype))
    assert 0 < np.abs(exact - rounded).max() < 0.1


def test_dropout_keeps_the_mean_and_differs_by_seed():
    first, second = (
        np.asarray(dropout(np.ones((200, 500)), 0.1, seed))
        for seed in dropout_seeds(jax.random.key(0), 2)
    )
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.004)
    assert first.mean() == pytest.approx(1, abs=0.005)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.01, abs=0.002)
    assert ((first[1:] == 0) & (first[:-1] == 0)).mean() == pytest.approx(0.01, abs=0.002)
