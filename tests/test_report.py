"""Whole reports: the files that they write, and what they leave alone."""

import re
import subprocess
import sys
from html import unescape

import matplotlib as mpl
import pandas as pd
import pytest
from matplotlib.figure import Figure
from synthetic_runs import Study, write_run

from valuerl.errors import UsageError
from valuerl.reports.build import report

pytestmark = pytest.mark.filterwarnings("error")
AWKWARD = ["../<script>alert(1)</script>", r"_$\frac$ 名"]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_study_gets_every_file_and_names_stay_plain(tmp_path, monkeypatch):
    study = Study(tmp_path, name="<b>Étude</b>")
    for env in ("A-v0", "B-v0"):
        for variant in AWKWARD:
            for entry in study.add_seeds(variant, [1, 2], env=env, clip_rewards=True, gamma=0.875):
                study.sweep(entry, "state_noise", {0.0: 5, 1.0: entry.seed})
    study.add(AWKWARD[0], 2, "A-v0", notes=["Resumed at step 9."])
    study.plan(AWKWARD[0], 3, "A-v0", error="The loss is <NaN>.")
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: drawn.append(f) or save(f, *a, **k))

    with mpl.rc_context({"text.usetex": True, "font.size": 31}):
        before = dict(dict.items(mpl.rcParams))
        made = report(study.save())
        assert dict(dict.items(mpl.rcParams)) == before

    names = (
        "learning_curves learning_curves_deviation clipped_curves training_return solved q_bias "
        "final_scores pooled_iqm improvement greedy_share robustness_state_noise"
    )
    assert files_in(tmp_path / "figures") == {
        f"{n}.{e}" for n in names.split() for e in ("png", "pdf")
    }
    assert {"clipped_return.tex", "q_error.md"} <= files_in(tmp_path / "tables")
    assert {path.stem for path in tmp_path.glob("*.csv")} == {
        *("summary", "scores", "curves", "training"),
        *("robustness", "comparisons", "improvement", "pooled"),
    }
    written = pd.read_csv(tmp_path / "summary.csv")
    pd.testing.assert_frame_equal(written, pd.DataFrame(made.summary), check_dtype=False)
    assert [text.get_text().strip() for text in drawn[0].legends[0].texts] == AWKWARD
    assert all(axes.get_xlabel() and axes.get_ylabel() for f in drawn for axes in f.axes)

    page = made.page.read_text(encoding="utf-8")
    assert "<script" not in page
    assert "<b>Étude" not in page
    assert re.findall(r'src="([^;]*)', page) == ["data:image/png"] * len(names.split())
    assert all(link.startswith("#") for link in re.findall(r'href="([^"]*)', page))
    text = unescape(page)
    for expected in (*AWKWARD, *made.findings, "Resumed at step 9.", "0.875", "Synthetic; greedy"):
        assert expected in text
    assert text.index("The loss is <NaN>.") < text.index(made.findings[0])
    first_screen = text[: text.index('<h2 id="section-1">')]
    assert first_screen.index(made.findings[-1]) < first_screen.index("<img")
    assert first_screen.count("<img") == 1


def test_a_lone_run_keeps_its_logs_and_needs_neither_jax_nor_pyplot(tmp_path):
    run = tmp_path / "run"
    write_run(run)
    before = {name: (run / name).read_bytes() for name in files_in(run)}
    code = (
        "import sys; from valuerl.reports.build import report; print(report(sys.argv[1]).page);"
        "print({'jax', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, run], text=True)
    assert printed.splitlines() == [str(run / "report.html"), "set()"]
    assert {name: (run / name).read_bytes() for name in before} == before
    assert {"summary.csv", "training.csv", "figures/q_bias.pdf"} <= files_in(run / "report")


def test_a_run_without_evaluations_is_reported_elsewhere(tmp_path):
    write_run(tmp_path / "run", final=None, eval_every=0)
    before = files_in(tmp_path / "run")
    made = report(tmp_path / "run", out=tmp_path / "out")
    assert made.page == tmp_path / "out" / "report.html"
    assert files_in(tmp_path / "run") == before
    assert (made.summary[0]["final_return"], made.summary[0]["solved"]) == (None, None)
    figures = {path.stem for path in (tmp_path / "out" / "figures").iterdir()}
    assert figures == {"training_return", "greedy_share"}


def test_a_study_not_yet_started_is_reported(tmp_path):
    study = Study(tmp_path)
    study.plan("a")
    study.plan("b")
    made = report(study.save())
    assert made.findings[0].startswith("Of 2 runs, 2 not started.")
    assert files_in(tmp_path) == {
        *("study.json", "report.html"),
        *("summary.csv", "scores.csv", "curves.csv", "training.csv"),
    }
    assert pd.read_csv(tmp_path / "curves.csv").empty


def test_bad_input_names_its_cause(tmp_path):
    with pytest.raises(UsageError, match="no such folder"):
        report(tmp_path / "absent")
    with pytest.raises(UsageError, match=r"no run\.json or study\.json"):
        report(tmp_path)
    (tmp_path / "study.json").write_text("[")
    with pytest.raises(UsageError, match=r"study\.json is damaged"):
        report(tmp_path)
    write_run(tmp_path / "run")
    with pytest.raises(UsageError, match="Can't make the folder"):
        report(tmp_path / "run", out=tmp_path / "study.json")
