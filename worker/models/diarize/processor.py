"""The `diarize` kind's processor. Parts only segment and embed, and clustering runs once over all of them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from speechfleet.contract.limits import MAX_SPEAKERS
from speechfleet.contract.requests import DiarizeRequest
from speechfleet.contract.results import Diarization, JobWarning, Turn
from speechfleet.worker.audio.decoding.mixdown import distinct_channels
from speechfleet.worker.audio.samples import FRAME, RATE, Samples
from speechfleet.worker.audio.speaker import Arrays, FoundSpeakers
from speechfleet.worker.audio.vad import SileroVad
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.diarize.clustering import find_speakers
from speechfleet.worker.models.diarize.naming import name_speakers
from speechfleet.worker.models.diarize.segmentation import WINDOW_SECONDS, SpeakerPhrase
from speechfleet.worker.models.diarize.timeline import SpeakerSpan, WindowActivity, find_turns
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor

_WINDOW_FRAMES = WINDOW_SECONDS * RATE // FRAME
#: A window is skipped as silence unless the VAD gives enough of its frames more than this probability of speech.
_SPEECH_PROBABILITY = 0.3
_MIN_SPEECH_FRAMES = 3


@dataclass(frozen=True)
class ChannelWindow:
    window: Window
    progress: float
    warnings: Sequence[JobWarning]
    channel: int | None = None

    @property
    def has_speech(self) -> bool:
        return bool((self.window.probabilities > _SPEECH_PROBABILITY).sum() >= _MIN_SPEECH_FRAMES)


@dataclass(frozen=True)
class DiarizedWindow(WindowActivity):
    warnings: list[JobWarning] = field(default_factory=list)
    #: The channel's index from zero, or None if the channels were mixed down.
    channel: int | None = None


class DiarizeProcessor(AudioProcessor[ChannelWindow, DiarizedWindow]):
    value_type = DiarizedWindow

    def __init__(self, model: str, same_speaker: float, same_voice: float, coverage: int) -> None:
        """`coverage` is the number of windows that each moment lies in."""
        self._model = model
        self._coverage = coverage
        self._same_speaker = same_speaker
        self._same_voice = same_voice
        self.vad = SileroVad()

    def prepare(
        self, request: DiarizeRequest, part: AudioPart, done: Sequence[DiarizedWindow]
    ) -> Iterator[tuple[ChannelWindow, Piece | None]]:
        decoded = part.decoded
        channels: dict[int | None, Samples] = {None: decoded.samples}
        if decoded.samples.ndim > 1:
            channels = dict(distinct_channels(decoded.samples))
        windows = [
            (number, channel, window)
            for number, (channel, samples) in enumerate(channels.items())
            for window in self.windows(decoded.start, samples)
        ]
        whole = part.progress_at(decoded.end)
        for at, (number, channel, window) in enumerate(windows[len(done) :], len(done) + 1):
            progress = (number * whole + part.progress_at(window.end)) / len(channels)
            item = ChannelWindow(window, progress, decoded.warnings if at == len(windows) else [], channel)
            yield item, Piece(window) if item.has_speech else None

    def complete(self, item: ChannelWindow, answer: list[SpeakerPhrase] | None) -> Output[DiarizedWindow]:
        value = DiarizedWindow(
            item.window.start, item.window.end, answer or [], list(item.warnings), item.channel
        )
        return Output(value, item.progress)

    def finalize(
        self, request: DiarizeRequest, part: AudioPart, values: Sequence[DiarizedWindow]
    ) -> Diarization:
        min_count, max_count = request.speaker_range
        duration = round(values[-1].end, 3)
        if values[0].channel is not None:
            names = self._name_channels(values, _voice_embeddings(part))
            return FoundSpeakers(model=self._model, duration=duration, turns=[], channels=names)
        warnings = [warning for each in values for warning in each.warnings]
        turns = []
        if any(each.phrases for each in values):
            speakers = find_speakers(
                [each.phrases for each in values], self._same_speaker, min_count, max_count, self._coverage
            )
            spans = find_turns(values, speakers)
            names = name_speakers(spans, speakers, _voice_embeddings(part), self._same_voice)
            turns = [Turn(start=start, end=end, speaker=names[speaker]) for start, end, speaker in spans]
        count = len({turn.speaker for turn in turns})
        if count < min_count and min_count > 1:
            message = (
                f"At least {min_count} speakers were asked for, and there is only enough speech for {count}."
            )
            warnings.append(JobWarning(code="too_few_speakers", message=message))
        return Diarization(model=self._model, duration=duration, turns=turns, warnings=warnings)

    def _name_channels(
        self, values: Sequence[DiarizedWindow], embeddings: dict[str, Arrays]
    ) -> dict[int, str]:
        """Name each channel after whoever speaks most on it, since it may also carry an echo of the other side."""
        centroids: dict[int, Samples] = {}
        spans: list[SpeakerSpan] = []
        for channel in sorted({each.channel or 0 for each in values if each.phrases}):
            on_channel = [each for each in values if each.channel == channel]
            found = find_speakers(
                [each.phrases for each in on_channel], self._same_speaker, 1, MAX_SPEAKERS, self._coverage
            )
            totals: Counter[int] = Counter()
            for start, end, speaker in find_turns(on_channel, found):
                totals[speaker] += round(1000 * (end - start))
            for speaker, milliseconds in totals.most_common(1):
                centroids[channel] = found[speaker]
                spans.append((0, milliseconds / 1000, channel))
        names = name_speakers(spans, centroids, embeddings, self._same_voice)
        return {channel: name for channel, name in names.items() if name in embeddings}

    def windows(self, start: float, samples: Samples) -> list[Window]:
        """Cut audio into evenly overlapping windows, of which the last ends where the audio does."""
        whole = Window(start, samples, self.vad.probabilities(samples))
        spare = max(0, len(whole.probabilities) - _WINDOW_FRAMES)
        count = 1 + math.ceil(self._coverage * spare / _WINDOW_FRAMES)
        firsts = np.linspace(0, spare, count).round().astype(int)
        return [whole.frames(first, first + _WINDOW_FRAMES) for first in firsts.tolist()]


def _voice_embeddings(part: AudioPart) -> dict[str, Arrays]:
    embeddings = part.run_model([Piece(voice) for voice in part.voices])
    return {voice.name: embedding for voice, embedding in zip(part.voices, embeddings, strict=True)}
