"""Users' algorithms get all that the built-in ones do."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_parts import Counting, FromScratch
from probes import (
    CONVERGE,
    MOVES,
    TINY,
    Table,
    log,
    one_round,
    outcome,
    train,
    trainee_for,
    value_iteration,
)
from pytest import approx

import valuerl
from valuerl.agents.catalog import built_in
from valuerl.agents.models import Acted
from valuerl.agents.q_learning import QModel
from valuerl.agents.rules import DQN, SoftQ
from valuerl.networks.pytree import to_named
from valuerl.runs.plan import plan_new
from valuerl.settings.recipes import ALGORITHMS

EXAMPLES = Path(__file__).parents[1] / "examples"
BRIEF = TINY | {"steps": 200, "eval_every": 0, "final_episodes": 1, "eval_max_steps": 20}


def env_for(algorithm):
    others = {"box": "Pendulum-v1", "mixed": "parts:Market-v0"}
    return others.get(algorithm.learns.takes, "CartPole-v1")


def heir_of(parent, **members):
    return type("Mine", (parent,), {"__module__": __name__, **members})


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_subclass_that_changes_nothing_passes_the_rehearsal_and_begins_as_its_parent(name):
    def beginning(algo):
        algorithm = plan_new(env_for(parent), BRIEF | {"algo": algo}).algorithm
        names = {"algo": "", "builds_on": ""}
        weights = to_named(algorithm.init(np.random.default_rng(0)))
        return algorithm.settings.in_use() | names, dict(algorithm), algorithm.architecture, weights

    parent = built_in(name)
    np.testing.assert_equal(beginning(heir_of(parent)), beginning(name))


@pytest.mark.parametrize("name", ["rainbow", "pqn", "td3"])
def test_a_subclass_that_changes_nothing_repeats_its_parent(name):
    parent = built_in(name)
    runs = [train(env_for(parent), BRIEF, algo=algo) for algo in (name, heir_of(parent))]
    assert runs[0].updates and outcome(runs[0]) == outcome(runs[1])


def test_nothing_outside_an_algorithms_file_names_it():
    source = Path(valuerl.__file__).parent
    for name in ("td3", "tqc", "pqn", "iqn"):
        naming = {f.name for f in source.rglob("*.py") if name in f.read_text().lower()}
        assert naming == {f"{name}.py", "recipes.py"}


def test_an_algorithm_from_scratch_learns_exact_values_and_logs_its_figures():
    run = train(partial(Table, MOVES, limit=3), CONVERGE, algo=FromScratch, gamma=0.8)
    exact = value_iteration(MOVES, 0.8)
    legal = np.isfinite(exact)
    assert valuerl.load(run).q_values(np.arange(3))[legal] == approx(exact[legal], abs=0.02)
    before, last = log(run, "training")[-2:]
    assert float(last["two"]) == 2 and last["entropy"] == ""
    assert float(last["number"]) == approx((int(before["updates"]) + run.updates - 1) / 2)
    assert 0.3 < float(last["greedy_share"]) < 0.5
    valuerl.report(run)
    assert (run.path / "report/figures/own_number.png").exists()
    assert "number,two" in (run.path / "report/training.csv").read_text()


@pytest.mark.parametrize("simulator", ["gymnasium", "gymnax"])
def test_acting_carries_a_state_through_each_episode_and_a_resume(simulator):
    if simulator == "gymnax":
        pytest.importorskip("gymnax")
    settings = {"algo": Counting, "simulator": simulator, "round_steps": 8, "eval_every": 0}
    with trainee_for("CartPole-v1", **settings) as one:
        for _ in range(20):
            one_round(one)
    first, action = (np.reshape(x, (-1, 4))[:40] for x in one.trainer.state.replay.rows[3::-3])
    assert first.sum() > 8 and (action[3:] == first[:-3]).all()

    settings |= {"steps": 120, "warmup_steps": 20, "decay_steps": 120, "log_every": 10**6}
    whole = train("CartPole-v1", **settings)
    part = train("CartPole-v1", **settings | {"steps": 4, "exploration_steps": 24})
    valuerl.resume(part, 120, algo=Counting, progress=False)
    assert log(part, "episodes") == log(whole, "episodes")


def test_defaults_go_by_lineage_and_by_the_kind_of_task():
    class Mine(SoftQ):
        alpha: float = 0.5
        epsilon_final: float = 0.3
        defaults = {"batch_size": 7, "vector": {"n_step": 2}, "tabular": {"n_step": 3}}  # noqa: RUF012

    def chosen(**given):
        algorithm = plan_new("CartPole-v1", {"algo": Mine, **given}, may_step=False).algorithm
        s = algorithm.settings
        return s.batch_size, s.n_step, algorithm.temperature_final, algorithm.epsilon_final

    assert chosen() == (7, 2, 0.5, 0)  # ε doesn't apply, so it is not in force.
    assert chosen(behavior="epsilon-greedy", n_step=5) == (7, 5, 1, 0.3)
    assert chosen(preset="soft-q-paper") == (256, 2, 0.5, 0)


def updating(change):
    def update(self, state, batch, now):
        return change(*DQN.update(self, state, batch, now))

    return heir_of(DQN, update=update)


def narrower(self, rng):
    return replace(DQN.create_model(self, rng), critics=(self.create_network(rng, 2, hidden=(3,)),))


def acting(result):
    return heir_of(DQN, act=lambda self, model, observation, mask, how: result(how))


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (heir_of(valuerl.Algorithm), "Mine must define `act`, `loss`, `learns`"),
        (heir_of(valuerl.Rule), "Mine must define `value`"),
        (dict, "subclass of valuerl.Algorithm"),
        (heir_of(DQN, __annotations__={"gamma": float}, gamma=0.5), "'gamma' is already a setting"),
        (heir_of(DQN, defaults={"gama": 0.5}), "Mine.defaults: 'gama'. Did you mean 'gamma'"),
        (heir_of(DQN, defaults={"simulator": "gymnax"}), "defaults can't hold simulator"),
        (heir_of(DQN, defaults={"vector": {"network": dict}}), "defaults can't hold network"),
        (heir_of(DQN, defaults={"optimizer": lambda rate: rate}), "optimizer by its name"),
        (heir_of(DQN, source="rollouts"), "Did you mean 'rollout'"),
        (heir_of(DQN, __annotations__={"squash": object}, squash=jnp.tanh), "stored as JSON"),
        (acting(lambda how: how.noise), "Mine.act must return Acted"),
        (acting(lambda how: Acted(how.noise)), r"action must have shape \(4,\), not \(4, 1\)"),
        (acting(lambda how: Acted(how.noise[:, 0])), "must be a whole number, not float32"),
        (acting(lambda how: how.nose), r"act failed, at test_own_algorithms.py, line \d+: Attr"),
        (acting(lambda how: 1 if how.noise[0] else 0), "TracerBoolConversionError"),
        (heir_of(DQN, learns=heir_of(QModel)), "Put @pytree above the class Mine"),
        (
            heir_of(DQN, create_model=narrower),
            "could not be loaded again: critics.0.hidden",
        ),
        (heir_of(DQN, carried=lambda self: jnp.zeros(2)), "must carry on"),
        (heir_of(DQN, rewards=lambda self, state, window: window.reward[0]), "rewards must have"),
        (updating(lambda state, losses: state), "must return the new State and the Losses"),
        (updating(lambda s, losses: (s._replace(extra=jnp.ones(2)), losses)), "extra is new"),
        (updating(lambda s, x: (s, x._replace(td=x.td[:, None]))), r"td must have shape \(16,\)"),
        (updating(lambda s, x: (s, x._replace(figures={"q": x.q}))), r"'q' must have shape \(\)"),
        (updating(lambda s, x: (s, x._replace(figures={"../a": 1.0}))), "needs a name of letters"),
        (updating(lambda s, x: (s, x._replace(figures={"loss": 1.0}))), "not yet a column"),
        (
            heir_of(
                DQN, init=lambda self, rng: DQN.init(self, rng)._replace(extra=jax.random.key(0))
            ),
            "extra is no array of numbers. Use now.key",
        ),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_written(algo, message):
    with pytest.raises(valuerl.UsageError, match=message) as caught:
        train("CartPole-v1", algo=algo)
    assert "\n" not in str(caught.value) and not any(Path().iterdir())


def test_the_command_knows_which_algorithm_takes_a_setting(cli, capfd):
    with pytest.raises(SystemExit):
        cli("train", "--algo", "td3", "--help")
    assert "--policy-delay" in (text := capfd.readouterr().out) and "--dueling" not in text
    status, _, errors = cli("train", "CartPole-v1", "--algo", "dqn", "--policy-delay", 3)
    assert status == 2 and "dqn would ignore policy_delay here: it applies only to td3" in errors


@pytest.fixture
def examples():
    for name in ("curiosity.py", "mutual_sac.py", "entity_attention.py"):
        assert len(Path(shutil.copy(EXAMPLES / name, name)).read_text().splitlines()) <= 60


def test_the_example_bonus_finds_a_reward_that_chance_does_not(examples):
    # A wrong step leads back to the start, and only the last of 12 right ones pays.
    lock = [[(0, 0), (0, s + 1)][:: 1 if s % 3 else -1] for s in range(11)] + [[(1, None), (0, 0)]]
    env = partial(Table, lock, limit=20, starts=[0])
    settings = {"steps": 8000, "exploration_steps": 500, "round_steps": 32, "num_envs": 4}
    settings |= {"warmup_steps": 100, "gamma": 0.9, "eval_every": 0, "final_episodes": 1}
    curious, plain = (train(env, settings, algo="curiosity:Curious", bonus=x) for x in (1, 0))
    wins = [sum(float(row["return"]) for row in log(run, "episodes")) for run in (curious, plain)]
    assert wins[0] > 50 and wins[1] == 0
    novelty = [float(row["novelty"]) for row in log(curious, "training") if row["novelty"]]
    assert novelty[-1] < novelty[0] / 10


def test_the_example_actor_critic_runs_in_a_study_and_its_policy_asks_for_its_code(examples, cli):
    content = BRIEF | {"envs": ["Pendulum-v1"], "seeds": 1, "kl_weight": 2}
    content["variants"] = {"mutual": {"algo": "mutual_sac:MutualSAC"}, "sac": {"algo": "sac"}}
    result = valuerl.study(
        content | {"robustness": {"action_disturb": 1, "episodes": 1}}, workers=1
    )
    assert not result.failed and (result.path / "figures/own_kl.png").exists()
    (run,) = result.path.glob("runs/*Mutual*")
    assert json.loads((run / "run.json").read_text())["settings"]["kl_weight"] == 2
    assert float(log(run, "training")[-1]["kl"]) > 0
    with pytest.raises(valuerl.UsageError, match=r"load\(\.\.\., algo=MutualSAC\)"):
        valuerl.load(run)
    assert valuerl.load(run, algo="mutual_sac:MutualSAC").act(np.zeros(3)).shape == (1,)
    assert cli("evaluate", run, "--episodes", 1)[0] == 0


def test_the_example_encoder_learns_a_set_in_any_order(examples):
    pytest.importorskip("equinox")
    settings = {"network": "entity_attention:Attention", "steps": 16_000, "eval_every": 0}
    run = train("entity_attention:Dispatch-v0", settings, hidden=(32,), final_episodes=200)
    assert run.score > 0.8
    calls, present = np.random.default_rng(0).uniform(-1, 1, (8, 3)), np.arange(8) < 5
    q = run.policy.q_values({"calls": calls, "present": present})
    assert run.policy.q_values({"calls": calls[::-1], "present": present[::-1]}) == approx(
        q, abs=1e-5
    )


def test_a_long_rollout_makes_no_longer_a_program():
    def length(round_steps):
        given = {"algo": "pqn", "num_envs": 1, "round_steps": round_steps}
        learner = plan_new("CartPole-v1", given, may_step=False).learner
        state = learner.algorithm.init(np.random.default_rng(0))
        window, _ = learner.source.deal(learner.ring.empty(), jnp.zeros((1, 1), "uint32"))
        return len(jax.make_jaxpr(lambda: learner.algorithm.returns(state, window, None))().eqns)

    assert length(64) == length(8)


def test_a_studys_shared_steps_per_update_passes_over_a_rollout():
    given = {"algo": "pqn", "steps_per_update": 3, "batch_size": 32, "epochs": 2}
    plan = plan_new("CartPole-v1", given, may_step=False, optional=["steps_per_update"])
    assert plan.record.settings.steps_per_update == 16 and "steps_per_update" in plan.ignored


def test_a_run_cannot_import_code_as_what_it_builds_on():
    run = train("CartPole-v1", BRIEF, algo="dqn")
    Path("planted.py").write_text("raise SystemExit")
    record = json.loads((run.path / "run.json").read_text())
    record["settings"]["builds_on"] = "planted:Rule"
    (run.path / "run.json").write_text(json.dumps(record))
    with pytest.raises(valuerl.UsageError, match="Unknown algorithm 'planted:Rule'"):
        valuerl.resume(run, 400)


def test_the_command_turns_off_a_users_switch_as_its_help_says(cli, monkeypatch):
    Path("switched.py").write_text(
        "from valuerl.agents.rules import DQN\nclass Mine(DQN):\n    bonus: bool = True"
    )
    given = {}
    monkeypatch.setattr("valuerl.cli.commands._finished", lambda run: given.update(run) or {})
    monkeypatch.setattr(valuerl, "train", lambda env, out, **settings: settings, raising=False)
    cli("train", "CartPole-v1", "--algo", "switched:Mine", "--no-bonus")
    assert given == {"algo": "switched:Mine", "bonus": False}
