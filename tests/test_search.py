import json
import math
import shlex
import shutil
import sys
import tomllib
from dataclasses import replace
from html import unescape
from pathlib import Path

import pandas as pd
import pytest
from scripted_studies import BASE, Killed, scripted  # noqa: F401
from synthetic_runs import write_run
from test_studies import FILE, SMALL

import valuerl
from valuerl.cli.options import given_settings
from valuerl.cli.parser import build_parser
from valuerl.reports.analysis import analyse
from valuerl.reports.charts import charts
from valuerl.reports.drawing import draw
from valuerl.reports.files import LEDGER
from valuerl.reports.manifest import Manifest
from valuerl.reports.reading import read_results
from valuerl.reports.winners import as_commands
from valuerl.runs.plan import plan_new
from valuerl.studies.file import read_study
from valuerl.studies.jobs import plan_jobs
from valuerl.studies.pruning import bars_after, rung_scores
from valuerl.studies.work import work_together

# ruff: noqa: F811
RANGES = {"learning_rate": {"log": [1e-5, 1e-1]}, "batch_size": {"between": [8, 64]}}
STUDY = {"learning_rate": 1e-5, "search": {"trials": 20, **RANGES}}
SEARCH = FILE + "[search]\n"


def score(job):
    """Only the learning rate matters, and 0.01 is best."""
    return 90 - 20 * abs(math.log10(job.settings["learning_rate"]) + 2) + job.seed % 3


def trials(result):
    return pd.read_csv(result.path / "trials.csv")


def test_a_search_finds_what_matters_and_is_the_same_after_kills_with_any_workers(scripted):
    whole = scripted(STUDY, "whole", score)
    best, table = whole.best["dqn"], trials(whole)
    assert 0.003 < best["learning_rate"] < 0.03 and type(best["batch_size"]) is int
    assert len(table) == 20 and table.steps.sum() < 0.75 * 20 * BASE["steps"]
    (gain,) = whole.decisions
    assert (gain["variant"], gain["against"], gain["verdict"]) == ("dqn tuned", "dqn", "better")
    seeds = [job.seed for job in scripted.trained]
    assert sorted(seeds)[:10] == sorted([*range(5)] * 2) and len(set(seeds)) == 25
    assert "what mattered most was learning_rate" in whole.findings[2]
    chart = charts(analyse(read_results(whole.path)))["search"]
    assert sum(dot.hollow for dot in chart.panels[0].scatter.dots) == sum(table.state == "pruned")
    assert draw(chart, ["dqn"]).png

    for _ in range(2):
        with pytest.raises(Killed):
            scripted(STUDY, "cut", score, workers=4, killed_after=9)
    assert "trials of 20 so far" in " ".join(valuerl.report("cut/study").findings)
    cut = scripted(STUDY, "cut", score, workers=2)
    assert len(scripted.trained) == 30 - 18 and not (cut.path / "earlier").exists()
    assert (cut.best, cut.decisions) == (whole.best, whole.decisions) and trials(cut).equals(table)

    more = scripted(STUDY | {"search": STUDY["search"] | {"trials": 21}}, "cut", score)
    assert trials(more)[:20].equals(table) and scripted.trained[0].seed == 10**9 + 20
    assert "were changed" in more.findings[0] and cut.findings == whole.findings


def test_the_winner_as_toml_and_as_a_command_is_the_run_that_was_scored(scripted):
    rule = "import valuerl\nclass R(valuerl.Rule):\n  k: float = 1\n  def value(s, q): return 0.0\n"
    Path("own.py").write_text(rule)
    name = 'it\'s <b> "x"'
    shared = {"wrappers": [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 9}}], "seeds": 2}
    search = {
        "trials": 2,
        "k": {"between": [0, 1]},
        "hidden": [[4, 4], [8]],
        "dueling": [True, False],
    }
    study = shared | {"variants": {name: {"algo": "own:R"}, "plain": {}}, "search": search}
    result = scripted(study, "a", lambda job: 1.0)
    assert 0 < result.best[name]["k"] < 1 and result.best["plain"].keys() == {"hidden", "dueling"}
    pairs = [(row["variant"], row["against"]) for row in result.decisions]
    assert pairs == [
        (f"{name} tuned", name),
        ("plain tuned", "plain"),
        ("plain tuned", f"{name} tuned"),
    ]

    manifest = Manifest.read(result.path)
    jobs, entries = plan_jobs(read_study(result.path / "best.toml", seeds=1))
    assert all(entry in manifest.runs for entry in entries) and len(entries) == 2
    commands, page = as_commands(manifest.searches), result.report.read_text(encoding="utf-8")
    for command, job in zip(commands, jobs, strict=True):
        words = shlex.split(command)[1:]
        arguments, others = build_parser(words)[0].parse_known_args(words)
        typed = plan_new(arguments.target, given_settings(arguments, others), may_step=False)
        assert typed.record.settings.in_use() == job.record.settings.in_use() | {
            "keep_replay": True
        }
        assert command in unescape(page) and name not in page

    shutil.copytree(result.path, "copy", ignore=shutil.ignore_patterns(LEDGER))
    Path("copy/study.json").write_text(manifest.model_dump_json().replace("plain", "other"))
    assert "other" in valuerl.report("copy").best  # Its files are known without the ledger.
    del sys.modules["own"]


def test_failed_trials_lose_and_are_tried_again_only_while_there_is_no_winner(scripted):
    study = STUDY | {"seeds": 2, "search": {"trials": 3, "prune": False, **RANGES}}
    lost = scripted(study, "a", lambda job: "NaN" if job.seed > 9 else 1.0)
    assert (lost.best, lost.decisions, len(lost.failed)) == ({}, [], 3)
    won = scripted(
        study, "a", lambda job: -9.0 if job.seed % 10**9 == 1 else "NaN" if job.seed > 9 else 1.0
    )
    assert trials(won).state.tolist() == ["failed", "finished", "failed"] and not won.failed
    assert won.best["dqn"]["batch_size"] == trials(won)["search.batch_size"][1]
    assert scripted(study, "a", score).best == won.best and not scripted.trained
    scripted(study | {"search": study["search"] | {"batch_size": [4, 8]}}, "a", score)
    assert valuerl.report("a/study/earlier").best == won.best


def test_one_winner_serves_all_environments_and_decide_confirms_it(scripted):
    def uneven(job):
        """One environment's large units must not outvote the other two."""
        liked = job.settings["n_step"] == (2 if job.env == "Acrobot-v1" else 3)
        return liked * (1000.0 if job.env == "Acrobot-v1" else 1.0)

    study = {
        "envs": ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"],
        "n_step": 1,
        "decide": {"max_seeds": 8},
    }
    result = scripted(study | {"search": {"trials": 5, "n_step": [2, 3]}}, "a", uneven)
    assert set(trials(result)["search.n_step"]) == {2, 3} and result.best == {"dqn": {"n_step": 3}}
    assert [row["verdict"] for row in result.decisions] == ["better", "undecided", "better"]


def test_bars_and_rungs():
    assert bars_after([[0, 5, 1], [3], [6, 8], [9]]) == [6, 7]
    write_run(run := Path("run"), [10, 5, 30, 40, 99])
    assert rung_scores(run, 5000, []) == [10, 10, 30]
    assert rung_scores(run, 5000, [10, 11, 0]) == [10, 10]


def test_a_real_trial_stops_at_its_bar():
    (job,) = plan_jobs(read_study(SMALL))[0]
    trial = replace(job, bars=(1000.0,))
    assert work_together([trial], Path()) == [None] and trial.name != job.name
    result = json.loads(Path(trial.name, "result.json").read_text())
    assert result["stopped_early"] and 300 <= result["steps"] < 400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SEARCH + "trials = 9", "needs a setting"),
        (SEARCH + "trails = 9\ngamma = [0.9, 1]", "Did you mean 'trials'"),
        (SEARCH + "gamma = 0.9", "takes a list of choices"),
        (SEARCH + "gamma = {betwen = [0.9, 1]}", "Did you mean 'between'"),
        (SEARCH + "gamma = {between = [0,9, 0,99]}", "two numbers"),
        (SEARCH + "gamma = {between = [1, 0.9]}", "lower bound first"),
        (SEARCH + "gamma = {between = [0.9, 1.1]}", "Bad gamma 1.1"),
        (SEARCH + "n_step = {between = [1, 2.5]}", "Bad n_step 2.5"),
        (SEARCH + "tau = {log = [0, 1]}", "above 0"),
        (SEARCH + 'loss = ["huber", "squared", "hubr"]', "Did you mean 'huber'"),
        (SEARCH + "alpha = [0.1, 0.2]", "No variant uses the searched alpha"),
        (SEARCH + "steps = [1e4, 1e5]", "one budget"),
        (SEARCH + "gamma = [0.9, 1]\ntrials = 1e9", "Bad trials"),
        (SEARCH + 'gamma = [0.9, 0.99]\nmeasure = "q_bias"', "needs the same gamma"),
        (SEARCH + 'gamma = [0.9, 0.99]\n[decide]\nmeasure = "q_bias"', "needs the same gamma"),
        (SEARCH + "hidden = [64, 64]", "one choice twice"),
        (SEARCH + "dueling = {between = [0, 1]}", "takes the choices"),
        ("grid.gamma = [0.9]\n" + SEARCH + "gamma = [0.9, 1]", "both in a grid"),
        ("eval_every = 0\n" + SEARCH + "gamma = [0.9, 1]", "prune = false"),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_are_refused_before_anything_is_written(text, message, scripted):
    with pytest.raises(valuerl.UsageError, match=message):
        valuerl.study(tomllib.loads(text))
    assert not Path("studies").exists()
