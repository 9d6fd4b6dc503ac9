"""Which of a study's runs train together, and on which GPU."""

from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import pytest
from loky import BrokenProcessPool
from probes import TINY

from valuerl.studies import cluster, local
from valuerl.studies.file import read_study
from valuerl.studies.jobs import plan_jobs
from valuerl.studies.parcels import Parcel
from valuerl.studies.sharing import Machine

H100 = 76 * 10**9  # What a process may take of it.
PUSHES = TINY | {"envs": ["probes:Pushes2-v0", "probes:Pushes3-v0"], "seeds": 2, "device": "gpu"}
ONE_GPU = Machine(10**11, {"0": H100})


def jobs_of(content):
    return plan_jobs(read_study(content))[0]


@pytest.fixture(scope="module")
def atari():
    games = ["ALE/AirRaid-v5", "ALE/Enduro-v5", "ALE/Seaquest-v5"]
    return jobs_of({"envs": games, "seeds": 3, "preset": "mutual-paper"})


@pytest.mark.parametrize(
    ("gpus", "sizes"),
    [
        ([], [1] * 9),
        ([H100], [9]),
        ([H100 // 2], [3, 3, 3]),
        ([H100, H100], [4, 5]),
        ([10**9], [1] * 9),
    ],
)
def test_a_groups_size_follows_from_the_gpus(atari, gpus, sizes):
    machine = Machine(128 * 10**9, {str(n): memory for n, memory in enumerate(gpus)})
    assert [len(group) for group in machine.groups(atari)] == sizes


@pytest.mark.parametrize(
    ("gpus", "workers_per_gpu", "at_once"), [({}, 1, 3), ({"0": H100}, 1, 1), ({"0": H100}, 9, 8)]
)
def test_runs_never_overfill_the_memory_or_a_gpu(atari, gpus, workers_per_gpu, at_once):
    machine, running = Machine(32 * 10**9, gpus, workers_per_gpu), []
    for job in atari:
        running += filter(None, [machine.place([job], running)])
    assert len(running) == at_once


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [4]),
        ({"grid": {"gamma": [0.9, 0.99]}}, [4, 4]),
        ({"device": "auto"}, [1] * 4),  # Each is faster on a core of its own.
        ({"algo": "rainbow"}, [2, 2]),
        ({"memory": 2}, [2, 2]),
        ({"optimizer": "soap"}, [2, 2]),
        ({"algo": "test_sharing_rule:Mean"}, [2, 2]),
    ],
)
def test_only_what_padding_leaves_unchanged_is_padded(settings, sizes):
    rule = "import valuerl\nclass Mean(valuerl.Rule):\n  def value(s, q): return q.target.mean()\n"
    Path("test_sharing_rule.py").write_text(rule)
    assert [len(group) for group in ONE_GPU.groups(jobs_of(PUSHES | settings))] == sizes


def scripted_run(monkeypatch, jobs, machine, answer):
    """Returns each job's failure, and each group that was started with its variables."""
    started = []

    def submit(worker, group, runs, cores, variables):
        started.append((group, variables))
        future, outcome = Future(), answer(group)
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        return future

    monkeypatch.setattr(local.Worker, "submit", submit)
    monkeypatch.setattr(local, "this_machine", lambda *_: machine)
    outcomes = list(local.run_locally(jobs, Path(), 3, lambda running: None))
    assert len(outcomes) == len(jobs)
    return {job.name: failure for job, failure in outcomes}, started


def test_each_gpu_gets_its_own_groups_and_other_workers_see_none(monkeypatch):
    jobs = jobs_of(PUSHES) + jobs_of(TINY | {"envs": ["CartPole-v1"], "seeds": 1})
    machine = Machine(10**11, {"2": H100, "5": H100})
    _, started = scripted_run(monkeypatch, jobs, machine, lambda group: [None] * len(group))
    assert started == [
        (jobs[:2], {"CUDA_VISIBLE_DEVICES": "2"}),
        (jobs[2:4], {"CUDA_VISIBLE_DEVICES": "5"}),
        (jobs[4:], {"JAX_PLATFORMS": "cpu"}),
    ]


def test_a_group_that_crashes_or_overfills_its_gpu_goes_on_in_halves(monkeypatch):
    jobs = jobs_of(PUSHES)

    def answer(group):
        if jobs[0] in group:
            return BrokenProcessPool()
        return ["RESOURCE_EXHAUSTED: Out of memory" if len(group) > 1 else None] * len(group)

    failures, started = scripted_run(monkeypatch, jobs, ONE_GPU, answer)
    assert [failures[job.name] for job in jobs] == [local.DIED, None, None, None]
    assert [len(group) for group, _ in started] == [4, 2, 1, 1, 2, 1, 1]


def test_on_ray_a_group_asks_for_a_gpu_with_its_cores_and_is_halved_when_lost_again(atari):
    nodes = [{"CPU": 64, "memory": 10**12}, {"CPU": 32, "GPU": 2, "memory": 10**11}]
    needs = cluster._needs(atari, nodes, ONE_GPU)
    assert needs == {"num_cpus": 16, "num_gpus": 1, "memory": 4_600_000_000}
    losses, lost = Counter(), [Parcel(ended=True, lost=True)] * 9
    assert cluster._to_try_again(atari, lost, losses) == [atari]
    assert cluster._to_try_again(atari, lost, losses) == [atari[:4], atari[4:]]
    assert cluster._to_try_again(atari, [Parcel(ended=True)] * 9, losses) == []
