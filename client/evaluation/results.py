"""What an evaluation finds for each file, and its summary for a unit."""

import heapq
import math
from collections.abc import Sequence

from pydantic import BaseModel, computed_field

from speechfleet.client.evaluation.scoring import Score, error_rate
from speechfleet.contract.status import JobError

_WORST_FILES = 5


class FileScore(Score):
    """A failed file is scored as an empty transcript, so that a unit gains nothing by failing on hard ones."""

    row: int | None
    file: str
    error: JobError | None = None
    model: str = ""
    audio_seconds: float = 0
    #: The job's share of its workers' time. None if the job failed, or its record had expired before it was read.
    busy_seconds: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def wer(self) -> float:
        return round(error_rate([self]), 2)


class UnitEvaluation(BaseModel):
    unit: str
    #: The unit's model. There are several if it was changed, or differs between workers.
    model: str
    #: The word error rate, in percent.
    wer: float
    #: The rate of one worker, or None if no job was timed.
    audio_seconds_per_second: float | None
    #: The workers that the hours per day need, if they were given.
    workers: int | None
    files: int
    #: The files that an earlier run had transcribed.
    done_before: int
    failed: int
    words: int
    errors: int
    audio_seconds: float
    worst: list[FileScore]


def summarise(
    unit: str, scores: Sequence[FileScore], done_before: int, hours_per_day: float | None
) -> UnitEvaluation:
    timed = [each for each in scores if each.busy_seconds is not None]
    busy_seconds = sum(each.busy_seconds or 0 for each in timed)
    rate = sum(each.audio_seconds for each in timed) / busy_seconds if busy_seconds else None
    flawed = [each for each in scores if each.errors and not each.error]
    return UnitEvaluation(
        unit=unit,
        model=", ".join(sorted({each.model for each in scores if each.model})),
        wer=round(error_rate(scores), 2),
        audio_seconds_per_second=rate and round(rate, 3),
        workers=math.ceil(hours_per_day / (24 * rate)) if hours_per_day and rate else None,
        files=len(scores),
        done_before=done_before,
        failed=sum(each.error is not None for each in scores),
        words=sum(each.words for each in scores),
        errors=sum(each.errors for each in scores),
        audio_seconds=round(sum(each.audio_seconds for each in scores), 3),
        worst=heapq.nlargest(_WORST_FILES, flawed, key=lambda each: (each.wer, each.errors)),
    )
