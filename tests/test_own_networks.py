"""Users' encoders and optimisers."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_parts
import pytest
from gymnasium import spaces
from probes import TINY, Bandit, outcome, train
from pytest import approx

import valuerl
from valuerl.runs.plan import plan_new
from valuerl.spaces.portable import as_text, from_text
from valuerl.storage.files import read_arrays

LIBRARIES = {"equinox": own_parts.equinox_encoder, "flax": own_parts.nnx_encoder}
OBSERVATION = np.float32([0.1, -0.2, 0.03, 0.4])


@pytest.fixture(params=LIBRARIES)
def encoder(request):
    pytest.importorskip(request.param)
    return LIBRARIES[request.param]


def weights(run):
    return read_arrays(Path(run, "policy.safetensors"))[0]


def test_an_encoder_trains_resumes_bit_for_bit_reloads_and_exports(encoder, cli):
    settings = {"network": encoder, "optimizer": own_parts.decaying, "keep": "last"}
    whole = train("CartPole-v1", **settings)
    with pytest.raises(ZeroDivisionError):
        train("CartPole-v1", **settings, out="run", callback=lambda _: 1 / 0)
    early = weights("run")
    assert cli("resume", "run")[0] == 0
    assert outcome("run") == outcome(whole)
    changed = {name for name, x in weights("run").items() if not np.array_equal(x, early[name])}
    own = {name for name in early if ".encoder." in name}
    assert {name for name in own if "constants" not in name} == own & changed != set()

    with pytest.raises(valuerl.UsageError, match=rf"network={encoder.__name__}\)"):
        valuerl.load("run")
    policy = valuerl.load("run", network=encoder)
    assert (policy.q_values(OBSERVATION) == whole.policy.q_values(OBSERVATION)).all()
    assert policy.q_values([OBSERVATION] * 2)[1] == approx(policy.q_values(OBSERVATION), rel=1e-5)
    assert cli("evaluate", "run", "--episodes", 1)[0] == 0
    pytest.importorskip("jax2onnx")
    assert cli("export", "run")[0] == 0


def test_encoders_run_in_a_study():
    for library in LIBRARIES:
        pytest.importorskip(library)
    content = TINY | {"envs": ["Pendulum-v1"], "seeds": 1, "steps": 200, "eval_every": 0}
    content["robustness"] = {"action_disturb": 1, "episodes": 1}
    content["variants"] = {
        "equinox": {"network": "own_parts:equinox_encoder", "algo": "td3"},
        "nnx": {"network": own_parts.nnx_encoder},
    }
    result = valuerl.study(content, workers=1, progress=False)
    assert not result.failed and [row["finished"] for row in result.summary] == [1, 1]


def test_an_encoder_gets_its_space_and_the_observation_as_they_are():
    eqx = pytest.importorskip("equinox")
    parts = [
        ("z", spaces.Box(np.float32([0, -np.inf]), np.float32([100, 5]))),
        ("a", spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary([2, 1])])),
        ("image", spaces.Box(0, 255, (6, 6, 1), np.uint8)),
        ("many", spaces.MultiDiscrete([2, 3], start=[1, 1])),
    ]
    space = spaces.Dict(parts, seed=0)
    assert from_text(as_text(space)) == space

    class Flat(eqx.Module):
        def __init__(self, observation_space, key):
            assert observation_space == space and list(observation_space) == list(space)

        def __call__(self, observation):
            assert list(observation) == list(space) and isinstance(observation["a"], tuple)
            return jnp.concatenate([x.ravel().astype(float) for x in jax.tree.leaves(observation)])

    env = partial(Bandit, spaces.Discrete(2), lambda action, observation: 0.0, space)
    model = plan_new(env, {"network": Flat}).algorithm.create_model(np.random.default_rng(0))
    observation = space.sample()
    leaves = tuple(leaf.read(observation)[None] for leaf in model.architecture.spaces.leaves)
    seen = model.critics[0].features(model.inputs(leaves))
    assert seen[0].tolist() == np.concatenate(jax.tree.leaves(observation), None).tolist()


def test_mistakes_in_an_encoder_get_one_message():
    eqx = pytest.importorskip("equinox")

    def with_a_closure(space, key):
        waves = jax.random.normal(key, (4, 8))
        return eqx.nn.Lambda(lambda x: x @ waves)

    for network, message in [
        (with_a_closure, "random numbers that would not be stored"),
        (lambda space: None, r"failed when called as network\(observation_space, key\)"),
        (lambda space, key: jnp.tanh, "must return an Equinox or a Flax NNX module"),
        (lambda space, key: eqx.nn.Linear(5, 8, key=key), "failed on one observation"),
        (lambda space, key: eqx.nn.Lambda(jnp.diag), r"to a vector, not to shape \(4, 4\)"),
        ("own_parts:equinox_encodr", "Did you mean 'equinox_encoder'"),
        (lambda space, key: eqx.nn.Linear(4, 8, dtype=jnp.bfloat16, key=key), "as float32, not"),
        ("resnet", "Name the network as my_module:Name"),
    ]:
        with pytest.raises(valuerl.UsageError, match=message):
            train("CartPole-v1", network=network)
    assert not any(Path().iterdir())


def test_a_stored_run_takes_only_the_code_that_it_had(cli):
    eqx = pytest.importorskip("equinox")

    def linear(space, key, width=8):
        return eqx.nn.Linear(4, width, key=key)

    run = train("CartPole-v1", network=linear, steps=200, out="run")
    assert run.policy.act(OBSERVATION) in (0, 1)
    wider = partial(linear, width=9)
    with pytest.raises(valuerl.UsageError, match="doesn't fit this network"):
        valuerl.load(run, network=wider)
    wider.__qualname__ = "linear"
    for given, message in [
        ({}, "Pass network= again"),
        ({"network": own_parts.equinox_encoder}, "resume can't change it"),
        ({"network": wider}, "network or optimizer changed"),
        ({"network": linear, "optimizer": "sgd"}, "optimizer is adam, and resume can't change it"),
    ]:
        with pytest.raises(valuerl.UsageError, match=message):
            valuerl.resume(run, 300, **given)
    record = json.loads(Path("run/run.json").read_text())
    record["settings"]["network"] = f"{shutil.__name__}:rmtree"
    Path("run/run.json").write_text(json.dumps(record))
    status, _, errors = cli("resume", "run", "--steps", 300)
    assert status == 2 and "not a class or a function of your own" in errors


@pytest.mark.parametrize("optimizer", ["sgd", optax.sgd, lambda rate: optax.scale(-rate)])
def test_an_optimiser_takes_its_own_step(optimizer):
    algorithm = plan_new("CartPole-v1", {"optimizer": optimizer}).algorithm
    state = algorithm.optimizer.init(jnp.ones(1))
    stepped, _, _ = algorithm.optimizer.descend(lambda x: (3 * x[0], 0), jnp.ones(1), state, 0.1)
    assert stepped.tolist() == approx([0.7])
    assert "adam_epsilon" not in algorithm.settings.in_use()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean 'adam"),
        ({"optimizer": "clip"}, "Unknown optimizer"),
        ({"optimizer": "lbfgs"}, "can't take a plain gradient step"),
        ({"optimizer": lambda rate: rate}, "can't take a plain gradient step"),
        ({"optimizer": optax.adam(0.1)}, "a function from a learning rate"),
        ({"optimizer": "sgd", "adam_epsilon": 0.1}, "would ignore adam_epsilon"),
    ],
)
def test_a_bad_optimiser_is_refused(given, message):
    with pytest.raises(valuerl.UsageError, match=message):
        plan_new(partial(gym.make, "CartPole-v1"), given)


def test_an_infinite_bound_is_neither_trained_nor_taken_for_a_divergence():
    eqx = pytest.importorskip("equinox")

    class Bounded(eqx.Module):
        high: jax.Array

        def __call__(self, observation):
            return jnp.minimum(observation, self.high)

    settings = {"algo": "dqn", "steps": 200, "eval_every": 0, "final_episodes": 0}
    run = train("CartPole-v1", network=lambda space, key: Bounded(space.high), **settings)
    encoder = run.policy.model.critics[0].encoder
    assert run.updates and list(encoder.constants.arrays) == ["high"] and not encoder.weights


def test_an_encoder_that_cannot_be_converted_gets_one_message():
    eqx, _ = pytest.importorskip("equinox"), pytest.importorskip("jax2onnx")
    on_host = eqx.nn.Lambda(lambda x: jax.pure_callback(np.sin, x, x, vmap_method="expand_dims"))
    plan = plan_new("CartPole-v1", {"network": lambda space, key: on_host}, may_step=False)
    policy = valuerl.Policy(plan.algorithm.create_model(np.random.default_rng(0)), plan.conditions)
    with pytest.raises(valuerl.UsageError, match=r"can't be converted to ONNX.*pure_callback"):
        valuerl.export(policy, "policy.onnx")
