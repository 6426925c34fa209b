"""Who speaks when within ten seconds, by pyannote's segmentation model. Its speakers are the window's own."""

import base64
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.sessions import open_session
from speechfleet.worker.units.diarize.embedding import Embedder
from speechfleet.worker.units.hub import file_digest

WINDOW_SECONDS = 10
#: The model's classes: nobody, each of three speakers, and each pair.
_CLASSES = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], bool)
#: Added to the log of each class's chance. The model misses far more overlap than it makes up.
_LEANING = _CLASSES.sum(axis=1) == 2
_LEAST_SECONDS, _LEAST_ALONE_SECONDS = 0.15, 0.5
#: The model may miss a change of speaker at a pause, so a talker is cut at each one this long.
_PAUSE_SECONDS, _PHRASE_SECONDS = 0.3, 0.6

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Phrase:
    """What one of a window's speakers says between two pauses."""

    #: The speaker's number in the window.
    talker: int
    #: In seconds from the start of the recording.
    spans: list[tuple[float, float]]
    #: The seconds of it in which nobody else speaks.
    alone: float
    #: Half-precision floats, in base 64.
    packed: str

    @property
    def embedding(self) -> Samples:
        return np.frombuffer(base64.b64decode(self.packed), "<f2").astype(np.float32)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.spans)


class Segmenter:
    def __init__(self, graph: Path, device: str) -> None:
        self._session = open_session(graph, device, 1)
        self.identity = file_digest(graph)
        if len(self._classes(np.zeros(1, np.float32))[0]) != len(_CLASSES):
            raise ValueError(f"{graph} does not give the seven classes of pyannote's segmentation 3.0")

    def phrases(self, window: Window, embed: Embedder) -> list[Phrase]:
        samples = window.samples
        classes, places = (self._classes(samples) + _LEANING).argmax(axis=1), np.arange(len(samples))
        active = _CLASSES[classes[places * len(classes) // (WINDOW_SECONDS * RATE)]].T
        voiced, is_alone = window.chances[places // FRAME] > 0.5, active.sum(axis=0) == 1
        found = [
            (talker, own) for talker, whole in enumerate(active) for own in _between_pauses(whole, voiced)
        ]
        sounds = []
        for _, own in found:
            choices = (own & is_alone & voiced, own & is_alone)
            sounds.append(
                samples[next((each for each in choices if each.sum() >= _LEAST_ALONE_SECONDS * RATE), own)]
            )
        return [
            Phrase(
                talker,
                [(start, end) for start, end in (_runs(own) / RATE + window.start).round(3).tolist()],
                round(float((own & is_alone).sum()) / RATE, 2),
                base64.b64encode(vector.astype("<f2").tobytes()).decode(),
            )
            for (talker, own), vector in zip(found, embed(sounds) if sounds else [], strict=True)
        ]

    def _classes(self, samples: Samples) -> Samples:
        window = np.pad(samples, (0, WINDOW_SECONDS * RATE - len(samples)))[None, None]
        scores: Samples = self._session.run(None, {self._session.get_inputs()[0].name: window})[0][0]
        return scores


def _between_pauses(active: Mask, voiced: Mask) -> Iterator[Mask]:
    cuts, speaks = [0], active & voiced
    for start, end in _runs(~speaks).tolist():
        sides = speaks[cuts[-1] : start].sum(), speaks[end:].sum()
        if end - start >= _PAUSE_SECONDS * RATE and min(sides) >= _PHRASE_SECONDS * RATE:
            cuts.append((start + end) // 2)
    for start, end in itertools.pairwise([*cuts, len(active)]):
        own = np.pad(active[start:end], (start, len(active) - end))
        if own.sum() >= _LEAST_SECONDS * RATE:
            yield own


def _runs(mask: Mask) -> NDArray[np.intp]:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
