import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scripted_studies import Killed, luck, scripted  # noqa: F401
from test_studies import FILE

import valuerl
from valuerl.reports.decisions import verdict
from valuerl.studies.agenda import Agenda
from valuerl.studies.file import read_study
from valuerl.studies.looks import levels, looks

# ruff: noqa: F811
GAINS = {0.9: 0, 0.91: 30, 0.92: -2, 0.93: 0}  # By gamma.
NAMES = ["first", "far ahead", "behind", "twin"]
STUDY = {
    "variants": {name: {"gamma": gamma} for name, gamma in zip(NAMES, GAINS, strict=True)},
    "decide": {"margin": 1.4, "max_seeds": 50},
}
TWO = FILE + '[variants.b]\nalgo = "ddqn"\n[decide]\n'


def score(job):
    """Its luck doesn't follow the job's name, which changes with valuerl's code."""
    gamma = job.settings["gamma"]
    return GAINS[gamma] + np.random.default_rng([job.seed, round(100 * gamma)]).normal()


def design(text):
    return Agenda(read_study(tomllib.loads(text))).manifest.design


def test_the_looks_together_spend_exactly_the_error():
    assert looks(3, 20) == [5, 6, 8, 10, 12, 15, 18, 20]
    assert levels([7], 0.05) == pytest.approx([0.05])
    counts = np.array(looks(5, 30))
    walks = np.random.default_rng(0).normal(size=(100_000, 30)).cumsum(axis=1)[:, counts - 1]
    crossed = np.abs(walks) / np.sqrt(counts) > stats.norm.isf(np.array(levels(counts, 0.05)) / 2)
    assert crossed.any(axis=1).mean() == pytest.approx(0.05, abs=0.002)
    assert crossed[:, counts <= 15].any(axis=1).mean() == pytest.approx(0.025, abs=0.002)


@pytest.mark.parametrize(
    ("gap", "seeds", "most", "expected"),
    [
        (30, 6, 50, "better"),
        (-30, 6, 50, "worse"),
        (0, 30, 50, "alike"),
        (10, 30, 50, "alike"),
        (10, 28, 50, "undecided"),
        (10, 10, 10, "alike"),
    ],
)
def test_a_verdict_follows_from_its_interval(gap, seeds, most, expected):
    scores = np.resize([-1.0, 1.0], seeds)
    assert verdict(scores + gap, scores, 0.01, 20, most) == expected


@pytest.mark.parametrize("failing", [0.2, 0.1])
def test_a_variant_that_sometimes_fails_is_seldom_alike_to_one_that_never_does(failing):
    erratic = 1.0 * (np.random.default_rng(0).random((2000, 50)) > failing)
    counts = looks(5, 50)
    said = [
        verdict(erratic[:, :seeds], np.ones((2000, seeds)), level, failing, 50)
        for seeds, level in zip(counts, levels(counts, 0.05), strict=True)
    ]
    assert np.mean((np.array(said) == "alike").any(axis=0)) < 0.05


def test_alike_on_few_seeds_says_what_they_could_miss(scripted):
    study = {"grid": {"gamma": [0.9, 0.93]}, "decide": {"margin": 5, "max_seeds": 6}}
    result = scripted(study, "a", lambda job: 500.0)
    assert [(row["seeds"], row["verdict"]) for row in result.decisions] == [(6, "alike")]
    assert "strikes up to 39% of seeds" in result.findings[1]


def test_seeds_go_where_a_question_is_open_whatever_the_workers_and_interruptions(scripted):
    whole = scripted(STUDY, "whole", score)
    assert [row["verdict"] for row in whole.decisions] == ["better", "worse", "alike"]
    taken = [row["seeds"] for row in whole.decisions]
    assert [row["seeds"] for row in whole.summary] == [max(taken), *taken]
    assert taken[0] < taken[1] < taken[2] < 50
    ahead = whole.decisions[0]
    assert ahead["difference_low"] < 30 < ahead["difference_high"]
    assert whole.findings[0].startswith("On CartPole-v1, far ahead is better than first in final")
    assert not (whole.path / "comparisons.csv").exists()

    for _ in range(2):
        with pytest.raises(Killed):
            scripted(STUDY, "cut", score, workers=7, killed_after=17)
    assert "undecided" in {row["verdict"] for row in valuerl.report("cut/study").decisions}
    cut = scripted(STUDY, "cut", score, workers=3)
    assert (cut.decisions, cut.summary, len(cut.reused)) == (whole.decisions, whole.summary, 34)
    assert not (cut.path / "earlier").exists()


def test_a_failed_seed_holds_its_question_up_and_a_changed_plan_is_told(scripted):
    study = {"seeds": [100], "decide": {"max_seeds": 8}, "grid": {"gamma": [0.9, 0.93]}}
    failed = scripted(study, "a", lambda job: "NaN" if job.seed == 105 else score(job))
    assert [(row["seeds"], row["verdict"]) for row in failed.decisions] == [(5, "undecided")]
    assert [entry.seed for entry in failed.failed] == [105, 105]
    assert "needs the scores of all the first 6 seeds" in failed.findings[1]
    mended = scripted(study, "a", score)
    assert sorted({job.seed for job in scripted.trained}) == [105, 106, 107]
    assert mended.decisions[0]["seeds"] == 8 and "changed" not in mended.findings[0]
    for _ in range(2):
        assert (
            "were changed" in scripted(study | {"decide": {"max_seeds": 9}}, "a", score).findings[0]
        )


def test_questions_that_are_asked_after_the_scores_are_told(scripted):
    study = {"grid": {"gamma": [0.9, 0.91]}}
    scripted(study, "a", score)
    assert "were changed" in scripted(study | {"decide": {}}, "a", score).findings[0]


def test_a_lost_early_seed_costs_only_itself(scripted):
    study = {"grid": {"gamma": [0.9, 0.93]}, "decide": {"max_seeds": 8}}
    whole = scripted(study, "a", score)
    shutil.rmtree(whole.path / "runs" / scripted.trained[0].name)
    assert scripted(study, "a", score).decisions == whole.decisions
    assert len(scripted.trained) == 1 and not (whole.path / "earlier").exists()


def test_fewer_steps_are_better_and_the_command_gives_the_verdicts(scripted, cli):
    asked = {"measure": ["steps to solve", "final_return"], "margin": 5, "max_seeds": 8}
    study = {"grid": {"gamma": [0.9, 0.91]}, "decide": asked}
    result = scripted(study, "a", lambda job: luck(job) + 300 * (job.settings["gamma"] > 0.9))
    steps, _ = result.decisions
    assert (steps["measure"], steps["difference"], steps["verdict"]) == (
        "steps_to_solve",
        -3000,
        "better",
    )
    assert json.loads(cli("report", result.path, "--json")[1])["decisions"] == result.decisions


def test_a_study_that_could_settle_nothing_says_so(scripted):
    result = scripted(STUDY | {"decide": {"max_seeds": 3}}, "a", score)
    assert [row["difference_low"] for row in result.decisions] == [None] * 3
    assert result.findings[-1].startswith("3 seeds can't settle 3 questions")


def test_pairs_may_cross_environments_and_margins_go_by_measure_and_environment():
    text = TWO.replace("[decide]", '[variants.c]\nalgo = "sac"\nenvs = "Pendulum-v1"\n[decide]')
    text += 'pairs = [["c", "b"], ["b", "Écart"]]\nmeasure = ["final_return", "q_bias"]\n'
    text += (
        "max-seeds = 3e1\nmargin = {q_bias = 1, final_return = {CartPole-v1 = 9, Pendulum-v1 = 7}}"
    )
    found = design(text)
    assert [(q.variant, q.against_env, q.margin) for q in found.questions] == [
        ("c", "CartPole-v1", 7),
        ("c", "CartPole-v1", 1),
        ("b", "CartPole-v1", 9),
        ("b", "CartPole-v1", 1),
    ]
    assert (found.seeds, found.levels) == ([*range(30)], levels(looks(5, 30), 0.05 / 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO + "max_seed = 9", "Did you mean 'max_seeds'"),
        (TWO + 'measure = "final_retrun"', "Did you mean 'final_return'"),
        (TWO + 'measure = "final_clipped_return"', "it needs clip_rewards"),
        (TWO + 'measure = "return_lost_to_state_noise"', "two levels of state_noise"),
        (TWO + "seeds = 10", "seeds belongs at the top"),
        (TWO + "margin = -1", "Bad margin"),
        (TWO + "margin = {q_bias = 1}", "Unknown measure or environment in margin: 'q_bias'"),
        (TWO + 'pairs = ["b", "c"]', "Unknown variant in pairs: 'c'"),
        (TWO + "max_seeds = 1e6", "Bad max_seeds"),
        (TWO.replace("seeds = 2", "seeds = 9") + "max_seeds = 8", "more seeds than max_seeds"),
        ("margin = 3\n" + TWO, r"belongs in the table \[decide\]"),
        (FILE + "[decide]", "needs two variants"),
        (FILE + f"grid.n_step = {[*range(1, 12)]}\n[decide]\nmax_seeds = 1000", "may need 11,000"),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_are_refused_before_anything_is_written(text, message, scripted):
    with pytest.raises(valuerl.UsageError, match=message):
        valuerl.study(tomllib.loads(text))
    assert not Path("studies").exists()
