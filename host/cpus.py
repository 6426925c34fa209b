"""How many cores this process may use, and keeping libraries' threads and heaps within that."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

LIBRARY_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_M_ARENA_MAX = -8


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that affinity and the container's CPU quota allow. Threads past the quota only get throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *(int(quota) for quota in _quotas(root))]))


def limit_libraries(threads: int) -> None:
    """Limit the threads of libraries that size their pools by the host's cores. Call this before importing them."""
    for variable in LIBRARY_THREADS:
        os.environ.setdefault(variable, str(threads))


def limit_heaps(threads: int) -> None:
    """Limit glibc's malloc arenas. By default each thread gets one, which stays as large as that thread's peak use.

    The limit must be set before any thread starts.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1 + threads // 4)


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quotas, in cores, of this process's cgroup and of each one above it. Both v1 and v2 are read."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        inside = Path(group.lstrip("/"))
        for folder in (mount / each for each in (inside, *inside.parents)):
            text = _read(folder / "cpu.max") or " ".join(
                _read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            )
            match text.split():
                case [quota, period] if quota.isdigit() and period.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
