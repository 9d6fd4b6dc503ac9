import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from probes import TINY, train

from valuerl.cli.parser import build_parser
from valuerl.studies.agenda import Agenda
from valuerl.studies.file import read_study
from valuerl.studies.jobs import plan_jobs

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FROM_A_LOG = ROOT / "docs/from-a-log.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p != FROM_A_LOG], ids=lambda p: p.name
)
def test_python_blocks_run(page):
    code = "\n".join(blocks(page, "python"))
    if "runs/lander" in code:
        train("LunarLander-v3", out="runs/lander", eval_max_steps=20)
    exec(compile(code, page.name, "exec"), {"__name__": "docs"})
    assert any(Path().rglob("*.json"))


def test_a_csv_and_a_rule_lead_to_an_onnx_policy_that_beats_the_rule(cli, monkeypatch):
    pytest.importorskip("onnxruntime")
    shutil.copy(ROOT / "examples/shop.py", "shop.py")
    script, *commands = "".join(blocks(FROM_A_LOG, "sh")).replace("\\\n", "").splitlines()
    run_example(script.removeprefix("python "), monkeypatch)
    statuses, _, said = zip(*(cli(*shlex.split(line)[1:]) for line in commands), strict=True)
    assert statuses == (0, 0, 0)
    for text in said[:2]:
        assert re.search(r"Against the baseline: \+.*, so the policy is better", text)
    exec("".join(blocks(FROM_A_LOG, "python")), {})


def test_commands_parse_studies_check_and_links_lead_somewhere():
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            if line.startswith("valuerl "):
                words = shlex.split(line, comments=True)[1:]
                parsed = "--help" in words or build_parser(words)[0].parse_args(words)
                assert parsed is True or parsed.target or parsed.data
        for text in blocks(page, "toml"):
            assert Agenda(read_study(tomllib.loads(text))).manifest.runs
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


@pytest.mark.parametrize(
    ("script", "name"),
    [("write_settings.py", "settings.md"), ("results/claims.py", "results/README.md")],
)
def test_written_pages_are_current(script, name):
    page = runpy.run_path(str(ROOT / "docs" / script))["page"]()
    assert page == (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_example_rule_trains_on_the_example_environment(cli):
    for name in ("mellowmax.py", "knapsack.py", "compare.toml"):
        shutil.copy(ROOT / "examples" / name, name)
    assert len(Path("mellowmax.py").read_text().splitlines()) <= 20
    words = "train knapsack:Knapsack-v0 --algo mellowmax:Mellowmax --omega 10 --shrink=0.01"
    status, _, errors = cli(
        *words.split(), "--steps", TINY["steps"], "--hidden", 16, "--out", "run"
    )
    assert status == 0 and "Score" in errors
    assert '"omega": 10.0' in Path("run/run.json").read_text()
    assert len(plan_jobs(read_study("compare.toml"))[0]) == 30


def test_the_wandb_example(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", MagicMock())
    tracker = run_example("wandb_logging.py", monkeypatch, "1000")["tracker"]
    assert tracker.log.call_args.kwargs["step"] >= 1000
