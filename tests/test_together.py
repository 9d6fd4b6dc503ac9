"""Runs that share one training state."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from own_parts import equinox_encoder
from probes import TINY, log, train
from pytest import approx

import valuerl
from valuerl.runs.assignments import assign_new, assign_stored
from valuerl.runs.loop import run_together
from valuerl.storage.folder import RunFolder

FAULTY = "probes:Faulty-v0"
SHORT = TINY | {"steps": 300, "eval_every": 100, "keep": "last"}


def q_values(run, **code):
    return valuerl.load(run, **code).q_values(np.full(4, 0.1))


@pytest.mark.parametrize("settings", [{}, {"algo": "rainbow"}, {"network": equinox_encoder}])
def test_runs_match_lone_ones_fail_alone_and_resume(settings):
    code = {"network": settings.get("network")}
    if code["network"]:
        pytest.importorskip("equinox")
    alone = [train(FAULTY, SHORT | settings, seed=seed) for seed in range(3)]

    def stopping(evaluation):
        assert evaluation.step < 200

    with ExitStack() as stack:
        given = [SHORT | settings | {"seed": seed} for seed in range(3)]
        errors = run_together(
            [
                assign_new(stack, FAULTY, given[seed], str(seed), False, callback=callback)
                for seed, callback in enumerate([stopping, None, stopping])
            ]
        )
    assert [type(error) for error in errors] == [AssertionError, type(None), AssertionError]
    with ExitStack() as stack:
        stopped = [assign_stored(stack, RunFolder(Path(x)), None, False, FAULTY) for x in "02"]
        assert run_together(stopped) == [None, None]
    for seed, run in enumerate(alone):
        assert q_values(str(seed), **code) == approx(q_values(run, **code), abs=1e-3)
        assert log(str(seed), "episodes") == log(run, "episodes")


@pytest.mark.parametrize("fault", ["raise", "nan-observation"])
def test_one_runs_broken_environment_stops_no_other(fault):
    with ExitStack() as stack:
        envs = enumerate([FAULTY, "CartPole-v1"])
        runs = [assign_new(stack, env, SHORT | {"seed": n}, str(n), False) for n, env in envs]
        Path("fault").write_text(f"{fault} 50")
        broken, sound = run_together(runs)
    assert isinstance(broken, ZeroDivisionError | valuerl.RunError) and sound is None
    assert q_values("1") == approx(q_values(train(FAULTY, SHORT, seed=1)), abs=1e-3)
    assert "error cut the episodes" in valuerl.resume("0", progress=False).result["notes"][-1]
