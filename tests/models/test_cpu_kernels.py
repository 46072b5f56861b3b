import jax
import jax.numpy as jnp
import numpy as np
import pytest

from syntaxjax.models import cpu_kernels


@pytest.mark.parametrize(
    ("ours", "reference", "shapes"),
    [
        (cpu_kernels.float32_matmul, jnp.matmul, [(5, 3), (3, 7)]),
        (cpu_kernels.float32_matmul, jnp.matmul, [(5, 7), (7, 3)]),
        (cpu_kernels.gelu, lambda x: jax.nn.gelu(x, approximate=False), [(40, 9)]),
        (cpu_kernels.softmax, jax.nn.softmax, [(2, 4, 9)]),
    ],
    ids=["widening", "narrowing", "gelu", "softmax"],
)
def test_values_and_gradients_are_those_of_automatic_differentiation(ours, reference, shapes):
    generator = np.random.default_rng(0)
    inputs = [3 * generator.standard_normal(shape, np.float32) for shape in shapes]
    (value, pull), (expected, expected_pull) = (jax.vjp(f, *inputs) for f in (ours, reference))
    change = generator.standard_normal(value.shape, np.float32)
    for got, wanted in zip((value, *pull(change)), (expected, *expected_pull(change)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("shapes", [[(5, 3), (3, 7)], [(5, 7), (7, 3)]])
def test_a_bfloat16_matmul_and_its_gradients_are_exact_for_the_rounded_operands(shapes):
    generator = np.random.default_rng(0)
    x, weights = (generator.standard_normal(shape, np.float32) for shape in shapes)
    value, pull = jax.vjp(cpu_kernels.bfloat16_matmul, x, weights)
    change = generator.standard_normal(value.shape, np.float32)
    got = (value, *pull(change))
    x, weights, change = (each.astype(jnp.bfloat16).astype(float) for each in (x, weights, change))
    for found, wanted in zip(got, (x @ weights, change @ weights.T, x.T @ change), strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=2e-6)
