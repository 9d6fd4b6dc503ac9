"""From a study's cells to checked jobs, each named by all that decides its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from valuerl.envs.wrappers import StateNoise
from valuerl.errors import UsageError
from valuerl.reports.manifest import Disturbance, Entry
from valuerl.runs.device import wants_gpu
from valuerl.runs.plan import Plan, plan_new
from valuerl.runs.rehearsal import rehearse
from valuerl.settings.recipes import override, scaled
from valuerl.storage.folder import slug
from valuerl.studies.file import Cell, Robustness, Study
from valuerl.studies.identity import digest, identify

PROCESS_BYTES = 1_000_000_000  # A worker, without its replay.


@dataclass(frozen=True)
class Job:
    env: str
    settings: dict[str, Any]
    name: str  # Of its folder.
    steps: int
    replay_bytes: int
    wants_gpu: bool
    sweep: dict[str, dict[str, Any]]  # The options of `evaluate`, for each file of results.
    modules: dict[str, str]  # The user's own, each with the digest that went into the name.
    cohort: str | None  # The same for seeds that could share an axis of runs.
    spec: EnvSpec | None  # An id may have been registered by the driver's script alone.

    @property
    def memory(self) -> int:
        return self.replay_bytes + PROCESS_BYTES


def plan_jobs(study: Study, steps: Any = None) -> tuple[list[Job], list[Entry]]:
    """Check every cell. Returns the distinct jobs, seed by seed, and the manifest's entries."""
    planned = [_plan_cell(cell, steps) for cell in study.cells]
    for key, value in study.cells[0].shared.items():
        errors = [ignored.get(key) for _, _, ignored in planned]
        if all(errors):
            raise UsageError(f"No variant uses {key} = {value!r}: {errors[0]}")
    jobs: dict[str, Job] = {}
    entries = []
    for cell, (plan, settings, _) in zip(study.cells, planned, strict=True):
        with _about(cell):
            sweep = list(_sweep(study.robustness, plan))
        s = plan.record.settings
        identity = identify(cell.env, s, settings)
        may_join = s.simulator == "gymnax" and s.device != "cpu"
        cohort = digest(identity.parts) if may_join else None
        for seed in study.seeds:
            label = f"{slug(plan.record.env_name)}-{slug(s.builds_on)}-seed{seed}"
            name = f"{label}-{digest(identity.parts, seed)}"
            options = {d.file: {**how, "seed": seed} for d, how in sweep}
            job = Job(
                env=cell.env,
                settings=settings | {"seed": seed},
                name=name,
                steps=s.steps,
                replay_bytes=plan.replay_bytes,
                wants_gpu=wants_gpu(plan.record),
                sweep=options,
                modules=identity.modules,
                cohort=cohort,
                spec=gym.registry.get(cell.env),
            )
            jobs.setdefault(name, job)
            entries.append(
                Entry(
                    env=cell.env,
                    variant=cell.variant,
                    seed=seed,
                    folder=f"runs/{name}",
                    robustness=[disturbance for disturbance, _ in sweep],
                    made_from=identity.parts,
                )
            )
    # A study that is cut short then has some seeds of every variant.
    return sorted(jobs.values(), key=lambda job: study.seeds.index(job.settings["seed"])), entries


def _plan_cell(cell: Cell, steps: Any) -> tuple[Plan, dict[str, Any], dict[str, str]]:
    """A setting from the top of the file holds for the variants that can use it."""
    settings = {"keep_replay": False, "steps_cap": 0} | override(cell.shared, cell.own)
    if settings["steps_cap"]:
        raise UsageError("A study compares its runs at fixed budgets, so it takes no steps_cap.")
    algo = settings.get("algo", "")
    if not isinstance(algo, str) or any(x.startswith("__main__:") for x in (algo, cell.env)):
        raise UsageError(
            "A study's workers import its algorithms and environments, so put yours in a module of "
            "their own, and name them as my_module:Name."
        )
    # Only workers step a simulator, so that its crash or its hang is one run's alone.
    planned = partial(plan_new, cell.env, may_step=False)
    with _about(cell):
        plan = planned(settings, optional=cell.shared.keys() - cell.own.keys())
        ignored = plan.ignored
        settings = {name: value for name, value in settings.items() if name not in ignored}
        rehearse(plan.learner)
        if steps is not None:
            settings |= scaled(plan.record.settings, steps)
        if "final_episodes" not in settings and not plan.record.settings.final_episodes:
            settings["final_episodes"] = 20  # A study always needs a score.
        return planned(settings), settings, ignored


@contextmanager
def _about(cell: Cell) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Variant {cell.variant!r} on {cell.env}: {error}") from None


def _sweep(robustness: Robustness, plan: Plan) -> Iterator[tuple[Disturbance, dict[str, Any]]]:
    if robustness.state_noise:
        with plan.source.make() as env:
            StateNoise(env, 0, robustness.noise_indices)
    for kind in ("state_noise", "action_disturb"):
        for level in dict.fromkeys(getattr(robustness, kind)):
            how: dict[str, Any] = {"episodes": robustness.episodes}
            if level:
                how[kind] = level
                how |= {"noise_indices": robustness.noise_indices} if kind == "state_noise" else {}
            file = f"robustness/{kind if level else 'undisturbed'}-{level:g}-{digest(how)}.json"
            yield Disturbance.model_validate({"kind": kind, "level": level, "file": file}), how
