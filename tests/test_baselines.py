"""Baselines and tracked figures, wherever a policy goes."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from probes import TINY, train

import valuerl
from valuerl import UsageError


class Lucky(gym.Env):
    """Three steps. Each pays the episode's luck, and the action. A 0 loses two units."""

    observation_space, action_space = spaces.Box(-1e3, 1e3, (1,), np.float64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck, self.time = self.np_random.normal(0, 100, 1), 0
        return self.luck, {}

    def step(self, action):
        self.time += 1
        info = {"lost units": 2 - 2 * action, "note": "x"} | (
            {"won": True} if self.time == 3 else {}
        )
        return self.luck, self.luck[0] + action, self.time == 3, False, info


gym.register("Lucky-v0", Lucky)
LUCKY, NEVER = "test_baselines:Lucky-v0", "test_baselines:never"


def never(observation):
    observation[:] = 0  # This must not reach the environment's own array.
    return 0.0


def always(observation):
    return np.array([1])


@pytest.mark.parametrize("env", [LUCKY, Lucky()])
def test_a_baseline_plays_the_same_episodes(env):
    result = valuerl.evaluate(always, env, episodes=20, baseline=never, track=["lost units", "won"])
    assert result.std_return > 100 and result.q_bias is None
    assert result.difference == pytest.approx((3, 3, 3))
    assert result.mean_tracked == {"lost units": 0, "won": 1}
    assert result.baseline.tracked["lost units"] == [6] * 20


def test_the_command_gives_the_paired_difference(cli):
    words = "evaluate", "random", "--env", LUCKY, "--baseline", NEVER, "--track", "lost units"
    status, output, errors = cli(*words, "--json")
    result = json.loads(output)
    gain, (low, high) = result["baseline"]["difference"].values()
    assert status == 0 and low < 1.5 < high and high - low < 0.5
    assert gain == pytest.approx(3 - result["mean_tracked"]["lost units"] / 2)
    assert "so the policy is better" in errors and "Q bias" not in errors


def test_an_option_of_evaluate_that_is_given_twice_counts_twice(cli):
    words = "evaluate random --env CartPole-v1 --episodes 1 --json --env-kwargs max_episode_steps=3"
    output = cli(*words.split(), "--env-kwargs", "sutton_barto_reward=False")[1]
    assert json.loads(output)["returns"] == [3]


def test_a_baseline_gets_the_mask_if_it_asks():
    def first_legal(observation, action_mask):
        return np.flatnonzero(action_mask)[-1]

    table = valuerl.record(first_legal, "Taxi-v4", episodes=1, max_steps=5).dropna()
    assert all(row[f"action_mask.{row['action']:.0f}"] for _, row in table.iterrows())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: valuerl.evaluate(never), "no environment of its own"),
        (lambda: valuerl.evaluate(lambda _: 2, LUCKY), "answered 2 .* not in the action space"),
        (lambda: valuerl.evaluate(lambda _: 0.5, LUCKY), "not in the action space"),
        (lambda: valuerl.evaluate(lambda _: None, "Pendulum-v1"), "answered None"),
        (lambda: valuerl.evaluate(never, LUCKY, track=["lost_units"]), "mean 'lost units'"),
        (lambda: valuerl.evaluate(never, LUCKY, track=["note"]), r"info\['note'\] must be numbers"),
        (lambda: train(LUCKY, baseline="greedy"), "A baseline is random, or a function"),
        (lambda: train(LUCKY, baseline=lambda _: 7), "answered 7"),
        (lambda: train(LUCKY, baseline=never, final_episodes=0), "needs final_episodes"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(call, message):
    with pytest.raises(UsageError, match=message):
        call()
    assert not [*Path().iterdir()]


def test_record_never_overwrites_a_log(cli):
    words = "record", NEVER, "--env", LUCKY, "--episodes", 2, "--out", "log.csv"
    assert cli(*words)[0] == 0 and pd.read_csv("log.csv").terminated.tolist() == [0, 0, 1] * 2
    assert cli(*words)[0] == 2 and len(pd.read_csv("log.csv")) == 6


def test_a_baseline_is_filmed_on_the_episodes_that_score_it():
    def lean(observation):
        return int(observation[2] > 0)

    film = valuerl.watch(lean, "lean.gif", env="CartPole-v1", max_steps=99)
    assert film.returns == valuerl.evaluate(lean, "CartPole-v1", episodes=1).returns
    assert film.path.stat().st_size and film.returns[0] > 20


def test_a_baseline_is_disturbed_under_its_studys_own_protocol():
    pytest.importorskip("ale_py")
    file = {"envs": ["ALE/Pong-v5"], "seeds": 1, "sticky_actions": 0, "eval_max_steps": 5}
    file |= {"eval_every": 0, "final_episodes": 1, "variants": {"rule": {"policy": "random"}}}
    file |= {"robustness": {"action_disturb": [0.5], "episodes": 1}}
    assert not valuerl.study(file, out="study", workers=1, progress=False).failed
    (scores,) = (json.loads(x.read_text()) for x in Path("study").glob("**/robustness/*.json"))
    assert "sticky actions 0.25" not in scores["protocol"] and scores["capped_episodes"] == 1


def test_a_study_sets_a_run_against_a_baseline_with_their_tracked_figures():
    variants = {"rule": {"policy": NEVER}, "ours": {"algo": "dqn", "baseline": NEVER}}
    file = TINY | {"envs": [LUCKY], "seeds": 1, "track": ["lost units"], "variants": variants}
    study = valuerl.study(file, out="study", workers=1, progress=False)
    folders = pd.read_csv("study/scores.csv").set_index("variant").folder
    rule, ours = (json.loads(Path("study", x, "result.json").read_text()) for x in folders)
    assert not study.failed and rule["final"]["returns"] == ours["baseline"]["returns"]
    lost = ours["final"]["mean_tracked"]["lost units"]
    assert ours["baseline"]["difference"]["value"] == pytest.approx(3 - lost / 2)
    episodes = pd.read_csv(Path("study", folders["ours"], "episodes.csv"))
    assert set(episodes["info.lost units"]) == {0, 2, 4, 6}
    curves = pd.read_csv("study/curves.csv").groupby("variant")["info.lost units"]
    assert curves.get_group("rule").tolist() == [6] * 4
    page = study.report.read_text()
    assert all(x in page for x in ("Against the baseline", 'alt="lost units"', f"baseline {NEVER}"))
    with pytest.raises(UsageError, match="learns nothing, and has no gamma"):
        valuerl.study(file | {"variants": {"rule": {"policy": NEVER, "gamma": 0.5}}})
