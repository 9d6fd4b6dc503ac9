from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from probes import TINY, Counter, Table, log, one_round, outcome, train, trainee_for
from pytest import approx

import valuerl
from valuerl.agents.models import Exploration
from valuerl.runs.plan import plan_new
from valuerl.settings.recipes import scaled
from valuerl.training import schedules


def algorithm(**given):
    return plan_new(Counter, {"algo": "dqn", **given}, may_step=False).algorithm


def settings(**given):
    return algorithm(**given).settings


def for_updates(s, first, count):
    return schedules.for_updates(s, first, count, 0, np.random.default_rng(0))


@pytest.mark.parametrize("steps_per_update", [0.5, 1, 4, 16])
@pytest.mark.parametrize("batches", [1, 7, 64])
def test_target_copies_follow_the_steps_however_updates_are_batched(steps_per_update, batches):
    s = settings(target_period=501, warmup_steps=0, steps_per_update=steps_per_update)
    parts = np.array_split(np.arange(schedules.updates_due(s, 10_100)), batches)
    copies = sum(for_updates(s, part[0], len(part)).copy_target.sum() for part in parts)
    assert copies == 10_100 // 501


def test_the_target_network_changes_only_at_its_period():
    with trainee_for(
        Counter, algo="dqn", target_period=101, warmup_steps=0, steps_per_update=1
    ) as t:
        seen = set()
        while t.clock.steps < 600:
            seen.add(np.asarray(t.trainer.state.agent.targets[0].output.bias).tobytes())
            last = t.clock.steps
            one_round(t)
    assert len(seen) == 1 + last // 101


def test_linear_schedules():
    at = np.array([0.0, 50, 500, 1000, 9000])
    a = algorithm(warmup_steps=100, exploration_steps=1000, epsilon_final=0.1)
    assert schedules.exploration(a, at)[:, 0] == approx([1, 1, 0.55, 0.1, 0.1])
    a = algorithm(
        algo="softq",
        temperature_start=10,
        temperature_final=2,
        exploration_steps=1000,
        warmup_steps=0,
    )
    assert schedules.exploration(a, at)[:, 1] == approx([10, 9.6, 6, 2, 2])
    assert not schedules.exploration(a, at)[:, 0].any()
    s = settings(
        learning_rate=1,
        learning_rate_decay=0.2,
        decay_steps=100,
        warmup_steps=0,
        prioritized=True,
        steps_per_update=50,
    )
    now = for_updates(s, 0, 3)
    assert now.learning_rate == approx([0.6, 0.2, 0.2])
    assert now.importance_exponent == approx([0.7, 1, 1])


@pytest.mark.parametrize("num_envs", [1, 50])
def test_steps_are_real_transitions_for_any_number_of_environments(num_envs):
    taken = []

    class Counted(Counter):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    settings = {"num_envs": num_envs, "eval_every": 0, "final_episodes": 0}
    plan_new(Counted, TINY | settings)
    in_the_trial = len(taken)
    run = train(Counted, **settings)
    assert 600 <= run.steps == len(taken) - 2 * in_the_trial < 600 + max(32, num_envs)
    assert run.updates == (run.steps - 100) // 4
    assert all(row["return"] == row["length"] for row in log(run, "episodes"))


def test_another_budget_scales_the_schedules():
    assert scaled(settings(preset="mutual-paper"), "5e4") == {
        "steps": 50_000,
        "warmup_steps": 200,
        "exploration_steps": 2_500,
        "eval_every": 2_000,
        "log_every": 500,
    }


def test_a_short_start_spares_some_environments_and_fades():
    s, lengths = settings(short_start=0.1, num_envs=16), np.array([900, 900, 49, *[200] * 13])
    assert schedules.overdue(s, 0, lengths).tolist() == list(range(3, 16))
    assert not schedules.overdue(s, 33_000, lengths).size
    assert not schedules.overdue(settings(short_start=0.1, num_envs=1), 0, lengths[:1]).size


def test_cut_episodes_stay_out_of_the_log_and_resume_bit_for_bit():
    env, given = partial(Table, [[(1, 0)] * 2], limit=120), {"short_start": 0.1, "steps": 600}
    whole = train(env, **given)
    assert [(row["return"], row["length"]) for row in log(whole, "episodes")] == [("120", "120")]

    def failing(evaluation):
        assert evaluation.step > 400

    with pytest.raises(AssertionError):
        train(env, **given, out="cut", callback=failing)
    assert outcome(valuerl.resume("cut", env=env, progress=False)) == outcome(whole)


def test_auto_has_a_target_network_once_no_trace_holds_its_targets_still():
    assert settings(algo="auto").tau == 1
    for given in ({"trace": 0}, {"prioritized": True}, {"trace": 0, "n_step": 3}):
        s = settings(algo="auto", **given)
        assert (s.tau, s.n_step) == (0.02, given.get("n_step", 1))
    assert settings(algo="auto", trace=0, target_period=9).tau is None


@pytest.mark.parametrize(("deviation", "expected"), [(0, [0, 0, 0]), (10, [0, 0.365, 0.582])])
def test_near_ties_are_tried_where_the_rewards_vary(deviation, expected):
    """A gap of 1 at temperatures 0, 0.5 and 1 leaves these entropies."""
    dqn = algorithm(tie_temperature=0.1, hidden=())
    model = dqn.create_model(np.random.default_rng(0))
    model.critics[0].output.weight[:], model.critics[0].output.bias[:] = 0, [0, 1]
    model = replace(model, units=replace(model.units, deviation=np.float32(deviation)))
    zeros = np.zeros((3, 1), np.float32)
    acted = jax.jit(dqn.act)(model, (zeros.repeat(2, 1),), None, Exploration(zeros, None, zeros))
    assert acted.entropy == approx(expected, abs=1e-3)
