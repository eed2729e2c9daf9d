"""How many cores this process may really use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each control group that holds this process, in version 2 or version 1."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
                folder / "cpu.cfs_period_us"
            )
            if len(limit) == 2 and all(word.isdigit() for word in limit):
                yield int(limit[0]) / int(limit[1])


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def default_threads(root: Path = Path("/")) -> int:
    """The fast cores that affinity allows, or fewer under a container's quota."""
    cpus = allowed_cpus()
    capacities = [int(word) for cpu in cpus for word in _words(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity")]
    # On big.LITTLE, the slow cluster has about half the capacity of the others, or less.
    fast = sum(capacity > 0.6 * max(capacities) for capacity in capacities) or len(cpus)
    return max(1, min([fast, *map(math.floor, _quotas(root))]))
