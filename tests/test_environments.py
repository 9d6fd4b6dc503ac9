from collections import OrderedDict
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from probes import Bandit, Faulty, log, outcome, train
from pytest import approx

import valuerl
from valuerl.networks.inputs import encode
from valuerl.spaces.action_spaces import describe_actions
from valuerl.spaces.observations import describe_observations


def network_input(space, observation):
    leaves = describe_observations(space)
    batch = tuple(np.asarray(leaf.pick(observation), leaf.stored_dtype)[None] for leaf in leaves)
    inputs = encode(leaves, (None,) * len(leaves), batch)
    return [x.shape for x in inputs.images], np.concatenate([*inputs.vectors, *inputs.images], None)


def test_twins_give_the_same_network_input():
    image = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    shapes, expected = network_input(spaces.Box(0, 255, image.shape, np.uint8), image)
    assert shapes == [(1, 9, 12, 3)] and expected == approx(image.ravel() / 255)
    for top, twin in [(255, image.transpose(2, 0, 1)), (1, image / 255), (255, image[None] * 1.0)]:
        twin_shapes, got = network_input(spaces.Box(0, top, twin.shape, twin.dtype.type), twin)
        assert twin_shapes == shapes and got == approx(expected)
    parts = [("b", spaces.Discrete(3, start=4)), ("a", spaces.Box(-9, 9, (1, 2), np.float64))]
    for order in (parts, parts[::-1]):
        _, got = network_input(spaces.Dict(OrderedDict(order)), {"b": 5, "a": [[7, -1]]})
        assert got.tolist() == [7, -1, 0, 1, 0]


def test_categories_are_one_hot_as_gymnasium_flattens_them():
    space = spaces.Tuple(
        [spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), spaces.MultiBinary([2, 2])]
    )
    space.seed(0)
    for observation in (space.sample() for _ in range(10)):
        assert (network_input(space, observation)[1] == spaces.flatten(space, observation)).all()


def test_multi_discrete_masks_in_both_forms():
    actions = describe_actions(spaces.MultiDiscrete([2, 3]), masked=True)
    for mask in ([0, 1, 1, 0, 1], (np.array([0, 1]), np.array([1, 0, 1]))):
        (legal,) = actions.legal(actions.flat_mask(mask)[None])
        assert actions.env_actions[legal].tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Text(3), spaces.Discrete(2), "Text are not supported. Use Box"),
        (spaces.Discrete(10**9), spaces.Discrete(2), "the limit is 100,000"),
        (None, spaces.Box(0, np.inf, (1,)), "finite bounds"),
    ],
)
def test_unsupported_spaces_are_refused(observations, actions, message):
    with pytest.raises(valuerl.UsageError, match=message):
        train(partial(Bandit, actions, None, observations))
    assert not Path("runs").exists()


@pytest.mark.parametrize("env", ["Taxi-v4", "Blackjack-v1", "CliffWalking-v1"])
def test_toy_text_trains_by_id(env):
    run = train(env, eval_max_steps=50)
    assert np.isfinite(run.score) and run.updates > 100
    if env == "Taxi-v4":  # Only an illegal action costs more than 1.
        assert all(float(row["return"]) >= -50 for row in log(run, "evaluations"))


class Misbehaving(Bandit):
    def __init__(self, answer):
        super().__init__(spaces.Discrete(2), None, spaces.Box(0, 255, (2,), np.uint8))
        self.step = lambda action: answer


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((np.array([0.5, 1]), 0, False, False, {}), "values that are not uint8"),
        (([0, 1], 0, False, False, {"action_mask": [1, 0]}), "none at its reset"),
        (([0, 1], 0, False, {}), "step must return"),
    ],
)
def test_a_broken_step_is_named_and_leaves_the_folder_free(answer, message):
    with pytest.raises((valuerl.RunError, valuerl.UsageError), match=message):
        train(partial(Misbehaving, answer), out="run")
    assert not any(Path("run").glob("[!.]*"))


def test_resting_evaluation_slots_are_not_checked():
    env = partial(Bandit, spaces.Discrete(2), lambda *_: 1, spaces.Discrete(3, start=1))
    assert train(env, algo="dqn", eval_every=0, eval_episodes=4, final_episodes=2).score == 1


def test_odd_boxes_train():
    odd = spaces.Dict(scalar=spaces.Box(0, 1, ()), flags=spaces.Box(0, 1, (2,), bool))
    run = train(partial(Bandit, spaces.Box(-3, 3, (2, 1), np.int64), lambda a, _: a.sum(), odd))
    assert run.policy.act(odd.sample()).shape == (2, 1)


def test_an_instance_needs_its_own_evaluation_environment():
    small = {"algo": "dqn", "steps": 200, "hidden": (8,), "progress": False}
    with pytest.raises(valuerl.UsageError, match="eval_env"):
        valuerl.train(Faulty(), eval_every=100, **small)
    with pytest.raises(valuerl.UsageError, match="num_envs"):
        valuerl.train(Faulty(), num_envs=2, **small)
    env = Faulty()
    assert valuerl.train(env, **small).score is None and env.closed
    run = valuerl.train(Faulty(), eval_env=Faulty(), **small)
    assert run.score > 0 and run.settings["num_envs"] == 1
    with pytest.raises(valuerl.UsageError, match="Pass env= again"):
        valuerl.resume(run, 300)
    assert valuerl.resume(run, 300, env=Faulty(), eval_env=Faulty(), progress=False).steps >= 300
    with pytest.raises(valuerl.UsageError, match="a new one on each call"):
        train(lambda: env)


def test_env_kwargs_reach_training_and_evaluation():
    run = train("CartPole-v1", algo="dqn", env_kwargs={"max_episode_steps": 3})
    assert {row["length"] for row in log(run, "episodes")} == {"3"}
    assert valuerl.evaluate(run, episodes=2).returns == [3, 3]


def test_workers_give_the_same_run():
    runs = [train(lambda: gym.make("CartPole-v1"), algo="dqn", env_workers=n) for n in (0, 2)]
    assert outcome(runs[0]) == outcome(runs[1])


def test_an_exception_in_a_worker_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError) as raised:
        train("probes:Faulty-v0", env_kwargs={"doomed": "raise"}, env_workers=1, eval_every=0)
    assert "probes.py" in str(raised.value.__cause__)


@pytest.mark.parametrize("simulator", ["envpool", "gymnax"])
def test_other_simulators_repeat_and_are_scored_on_gymnasium(simulator):
    pytest.importorskip(simulator)
    run, again = (train("CartPole-v1", simulator=simulator, algo="dqn") for _ in range(2))
    assert outcome(run) == outcome(again)
    assert run.result["final"]["protocol"].startswith("Gymnasium's CartPole-v1")
    assert all(row["return"] == row["length"] for row in log(run, "episodes"))
    longer = valuerl.resume(run, 900, progress=False)
    assert bool(longer.result["notes"]) == (simulator == "envpool")


def test_a_users_gymnax_environment_tells_time_limits_from_endings():
    pytest.importorskip("gymnax")
    from jax_probes import Loop
    from probes import CONVERGE

    for env in ("jax_probes:Loop", Loop()):
        run = train(env, CONVERGE, simulator="gymnax", algo="dqn", gamma=0.9)
        assert run.policy.q_values([0, 1]).ravel() == approx([9, 10], abs=0.02)
    assert valuerl.evaluate(run, Loop(), episodes=2).returns == [2, 2]
