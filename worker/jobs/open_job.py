"""What a runner keeps of a job while it runs its parts: the checked request, and the open input."""

from collections.abc import Callable, Sequence
from typing import Any

from speechfleet.contract.results import Result
from speechfleet.contract.settings import Settings
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import JobPlan
from speechfleet.worker.models.base import AnyProcessor


class OpenJob:
    """A job with no input but its request, such as a function's call. Those with an input extend it."""

    #: The job's part count, estimated from its audio's header or its text's length. `open` sets it.
    expected_parts = 1
    #: Whether a client may play the outputs as they come. If so, even a short job streams them before its commit.
    has_listener = False

    def __init__(self, plan: JobPlan, settings: Settings, redis: Redis) -> None:
        self.plan, self._settings, self._redis = plan, settings, redis

    @property
    def is_shareable(self) -> bool:
        """Whether another runner could start one of the job's parts cheaply."""
        return True

    def open(self, part: Part) -> Callable[[AnyProcessor], Any]:
        """Open the input, and check all that needs no model.

        Returns a function to call once the unit is loaded, which reads the part's input for the unit's processor.
        """
        return lambda _: None

    def encrypt(self, values: list[Any]) -> list[Any]:
        """Encrypt a part's output values for saving in Redis, if the job redacts. Otherwise return them unchanged."""
        return values

    def decrypt(self, saved: Sequence[Any]) -> Sequence[Any]:
        return saved

    def with_files(self, part: Part, result: Result) -> Result:
        """Write the files that are made from the finished result, and name them in it."""
        return result

    def release_input(self, part: Part) -> None:
        """Free the input that was cached for this part."""

    def abandon(self) -> None:
        """Stop whatever still reads the input, since the job has its outcome."""

    def close(self) -> None:
        """Close the input. `OpenJobs` calls this once no thread uses the job."""
