"""A study reuses a run only if all that decides its result is the same, and loses none."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from gymnasium.envs.registration import WrapperSpec
from probes import TINY, outcome
from synthetic_runs import Study

import valuerl
from valuerl.reports.reading import read_results
from valuerl.studies import api, identity, sources
from valuerl.studies.file import read_study
from valuerl.studies.jobs import plan_jobs
from valuerl.studies.work import work_together

SMALL = TINY | {"envs": ["Mine-v0"], "seeds": 1, "algo": "dqn", "steps": 200, "eval_every": 0}
POLE = "gymnasium.envs.classic_control:CartPoleEnv"
SCRIPT = """
import dataclasses, enum, functools, gymnasium as gym, numpy as np
from valuerl.studies.identity import digest
from valuerl.studies.values import Describer

PAY, NAMES = np.array([1.0, 2.0]), {"a", "b", "c", "d"}
Side = enum.Enum("Side", "LEFT RIGHT")

@dataclasses.dataclass
class Options:
    scale: float = 3.0

def pay(action):
    return [PAY[action] * Options().scale for name in NAMES if name in {"a", "b"}]

class Mine(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def step(self, action):
        return super().step(action), pay(action), Side.LEFT, self.bonus

    @property
    def bonus(self):
        return 5

Mine.action_space.sample()
seeds = 1
print(digest(Describer()(functools.partial(Mine))))
"""
HANGING = """
import pathlib, time, gymnasium as gym, valuerl

class Hanging(gym.Wrapper):
    def step(self, action):
        if any(pathlib.Path().glob("out/runs/*/run.json")):
            pathlib.Path("hung").touch()
            time.sleep(600)
        return super().step(action)
"""


@pytest.fixture(autouse=True)
def _registry():
    register()
    yield
    del gym.registry["Mine-v0"]
    for name in [name for name in sys.modules if name.startswith("reuse_")]:
        del sys.modules[name]


@pytest.fixture
def study(monkeypatch):
    """Studies whose jobs run in this process, which spares each a worker's start."""

    def run_here(jobs, runs, workers, tick):
        yield from ((job, work_together([job], runs)[0]) for job in jobs)

    monkeypatch.setattr(api, "run_locally", run_here)
    monkeypatch.setattr("valuerl.reports.build.charts", lambda analysis: {})
    return lambda out, **more: valuerl.study(SMALL | more, out=out)


def register(entry_point=POLE, **options):
    gym.registry.pop("Mine-v0", None)
    gym.register("Mine-v0", entry_point, **{"max_episode_steps": 9} | options)


def job(**settings):
    return plan_jobs(read_study(SMALL | settings))[0][0]


def test_a_changed_registration_is_trained_and_an_equal_one_is_reused(study, capsys):
    first = study("a")
    register(kwargs={"sutton_barto_reward": True})
    changed = study("b")
    assert not changed.reused and "Reused" not in capsys.readouterr().err
    assert changed.summary[0]["final_return"] <= 0 < first.summary[0]["final_return"]
    register()
    again = study("b")
    said = capsys.readouterr().err
    assert again.summary == first.summary and again.reused[0].copied_from == "a"
    assert "Reused: 1 finished run, 1 copied from a." in said
    assert "Not reused: 1 stored run, after a change in the environment." in said
    assert valuerl.report("b/earlier").summary == changed.summary
    assert "reuses 1 run from a" in study("b").findings[-1]
    assert "1 already here" in capsys.readouterr().err and not Path("b/earlier-2").exists()


def test_each_part_of_the_environment_is_in_the_name():
    def scaled(factor):
        return lambda env: gym.wrappers.TransformReward(env, lambda reward: factor * reward)

    names = [job().name, job(wrappers=[scaled(1)]).name, job(wrappers=[scaled(2)]).name]
    assert job(wrappers=[scaled(2)]).name == names[-1]
    for low in (0, 0.5):
        clip = WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"min_reward": low})
        register(additional_wrappers=(clip,))
        names.append(job().name)
    register(lambda level: gym.make("CartPole-v1").unwrapped, kwargs={"level": "level.txt"})
    for level in ("#.", "##"):
        Path("level.txt").write_text(level)
        names.append(job().name)
    assert len(set(names)) == len(names)


def test_the_files_that_the_users_code_imports_are_in_the_name():
    files = {
        "reuse_envs/__init__.py": "",
        "reuse_envs/pole.py": "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "from . import near\nimport json\ndef later():\n    from reuse_far.deep import lazy\n",
        "reuse_envs/near.py": "import importlib\nimportlib.import_module('reuse_named')\n",
        "reuse_far/deep/lazy.py": "raise SystemExit\n",
        "reuse_named.py": "import psutil\n",
        "reuse_wrap.py": "from gymnasium import Wrapper\n",
    }
    for name, text in (files | {"reuse_unused.py": ""}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sys.path.insert(0, str(Path.cwd()))
    register("reuse_envs.pole:CartPoleEnv")
    first = job(wrappers=["reuse_wrap:Wrapper"])
    assert {*map(sources.file_of, first.modules)} == {Path(name).absolute() for name in files}
    assert sources.sources_of(first.modules).versions["psutil"] == psutil.__version__
    Path("reuse_far/deep/lazy.py").write_text("")
    assert job(wrappers=["reuse_wrap:Wrapper"]).name != first.name
    assert "lazy.py was edited after the study began" in work_together([first], Path("runs"))[0]


def test_a_scripts_classes_count_by_content_in_any_process(capsys):
    def digest_of(script):
        exec(script, {"__name__": "__main__"})
        return capsys.readouterr().out

    elsewhere = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], text=True, env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    assert digest_of("\n\n" + SCRIPT.replace("seeds = 1", "seeds = 2")) == elsewhere
    for old, new in [("2.0", "4.0"), ("3.0", "4.0"), ("5", "6"), ("(2)", "(3)"), ('"d"', '"e"')]:
        assert digest_of(SCRIPT.replace(old, new)) != elsewhere


def test_valuerls_learning_code_and_its_libraries_are_in_the_name(monkeypatch):
    own, names = sources.learning_code(), [job().name]
    assert {"equations.py", "training/trainer.py", "envs/serial.py"} <= own.keys()
    assert "reports/build.py" not in own
    monkeypatch.setattr(identity, "learning_code", lambda: own | {"equations.py": "edited"})
    names.append(job().name)
    monkeypatch.setattr(sources, "_version", lambda package: "99")
    assert len({*names, job().name}) == 3


def test_a_damaged_run_is_finished_or_trained_again(study, capsys):
    sweep = {"robustness": {"action_disturb": [0.5], "episodes": 1}}
    summary = study("a", **sweep).summary
    (run,) = Path("a/runs").iterdir()
    whole = outcome(run)
    for name in ("result.json", next(run.glob("robustness/*")).relative_to(run)):
        (run / name).write_bytes((run / name).read_bytes()[:20])
    assert study("b", **sweep).reused == []  # Nor is it copied.
    assert study("a", **sweep).summary == summary and "Damaged: " in capsys.readouterr().err
    assert read_results(Path("a")).runs[0].status == "finished"
    assert not (run / ".damaged").exists()
    (run / "result.json").write_text("{")
    shutil.rmtree(run / "checkpoint")
    assert study("a", **sweep).summary == summary and outcome(run) == whole
    assert (run / ".damaged/policy.safetensors").read_bytes() == whole["policy.safetensors"]


def test_wrappers_with_no_name_reach_a_resume_and_a_sweep(study):
    given = {"wrappers": [lambda env: gym.wrappers.TimeLimit(env, 3)]}
    study("a", **given)
    next(Path("a").glob("runs/*/result.json")).unlink()
    result = study("a", robustness={"action_disturb": [0.5], "episodes": 1}, **given)
    assert not result.failed and result.summary[0]["final_return"] == 3
    assert read_results(Path("a")).runs[0].sweep["action_disturb", 0.5].mean_return == 3


def test_a_study_of_an_earlier_valuerl_is_kept_apart(study, capsys):
    old = Study(Path("a"))
    old.add("dqn", env="Mine-v0", final=77.0)
    stored = old.manifest.model_dump(exclude={"runs": {0: {"made_from", "copied_from"}}})
    Path("a/study.json").write_text(json.dumps(stored))
    assert study("a").summary[0]["final_return"] <= 9
    assert "which an earlier valuerl trained" in capsys.readouterr().err
    assert valuerl.report("a/earlier").summary[0]["final_return"] == 77


def test_a_study_json_that_is_not_ours_is_left_alone(study):
    Path("a").mkdir()
    Path("a/study.json").write_text('{"mine": 1}')
    with pytest.raises(valuerl.UsageError, match=r"study\.json"):
        study("a")
    assert [path.read_text() for path in Path("a").iterdir()] == ['{"mine": 1}']


def test_a_second_signal_ends_a_study_whose_environment_hangs():
    Path("hanging.py").write_text(HANGING)
    Path("s.toml").write_text('envs = "CartPole-v1"\nseeds = 1\nwrappers = ["hanging:Hanging"]')
    command = [sys.executable, "-m", "valuerl", "study", "s.toml", "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        while not Path("hung").exists():
            assert driver.poll() is None
            time.sleep(0.05)
        driver.terminate()
        time.sleep(0.6)
        assert driver.poll() is None
        driver.terminate()
        # Every worker holds this pipe open for as long as it lives.
        assert "Stopped" in driver.communicate(timeout=60)[1]
    assert driver.returncode == 128 + signal.SIGTERM
