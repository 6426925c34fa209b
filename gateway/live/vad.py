"""The VAD of a live stream. The frames of all of a process's streams go through the model in batches."""

import asyncio
import bisect
import time
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from speechfleet.gateway.live import pcm
from speechfleet.gateway.live.pcm import SAMPLE_BYTES
from speechfleet.gateway.live.silero import FRAME_SAMPLES, Floats, Silero, new_state

FRAME_SECONDS = 0.032
_MODEL_FRAME_BYTES = SAMPLE_BYTES * FRAME_SAMPLES
#: The model misses quiet speech, so automatic gain raises the loudest recent frames to this level.
_TARGET_RMS = 3_000
_MAX_GAIN = 30
_GAIN_HISTORY_FRAMES = 150
#: The gain goes by the fourth loudest recent frame, so that a knock or a click doesn't lower it.
_PEAK_RANK = 4
#: Batches run at most this often, since a frame costs five times as much alone as in a batch of 16.
_BATCH_INTERVAL_SECONDS = 0.008
#: A batch of this size runs at once, which bounds its memory and how long it blocks the event loop.
_FULL_BATCH_BYTES = 256 * _MODEL_FRAME_BYTES


class LiveVad:
    def __init__(self) -> None:
        self._model_state = new_state()
        self._resampler_state: Any = None
        #: The levels of the recent frames, by age and by loudness.
        self._recent_levels = deque[int]()
        self._sorted_levels: list[int] = []

    async def probabilities(self, frames: Sequence[bytes]) -> list[float]:
        """The probability that each of the stream's next frames is speech. A frame is 32 ms, at any sample rate."""
        audio = b"".join(map(self._model_input, frames))
        return await _batcher(asyncio.get_running_loop()).submit(audio, self._model_state)

    def _model_input(self, frame: bytes) -> bytes:
        if len(frame) != _MODEL_FRAME_BYTES:
            # The resampler needs only the ratio of the two rates, which is the ratio of the frames' lengths.
            frame, self._resampler_state = pcm.ratecv(
                frame, SAMPLE_BYTES, 1, len(frame) // SAMPLE_BYTES, FRAME_SAMPLES, self._resampler_state
            )
        peak = self._update_peak(pcm.rms(frame, SAMPLE_BYTES))
        gain = min(_MAX_GAIN, _TARGET_RMS / (peak + 1))
        if gain > 1:
            frame = pcm.mul(frame, SAMPLE_BYTES, gain)
        return frame[:_MODEL_FRAME_BYTES].ljust(_MODEL_FRAME_BYTES, b"\0")

    def _update_peak(self, level: int) -> int:
        levels = self._sorted_levels
        if len(levels) == _GAIN_HISTORY_FRAMES:
            del levels[bisect.bisect_left(levels, self._recent_levels.popleft())]
        self._recent_levels.append(level)
        bisect.insort(levels, level)
        return levels[-min(_PEAK_RANK, len(levels))]


class _Request(NamedTuple):
    audio: bytes
    state: Floats
    answer: asyncio.Future[list[float]]


class _Batcher:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._model = Silero()
        self._waiting: list[_Request] = []
        self._waiting_bytes = 0
        self._timer: asyncio.Handle | None = None
        self._last_run_at = 0.0
        #: The streams of the last batch, by the ids of their states.
        self._last_streams: set[int] = set()

    def submit(self, audio: bytes, state: Floats) -> asyncio.Future[list[float]]:
        answer = self._loop.create_future()
        self._waiting.append(_Request(audio, state, answer))
        self._waiting_bytes += len(audio)
        if self._waiting_bytes >= _FULL_BATCH_BYTES:
            self._run()
        elif id(state) in self._last_streams:
            # A stream that is back so soon may be sending faster than real time, and waiting would throttle it.
            self._schedule(0)
        elif not self._timer:
            self._schedule(self._last_run_at + _BATCH_INTERVAL_SECONDS - time.monotonic())
        return answer

    def _schedule(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._run)

    def _run(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch = [request for request in self._waiting if not request.answer.cancelled()]
        self._timer, self._waiting, self._waiting_bytes = None, [], 0
        self._last_run_at = time.monotonic()
        self._last_streams = {id(request.state) for request in batch}
        if not batch:
            return
        audios, states, answers = zip(*batch, strict=True)
        try:
            found = self._model.probabilities(audios, states)
        except (
            Exception
        ) as error:  # Raised in a callback, the error would leave its sessions waiting for ever.
            for answer in answers:
                answer.set_exception(error)
        else:
            for answer, probabilities in zip(answers, found, strict=True):
                answer.set_result(probabilities)


@cache
def _batcher(loop: asyncio.AbstractEventLoop) -> _Batcher:
    return _Batcher(loop)
