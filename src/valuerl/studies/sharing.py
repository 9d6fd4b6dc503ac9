"""Which jobs train together, and which can share a machine's memory and its GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from valuerl.runs.device import USABLE
from valuerl.studies.jobs import PROCESS_BYTES, Job

Group = list[Job]  # What one worker does at once: a job, or several of one cohort.
MOST_TOGETHER = 32  # One thread keeps the books of them all.
# For each run on a GPU. There it is for networks and activations, and on the host for simulators.
RUN_BYTES = 400_000_000


class Placed(NamedTuple):
    group: Group
    gpu: str | None


@dataclass(frozen=True)
class Machine:
    memory: int
    gpus: Mapping[str, int]  # The memory of each, by its name in CUDA_VISIBLE_DEVICES.
    workers_per_gpu: int = 1

    def groups(self, jobs: list[Job]) -> list[Group]:
        """As few as fit, of even sizes, unless that would leave a GPU idle."""
        cohorts: dict[str, Group] = {}
        for job in jobs:
            cohorts.setdefault(job.cohort or job.name, []).append(job)
        sharing = sum(map(self.uses_gpu, cohorts.values()))
        least = -(-len(self.gpus) // max(1, sharing))
        groups = [
            group
            for cohort in cohorts.values()
            for group in divided(cohort, max(least, -(-len(cohort) // self._most_of(cohort[0]))))
        ]
        # Without a GPU each is alone, and must keep its place in the queue.
        place = {job.name: index for index, job in enumerate(jobs)}
        return sorted(groups, key=lambda group: place[group[0].name])

    def uses_gpu(self, group: Group) -> bool:
        return bool(self.gpus) and (len(group) > 1 or group[0].wants_gpu)

    def host_bytes(self, group: Group) -> int:
        return PROCESS_BYTES + len(group) * RUN_BYTES if self.uses_gpu(group) else group[0].memory

    def place(self, group: Group, running: Sequence[Placed]) -> Placed | None:
        """None if it must wait. One that fits nowhere starts when it is alone, and says why."""
        host_bytes = sum(self.host_bytes(x) for x in (group, *(one.group for one in running)))
        if running and host_bytes > USABLE * self.memory:
            return None
        if not self.uses_gpu(group):
            return Placed(group, None)
        on = {gpu: [one.group for one in running if one.gpu == gpu] for gpu in self.gpus}
        left = {x: USABLE * self.gpus[x] - sum(map(_gpu_bytes, [*on[x], group])) for x in on}
        free = [gpu for gpu in on if len(on[gpu]) < self.workers_per_gpu and left[gpu] >= 0]
        if running and not free:
            return None
        return Placed(group, min(free or on, key=lambda gpu: (len(on[gpu]), -left[gpu])))

    def _most_of(self, job: Job) -> int:
        """So many fit on each GPU that has room for one."""
        each = job.replay_bytes + RUN_BYTES
        rooms = (int(USABLE * memory - PROCESS_BYTES) // each for memory in self.gpus.values())
        most = min((room for room in rooms if room > 0), default=1)
        on_host = int(USABLE * self.memory - PROCESS_BYTES) // RUN_BYTES
        return max(1, min(most, on_host, MOST_TOGETHER))


def divided(group: Group, parts: int) -> list[Group]:
    size, parts = len(group), min(parts, len(group))
    return [group[size * part // parts : size * (part + 1) // parts] for part in range(parts)]


def overfilled(group: Group, failures: Sequence[str | None]) -> Group:
    """Those that ran out of the GPU's memory beside others, and may fit a smaller group."""
    pairs = zip(group, failures, strict=True)
    return [job for job, why in pairs if len(group) > 1 and "RESOURCE_EXHAUSTED" in (why or "")]


def _gpu_bytes(group: Group) -> int:
    return PROCESS_BYTES + len(group) * (group[0].replay_bytes + RUN_BYTES)
