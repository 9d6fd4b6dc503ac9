"""Ordinary answers of an environment are accepted, and ambiguous ones get one message."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from probes import one_round, train, trainee_for

import valuerl
from valuerl.cli.options import given_settings
from valuerl.cli.parser import build_parser
from valuerl.envs.native import NativePool
from valuerl.envs.pool import EpisodeSeeds
from valuerl.envs.source import find_source
from valuerl.errors import RunError, UsageError
from valuerl.policy import Policy
from valuerl.runs.plan import plan_new
from valuerl.spaces.action_spaces import describe_actions
from valuerl.spaces.observations import describe_observations

SEEN = np.float32([1, 2, 3])
SOUND = {"observation": SEEN, "reward": 1.0, "terminated": False, "truncated": False, "info": {}}
MASKED = Dict(action_mask=MultiBinary(3), x=Box(0, 9, (3,)))


class Scripted(gym.Env):
    """Starts with `first`, and answers each step soundly but for the given fields."""

    def __init__(self, first=SEEN, observations=None, actions=None, **fields):
        self.observation_space = observations or Box(0, 9, (3,))
        self.action_space = actions or Discrete(3)
        self.first, self.answer = first, tuple((SOUND | {"observation": first} | fields).values())

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        assert action in self.action_space
        return self.answer


def after_a_step(make):
    source = find_source(make)
    spaces = source.describe()
    with closing(source.episode_pool(1, spaces)) as pool:
        pool.begin(EpisodeSeeds(0, 0, 0, 1))
        for _ in range(2):
            pool.step(spaces.actions.to_env(spaces.blank_action(1)))
        return pool.now


def untrained(make, **settings):
    plan = plan_new(make, {"hidden": (4,)} | settings)
    return Policy(plan.algorithm.create_model(np.random.default_rng(0)), plan.conditions)


@pytest.mark.parametrize(
    "fields",
    [
        {"observation": [1, 2, 3]},
        {"observation": np.array([1, 2.0, np.int8(3)], object)},
        {"reward": np.ones(1)},
        {"reward": np.float32(1)},
        {"reward": True},
        {"terminated": np.zeros(1, bool), "truncated": 0},
        {"truncated": None, "info": None},
        {"info": {"action_mask": None}},
    ],
)
def test_ordinary_answers_are_accepted(fields):
    now = after_a_step(lambda: Scripted(**fields))
    assert [x.tolist() for x in now.arrays()] == [[[1, 2, 3]], [1], [False], [False], [False]]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (SEEN[:1], r"observation has shape \(1,\), and needs \(3,\)"),
        (2.0, r"observation has shape \(\), and needs \(3,\)"),
        ([0.0, np.zeros(1), 1.0], "observation mixes numbers and arrays"),
        (None, "observation must be numbers, and is None"),
        (["1", "2", "3"], "observation must be numbers"),
        ({"x": SEEN}, "observation must be numbers"),
    ],
)
def test_reset_step_and_act_name_a_bad_observation_alike(observation, message):
    with pytest.raises(UsageError, match=f"reset, {message}"):
        plan_new(lambda: Scripted(observation), {})
    with pytest.raises(RunError, match=f"step doesn't fit its space: {message}"):
        after_a_step(lambda: Scripted(observation=observation))
    with pytest.raises(UsageError, match=message):
        untrained(Scripted).act(observation)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": np.ones(2)}, r"reward must be one number, and has shape \(2,\)"),
        ({"reward": None}, "reward must be numbers"),
        ({"reward": "1"}, "reward must be numbers"),
        ({"terminated": 0.37}, "terminated must be True or False, and is 0.37"),
        ({"truncated": np.zeros(2, bool)}, "truncated must be one number"),
        ({"info": []}, "info from step must be a dict, not list"),
    ],
)
def test_an_ambiguous_step_is_named(fields, message):
    with pytest.raises((RunError, UsageError), match=message):
        after_a_step(lambda: Scripted(**fields))


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"step": lambda self, action: None}, "step must return five values"),
        ({"step": lambda self, action: (SEEN, 0, False, {})}, "step must return five values"),
        ({"reset": lambda self, seed=None, options=None: SEEN}, r"return \(observation, info\)"),
    ],
)
def test_another_interface_is_named_also_under_a_time_limit(methods, message, limit, monkeypatch):
    spec = EnvSpec("Old-v0", type("Old", (Scripted,), methods), max_episode_steps=limit)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(UsageError, match=message):
        after_a_step(spec.id)


def test_reset_must_take_a_seed_and_may_give_no_info(monkeypatch):
    class Seedless(Scripted):
        def reset(self):
            return SEEN, {}

    class Silent(Scripted):
        def reset(self, *, seed=None, options=None):
            return SEEN, None

    for kind in (Seedless, Silent):
        monkeypatch.setitem(gym.registry, kind.__name__, EnvSpec(kind.__name__, kind))
    for env in (Seedless, "Seedless"):
        with pytest.raises(UsageError, match="reset must take seed and options"):
            plan_new(env, {})
    assert after_a_step("Silent").reward == after_a_step(Silent).reward == 1


def test_an_error_in_the_users_own_step_keeps_its_traceback():
    class Unpacking(Scripted):
        def step(self, action):
            _, _ = SEEN

    with pytest.raises(ValueError, match="too many values to unpack"):
        after_a_step(lambda: gym.wrappers.TimeLimit(Unpacking(), 5))


@pytest.mark.parametrize("name", ["observation_space", "action_space"])
def test_a_missing_space_is_named(name):
    env = Scripted()
    delattr(env, name)
    with pytest.raises(UsageError, match=f"{name} must be a Gymnasium space, and it sets none"):
        plan_new(env, {})


def test_act_takes_the_bare_number_that_training_takes():
    def make():
        return Scripted(2.0, Box(0, 9, (1,)))

    policy = untrained(make)
    assert after_a_step(make).observation[0].tolist() == [[2]]
    assert policy.q_values(2.0).tolist() == policy.q_values([2.0]).tolist()
    assert policy.act(2.0) == policy.act([2.0]) and policy.act([[2], [3]]).shape == (2,)


@pytest.mark.parametrize(
    ("space", "first"),
    [(None, SEEN), (Dict(x=Discrete(2)), {"x": 1}), (Tuple([Discrete(2)] * 2), (0, 1))],
)
def test_act_recognises_the_whole_answer_of_reset(space, first):
    with pytest.raises(UsageError, match=r"the pair \(observation, info\)"):
        untrained(lambda: Scripted(first, space)).act((first, {}))


def test_a_mask_in_the_observation_holds_everywhere():
    taken = set()

    class Guarded(Scripted):
        def __init__(self):
            first = {"action_mask": np.int8([0, 1, 0]), "x": SEEN}
            over = {"action_mask": np.int8([0, 0, 0]), "x": SEEN}
            super().__init__(first, MASKED, observation=over, truncated=True)

        def step(self, action):
            taken.add(action)
            return super().step(action)

    run = train(Guarded)
    valuerl.evaluate(run, Guarded, episodes=5, action_disturb=1)
    assert taken == {1}
    batch = {"action_mask": np.eye(3, dtype=np.int8), "x": np.ones((3, 3))}
    assert run.policy.act(batch).tolist() == [0, 1, 2]
    assert run.policy.act(Guarded().first, action_mask=[0, 0, 1]) == 2

    spaces = run.policy.spaces
    pool = NativePool(lambda seeds: (None, batch), 3, spaces)
    pool.begin(EpisodeSeeds(0, 0, 0, 3))
    pool.step(np.zeros(3, int))
    assert (pool.now.mask == np.eye(3)).all()
    heedless = replace(spaces, actions=replace(spaces.actions, masked=False))
    assert replace(heedless, mask_in_observation=False).mismatch(spaces) is None


def test_a_mask_in_a_gymnax_observation_holds():
    spaces = pytest.importorskip("gymnax.environments.spaces")
    from jax_probes import Loop

    class Guarded(Loop):
        """Pays the action's number, and allows only 1."""

        def reset_env(self, key, params):
            return {"action_mask": jnp.array([0.0, 1, 0])}, super().reset_env(key, params)[1]

        def step_env(self, key, state, action, params):
            _, state, _, *rest = super().step_env(key, state, action, params)
            return self.reset_env(key, params)[0], state, action * 1.0, *rest

        def action_space(self, params):
            return spaces.Discrete(3)

        def observation_space(self, params):
            return spaces.Dict({"action_mask": spaces.Box(0, 1, (3,))})

    with trainee_for(Guarded(), simulator="gymnax", warmup_steps=600) as trainer:
        assert {episode[1] for episode in one_round(trainer)} == {3}


@pytest.mark.parametrize("form", [property, lambda method: method, lambda _: [1, 0, 1]])
def test_action_masks_may_be_a_method_or_an_attribute(form):
    kind = type("Masked", (Scripted,), {"action_masks": form(lambda self: [1, 0, 1])})
    now = after_a_step(lambda: gym.wrappers.TimeLimit(kind(), 5))
    assert now.mask.tolist() == [[True, False, True]]


def test_an_error_in_a_mask_property_is_not_taken_for_no_mask():
    with pytest.raises(AttributeError, match="legal"):
        plan_new(type("Slip", (Scripted,), {"action_masks": property(lambda x: x.legal)}), {})


@pytest.mark.parametrize("mask", [[0, -np.inf, 0], [0, -1e9, 0], [0, 1, 2], [1, np.nan, 0]])
def test_a_mask_holds_only_zero_and_one(mask):
    def masked(first, later):
        return type("Masked", (Scripted,), {"action_masks": first})(info={"action_mask": later})

    with pytest.raises(UsageError, match="holds only 0 and 1"):
        plan_new(masked(mask, None), {})
    with pytest.raises(RunError, match="holds only 0 and 1"):
        after_a_step(lambda: masked([1, 1, 1], mask))
    with pytest.raises(UsageError, match="holds only 0 and 1"):
        untrained(Scripted).act(SEEN, action_mask=mask)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint8, np.int64])
def test_every_action_is_in_its_space(dtype):
    def make():
        return Scripted(actions=MultiDiscrete([2, 3], dtype))

    assert after_a_step(make).reward == 1
    assert untrained(make).act(SEEN) in make().action_space


@pytest.mark.parametrize(
    ("top", "dtype"),
    [
        (np.finfo(np.float32).max, np.float32),
        (np.finfo(np.float16).max, np.float16),
        (sys.maxsize, np.float64),
        (np.iinfo(np.int32).max, np.int32),
    ],
)
def test_the_largest_number_is_no_bound_for_actions(top, dtype):
    with pytest.raises(UsageError, match="stands for infinity"):
        describe_actions(Box(0, top, (1,), dtype), masked=False)
    assert describe_actions(Box(0, 255, (1,), np.uint8), masked=False).high == (255,)


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (Box(-1, 1, (3, 224, 224)), "image"),
        (Box(-0.5, 0.5, (64, 64, 3)), "image"),
        (Box(-1, 1, (30, 20)), "vector"),
        (Box(-5, 5, (8, 8, 3)), "vector"),
    ],
)
def test_a_float_image_may_be_centred(space, kind):
    assert [(leaf.kind, leaf.scale) for leaf in describe_observations(space)] == [(kind, 1)]


def test_evaluation_plays_out_a_time_limit_that_no_spec_shows():
    plan = plan_new(lambda: gym.wrappers.TimeLimit(Scripted(), 10_500), {})
    assert plan.record.settings.eval_max_steps == 10_500
    policy = untrained(Scripted, eval_max_steps=10)
    played = valuerl.evaluate(policy, lambda: gym.wrappers.TimeLimit(Scripted(), 15), episodes=1)
    assert (played.returns, played.capped_episodes) == ([15], 0)


def test_env_kwargs_keep_their_types_also_through_a_file(monkeypatch):
    given = []

    def make(**kwargs):
        given.append(repr(kwargs))
        return Scripted(terminated=True)

    monkeypatch.setitem(gym.registry, "Goal-v0", EnvSpec("Goal-v0", make))
    kwargs = {"goal": (3, 3), "walls": [(0, 1)], "limit": float("inf")}
    untrained("Goal-v0", env_kwargs=kwargs).save("policy.safetensors")
    valuerl.evaluate("policy.safetensors", episodes=1)
    assert set(given) == {repr(kwargs)}


@pytest.mark.parametrize("data", [np.arange(3.0), Path("prices.csv"), {1: 2}, [{"a": {1}}]])
def test_data_in_env_kwargs_is_sent_to_a_function(data):
    with pytest.raises(UsageError, match="Pass such data inside a function"):
        plan_new(Scripted, {"env_kwargs": {"first": data}})


def test_the_lander_says_how_to_get_box2d(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with pytest.raises(UsageError, match=r"C\+\+ compiler.*--no-build-isolation box2d-py"):
        plan_new("LunarLander-v3", {})


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("TicTacToe-v1", {}, "has several players"),
        ("CartPole-v1", {"num_envs": 3}, "Use the setting num_envs"),
        ("CartPole-v1", {"max_episode_steps": "long"}, "refuses env_kwargs"),
    ],
)
def test_envpool_gives_one_message(env, kwargs, message):
    pytest.importorskip("envpool")
    with pytest.raises(UsageError, match=message):
        plan_new(env, {"simulator": "envpool", "env_kwargs": kwargs})


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_envpool_scores_an_id_that_gymnasium_has_retired():
    pytest.importorskip("envpool")
    plan = plan_new("HalfCheetah-v3", {"simulator": "envpool"})
    assert plan.record.protocol == "EnvPool's HalfCheetah-v3"
    with pytest.raises(UsageError, match="HalfCheetah-v3 can't be made"):
        plan_new("HalfCheetah-v3", {})


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--dueling", {"dueling": True}),
        ("--no-dueling", {"dueling": False}),
        ("--dueling false", {"dueling": "false"}),
        ("--hidden 8 8", {"hidden": "8 8"}),
        ("--env-kwargs goal=(3,3)", {"env_kwargs": {"goal": (3, 3)}}),
        ("--wrappers a:B n=1", {"wrappers": [{"a:B": {"n": 1}}]}),
    ],
)
def test_the_environment_may_follow_any_option(words, expected):
    arguments, others = build_parser(["train"])[0].parse_known_args(
        ["train", *words.split(), "m:Env-v0"]
    )
    assert (arguments.target, given_settings(arguments, others)) == ("m:Env-v0", expected)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("network", None),
        ("optimizer", None),
        ("buffer_size", None),
        ("learning_starts", None),
        ("n_envs", "num_envs"),
        ("total_steps", "steps"),
        ("tua", "tau"),
    ],
)
def test_a_suggestion_is_given_only_for_a_likely_slip(name, meant):
    names = "env_workers normalize batch_size learning_rate num_envs steps tau"
    message = str(valuerl.errors.unknown("setting", name, names.split()))
    assert f"Did you mean {meant!r}?" in message if meant else "Did you mean" not in message
