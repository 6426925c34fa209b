"""Forced alignment with a CTC model.

Parts only compute emissions, and the text is aligned to all of them at the end.
"""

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
from speechfleet.worker.audio.whispering import WhisperingActivity
from speechfleet.worker.models.align.emissions import Emissions, pack
from speechfleet.worker.models.align.mismatches import find_mismatches
from speechfleet.worker.models.align.notes import Note, find_notes
from speechfleet.worker.models.align.search import Placed, align
from speechfleet.worker.models.align.spelling import Speller
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.recognizer import Passage, Stretch, stretches
from speechfleet.worker.models.recognition.segments import sentence_segments

#: A CTC model marks each letter with a short spike, so words seem apart where they run together.
_JOINED_SECONDS = 0.2
#: And before and after a pause, they seem shorter than they are.
_EARLY_SECONDS, _LATE_SECONDS = 0.06, 0.08
MIN_SAMPLES = RATE // 10
#: A label or a note is read aloud if its words are on average this sure.
_SAID_CONFIDENCE = 0.6
_MAX_NOTE_SECONDS = 7


@dataclass(frozen=True)
class Heard(Passage):
    first_frame: int = 0
    packed: str = field(default="", repr=False)


#: A stretch, and the number of its window's first frame.
Item = tuple[Stretch, int]


class CtcAlignProcessor(AudioProcessor[Item, Heard]):
    value_type = Heard

    def __init__(self, settings: CtcSettings, hop: int, vocabulary: dict[str, int], blank: int) -> None:
        """The model gives a frame for every `hop` samples."""
        self._settings, self._language, self._hop = settings, settings.language.partition("-")[0], hop
        self._silent = [blank, *(vocabulary[each] for each in "| " if each in vocabulary)]
        self._speller = Speller(vocabulary, self._silent, self._language)
        self.voice = WhisperingActivity()

    def prepare(
        self, request: AlignRequest, part: AudioPart, done: Sequence[Heard]
    ) -> Iterator[tuple[Item, Piece | None]]:
        if request.language not in (None, self._language) or not (
            part.number or self._speller.covers(request.text)
        ):
            asked = (
                repr(request.language)
                if request.language not in (None, self._language)
                else "the text's script"
            )
            raise FleetError(
                "unsupported_language",
                f"{self._settings.model} aligns the language {self._language!r}, and doesn't cover {asked}. "
                "Use a ctc unit with a model of that language.",
            )
        for stretch in stretches(part, done, self.voice, self._settings.window_seconds, []):
            if not (window := stretch.window):
                yield (stretch, 0), None
                continue
            # All windows share the recording's own grid of frames.
            first = math.ceil(round(window.start * RATE) / self._hop)
            sound = level(window.samples)[first * self._hop - round(window.start * RATE) :]
            sound = np.pad(sound, (0, max(0, MIN_SAMPLES - len(sound))))
            yield (stretch, first), Piece(sound, stretch.weight)

    def complete(self, item: Item, answer: Samples | None) -> Output[Heard]:
        (stretch, first), packed = item, "" if answer is None else pack(answer)
        heard = Heard(stretch.until, warnings=list(stretch.warnings), first_frame=first, packed=packed)
        return Output(heard, stretch.progress)

    def finalize(self, request: AlignRequest, part: AudioPart, values: Sequence[Heard]) -> Transcript:
        text, duration, frame = request.text, round(values[-1].until, 3), self._hop / RATE
        runs = ((each.first_frame, each.packed) for each in values if each.packed)
        emissions = Emissions.unpack(runs, math.ceil(values[-1].until / frame), self._silent[0])
        spans, spell = word_spans(text), cache(self._speller)
        spelt = [spell(text[first:last]) for first, last in spans]
        spoken, placed, unspoken = self._place(spelt, find_notes(text, spans), emissions)
        times = dict(zip(spoken, _times(placed, frame, duration), strict=True))
        times |= _note_times(unspoken, times, duration)
        confidences = {at: round(own.confidence, 3) for at, own in zip(spoken, placed, strict=True)}
        words = [
            Word(
                word=text[first:last], start=times[at][0], end=times[at][1], confidence=confidences.get(at, 0)
            )
            for at, (first, last) in enumerate(spans)
        ]
        frames, letters = emissions.heard(self._silent)
        mismatches = find_mismatches(
            [words[at] for at in spoken],
            [spelt[at] for at in spoken],
            frame * frames,
            letters,
            self._language,
        )
        warnings = {each.model_dump_json(): each for value in values for each in value.warnings}.values()
        apart = {
            edge for note in unspoken for edge in (note.words.start, *[note.words.stop] * (not note.is_label))
        }
        return Transcript(
            model=self._settings.model,
            text=" ".join(text.split()),
            language=self._language,
            duration=duration,
            segments=list(sentence_segments(text, spans, words, apart)),
            warnings=[*warnings, *mismatches],
        )

    def _place(
        self, spelt: Sequence[Sequence[int]], notes: Sequence[Note], emissions: Emissions
    ) -> tuple[list[int], list[Placed], list[Note]]:
        """The numbers of the words that are spoken, their frames, and the notes that nobody says."""
        placed = list(align(spelt, emissions, self._silent))
        unspoken = [note for note in notes if not _is_said([placed[at] for at in note.words if spelt[at]])]
        spoken = sorted(set(range(len(spelt))).difference(at for note in unspoken for at in note.words))
        if not (unspoken and spoken):
            return list(range(len(spelt))), placed, []
        return spoken, list(align([spelt[at] for at in spoken], emissions, self._silent)), unspoken


def _times(placed: Sequence[Placed], frame: float, duration: float) -> list[tuple[float, float]]:
    edges = frame * np.array([(each.first, each.last) for each in placed], float)
    gaps = edges[1:, 0] - edges[:-1, 1]
    is_joined = gaps < _JOINED_SECONDS
    edges[:, 0] -= np.append(_EARLY_SECONDS, np.where(is_joined, gaps / 2, _EARLY_SECONDS))
    edges[:, 1] += np.append(np.where(is_joined, gaps / 2, _LATE_SECONDS), _LATE_SECONDS)
    ordered = np.maximum.accumulate(edges.clip(0, duration).round(3).reshape(-1))
    return [(start, end) for start, end in ordered.reshape(-1, 2).tolist()]


def _is_said(placed: Sequence[Placed]) -> bool:
    return bool(placed) and np.mean([each.confidence for each in placed]).item() >= _SAID_CONFIDENCE


def _note_times(
    notes: Sequence[Note], spoken: Mapping[int, tuple[float, float]], duration: float
) -> dict[int, tuple[float, float]]:
    """Notes share the pause that they stand in. A label takes no time, and lies at the start of what it labels."""
    times: dict[int, tuple[float, float]] = {}
    is_label = {at: note.is_label for note in notes for at in note.words}
    for _, run in itertools.groupby(enumerate(is_label), lambda each: each[1] - each[0]):
        own = [at for _, at in run]
        start, end = spoken.get(own[0] - 1, (0, 0))[1], spoken.get(own[-1] + 1, (duration, 0))[0]
        lasting = [at for at in own if not is_label[at]]
        edges = np.linspace(start, min(end, start + _MAX_NOTE_SECONDS), len(lasting) + 1).round(3).tolist()
        times.update(zip(lasting, itertools.pairwise(edges), strict=True))
        for at in reversed(own):
            end = times.setdefault(at, (end, end))[0]
    return times
