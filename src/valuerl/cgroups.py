"""The memory limits that containers, Slurm and systemd set through Linux's control groups."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


class _Names(NamedTuple):
    limit: str
    usage: str
    file_cache: tuple[str, ...]  # Counted as usage, but given up before the limit is enforced.


_VERSION_1 = _Names(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _Names("memory.max", "memory.current", ("active_file", "inactive_file"))


def memory_left_in_cgroups() -> Iterator[int]:
    """The bytes left under the limit of this process's group, and of each group around it."""
    for line in _text_of(MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        names, group = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
        # Slurm limits a parent. A container may be told the host's path, and be mounted as the top.
        for folder in (MOUNT / controllers / each for each in (group, *group.parents)):
            if (limit := _text_of(folder / names.limit)).isdigit():
                stats = dict(map(str.split, _text_of(folder / "memory.stat").splitlines()))
                cached = sum(int(stats.get(name, 0)) for name in names.file_cache)
                yield max(0, int(limit) - int(_text_of(folder / names.usage) or 0) + cached)


def _text_of(file: Path) -> str:
    """Empty where the system has no such file, or hides it."""
    try:
        return file.read_text(encoding="utf-8", errors="surrogateescape").strip()
    except OSError:
        return ""
