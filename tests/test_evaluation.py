from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from probes import MOVES, Counter, Table, log, train, value_iteration
from pytest import approx
from test_losses import table

import valuerl
from valuerl.evaluation.playing import Evaluator
from valuerl.evaluation.q_bias import q_errors
from valuerl.runs.plan import plan_new


def policy_of(env, *qs, algo="dqn", **settings):
    plan = plan_new(env, {"algo": algo, "hidden": (), **settings})
    qs = [np.nan_to_num(np.array(q, float), neginf=-99) for q in qs]
    actor = {"actor": table(*qs[0] / settings["alpha"])} if algo == "discrete-sac" else {}
    model = plan.algorithm.create_model(np.random.default_rng(0))
    model = replace(model, critics=tuple(table(*q) for q in qs), **actor)
    return valuerl.Policy(model, plan.conditions)


@pytest.mark.parametrize(("algo", "alpha"), [("dqn", None), ("softq", 1.0), ("discrete-sac", 1.0)])
def test_q_bias_is_the_offset_from_the_exact_values(algo, alpha):
    env = partial(Table, MOVES, limit=30, noise=0.1)
    exact = value_iteration(MOVES, 0.6, alpha)
    policy = policy_of(env, exact + 2.5, algo=algo, alpha=alpha, gamma=0.6)
    result = valuerl.evaluate(policy, env, episodes=600 if alpha else 30)
    assert result.q_bias == approx(2.5, abs=0.06)


def test_q_errors_by_hand():
    q, rewards, bonuses = np.array([5.0, 5, 5]), np.array([1.0, 2, 4]), np.array([9.0, 2, 4])
    assert q_errors(q, rewards, 0 * bonuses, 0.5, None)[0].tolist() == [2, 1, 1]
    assert q_errors(q, rewards, bonuses, 0.5, None)[0].tolist() == [0, -1, 1]
    errors, seen = q_errors(q, rewards, 0 * bonuses, 0.5, 8)
    assert (errors.tolist(), seen.tolist()) == ([1, -1, -3], [0.875, 0.75, 0.5])


def test_an_endless_episode_is_capped():
    endless = partial(Table, [[(1, 0)]])
    result = valuerl.evaluate(policy_of(endless, [[0]]), endless, episodes=20, max_steps=7)
    assert (result.returns, result.capped_episodes) == ([7] * 20, 20)
    assert result.q_bias == approx(-100)
    undiscounted = valuerl.evaluate(policy_of(endless, [[0]], gamma=1), endless, max_steps=7)
    assert (undiscounted.q_bias, undiscounted.q_bias_share) == (None, 0)
    own_cap = policy_of(endless, [[0]], eval_max_steps=9)
    assert valuerl.evaluate(own_cap, endless, episodes=1).lengths == [9]


def test_raw_and_clipped_returns_are_both_given():
    env = partial(Table, [[(10, 1)], [(10, 2)], [(10, None)]], starts=[0])
    result = valuerl.evaluate(policy_of(env, [[3], [2], [1]], gamma=1, clip_rewards=True), env)
    assert (result.mean_return, result.mean_clipped_return, result.q_bias) == (30, 3, 0)
    run = train(env, clip_rewards=True, algo="dqn", learning_rate=0.03, gamma=0)
    assert {(row["return"], row["clipped_return"]) for row in log(run, "episodes")} == {("30", "3")}
    assert run.policy.q_values(0) == approx([1], abs=0.1)


def test_short_episodes_are_not_favoured():
    env = partial(Table, [[(0, None)], [(0.01, 1)]], limit=100)
    result = valuerl.evaluate(policy_of(env, [[0], [0]]), env, episodes=320)
    assert result.mean_return == approx(0.5, abs=0.08)


def test_the_better_member_is_picked():
    env = partial(Table, [[(0, None), (1, None)]])
    policy = policy_of(env, [[9, 0]], [[0, 1]], algo="mutual-ddqn")
    pool = plan_new(env, {}).source.episode_pool(2, policy.spaces)
    member, best = Evaluator(pool, "").best_member(policy, 3, 0)
    assert (member, best.act(0), policy.act(0)) == (1, 1, 0)


def test_no_episode_start_is_shared():
    seeds = []

    class Recording(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    for seed in (0, 1):
        valuerl.evaluate(
            train(Recording, algo="softq", seed=seed, eval_every=600, final_episodes=0),
            Recording,
            episodes=9,
            seed=seed,
        )
    played = [seed for seed in seeds if seed != 0]  # Seed 0 only probes the spaces.
    assert len(set(played)) == len(played) > 300


def test_state_noise_scales_only_the_chosen_components():
    clean, noisy = (
        gym.make("LunarLander-v3"),
        valuerl.StateNoise(gym.make("LunarLander-v3"), 0.3, [1, 3]),
    )
    first = noisy.reset(seed=1)[0]
    assert (noisy.reset(seed=1)[0] == first).all()
    clean.reset(seed=1)
    truth, seen = np.array([[env.step(2)[0] for _ in range(60)] for env in (clean, noisy)])
    assert (np.delete(truth, [1, 3], 1) == np.delete(seen, [1, 3], 1)).all()
    ratios = seen[:, [1, 3]] / truth[:, [1, 3]]
    assert 0.7 <= ratios.min() < 0.75 and 1.25 < ratios.max() <= 1.3


def test_action_disturbance_takes_legal_actions_at_its_rate():
    env = partial(Table, [[(1, None), (0, None), None]])
    result = valuerl.evaluate(policy_of(env, [[1, 0, 5]]), env, episodes=1500, action_disturb=0.4)
    assert result.mean_return == approx(0.8, abs=0.04)


def test_policy_checks_what_it_is_given():
    policy = policy_of(partial(Table, MOVES), [[1, 2, 3]] * 3)
    assert policy.act(1, action_mask=[1, 1, 0]) == 1
    assert policy.act([0, 0], action_mask=np.array([[1, 0, 0], [1, 1, 1]])).tolist() == [0, 2]
    for observation, mask, message in [
        (1, None, "Pass action_mask"),
        (1, [0, 0, 0], "no legal action"),
        (1, [1, 1], "has 2 entries"),
        (3, [1, 1, 1], "outside its space"),
        (0.5, [1, 1, 1], "don't fit its type"),
        ([[0]], [1, 1, 1], "has shape"),
        ([0, 1, 2], [[1, 1, 1]] * 2, "one mask for each"),
    ]:
        with pytest.raises(valuerl.UsageError, match=message):
            policy.act(observation, action_mask=mask)
    with pytest.raises(valuerl.UsageError, match="doesn't fit CartPole-v1"):
        valuerl.evaluate(policy, "CartPole-v1")
