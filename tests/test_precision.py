"""The precision of learning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import TINY, train
from pytest import approx

import valuerl
from valuerl.networks import convolution, products
from valuerl.networks.products import layer_product, precision, product

SHORT = TINY | {"algo": "dqn", "steps": 200, "eval_every": 0}


def test_bfloat16_rounds_the_factors_of_a_layer_and_its_gradient_and_no_sum():
    x, weight = jnp.array([[1 + 2**-10, 2**-12]]), jnp.array([[1.0], [3 + 2**-10]])
    with precision("bfloat16"):
        y, backward = jax.vjp(layer_product, x, weight)
        of_x, of_weight = backward(jnp.array([[3 + 2**-10]]))
        assert product(x, weight) > 1 + 2**-10  # What optimisers use.
    assert y == 1 + 3 * 2**-12
    assert of_x.tolist() == [[3, 9]] and of_weight.tolist() == [[3], [3 * 2**-12]]


@pytest.mark.parametrize("name", ["float32", "tf32", "bfloat16"])
def test_a_gpus_convolution_asks_for_the_precision_and_has_the_true_gradient(name, monkeypatch):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f4") for s in [(2, 5, 5, 3), (3, 3, 3, 4)])

    def gradient():
        layer = convolution.Convolution
        return jax.jit(jax.grad(lambda k: (layer(k, jnp.zeros(4), 1)(x) ** 2).sum()))

    exact = gradient()(kernel)
    for module in (convolution, products):
        monkeypatch.setattr(module, "has_accelerator", lambda: True)
    with precision(name):
        on_gpu = gradient()
        program, found = str(on_gpu.trace(kernel).jaxpr), on_gpu(kernel)
    signs = {"float32": "Precision.HIGHEST,", "tf32": "Precision.HIGH,", "bfloat16": "bf16["}
    assert [key for key, sign in signs.items() if sign in program] == [name]
    assert found.dtype == "float32" and abs(found - exact).max() < 0.02 * abs(exact).max()


def test_a_run_learns_in_bfloat16_and_its_policy_is_in_float32():
    exact, rounded = (train("probes:Beacon-v0", SHORT, precision=x) for x in (None, "bfloat16"))
    assert (exact.settings["precision"], rounded.settings["precision"]) == ("float32", "bfloat16")
    with valuerl.make_env("probes:Beacon-v0") as env:
        seen, _ = env.reset(seed=0)
    q, expected = rounded.policy.q_values(seen), exact.policy.q_values(seen)
    assert q == approx(expected, abs=0.02) and (q != expected).all()
    with pytest.raises(valuerl.UsageError, match="bfloat16"):
        train("CartPole-v1", precision="float16")
