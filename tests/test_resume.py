import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from probes import TINY, Faulty, log, outcome, train, trainee_for
from pytest import approx

import valuerl
from valuerl.storage import files
from valuerl.storage.checkpoint import Checkpoints
from valuerl.storage.folder import locked

FAULTY = "probes:Faulty-v0"
# A replay that wraps, and all the state that a Q agent can have.
RICH = TINY | {
    "checkpoint_seconds": 0,
    "replay_size": 200,
    "eval_every": 200,
    "algo": "mutual-ddqn",
}
RICH |= {"prioritized": True, "n_step": 3, "normalize": True, "target_period": 51}
KILLED = """
import os, pathlib, sys
import probes, test_resume
target, countdown = sys.argv[1], int(sys.argv[2])
replace = pathlib.Path.replace

def dying(partial, path):
    global countdown
    countdown -= path.name.startswith(target)
    if not countdown:
        os.truncate(partial, partial.stat().st_size // 2)
        os.kill(os.getpid(), 9)
    replace(partial, path)

pathlib.Path.replace = dying
if os.path.exists("run"):
    test_resume.valuerl.resume("run", progress=False)
probes.train(test_resume.FAULTY, test_resume.RICH, out="run")
"""


def resume(run="run", *arguments, **options):
    return valuerl.resume(run, *arguments, progress=False, **options)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(FAULTY, algo="dqn", out=tmp_path_factory.mktemp("undisturbed"))


def test_sigkill_at_any_moment_loses_nothing():
    whole = train(FAULTY, RICH, out="whole")
    # In the middle of a save, in a step, between a segment and its commit, and at the very end.
    for target, countdown in [("state", 3), ("step", 55), ("replay", 6), ("result", 1)]:
        if target == "step":
            Path("fault").write_text(f"SIGKILL {countdown}")
        killed = subprocess.run([sys.executable, "-c", KILLED, target, str(countdown)], check=False)
        assert killed.returncode == -signal.SIGKILL
    run = resume()
    assert outcome(run) == outcome(whole)
    assert not run.result["notes"]
    assert len(list(Path("run/checkpoint").iterdir())) <= 10


def test_a_signal_saves_and_says_how_to_go_on(cli):
    command = ["train", FAULTY, "--steps", 600, "--num-envs", 4, "--hidden", 16, "--eval-every", 0]
    for name, words in (("SIGINT", [*command, "--out", "run"]), ("SIGTERM", ["resume", "run"])):
        Path("fault").write_text(f"{name} 60")
        status, _, errors = cli(*words)
        assert status == 128 + getattr(signal, name) and "valuerl resume run" in errors
        assert valuerl.load("run").act(np.zeros(4)) in (0, 1)
    assert cli("resume", "run")[0] == cli(*command, "--out", "whole")[0] == 0
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("LunarLanderContinuous-v3", {"algo": "sac"}),
        ("Taxi-v4", {"algo": "discrete-sac", "alpha": "auto", "overlap": False}),
        ("Breakout-MinAtar", {"algo": "dqn", "noisy": True}),
    ],
)
def test_resume_repeats_for_each_kind_of_agent_and_driver(env, settings):
    if "MinAtar" in env:
        pytest.importorskip("gymnax")

    def crash(evaluation):
        raise LookupError

    settings = settings | {"checkpoint_seconds": 0, "eval_max_steps": 20, "steps": 400}
    with pytest.raises(LookupError):
        train(env, out="run", callback=crash, **settings)
    assert outcome(resume()) == outcome(train(env, **settings))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("nan-observation", valuerl.RunError, r"At step \d+, observation holds NaN"),
        ("inf-reward", valuerl.RunError, r"At step \d+, the reward is NaN or infinite"),
        ("wrong-shape", valuerl.RunError, "doesn't fit its space"),
        ("raise", ZeroDivisionError, r"failed just after step \d+"),
    ],
)
def test_a_fault_is_named_and_leaves_the_last_checkpoint(fault, error, message, undisturbed):
    Path("fault").write_text(f"{fault} 60")
    before = Faulty.open_copies
    with pytest.raises(error, match=message):
        train(FAULTY, algo="dqn", out="run", checkpoint_seconds=0)
    assert Faulty.open_copies == before
    assert outcome(resume()) == outcome(undisturbed)


def test_a_diverging_loss_stops_the_run_with_finite_weights():
    with pytest.raises(valuerl.RunError, match="the loss is NaN or infinite"):
        train("CartPole-v1", algo="dqn", learning_rate=1e30, out="run", checkpoint_seconds=0)
    assert np.isfinite(valuerl.load("run").q_values(np.zeros(4))).all()


def test_a_full_disk(undisturbed, monkeypatch):
    save, calls = files.save_file, iter(range(100))

    def filling(*arguments):
        if next(calls) > 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(valuerl.RunError, match="No space left"):
        patch.setattr(files, "save_file", filling)
        train(FAULTY, algo="dqn", out="run", checkpoint_seconds=0)
    assert outcome(resume()) == outcome(undisturbed)


def test_an_environment_that_does_not_repeat_starts_new_episodes():
    steps = []

    class Live(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset()

        def step(self, action):
            if Path("run/run.json").exists():  # The checks before training take steps too.
                steps.append(action)
            return self.env.step(action)

    def env():
        return Live(gym.make("CartPole-v1"))

    run = resume(train(env, algo="dqn", out="run", eval_every=0, final_episodes=0), 900, env=env)
    assert "count as truncated" in " ".join(run.result["notes"])
    assert len(steps) == run.steps
    assert all(row["return"] == row["length"] for row in log(run, "episodes"))


def test_a_longer_run_goes_on_from_its_logs_and_can_drop_its_replay():
    run = train(FAULTY, out="run")
    before = log(run, "training")
    assert resume().steps == run.steps
    with pytest.raises(valuerl.UsageError, match="can't fall below"):
        resume("run", 100)
    longer = resume("run", 1200)
    assert longer.settings == run.settings | {"steps": 1200, "decay_steps": 1200}
    assert log(run, "training")[: len(before)] == before and len(log(run, "final")) == 2
    assert longer.updates == (longer.steps - 100) // 4
    valuerl.drop_replay(run)
    assert [path.name for path in Path("run/checkpoint").iterdir()] == ["state.safetensors"]
    refilled = resume("run", 1700)
    assert "replay was dropped" in refilled.result["notes"][0]
    assert longer.updates < refilled.updates < (refilled.steps - 100) // 4


def test_an_empty_prioritized_replay_can_be_saved():
    with trainee_for(FAULTY, prioritized=True) as trainer:
        Checkpoints(Path("saved")).save({}, {"kept": 1}, trainer.replay)
        assert Checkpoints(Path("saved")).restore(trainer.replay, 1)[1]["kept"] == 1


def test_runs_are_never_overwritten_or_written_twice(undisturbed):
    run = shutil.copytree(undisturbed, Path("run"))
    before = outcome(run)
    with pytest.raises(valuerl.UsageError, match="never overwrites"):
        train(FAULTY, out="run")
    with pytest.raises(valuerl.UsageError, match="is not empty"):
        train(FAULTY, out=".")
    with locked(run), pytest.raises(valuerl.UsageError, match="Another process"):
        resume("run", 900)
    assert outcome(run) == before


def test_damage_is_named_and_changes_nothing(undisturbed):
    shutil.copytree(undisturbed, "good")
    names = [
        "run.json",
        "training.csv",
        *(f"checkpoint/{p.name}" for p in Path("good/checkpoint").iterdir()),
    ]
    for index, name in enumerate([*names, "policy.safetensors"]):
        path = shutil.copytree("good", Path(f"run{index}")) / name
        content = path.read_bytes()
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        path.write_bytes(flipped if "safetensors" in name else content[:50])
        with pytest.raises(valuerl.UsageError, match=f"{name} is damaged"):
            valuerl.load(path.parent) if "policy" in name else resume(f"run{index}", 900)
        assert Path(f"run{index}/result.json").exists()
    record = json.loads(Path("good/run.json").read_text())
    Path("good/run.json").write_text(json.dumps(record | {"format": 99}))
    for use in (resume, valuerl.load):
        with pytest.raises(valuerl.UsageError, match=r"has format 99.*Upgrade"):
            use("good")


def test_a_scaler_of_format_1_still_clips_where_it_did():
    policy = valuerl.load(Path(__file__).with_name("fixtures") / "format-1" / "mutual")
    assert policy.q_values([50, -50, 0.05, 9]) == approx([-907.14313, -610.20844], abs=1e-3)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_loads_and_resumes(version):
    stored = Path(__file__).with_name("fixtures") / f"format-{version}"
    expected = json.loads((stored / "expected.json").read_text())
    for name, facts in expected.items():
        shutil.copytree(stored / name, name)
        q = valuerl.load(name).q_values(facts["observation"], facts["action"])
        assert q == approx(facts["q_values"], abs=1e-5)
        rows = log(name, "training")
        assert resume(name, 300).updates > int(rows[-1]["updates"])
        assert log(name, "training")[: len(rows)] == rows
