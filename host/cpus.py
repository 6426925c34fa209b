"""How many threads this process may keep busy."""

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
    """Bound the libraries that size their pools from the host's cores. Call it before they are imported."""
    for variable in LIBRARY_THREADS:
        os.environ.setdefault(variable, str(threads))


def limit_heaps(threads: int) -> None:
    """glibc gives each thread a heap of its own, and each would grow to the most audio that its thread has held.

    Call it before any thread starts.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1 + threads // 4)


def _quotas(root: Path) -> Iterator[float]:
    """The quota of this process's control group and of each one above it, in either version of cgroups."""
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
