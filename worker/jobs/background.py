"""Building the results that need only storage, such as a book's joined audio, while the worker runs other jobs."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from speechfleet.contract.results import Result
from speechfleet.store.jobs.leases import Claim, Leases
from speechfleet.worker.jobs.outcomes import Outcomes
from speechfleet.worker.jobs.retry_policy import retry_later
from speechfleet.worker.runner.work import Work


class Background:
    """A job keeps its lease meanwhile, so after a crash another worker builds the result."""

    def __init__(self, leases: Leases, outcomes: Outcomes) -> None:
        self._leases, self._outcomes = leases, outcomes
        #: By their leases' tokens.
        self._threads: dict[str, threading.Thread] = {}

    def finish(self, claim: Claim, work: Work, build: Callable[[], Result], files: ExitStack) -> None:
        """Build the job's result, close its `files`, and commit."""
        thread = threading.Thread(target=self._finish, args=(claim, work, build, files), daemon=True)
        self._threads[claim.lease.token] = thread
        thread.start()

    def tokens(self) -> set[str]:
        return set(self._threads.copy())

    def wait(self) -> None:
        for thread in self._threads.copy().values():
            thread.join()
        self._outcomes.flush()

    def _finish(self, claim: Claim, work: Work, build: Callable[[], Result], files: ExitStack) -> None:
        started = time.monotonic()
        try:
            with files:
                outcome: Result | Exception = build()
        except Exception as error:
            outcome = error
        work.spent.finalize += time.monotonic() - started
        try:
            if work.next_unit and isinstance(outcome, Result):
                if (refusal := self._outcomes.pass_on(claim, work, outcome)) is None:
                    return
                outcome = refusal
            if not (isinstance(outcome, Exception) and retry_later(self._leases, claim, outcome, work)):
                self._outcomes.end(claim, outcome, work.spent, work.device_seconds)
        finally:
            del self._threads[claim.lease.token]
