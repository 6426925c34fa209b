"""Phrases: what the diarizer's model is given, what it answers, and the form in which a job saves them."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.diarize.ranges import Integers, Mask, Ranges

#: The length of the segmentation model's input. A window has as many of the VAD's frames as fit in that.
WINDOW_SAMPLES = 10 * RATE
WINDOW_FRAMES = WINDOW_SAMPLES // FRAME


class WindowGroup(NamedTuple):
    """The model's input: neighbouring windows, with the samples that they share given once."""

    samples: Samples
    #: Each window's range of `samples`.
    ranges: Ranges
    #: Where the VAD finds speech, as [windows, frames].
    voiced: Mask

    @classmethod
    def of(cls, windows: Sequence[Window], whole: Window) -> Self:
        """`windows` are cut from `whole`, and are in order."""
        starts = np.array([round((window.start - whole.start) * RATE) for window in windows])
        ends = starts + [len(window.samples) for window in windows]
        voiced = np.zeros((len(windows), WINDOW_FRAMES), bool)
        for row, window in zip(voiced, windows, strict=True):
            row[: len(window.probabilities)] = window.probabilities > 0.5
        return cls(whole.samples[starts[0] : ends[-1]], np.column_stack([starts, ends]) - starts[0], voiced)


@dataclass(frozen=True)
class SpeakerPhrase:
    """A phrase: what one speaker says between two pauses, within one window. Its fields are a stored format."""

    #: The index of the local speaker in the window.
    talker: int
    #: When the speaker is active, in seconds from the start of the recording.
    spans: list[tuple[float, float]]
    #: The seconds of the phrase in which nobody else speaks.
    alone: float
    #: The speaker embedding, as float16 in base64.
    packed: str

    @cached_property
    def embedding(self) -> Samples:
        return np.frombuffer(base64.b64decode(self.packed), "<f2").astype(np.float32)

    @cached_property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.spans)


class PhraseTable(NamedTuple):
    """The phrases of several windows, in order. The first three arrays have a row for each phrase."""

    windows: Integers
    talkers: Integers
    #: The number of samples in which nobody else speaks.
    alone: Integers
    #: When the speakers are active, in samples from the start of their windows, and the row of each span's phrase.
    spans: Ranges
    span_rows: Integers


class EmbeddedPhrases(NamedTuple):
    """The model's answer for a `WindowGroup`."""

    table: PhraseTable
    embeddings: NDArray[np.float16]

    def in_windows(self, first: int, last: int) -> Self:
        """The phrases of a range of windows, which are numbered from zero again."""
        table = self.table
        rows = slice(*table.windows.searchsorted([first, last]))
        spans = slice(*table.span_rows.searchsorted([rows.start, rows.stop]))
        own = PhraseTable(
            table.windows[rows] - first,
            table.talkers[rows],
            table.alone[rows],
            table.spans[spans],
            table.span_rows[spans] - rows.start,
        )
        return type(self)(own, self.embeddings[rows])

    def by_window(self, windows: Sequence[Window]) -> list[list[SpeakerPhrase]]:
        """Each window's phrases, on the recording's clock."""
        table = self.table
        found: list[list[SpeakerPhrase]] = [[] for _ in windows]
        for row, at in enumerate(table.windows.tolist()):
            times = table.spans[table.span_rows == row] / RATE + windows[at].start
            phrase = SpeakerPhrase(
                talker=int(table.talkers[row]),
                spans=[(start, end) for start, end in times.round(3).tolist()],
                alone=round(int(table.alone[row]) / RATE, 2),
                packed=base64.b64encode(self.embeddings[row].astype("<f2").tobytes()).decode(),
            )
            found[at].append(phrase)
        return found
