"""Runs that share one training state."""

import threading
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
import pytest
from own_parts import equinox_encoder
from probes import TINY, log, outcome, train
from pytest import approx

import valuerl
from valuerl.runs import sideline
from valuerl.runs.assignments import assign_new, assign_stored
from valuerl.runs.loop import run_together
from valuerl.runs.plan import plan_new
from valuerl.runs.runner import Runner
from valuerl.runs.scorer import Scorer
from valuerl.storage import checkpoint
from valuerl.storage.files import read_arrays
from valuerl.storage.folder import RunFolder
from valuerl.studies import local
from valuerl.studies.sharing import Machine
from valuerl.training import run_replay
from valuerl.training.learner import Learner
from valuerl.training.padding import can_pad
from valuerl.training.trainee import Trainee, collect
from valuerl.training.trainer import Trainer

FAULTY = "probes:Faulty-v0"
SHORT = TINY | {"steps": 300, "eval_every": 100, "keep": "last"}
PUSHES = ["probes:Pushes3-v0", "probes:Pushes5-v0"]
GAMES = ["ALE/AirRaid-v5", "ALE/Enduro-v5"]  # With 6 and 9 actions.
ATARI = SHORT | {
    "algo": "mutual-ddqn",
    "env_kwargs": {"img_height": 8, "img_width": 8, "max_num_frames_per_episode": 100},
    "steps": 96,
    "warmup_steps": 16,
    "num_envs": 1,
    "round_steps": 8,
    "eval_every": 48,
    "eval_episodes": 1,
    "final_episodes": 1,
    "keep_replay": True,
}


def q_values(run, **code):
    return valuerl.load(run, **code).q_values(np.full(4, 0.1))


@pytest.mark.parametrize(
    ("settings", "stops"),
    [
        ({}, [True, False, True]),
        # A group of the same size resumes these, and so compiles nothing more.
        ({"algo": "rainbow"}, [True, True]),
        ({"network": equinox_encoder}, [True, True]),
    ],
)
def test_runs_match_lone_ones_fail_alone_and_resume(settings, stops):
    code = {"network": settings.get("network")}
    if code["network"]:
        pytest.importorskip("equinox")
    given = [SHORT | settings | {"seed": seed} for seed in range(len(stops))]
    alone = [train(FAULTY, one) for one in given]

    with ExitStack() as stack:
        errors = run_together(
            [
                assign_new(stack, FAULTY, one, str(n), False, callback=stopping if stop else None)
                for n, (one, stop) in enumerate(zip(given, stops, strict=True))
            ]
        )
    assert [error and type(error) for error in errors] == [
        AssertionError if stop else None for stop in stops
    ]
    with ExitStack() as stack:
        folders = [RunFolder(Path(str(n))) for n in np.flatnonzero(stops)]
        stopped = [assign_stored(stack, folder, None, False, FAULTY) for folder in folders]
        assert run_together(stopped) == [None, None]
    for seed, run in enumerate(alone):
        assert q_values(str(seed), **code) == approx(q_values(run, **code), abs=1e-3)
        assert log(str(seed), "episodes") == log(run, "episodes")


@pytest.mark.parametrize("fault", ["raise", "nan-observation"])
def test_one_runs_broken_environment_stops_no_other(fault):
    with ExitStack() as stack:
        envs = enumerate([FAULTY, "CartPole-v1"])
        runs = [assign_new(stack, env, SHORT | {"seed": n}, str(n), False) for n, env in envs]
        Path("fault").write_text(f"{fault} 50")
        broken, sound = run_together(runs)
    assert isinstance(broken, ZeroDivisionError | valuerl.RunError) and sound is None
    assert q_values("1") == approx(q_values(train(FAULTY, SHORT, seed=1)), abs=1e-3)
    assert "error cut the episodes" in valuerl.resume("0", progress=False).result["notes"][-1]


def together(envs, settings, **options):
    """In the folders 0, 1 and so on. Those that hold a run go on."""
    with ExitStack() as stack:
        return run_together(
            [
                assign_stored(stack, RunFolder(Path(str(n))), None, False, env)
                if Path(str(n)).exists()
                else assign_new(stack, env, settings, str(n), False, **options)
                for n, env in enumerate(envs)
            ]
        )


def stored(run):
    """The arrays of the policy and the checkpoint, with the replay in one piece."""
    policy, facts = read_arrays(Path(run, "policy.safetensors"))
    state, _ = read_arrays(Path(run, "checkpoint/state.safetensors"))
    parts = [read_arrays(file)[0] for file in sorted(Path(run, "checkpoint").glob("replay-*"))]
    replay = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return policy | state | replay, facts


def assert_alike(run, lone):
    (ours, facts), (theirs, lone_facts) = stored(run), stored(lone)
    assert facts == lone_facts and ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-3, 1e-4, err_msg=name, strict=True)
    assert log(run, "episodes") == log(lone, "episodes")
    for name in ("evaluations", "final"):
        assert scores(run, name) == scores(lone, name) != []


def scores(run, name):
    return [(x.get("step"), x.get("member"), x["return"], x["length"]) for x in log(run, name)]


def stopping(evaluation):
    assert evaluation.step < 200


@pytest.mark.parametrize(
    "settings",
    [
        {},  # Dueling, with a trace, advantage learning and an output for the steps left.
        {"algo": "mutual-ddqn", "dueling": True, "distribution": "categorical", "atoms": 3}
        | {"prioritized": True},
    ],
)
def test_runs_with_other_actions_match_lone_ones_and_resume_either_way(settings, monkeypatch):
    settings = SHORT | settings
    monkeypatch.setattr(checkpoint, "SEGMENT_BYTES", 2_000)
    monkeypatch.setattr(checkpoint, "has_accelerator", lambda: True)  # Then threads write them.
    alone = [train(env, settings) for env in PUSHES]
    assert all(isinstance(x, AssertionError) for x in together(PUSHES, settings, callback=stopping))
    assert_alike(valuerl.resume("0", progress=False), alone[0])

    Path("0").rename("resumed")
    with pytest.raises(AssertionError):
        train(PUSHES[0], settings, out="0", callback=stopping)
    assert together(PUSHES, settings) == [None, None]
    assert_alike("0", alone[0])
    assert_alike("1", alone[1])


def test_one_runs_nan_stops_no_other(monkeypatch):
    plan = Learner.plan

    def diverging(learner, s, due, *rest):
        updates = plan(learner, s, due, *rest)
        updates.now.learning_rate[:] *= np.nan if s.seed == 1 and 30 in due else 1
        return updates

    monkeypatch.setattr(Learner, "plan", diverging)
    with ExitStack() as stack:
        runs = [assign_new(stack, PUSHES[n], SHORT | {"seed": n}, str(n), False) for n in (0, 1)]
        sound, diverged = run_together(runs)
    assert sound is None and "NaN or infinite" in str(diverged)
    assert_alike("0", train(PUSHES[0], SHORT))
    assert np.isfinite(q_values("1")).all()


def test_an_error_in_the_shared_call_is_every_runs_and_passes_for_no_nan(monkeypatch):
    def overfilling(*_):
        raise MemoryError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(Learner, "store_and_learn", overfilling)
    monkeypatch.setattr("valuerl.training.trainer.has_accelerator", lambda: True)  # In a thread.
    errors = together(PUSHES, SHORT | {"overlap": True})
    assert [type(error) for error in errors] == [MemoryError, MemoryError]


def test_bcq_is_never_padded():
    """Its imitator would count the padding among the log's actions."""
    plans = (plan_new(PUSHES[0], {"algo": algo}, may_step=False) for algo in ("dqn", "bcq"))
    assert [can_pad(plan.algorithm) for plan in plans] == [True, False]


@pytest.fixture(scope="module")
def lone_games(tmp_path_factory):
    return [train(game, ATARI, out=tmp_path_factory.mktemp("lone")) for game in GAMES]


def test_a_study_trains_different_games_together_as_they_train_alone(lone_games, monkeypatch):
    groups, submit = [], local.Worker.submit
    monkeypatch.setattr(local, "this_machine", lambda *_: Machine(10**11, {"0": 10**10}))
    monkeypatch.setattr(local.Worker, "submit", lambda *x: groups.append(x[1]) or submit(*x))
    monkeypatch.setattr("valuerl.reports.build.charts", lambda analysis: {})
    study = valuerl.study(ATARI | {"envs": GAMES, "seeds": 1}, progress=False)
    assert not study.failed and [[job.env for job in group] for group in groups] == [GAMES]
    for job, lone in zip(groups[0], lone_games, strict=True):
        assert_alike(study.path / job.folder, lone)


def test_training_goes_on_past_an_evaluation_and_a_checkpoint_keeps_it(lone_games, monkeypatch):
    """One run's first evaluation lasts until that run has stopped, rounds later."""
    play, count_round, stopped = Scorer._play, Runner.count_round, threading.Event()

    def slow(scorer, model):
        assert model.architecture.spaces.actions.size == 9 or stopped.wait(60)
        return play(scorer, model)

    def failing(runner):
        if runner.trainee.place == 0 and runner.steps > 64:
            stopped.set()
            raise ZeroDivisionError
        count_round(runner)

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "_play", slow)
        patch.setattr(Runner, "count_round", failing)
        failed, sound = together(GAMES, ATARI)
    assert isinstance(failed, ZeroDivisionError) and sound is None and not log("0", "evaluations")
    assert_alike("1", lone_games[1])
    first, last = log(valuerl.resume("0", progress=False), "evaluations")
    expected = log(lone_games[0], "evaluations")[0]
    assert (first["step"], last["scheduled_step"]) == (expected["step"], "96")
    assert float(first["q_bias"]) == approx(float(expected["q_bias"]), abs=1e-4)


def test_a_group_never_copies_a_replay_to_learn_to_save_or_to_restore():
    given = TINY | {"algo": "dqn", "replay_size": 10**6, "steps": 10**6}
    plan = plan_new(PUSHES[0], given)
    with ExitStack() as stack:
        trainer = Trainer(plan.learner, plan.source, 2, stack)
        one, _ = both = [Trainee(trainer, n, plan.algorithm, plan.source, stack) for n in (0, 1)]
        collect(both)
        one.count()
        (agent, _, replay), rows = trainer.state, one.work.rows
        calls = [
            trainer._learn.lower(agent, replay, *trainer.axis.stack({0: one.work[:2]})),
            one.replay._added.lower(replay, (0,), rows),
            run_replay._gathered.lower(replay.rows, (0,), one.ring.slots(np.arange(8))),
        ]
    sampler_bytes = sum(x.nbytes for x in jax.tree.leaves(replay.sampler))
    for call, allowed in zip(calls, (0, sampler_bytes, 0), strict=True):
        use = call.compile().memory_analysis()
        new_bytes = use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
        # A GPU's products have a fixed workspace of 32 MiB.
        workspace = 2**25 * (jax.default_backend() != "cpu")
        assert new_bytes - workspace - allowed < 10**6 < plan.replay_bytes / 20


@pytest.mark.parametrize("budget", [{}, {"steps_cap": 600}])
def test_evaluating_beside_training_changes_no_result(budget, monkeypatch):
    pytest.importorskip("envpool")
    settings = SHORT | {"simulator": "envpool", "keep": "recent"} | budget
    paused = train("CartPole-v1", settings)
    monkeypatch.setattr(sideline, "has_accelerator", lambda: True)
    assert outcome(train("CartPole-v1", settings)) == outcome(paused)
