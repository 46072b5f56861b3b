"""A wrong argument of a public loss is refused. Under `jit` a wrong value gives NaN."""

import jax
import numpy as np
import pytest
from support import SENTENCES

import syntaxjax
from syntaxjax.losses.base import Words, mean_over_labels

RANDOM = np.random.default_rng(0)
PENALTY = {
    "queries": RANDOM.normal(size=(1, 2, 4, 2, 3)),
    "keys": RANDOM.normal(size=(1, 2, 4, 2, 3)),
    "word_ids": np.array([[0, 1, 1, -1], [0, 1, 2, 3]]),
    "parents": np.array([[2, 0, 0, -1], [2, 0, 2, 3]]),
    "mask": np.array([[1, 1, 1, 0], [1, 1, 1, 1]]),
}
SMOOTHING = {
    "logits": RANDOM.normal(size=(2, 3)),
    "labels": np.array([2, -100]),
    "pos_counts": np.array([[5.0, 0], [9, 1], [0, 7]]),
    "alpha": np.array(0.2),
    "temperature": np.array(0.1),
}


def with_gradient(function):
    """Compiled once. The gradient is by the first argument."""

    def both(first, *rest):
        return function(first, *rest), jax.grad(lambda x: function(x, *rest).sum())(first)

    return jax.jit(both)


LOSSES = [
    (function, arguments, with_gradient(function))
    for function, arguments in (
        (syntaxjax.attention_penalty, PENALTY),
        (syntaxjax.smoothed_cross_entropy, SMOOTHING),
    )
]


def loss_with(name):
    return next(loss for loss in LOSSES if name in loss[1])


@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("parents", (0, 0), 5),
        ("parents", (0, 0), -2),
        ("parents", (0, 0), 3),  # padding
        ("parents", (0, 0), 4),
        ("parents", (0, 0), 1),  # itself, as when parents are counted from 0
        ("word_ids", (0, 0), 4),
        ("word_ids", (0, 3), -2),
        ("word_ids", (0, 3), 1),  # under the mask
        ("mask", (0, 3), -10_000),  # a mask that is meant to be added to the scores
        ("labels", 0, 3),
        ("pos_counts", (1, 1), -1),
        ("pos_counts", (1, 1), np.nan),
        ("alpha", (), 20),
        ("temperature", (), -0.1),
    ],
)
def test_a_value_out_of_range(name, at, value):
    function, valid, compiled = loss_with(name)
    wrong = valid | {name: valid[name].copy()}
    wrong[name][at] = value
    with pytest.raises(syntaxjax.UserError, match=f"^{name}"):
        function(**wrong)
    assert all(np.isfinite(x).all() for x in compiled(*valid.values()))
    losses, gradient = compiled(*wrong.values())
    assert np.isnan(losses[0]) and np.isnan(gradient).any()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("queries", lambda x: x[0]),
        ("keys", lambda x: x[:, :, :, :1]),
        ("word_ids", lambda x: x[:1]),
        ("word_ids", lambda x: x + 0.5),
        ("parents", lambda x: x[:1]),
        ("parents", lambda x: x[0]),
        ("mask", lambda x: x[:1]),
        ("mask", lambda x: x[:, :, None]),
        ("labels", lambda x: x[:1]),
        ("labels", lambda x: x + 0.5),
        ("alpha", lambda x: np.full((2, 1), x)),
        ("temperature", lambda x: np.full(3, x)),
    ],
)
def test_a_wrong_shape_or_type(name, change):
    function, valid, compiled = loss_with(name)
    for call in (function, compiled):
        with pytest.raises(syntaxjax.UserError, match=f"^{name}"):
            call(*(valid | {name: change(valid[name])}).values())


WORD_IDS, EVEN = np.array([[0, 1, 1, 2]]), np.full((1, 1, 4, 4), 0.25)
STATES = RANDOM.normal(size=(1, 4, 2))
# Three words of one, two and one tokens, and a column of padding.
TREE_LOSSES = {
    syntaxjax.parent_head_loss: {
        "attention": EVEN,
        "word_ids": WORD_IDS,
        "parents": np.array([[2, 0, 2, -1]]),
        "causal": False,
    },
    syntaxjax.tree_planting_loss: {
        "attention": EVEN,
        "word_ids": WORD_IDS,
        "distances": np.array([[[0, 1, 2, -1], [1, 0, 1, -1], [2, 1, 0, -1], [-1] * 4]]),
        "causal": False,
    },
    syntaxjax.tag_head_loss: {
        "states": STATES,
        "word_ids": WORD_IDS,
        "tags": np.array([[0, 1, 0, -1]]),
        "kernel": np.eye(2),
        "bias": np.zeros(2),
    },
    syntaxjax.treereg_loss: {
        "states": STATES,
        "brackets": syntaxjax.Brackets(
            *np.array([[[0, 1, 0, 1]], [[0, 0, 0, 1]], [[0, 4, 0, 4]], [[0, 0, 0, 0]]])
        ),
    },
}


@pytest.mark.parametrize(
    ("function", "name", "change"),
    [
        (syntaxjax.parent_head_loss, "parents", lambda x: np.array([[1, -1, 1, -1]])),  # from 0
        (syntaxjax.parent_head_loss, "parents", lambda x: np.array([[4, 0, 2, -1]])),
        (syntaxjax.tree_planting_loss, "word_ids", lambda x: x + 2),
        (syntaxjax.tree_planting_loss, "distances", abs),
        (syntaxjax.tag_head_loss, "tags", lambda x: 2 * x),
        (syntaxjax.tag_head_loss, "tags", lambda x: x.clip(0)),  # padded with a real tag
        (syntaxjax.treereg_loss, "brackets", lambda x: x._replace(end=x.end - 1)),
    ],
)
def test_a_tree_loss_with_a_value_out_of_range(function, name, change):
    valid = TREE_LOSSES[function]
    wrong = valid | {name: change(valid[name])}
    compiled = jax.jit(jax.value_and_grad(lambda *arguments: function(*arguments).mean()))
    assert all(np.isfinite(x).all() for x in compiled(*valid.values()))
    assert all(np.isnan(x).any() for x in compiled(*wrong.values()))
    with pytest.raises(syntaxjax.UserError, match=f"^{name}"):
        function(**wrong)


@pytest.mark.parametrize("function", TREE_LOSSES)
def test_a_tree_loss_does_not_broadcast(function):
    valid = TREE_LOSSES[function]
    for name, value in valid.items():
        with_axis = jax.tree.map(lambda x: np.asarray(x)[None, None], value)
        with pytest.raises(syntaxjax.UserError, match=f"^{name}.* has the shape"):
            jax.eval_shape(function, **valid | {name: with_axis})


def test_the_mean_over_nothing_is_zero():
    terms = [syntaxjax.LossTerm(6.0, divisor, weight=5) for divisor in (4, 0, None)]
    assert [term.mean() for term in terms] == [1.5, 0, 6]


def test_arcs_to_words_that_were_cut_off_are_dropped():
    *_, compiled = loss_with("parents")
    whole, cut = (
        compiled(*(PENALTY | {"parents": np.array([parents, [0] * 4])}).values())[0]
        for parents in ([2, 4, 4, 0], [2, 0, -1, -1])
    )
    assert whole[0] == cut[0] > 0


def test_what_a_loss_of_ones_own_calls_does_not_broadcast():
    batch = {"word_ids": PENALTY["word_ids"], "labels": PENALTY["word_ids"]}
    words = Words(batch, ())
    for function, shape in (
        (words.mean, (1, 4, 3)),
        (words.attention, (2, 4, 4)),
        (lambda values: mean_over_labels(values, batch), (2, 1)),
    ):
        with pytest.raises(syntaxjax.UserError, match="has the shape"):
            function(np.ones(shape))


def test_a_models_loss_function_checks_its_batch(causal):
    loss, batch = syntaxjax.loss_function(causal), syntaxjax.example_batch(causal, SENTENCES[:2])
    compiled = jax.jit(loss)
    assert np.isfinite(compiled(causal.params, batch))
    for name in ("tokens", "positions"):
        wrong = batch | {name: batch[name] - batch[name].max()}
        with pytest.raises(syntaxjax.UserError, match=f"^{name}"):
            loss(causal.params, wrong)
        assert np.isnan(compiled(causal.params, wrong))
