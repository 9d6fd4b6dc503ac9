"""What is found before a run starts or goes on, and what must pass."""

import random
import time
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import NormalizeObservation
from probes import train
from test_answers import untrained

import valuerl
from valuerl.envs import trial
from valuerl.runs.plan import plan_new
from valuerl.runs.resuming import plan_stored
from valuerl.storage.folder import RunFolder
from valuerl.studies.file import read_study
from valuerl.studies.jobs import plan_jobs


class Dice(gym.Env):
    """Pays for naming the face that it shows."""

    observation_space, action_space = Box(0, 5, (1,)), Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.throw(), {}

    def step(self, action):
        reward = float(action == self.face)
        return self.throw(), reward, False, False, {}

    def throw(self):
        self.face = self.draw()
        return np.float32([self.face])

    def draw(self):
        return self.np_random.integers(6)


def drawing(draw):
    return type("Drawing", (Dice,), {"draw": lambda self: draw()})


class OneDie(Dice):
    def throw(self):
        OneDie.face = self.draw()
        return np.float32([self.face])


class SeedingNumPy(drawing(lambda: np.random.randint(6))):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset()


class Touring(Dice):
    """Goes through its data episode by episode, whatever the seed."""

    def __init__(self):
        self.days = count()

    def draw(self):
        return next(self.days) % 6


class Centring(gym.ObservationWrapper):
    total, seen = 0.0, 0

    def observation(self, observation):
        self.total, self.seen = self.total + observation, self.seen + 1
        return observation - self.total / self.seen


@pytest.fixture(autouse=True)
def _all_rounds(monkeypatch):
    monkeypatch.setattr(trial, "PATIENCE_SECONDS", 60)


def warnings(env, **settings):
    return " ".join(plan_new(env, settings).warnings)


def test_copies_that_share_state_are_refused_where_two_would_meet():
    class Unseeded(OneDie):
        def draw(self):
            return random.randrange(6)

    for env in (OneDie, Unseeded):
        with pytest.raises(valuerl.UsageError, match="disturb each other"):
            warnings(env)
    with pytest.raises(valuerl.UsageError, match="disturb each other"):
        warnings(OneDie, num_envs=1)
    assert warnings(OneDie, num_envs=1, eval_every=0) == warnings(OneDie()) == ""
    assert warnings(OneDie, num_envs=2, env_workers=2, eval_episodes=2) == ""


@pytest.mark.parametrize("scoring", [{"final_episodes": 20}, {"algo": "mutual-ddqn"}])
def test_the_refusals_advice_works_where_episodes_follow_training(scoring):
    alone = {"num_envs": 1, "eval_every": 0, **scoring}
    with pytest.raises(valuerl.UsageError, match=r"env_workers=10\..* eval_episodes=1"):
        warnings(OneDie, **alone)
    assert warnings(OneDie, **alone, eval_episodes=1) == ""
    assert warnings(OneDie, **scoring, num_envs=10, env_workers=10) == ""


@pytest.mark.parametrize("maps", [2, 3, 4])
def test_copies_that_each_take_the_next_map_are_not_refused(maps):
    made = count()

    class Mapped(Dice):
        def __init__(self):
            self.map = next(made) % maps

        def draw(self):
            return self.map

    assert "ignores its seed" in warnings(Mapped)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.randint(6),
        lambda: random.randrange(6),
        lambda: np.random.default_rng().integers(6),
        lambda: time.perf_counter_ns() // 7 % 6,
    ],
)
def test_an_ignored_seed_is_a_warning(draw):
    assert "ignores its seed" in warnings(drawing(draw))


def test_a_warning_is_heard_without_a_display():
    with pytest.warns(UserWarning, match="ignores its seed"):
        train(
            drawing(lambda: random.randrange(6)),
            algo="dqn",
            steps=8,
            eval_every=0,
            eval_max_steps=8,
        )


@pytest.mark.parametrize(
    "env",
    [Dice, SeedingNumPy, Touring, lambda: valuerl.StateNoise(Touring(), 0.1), "Taxi-v4"],
)
def test_a_sound_environment_passes_in_silence(env):
    assert warnings(env) == ""


def test_an_id_may_declare_that_it_never_repeats(monkeypatch):
    spec = EnvSpec("Live-v0", drawing(lambda: random.randrange(6)), nondeterministic=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert warnings(spec.id) == ""


def test_evaluate_plays_copies_that_share_state_one_at_a_time():
    policy = untrained(Dice)
    sound, shared = (valuerl.evaluate(policy, x, episodes=8, max_steps=20) for x in (Dice, OneDie))
    assert shared.returns == sound.returns


def test_the_global_generators_are_left_as_they_were():
    def draws(between):
        np.random.seed(1)
        random.seed(1)
        between()
        return np.random.random(), random.random()

    assert draws(lambda: warnings(Dice)) == draws(lambda: None)


def test_a_slow_simulator_plays_one_round_and_an_instance_none(monkeypatch):
    monkeypatch.setattr(trial, "PATIENCE_SECONDS", 0)
    actions = []

    class Counted(Dice):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    warnings(Counted())
    assert not actions
    warnings(Counted)
    assert len(actions) == 20


def test_a_studys_driver_never_steps_a_simulator(monkeypatch):
    steps = []

    class Crashing(Dice):
        observation_space = Box(0, 5, (1,), np.float64)

        def step(self, action):
            steps.append(action)
            raise RuntimeError

    monkeypatch.setitem(gym.registry, "Crashing-v0", EnvSpec("Crashing-v0", Crashing))
    content = {"envs": ["Crashing-v0"], "seeds": 1}
    assert plan_jobs(read_study(content | {"wrappers": [Centring]}))[0] and not steps
    with pytest.raises(valuerl.UsageError, match="statistics that the policy would lack"):
        plan_jobs(read_study(content | {"wrappers": [NormalizeObservation]}))


def test_a_wrapper_that_learns_statistics_is_found():
    def frozen():
        env = NormalizeObservation(Dice())
        env.update_running_mean = False
        return env

    with pytest.raises(valuerl.UsageError, match="statistics that the policy would lack"):
        warnings(Dice, wrappers=[NormalizeObservation])
    with pytest.raises(valuerl.UsageError, match="statistics that the policy would lack"):
        plan_new(Dice, {}, eval_env=NormalizeObservation(Dice()))
    assert "the policy would lack" in warnings(NormalizeObservation(Dice()))
    assert "The wrapper Centring" in warnings(Dice, wrappers=[Centring, gym.Wrapper])
    assert warnings(frozen) == ""


def test_resume_refuses_other_keywords_and_records_what_it_cannot_compare(monkeypatch):
    def register(**kwargs):
        entry = "gymnasium.envs.classic_control:CartPoleEnv"
        spec = EnvSpec("Pole-v0", entry, max_episode_steps=9, kwargs=kwargs)
        monkeypatch.setitem(gym.registry, spec.id, spec)

    def resumed(env):
        return plan_stored(RunFolder(run.path), 900, env, None, None).warnings

    register(sutton_barto_reward=False)
    run, make = train("Pole-v0", algo="dqn"), partial(gym.make, "Pole-v0")
    assert resumed(None) == ()
    assert "can't be compared in full" in resumed(partial(make, render_mode="rgb_array"))[0]
    for kwargs, name in [
        ({"sutton_barto_reward": True}, "sutton_barto_reward"),
        ({"max_episode_steps": 10}, "time limit"),
    ]:
        with pytest.raises(valuerl.UsageError, match=f"differs from the run's in its {name}"):
            resumed(partial(make, **kwargs))
    register(sutton_barto_reward=True)
    with pytest.raises(valuerl.UsageError, match="sutton_barto_reward"):
        resumed(None)
