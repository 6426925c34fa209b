"""Forced alignment with a CTC model. Parts only compute emissions, and `finalize` aligns the text to all of them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import CtcSettings
from speechfleet.contract.requests import AlignRequest
from speechfleet.contract.results import Transcript, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.thorough_vad import ThoroughVad
from speechfleet.worker.models.align.annotations import Annotation, find_annotations
from speechfleet.worker.models.align.emissions import Emissions, pack
from speechfleet.worker.models.align.mismatches import find_mismatches
from speechfleet.worker.models.align.search import WordFrames, align
from speechfleet.worker.models.align.spelling import Speller
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.items import AudioItem, ItemTranscript, audio_items
from speechfleet.worker.models.recognition.segments import sentence_segments

#: CTC marks each letter with a short spike, which leaves gaps in connected speech. Gaps shorter than this are closed.
_MAX_JOINED_GAP_SECONDS = 0.2
#: A word next to a pause is extended into it by this much, since CTC's spikes cover less than the whole word.
_START_MARGIN_SECONDS, _END_MARGIN_SECONDS = 0.06, 0.08
#: A shorter window is padded to this length, so that the model's convolutions have enough input.
MIN_SAMPLES = RATE // 10
#: An annotation counts as read aloud if its words have at least this mean confidence.
_MIN_SPOKEN_CONFIDENCE = 0.6
_MAX_ANNOTATION_SECONDS = 7


@dataclass(frozen=True)
class WindowEmissions(ItemTranscript):
    first_frame: int = 0
    #: The window's emissions, as `emissions.pack` encodes them. Empty for silence.
    packed: str = field(default="", repr=False)


#: A window to align, and the index of its first frame in the whole recording.
_WindowItem = tuple[AudioItem, int]


class CtcAlignProcessor(AudioProcessor[_WindowItem, WindowEmissions]):
    value_type = WindowEmissions

    def __init__(self, settings: CtcSettings, hop: int, vocabulary: dict[str, int], blank: int) -> None:
        """The model gives a frame for every `hop` samples."""
        self._settings = settings
        self._language = settings.language.partition("-")[0]
        self._hop = hop
        #: The tokens that spell no letter: CTC's blank, and any word separator.
        self._blanks = [blank, *(vocabulary[each] for each in "| " if each in vocabulary)]
        self._speller = Speller(vocabulary, self._blanks, self._language)
        self.vad = ThoroughVad()

    def prepare(
        self, request: AlignRequest, part: AudioPart, done: Sequence[WindowEmissions]
    ) -> Iterator[tuple[_WindowItem, Piece | None]]:
        if request.language not in (None, self._language):
            raise self._unsupported(repr(request.language))
        if part.number == 0 and not self._speller.covers(request.text):
            raise self._unsupported("the text's script")
        for audio_item in audio_items(part, done, self.vad, self._settings.window_seconds, []):
            window = audio_item.window
            if not window:
                yield (audio_item, 0), None
                continue
            # Start each window on a whole frame of the recording, so that all windows' frames line up.
            offset = round(window.start * RATE)
            first = math.ceil(offset / self._hop)
            samples = level(window.samples)[first * self._hop - offset :]
            samples = np.pad(samples, (0, max(0, MIN_SAMPLES - len(samples))))
            yield (audio_item, first), Piece(samples, audio_item.weight)

    def complete(self, item: _WindowItem, answer: Samples | None) -> Output[WindowEmissions]:
        audio_item, first = item
        packed = "" if answer is None else pack(answer)
        value = WindowEmissions(
            audio_item.until, warnings=list(audio_item.warnings), first_frame=first, packed=packed
        )
        return Output(value, audio_item.progress)

    def finalize(
        self, request: AlignRequest, part: AudioPart, values: Sequence[WindowEmissions]
    ) -> Transcript:
        text = request.text
        duration = round(values[-1].until, 3)
        frame_seconds = self._hop / RATE
        windows = ((each.first_frame, each.packed) for each in values if each.packed)
        emissions = Emissions.unpack(windows, math.ceil(values[-1].until / frame_seconds), self._blanks[0])
        spans = word_spans(text)
        spell = cache(self._speller)
        spellings = [spell(text[first:last]) for first, last in spans]
        spoken, frames, unspoken = self._align_spoken(spellings, find_annotations(text, spans), emissions)
        times = dict(zip(spoken, _word_times(frames, frame_seconds, duration), strict=True))
        times |= _annotation_times(unspoken, times, duration)
        confidences = {at: round(each.confidence, 3) for at, each in zip(spoken, frames, strict=True)}
        words = [
            Word(
                word=text[first:last], start=times[at][0], end=times[at][1], confidence=confidences.get(at, 0)
            )
            for at, (first, last) in enumerate(spans)
        ]
        letter_frames, letters = emissions.greedy_decode(self._blanks)
        mismatches = find_mismatches(
            [words[at] for at in spoken],
            [spellings[at] for at in spoken],
            frame_seconds * letter_frames,
            letters,
            self._language,
        )
        warnings = {each.model_dump_json(): each for value in values for each in value.warnings}.values()
        # An unspoken annotation starts a new segment. A speaker label stays with the words that follow it.
        breaks = {each.words.start for each in unspoken}
        breaks |= {each.words.stop for each in unspoken if not each.is_label}
        return Transcript(
            model=self._settings.model,
            text=" ".join(text.split()),
            language=self._language,
            duration=duration,
            segments=list(sentence_segments(text, spans, words, breaks)),
            warnings=[*warnings, *mismatches],
        )

    def _unsupported(self, what: str) -> FleetError:
        return FleetError(
            "unsupported_language",
            f"{self._settings.model} aligns the language {self._language!r}, and doesn't cover {what}. "
            "Use a ctc unit with a model of that language.",
        )

    def _align_spoken(
        self, spellings: Sequence[Sequence[int]], annotations: Sequence[Annotation], emissions: Emissions
    ) -> tuple[list[int], list[WordFrames], list[Annotation]]:
        """Align all words, and then again without the annotations that nobody reads aloud.

        Returns the indexes of the spoken words, their frames, and the unspoken annotations.
        """
        frames = list(align(spellings, emissions, self._blanks))
        unspoken = [
            each for each in annotations if not _is_spoken([frames[at] for at in each.words if spellings[at]])
        ]
        skipped = {at for each in unspoken for at in each.words}
        spoken = [at for at in range(len(spellings)) if at not in skipped]
        if not (unspoken and spoken):
            return list(range(len(spellings))), frames, []
        return spoken, list(align([spellings[at] for at in spoken], emissions, self._blanks)), unspoken


def _word_times(
    frames: Sequence[WordFrames], frame_seconds: float, duration: float
) -> list[tuple[float, float]]:
    edges = frame_seconds * np.array([(each.first, each.last) for each in frames], float)
    gaps = edges[1:, 0] - edges[:-1, 1]
    is_joined = gaps < _MAX_JOINED_GAP_SECONDS
    edges[:, 0] -= np.append(_START_MARGIN_SECONDS, np.where(is_joined, gaps / 2, _START_MARGIN_SECONDS))
    edges[:, 1] += np.append(np.where(is_joined, gaps / 2, _END_MARGIN_SECONDS), _END_MARGIN_SECONDS)
    ordered = np.maximum.accumulate(edges.clip(0, duration).round(3).reshape(-1))
    return [(start, end) for start, end in ordered.reshape(-1, 2).tolist()]


def _is_spoken(frames: Sequence[WordFrames]) -> bool:
    return bool(frames) and np.mean([each.confidence for each in frames]).item() >= _MIN_SPOKEN_CONFIDENCE


def _annotation_times(
    annotations: Sequence[Annotation], spoken: Mapping[int, tuple[float, float]], duration: float
) -> dict[int, tuple[float, float]]:
    """The times of annotations that nobody reads aloud, by word index.

    A note in brackets is spread over the pause that it lies in. A speaker label has zero length, at the next word.
    """
    times: dict[int, tuple[float, float]] = {}
    is_label = {at: each.is_label for each in annotations for at in each.words}
    for _, consecutive in itertools.groupby(enumerate(is_label), lambda each: each[1] - each[0]):
        indexes = [at for _, at in consecutive]
        start = spoken.get(indexes[0] - 1, (0, 0))[1]
        end = spoken.get(indexes[-1] + 1, (duration, 0))[0]
        timed = [at for at in indexes if not is_label[at]]
        edges = (
            np.linspace(start, min(end, start + _MAX_ANNOTATION_SECONDS), len(timed) + 1).round(3).tolist()
        )
        times.update(zip(timed, itertools.pairwise(edges), strict=True))
        for at in reversed(indexes):
            end = times.setdefault(at, (end, end))[0]
    return times
