"""A command's connection to the fleet, and its progress display while it waits for jobs."""

import math
import sys
import time
from contextlib import suppress
from typing import Any

from speechfleet.cli.terminal import printable, say
from speechfleet.client import Fleet, Job
from speechfleet.client.embedded.membership import Role
from speechfleet.client.transports.base import Transport
from speechfleet.client.transports.direct import DirectTransport
from speechfleet.contract.errors import FleetError, FleetUnreachable, WaitTimeout
from speechfleet.contract.status import JobInfo

_REFRESH_SECONDS = 0.25
_LINE_SECONDS = 10


class Session(Fleet):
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

    def own(self, job: Job[Any]) -> None:
        """Cancel this job if the command ends first. The embedded fleet does so even after `kill -9`."""
        self._unfinished[job.id] = job
        if self._attachment:
            self._attachment.tie(job.id)

    def __exit__(self, *raised: object) -> None:
        if raised[0] is not FleetUnreachable:
            with suppress(FleetError):
                for job in self._unfinished.values():
                    job.cancel()
        self.close()

    def wait(
        self, job: Job[Any], label: str, timeout: float | None = None, *, until_begun: bool = False
    ) -> Any:
        """The job's result, with a progress bar on a terminal and a line now and then elsewhere.

        With `until_begun`, it gives None once there is something to stream.
        """
        # Only now, while the job is on its way.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        started = told = time.monotonic()
        deadline = math.inf if timeout is None else started + timeout
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
        bar = Progress(
            *columns,
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        row = bar.add_task(printable(label), total=None)
        activity = None
        with bar:
            while True:
                try:
                    result = job.result(min(_REFRESH_SECONDS, max(0, deadline - time.monotonic())))
                except WaitTimeout as waited:
                    outage = waited.__cause__
                else:
                    self._unfinished.pop(job.id, None)
                    return result
                try:
                    info, now = job.info(), time.monotonic()
                except FleetUnreachable:
                    if time.monotonic() >= deadline:
                        raise
                    if outage and activity != (away := f"waiting for {self._transport.peer} to come back"):
                        say(f"{label}: {(activity := away)}")
                    continue
                if now >= deadline:
                    raise WaitTimeout(
                        "wait_timeout", f"Job {job.id} is still {info.state} after {timeout:g} s."
                    )
                if until_begun and info.progress:
                    return None
                doing, share = _describe(info)
                bar.update(row, description=printable(f"{label}: {doing}"), total=1, completed=share or 0)
                is_news = info.activity and not doing.startswith("loading") and doing != activity
                if bar.disable and (is_news or (share is not None and now > told + _LINE_SECONDS)):
                    say(f"{label}: {doing}" + ("" if share is None else f", {share:.0%}"))
                    activity, told = doing, now


def _describe(info: JobInfo) -> tuple[str, float | None]:
    if info.activity:
        return info.activity, info.activity_progress
    return info.state, info.progress if info.state == "running" else None
