"""The memory that is available to this process, considering the host and its cgroup limits."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _CgroupLayout(NamedTuple):
    """The locations of the memory statistics in one version of cgroups."""

    controller: str  # The name in /proc/self/cgroup, and the subdirectory of /sys/fs/cgroup.
    limit_file: str
    usage_file: str
    stat_prefix: str  # The prefix of the hierarchical counters in `memory.stat`.


_CGROUP_V2 = _CgroupLayout(
    controller="", limit_file="memory.max", usage_file="memory.current", stat_prefix=""
)
_CGROUP_V1 = _CgroupLayout(
    controller="memory",
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    stat_prefix="total_",
)


def get_available_memory_bytes(root: Path = Path("/")) -> float:
    """Return the minimum available memory of the host and of this process's cgroup and its ancestors.

    Returns infinity if none is readable. `root` is the directory that contains `proc` and `sys`.
    """
    available_bytes = [math.inf]
    with contextlib.suppress(OSError, KeyError):
        available_bytes.append(1024 * _read_counters(root / "proc/meminfo")["MemAvailable:"])
    with contextlib.suppress(OSError):
        available_bytes.extend(_iterate_cgroup_available_bytes(root))
    return max(min(available_bytes), 0)


def _iterate_cgroup_available_bytes(root: Path) -> Iterator[int]:
    cgroup_lines = (root / "proc/self/cgroup").read_text().splitlines()
    path_by_controller = dict(line.split(":", 2)[1:] for line in cgroup_lines)
    for layout in (_CGROUP_V2, _CGROUP_V1):
        process_cgroup = Path(path_by_controller.get(layout.controller, "").lstrip("/"))
        for cgroup in (process_cgroup, *process_cgroup.parents):
            directory = root / "sys/fs/cgroup" / layout.controller / cgroup
            # The limit of an unlimited cgroup is "max", which raises ValueError.
            with contextlib.suppress(OSError, KeyError, ValueError):
                limit_bytes = int((directory / layout.limit_file).read_text())
                usage_bytes = int((directory / layout.usage_file).read_text())
                counters = _read_counters(directory / "memory.stat")
                # The usage includes the page cache, which the kernel can reclaim.
                cache_bytes = counters[f"{layout.stat_prefix}active_file"]
                cache_bytes += counters[f"{layout.stat_prefix}inactive_file"]
                yield limit_bytes - usage_bytes + cache_bytes


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
