"""Any error saves what was learned, and only more learning replaces it."""

import errno
import itertools
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from probes import log, outcome, train

import valuerl
from valuerl import interrupts
from valuerl.runs import sideline
from valuerl.runs.runner import Runner
from valuerl.runs.scorer import Scorer
from valuerl.storage.files import read_arrays
from valuerl.storage.logs import Logs
from valuerl.training import trainer
from valuerl.training.learner import Learner

FAULTY = "probes:Faulty-v0"
STUCK = """
import ctypes, subprocess, sys, time
from valuerl import interrupts

interrupts.GRACE_SECONDS = 0.1
with interrupts.deferred_interrupts():
    print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid, flush=True)
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):  # A deadlock in native code, which no signal breaks.
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""


def resume(*arguments, **options):
    return valuerl.resume("run", *arguments, progress=False, **options)


def saved_steps():
    return read_arrays(Path("run/checkpoint/state.safetensors"))[1]["clock"]["steps"]


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("fault", "cores", "algo"), [("raise", [0], "dqn"), ("nan-observation", [0, 1], "auto")]
)
def test_an_environments_error_saves_the_last_whole_round(fault, cores, algo, monkeypatch):
    monkeypatch.setattr(trainer, "usable_cores", lambda: cores)
    Path("fault").write_text(f"{fault} 120")
    with pytest.raises((ZeroDivisionError, valuerl.RunError), match="valuerl resume run"):
        train(FAULTY, algo=algo, out="run", eval_every=0)
    assert 440 < (steps := saved_steps()) < 490
    assert valuerl.load("run").act(np.zeros(4)) in (0, 1)
    before = log("run", "episodes")
    run = resume()
    assert f"step {steps}. An error cut the episodes" in run.result["notes"][0]
    assert log(run, "episodes")[: len(before)] == before != []
    assert all(row["return"] == row["length"] for row in log(run, "episodes"))
    assert run.updates == (run.steps - 100) // 4


def test_a_callbacks_error_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        train(FAULTY, out="run", callback=lambda evaluation: 1 / 0)
    assert saved_steps() >= 300
    assert outcome(resume()) == outcome(train(FAULTY))


@pytest.mark.parametrize("cores", [[0], [0, 1]])
@pytest.mark.parametrize("eval_every", [0, 200])
def test_weights_that_diverge_are_never_saved(cores, eval_every, monkeypatch):
    plan, rounds = Learner.plan, itertools.count()

    def diverging(*arguments):
        updates = plan(*arguments)
        updates.now.learning_rate[:] *= np.nan if next(rounds) == 10 else 1
        return updates

    monkeypatch.setattr(trainer, "usable_cores", lambda: cores)
    monkeypatch.setattr(Learner, "plan", diverging)
    with pytest.raises(valuerl.RunError, match="NaN or infinite"):
        train(FAULTY, algo="dqn", out="run", eval_every=eval_every)
    assert np.isfinite(valuerl.load("run").q_values(np.zeros(4))).all()
    if eval_every:
        assert 200 <= saved_steps() < 240
    else:
        assert not Path("run/checkpoint").exists()


@pytest.mark.parametrize("kept", [1, 2])
def test_weights_that_diverge_cost_no_evaluation_that_plays_beside_them(kept, monkeypatch):
    """The last evaluation lasts until the run has failed. Only the second has a checkpoint."""
    pytest.importorskip("envpool")
    plan, play, salvage = Learner.plan, Scorer._play, Runner.salvage
    failed, plays = threading.Event(), itertools.count(1)
    settings = {"simulator": "envpool", "algo": "dqn", "keep": "last", "eval_every": 200}

    def diverging(learner, s, due, *rest):
        updates = plan(learner, s, due, *rest)
        updates.now.learning_rate[:] *= np.nan if 50 * kept in due else 1
        return updates

    def slow(scorer, model):
        assert next(plays) < kept or failed.wait(60)
        return play(scorer, model)

    def left_by(out):
        with pytest.raises(valuerl.RunError, match="NaN or infinite"):
            train("CartPole-v1", out=out, **settings)
        return [Path(out, name).read_bytes() for name in ("policy.safetensors", "evaluations.csv")]

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "plan", diverging)
        paused = left_by("paused")
        patch.setattr(sideline, "has_accelerator", lambda: True)
        patch.setattr(Scorer, "_play", slow)
        patch.setattr(Runner, "salvage", lambda *x: failed.set() or salvage(*x))
        assert left_by("run") == paused and len(log("run", "evaluations")) == 2 * kept
    if kept == 2:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Runner, "count_round", lambda _: 1 / 0)
            resume()
        assert Path("run/policy.safetensors").read_bytes() == paused[0]
        scheduled = [row["scheduled_step"] for row in log(resume(), "evaluations")]
        assert scheduled[::2] == ["200", "400", "600"]


def test_a_fresh_start_replaces_no_policy_and_no_log():
    train(FAULTY, algo="dqn", out="run", log_every=100)
    whole = outcome("run")
    shutil.rmtree("run/checkpoint")
    Path("run/result.json").unlink()
    before = files()
    with pytest.raises(valuerl.UsageError, match="no checkpoint to go on from"):
        resume()
    assert files() == before
    Path("run/policy.safetensors").unlink()  # As if killed before the first checkpoint.
    assert "earlier-logs" in resume().result["notes"][0]
    assert Path("run/earlier-logs/training.csv").read_bytes() == whole["training.csv"]
    assert outcome("run") == whole


def test_a_budget_given_by_mistake_can_be_taken_back(cli):
    train(FAULTY, algo="dqn", out="run")
    Path("fault").write_text("SIGINT 100")
    status, _, errors = cli("resume", "run", "--steps", "1e8")
    steps = saved_steps()
    assert status == 130 and f"--steps {steps} to finish" in errors
    with pytest.raises(valuerl.UsageError, match=f"can't fall below its {steps:,}"):
        resume(600)
    run = resume(steps)
    assert run.steps == run.settings["steps"] == steps
    assert run.score > 0 and len(log(run, "final")) == 2


def test_training_is_saved_before_the_final_episodes():
    def broken():
        def nan(reward):
            on_disk.append(saved_steps())
            return np.nan

        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), nan)

    def armed():
        return broken() if Path("run/run.json").exists() else gym.make("CartPole-v1")

    on_disk = []
    with pytest.raises(valuerl.RunError, match="NaN"):
        train("CartPole-v1", algo="dqn", out="run", eval_env=armed, eval_every=0, keep_replay=False)
    assert on_disk[0] >= 600
    run = resume(eval_env="CartPole-v1")
    assert run.steps == on_disk[0] and run.score > 0
    assert "replay" not in " ".join(run.result["notes"])


def test_resume_mends_a_damaged_result_and_leaves_the_users_files():
    run = train(FAULTY, algo="dqn", out="run")
    theirs = [Path("run/checkpoint", name) for name in (".gitignore", "replay-notes.txt")]
    for path in theirs:
        path.write_text("mine")
    Path("run/checkpoint/.partial-killed").mkdir()
    for damaged in ('{"steps": 6', "{}"):
        Path("run/result.json").write_text(damaged)
        assert resume().result["final"] == run.result["final"]
    assert all(path.read_text() == "mine" for path in theirs)
    assert not Path("run/checkpoint/.partial-killed").exists()


def test_rows_that_the_disk_refused_are_written_once(monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    logs = Logs(Path(), {})
    logs.add("training", [(1, 2)])
    with monkeypatch.context() as patch, pytest.raises(valuerl.RunError, match="No space"):
        patch.setattr("os.fsync", refuse)
        logs.sizes()
    assert logs.sizes()["training"] == Path("training.csv").stat().st_size
    assert Path("training.csv").read_text().splitlines()[1:] == ["1,2"]


@pytest.mark.parametrize("first", interrupts.STOPPING)
@pytest.mark.parametrize("second", interrupts.STOPPING)
def test_a_second_signal_acts_at_once(first, second, monkeypatch):
    monkeypatch.setattr(interrupts, "ECHO_SECONDS", -1)
    with interrupts.deferred_interrupts():
        signal.raise_signal(first)
        with pytest.raises(interrupts.Aborted):
            signal.raise_signal(second)


def test_the_echo_of_a_sigterm_still_lets_the_run_save(monkeypatch):
    monkeypatch.setattr(interrupts, "ECHO_SECONDS", 60)
    with interrupts.deferred_interrupts() as poll:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(interrupts.Interrupted) as caught:
            poll()
    assert caught.type is interrupts.Interrupted


def test_a_second_signal_ends_a_native_hang_and_its_processes():
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE) as stuck:
        child = psutil.Process(int(stuck.stdout.readline()))
        for _ in range(2):
            time.sleep(2 * interrupts.ECHO_SECONDS)
            stuck.terminate()
        assert stuck.wait(30) == 128 + signal.SIGTERM
        assert stuck.stdout.read() == b""  # The child held this pipe open too.
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
