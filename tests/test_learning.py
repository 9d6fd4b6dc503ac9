"""Whole runs on problems with known answers."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from gymnasium import spaces
from probes import CONVERGE, MOVES, Bandit, Table, log, train, value_iteration
from pytest import approx

import valuerl

WIDE = {"epsilon_final": 1.0}
ROLLOUTS = {"tau": None, "steps_per_update": None, "round_steps": 64, "epochs": 32}


def q_table(policy, states):
    return policy.q_values(np.arange(states))


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", WIDE | {"tau": None, "target_period": 50}),
        ("ddqn", WIDE),
        ("mutual-ddqn", WIDE | {"members": 3, "acting": "mean"}),
        ("softq", {"alpha": 0.7}),
        ("softq", {"alpha": 0.7, "temperature_start": 10, "temperature_final": 3}),
        ("discrete-sac", {"alpha": 0.7}),
        ("iqn", WIDE | {"acting_atoms": 8, "dueling": True}),
        ("pqn", WIDE | ROLLOUTS | {"trace": 0}),
    ],
)
def test_q_matches_value_iteration_under_a_time_limit(algo, settings):
    env = partial(Table, MOVES, limit=3)
    run = train(env, CONVERGE, algo=algo, gamma=0.8, eval_episodes=1, **settings)
    exact = value_iteration(MOVES, 0.8, settings.get("alpha"))
    legal = np.isfinite(exact)
    assert q_table(run.policy, 3)[legal] == approx(exact[legal], abs=0.02)


# The test above shows it for the rules and iqn, and for pqn without a trace.
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("pqn", ROLLOUTS),
        ("td3", {}),
        ("lambda-ac", {"optimizer": "adam"}),
        ("tqc", {"alpha": 1e-6, "atoms": 5, "dropped_atoms": 1}),
    ],
)
def test_a_time_limit_is_no_ending_and_termination_wins(algo, settings):
    def values(moves, limit):
        is_box = algo in ("td3", "tqc", "lambda-ac")
        env = partial(AnyAction if is_box else Table, moves, limit=limit, starts=[0])
        policy = train(env, CONVERGE | settings, algo=algo, gamma=0.9).policy
        states = np.arange(2)
        return policy.q_values(states, policy.act(states) if is_box else None).ravel()

    assert values([[(0, 1)], [(1, 1)]], 3) == approx([9, 10], abs=0.02)
    assert values([[(0, 1)], [(1, None)]], 2) == approx([0.9, 1], abs=0.02)


class AnyAction(Table):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        return super().step(0)


def test_iqn_learns_a_gamble_and_shuns_it_under_cvar():
    class Gamble(Table):
        def step(self, action):
            state, reward, *others = super().step(action)
            return state, reward or self.np_random.uniform(0, 100), *others

    env = partial(Gamble, [[(0, None), (30, None)]])
    settings = CONVERGE | WIDE | {"algo": "iqn", "hidden": (16, 16), "learning_rate": 0.005}
    averse = train(env, settings, cvar=0.3).policy
    unafraid = replace(averse.model.architecture, cvar=1.0)
    neutral = valuerl.Policy(replace(averse.model, architecture=unafraid), averse.conditions)
    assert averse.q_values(0) == approx([50, 30], abs=3)
    assert (neutral.act(0), averse.act(0)) == (0, 1)


PARTS = {
    "dueling": True,
    "n_step": 2,
    "prioritized": True,
    "layer_norm": True,
    "noisy": True,
    "munchausen": 0.5,
    "max_grad_norm": 10,
}
# Every pair of parts meets, and every rule meets every part and both distributions.
COVERING = [
    ("ddqn", "quantile", ""),
    ("ddqn", "categorical", "noisy"),
    ("softq", "quantile", "munchausen"),
    ("softq", "categorical", ""),
    ("mutual-ddqn", "quantile", ""),
    ("mutual-ddqn", "categorical", "prioritized"),
    ("dqn", "none", ""),
]


@pytest.mark.parametrize(("algo", "distribution", "left_out"), COVERING)
def test_parts_combine(algo, distribution, left_out):
    settings = {name: value for name, value in PARTS.items() if name != left_out}
    settings |= {"distribution": distribution, "atoms": 21} if distribution != "none" else {}
    settings |= {"value_min": -3, "value_max": 3} if distribution == "categorical" else {}
    settings |= {"alpha": 0.01, "behavior": "epsilon-greedy"} if algo == "softq" else {}
    # In state 0 the small reward is a trap. No n-step window passes a choice.
    moves = [[(0.5, None), (0, 1), None], [None, None, (2, None)]]
    quick = {"steps": 2000, "batch_size": 32, "epsilon_final": 0.5, "eval_episodes": 1}
    run = train(partial(Table, moves), CONVERGE | quick, algo=algo, gamma=0.9, **settings)
    q = q_table(run.policy, 2)
    assert [q[0, 1], q[1, 2]] == approx([1.8, 2], abs=0.15)
    assert q[0, 0] < 0.7


def test_the_default_support_holds_large_values():
    env = partial(Table, [[(300, None), (200, None)]])
    run = train(env, CONVERGE, algo="dqn", distribution="categorical", steps=2000)
    assert run.policy.q_values(0) == approx([300, 200], rel=0.02)


def test_the_covering_set_covers():
    used = [set(PARTS) - {left_out} | {algo, head} for algo, head, left_out in COVERING]
    pairs = [*combinations(PARTS, 2)]
    pairs += [(rule, x) for rule in ("ddqn", "softq", "mutual-ddqn") for x in (*PARTS, "quantile")]
    assert all(any({*pair} <= parts for parts in used) for pair in pairs)


@pytest.mark.parametrize("algo", ["softq", "discrete-sac"])
def test_soft_bandit(algo):
    run = train(
        partial(Table, [[(1, None), (0, None)]]), CONVERGE, algo=algo, alpha=0.5, steps=3000
    )
    actions = run.policy.act(np.zeros(20_000, int), deterministic=False, rng=0)
    assert (actions == 0).mean() == approx(0.881, abs=0.01)
    assert 0.5 * np.logaddexp(*run.policy.q_values(0) / 0.5) == approx(1.063, abs=0.01)
    assert float(log(run, "training")[-1]["entropy"]) == approx(0.365, abs=0.01)


def test_learned_alpha_settles_at_the_target_entropy_despite_forced_moves():
    moves = [[(1, 1), (0, 1)], [(0, None), None]]
    run = train(partial(Table, moves), CONVERGE, algo="discrete-sac", alpha="auto", critics=2)
    # An entropy of 0.3 log 2 puts 0.0532 on the worse action: α = 1 / log(0.9468 / 0.0532).
    assert float(log(run, "training")[-1]["alpha"]) == approx(0.347, abs=0.03)


@pytest.mark.parametrize("algo", ["sac", "td3", "tqc", "lambda-ac"])
def test_the_optimum_within_lopsided_bounds_is_found(algo):
    box = spaces.Box(np.array([0, -5], "f4"), np.array([1, -1], "f4"))
    env = partial(Bandit, box, lambda a, _: -((a[0] - 0.2) ** 2) * 16 - (a[1] + 4) ** 2)
    policy = valuerl.load(train(env, CONVERGE, algo=algo, steps=4000, learning_rate=0.01))
    assert policy.act(0) == approx([0.2, -4], abs=0.1)
    assert policy.q_values(0, [0.2, -4]) > policy.q_values(0, [0.4, -3]) + 0.5


@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Discrete(4, start=-7), -5),
        (spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]), [[6, 0]]),
    ],
)
def test_the_one_paying_action_is_found(space, best):
    run = train(
        partial(Bandit, space, lambda a, _: float(np.array_equal(a, best))), CONVERGE, steps=1500
    )
    assert np.array_equal(valuerl.load(run.path).act(0), best)


def test_badly_scaled_inputs_learn_under_auto():
    box = spaces.Box(np.array([5000, -1e-4]), np.array([5010, 1e-4]), dtype=np.float64)

    def pay(action, observation):
        return float(action == (observation[0] > 5005) + 2 * (observation[1] > 0))

    env = partial(Bandit, spaces.Discrete(4), pay, box)
    run = valuerl.train(env, steps=4000, eval_every=0, progress=False)
    assert valuerl.evaluate(run.path, env).mean_return > 0.9


def test_a_dict_of_an_image_and_a_vector_learns_by_id():
    assert train("probes:Beacon-v0", steps=3000, learning_rate=0.01, final_episodes=20).score == 1


def test_dqn_overestimates_more_than_double_dqn():
    # Every action pays noise around 0, so every true value is 0.
    env = partial(
        Table, [[(0, s + 1 if s < 3 else None)] * 20 for s in range(4)], noise=2, starts=[0]
    )
    noisy = {"steps": 12_000, "learning_rate_decay": 1, "batch_size": 8, "hidden": ()}
    noisy |= {"learning_rate": 0.02, "replay_size": 300, "epsilon_final": 1}
    noisy |= {"tau": None, "target_period": 1500}

    def bias(algo, seed):
        run = train(env, CONVERGE | noisy, algo=algo, seed=seed)
        return valuerl.evaluate(run, partial(env, noise=0), episodes=1).q_bias

    dqn, ddqn = ([bias(algo, seed) for seed in range(3)] for algo in ("dqn", "ddqn"))
    assert min(dqn) > max(ddqn) + 0.5
