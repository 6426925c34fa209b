"""From any exception to the code and message that a job fails with."""

import logging
import traceback

from speechfleet.contract.errors import FleetError
from speechfleet.contract.status import JobError

logger = logging.getLogger(__name__)

_MAX_MESSAGE = 2_000
_ENGINES = frozenset({"av", "huggingface_hub", "numpy", "onnxruntime", "tokenizers", "torch", "transformers"})


def describe(error: BaseException) -> str:
    if isinstance(error, FleetError):
        return error.message
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError) and error.name in _ENGINES:
        return f"{text}. Install speechfleet with its `worker` extra."
    return text


def job_error(job_id: str, error: Exception) -> JobError:
    if not isinstance(error, FleetError):
        # Only where it happened: an exception's text may quote the job's input.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("Job %s raised %s at:\n%s", job_id, type(error).__name__, frames.rstrip())
        code = "out_of_memory" if isinstance(error, MemoryError) else "unit_failed"
        error = FleetError(code, describe(error))
    return JobError(code=error.code, message=error.message[:_MAX_MESSAGE])
