"""`auto` on small forms of the benchmark's tasks, in any units."""

from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
from decisions import Decision, Inventory
from gymnasium import spaces
from probes import Table, log
from pytest import approx
from traps import Alarm, Corridor, Prize, Sign

import valuerl
from valuerl.runs.plan import plan_new

SMALL = {"steps": 8000, "hidden": (32, 32), "eval_every": 0, "progress": False}
WIDEST = Corridor.observation_space.shape[0]
BOTH_ACTIONS = pytest.mark.parametrize("box", [False, True])


def padded(readings):
    """To the widest task's size, so that the tasks share their compiled programs."""
    readings = np.asarray(readings)
    zeros = np.zeros((*readings.shape[:-1], WIDEST - readings.shape[-1]))
    return np.concatenate([readings, zeros], -1)


def progress(task, **settings):
    def env():
        space = spaces.Box(-np.inf, np.inf, (WIDEST,), np.float64)
        return gym.wrappers.TransformObservation(task(), padded, space)

    policy = valuerl.train(env, batch_size=64, **SMALL | settings).policy
    return task().progress(lambda readings: policy.act(padded(readings)))


@BOTH_ACTIONS
@pytest.mark.parametrize("task", [Prize, Corridor])
def test_the_expected_return_decides(task, box):
    assert progress(partial(task, box)) > 0.95


@pytest.mark.parametrize(
    "twist",
    [
        {"unit": 1e-6},
        {"unit": 1e6},
        {"bonus": 100},
        {"origin": 1.8e9, "spread": 30},
        {"glitch": 1e9},
        {"box": True, "unit": 1e6, "bonus": 1e8, "origin": 1.8e9, "spread": 30},
    ],
    ids=str,
)
def test_units_and_sensors_do_not_matter(twist):
    steps = 16_000 if "glitch" in twist else 8000  # Enough to meet a few.
    assert progress(partial(Sign, **twist), steps=steps) > 0.9


def test_rare_readings_are_told_apart():
    assert progress(Alarm, steps=40_000) == 1


def test_the_solver_gives_inventorys_known_figures():
    assert [Inventory.worth(Inventory.rule), Inventory.optimum()] == approx([8251, 8420], abs=0.5)


class Tyre(Decision):
    """Each trip pays 200 and wears the tyre. A new one costs 300, and a blowout 5,000."""

    levels, actions, start, days = (range(8),), 2, (0,), 50

    @classmethod
    def outcomes(cls, state, action):
        risk = 0 if action else 0.1 * max(0, state[0] - 3)
        yield risk, -5000, (0,)
        yield 1 - risk, *((-300, (0,)) if action else (200, (min(7, state[0] + 1),)))


def test_a_rare_large_cost_is_avoided_and_q_bias_has_a_figure():
    run = valuerl.train(Tyre, **SMALL | {"steps": 30_000, "final_episodes": 5})
    assert Tyre.worth(run.policy.act) == approx(Tyre.optimum())
    assert run.result["final"]["q_bias"] is not None


@pytest.mark.parametrize(("unit", "bonus"), [(1e-6, 0), (1e6, 0), (1, 1000)])
@pytest.mark.parametrize("ends", [True, False])
def test_q_values_are_in_the_users_units(unit, bonus, ends):
    # Two choices in a row, and then either the end or the same again.
    pays = [
        [(bonus + unit * r, 1) for r in (0, 1)],
        [(bonus + unit * r, None if ends else 0) for r in (3, 1)],
    ]
    env = partial(Table, pays, starts=[0], limit=20)
    run = valuerl.train(env, gamma=0.5, epsilon_final=0.5, **SMALL)
    gains = [[1.5, 2.5], [3, 1]] if ends else [[7 / 3, 10 / 3], [14 / 3, 8 / 3]]
    left = np.array([[1.5], [1]] if ends else [[2], [2]])
    q = (run.policy.q_values(np.arange(2)) - bonus * left) / unit
    assert q == approx(np.array(gains), abs=0.05 + bonus * 1e-3)
    assert q - q[:, :1] == approx(gains - np.array(gains)[:, :1], abs=0.05)
    assert float(log(run, "training")[-1]["mean_q"]) == approx(
        bonus * left.mean() + unit * np.mean(gains), rel=0.3
    )


def test_a_reward_for_staying_alive_is_not_centred_away():
    # Leaving pays the most at once. Staying pays less, three times.
    env = partial(
        Table, [[(12, None), (10, 1)], [(12, None), (10, 2)], [(12, None), (10, None)]], starts=[0]
    )
    policy = valuerl.train(env, gamma=1, **SMALL).policy
    assert policy.q_values(0) == approx([12, 32], abs=0.2)


@pytest.mark.parametrize("algo", ["ddqn", "softq", "qr-dqn", "discrete-sac"])
def test_a_named_algorithm_learns_in_large_units(algo):
    env = partial(Table, [[(3e6, None), (1e6, None)]])
    run = valuerl.train(env, algo, **SMALL | {"steps": 3000, "learning_rate": 0.01})
    assert run.policy.q_values(0)[0] == approx(3e6, rel=0.05)


@pytest.mark.parametrize(
    ("algo", "unit"), [("softq", 1e-3), ("discrete-sac", 1e-3), ("qr-dqn", 1e10)]
)
def test_scaling_heeds_a_fixed_alpha_and_a_linear_loss(algo, unit):
    env = partial(Table, [[(0, 1), (unit, 1)], [(unit, 0), (0, 0)]], limit=20)
    policy = valuerl.train(env, algo, gamma=0.9, **SMALL).policy
    assert policy.act(np.arange(2)).tolist() == [1, 0]


def test_q_values_outlive_the_end_of_centring():
    steps = count()

    class Fragile(Table):
        def step(self, action):
            observation, reward, _, *rest = super().step(action)
            return observation, reward, next(steps) == 7500, *rest

    env = partial(Fragile, [[(100, 0), (101, 0)]], limit=20)
    policy = valuerl.train(env, **SMALL).policy
    assert not policy.model.units.centred
    assert policy.q_values(0)[1] == approx(101 / (1 - 0.99), rel=0.05)


def test_a_constant_does_not_matter_without_a_discount():
    assert progress(partial(Cut, bonus=1000), gamma=1) > 0.9


class Cut(Sign):
    def step(self, action):
        observation, reward, over, _, info = super().step(action)
        return observation, reward, False, over, info


def test_the_window_fits_the_replay_and_what_is_off_may_be_turned_off():
    assert (
        plan_new("CartPole-v1", {"num_envs": 64, "replay_size": 1000}).record.settings.n_step == 10
    )
    for given in ({"algo": "rainbow", "scale_rewards": False}, {"prioritized": True, "trace": 0}):
        assert plan_new("CartPole-v1", given | {"n_step": 3}).record.settings.n_step == 3


@pytest.mark.parametrize("preset", ["soft-q-paper", "mutual-paper"])
def test_the_presets_scale_nothing(preset):
    s = plan_new("CartPole-v1", {"preset": preset}).record.settings
    assert not (s.scale_rewards or s.center_rewards or s.normalize or s.trace)
    assert (s.keep != "recent", s.n_step) == (True, 1)


@pytest.mark.parametrize(
    "part", [{"prioritized": True}, {"distribution": "quantile"}, {"trace": 0}]
)
def test_auto_sums_no_rewards_where_it_has_no_trace(part):
    algorithm = plan_new("CartPole-v1", part).algorithm
    s = algorithm.settings
    assert (s.trace, s.n_step, algorithm.advantage_learning) == (0, 1, 0)


class Codes(gym.Env):
    """A grid of small codes in a space of bytes. One cell holds 4 or 5, which says what pays."""

    observation_space = spaces.Box(0, 255, (7, 7, 3), np.uint8)

    def __init__(self, box):
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.grid, self.high = np.ones((7, 7, 3), np.uint8), self.np_random.integers(2)
        self.grid[(*self.np_random.integers(2, 5, 2), 0)] = 4 + self.high
        return self.grid, {}

    def step(self, action):
        return self.grid, float((np.sum(action) > 0) == self.high), True, False, {}


@BOTH_ACTIONS
def test_small_codes_in_an_image_are_read(box):
    run = valuerl.train(partial(Codes, box), **SMALL | {"steps": 10_000, "final_episodes": 50})
    assert run.score == 1
