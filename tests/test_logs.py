"""Learning from a log, estimating from one, and beginning with a stored policy."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from probes import TINY, train
from test_action_parts import Guarded
from test_memory import policy_for

import valuerl
from valuerl import UsageError
from valuerl.agents.learning import State
from valuerl.data.reading import read_log
from valuerl.evaluation.baselines import on_logged_states
from valuerl.evaluation.estimate import Holdout, Unsupported, estimate, hold_out
from valuerl.runs.plan import plan_new
from valuerl.settings.schema import Settings
from valuerl.storage.files import read_arrays
from valuerl.training.warm_start import with_weights

BRIEF = {"steps": 1500, "hidden": (16,), "batch_size": 64, "learning_rate": 0.01}
STORED = [x.parent for x in sorted(Path(__file__).parent.glob("fixtures/format-*/*/run.json"))]
offline = partial(train, None, BRIEF)


def shop(episodes=300, seed=0):
    """To `stock` costs 1 and fills the shelf, and to `sell` from a full one pays 4. Four days.

    Only on an empty shelf does the log ever `close`, at a cost of 9.
    """
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        full = 0
        for day in range(4):
            action = rng.choice(["sell", "stock", "close"][: 3 - full])
            reward = {"sell": 4 * full, "stock": -1, "close": -9}[action] + rng.normal(0, 0.1)
            rows.append((episode, day, full, action, reward, day == 3))
            full = int(action == "stock")
    return pd.DataFrame(rows, columns=["episode", "day", "full", "action", "reward", "terminated"])


def weights(run):
    return {name: x.tolist() for name, x in read_arrays(run.path / "policy.safetensors")[0].items()}


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    shop().to_csv(folder / "shop.csv", index=False)
    return offline(data=folder / "shop.csv", out=folder / "run", baseline=lambda row: "SELL")


def test_a_log_alone_gives_the_best_policy_in_its_own_terms(learned):
    policy = valuerl.load(learned)
    assert [policy.act([day, day % 2]) for day in range(4)] == ["stock", "sell"] * 2
    assert policy.act({"FULL": 1, "day": 3, "other": "x"}) == "sell"
    assert policy.act(pd.DataFrame({"full": [0, 1], "day": [0, 1]})).tolist() == ["stock", "sell"]
    assert policy.q_values([2, 0])[2] == pytest.approx(-1 + 0.99 * 4, abs=0.3)
    with pytest.raises(UsageError, match="lacks 'full'"):
        policy.act({"day": 1})


def test_the_estimate_holds_the_true_values(learned):
    found = learned.result["estimate"]
    for entry, truth in ((found, 6), (found["baseline"], 0), (found["baseline"]["difference"], 6)):
        assert entry["interval"][0] < truth < entry["interval"][1] < truth + 0.3
    assert found["logged"]["value"] == pytest.approx(shop().reward.sum() / 300, abs=1e-4)
    assert found["episodes"] == 60 and "Against the logged behaviour: +" in learned.summary
    assert (
        f"estimated return of {found['value']:.3g} [" in valuerl.report(learned, "out").findings[0]
    )


def test_there_is_no_estimate_where_the_held_out_episodes_never_act_as_the_policy(learned):
    table = shop(60, seed=1).replace({"action": {"stock": "close"}})
    held = read_log(table, Settings(), learned.policy.spaces)
    found = estimate(learned.policy, Holdout(held, held.returns))
    assert found["value"] is None and "unlike any in the held-out episodes" in found["reason"]


def test_what_is_held_out_is_not_learned_from_and_a_short_log_keeps_all():
    whole = read_log(shop(), Settings(), None)
    rest, (held, *_) = hold_out(whole, 0.2, seed=0)
    assert sorted([*rest.returns, *held.returns]) == sorted(whole.returns)
    short = read_log(shop(20), Settings(), None)
    rest, holdout = hold_out(short, 0.2, seed=0)
    assert rest is short and holdout.log is None and "too short" in holdout.refusal
    one_long = read_log(shop(1500).drop(columns=["episode", "terminated"]), Settings(), None)
    assert len(hold_out(one_long, 0.2, seed=0)[1].log.starts) == 12


def test_the_policy_stays_with_actions_that_the_log_supports(learned):
    policy = valuerl.load(learned)
    (critic,) = policy.model.critics
    lure = replace(critic.output, bias=critic.output.bias + np.float32([[0, 50, 0, 0, 0]]))
    model = replace(policy.model, critics=(replace(critic, output=lure),))
    fooled = valuerl.Policy(model, policy.conditions)
    assert fooled.q_values([1, 1]).argmax() == 0
    assert (fooled.act([0, 0]), fooled.act([1, 1])) == ("close", "sell")


def test_the_onnx_model_answers_in_words(learned):
    import onnxruntime

    session = onnxruntime.InferenceSession(valuerl.export(learned, "policy.onnx"))
    rows = np.float32([[0, 0], [1, 1]])
    assert session.run(["action"], {"observation": rows})[0].tolist() == ["stock", "sell"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == ["day", "full"]


def untrained(table):
    plan = plan_new(None, {"data": table})
    return valuerl.Policy(plan.algorithm.create_model(np.random.default_rng(0)), plan.conditions)


def test_a_tables_policy_reads_an_environment_by_its_columns_names():
    table = valuerl.record("random", "CartPole-v1", episodes=2)
    policy = untrained(table[table.columns[::-1]])
    played = valuerl.record(policy, "CartPole-v1", episodes=5).dropna()
    assert policy.act(played).tolist() == played.action.tolist()
    words = untrained(table.assign(action=table.action.map({0: "port", 1: "aft"})))
    for other, message in ((policy, "another order"), (words, "a table's words")):
        other.save("policy")
        with pytest.raises(UsageError, match=message):
            plan_new("CartPole-v1", {"init": "policy"})


def test_a_tables_policy_heeds_an_environments_nested_masks():
    env = partial(Guarded, True, "info")  # It fails on an illegal action.
    table = valuerl.record("random", env, episodes=8)
    policy = untrained(table.drop(columns=table.filter(like="mask")).iloc[:, ::-1])
    assert len(valuerl.evaluate(policy, env, episodes=3).returns) == 3


def test_init_takes_factored_values_from_a_lone_file():
    env = partial(Guarded, False, "info")
    policy_for(env, joint_actions=1).save("policy")
    assert plan_new(env, {"init": "policy"}, may_step=False).algorithm.spaces.actions.factored


def test_a_lone_file_asks_for_its_algorithm_where_auto_doesnt_fit():
    policy_for("CartPole-v1", algo="softq").save("policy")
    with pytest.raises(UsageError, match="doesn't tell its algorithm"):
        plan_new("CartPole-v1", {"init": "policy"}, may_step=False)
    assert plan_new("CartPole-v1", {"init": "policy", "algo": "softq"}, may_step=False).start


def test_a_baselines_mistake_shows_before_a_log_is_learned_from():
    with pytest.raises(IndexError):
        offline(data=shop(), baseline=lambda row: row["full"], out="run")
    assert not Path("run").exists()
    amounts = read_log(shop().assign(action=range(1200)), Settings(), None)
    with pytest.raises(Unsupported, match="NaN"):
        on_logged_states(lambda row: np.nan, 0, amounts)


def test_a_run_from_a_log_resumes_as_if_it_never_stopped(learned, monkeypatch):
    from valuerl.runs.runner import Runner

    def interrupted(runner, original=Runner.count_round):
        if runner.steps == 200:
            raise KeyboardInterrupt
        original(runner)

    shop().to_csv("shop.csv", index=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "count_round", interrupted)
        offline(data="shop.csv", out="run")
    assert not [*Path("run/checkpoint").glob("replay*")]
    shutil.move("shop.csv", "moved.csv")
    shop(seed=1).to_csv("shop.csv", index=False)
    with pytest.raises(UsageError, match="The log has changed"):
        valuerl.resume("run")
    again = valuerl.resume("run", data="moved.csv", progress=False)
    assert weights(again) == weights(learned)
    assert again.result["estimate"]["value"] == learned.result["estimate"]["value"]


def test_amounts_are_learned_from_a_log_alone():
    x, price, size = np.random.default_rng(0).uniform(0, 1, (3, 3000))
    reward = -((price - x) ** 2) - (size - 0.25) ** 2
    columns = {"x": x, "action.price": 100 * price, "action.size": size, "reward": reward}
    policy = offline(data=pd.DataFrame(columns | {"terminated": 1})).policy
    for x in (0.1, 0.9):
        action = policy.act([x])
        at_random = ((price - x) ** 2 + (size - 0.25) ** 2).mean()
        assert (action["price"] / 100 - x) ** 2 + (action["size"] - 0.25) ** 2 < at_random / 3


def test_a_log_alone_teaches_words_beside_amounts_from_memory():
    """The first row of each episode shows a cue, and only the second decision is paid."""
    rng, count = np.random.default_rng(0), 1500
    cue, size = rng.choice([-1, 1], count), rng.uniform(0, 10, (count, 2))
    side = rng.choice(["left", "right"], (count, 2))
    paid = ((side[:, 1] == "right") == (cue > 0)) + size[:, 1] / 10
    rows = {"cue": np.c_[cue, 0 * cue], "action.size": size, "action.side": side}
    rows |= {"reward": np.c_[0 * cue, paid], "terminated": np.tile([0, 1], count)}
    run = offline(data=pd.DataFrame({name: x.ravel() for name, x in rows.items()}), memory=2)
    assert run.settings["builds_on"] == "mixed-awac" and "No estimate" in run.summary
    for cue, wanted in ((-1, "left"), (1, "right")):
        episode = valuerl.load(run).start()
        episode.act({"cue": cue})
        action = episode.act({"cue": 0})
        assert action["side"] == wanted and action["size"] > 5.5


def test_a_log_alone_teaches_factored_actions():
    rng = np.random.default_rng(0)
    x, taken = rng.integers(2, size=2000), rng.integers(3, size=(2000, 9))
    table = pd.DataFrame(taken).add_prefix("action.")
    table = table.assign(x=x, reward=(taken == 2 * x[:, None]).sum(1), terminated=1)
    policy = offline(data=table).policy
    assert policy.spaces.actions.factored
    assert policy.act([[0], [1]]).tolist() == [[0] * 9, [2] * 9]


def test_the_log_keeps_its_share_of_the_replay_and_only_real_steps(monkeypatch):
    """Observations count up within an episode, and are negative in the log."""

    class Counting(gym.Env):
        observation_space = gym.spaces.Box(-1e4, 1e4, (1,))
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.float32([0]), {}

        def step(self, action):
            self.time += 1
            return np.float32([self.time]), 0.0, False, self.time == 7, {}

    rows = np.arange(103)
    table = pd.DataFrame({"episode": rows // 11, "x": rows - 500, "action": 0, "reward": 1})
    run = train(Counting, data=table, algo="dqn", eval_every=0)
    valuerl.drop_replay(run)
    with pytest.raises(UsageError, match="Pass data= again"):
        valuerl.resume(run, 900, env=Counting)
    valuerl.resume(run, 900, env=Counting, data=table, progress=False)
    (file,) = (run.path / "checkpoint").glob("replay*")
    stored = read_arrays(file)[0]
    x, real = stored["observation.0"][..., 0], ~stored["first"]
    assert not real[0].any() and (np.diff(x, axis=0)[real[1:]] == 1).all()
    assert set(x[real & (x < 0)]) == {row - 500 for row in rows if row % 11}
    assert (x[-20:] < 0).mean() == 0.5


def test_a_dataset_written_by_minari_trains_and_record_writes_one(monkeypatch, tmp_path):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    collector = minari.DataCollector(gym.make("CartPole-v1"))
    for seed in range(5):
        observation, _ = collector.reset(seed=seed)
        while not any((answer := collector.step(int(observation[2] > 0)))[2:4]):
            observation = answer[0]
    with pytest.warns(UserWarning):
        dataset = collector.create_dataset("pole/lean-v0")
    run = train("CartPole-v1", BRIEF, data="minari:pole/lean-v0", offline=True, final_episodes=2)
    assert (run.policy.act(dataset[0].observations[:-1]) == dataset[0].actions).mean() > 0.9
    assert plan_new(None, {"data": dataset}).log.transitions == dataset.total_steps
    folder = valuerl.record(run, out="minari:pole/ours-v0", episodes=2)
    table, spaces = valuerl.record(run, episodes=2), run.policy.spaces
    logs = [read_log(data, Settings(), spaces) for data in (folder, table)]
    assert (logs[0].action == logs[1].action).all() and (logs[0].returns == logs[1].returns).all()
    assert minari.load_dataset("pole/ours-v0").total_steps == logs[1].transitions


def test_a_study_takes_a_log_beside_its_file_and_knows_it_by_its_content():
    from valuerl.studies.file import read_study
    from valuerl.studies.jobs import plan_jobs

    Path("elsewhere").mkdir()
    Path("elsewhere/study.toml").write_text('data = "shop.csv"\nseeds = 1\nsteps = 100')
    names = []
    for seed in (0, 0, 1):
        shop(60, seed).to_csv("elsewhere/shop.csv", index=False)
        (job,), (entry,) = plan_jobs(read_study("elsewhere/study.toml"))
        names.append(job.name)
    assert entry.env == "shop.csv" and not job.record.has_env and names[0] == names[1] != names[2]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_init_begins_with_the_stored_policy_and_leaves_its_run_alone(env):
    old = train(env, out="old", eval_max_steps=50)
    before = {path: path.read_bytes() for path in Path("old").rglob("*") if path.is_file()}
    usual = {name: x for name, x in TINY.items() if name != "hidden"}
    usual |= {"exploration_steps": 0} if env == "CartPole-v1" else {}
    new = train(env, usual, init="old", eval_max_steps=50, learning_rate=1e-9)
    assert before == {path: path.read_bytes() for path in Path("old").rglob("*") if path.is_file()}
    curves = [pd.read_csv(run.path / "evaluations.csv").groupby("step") for run in (old, new)]
    kept = curves[0].get_group(old.result["policy_step"])
    assert curves[1].get_group(0)["return"].tolist() == kept["return"].tolist()
    assert new.settings["hidden"] == [16]
    if env == "CartPole-v1":  # No random warm-up, in which only half of the actions are greedy.
        assert pd.read_csv(new.path / "training.csv").greedy_share[:3].mean() > 0.7
    with pytest.raises(UsageError, match=r"hidden as the policy has it: \(16,\), not \(8,\)"):
        train(env, init="old", hidden=[8])
    with pytest.raises(UsageError, match="doesn't fit Acrobot"):
        train("Acrobot-v1", init="old")


@pytest.mark.parametrize("forecasts", [(0, 4), (4, 0)])
def test_init_keeps_the_values_whether_or_not_the_critics_forecast(forecasts):
    """awac's critics don't, and lambda-ac's do."""
    rng = np.random.default_rng(0)
    stored, fresh = (
        plan_new("Pendulum-v1", {"forecast": x}, may_step=False).algorithm.create_model(rng)
        for x in forecasts
    )
    model = with_weights(State(fresh, (), None), stored).model
    for ours, theirs in zip(model.critics, stored.critics, strict=True):
        assert ours.output.weight.shape == fresh.critics[0].output.weight.shape
        assert (ours.output.weight[:, [0, -1]] == theirs.output.weight[:, [0, -1]]).all()


@pytest.mark.parametrize("run", STORED, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_init_takes_a_stored_run_of_any_format(run):
    policy = valuerl.load(run)
    plan = plan_new(policy.conditions.env, {"init": run}, may_step=False)
    assert plan.algorithm.learns is type(policy.model)
    assert plan.record.settings.gamma == policy.conditions.gamma


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        (None, {"data": None}, "Give an environment to train on, or a log"),
        (None, {"data": [1, 2]}, "should be a CSV or Parquet file"),
        (None, {"data": "absent.csv"}, "Can't read absent.csv"),
        (None, {"eval_every": 10}, "applies only with an environment"),
        (None, {"num_envs": 4}, "applies only with new steps"),
        (None, {"algo": "pqn"}, "with a replay"),
        ("CartPole-v1", {"data": None, "offline": True}, "applies only with data"),
    ],
)
def test_settings_that_make_no_sense_with_a_log_are_refused(env, given, message):
    with pytest.raises(UsageError, match=message):
        valuerl.train(env, **{"data": shop(2)} | given)
