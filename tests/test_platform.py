"""Installing and running on other Pythons, processors, locales and containers."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import loky
import numpy as np
import pytest
import scarce
from packaging.requirements import Requirement
from probes import train

import valuerl
from valuerl import cgroups
from valuerl.errors import UsageError
from valuerl.runtime import free_memory, usable_cores

ROOT = Path(__file__).parents[1]
MB = 10**6


def command(*words, before="", **variables):
    code = f"import sys\n{before}\nfrom valuerl.cli.main import main\nsys.exit(main())"
    words = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.run(words, env=os.environ | variables, capture_output=True, timeout=200)


@pytest.mark.parametrize(("python", "has_wheels"), [("3.14", True), ("3.15", False)])
def test_simulators_come_only_where_they_have_wheels(python, has_wheels):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = map(Requirement, project["dependencies"])
    there = {"python_version": python}
    names = {r.name for r in requirements if not r.marker or r.marker.evaluate(there)}
    assert [name in names for name in ("ale-py", "ufal.pybox2d")] == [has_wheels] * 2


def test_cartpole_trains_and_is_filmed_with_no_optional_package():
    training = "train CartPole-v1 --steps 600 --hidden 16 --final-episodes 2 --out run"
    before = (
        "import scarce; sys.modules |= dict.fromkeys(scarce.SCARCE)\n"
        f"from valuerl.cli.main import main; assert main({training.split()}) == 0"
    )
    done = command("watch", "run", "--max-steps", 3, before=before)
    assert done.returncode == 0, done.stderr
    assert Path("run/watch.gif").exists()


def test_a_skipped_test_must_run_once_its_package_is_there(pytester, monkeypatch):
    monkeypatch.setattr(scarce, "SCARCE", {"rare"})
    pytester.makepyfile(
        test_some="def test_plain(): pass\ndef test_inside(): import rare",
        test_whole="import rare\ndef test_at_the_top(): pass",
    )

    def run(*words):
        plugins = ("-p", "scarce", "-p", "no:jaxtyping", "-p", "no:hypothesispytest")
        return pytester.runpytest_inprocess(*plugins, *words)

    run().assert_outcomes(passed=1, skipped=2)
    assert run("--last-skipped").ret == pytest.ExitCode.TESTS_FAILED
    pytester.makepyfile(rare="")
    again = run("--last-skipped")
    again.assert_outcomes(passed=2)
    assert again.ret == pytest.ExitCode.OK


def test_the_command_writes_accents_in_an_ascii_locale():
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    small = "steps = 64\neval_every = 0\nfinal_episodes = 2\n"
    text = f'envs = ["CartPole-v1"]\nseeds = 1\n{small}[variants."Écart ε"]\nalgo = "dqn"\n'
    Path("my.toml").write_text(text, encoding="utf-8")
    assert command("study", "my.toml", "--print", **ascii_only).stdout == text.encode()
    for words in ("train --help", "study my.toml --workers 1 --out study"):
        done = command(*words.split(), **ascii_only)
        assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr
    assert "Écart ε" in next(Path("study").rglob("summary.csv")).read_text(encoding="utf-8")


def version_1(limit, usage=0, cache=0):
    stat = f"inactive_file 7\ntotal_inactive_file {cache}\ntotal_active_file {cache}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


def version_2(limit, usage=0, cache=0):
    stat = f"anon 7\ninactive_file {cache}\nactive_file {cache}"
    return {"memory.max": limit, "memory.current": usage, "memory.stat": stat}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path / "mount")

    def write(memberships, groups):
        cgroups.MEMBERSHIPS.write_text(memberships)
        for group, files in groups.items():
            (cgroups.MOUNT / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (cgroups.MOUNT / group / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("memberships", "groups", "free"),
    [
        pytest.param("0::/", {"": version_2(90 * MB, 50 * MB, 10 * MB)}, 60, id="container-2"),
        pytest.param(
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
            {"memory": version_1(90 * MB, 50 * MB, 10 * MB)},
            60,
            id="container-1",
        ),
        pytest.param(
            "0::/job/step/task",
            {
                "job": version_2(90 * MB, 70 * MB),
                "job/step": version_2(80 * MB, 10 * MB),
                "job/step/task": version_2("max"),
            },
            20,
            id="slurm-2",
        ),
        pytest.param(
            "4:memory:/job/task",
            {"memory/job": version_1(90 * MB, 70 * MB), "memory/job/task": version_1(2**63 - 4096)},
            20,
            id="slurm-1",
        ),
        pytest.param("0::/", {"": version_2(90 * MB, 91 * MB)}, 0, id="over-the-limit"),
    ],
)
def test_free_memory_is_what_the_tightest_cgroup_leaves(memberships, groups, free, confine):
    confine(memberships, groups)
    assert free_memory() == free * MB


def test_a_replay_too_large_for_the_container_is_refused(confine):
    assert not list(cgroups.memory_left_in_cgroups()), "As on a system with no cgroups."
    confine("0::/", {"": version_2(10 * MB)})
    with pytest.raises(UsageError, match="Lower replay_size"):
        train("CartPole-v1", steps=10**6, replay_size=10**6)


def test_a_quota_of_cores_is_spread_over_those_allowed(monkeypatch):
    allowed = set(range(100, 164))
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    monkeypatch.setattr(loky.backend.context, "_cpu_count_cgroup", lambda _: 256)
    assert usable_cores() == sorted(allowed)
    monkeypatch.setattr(loky.backend.context, "_cpu_count_cgroup", lambda _: 3)
    choices = {frozenset(usable_cores()) for _ in range(10)}
    assert len(choices) > 1 and all(len(cores) == 3 and cores <= allowed for cores in choices)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux pins a process to cores.")
def test_atari_learns_the_same_weights_on_one_core_as_on_all():
    pytest.importorskip("ale_py")
    words = (
        "train ALE/Seaquest-v5 --algo dqn --steps 96 --warmup-steps 64 --round-steps 32 "
        "--num-envs 1 --eval-every 0 --final-episodes 0 --out"
    )
    pinning = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    for out, before in (("one", pinning), ("all", "")):
        done = command(*words.split(), out, before=before)
        assert done.returncode == 0 and b" 0 updates" not in done.stderr, done.stderr
    one, everywhere = (jax.tree.leaves(valuerl.load(out).model) for out in ("one", "all"))
    np.testing.assert_equal(*jax.device_get((one, everywhere)))


@pytest.mark.parametrize(
    ("env", "message"), [("ALE/Unregistered-v5", "needs ale-py"), ("CartPol-v1", "'CartPole-v1'?")]
)
def test_unknown_ids_get_one_message_without_ale(env, message, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    status, _, errors = cli("train", env)
    assert status == 2 and message in errors
