"""The `diarize` kind's three steps. Parts only segment and embed, and clustering runs once over all of them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import DiarizeSettings
from speechfleet.contract.limits import MAX_SPEAKERS
from speechfleet.contract.requests import DiarizeRequest
from speechfleet.contract.results import Diarization, JobWarning, Turn
from speechfleet.worker.audio.mixdown import distinct_channels
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.reference import reference_speech
from speechfleet.worker.audio.samples import FRAME, RATE, Samples
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Arrays, FoundSpeakers, Speaker
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.units.base import LoadContext, Output, Unit
from speechfleet.worker.units.diarize.clustering import centre, find_speakers
from speechfleet.worker.units.diarize.embedding import embedder_weights, load_embedder
from speechfleet.worker.units.diarize.naming import name_speakers
from speechfleet.worker.units.diarize.segmentation import WINDOW_SECONDS, Segmenter
from speechfleet.worker.units.diarize.timeline import Span, WindowActivity, turns_of
from speechfleet.worker.units.hub import onnx_file

_WINDOW_FRAMES = WINDOW_SECONDS * RATE // FRAME
#: The voice model must be at least this sure of some frames, or a window is taken for silence.
_SPEECH_PROBABILITY, _SPEECH_FRAMES = 0.3, 3
_CARD_WINDOWS = 64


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


def fetch_models(settings: DiarizeSettings, context: LoadContext) -> None:
    onnx_file(settings.segmentation, context.announce)
    embedder_weights(settings.embedding, context)


class DiarizeUnit(Unit[DiarizeRequest, AudioPart, View, Seen]):
    value_type = Seen

    def __init__(self, settings: DiarizeSettings, context: LoadContext) -> None:
        self._model = f"{settings.segmentation} + {settings.embedding}"
        graph = onnx_file(settings.segmentation, context.announce)
        self._embed = load_embedder(settings.embedding, context)
        context.announce(f"loading {self._model}", None)
        self._segmenter, self._voice = Segmenter(graph, context), VoiceActivity()
        self._same_speaker = settings.same_speaker or self._embed.same_speaker
        self._same_voice = settings.same_voice or self._embed.same_voice
        # On the CPU, both models are recurrent or small, so a window for each core is faster than all cores on one.
        self._side_by_side = context.threads
        self.batch_size = min(32, 6 * context.threads) if context.device == "cpu" else _CARD_WINDOWS
        self._embed([np.zeros(RATE, np.float32)])

    def prepare(self, request: DiarizeRequest, part: AudioPart, done: Sequence[Seen]) -> Iterator[View]:
        excerpt = part.read(self._voice)
        channels: dict[int | None, Samples] = {None: excerpt.samples}
        if excerpt.samples.ndim > 1:
            channels = dict(distinct_channels(excerpt.samples))
        views = [
            (number, channel, window)
            for number, (channel, samples) in enumerate(channels.items())
            for window in self._windows(excerpt.start, samples)
        ]
        whole = part.share(excerpt, excerpt.end)
        for at, (number, channel, window) in enumerate(views[len(done) :], len(done) + 1):
            progress = (number * whole + part.share(excerpt, window.end)) / len(channels)
            yield View(window, progress, excerpt.warnings if at == len(views) else [], channel)

    def weight(self, piece: View) -> int:
        return int(piece.has_speech)

    def decode(self, pieces: Sequence[View]) -> list[Output[Seen]]:
        with ThreadPoolExecutor(self._side_by_side) as pool:
            spoken = [look.window for look in pieces if look.has_speech]
            found = iter(self._segmenter.phrases(spoken, self._embed, pool.map))
        return [
            Output(
                Seen(
                    look.window.start,
                    look.window.end,
                    next(found) if look.has_speech else [],
                    list(look.warnings),
                    look.channel,
                ),
                look.progress,
            )
            for look in pieces
        ]

    def finalize(self, request: DiarizeRequest, part: AudioPart, values: Sequence[Seen]) -> Diarization:
        least, most = request.speaker_range
        warnings, turns = [warning for each in values for warning in each.warnings], []
        if values[0].channel is not None:
            names = self._name_channels(values, part.voices)
            return FoundSpeakers(
                model=self._model, duration=round(values[-1].end, 3), turns=[], channels=names
            )
        if any(each.phrases for each in values):
            speakers = find_speakers(
                [each.phrases for each in values], self._same_speaker, least, most, self._embed.cover
            )
            spans = turns_of(values, speakers)
            names = name_speakers(spans, speakers, self._prints(part.voices), self._same_voice)
            turns = [Turn(start=start, end=end, speaker=names[speaker]) for start, end, speaker in spans]
        if (count := len({turn.speaker for turn in turns})) < least and least > 1:
            message = f"At least {least} speakers were asked for, and the speech has room for only {count}."
            warnings.append(JobWarning(code="too_few_speakers", message=message))
        return Diarization(
            model=self._model, duration=round(values[-1].end, 3), turns=turns, warnings=warnings
        )

    def _name_channels(self, values: Sequence[Seen], voices: Sequence[Speaker]) -> dict[int, str]:
        """Each channel goes by whoever speaks most on it, since it may also have an echo of the other side."""
        centroids: dict[int, Samples] = {}
        spans: list[Span] = []
        for channel in sorted({each.channel or 0 for each in values if each.phrases}):
            own = [each for each in values if each.channel == channel]
            found = find_speakers(
                [each.phrases for each in own], self._same_speaker, 1, MAX_SPEAKERS, self._embed.cover
            )
            seconds: Counter[int] = Counter()
            for start, end, speaker in turns_of(own, found):
                seconds[speaker] += round(1000 * (end - start))
            for speaker, milliseconds in seconds.most_common(1):
                centroids[channel] = found[speaker]
                spans.append((0, milliseconds / 1000, channel))
        names = name_speakers(spans, centroids, prints := self._prints(voices), self._same_voice)
        return {channel: name for channel, name in names.items() if name in prints}

    def _prints(self, voices: Sequence[Speaker]) -> dict[str, Arrays]:
        identity = f"{self._embed.identity}-{self._segmenter.identity}"
        return {voice.name: voice.derive(identity, self._extract) for voice in voices}

    def _extract(self, reference: Source) -> Arrays:
        """In the same way as a recording's speakers, so that the two compare."""
        windows = self._windows(0, reference_speech(reference, RATE))
        phrases = [each for own in self._segmenter.phrases(windows, self._embed) for each in own]
        if not phrases:
            raise FleetError(
                "bad_audio", "The diarizer hears nobody in a voice's reference. Add a clearer one."
            )
        # Windows overlap.
        share = (windows[-1].end - windows[0].start) / sum(each.seconds for each in windows)
        return {
            "embedding": centre(phrases),
            "seconds": np.array([share * sum(each.seconds for each in phrases)]),
        }

    def _windows(self, start: float, samples: Samples) -> list[Window]:
        """They overlap evenly, and the last ends with the sound."""
        whole = Window(start, samples, self._voice.probabilities(samples))
        spare = max(0, len(whole.probabilities) - _WINDOW_FRAMES)
        firsts = (
            np.linspace(0, spare, 1 + math.ceil(self._embed.cover * spare / _WINDOW_FRAMES))
            .round()
            .astype(int)
        )
        return [whole.frames(first, first + _WINDOW_FRAMES) for first in firsts.tolist()]
