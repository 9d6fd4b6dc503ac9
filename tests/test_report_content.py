"""What a report works out from run folders. These tests draw nothing, to stay quick."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from synthetic_runs import Study, write_run

from valuerl.reports.analysis import analyse
from valuerl.reports.charts import MOST_PANELS, charts
from valuerl.reports.findings import findings
from valuerl.reports.reading import read_results
from valuerl.reports.sheets import as_csv, sheets, summary_rows
from valuerl.reports.tables import tables

LOW, HIGH = [100, 110, 105, 95, 90], [200, 215, 190, 205, 210]


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path / "study")


def analysed(study):
    return analyse(read_results(study.save()))


def claims(analysis):
    return [finding for finding in findings(analysis) if "adjusted p" in finding]


def test_the_summary_and_curves_hold_the_seeds_figures(study):
    study.add("a", 0, curve=[10, 50, 120], final=100.0)
    study.add("a", 1, curve=[30, 150, 80], final=140.0)
    analysis = analysed(study)
    (row,) = summary_rows(analysis)
    assert (row["final_return"], row["final_clipped_return"], row["q_bias"]) == (120, 12, 1)
    assert row["final_return_std"] == pytest.approx(np.std([97, 103, 137, 143]))
    assert len(sheets(analysis)["curves"]) == 2 * 3 * 2
    # The seeds were evaluated at different real steps.
    band = charts(analysis)["learning_curves_deviation"].panels[0].curves[0].band
    assert band["value"].to_dict() == {1000: 20, 2000: 100, 3000: 100}
    assert band.loc[1000, "high"] == pytest.approx(20 + np.std([9, 11, 29, 31]))


def test_unsolved_and_failed_seeds_count(study):
    for variant in ("most", "half"):
        study.add(variant, 0, curve=[100, 0, 0])
        study.add(variant, 1, curve=[0, 100, 0], pace=4.0)
        study.add(variant, 2, curve=[0, 0, 99.5])  # One of its episodes passes 100.
    study.plan("half", 3, error="It diverged.")
    analysis = analysed(study)
    counts = [
        (r["solved"], r["unsolved"], r["median_steps_to_solve"]) for r in summary_rows(analysis)
    ]
    assert counts == [(2, 1, 2001), (2, 2, None)]
    seconds = sheets(analysis)["scores"]["seconds_to_solve"][:3].tolist()
    assert seconds == pytest.approx([1, 8, np.nan], nan_ok=True)
    assert tables(analysis)["solving"].rows[1][3:] == [
        "2 of 4",
        "not reached",
        "1,000",
        "not reached",
    ]


def test_q_bias_weighs_episodes_by_their_steps_and_may_be_missing(tmp_path):
    write_run(tmp_path / "run", q_bias=None)
    path = tmp_path / "run" / "evaluations.csv"
    log = pd.read_csv(path)
    log.loc[:2, "q_bias"], log.loc[:2, "q_bias_steps"] = [1.0, 5.0, 7.0], [30, 10, 20]
    log.to_csv(path, index=False)
    analysis = analyse(read_results(tmp_path / "run"))
    assert charts(analysis)["q_bias"].panels[0].curves[0].band["value"].to_dict() == {
        1000: 2,
        2000: 7,
    }
    assert summary_rows(analysis)[0]["q_bias"] is None


def test_the_summary_does_not_depend_on_the_clock(tmp_path):
    texts = []
    for pace, notes in [(1.0, []), (3.7, ["Resumed at step 5."])]:
        study = Study(tmp_path / str(pace))
        study.add_seeds("a", LOW, pace=pace, notes=notes)
        texts.append(as_csv(sheets(analysed(study))["summary"]))
    assert texts[0] == texts[1]


def test_a_run_in_progress_is_read_up_to_its_last_whole_evaluation(study):
    path = study.path / study.add("a", finished=False).folder / "evaluations.csv"
    path.write_bytes(path.read_bytes()[:-15])
    (study.path / study.add("a", 1, finished=False).folder / "evaluations.csv").write_text("st")
    analysis = analysed(study)
    assert [run.status for run in analysis.results.runs] == ["unfinished"] * 2
    assert sheets(analysis)["curves"]["step"].tolist() == [1000, 1000, 2000, 2000]
    assert summary_rows(analysis)[0]["final_return"] is None


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("run.json", b"{"),
        ("result.json", b'{"steps": 3}'),
        ("evaluations.csv", b"\xff\xfe\x00\n"),
        ("training.csv", b"step,other\n1,2\n"),
        ("timing.csv", b"step,seconds\n1000,"),
        ("timing.csv", b""),
    ],
)
def test_a_damaged_run_is_named_and_left_out(study, file, content):
    study.add("a", 0, final=7.0)
    (study.path / study.add("a", 1).folder / file).write_bytes(content)
    analysis = analysed(study)
    damaged = analysis.results.runs[1]
    assert damaged.status == "damaged"
    assert file in damaged.problem
    assert summary_rows(analysis)[0]["final_return"] == 7
    assert "1 damaged" in findings(analysis)[0]


def test_a_clear_difference_is_claimed_the_right_way_round(study):
    study.add_seeds("good", HIGH)
    study.add_seeds("poor", LOW)
    study.add_seeds("also poor", [score + 2 for score in LOW])
    assert claims(analysed(study)) == [
        "On Toy-v0, good has a higher final raw return than poor (204 against 100) and also poor "
        "(204 against 102); adjusted p ≤ 0.036."
    ]


def test_fewer_steps_smaller_bias_and_smaller_losses_win(study):
    for seed in range(5):
        quick = study.add("quick", seed, curve=[0, 100, 100], q_bias=0.1 * seed)
        slow = study.add("slow", seed, curve=[0, 0, 100 * (seed == 0)], q_bias=-9.0 - seed)
        study.sweep(quick, "state_noise", {0.0: 50, 0.5: 40 + seed})
        study.sweep(slow, "state_noise", {0.0: 200, 0.5: 90 + seed})
    winners = {c.measure.name: c.winner for c in analysed(study).comparisons}
    assert winners == {
        "final raw return": None,
        "raw return over training": "quick",
        "steps to solve": "quick",
        "absolute Q bias": "quick",
        "return lost to state noise": "quick",
    }
    rows = sheets(analysed(study))["comparisons"].set_index("measure")
    assert set(rows.variant) == {"slow"} and rows.probability["absolute Q bias"] == 0
    assert rows.probability["raw return over training"] == 0
    assert rows.probability["final raw return"] == 0.5  # All tie.


def test_a_report_says_when_its_comparisons_are_too_many_for_its_seeds(study):
    for index in range(4):
        study.add_seeds(f"v{index}", np.add(LOW, 1000 * index))
    assert "needs 6 seeds" in findings(analysed(study))[1]


def test_the_axes_hold_every_band_and_the_final_bars_are_those_of_the_table(study):
    for seed, last in enumerate([100, 120, 300]):
        study.add("a", seed, curve=[0, 0, last], final=float(last))
    made = charts(analysis := analysed(study))
    (panel,) = made["learning_curves"].panels
    band = panel.curves[0].band
    assert panel.limits[0] < band["low"].min() < 0 and 300 < band["high"].max() < panel.limits[1]
    assert (
        made["final_scores"].panels[0].intervals[0].estimate == analysis.summaries[0].final_return
    )


def test_too_few_seeds_claim_nothing(study):
    study.add_seeds("good", HIGH[:3])
    study.add_seeds("poor", LOW[:3])
    analysis = analysed(study)
    assert not claims(analysis)
    assert "too few seeds" in findings(analysis)[0]


def test_variants_that_share_runs_are_not_compared(study):
    for entry in study.add_seeds("a", HIGH):
        study.plan("same", entry.seed, folder=entry.folder)
    analysis = analysed(study)
    assert not analysis.comparisons
    assert not analysis.improvements
    assert "On Toy-v0, a and same share the same runs, and are not compared." in findings(analysis)


def test_pooling_normalises_and_follows_each_variants_environments(study):
    for env, scale in [("A-v0", 1), ("B-v0", 1000), ("C-v0", 0.01)]:
        study.add_seeds("poor", np.array([0, 1, 2]) * scale, env=env)
        study.add_seeds("good", np.array([8, 9, 10]) * scale, env=env)
    study.add_seeds("partial", [5, 5, 5], env="A-v0")
    study.add_seeds("partial", [5000] * 3, env="B-v0")
    study.add_seeds("alone", [1, 2, 3], env="D-v0")
    analysis = analysed(study)
    pooled = {p.variant: (len(p.envs), round(p.iqm.value, 9)) for p in analysis.pooled}
    assert pooled == {"poor": (3, 0.1), "good": (3, 0.9), "partial": (2, 0.5)}
    assert len(charts(analysis)["pooled_iqm"].panels) == 2
    assert claims(analysis)[0].startswith("Over A-v0, B-v0 and C-v0 together, good has a higher")


def test_clipped_returns_are_tabled_only_for_runs_that_trained_on_them(study):
    study.add("raw")
    assert not tables(analysed(study))["clipped_return"].rows
    study.add("clipped", env="Game-v0", final=70.0, clip_rewards=True)
    analysis = analysed(study)
    assert tables(analysis)["clipped_return"].rows == [["clipped", "7"]]
    (panel,) = charts(analysis)["clipped_curves"].panels
    assert panel.curves[0].band["value"].tolist() == [1, 5, 12]


def test_versions_of_one_task_share_a_robustness_panel(study):
    study.sweep(study.add("dqn", env="Lander-v0"), "state_noise", {0.0: 200, 0.5: 50})
    study.sweep(study.add("sac", env="Continuous-v0"), "state_noise", {0.0: 250, 0.5: -90})
    (panel,) = charts(analysed(study))["robustness_state_noise"].panels
    assert panel.title == "Lander-v0 (sac on Continuous-v0)"
    assert [curve.band["value"].tolist() for curve in panel.curves] == [[200, 50], [250, -90]]
    study.sweep(study.add("other", env="Other-v0", solved_at=None), "state_noise", {0.0: 1})
    assert len(charts(analysed(study))["robustness_state_noise"].panels) == 3


def test_a_sweep_that_is_cut_or_damaged_keeps_the_final_score(study):
    entry = study.add("a", final=9.0)
    study.sweep(entry, "action_disturb", {0.0: 9, 0.5: 5, 1.0: 1})
    (study.path / entry.folder / entry.robustness[1].file).write_text(json.dumps({}))
    (study.path / entry.folder / entry.robustness[2].file).unlink()
    analysis = analysed(study)
    assert sheets(analysis)["robustness"]["level"].tolist() == [0]
    assert analysis.results.runs[0].status == "damaged"
    assert summary_rows(analysis)[0]["final_return"] == 9


def test_names_stay_plain_in_csv_markdown_and_latex(study):
    names = ["NA", "1", "01", "=A1", " @x", 'a,"b"\r\nc', "[1] 5% $a_b$ & {c} | <i>α</i> \\"]
    for name in names:
        study.add(name)
    analysis = analysed(study)
    expected = ["NA", "1", "01", "'=A1", "' @x", 'a,"b"  c', names[-1]]
    for name in ("summary", "scores", "curves", "training"):
        rows = csv.DictReader(io.StringIO(as_csv(sheets(analysis)[name])))
        assert list(dict.fromkeys(row["variant"] for row in rows)) == expected
    table = tables(analysis)["q_error"]
    assert r"| \[1\] 5% \$a\_b\$ \& {c} \| \<i\>α\</i\> \\ | 1 |" in table.markdown().splitlines()
    assert (
        r"{[}1{]} 5\% \$a\_b\$ \& \{c\} \textbar{} \textless{}i\textgreater{}$\alpha$\textless{}/i"
        r"\textgreater{} \textbackslash{} & 1 \\"
    ) in table.latex().splitlines()


def test_a_large_suite_keeps_every_learning_curve(study):
    for index in range(MOST_PANELS + 1):
        study.add("a", env=f"Game{index}-v0")
    made = charts(analysed(study))
    assert len(made["learning_curves"].panels) == MOST_PANELS + 1
    assert len(made["q_bias"].panels) == MOST_PANELS
    assert f"first {MOST_PANELS} of {MOST_PANELS + 1}" in made["q_bias"].caption
