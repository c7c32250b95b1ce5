"""Available memory under cgroup limits."""

from tasktap.schemas.limits import MIB
from tasktap.util.available_memory import get_available_memory_bytes


def test_get_available_memory_bytes_returns_minimum_of_host_and_ancestor_cgroups(tmp_path):
    contents_by_path = {
        "proc/meminfo": "MemAvailable: 1000000 kB",
        "proc/self/cgroup": "0::/pod/job",
        "sys/fs/cgroup/pod/job/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": 100 * MIB,
        "sys/fs/cgroup/pod/memory.current": 90 * MIB,
        "sys/fs/cgroup/pod/memory.stat": f"active_file {5 * MIB}\ninactive_file {20 * MIB}",
    }
    for relative_path, contents in contents_by_path.items():
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{contents}\n")
    assert get_available_memory_bytes(tmp_path) == 35 * MIB
