import csv
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from probes import TINY, outcome

import valuerl
from valuerl.studies.catalog import builtin_names
from valuerl.studies.file import read_study
from valuerl.studies.jobs import plan_jobs
from valuerl.studies.sharing import Machine
from valuerl.studies.stored import is_finished
from valuerl.studies.work import work_together

SMALL = TINY | {"envs": ["CartPole-v1"], "seeds": 1, "algo": "dqn"}
FILE = 'envs = ["CartPole-v1"]\nseeds = 2\nsteps = 3_000_000\n[variants."Écart"]\nalgo = "dqn"\n'


def study(content, **options):
    return valuerl.study(content, **{"progress": False, "workers": 1} | options)


def plan(text, **options):
    Path("s.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return plan_jobs(read_study("s.toml"), **options)


def runs(folder):
    return {run.name: outcome(run) for run in Path(folder, "runs").iterdir()}


def test_a_study_continues_and_never_mixes_settings():
    first = study(SMALL | {"robustness": {"action_disturb": [0, 1], "episodes": 2}}, out="a")
    assert first.report.exists() and len(first.summary) == 1 and not first.failed
    (result,) = Path("a").glob("runs/*/result.json")
    assert len(list(result.parent.glob("robustness/*.json"))) == 2
    before = result.stat().st_mtime_ns, result.read_bytes()
    changed = SMALL | {"variants": {"dqn": {"gamma": 0.5}, "twin": {"gamma": 0.5}}}
    more, other = (plan_jobs(read_study(s))[0] for s in (SMALL | {"seeds": 2}, changed))
    assert [job.name == result.parent.name for job in (*more, *other)] == [True, False, False]
    study(SMALL, out="b")
    (job,) = plan_jobs(read_study(SMALL))[0]
    assert is_finished(job, result.parent)
    assert not is_finished(replace(job, steps=500), result.parent)
    assert (result.stat().st_mtime_ns, result.read_bytes()) == before
    assert Path("b/runs", result.parent.name, "result.json").read_bytes() == before[1]


def test_a_killed_study_goes_on_to_the_same_results_and_failures_stop_nothing(cli):
    settings = TINY | {"hidden": [16], "checkpoint_seconds": 0}
    text = "".join(f"{key} = {value}\n" for key, value in settings.items())
    text += 'envs = "probes:Faulty-v0"\nseeds = 1\n[variants.fine]\ngrid.gamma = [0.9, 0.99]\n'
    text += "".join(f'[variants.{x}]\nenv_kwargs.doomed = "{x}"\n' for x in ("raise", "SIGKILL"))
    Path("s.toml").write_text(text)
    command = [
        sys.executable,
        "-m",
        "valuerl",
        "study",
        "s.toml",
        "--out",
        "x/cut",
        "--workers",
        "1",
    ]
    with subprocess.Popen(command) as driver:
        while not any(Path().glob("x/cut/runs/*/checkpoint/state.safetensors")):
            assert driver.poll() is None
            time.sleep(0.005)
        workers = psutil.Process(driver.pid).children()
        driver.kill()
    assert not any(w.status() != "zombie" for w in psutil.wait_procs(workers, timeout=3)[1])
    for out, count in (("x/cut", 1), ("y/whole", 2)):
        status, output, _ = cli("study", "s.toml", "--out", out, "--workers", count, "--json")
        errors = {run["variant"]: run["error"] for run in json.loads(output)["failed"]}
        assert status == 1 and errors.keys() == {"raise", "SIGKILL"}
        assert "ZeroDivisionError" in errors["raise"] and "died" in errors["SIGKILL"]
    assert Path("x/cut/summary.csv").read_bytes() == Path("y/whole/summary.csv").read_bytes()
    assert "ZeroDivisionError" in Path("x/cut/report.html").read_text(encoding="utf-8")
    with Path("x/cut/curves.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 2 * 2 * 2


def test_files_as_people_save_them():
    clean = plan(FILE)
    assert [entry.variant for entry in clean[1]] == ["Écart"] * 2
    for text in (
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("3_000_000", "3e6"),
        FILE.replace("3_000_000", '"3e6"'),
        FILE.replace("seeds = 2", "seeds = [0, 1]"),
    ):
        jobs, entries = plan(text)
        assert ([job.name for job in jobs], entries) == ([job.name for job in clean[0]], clean[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE.replace("envs", "env"), "'env'. Did you mean 'envs'"),
        (FILE.replace("variants", "variant"), "'variant'. Did you mean 'variants'"),
        (FILE + "gama = 0.9", "'gama'. Did you mean 'gamma'"),
        (FILE + "alpha = 0.9", "Variant 'Écart' on CartPole-v1: dqn would ignore alpha"),
        ("alpha = 0.9\n" + FILE, "No variant uses alpha"),
        (FILE + "seeds = 3", "belongs at the top"),
        (FILE + "[robustness]\nstate_nois = [0]", "Did you mean 'state_noise'"),
        (FILE + "[robustness]\nstate_noise = [1]\nnoise_indices = [4]", "from 0 to 3"),
        (FILE + "grid.gamma = [0.9, 0.9]", "twice"),
        (FILE + "grid = 5", "Bad grid"),
        (FILE.replace('"dqn"', '"__main__:R"'), "a module of their own"),
        (FILE + "gamma = 0,9", "line 6"),
        (FILE.encode("cp1252"), "not UTF-8"),
        (FILE.replace("seeds = 2", "seeds = 1e9"), "Bad seeds"),
        (
            FILE + "".join(f"grid.{x} = {[*range(999)]}\n" for x in ("tau", "gamma")),
            "limit is 10,000",
        ),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_are_refused_before_any_run(text, message):
    with pytest.raises(valuerl.UsageError, match=message):
        plan(text)


def test_a_shared_setting_holds_where_it_applies_and_an_edited_rule_is_a_new_run():
    rule = "import valuerl\nclass R(valuerl.Rule):\n  k: int = 1\n  def value(s, q): return 0.0\n"
    text = (
        "alpha = 0.5\nk = 2\ntemperature_final = 2\n"
        + FILE
        + '[variants.s]\nalgo = "softq"\n[variants."../r"]\nalgo = "r:R"'
    )
    Path("r.py").write_text(rule)
    jobs, entries = plan(text)
    assert [(job.settings.get("alpha"), job.settings.get("k")) for job in jobs[:3]] == [
        (None, None),
        (0.5, None),
        (None, 2),
    ]
    assert ["temperature_final" in job.settings for job in jobs[:3]] == [False, True, False]
    assert all(Path(entry.folder).parent == Path("runs") for entry in entries)
    Path("r.py").write_text(rule.replace("0.0", "1.0"))
    assert [a.name == b.name for a, b in zip(jobs[:3], plan(text)[0], strict=False)] == [
        True,
        True,
        False,
    ]
    del sys.modules["r"]


@pytest.mark.parametrize("name", builtin_names())
def test_built_in_studies_scale_down(name, cli):
    if "minatar" in name:
        pytest.importorskip("gymnax")
    jobs, _ = plan(cli("study", name, "--print")[1], steps=3000)
    most = 60 if name == "mutual-atari-small" else 15  # Its warm-up is 2% of its budget.
    assert all(job.steps == 3000 and job.settings["warmup_steps"] <= most for job in jobs)


def test_the_papers_studies_share_their_runs():
    a1, a2, a3, a4 = (
        {job.name for job in plan_jobs(read_study(f"soft-q-a{i}"))[0]} for i in range(1, 5)
    )
    assert (len(a1 & a2), len(a3 & a4), len(a1 | a2 | a3 | a4)) == (5, 10, 50)


def test_seeds_trained_together_learn_as_they_do_alone():
    pytest.importorskip("gymnax")
    content = SMALL | {"seeds": 3, "simulator": "gymnax", "steps": 300, "eval_every": 0}
    jobs, _ = plan_jobs(read_study(content))
    assert Machine(10**11, {"0": 10**10}).groups(jobs) == [jobs]
    # One member fails at once, and the others don't wait for it.
    Path("together", jobs[0].name, "in-the-way").mkdir(parents=True)
    failure, *others = work_together(jobs, Path("together"))
    assert "not empty" in failure and others == [None, None]
    assert work_together(jobs[2:], Path("alone")) == [None]
    alone, together, sibling = (
        valuerl.load(Path(runs, jobs[i].name)).q_values([0.1] * 4)
        for runs, i in (("alone", 2), ("together", 2), ("together", 1))
    )
    assert together == pytest.approx(alone, abs=1e-4) != sibling


@pytest.fixture
def on_loopback(tmp_path_factory):
    """Variables that keep Ray on this machine.

    Even with usage reporting off, a head asks the clouds' metadata services where it is, unless
    it finds a cluster configuration, and then reports that reporting is off.
    """
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield os.environ | {
            "HOME": str(home),
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PYTHONUNBUFFERED": "1",
        }


@pytest.fixture
def cluster(on_loopback):
    """A head with no CPU, and a worker node that has none of the user's files."""
    pytest.importorskip("ray")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
    start += ["--disable-usage-stats"]
    # Ray would swap 127.0.0.1 for the machine's outward address.
    start += ["--node-ip-address=127.0.0.2", "--object-store-memory=100000000"]
    head = ["--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"]
    options = {"cwd": on_loopback["HOME"], "start_new_session": True}
    options |= {"stdout": subprocess.PIPE, "text": True, "env": on_loopback}
    nodes = []
    try:
        for role in (head, [f"--address=127.0.0.2:{port}", "--num-cpus=1"]):
            nodes.append(subprocess.Popen([*start, *role], **options))
            assert any("Ray runtime started" in line for line in nodes[-1].stdout)
        yield f"127.0.0.2:{port}"
    finally:
        for node in nodes:
            for process in psutil.Process(node.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.kill()
            node.wait()


HITCHES = """
import os, pathlib, time, gymnasium

HOME = pathlib.Path({home!r})
SCRATCH = pathlib.Path(__file__).parents[1]

def has_checkpoint():
    return SCRATCH != HOME.parent and any(SCRATCH.glob("*/checkpoint/state.safetensors"))

RESUMED = has_checkpoint()

class Hitches(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        Hitches.steps += has_checkpoint()
        if Hitches.steps == 1:
            (HOME / f"worker-{{RESUMED}}-{{os.getpid()}}").touch()
            time.sleep(1.1)  # Then a parcel is due.
        if Hitches.steps == 100 and not RESUMED:
            os._exit(1)
        if Hitches.steps == 100:
            (HOME / "under-way").touch()
            while not (HOME / "go").exists():
                time.sleep(0.05)
        return self.env.step(action)
"""


def test_a_ray_run_outlives_its_worker_and_its_driver_and_saves_when_stopped(cluster, on_loopback):
    Path("hitches.py").write_text(HITCHES.format(home=str(Path.cwd())))
    settings = {"wrappers": ["hitches:Hitches"], "checkpoint_seconds": 0}
    call = f"valuerl.study({SMALL | settings}, out='x/ray', ray='{cluster}')"
    command = [sys.executable, "-c", f"import valuerl; assert not {call}.failed"]
    with subprocess.Popen(command, env=on_loopback) as driver:
        while not Path("under-way").exists():
            assert driver.poll() is None
            time.sleep(0.05)
        driver.kill()
    Path("go").touch()
    subprocess.run(command, env=on_loopback, check=True, timeout=120)
    assert sorted(x.name.split("-")[1] for x in Path().glob("worker-*")) == ["False", "True"]
    here = valuerl.train("CartPole-v1", "dqn", progress=False, **TINY | settings)
    assert list(runs("x/ray").values()) == [outcome(here)]
    del sys.modules["hitches"]

    Path("long.toml").write_text('envs = "CartPole-v1"\nseeds = 2\nsteps = 1e8\nreplay_size = 5e3')
    command = [sys.executable, "-m", "valuerl", "study", "long.toml", "--ray", cluster]
    with subprocess.Popen(command, env=on_loopback) as driver:
        while not any(Path().glob("studies/long/runs/*/.progress")):
            assert driver.poll() is None
            time.sleep(0.05)
        driver.terminate()
    assert driver.returncode == 143 and not Path("studies/long/runs/.depot.json").exists()
    assert len([*Path().glob("studies/long/runs/*/checkpoint/state.safetensors")]) == 1
