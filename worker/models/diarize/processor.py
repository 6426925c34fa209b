"""The `diarize` kind's processor. Parts only segment and embed, and clustering runs once over all of them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from speechfleet.contract.limits import MAX_SPEAKERS
from speechfleet.contract.requests import DiarizeRequest
from speechfleet.contract.results import Diarization, JobWarning, Turn
from speechfleet.worker.audio.decoding.mixdown import distinct_channels
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.speaker import Arrays, FoundSpeakers
from speechfleet.worker.audio.vad import SileroVad
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.diarize.clustering import find_speakers
from speechfleet.worker.models.diarize.naming import name_speakers
from speechfleet.worker.models.diarize.phrases import (
    WINDOW_FRAMES,
    EmbeddedPhrases,
    SpeakerPhrase,
    WindowGroup,
)
from speechfleet.worker.models.diarize.timeline import SpeakerSpan, WindowActivity, find_turns
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor

#: A piece has up to this many windows, so that a usual part is one piece.
_MAX_GROUP_WINDOWS = 16
#: A window is skipped as silence unless the VAD gives enough of its frames more than this probability of speech.
_SPEECH_PROBABILITY = 0.3
_MIN_SPEECH_FRAMES = 3


@dataclass(frozen=True)
class _GroupPhrases:
    """The phrases of neighbouring items' windows. The first item has the piece for all, and leaves its answer here."""

    #: The windows that have speech.
    windows: list[Window]
    by_start: dict[float, list[SpeakerPhrase]] = field(default_factory=dict)

    def keep(self, answer: EmbeddedPhrases) -> None:
        for window, phrases in zip(self.windows, answer.by_window(self.windows), strict=True):
            self.by_start[window.start] = phrases


@dataclass(frozen=True)
class ChannelWindow:
    window: Window
    progress: float
    warnings: Sequence[JobWarning]
    channel: int | None
    group: _GroupPhrases


@dataclass(frozen=True)
class DiarizedWindow(WindowActivity):
    warnings: list[JobWarning] = field(default_factory=list)
    #: The channel's index from zero, or None if the channels were mixed down.
    channel: int | None = None


class DiarizeProcessor(AudioProcessor[ChannelWindow, DiarizedWindow]):
    value_type = DiarizedWindow

    def __init__(self, model: str, same_speaker: float, same_voice: float, coverage: int, vad: Path) -> None:
        """`coverage` is the number of windows that each moment lies in. `vad` is the graph of Silero's VAD."""
        self._model = model
        self._coverage = coverage
        self._same_speaker = same_speaker
        self._same_voice = same_voice
        self.vad = SileroVad(vad)

    def prepare(
        self, request: DiarizeRequest, part: AudioPart, done: Sequence[DiarizedWindow]
    ) -> Iterator[tuple[ChannelWindow, Piece | None]]:
        decoded = part.decoded
        channels: dict[int | None, Samples] = {None: decoded.samples}
        if decoded.samples.ndim > 1:
            channels = dict(distinct_channels(decoded.samples))
        part_progress = part.progress_at(decoded.end)
        done_by_channel = Counter(each.channel for each in done)
        for number, (channel, samples) in enumerate(channels.items()):
            whole = self.scanned(decoded.start, samples)
            windows = self.windows(whole)[done_by_channel[channel] :]
            for window, group, piece in _in_groups(windows, whole):
                progress = (number * part_progress + part.progress_at(window.end)) / len(channels)
                is_last = window is windows[-1] and number == len(channels) - 1
                yield (
                    ChannelWindow(window, progress, decoded.warnings if is_last else [], channel, group),
                    piece,
                )

    def complete(self, item: ChannelWindow, answer: EmbeddedPhrases | None) -> Output[DiarizedWindow]:
        if answer is not None:
            item.group.keep(answer)
        window = item.window
        phrases = item.group.by_start.get(window.start, [])
        value = DiarizedWindow(window.start, window.end, phrases, list(item.warnings), item.channel)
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

    def scanned(self, start: float, samples: Samples) -> Window:
        return Window(start, samples, self.vad.probabilities(samples))

    def windows(self, whole: Window) -> list[Window]:
        """Cut audio into evenly overlapping windows, of which the last ends where the audio does."""
        spare = max(0, len(whole.probabilities) - WINDOW_FRAMES)
        count = 1 + math.ceil(self._coverage * spare / WINDOW_FRAMES)
        firsts = np.linspace(0, spare, count).round().astype(int)
        return [whole.frames(first, first + WINDOW_FRAMES) for first in firsts.tolist()]


def _in_groups(
    windows: Sequence[Window], whole: Window
) -> Iterator[tuple[Window, _GroupPhrases, Piece | None]]:
    """Yield each window with its group. The first of a group with speech also gets the group's piece."""
    for at in range(0, len(windows), _MAX_GROUP_WINDOWS):
        members = windows[at : at + _MAX_GROUP_WINDOWS]
        spoken = list(filter(_has_speech, members))
        group = _GroupPhrases(spoken)
        piece = Piece(WindowGroup.of(spoken, whole), len(spoken)) if spoken else None
        for window in members:
            yield window, group, piece if window is members[0] else None


def _has_speech(window: Window) -> bool:
    return bool((window.probabilities > _SPEECH_PROBABILITY).sum() >= _MIN_SPEECH_FRAMES)


def _voice_embeddings(part: AudioPart) -> dict[str, Arrays]:
    embeddings = part.run_model([Piece(voice) for voice in part.voices])
    return {voice.name: embedding for voice, embedding in zip(part.voices, embeddings, strict=True)}
