"""A child process that is restarted when it exits, and that can't outlive its parent."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
HAS_DEATH_SIGNAL = sys.platform == "linux"
#: Stands in for Linux's parent-death signal on other systems. This shell joins the child's process group, and kills the
#: group when its stdin closes, which happens when the parent dies.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")
#: A process is no longer restarted after `_MAX_EARLY_EXITS` exits in a row, each within this time of its start.
_EARLY_EXIT_SECONDS = 10
_MAX_EARLY_EXITS = 3


class StartFailure(Exception):
    pass


class SupervisedProcess:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        *,
        prestarted: bool = False,
    ) -> None:
        """A `prestarted` worker does its imports and then blocks on its stdin, until `release` closes that."""
        self.name = name
        self._command = command
        self._variables = dict(variables or {})
        self._pass_fds = pass_fds
        self._early_exits = 0
        self._guard: subprocess.Popen[bytes] | None = None
        self._start(subprocess.PIPE if prestarted else subprocess.DEVNULL)

    def release(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()

    def restart_if_exited(self) -> None:
        status = self._process.poll()
        if status is None:
            return
        self._kill_group()
        is_early = time.monotonic() < self._started_at + _EARLY_EXIT_SECONDS
        self._early_exits = self._early_exits + 1 if is_early else 0
        if self._early_exits >= _MAX_EARLY_EXITS:
            raise StartFailure(f"{self.name} keeps ending, with status {status}")
        logger.warning("%s ended with status %s, and starts again", self.name, status)
        self._start(subprocess.DEVNULL)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def terminate(self) -> None:
        self._process.terminate()

    def wait_or_kill(self, deadline: float) -> None:
        """Wait until `deadline` for the process to exit, then kill its whole process group."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._kill_group()
        self._process.wait()

    def _start(self, stdin: int) -> None:
        self._started_at = time.monotonic()
        try:
            self._process = subprocess.Popen(
                self._command,
                stdin=stdin,
                env=os.environ | self._variables,
                pass_fds=self._pass_fds,
                process_group=0,
                preexec_fn=_die_with_parent if HAS_DEATH_SIGNAL else None,
            )
            if not HAS_DEATH_SIGNAL:
                self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=self._process.pid)
        except OSError as error:
            raise StartFailure(f"{self.name} can't start: {error}") from error

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        if guard := self._guard:
            self._guard = None
            guard.communicate()


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
