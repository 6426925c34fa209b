"""A command's connection to the fleet, and its progress display while it waits for jobs."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from speechfleet.cli.terminal import printable, say
from speechfleet.client import Fleet, Job
from speechfleet.client.embedded.membership import Role
from speechfleet.client.transports.base import Transport
from speechfleet.client.transports.direct import DirectTransport
from speechfleet.contract.errors import FleetError, FleetUnreachable, JobFailed, WaitTimeout
from speechfleet.contract.status import JobInfo

_REFRESH_SECONDS = 0.25
#: When stderr is not a terminal, progress is printed as a line this often.
_LINE_INTERVAL_SECONDS = 10


class Session(Fleet):
    """The `Fleet` of one command. `role` says what the command needs of an embedded fleet."""

    def __init__(self, role: Role = "jobs") -> None:
        self._role = role
        self._unfinished: dict[str, Job[Any]] = {}
        super().__init__()
        self._attachment = (
            self._transport.attachment if isinstance(self._transport, DirectTransport) else None
        )

    @property
    def transport(self) -> Transport:
        return self._transport

    @classmethod
    def for_jobs(cls, *, detach: bool) -> "Session":
        """A detached job needs a fleet that outlives the command, so no embedded fleet is started for one."""
        if not detach:
            return cls()
        refusal = FleetUnreachable(
            "unreachable",
            "Nothing would run a detached job. Start `speechfleet up`, or set redis_url or gateway_url.",
        )
        try:
            session = cls("guest")
        except FleetUnreachable:
            raise refusal from None
        if session._attachment and not session._attachment.lasting:
            session.close()
            raise refusal
        return session

    def cancel_on_exit(self, job: Job[Any]) -> None:
        """Cancel this job if the command ends first. The embedded fleet does so even after `kill -9`."""
        self._unfinished[job.id] = job
        if self._attachment:
            self._attachment.cancel_on_disconnect(job.id)

    def __exit__(self, *raised: object) -> None:
        if raised[0] is not FleetUnreachable:
            with suppress(FleetError):
                for job in self._unfinished.values():
                    job.cancel()
        self.close()

    @contextmanager
    def result_so_far(self, job: Job[Any], label: str, timeout: float | None = None) -> Iterator[Any]:
        """Wait for a job's result. If a step fails, the block gets what had finished, and then the error is raised."""
        try:
            result = self.wait(job, label, timeout)
        except JobFailed as error:
            if error.result:
                yield error.result
            raise
        yield result

    def wait(
        self, job: Job[Any], label: str, timeout: float | None = None, *, until_output: bool = False
    ) -> Any:
        """Wait for a job's result, with a progress bar on a terminal and occasional lines anywhere else.

        With `until_output`, returns None as soon as the job has output to stream.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with closing(_JobProgress(label)) as progress:
            while True:
                try:
                    result = job.result(min(_REFRESH_SECONDS, max(0, deadline - time.monotonic())))
                except WaitTimeout as timed_out:
                    is_outage = timed_out.__cause__ is not None
                else:
                    self._unfinished.pop(job.id, None)
                    return result
                try:
                    info = job.info()
                except FleetUnreachable:
                    if time.monotonic() >= deadline:
                        raise
                    if is_outage:
                        progress.show_outage(self._transport.peer)
                    continue
                if time.monotonic() >= deadline:
                    raise WaitTimeout(
                        "wait_timeout", f"Job {job.id} is still {info.state} after {timeout:g} s."
                    )
                if until_output and info.progress:
                    return None
                progress.show(info)


class _JobProgress:
    def __init__(self, label: str) -> None:
        # Rich is imported only now, so that its import time overlaps the job that has just been sent.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        self._label = label
        self._printed_at = time.monotonic()
        self._printed_activity: str | None = None
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(printable(label), total=None)
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()

    def show(self, info: JobInfo) -> None:
        activity, fraction = _activity_and_fraction(info)
        description = f"{self._label}: {activity}"
        self._bar.update(self._task, description=printable(description), total=1, completed=fraction or 0)
        now = time.monotonic()
        is_new = info.activity and not activity.startswith("loading") and activity != self._printed_activity
        is_due = fraction is not None and now > self._printed_at + _LINE_INTERVAL_SECONDS
        if self._bar.disable and (is_new or is_due):
            say(description if fraction is None else f"{description}, {fraction:.0%}")
            self._printed_at = now
            self._printed_activity = activity

    def show_outage(self, peer: str) -> None:
        activity = f"waiting for {peer} to come back"
        if activity != self._printed_activity:
            say(f"{self._label}: {activity}")
            self._printed_activity = activity


def _activity_and_fraction(info: JobInfo) -> tuple[str, float | None]:
    if info.activity:
        return info.activity, info.activity_progress
    if info.state == "running":
        return info.state, info.progress
    return info.state, None
