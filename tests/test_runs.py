import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from probes import Bandit, log, outcome, train

import valuerl
from valuerl.runs import device, progress
from valuerl.runs.plan import plan_new
from valuerl.training import trainer

train_dqn = partial(
    train, algo="dqn"
)  # Where any algorithm will do: it is traced in half the time.
RULE = """
import pathlib, valuerl
pathlib.Path("imported").touch()

class Mine(valuerl.Rule):
    def value(self, q):
        return q.target.max()
"""


def test_the_same_seed_gives_the_same_run_with_or_without_a_spare_core(monkeypatch):
    monkeypatch.setattr(trainer, "usable_cores", lambda: [0, 1])
    first, other = (train("LunarLander-v3", seed=seed, eval_max_steps=30) for seed in (0, 1))
    monkeypatch.setattr(trainer, "usable_cores", lambda: [0])
    again = train("LunarLander-v3", seed=0, eval_max_steps=30)
    assert outcome(first) == outcome(again)
    assert outcome(first)["episodes.csv"] != outcome(other)["episodes.csv"]
    assert again.path.name == f"{first.path.name}-2"


@pytest.mark.parametrize("keep", ["best", "last"])
def test_the_kept_policy(keep):
    seen = {}

    def note(evaluation):
        seen[evaluation.step] = evaluation.mean_return, Path("run/policy.safetensors").read_bytes()

    # The pay depends on the evaluation alone, and peaks at the sixth.
    env = partial(Bandit, Discrete(2), lambda *_: -abs(len(seen) - 5))
    run = train_dqn(env, out="run", keep=keep, eval_every=50, callback=note)
    best = list(seen)[5]
    assert run.result["policy_step"] == (step := best if keep == "best" else run.steps)
    assert Path("run/policy.safetensors").read_bytes() == seen[step][1]
    assert len(log(run, "evaluations")) == 2 * len(seen) == 24


def test_a_callback_or_a_score_stops_the_run():
    for how in ({"callback": lambda evaluation: True}, {"stop_score": 1}):
        run = train_dqn("CartPole-v1", **how)
        assert 300 <= run.steps < 340 and run.result["stopped_early"] and run.score > 0
    assert valuerl.resume(run, progress=False).steps == run.steps


def test_going_on_after_an_early_stop_survives_a_crash():
    run = train_dqn("CartPole-v1", eval_every=100, callback=lambda evaluation: True)
    with pytest.raises(ZeroDivisionError):
        valuerl.resume(run, 400, callback=lambda evaluation: 1 / 0, progress=False)
    assert valuerl.resume(run, progress=False).steps >= 400


def test_a_signal_at_the_very_end_is_not_swallowed():
    def interrupt(evaluation):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train_dqn("CartPole-v1", out="run", eval_every=600, final_episodes=0, callback=interrupt)
    assert Path("run/result.json").exists()


def test_seeds_share_their_scheduled_steps():
    runs = [train_dqn("CartPole-v1", seed=seed, log_every=5) for seed in (0, 1)]
    first, second = ([row["scheduled_step"] for row in log(run, "training")] for run in runs)
    assert first == second
    assert first[-2:] == ["560", "600"]  # A round can pass both 595 and 600.


def test_tensorboard_logs():
    pytest.importorskip("tensorboardX")
    (events,) = (train_dqn("CartPole-v1", tensorboard=True).path / "tensorboard").iterdir()
    assert events.read_bytes().count(b"evaluation/return") == 2


def test_a_stored_run_imports_only_the_users_own_modules(cli, monkeypatch):
    Path("mine.py").write_text(RULE)
    run = train("CartPole-v1", algo="mine:Mine", out="run")
    del sys.modules["mine"]
    Path("imported").unlink()
    Path("mine.py").rename("run/mine.py")
    assert valuerl.load(run).act(np.zeros(4)) in (0, 1)
    assert cli("evaluate", "run", "--episodes", 1)[0] == 0
    for folder, path in ((".", "run"), ("run", ".")):
        monkeypatch.chdir(folder)
        status, _, errors = cli("resume", path, "--steps", 700)
        assert status == 2 and "name it again: --algo mine:Mine" in errors
        assert not Path("imported").exists()
    other = cli("resume", ".", "--steps", 700, "--algo", "valuerl.agents.rules:DQN")
    assert other[0] == 2 and "can't change it" in other[2]
    assert cli("resume", ".", "--steps", 700, "--algo", "mine:Mine")[0] == 0
    del sys.modules["mine"]


def test_a_rule_can_be_a_class_or_an_instance_and_is_checked():
    class Scaled(valuerl.Rule):
        factor: float = 1.0
        alpha: float = 0.0

        def value(self, q):
            return self.factor * q.target

    assert plan_new("CartPole-v1", {"algo": Scaled(factor=2)}, may_step=False).algorithm.factor == 2
    assert (
        plan_new("CartPole-v1", {"algo": Scaled, "factor": "3"}, may_step=False).algorithm.factor
        == 3
    )
    with pytest.raises(valuerl.UsageError, match=r"must return one number.*shape \(2,\)"):
        train("CartPole-v1", algo=Scaled)


def test_explicit_settings_win_over_a_preset_and_that_over_the_defaults():
    given = {"preset": "soft-q-paper", "algo": "dqn", "target_period": 4000, "steps": "1e6"}
    settings = plan_new("LunarLander-v3", given).record.settings.in_use()
    expected = {"batch_size": 256, "steps_per_update": 16, "exploration_steps": 100_000}
    assert settings.items() >= expected.items()
    assert not settings.keys() & {"tau", "alpha", "members"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train LunarLander-v2", "current version is 'LunarLander-v3'"),
        ("train LunarLandr-v3", "Did you mean 'LunarLander-v3'?"),
        ("train Seaquest-v5", "ALE/Seaquest-v5"),
        ("train nowhere:Env-v0", "no module 'nowhere'"),
        ("train CartPole-v1 --algo sofq", "Did you mean 'softq'?"),
        ("train CartPole-v1 --algo probes:Table", "a subclass of valuerl.Algorithm or Rule"),
        ("train CartPole-v1 --algo sac", "Use discrete-sac"),
        ("train Pendulum-v1 --algo dqn", "Use sac"),
        ("train CartPole-v1 --preset softq-paper", "Did you mean 'soft-q-paper'?"),
        ("train CartPole-v1 --learning-rat 0.1", "Did you mean 'learning_rate'?"),
        ("train CartPole-v1 --gamma 1.5", "Bad gamma '1.5'"),
        ("train CartPole-v1 --gamma nan", "Bad gamma 'nan'"),
        ("train CartPole-v1 --steps 1.5", "Bad steps"),
        ("train CartPole-v1 --algo dqn --alpha 0.1", "dqn would ignore alpha"),
        ("train CartPole-v1 --algo dqn --temperature-final 1", "with behavior boltzmann"),
        (
            "train CartPole-v1 --algo softq --alpha auto",
            "Bad alpha 'auto': should be a valid number",
        ),
        ("train CartPole-v1 --algo softq --epsilon-final 0.1", "would ignore epsilon_final"),
        ("train CartPole-v1 --algo discrete-sac --dueling", "would ignore dueling"),
        ("train CartPole-v1 --algo qr-dqn --loss huber", "would ignore loss"),
        ("train CartPole-v1 --sticky-actions 0.1", "would ignore sticky_actions"),
        ("train CartPole-v1 --tau 0.1 --target-period 5", "not both"),
        ("train LunarLander-v3 --env-kwargs gravty=-5", "Did you mean 'gravity'?"),
        ("train LunarLander-v3 --env-kwargs gravity=5", "gravity"),
        ("train", "required: ENV"),
        ("trian CartPole-v1", "Did you mean 'train'?"),
        ("evaluate nothing", "no such folder"),
        ("evaluate . --episode 3", "Did you mean '--episodes'?"),
        ("evaluate . --episodes 0", "Bad episodes"),
    ],
)
def test_a_mistake_gets_one_message(words, message, cli):
    status, output, errors = cli(*words.split())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not any(Path().iterdir())


def test_train_and_evaluate_print_one_json_object(cli):
    words = (
        "--steps 6e2 --hidden 16,8 --no-dueling --layer-norm --env-kwargs sutton_barto_reward=False"
    )
    status, output, errors = cli("train", "CartPole-v1", "--json", *words.split())
    trained = json.loads(output)
    assert status == 0 and trained.keys() >= {"run", "steps", "updates", "wall_seconds"}
    assert "Score" in errors and "valuerl evaluate runs/CartPole-v1-auto-seed0" in errors
    record = json.loads(Path(trained["run"], "run.json").read_text())
    expected = {"hidden": [16, 8], "dueling": False, "layer_norm": True}
    assert record["settings"].items() >= expected.items() and "jax" in record["versions"]
    scored = json.loads(cli("evaluate", trained["run"], "--episodes", 3, "--json")[1])
    assert scored["returns"] == valuerl.evaluate(trained["run"], episodes=3).returns
    assert scored.keys() >= {"mean_return", "mean_clipped_return", "q_bias", "capped_episodes"}


def test_plain_progress_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress.Lines, "seconds_between", 0)
    train_dqn("CartPole-v1", progress=True)
    last = capsys.readouterr().err.partition("Finished")[0].splitlines()[-1]
    assert all(part in last for part in ("/600 steps", "score", "steps/s", "left"))


def test_help_imports_nothing_heavy():
    code = "import sys, valuerl.cli.main as m; m.main([]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "numpy", "gymnasium", "pandas"} & set(modules)


@pytest.mark.parametrize(
    ("env", "settings", "wanted"),
    [
        ("LunarLander-v3", {}, False),
        ("LunarLander-v3", {"device": "gpu"}, True),
        ("LunarLander-v3", {"hidden": [512, 512], "batch_size": 256}, True),
        ("ALE/Seaquest-v5", {}, True),
        ("ALE/Seaquest-v5", {"device": "cpu"}, False),
    ],
)
def test_only_heavy_work_goes_to_a_gpu(env, settings, wanted):
    assert device.wants_gpu(plan_new(env, settings).record) == wanted


def test_a_missing_gpu_is_refused_before_anything_is_written(monkeypatch):
    monkeypatch.setattr(device, "has_accelerator", lambda: False)
    with pytest.raises(valuerl.UsageError, match="JAX finds none"):
        train("CartPole-v1", out="run", device="gpu")
    assert not Path("run").exists()


def test_a_run_from_a_gpu_resumes_without_one(monkeypatch, cli):
    monkeypatch.setattr(device, "has_accelerator", lambda: True)
    run = train_dqn("CartPole-v1", out="run", device="gpu")
    monkeypatch.setattr(device, "has_accelerator", lambda: False)
    status, _, errors = cli("resume", "run", "--steps", 2 * run.steps)
    assert status == 0 and "goes on with the CPU" in errors
    assert valuerl.resume("run").steps >= 2 * run.steps
