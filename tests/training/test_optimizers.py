"""The optimisers against plain NumPy, and all of a recipe's keys in runs that resume."""

import jax
import numpy as np
import optax
import pytest
from support import config_for, logged

import syntaxjax
from syntaxjax.config.keys import OptimizerKeys
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.train import pretrain
from syntaxjax.runs.validation import validate
from syntaxjax.training.optimizer import optimizer_of, rate_schedule

RATE, DECAY = 0.1, 0.3
OF_ADAM = {"beta1": 0.9, "beta2": 0.98, "epsilon": 1e-8, "weight_decay": DECAY, "clip_norm": 0}
SHAPES = {
    "body": {"tokens": (9, 4), "blocks": {0: {"kernel": (4, 6), "bias": (6,)}}},
    "head_dense": (4, 4),
    "losses": {"own": {"blocks": (4, 4)}},
}


def drawn(seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: random.normal(size=shape), SHAPES, is_leaf=lambda x: isinstance(x, tuple)
    )


def three_steps(rate=RATE, **keys):
    """The weights at each step, and their average at the end."""
    optimizer, history = optimizer_of(OptimizerKeys(**OF_ADAM, **keys), steps=3), [drawn(0)]
    state, ema_state = optimizer.tx.init(history[0]), optimizer.ema.init(history[0])
    for step in (1, 2, 3):
        updates, state = jax.jit(optimizer.tx.update)(drawn(step), state, history[-1])
        history.append(optax.apply_updates(history[-1], optax.tree.scale(rate, updates)))
        _, ema_state = optimizer.ema.update(history[-1], ema_state)
    return history, optimizer.average(ema_state, 3)


def adam_directions(gradients):
    mean = square = 0
    for step, gradient in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.98 * square + 0.02 * gradient**2
        yield mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.98**step)) + 1e-8)


def test_lamb_scales_each_matrix_by_its_norm_and_spares_vectors():
    def expected(weight, *gradients):
        for direction in adam_directions(gradients):
            if weight.ndim == 2:
                direction = direction + DECAY * weight
                direction *= np.linalg.norm(weight) / np.linalg.norm(direction)
            weight = weight - RATE * direction
        return weight

    found = three_steps(kind="lamb")[0][-1]
    wanted = jax.tree.map(expected, *map(drawn, range(4)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)


def test_muon_orthogonalises_the_blocks_matrices_and_nothing_else():
    def expected(weight, *gradients):
        if weight.shape != (4, 6):
            for direction in adam_directions(gradients):
                weight = weight - RATE * (direction + DECAY * weight * (weight.ndim == 2))
            return weight
        mean = 0
        for step, gradient in enumerate(gradients, 1):
            mean = 0.8 * mean + 0.2 * gradient
            ahead = 0.8 * mean / (1 - 0.8 ** (step + 1)) + 0.2 * gradient / (1 - 0.8**step)
            left, values, right = np.linalg.svd(ahead / np.linalg.norm(ahead), full_matrices=False)
            for _ in range(5):  # Newton-Schulz acts on the singular values alone
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            direction = 0.2 * np.sqrt(6) * (left * values) @ right
            weight = weight - 2 * RATE * (direction + DECAY * weight)
        return weight

    found = three_steps(kind="muon", momentum=0.8, muon_factor=2)[0][-1]
    wanted = jax.tree.map(expected, *map(drawn, range(4)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)


def test_muon_batches_its_matrices_and_keeps_the_updates_and_state_of_optax():
    shapes, random = [(4, 6), (6, 4), (5, 5), (4, 6), (5, 5), (6, 4)], np.random.default_rng(0)
    params, *gradients = (
        {"blocks": {n: n * random.normal(size=shape) for n, shape in enumerate(shapes)}}
        for _ in range(3)
    )
    keys = OptimizerKeys(**OF_ADAM, kind="muon", momentum=0.8, muon_factor=2)
    muon = optax.contrib.muon(2, beta=0.8, weight_decay=DECAY, consistent_rms=0.2)
    groups = optax.partition({"adam": optax.adamw(1.0), "muon": muon}, lambda _: "muon")
    ours, stock = optimizer_of(keys, 2).tx, optax.chain(optax.identity(), groups)

    def two_steps(tx):
        update, state = jax.jit(tx.update), tx.init(params)
        for gradient in gradients:
            updates, state = update(gradient, state, params)
        return dict(jax.tree.leaves_with_path((updates, state)))

    found, wanted = two_steps(ours), two_steps(stock)
    assert found.keys() == wanted.keys()
    for path in wanted:
        np.testing.assert_allclose(found[path], wanted[path], atol=2e-5)
    traced = jax.jit(ours.update).trace(params, ours.init(params), params)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert (text.count("stablehlo.while"), text.count("stablehlo.dot_general")) == (2, 6)


def test_the_average_is_of_the_weights_after_each_update():
    (_, *history), average = three_steps(average_decay=0.5)
    jax.tree.map(np.testing.assert_allclose, history, three_steps()[0][1:])
    wanted = jax.tree.map(lambda a, b, c: (a + 2 * b + 4 * c) / 7, *history)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), average, wanted)


def test_a_slow_average_of_weights_that_stand_still_is_those_weights():
    history, average = three_steps(rate=0, average_decay=0.9999)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), average, history[0])


def test_wsd_warms_up_holds_and_falls():
    rates = list(map(rate_schedule(1, 2, 10, "wsd", 0.4), range(10)))
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


class Interrupted(Exception):
    pass


EVERYTHING = {
    "optimizer.decay": "wsd",
    "optimizer.average_decay": 0.7,
    "optimizer.weight_decay": 0.1,
    "masking.start_rate": 0.4,
    "z_loss.weight": 0.01,
    "model.layers": 1,
    "model.dropout": 0.1,
    "train.steps": 6,
    "checkpoint.every": 3,
    "probes.every": 1,
}
LAMB = {"optimizer.kind": "lamb", "masking.unit": "word", "mesh.fsdp": 2, "train.devices": 2}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("hybrid:tiny", {"masking.unit": "span", "train.accumulate": 2}),
        pytest.param("mlm:tiny", LAMB, marks=pytest.mark.slow),
    ],
    ids=["muon", "lamb"],
)
def test_a_run_with_every_ingredient_resumes_exactly(dataset, tmp_path, name, keys):
    def interrupt(model):
        if model.step == 5:
            raise Interrupted
        return []

    def config():
        return config_for(dataset, EVERYTHING | keys, name)

    whole = syntaxjax.train(config(), tmp_path / "whole")
    with pytest.raises(Interrupted):
        pretrain(set_up_run(validate(config())), tmp_path / "cut", probe=interrupt)
    syntaxjax.train(config(), tmp_path / "cut")
    for key in ("loss", "dev_cross_entropy"):
        assert logged(tmp_path / "cut", key) == logged(tmp_path / "whole", key)
    jax.tree.map(
        np.testing.assert_array_equal, syntaxjax.load_model(tmp_path / "cut").params, whole.params
    )
    cross_entropy, z_loss = (
        np.array(logged(whole.run.path, k)) for k in ("cross_entropy", "z_loss")
    )
    np.testing.assert_allclose(logged(whole.run.path), cross_entropy + 0.01 * z_loss, rtol=1e-6)


@pytest.mark.slow
def test_the_saved_and_measured_model_is_the_average(dataset, tmp_path):
    keys = {"train.steps": 2, "checkpoint.every": 1, "model.layers": 1}
    plain = syntaxjax.train(config_for(dataset, keys), tmp_path / "plain")
    syntaxjax.train(config_for(dataset, keys | {"optimizer.average_decay": 0.5}), tmp_path / "mean")
    first = syntaxjax.load_model(tmp_path / "plain" / "checkpoints" / "1")
    jax.tree.map(
        lambda a, b, mean: np.testing.assert_allclose(mean, (a + 2 * b) / 3, atol=1e-6),
        *(first.params, plain.params, syntaxjax.load_model(tmp_path / "mean").params),
    )
    assert logged(tmp_path / "mean") == pytest.approx(logged(tmp_path / "plain"))
    held_out = [logged(tmp_path / run, "dev_cross_entropy") for run in ("plain", "mean")]
    assert held_out[0][-1] < held_out[1][-1] < held_out[1][0]
