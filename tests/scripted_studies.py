"""Studies whose runs are written from a formula, in any order, and that can be cut short."""

import random
import shutil

import pytest
from synthetic_runs import PERIOD, write_run

import valuerl
from valuerl.studies import api
from valuerl.studies.pruning import falls_short, rung_scores

BASE = {"envs": ["CartPole-v1"], "algo": "dqn", "steps": 5 * PERIOD, "hidden": [8]}


class Killed(Exception):
    pass


def luck(job):
    return random.Random(job.name).gauss(0, 1)


def _write(job, folder, score):
    curve = [score * k / 5 for k in range(1, 6)]
    write_run(folder, curve, score)
    if falls_short(rungs := rung_scores(folder, job.steps, job.bars), job.bars):
        shutil.rmtree(folder)
        write_run(folder, curve[: len(rungs)], 0.0, steps=job.steps)


@pytest.fixture
def scripted(monkeypatch):
    """`score` of a job is a number, or why it fails. `trained` lists the last call's jobs."""

    def study(content, out, score, workers=1, killed_after=None):
        study.trained = trained = []

        def run(jobs, runs, *_):
            order = random.Random(workers)
            while left := [job for job in jobs if job not in trained]:
                if len(trained) == killed_after:
                    raise Killed
                trained.append(job := order.choice(left[:workers]))
                if not isinstance(outcome := score(job), str):
                    _write(job, runs / job.name, outcome)
                yield job, outcome if isinstance(outcome, str) else None

        monkeypatch.setattr(api, "run_locally", run)
        return valuerl.study(BASE | content, out=f"{out}/study", progress=False)

    monkeypatch.setattr("valuerl.reports.build.charts", lambda analysis: {})
    monkeypatch.setattr("valuerl.studies.jobs.rehearse", lambda learner: ())
    return study
