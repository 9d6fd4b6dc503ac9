"""Budgets that grow."""

import json
from functools import partial
from pathlib import Path

import pytest
from probes import TINY, Table, log, outcome, train

import valuerl
from valuerl.runs import budget
from valuerl.runs.plan import plan_new
from valuerl.studies.file import read_study
from valuerl.studies.jobs import plan_jobs

GROWING = TINY | {"steps": 200, "steps_cap": 700, "eval_every": 50, "replay_size": 1000}


def settings(env="CartPole-v1", **given):
    return plan_new(env, given, may_step=False).record.settings


def test_only_auto_with_no_budget_and_with_evaluations_is_open_ended():
    assert (settings().steps, settings().steps_cap) == (180_000, 5_000_000)
    assert settings("Pendulum-v1").steps == 64_000
    fixed = {"steps": 10**4}, {"eval_every": 0}, {"algo": "dqn"}, {"steps_cap": "0"}
    assert not any(settings(**given).steps_cap for given in fixed)
    (job,), _ = plan_jobs(read_study({"envs": ["Pendulum-v1"], "seeds": 1}))
    assert (job.steps, settings("Pendulum-v1", **job.settings).steps_cap) == (250_000, 0)
    with pytest.raises(valuerl.UsageError, match="takes no steps_cap"):
        plan_jobs(read_study({"envs": ["Pendulum-v1"], "steps_cap": 10**6}))
    assert settings(steps_cap=1000).steps == 1000
    assert settings(warmup_steps=200_000).steps == 800_000


@pytest.mark.parametrize(
    ("scores", "training", "stop_score", "expected"),
    [
        ([0, 50, 80, 100], [0] * 4, None, True),
        ([0, 98, 90, 100], [0] * 4, None, False),
        ([0, 98, 90, 100], [0] * 4, 200, True),
        ([99, 20, 40, 60], [0, 10, 20, 30], None, True),  # Standing still scored well at first.
        ([5] * 4, [5] * 4, None, False),
    ],
)
def test_a_run_improves_if_its_later_half_is_notably_better(scores, training, stop_score, expected):
    s = settings(steps=4000, stop_score=stop_score)
    starts = (scores, 1010), (training, 500)
    curves = ({start + 1000 * i: [x] for i, x in enumerate(each)} for each, start in starts)
    assert budget.still_improves(s, *curves) == expected


def test_a_small_rise_counts_against_all_that_was_gained_since_the_start():
    episodes = {1: [-200] * 20, 500: [280] * 2000, 1500: [280], 3500: [285]}
    assert not budget.still_improves(settings(steps=4000), {1000: [5], 4000: [5]}, episodes)


def test_lucky_episodes_are_no_improvement():
    flat, lucky = {1000: [5], 4000: [5]}, {1000: [0, 0, 0, 9], 4000: [0, 0, 9, 9]}
    assert not budget.still_improves(settings(steps=4000), flat, lucky)
    assert not budget.still_improves(settings(steps=4000), lucky, flat)


def test_a_steady_rise_counts_though_a_few_episodes_make_all_of_it():
    def curve(*gains):
        return {1000 * i: [-9, -9, -9, -9, gain - 9] for i, gain in enumerate(gains, 1)}

    s = settings(steps=8000)
    assert budget.still_improves(s, curve(0, 2, 5, 11, 13, 16, 18, 21), {})
    assert not budget.still_improves(s, curve(0, 2, 5, 11, 13, 9, 18, 21), {})
    assert not budget.still_improves(s, curve(0, 2, 5, 11, 11.1, 11.2, 11.3, 11.4), {})


def test_a_run_that_has_learned_nothing_gets_four_times_its_first_budget():
    assert settings().patient_steps == 4 * settings().steps
    flat, noise, risen = {1000: [5], 4000: [5]}, [-3, 3] * 20, {1: [-9] * 20, 900: [5] * 50}
    unlearned = {500: noise, 3500: noise} | {3600: [3]}
    assert budget.deserves_more(
        settings(steps=4000, steps_cap=10**6, patient_steps=8000), flat, unlearned
    )
    assert not budget.deserves_more(
        settings(steps=4000, steps_cap=10**6, patient_steps=8000), flat, risen
    )
    assert not budget.deserves_more(
        settings(steps=8000, steps_cap=10**6, patient_steps=8000), flat, unlearned
    )
    never_paid = partial(Table, [[(0, None)] * 2])
    assert train(never_paid, GROWING, patient_steps=400).settings["steps"] == 400


def test_a_run_that_stops_improving_ends():
    flat = partial(Table, [[(1, None)] * 2])
    assert train(flat, GROWING).settings["steps"] == 200


def test_a_run_grows_to_its_cap_and_resumes_bit_for_bit(monkeypatch):
    monkeypatch.setattr(budget, "still_improves", lambda *_: True)
    whole = train("CartPole-v1", GROWING, keep_replay=False)
    assert (whole.settings["steps"], whole.settings["decay_steps"]) == (700, 700)
    scheduled = dict.fromkeys(int(row["scheduled_step"]) for row in log(whole, "evaluations"))
    assert list(scheduled) == [50, 100, 150, 200, 300, 400, 600, 700]

    def failing(evaluation):
        assert not at <= evaluation.step < at + 40

    for at in (200, 300):
        with pytest.raises(AssertionError):
            train("CartPole-v1", GROWING, keep_replay=False, out=str(at), callback=failing)
        assert outcome(valuerl.resume(str(at), progress=False)) == outcome(whole)


def test_a_longer_resume_stretches_the_decay_and_fixes_the_budget(monkeypatch):
    monkeypatch.setattr(budget, "still_improves", lambda *_: False)
    for name, given, decay in [("whole", {}, 300), ("own", {"decay_steps": 150}, 150)]:
        valuerl.resume(train("CartPole-v1", GROWING | given, out=name), 300, progress=False)
        stored = json.loads(Path(name, "run.json").read_text())["settings"]
        assert (stored["steps"], stored["steps_cap"], stored["decay_steps"]) == (300, 0, decay)


def test_a_lucky_evaluation_does_not_stop_a_run():
    noise = partial(Table, [[(0, None)]], noise=1)
    runs = [
        train(noise, stop_score=0.3, eval_episodes=1, final_episodes=50, seed=n) for n in range(4)
    ]
    assert any(float(log(run, "evaluations")[0]["return"]) > 0.3 for run in runs)
    assert not any(run.result["stopped_early"] for run in runs)
