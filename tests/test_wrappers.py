import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeReward, TimeLimit, TransformReward
from probes import log, train

import valuerl
from valuerl.cli.options import parse_wrappers
from valuerl.envs.pool import EpisodeSeeds
from valuerl.policy import Policy
from valuerl.runs.plan import plan_new
from valuerl.runs.resuming import plan_stored
from valuerl.settings.schema import Settings
from valuerl.storage.folder import RunFolder
from valuerl.studies.file import read_study

THREE_STEPS = {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 3}}


def doubled(env):
    return TransformReward(env, lambda reward: 2 * reward)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    wrappers = [partial(TimeLimit, max_episode_steps=3), doubled]
    return train("CartPole-v1", algo="dqn", wrappers=wrappers, out=tmp_path_factory.mktemp("run"))


def naming(run, wrappers):
    """The file of the run's policy, as if it had been trained with these wrappers."""
    conditions = replace(run.policy.conditions, wrappers=wrappers)
    Policy(run.policy.model, conditions).save("policy.safetensors")
    return "policy.safetensors"


def test_wrappers_reach_training_evaluation_and_resume(run):
    assert run.settings["wrappers"] == [
        {"gymnasium.wrappers.common:TimeLimit": {"max_episode_steps": 3}},
        "test_wrappers:doubled",
    ]
    assert run.score == 6 and run.settings["eval_max_steps"] == 3
    assert valuerl.evaluate(run, episodes=2).returns == [6, 6]
    assert valuerl.evaluate(run, lambda: gym.make("CartPole-v1"), episodes=1).returns == [6]
    assert valuerl.evaluate(run, episodes=1, wrappers=[THREE_STEPS]).returns == [3]
    assert valuerl.evaluate(run, gym.make("CartPole-v1"), episodes=1).lengths[0] > 3
    longer = valuerl.resume(run, 700, progress=False)
    assert {float(row["return"]) for row in log(longer, "episodes")} == {6}
    with pytest.raises(valuerl.UsageError, match="resume can't change them"):
        plan_stored(RunFolder(run.path), 900, None, None, None, [doubled])


def test_wrappers_reach_workers_and_make_env():
    plan = plan_new("CartPole-v1", {"wrappers": [lambda env: doubled(env)], "env_workers": 1})
    pool = plan.source.episode_pool(1, plan.record.spaces, workers=1)
    pool.begin(EpisodeSeeds(0, 0, 0, 1))
    for _ in range(2):
        pool.step(np.zeros(1, int))
    pool.close()
    assert pool.now.reward.tolist() == [2]
    stacked = {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}}
    env = valuerl.make_env("CartPole-v1", wrappers=[stacked, gym.wrappers.FlattenObservation])
    assert env.reset(seed=0)[0].shape == (8,)


@pytest.mark.parametrize(
    "words",
    [
        ["a:B", "c:D", "n=3", "size=(1, 2)"],
        ["a:B", '{"c:D": {"n": 3, "size": {"$tuple": [1, 2]}}}'],
        ["['a:B', {'c:D': {'n': 3, 'size': (1, 2)}}]"],
        ['["a:B", {"c:D" = {n = 3, size = {"$tuple" = [1, 2]}}}]'],
    ],
)
def test_the_command_takes_wrappers_as_words_json_python_or_toml(words):
    stored = Settings(wrappers=parse_wrappers(words)).wrappers
    assert stored == ["a:B", {"c:D": {"n": 3, "size": (1, 2)}}]


def test_a_study_file_takes_wrappers():
    Path("study.toml").write_text(
        'envs = "CartPole-v1"\n'
        'wrappers = [{"gymnasium.wrappers:TimeLimit" = {max_episode_steps = 3}}]'
    )
    (cell,) = read_study("study.toml").cells
    assert plan_new(cell.env, cell.shared).record.settings.eval_max_steps == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrappers": ["TimeLimit"]}, "each should be a module:Name"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimt"]}, "Did you mean 'TimeLimit'"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimit"]}, "missing .* 'max_episode_steps'"),
        ({"wrappers": [{TimeLimit: {"max_episode_steps": -1}}]}, "TimeLimit refuses"),
        ({"wrappers": [lambda env: None]}, "must return a gymnasium.Env"),
        ({"wrappers": [THREE_STEPS], "simulator": "gymnax"}, "steps in Python"),
    ],
)
def test_bad_wrappers_are_named(settings, message):
    with pytest.raises(valuerl.UsageError, match=message):
        plan_new("CartPole-v1", settings)


@pytest.mark.parametrize("way", ["id", "function", "wrapper"])
def test_each_copy_gets_keywords_of_its_own(way, monkeypatch):
    seen = []

    def popping(env=None, config=None):
        seen.append((config.pop("size", 5), config["doors"].pop()))
        return env or gym.make("CartPole-v1")

    monkeypatch.setitem(gym.registry, "Pop-v0", gym.envs.registration.EnvSpec("Pop-v0", popping))
    keywords = {"config": {"size": 8, "doors": [1] * 99 + [2]}}
    if way == "wrapper":
        plan_new("CartPole-v1", {"wrappers": [{popping: keywords}]})
    else:
        plan_new("Pop-v0" if way == "id" else popping, {"env_kwargs": keywords})
    assert len(seen) > 1 and set(seen) == {(8, 2)}


def test_an_instance_takes_no_wrappers():
    with pytest.raises(valuerl.UsageError, match="Wrap it yourself"):
        plan_new(gym.make("CartPole-v1"), {"wrappers": [THREE_STEPS]})


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ("wave:open", "not in the working folder.*--wrappers wave:open"),
        ("json:dumps", "not a class or a function of your own"),
        ("test_wrappers:replace", "not a class or a function of your own"),
        ("test_wrappers:<lambda>", "Pass wrappers= again"),
    ],
)
def test_a_file_cannot_name_any_code_as_a_wrapper(run, stored, message, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    policy = valuerl.load(naming(run, [stored]))
    with pytest.raises(valuerl.UsageError, match=message):
        valuerl.evaluate(policy)
    assert "wave" not in sys.modules
    assert valuerl.evaluate(policy, episodes=1, wrappers=[THREE_STEPS]).returns == [3]


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 0.5, *rest


def test_a_score_through_a_reward_wrapper_is_labelled(run):
    def protocol(env, **settings):
        return plan_new(env, settings).record.protocol

    assert "rewards as wrapped by TransformReward" in run.result["final"]["protocol"]
    assert protocol(lambda: Shaped(NormalizeReward(gym.make("CartPole-v1")))) == (
        "the given CartPole-v1, rewards as wrapped by NormalizeReward, Shaped"
    )
    harmless = [THREE_STEPS, gym.wrappers.FlattenObservation, gym.wrappers.RecordEpisodeStatistics]
    assert protocol("CartPole-v1", wrappers=harmless) == "Gymnasium's CartPole-v1"


def test_an_id_whose_entry_point_wraps_with_a_lambda_can_be_made_to_render(monkeypatch):
    def entry(render_mode=None):
        return doubled(gym.make("CartPole-v1", render_mode=render_mode))

    monkeypatch.setitem(
        gym.registry, "Doubled-v0", gym.envs.registration.EnvSpec("Doubled-v0", entry)
    )
    source = plan_new("Doubled-v0", {"wrappers": [THREE_STEPS]}).source
    with source.make(render_mode="rgb_array") as env:
        env.reset(seed=0)
        assert [env.step(0)[1:4:2] for _ in range(3)] == [(2, False), (2, False), (2, True)]
        assert env.render_mode == "rgb_array"


def test_minigrid_names_its_mission_and_trains_with_the_wrapper(cli):
    pytest.importorskip("minigrid")
    env, wrapper = "minigrid:MiniGrid-Empty-5x5-v0", "minigrid.wrappers:ImgObsWrapper"
    status, _, message = cli("train", env)
    assert status == 2 and "observation['mission']" in message and wrapper in message
    small = "--steps 64 --hidden 8 --num-envs 1 --eval-every 0 --warmup-steps 1000 --json"
    status, output, _ = cli("train", "--wrappers", wrapper, env, *small.split())
    assert status == 0
    assert valuerl.load(json.loads(output)["run"]).spaces.leaves[0].shape == (7, 7, 3)


def test_the_commands_take_the_wrappers_again_and_watch_keeps_them(run, cli):
    def printed(*words):
        return json.loads(cli(*words, "--json")[1])

    shorter = "--wrappers", "gymnasium.wrappers:TimeLimit", "max_episode_steps=2"
    assert printed("watch", run.path)["returns"] == [6]
    assert printed("watch", run.path, *shorter)["returns"] == [2]
    assert printed("evaluate", run.path, "--episodes", 1, *shorter)["returns"] == [2]
    assert "can't change them" in cli("resume", run.path, "--steps", 2000, *shorter)[2]
