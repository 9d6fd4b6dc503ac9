"""Which checkpoint a run keeps, and what it says at its end."""

from functools import partial

import numpy as np
import pytest
from probes import CONVERGE, Table, train
from pytest import approx
from test_evaluation import policy_of

import valuerl
from valuerl.evaluation.summary import describe_run, describe_scores
from valuerl.evaluation.verdict import is_clearly_worse, judge
from valuerl.runs.plan import plan_new

NOISE = np.random.default_rng(0).standard_normal((12, 10))


@pytest.mark.parametrize(
    ("curve", "final", "kind"),
    [
        ([0] * 10, -1, "nothing"),
        ([0] * 10, 0.3, "unclear"),
        ([5, 50, 100, 100, 100, 100, 90, 70, 50, 30], 100, "worse"),
        ([10, 20, 30, 40, 50, 60, 70, 80, 90, 100], 100, "improving"),
        ([10, 90, 100, 100, 100, 100, 100, 100, 100, 99], 100, "learned"),
        ([10, 90, 100, 100, 100, 100, 20, 30, 100, 100], 100, "learned"),
        ([], 100, "learned"),
    ],
)
def test_verdicts(curve, final, kind):
    noise = NOISE - NOISE.mean(1, keepdims=True)
    points = {1000 * i: score + noise[i] for i, score in enumerate(curve)}
    assert judge(final + noise[10], noise[11], points, 9000).kind == kind


@pytest.mark.parametrize(("evaluations", "episodes"), [(10, 10), (150, 5), (10, 1)])
def test_noise_alone_is_seldom_called_a_decline(evaluations, episodes):
    curves = 3 + np.random.default_rng(0).standard_normal((200, evaluations, episodes))
    kinds = [judge(3 + NOISE[0], NOISE[1], dict(enumerate(c)), 9000).kind for c in curves]
    assert kinds.count("worse") <= 10


def test_a_play_off_outweighs_the_curve():
    arguments = 20 + NOISE[0], NOISE[1], {1: [2] * 10, 2: [0] * 10}, 9000
    assert [judge(*arguments, won).kind for won in (False, True)] == ["worse", "learned"]


@pytest.mark.parametrize(
    ("returns", "shown"),
    [([100.1, 100.12, 100.11], "100.110 (95% interval 100.085 to"), ([3e-14], "0.00000000000003 ")],
)
def test_a_score_has_the_digits_that_its_interval_needs(returns, shown):
    scores = {"returns": returns, "mean_clipped_return": 0, "q_bias": None, "protocol": ""}
    assert shown in next(describe_scores(scores))


def test_without_a_discount_q_bias_rests_on_the_episodes_that_end():
    env = partial(Table, [[(1, None)], [(1, 1)]], limit=50)
    assert valuerl.evaluate(policy_of(env, [[4], [9]], gamma=1), env).q_bias == approx(3)


def test_luck_keeps_no_earlier_checkpoint():
    assert not is_clearly_worse([10, 50, 20], [40, 30, 20])
    assert is_clearly_worse([10, 50, 20], [11, 52, 21])
    assert is_clearly_worse([1], [2]) and not is_clearly_worse([2], [2])


def test_a_run_says_how_it_did_beside_random_actions(capfd):
    env = partial(Table, [[(0, None), (4000, None), None]])
    run = train(env, CONVERGE, steps=1500, final_episodes=40, progress=True)
    assert run.summary in capfd.readouterr().err
    assert (
        "Score: 4,000 (95% interval 4,000 to 4,000) over 40 fresh episodes, of which 1 distinct"
        in run.summary
    )
    assert "The policy is the last checkpoint." in run.summary
    assert set(run.result["random_returns"]) == {0, 4000}
    assert f"Random actions: {np.mean(run.result['random_returns']):,.0f} (" in run.summary
    assert run.result["verdict"]["kind"] == "learned"


def test_a_run_that_cannot_learn_says_so():
    assert "learned nothing" in train(partial(Table, [[(1, None), (1, None)]], noise=1)).summary


def test_a_rare_gain_gets_a_second_look():
    moves = [[(0, None), (0, None)]] * 9 + [[(0, None), (1, None)]]
    run = train(partial(Table, moves), CONVERGE, final_episodes=2)
    assert run.result["verdict"]["kind"] == "learned"
    assert "Over 300 episodes it scores" in run.summary


def test_an_earlier_checkpoint_is_named():
    result = {"steps": 9000, "updates": 1, "wall_seconds": 1, "policy_step": 2000, "final": None}
    assert "the checkpoint of step 2,000" in " ".join(describe_run(result))


@pytest.mark.parametrize("returns", [[0.1 + 0.2, 0.3], [8300.0, -2690.0]])
def test_scores_have_no_exponents(returns):
    scores = {"returns": returns, "mean_clipped_return": 1e-17, "q_bias": 12345.0}
    text = " ".join(
        describe_scores(scores | {"protocol": "", "capped_episodes": 0, "q_bias_share": 1})
    )
    assert "e+" not in text and "e-" not in text and "Q bias: +12,345" in text


def test_an_offset_in_q_is_recovered_on_short_cut_episodes():
    env = partial(Table, [[(3, 0)]], limit=100, noise=1)
    policy = policy_of(env, [[3 / 0.005 - 300]], gamma=0.995)
    assert valuerl.evaluate(policy, env, episodes=200).q_bias == approx(-300, abs=5)


def test_a_fault_in_evaluation_names_its_episode():
    seeds = []

    class Spoiled(Table):
        def reset(self, *, seed=None, options=None):
            self.seed_given, self.taken = seed, 0
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            self.taken += 1
            if self.taken == 30:
                seeds.append(self.seed_given)
            return observation, np.nan if self.taken == 30 else reward, *rest

    env = partial(Spoiled, [[(1, 0)]])
    with pytest.raises(valuerl.RunError) as error:
        valuerl.evaluate(policy_of(env, [[0]]), env, episodes=1)
    assert f"at step 30 of the episode with seed {seeds[0]}." in str(error.value)


def test_evaluation_shrinks_with_a_small_budget():
    endless = partial(Table, [[(1, 0)]])
    s = plan_new(endless, {"steps": 3000}).record.settings
    assert (s.eval_every, s.eval_max_steps) == (1000, 3000)
    assert plan_new(endless, {}).record.settings.eval_max_steps == 10_000


def test_picking_a_member_does_not_outlast_training():
    steps = []

    class Endless(Table):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    env = partial(Endless, [[(1, 0), (1, 0)]])
    train(env, algo="mutual-ddqn", eval_every=0, final_episodes=0, eval_max_steps=27_000)
    assert len(steps) < 1500
