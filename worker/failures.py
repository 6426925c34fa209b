"""From any exception to the code and message that a job fails with."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from speechfleet.contract.errors import FleetError
from speechfleet.contract.status import JobError
from speechfleet.worker.residency.faults import describe, is_out_of_memory

logger = logging.getLogger(__name__)

_MAX_MESSAGE = 2_000
_ENGINES = (
    "anyascii av huggingface_hub jinja2 kaldi_native_fbank num2words numpy onnxruntime rapidfuzz tokenizers torch "
    "transformers"
)
_EXTRAS = dict.fromkeys(_ENGINES.split(), "worker") | {"piper": "piper"}


@contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get(error.name or "")) is None:
            raise
        raise FleetError("load_failed", f"{error}. Install speechfleet with its `{extra}` extra.") from error


def job_error(job_id: str, error: Exception) -> JobError:
    if not isinstance(error, FleetError):
        # Only where it happened: an exception's text may quote the job's input.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("Job %s raised %s at:\n%s", job_id, type(error).__name__, frames.rstrip())
        error = FleetError("out_of_memory" if is_out_of_memory(error) else "unit_failed", describe(error))
    return JobError(code=error.code, message=error.message[:_MAX_MESSAGE])
