"""How much host memory a GPU worker's host tier takes by default. It is pinned: never swapped."""

from pathlib import Path

import psutil

MOST_TIMES_DEVICE = 4
LIMIT_SHARE = 1 / 2
MACHINE_SHARE = 1 / 16
"""Without a limit of its own, a worker may be one of eight on its machine."""
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")


def host_tier_bytes(device_bytes: int) -> int:
    machine, limit = psutil.virtual_memory(), _cgroup_limit()
    if limit and limit < machine.total:
        share = LIMIT_SHARE * (limit - psutil.Process().memory_info().rss)
    else:
        share = MACHINE_SHARE * machine.total
    return max(
        int(min(share, LIMIT_SHARE * machine.available, MOST_TIMES_DEVICE * device_bytes)), 0
    )


def _cgroup_limit() -> int | None:
    """The lowest memory limit of this process's cgroup and those above it, in version 2 or 1."""
    own = Path(OWN_CGROUP.read_text().rpartition("::/")[2].strip())
    files = [CGROUPS / group / "memory.max" for group in (own, *own.parents)]
    files.append(CGROUPS / "memory" / "memory.limit_in_bytes")
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)
