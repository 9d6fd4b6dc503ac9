"""A large offset in a reading, such as a time stamp's, must not drown the reading."""

from dataclasses import replace

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from probes import train
from pytest import approx
from test_answers import untrained

import valuerl
from valuerl.envs.native import NativePool
from valuerl.envs.pool import EpisodeSeeds
from valuerl.runs.plan import plan_new
from valuerl.runs.resuming import plan_stored
from valuerl.shipping.charts import charter
from valuerl.spaces.observations import describe_observations
from valuerl.spaces.origins import with_origin
from valuerl.storage.folder import RunFolder

NOON = 1_800_000_000


class Clock(gym.Env):
    """Pays for telling whether it is past noon, from a time stamp within 30 seconds of it."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,), np.float64), Discrete(2)

    def __init__(self, noon=NOON):
        self.noon = noon

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.late = self.np_random.choice([-1, 1]) * self.np_random.uniform(10, 30)
        return np.array([self.noon + self.late, 0.5]), {}

    def step(self, action):
        return np.array([self.noon, 0.5]), float(action == (self.late > 0)), True, False, {}


def leaf_from(readings, dtype=np.float64):
    (leaf,) = describe_observations(Box(0, 1, (1,), dtype))
    return with_origin(leaf, [np.array([reading], dtype) for reading in readings])


@pytest.mark.parametrize(
    ("readings", "dtype", "origin"),
    [
        ([NOON - 9, NOON, NOON + 20], np.float64, (NOON,)),
        ([NOON + 3, 0, NOON], np.int64, (NOON,)),
        ([NOON - 9, NOON, NOON + 20], np.int32, (NOON,)),
        ([30_000] * 3, np.int16, ()),
        ([np.nan, NOON, NOON], np.float64, (NOON,)),
        ([48.85001, 48.85002, 48.85003], np.float64, (48.85002,)),
        ([1e9, 0.3, -0.2], np.float64, ()),
        ([1e6, 3e6, 9e6], np.float64, ()),
        ([1.25, 1.250001, 1.250002], np.float64, ()),
        ([500, 500, 500], np.int64, ()),
        ([NOON] * 3, np.float32, ()),
    ],
)
def test_only_an_offset_that_costs_precision_gets_an_origin(readings, dtype, origin):
    assert leaf_from(readings, dtype).origin == origin


@pytest.mark.parametrize(
    ("dtype", "noon"),
    [
        (np.int64, NOON * 10**9 + 1),
        (np.uint64, NOON * 10**9 + 1),
        (np.int32, NOON + 1),
        (np.uint32, 2 * NOON + 1),
    ],
)
def test_whole_stamps_survive(dtype, noon):
    leaf = leaf_from([noon] * 3, dtype)
    stored = leaf.read(np.array([[noon - 3], [noon + 2]], dtype), may_be_batch=True)
    assert stored.tolist() == [[-3], [2]]
    assert leaf.real(stored).tolist() == [[noon - 3], [noon + 2]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "noon"), [(np.int32, NOON + 1), (np.uint32, 2 * NOON + 1)])
def test_a_compiled_simulator_subtracts_the_origin_in_32_bits(dtype, noon):
    leaf = leaf_from([noon] * 3, dtype)
    assert jax.jit(leaf.stored)(np.array([[noon - 3], [noon + 2]], dtype)).tolist() == [[-3], [2]]


def test_a_time_stamp_is_learned_and_the_run_keeps_its_origin():
    run = train(Clock, learning_rate=0.01, n_step=1, final_episodes=20)
    (leaf,) = run.policy.spaces.leaves
    assert leaf.origin == (approx(NOON, abs=30), 0) and run.score == 1
    assert run.policy.act([[NOON - 20, 0.5], [NOON + 20, 0.5]]).tolist() == [0, 1]
    assert run.policy.q_values([NOON + 20, 0.5]).argmax() == 1
    # An hour later it is always past the policy's noon. Noise scales the real stamp.
    assert 0 < valuerl.evaluate(run, lambda: Clock(NOON + 3600), episodes=20).mean_return < 1
    assert valuerl.evaluate(run, Clock, episodes=20, state_noise=1e-4).mean_return < 0.9
    later = plan_stored(RunFolder(run.path), 900, lambda: Clock(NOON + 3600), None, None)
    assert later.record.spaces.leaves == (leaf,)


def test_an_instance_is_measured_without_an_action():
    env = Clock()
    env.step = lambda action: pytest.fail("It got an action.")
    assert plan_new(env, {}).record.spaces.leaves[0].origin[0] == approx(NOON, abs=30)


def test_a_native_pool_subtracts_the_origin():
    spaces = plan_new(Clock, {}).record.spaces
    spaces = replace(spaces, leaves=(replace(spaces.leaves[0], origin=(NOON, 0)),))
    pool = NativePool(lambda seeds: (None, np.array([[NOON + 0.25, 1]])), 1, spaces)
    pool.begin(EpisodeSeeds(0, 0, 0, 1))
    pool.step(np.zeros(1, int))
    assert pool.now.observation[0].tolist() == [[0.25, 1]]
    assert spaces.real(pool.now.observation)[0].tolist() == [[NOON + 0.25, 1]]


def test_a_videos_chart_shows_the_values_of_the_real_observation():
    policy = untrained(Clock)
    now = policy.spaces.blank_step(1)
    chart = charter(policy, [])(now, np.zeros(1, int))
    q = policy.q_values(policy.spaces.leaves[0].origin)
    assert [float(bar[1]) for bar in chart.bars] == approx(q, abs=1e-3)
