"""Which jobs can share this machine's memory and its GPU."""

from dataclasses import dataclass

from valuerl.studies.jobs import PROCESS_BYTES, Job

Group = list[Job]  # What one worker does at once: a job, or a cohort of seeds.
MOST_TOGETHER = 16


@dataclass(frozen=True)
class Machine:
    memory: int
    gpu_memory: int  # 0 without a GPU.
    gpu_workers: int

    def groups(self, jobs: list[Job]) -> list[Group]:
        cohorts: dict[str, Group] = {}
        for job in jobs:
            cohorts.setdefault(job.cohort or job.name, []).append(job)
        groups = []
        for seeds in cohorts.values():
            fitting = (self.gpu_memory - PROCESS_BYTES) // seeds[0].replay_bytes - 1
            size = min(max(1, fitting), MOST_TOGETHER)
            groups += [seeds[start : start + size] for start in range(0, len(seeds), size)]
        # Without a GPU each is alone, and must keep its place in the queue.
        place = {job.name: index for index, job in enumerate(jobs)}
        return sorted(groups, key=lambda group: place[group[0].name])

    def uses_gpu(self, group: Group) -> bool:
        return self.gpu_memory > 0 and (len(group) > 1 or group[0].wants_gpu)

    def holds(self, groups: list[Group]) -> bool:
        on_gpu = list(filter(self.uses_gpu, groups))
        return (
            sum(job.memory for group in groups for job in group) <= 0.95 * self.memory
            and len(on_gpu) <= self.gpu_workers
            and sum(map(_gpu_bytes, on_gpu)) <= self.gpu_memory
        )


def _gpu_bytes(group: Group) -> int:
    spare = len(group) > 1  # A checkpoint takes a copy of its run's replay off the axis.
    return PROCESS_BYTES + (len(group) + spare) * group[0].replay_bytes
