"""A baseline's scores in the folder of a run, so that a study can treat it as any variant."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from valuerl.evaluation.api import slots_for
from valuerl.evaluation.baselines import Baseline, find_baseline
from valuerl.imports import reference_of
from valuerl.runs.plan import Plan, plan_new
from valuerl.seeds import Stream
from valuerl.settings.recipes import BASELINE
from valuerl.settings.schema import Resolved
from valuerl.storage.files import write_json
from valuerl.storage.folder import PathLike, RunFolder, locked
from valuerl.storage.logs import Logs

# All that decides which episodes a run plays, and when.
SCORING = {
    *("preset", "seed", "steps", "simulator", "env_kwargs", "wrappers", "sticky_actions", "track"),
    *("eval_every", "eval_episodes", "eval_max_steps", "final_episodes"),
}


def plan_baseline(env: str, given: Mapping[str, Any]) -> Plan:
    """`given` has the baseline as `policy`, and else only the settings of `SCORING`."""
    find_baseline(given["policy"])
    scoring = {name: x for name, x in given.items() if name != "policy"}
    plan = plan_new(env, scoring | {"steps_cap": 0}, may_step=False)
    used = {name: x for name, x in plan.record.settings.in_use().items() if name in SCORING}
    settings = Resolved(**used, algo=reference_of(given["policy"]), builds_on=BASELINE)
    record = plan.record.model_copy(update={"settings": settings})
    return replace(plan, record=record, baseline=given["policy"])


def baseline_of(plan: Plan) -> Baseline:
    """It knows the conditions to play in, as a run's policy does."""
    return Baseline.of(plan.baseline, plan.record.spaces, plan.conditions)


def score_baseline(env: str, given: Mapping[str, Any], out: PathLike) -> None:
    """It plays the episodes of a run with this seed. Its curve is level, so it plays those once."""
    started, folder = time.monotonic(), RunFolder.create(out, "")
    with locked(folder.path):
        if folder.sound_result():
            return
        plan = plan_baseline(env, given)
        s, spaces, source = plan.record.settings, plan.record.spaces, plan.eval_source
        assert source is not None
        baseline = baseline_of(plan)
        slots = slots_for(source, spaces, s.eval_episodes, s.seed, Stream.FINAL)
        folder.write_record(plan.record)
        logs = Logs(folder.path, {}, tracked=spaces.tracked)
        if s.eval_every:
            rows = baseline.evaluate(source, slots, 0, s.eval_episodes, s.seed, Stream.EVALUATION)
            for step in [*range(s.eval_every, s.steps, s.eval_every), s.steps]:
                logs.add("evaluations", [(step, step, 0, *row) for row in rows.rows()])
        final = None
        if s.final_episodes:
            final = baseline.evaluate(source, slots, 0, s.final_episodes, s.seed, Stream.FINAL)
            logs.add("final", final.rows())
        logs.sizes()
        result = {"steps": 0, "updates": 0, "wall_seconds": round(time.monotonic() - started, 3)}
        write_json(folder.result_file, result | {"final": final and final.to_dict()})
