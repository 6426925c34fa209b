"""Endpointing: cutting live audio into turns by the VAD's output, and each turn into utterances that become jobs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from speechfleet.gateway.live import pcm
from speechfleet.gateway.live.pcm import SAMPLE_BYTES
from speechfleet.gateway.live.vad import FRAME_SECONDS

MAX_PAUSE_MS = 10_000
#: Speech of fewer 32 ms frames than this is treated as a click, and ignored.
_MIN_SPEECH_FRAMES = 3
#: An utterance keeps this many frames of trailing silence. Its transcript is requested as soon as they have passed, so
#: that it may be ready by the time the pause ends the turn.
_TRAILING_SILENCE_FRAMES = 3
#: A pause of this length ends a long utterance, though not its turn.
_SHORT_PAUSE_FRAMES = 8
_PARTIAL_INTERVAL_FRAMES = 31
#: An utterance that reaches its maximum length is cut within this last fraction of it. No partial transcript covers
#: that fraction, or the words after the cut would be sent again with the next utterance.
_FORCED_CUT_SHARE = 0.25
_MAX_SILENCE_RMS = 30
#: Once speech has begun, it lasts until its probability falls below this share of the threshold.
_HYSTERESIS = 0.4


@dataclass(frozen=True)
class TurnRules:
    #: The silence that ends a turn. With None there is no turn detection, and only a commit ends a turn.
    pause_seconds: float | None
    #: The VAD's probability from which a frame counts as speech.
    threshold: float = 0.5
    #: The audio that is kept before the start of speech.
    preroll_seconds: float = 0.5
    #: An utterance of this length ends at the next short pause.
    soft_max_seconds: float = 15
    #: An utterance of this length is cut at once, where speech is least likely.
    hard_max_seconds: float = 25


@dataclass(frozen=True)
class LiveUtterance:
    turn: int
    audio: bytes
    #: Where the audio begins, in seconds of the stream.
    start: float
    #: Where the speech ends, in seconds of the stream. The audio may go on a little longer.
    end: float
    audio_seconds: float
    is_final: bool
    #: Whether a partial utterance ends in a pause. If speech doesn't resume, the final utterance then has the same
    #: audio, and can reuse the partial's transcript.
    ends_in_pause: bool
    #: Whether a final utterance's turn ends with it. A turn may also end after a cut, with no further utterance.
    ends_turn: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class TurnStarted:
    turn: int
    #: Where the turn's audio begins, with its pre-roll, and where its speech does.
    at_seconds: float
    speech_seconds: float


@dataclass(frozen=True)
class TurnEnded:
    turn: int
    at_seconds: float
    #: False if a commit ended the turn before the VAD found any speech in it.
    had_speech: bool


EndpointEvent = LiveUtterance | TurnStarted | TurnEnded


class Endpointer:
    """`split` cuts audio into frames, which come back to `add` with the VAD's output."""

    def __init__(self, sample_rate: int, rules: TurnRules) -> None:
        self.rules = rules
        self.turn = 0
        self._sample_rate = sample_rate
        self._turn_has_speech = False
        #: The bytes that don't yet fill a frame.
        self._remainder = bytearray()
        #: The buffer: the frames that no final utterance has taken yet, and their probabilities of speech.
        self._frames: list[bytes] = []
        self._probabilities: list[float] = []
        self._buffer_start_seconds = 0.0
        self._speech_frames = 0
        self._frames_since_onset = 0
        self._frames_since_speech = 0
        self._frames_since_partial = 0

    @property
    def is_empty(self) -> bool:
        return not (self._turn_has_speech or self._frames or self._remainder)

    @property
    def is_mid_word(self) -> bool:
        return self._turn_has_speech and self._frames_since_speech < _TRAILING_SILENCE_FRAMES

    def split(self, audio: bytes) -> list[bytes]:
        """The frames that this audio completes."""
        self._remainder += audio
        frames = []
        frame_bytes = SAMPLE_BYTES * round(self._sample_rate * FRAME_SECONDS)
        while len(self._remainder) >= frame_bytes:
            frames.append(bytes(self._remainder[:frame_bytes]))
            del self._remainder[:frame_bytes]
        return frames

    def add(self, frames: Sequence[bytes], probabilities: Sequence[float]) -> Iterator[EndpointEvent]:
        """Take the next frames, with the probability that each is speech."""
        for frame, probability in zip(frames, probabilities, strict=True):
            self._classify(frame, probability)
            yield from self._after_frame()

    def flush(self) -> Iterator[EndpointEvent]:
        """End the turn as a pause would, if speech has begun one."""
        if self._turn_has_speech:
            yield from self._end_turn(self._trimmed_length if self._speech_frames else 0)

    def commit(self) -> Iterator[EndpointEvent]:
        """End the turn with all the buffered audio, in which the recogniser may find speech that the VAD missed."""
        self._buffer_remainder()
        yield from self._end_turn(len(self._frames))

    def clear(self) -> TurnEnded:
        """End the turn, and discard the buffered audio."""
        self._buffer_remainder()
        self._drop(len(self._frames))
        return self._next_turn()

    def change_sample_rate(self, sample_rate: int) -> Iterator[EndpointEvent]:
        if sample_rate == self._sample_rate:
            return
        if self._turn_has_speech:
            yield from self.commit()
        self.clear()
        self._sample_rate = sample_rate

    @property
    def _trimmed_length(self) -> int:
        """The number of buffered frames, without the trailing silence beyond what an utterance keeps."""
        return len(self._frames) - max(0, self._frames_since_speech - _TRAILING_SILENCE_FRAMES)

    def _after_frame(self) -> Iterator[EndpointEvent]:
        rules = self.rules
        has_speech = self._speech_frames >= _MIN_SPEECH_FRAMES
        if has_speech and not self._turn_has_speech:
            self._turn_has_speech = True
            onset = max(0, len(self._frames) - self._frames_since_onset)
            yield TurnStarted(self.turn, self._stream_time(0), self._stream_time(onset))
        pause_frames = math.inf if rules.pause_seconds is None else rules.pause_seconds / FRAME_SECONDS
        if self._turn_has_speech and self._frames_since_speech >= max(_TRAILING_SILENCE_FRAMES, pause_frames):
            yield from self.flush()
        elif has_speech:
            yield from self._during_speech()
        elif not self._speech_frames:
            yield from self._before_speech()

    def _classify(self, frame: bytes, probability: float) -> None:
        """Buffer a frame, and update the counts of speech and silence."""
        self._frames.append(frame)
        self._probabilities.append(probability)
        threshold = self.rules.threshold
        if self._speech_frames >= _MIN_SPEECH_FRAMES and not self._frames_since_speech:
            threshold *= _HYSTERESIS
        if probability >= threshold:
            self._speech_frames += 1
            self._frames_since_speech = 0
        else:
            self._frames_since_speech += 1
        was_click = (
            self._speech_frames < _MIN_SPEECH_FRAMES and self._frames_since_speech >= _SHORT_PAUSE_FRAMES
        )
        if was_click:
            self._speech_frames = 0
        self._frames_since_onset = self._frames_since_onset + 1 if self._speech_frames else 0

    def _before_speech(self) -> Iterator[LiveUtterance]:
        """Keep the buffer within the pre-roll while the VAD finds no speech."""
        excess = len(self._frames) - round(self.rules.preroll_seconds / FRAME_SECONDS)
        if excess <= 0:
            return
        if self.rules.pause_seconds is not None:
            self._drop(excess)
            return
        # Without turn detection, any audio that is not near-silent is transcribed, since a recogniser understands
        # whispered speech that the VAD misses.
        levels = [pcm.rms(frame, SAMPLE_BYTES) for frame in self._frames]
        last_quarter = range(3 * len(levels) // 4, len(levels))
        quietest = min(last_quarter, key=levels.__getitem__)
        if max(levels[:quietest]) > _MAX_SILENCE_RMS:
            yield self._utterance(quietest, is_final=True)
        self._drop(quietest)

    def _during_speech(self) -> Iterator[LiveUtterance]:
        rules = self.rules
        seconds = self._frames_since_onset * FRAME_SECONDS
        self._frames_since_partial += 1
        if seconds >= rules.soft_max_seconds and self._frames_since_speech >= _SHORT_PAUSE_FRAMES:
            yield self._cut(self._trimmed_length)
        elif seconds >= rules.hard_max_seconds:
            yield self._cut(self._forced_cut_point())
        elif seconds < (1 - _FORCED_CUT_SHARE) * rules.hard_max_seconds and self._is_partial_due():
            self._frames_since_partial = 0
            yield self._utterance(len(self._frames), is_final=False)

    def _is_partial_due(self) -> bool:
        if self._frames_since_speech == 0:
            return self._frames_since_partial >= _PARTIAL_INTERVAL_FRAMES
        # A pause that has just begun may end the turn, so the transcript is requested ahead of time.
        return self._frames_since_speech == _TRAILING_SILENCE_FRAMES and self.rules.pause_seconds is not None

    def _forced_cut_point(self) -> int:
        """The frame near the buffer's end where speech is least likely, over both a narrow and a wide neighbourhood."""
        cumulative = [0, *itertools.accumulate(self._probabilities)]

        def speech_around(index: int) -> float:
            radii = (1, _SHORT_PAUSE_FRAMES)
            return sum((cumulative[index + radius] - cumulative[index - radius]) / radius for radius in radii)

        first = len(self._frames) - int(_FORCED_CUT_SHARE * self._frames_since_onset)
        return min(range(first, len(self._frames) - _SHORT_PAUSE_FRAMES), key=speech_around)

    def _end_turn(self, frame_count: int) -> Iterator[EndpointEvent]:
        if frame_count:
            yield replace(self._cut(frame_count), ends_turn=True)
        yield self._next_turn()

    def _next_turn(self) -> TurnEnded:
        ended = TurnEnded(self.turn, self._stream_time(len(self._frames)), self._turn_has_speech)
        self.turn += 1
        self._turn_has_speech = False
        self._speech_frames = 0
        self._frames_since_onset = 0
        self._frames_since_partial = 0
        return ended

    def _utterance(self, frame_count: int, *, is_final: bool) -> LiveUtterance:
        speech_end = frame_count
        if self._speech_frames:
            speech_end = min(frame_count, len(self._frames) - self._frames_since_speech)
        return LiveUtterance(
            turn=self.turn,
            audio=b"".join(self._frames[:frame_count]),
            start=self._stream_time(0),
            end=self._stream_time(speech_end),
            audio_seconds=self._duration(frame_count),
            is_final=is_final,
            ends_in_pause=self._frames_since_speech >= _TRAILING_SILENCE_FRAMES,
        )

    def _cut(self, frame_count: int) -> LiveUtterance:
        """Take the buffer's first frames as a final utterance. The frames after them begin the next utterance."""
        utterance = self._utterance(frame_count, is_final=True)
        self._drop(frame_count)
        self._speech_frames = max(0, len(self._frames) - self._frames_since_speech)
        self._frames_since_onset = len(self._frames) if self._speech_frames else 0
        self._frames_since_partial = 0
        return utterance

    def _buffer_remainder(self) -> None:
        """Buffer the whole samples that don't fill a frame, as one short frame of silence."""
        whole_bytes = len(self._remainder) // SAMPLE_BYTES * SAMPLE_BYTES
        if whole_bytes:
            self._frames.append(bytes(self._remainder[:whole_bytes]))
            self._probabilities.append(0)
            self._frames_since_speech += 1
        self._remainder.clear()

    def _drop(self, frame_count: int) -> None:
        self._buffer_start_seconds += self._duration(frame_count)
        del self._frames[:frame_count]
        del self._probabilities[:frame_count]

    def _stream_time(self, frame_index: int) -> float:
        return round(self._buffer_start_seconds + self._duration(frame_index), 3)

    def _duration(self, frame_count: int) -> float:
        return sum(map(len, self._frames[:frame_count])) / SAMPLE_BYTES / self._sample_rate
