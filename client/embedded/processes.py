"""A process that the supervisor keeps running, and that can't outlive it."""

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
#: Elsewhere a shell in the process's group waits for our end of its pipe to close, and then kills the group.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")
#: A process that ends this soon, this many times running, will never start.
_EARLY_SECONDS = 10
_MAX_EARLY_ENDS = 3


class StartFailure(Exception):
    pass


class Supervised:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        keep: Sequence[int] = (),
        *,
        held: bool = False,
    ) -> None:
        """A process that is `held` has a stdin that stays open until `release`."""
        self.name = name
        self._command = command
        self._variables = dict(variables or {})
        self._keep = keep
        self._early_ends = 0
        self._guard: subprocess.Popen[bytes] | None = None
        self._start(subprocess.PIPE if held else subprocess.DEVNULL)

    def release(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()

    def revive(self) -> None:
        """Start it again if it has ended."""
        if (status := self._process.poll()) is None:
            return
        self._kill_group()
        self._early_ends = self._early_ends + 1 if time.monotonic() < self._started + _EARLY_SECONDS else 0
        if self._early_ends >= _MAX_EARLY_ENDS:
            raise StartFailure(f"{self.name} keeps ending, with status {status}")
        logger.warning("%s ended with status %s, and starts again", self.name, status)
        self._start(subprocess.DEVNULL)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def end_by(self, deadline: float) -> None:
        """Wait for it until `deadline`, then kill it and whatever it started."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._kill_group()
        self._process.wait()

    def _start(self, stdin: int) -> None:
        self._started = time.monotonic()
        try:
            self._process = subprocess.Popen(
                self._command,
                stdin=stdin,
                env=os.environ | self._variables,
                pass_fds=self._keep,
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
