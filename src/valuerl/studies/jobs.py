"""From a study's cells to checked jobs, each named by all that decides its result."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from valuerl.envs.wrappers import StateNoise
from valuerl.errors import UsageError
from valuerl.reports.manifest import Disturbance, Entry
from valuerl.runs.baseline import SCORING, plan_baseline
from valuerl.runs.device import wants_gpu
from valuerl.runs.plan import Plan, plan_new
from valuerl.runs.rehearsal import rehearse
from valuerl.settings.recipes import override, scaled
from valuerl.storage.folder import Record, slug
from valuerl.studies.file import Cell, Study
from valuerl.studies.identity import ENVIRONMENT, digest, identify
from valuerl.studies.tables import Robustness
from valuerl.training.padding import can_pad

PROCESS_BYTES = 1_000_000_000  # A worker, without its replay.
Ended = Mapping[str, str | None]  # The names of jobs, each with why it failed, if it did.


@dataclass(frozen=True)
class Job:
    env: str
    settings: dict[str, Any]
    record: Record  # As planned, whatever the seed.
    made_from: dict[str, str]
    steps: int
    replay_bytes: int
    wants_gpu: bool
    cohort: str | None  # The same for jobs that could train together on a GPU.
    disturbances: list[tuple[Disturbance, dict[str, Any]]]  # Each with the options of `evaluate`.
    modules: dict[str, str]  # The user's own, each with the digest that went into the name.
    spec: EnvSpec | None  # An id may have been registered by the driver's script alone.
    bars: tuple[float, ...] = ()  # A trial stops at the first of these that it falls short of.

    @cached_property
    def name(self) -> str:
        """Of its folder."""
        label = f"{slug(self.record.env_name)}-{slug(self.record.settings.builds_on)}"
        return f"{label}-seed{self.seed}-{digest(self.made_from, self.seed, *self.bars)}"

    @property
    def folder(self) -> str:
        return f"runs/{self.name}"

    @property
    def seed(self) -> int:
        return self.settings.get("seed", 0)

    @property
    def memory(self) -> int:
        return self.replay_bytes + PROCESS_BYTES

    @property
    def is_baseline(self) -> bool:
        return "policy" in self.settings

    @property
    def sweep(self) -> dict[str, dict[str, Any]]:
        """The options of `evaluate`, for each file of results."""
        return {d.file: {**how, "seed": self.seed} for d, how in self.disturbances}

    def with_seed(self, seed: int) -> "Job":
        return replace(self, settings=self.settings | {"seed": seed})

    def stated(self, names: Collection[str]) -> dict[str, Any]:
        """Those of these settings that have an effect, as JSON values."""
        in_use = self.record.settings.in_use()
        return {x: in_use[x] for x in self.settings if x in names and in_use.get(x) is not None}

    def entry(self, variant: str) -> Entry:
        return Entry(
            env=self.env,
            variant=variant,
            seed=self.seed,
            folder=self.folder,
            robustness=[disturbance for disturbance, _ in self.disturbances],
            made_from=self.made_from,
        )


def plan_jobs(study: Study, steps: Any = None) -> tuple[list[Job], list[Entry]]:
    """Check every cell. Returns the distinct jobs, seed by seed, and the manifest's entries."""
    planned = [plan_cell(cell, study.robustness, steps) for cell in study.cells]
    for key, value in study.cells[0].shared.items():
        errors = [ignored.get(key) for _, ignored in planned]
        if all(errors):
            raise UsageError(f"No variant uses {key} = {value!r}: {errors[0]}")
    by_cell = [[job.with_seed(seed) for seed in study.seeds] for job, _ in planned]
    jobs: dict[str, Job] = {}
    for job in chain(*zip(*by_cell, strict=True)):  # A study cut short has some of every variant.
        jobs.setdefault(job.name, job)
    pairs = zip(study.cells, by_cell, strict=True)
    return list(jobs.values()), [job.entry(cell.variant) for cell, own in pairs for job in own]


def plan_cell(cell: Cell, robustness: Robustness, steps: Any) -> tuple[Job, dict[str, str]]:
    """Its job for seed 0, and the optional settings that it can't use, each with the reason."""
    plan, settings, ignored = _plan(cell, steps)
    with _about(cell):
        disturbances = list(_sweep(robustness, plan))
    identity = identify(cell.env, plan.record.settings, settings, plan.record.log_digest)
    job = Job(
        env=cell.env,
        settings=settings,
        record=plan.record,
        made_from=identity.parts,
        steps=plan.record.settings.steps,
        replay_bytes=plan.replay_bytes,
        wants_gpu="policy" not in settings and wants_gpu(plan.record),
        cohort=None if "policy" in settings else _cohort(plan, identity.parts),
        disturbances=disturbances,
        modules=identity.modules,
        spec=gym.registry.get(cell.env),
    )
    return job, ignored


def _cohort(plan: Plan, made_from: dict[str, str]) -> str | None:
    """A small network with a simulator outside JAX is better off with a core of its own."""
    s, spaces = plan.record.settings, plan.algorithm.spaces
    is_compiled = s.simulator == "gymnax"
    if s.data or s.init or not (wants_gpu(plan.record) or (is_compiled and s.device != "cpu")):
        return None
    if is_compiled or s.network:  # The environment, or its space, is part of the program.
        return digest(made_from)
    actions = None if can_pad(plan.algorithm) else spaces.actions
    return digest(made_from | {ENVIRONMENT: repr((spaces.leaves, actions))})


def _plan(cell: Cell, steps: Any) -> tuple[Plan, dict[str, Any], dict[str, str]]:
    """A setting from the top of the file, or from a search, holds for the variants that use it."""
    given = override(override(cell.shared, cell.own), cell.tried)
    settings = {"keep_replay": False, "steps_cap": 0} | given
    if settings["steps_cap"]:
        raise UsageError("A study compares its runs at fixed budgets, so it takes no steps_cap.")
    algo = settings.get("algo", "")
    if not isinstance(algo, str) or any(x.startswith("__main__:") for x in (algo, cell.env)):
        raise UsageError(
            "A study's workers import its algorithms and environments, so put yours in a module of "
            "their own, and name them as my_module:Name."
        )
    # Only workers step a simulator, so that its crash or its hang is one run's alone.
    planned: Any = partial(plan_new, cell.env if cell.has_env else None, may_step=False)
    optional = cell.shared.keys() - cell.own.keys() | {*cell.tried}
    with _about(cell):
        if "policy" in settings:
            unused = settings.keys() - SCORING - {"policy"}
            ignored = {name: f"A baseline learns nothing, and has no {name}." for name in unused}
            for name in sorted(unused & cell.own.keys()):
                raise UsageError(ignored[name])
            planned = partial(plan_baseline, cell.env)
            plan = planned({name: x for name, x in settings.items() if name not in ignored})
        else:
            plan = planned(settings, optional=optional)
            ignored = plan.ignored
            rehearse(plan.learner)
        settings = {name: value for name, value in settings.items() if name not in ignored}
        if steps is not None:
            settings |= scaled(plan.record.settings, steps)
        has_score = plan.record.settings.final_episodes or not cell.has_env
        if "final_episodes" not in settings and not has_score:
            settings["final_episodes"] = 20  # A study always needs a score.
        return planned(settings), settings, ignored


@contextmanager
def _about(cell: Cell) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Variant {cell.variant!r} on {cell.env}: {error}") from None


def _sweep(robustness: Robustness, plan: Plan) -> Iterator[tuple[Disturbance, dict[str, Any]]]:
    if plan.source is None:
        if robustness.state_noise or robustness.action_disturb:
            raise UsageError("[robustness] needs an environment.")
        return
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
