from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space, iterate
from parts import Lock, Market, Switches
from probes import CONVERGE, Bandit, outcome, train
from pytest import approx
from test_memory import policy_for

import valuerl
from valuerl.runs.plan import plan_new
from valuerl.shipping.charts import charter
from valuerl.spaces.action_spaces import describe_actions

VECTOR = Box(-1, 1, (3,))
# Their keys are not in the order of the alphabet.
CHOICES = Dict(
    z=Discrete(3, start=-1), a=Tuple([MultiBinary([2, 1]), MultiDiscrete([4], start=[7])])
)
AMOUNTS = Dict(z=Box(0.1, 0.7, ()), a=Box(-3, 90, (2,), np.int16))
MIXED = Tuple([AMOUNTS, CHOICES, Box(-1e-3, 5, (1, 2), np.float64)])
SPACES = {
    "switches": MultiBinary(9),
    "256 parts": MultiDiscrete([2, 3, 5, 9] * 64, start=[-1] * 256, dtype=np.int8),
    "choices": CHOICES,
    "amounts": AMOUNTS,
    "mixed": MIXED,
    "mixed, with many parts": Dict(on=MultiBinary(20), power=Box(0, 9, (2,))),
}


def bandit(actions):
    return partial(Bandit, actions, lambda *_: 0, VECTOR)


@pytest.mark.parametrize("name", SPACES)
def test_every_action_is_in_its_space_from_python_and_from_onnx(name):
    space, rng = SPACES[name], np.random.default_rng(0)
    policy, batch = policy_for(bandit(space)), np.float32(rng.normal(0, 30, (8, 3)))
    singles, actions = [policy.act(x) for x in batch], policy.spaces.actions
    sampled = [policy.act(x, deterministic=False, rng=rng) for x in batch]
    assert all(x in space for x in (*singles, *sampled, actions.sample(rng)))
    assert all(x in space for x in iterate(batch_space(space, 8), policy.act(batch)))
    rows = np.concatenate([actions.flattened(x, 1) for x in singles])
    assert actions.to_env(actions.from_env(rows)).reshape(8, -1) == approx(rows, abs=1e-5)
    chart = charter(policy, ())(policy.spaces.blank_step(1), actions.random(rng))
    assert all(0 <= bar.start <= bar.end <= 1 for bar in chart.bars) and chart.bars

    session = pytest.importorskip("onnxruntime").InferenceSession(valuerl.export(policy, "a.onnx"))
    *parts, q = session.run(None, {"observation": batch})
    exported = actions.nest.built(parts) if actions.nest else parts[0]
    assert all(x in space for x in iterate(batch_space(space, 8), exported))
    assert actions.flattened(exported, 8) == approx(rows, abs=1e-4)
    given = [] if actions.kind == "discrete" else [exported]
    assert q == approx(policy.q_values(batch, *given), abs=1e-4)
    if name == "choices":
        names = [node.name for node in session.get_outputs()]
        assert names == ["action.z", "action.a.0", "action.a.1", "q_values"]


class Guarded(gym.Env):
    """It fails on an action outside its space or its mask, which lies in `where`."""

    def __init__(self, mixed, where):
        self.mixed, self.where = mixed, where
        self.action_space = Dict(z=Discrete(3), a=MultiDiscrete([2, 4]))
        self.observation_space = Dict(x=VECTOR)
        if mixed:
            self.action_space["amount"] = Box(0, 1, (1,))
        if where == "observation":
            flags = Dict(z=MultiBinary(3), a=Tuple([MultiBinary(2), MultiBinary(4)]))
            self.observation_space["action_mask"] = flags

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def look(self):
        draws = [self.np_random.random(n) for n in (3, 2, 4)]
        z, *a = self.legal = [np.int8(x > x.max() / 2) for x in draws]
        observation, mask = {"x": np.float32(draws[0])}, {"a": tuple(a), "z": z}
        if self.where == "observation":
            return observation | {"action_mask": mask}, {}
        return observation, {"action_mask": mask if self.where == "info" else np.hstack([z, *a])}

    def step(self, action):
        assert action in self.action_space
        assert all(x[k] for x, k in zip(self.legal, [action["z"], *action["a"]], strict=True))
        observation, info = self.look()
        return observation, float(action["z"]), False, self.np_random.random() < 0.1, info


@pytest.mark.parametrize(
    ("mixed", "where", "more"),
    [
        (False, "info", {"joint_actions": 1, "memory": 2}),
        (False, "observation", {"algo": "mutual-ddqn", "joint_actions": 1}),
        (False, "flat", {"algo": "discrete-sac"}),
        (True, "info", {"joint_actions": 1}),
    ],
)
def test_masks_hold_for_each_part_and_a_run_resumes(mixed, where, more):
    env, more = partial(Guarded, mixed, where), more | {"steps": 400, "eval_every": 200}
    whole = train(env, **more)
    with pytest.raises(ZeroDivisionError):
        train(env, **more, out="run", callback=lambda _: 1 / 0)
    assert outcome(valuerl.resume("run", env=env, progress=False)) == outcome(whole)
    assert valuerl.evaluate(whole, env, episodes=3, action_disturb=0.5).mean_return >= 0
    (observation, info), episode = (task := env()).reset(seed=0), whole.policy.start()
    task.step(episode.act(observation, action_mask=info.get("action_mask")))
    pytest.importorskip("jax2onnx")
    valuerl.export(whole, "policy.onnx")


class Sums(gym.Env):
    """Each step pays the sum of its parts' pay. The last choice is illegal."""

    observation_space, action_space = Discrete(1), MultiDiscrete([2, 3])
    pay = [1, 0], [0, 2, 50]

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": [1, 1, 1, 1, 0]}

    def step(self, action):
        return 0, self.pay[0][action[0]] + self.pay[1][action[1]], False, False, self.reset()[1]


@pytest.mark.parametrize(
    ("more", "value"),
    [
        ({"algo": "ddqn", "dueling": True, "epsilon_final": 1}, 3),
        ({"algo": "softq", "alpha": 1}, np.log(np.e + 1) + np.log(1 + np.e**2)),
    ],
)
def test_factored_values_are_exact_where_the_parts_add_up(more, value):
    policy = train(Sums, CONVERGE, joint_actions=1, gamma=0.5, **more).policy
    assert policy.q_values(0)[:4] == approx(np.array([3, 2, 1, 3]) + value, abs=0.05)
    assert policy.act(0, action_mask=[[0, 1], [1, 1, 0]]).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("task", "least"), [(Lock, 1), (partial(Switches, 9), 0.7), (Switches, 0.7), (Market, 0.9)]
)
def test_auto_learns_them(task, least):
    run = train(task, {"steps": 12_000, "hidden": (48, 48), "batch_size": 64, "eval_every": 0})
    assert task().progress(run.policy.act) >= least


def test_cost_grows_with_the_sum_of_the_parts():
    (critic,) = policy_for(bandit(SPACES["256 parts"])).model.critics
    assert critic.output.bias.size == 64 * (2 + 3 + 5 + 9) + 2


@pytest.mark.parametrize(
    ("space", "algo", "message"),
    [
        (MultiBinary(257), "auto", "257 discrete parts, and the limit is 256"),
        (Discrete(5000), "auto", "5,000 choices, and the limit is 4,096"),
        (MultiDiscrete([1000] * 100), "auto", "the limit is 655 among 100 parts"),
        (Dict(a=Tuple([Text(3)])), "auto", r"Text are not supported.*action\['a'\]\[0\]"),
        (Dict(a=Box(0, np.inf)), "auto", r"finite bounds.*action\['a'\]"),
        (Dict(), "auto", "is empty"),
        (MultiBinary(20), "rainbow", "rainbow needs a value for each"),
        (MultiBinary(20), "discrete-sac", "more than 4,096 combinations"),
        (MIXED, "sac", "sac needs Box actions, and these are mixed"),
        (MIXED, "dqn", "Use mixed-ac or auto"),
        (AMOUNTS, "mixed-ac", "both discrete and Box parts"),
    ],
)
def test_what_cant_be_done_is_refused(space, algo, message):
    with pytest.raises(valuerl.UsageError, match=message):
        plan_new(bandit(space), {"algo": algo})


def test_masks_may_be_nested_or_flat_and_a_wrong_one_is_named():
    actions = describe_actions(MIXED, masked=True).choices
    nested = (None, {"a": (None, ([0, 1, 0, 0],)), "z": np.array([1, 0, 1])}, None)
    flat = [1, 0, 1, 1, 1, 1, 1, 0, 1, 0, 0]
    assert actions.flat_mask(nested).tolist() == actions.flat_mask(flat).tolist() == flat
    for mask, message in [
        ((None, {"z": [1, 1, 1]}, None), r"action_mask\[1\]\['a'\]\[0\] is missing"),
        ((None, {"z": None, "a": ([1, 0], None)}, None), r"\[0\] has 2 entries.*two for a switch"),
    ]:
        with pytest.raises(valuerl.UsageError, match=message):
            actions.flat_mask(mask)
