"""Raising a process's limit of open files, which starts at 256 on macOS."""

import resource
from contextlib import suppress


def allow_open_files(count: int) -> None:
    """Raise the soft limit to `count`, or as near to that as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = count if hard == resource.RLIM_INFINITY else min(hard, count)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
