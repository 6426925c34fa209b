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
from speechfleet.worker.audio.vad import VoiceActivity
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.diarize.clustering import find_speakers
from speechfleet.worker.models.diarize.naming import name_speakers
from speechfleet.worker.models.diarize.segmentation import WINDOW_SECONDS, Phrase
from speechfleet.worker.models.diarize.timeline import Span, WindowActivity, turns_of
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor

_WINDOW_FRAMES = WINDOW_SECONDS * RATE // FRAME
#: The voice model must be at least this sure of some frames, or a window is taken for silence.
_SPEECH_PROBABILITY, _SPEECH_FRAMES = 0.3, 3


@dataclass(frozen=True)
class View:
    window: Window
    progress: float
    warnings: Sequence[JobWarning]
    channel: int | None = None

    @property
    def has_speech(self) -> bool:
        return bool((self.window.probabilities > _SPEECH_PROBABILITY).sum() >= _SPEECH_FRAMES)


@dataclass(frozen=True)
class Seen(WindowActivity):
    warnings: list[JobWarning] = field(default_factory=list)
    #: From zero, if the channels are split.
    channel: int | None = None


class DiarizeProcessor(AudioProcessor[View, Seen]):
    value_type = Seen

    def __init__(self, model: str, same_speaker: float, same_voice: float, cover: int) -> None:
        """`cover` is the number of windows that each moment lies in."""
        self._model, self._cover = model, cover
        self._same_speaker, self._same_voice = same_speaker, same_voice
        self.voice = VoiceActivity()

    def prepare(
        self, request: DiarizeRequest, part: AudioPart, done: Sequence[Seen]
    ) -> Iterator[tuple[View, Piece | None]]:
        excerpt = part.excerpt
        channels: dict[int | None, Samples] = {None: excerpt.samples}
        if excerpt.samples.ndim > 1:
            channels = dict(distinct_channels(excerpt.samples))
        views = [
            (number, channel, window)
            for number, (channel, samples) in enumerate(channels.items())
            for window in self.windows(excerpt.start, samples)
        ]
        whole = part.share(excerpt.end)
        for at, (number, channel, window) in enumerate(views[len(done) :], len(done) + 1):
            progress = (number * whole + part.share(window.end)) / len(channels)
            view = View(window, progress, excerpt.warnings if at == len(views) else [], channel)
            yield view, Piece(window) if view.has_speech else None

    def complete(self, item: View, answer: list[Phrase] | None) -> Output[Seen]:
        seen = Seen(item.window.start, item.window.end, answer or [], list(item.warnings), item.channel)
        return Output(seen, item.progress)

    def finalize(self, request: DiarizeRequest, part: AudioPart, values: Sequence[Seen]) -> Diarization:
        least, most = request.speaker_range
        warnings, turns = [warning for each in values for warning in each.warnings], []
        if values[0].channel is not None:
            names = self._name_channels(values, _voice_prints(part))
            return FoundSpeakers(
                model=self._model, duration=round(values[-1].end, 3), turns=[], channels=names
            )
        if any(each.phrases for each in values):
            speakers = find_speakers(
                [each.phrases for each in values], self._same_speaker, least, most, self._cover
            )
            spans = turns_of(values, speakers)
            names = name_speakers(spans, speakers, _voice_prints(part), self._same_voice)
            turns = [Turn(start=start, end=end, speaker=names[speaker]) for start, end, speaker in spans]
        if (count := len({turn.speaker for turn in turns})) < least and least > 1:
            message = f"At least {least} speakers were asked for, and the speech has room for only {count}."
            warnings.append(JobWarning(code="too_few_speakers", message=message))
        return Diarization(
            model=self._model, duration=round(values[-1].end, 3), turns=turns, warnings=warnings
        )

    def _name_channels(self, values: Sequence[Seen], prints: dict[str, Arrays]) -> dict[int, str]:
        """Each channel goes by whoever speaks most on it, since it may also have an echo of the other side."""
        centroids: dict[int, Samples] = {}
        spans: list[Span] = []
        for channel in sorted({each.channel or 0 for each in values if each.phrases}):
            own = [each for each in values if each.channel == channel]
            found = find_speakers(
                [each.phrases for each in own], self._same_speaker, 1, MAX_SPEAKERS, self._cover
            )
            seconds: Counter[int] = Counter()
            for start, end, speaker in turns_of(own, found):
                seconds[speaker] += round(1000 * (end - start))
            for speaker, milliseconds in seconds.most_common(1):
                centroids[channel] = found[speaker]
                spans.append((0, milliseconds / 1000, channel))
        names = name_speakers(spans, centroids, prints, self._same_voice)
        return {channel: name for channel, name in names.items() if name in prints}

    def windows(self, start: float, samples: Samples) -> list[Window]:
        """They overlap evenly, and the last ends with the sound."""
        whole = Window(start, samples, self.voice.probabilities(samples))
        spare = max(0, len(whole.probabilities) - _WINDOW_FRAMES)
        firsts = (
            np.linspace(0, spare, 1 + math.ceil(self._cover * spare / _WINDOW_FRAMES)).round().astype(int)
        )
        return [whole.frames(first, first + _WINDOW_FRAMES) for first in firsts.tolist()]


def _voice_prints(part: AudioPart) -> dict[str, Arrays]:
    prints = part.run_model([Piece(voice) for voice in part.voices])
    return {voice.name: own for voice, own in zip(part.voices, prints, strict=True)}
