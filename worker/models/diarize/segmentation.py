"""Who speaks when within ten seconds, by pyannote's segmentation model. Its speakers are the window's own."""

import base64
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.diarize.embedding import Embedder, Map, OnnxGraph
from speechfleet.worker.models.runtime.hub import file_digest

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 10
#: The model's classes: nobody, each of three speakers, and each pair.
_CLASSES = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], bool)
#: Added to the log of each class's probability, by its number of speakers. The model
#: misses far more overlap than it makes up.
_LEANING = np.array([0.5, 0, 1.5])[_CLASSES.sum(axis=1)]
_MIN_SECONDS, _MIN_ALONE_SECONDS = 0.15, 0.5
#: The model may miss a change of speaker at a pause, so a talker is cut at each one this long.
_PAUSE_SECONDS, _PHRASE_SECONDS = 0.15, 0.6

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


@dataclass(frozen=True)
class _Utterance:
    """A phrase before its embedding."""

    talker: int
    spans: list[tuple[float, float]]
    alone: float
    sound: Samples


class Segmenter:
    def __init__(self, graph: Path, context: LoadContext) -> None:
        self.identity, self._batched = file_digest(graph), None
        if context.engine == "torch":
            from speechfleet.worker.models.diarize.torch_models import TorchSegmentation

            try:
                self._batched = TorchSegmentation(graph, WINDOW_SECONDS * RATE, context.device)
            except ValueError as error:
                logger.warning("%s, so it runs on ONNX Runtime", error)
        if self._batched is None:
            self._graph = OnnxGraph(graph, context)
        if self.scores([np.zeros(1, np.float32)])[0].shape[1] != len(_CLASSES):
            raise ValueError(f"{graph} does not give the seven classes of pyannote's segmentation 3.0")

    def phrases(self, windows: Sequence[Window], embed: Embedder, each: Map = map) -> list[list[Phrase]]:
        if not windows:
            return []
        found = list(each(_utterances, windows, self.scores([window.samples for window in windows], each)))
        sounds = [utterance.sound for own in found for utterance in own]
        packed = (
            base64.b64encode(vector.astype("<f2").tobytes()).decode()
            for vector in (embed(sounds, each) if sounds else ())
        )
        return [[Phrase(one.talker, one.spans, one.alone, next(packed)) for one in own] for own in found]

    def scores(self, sounds: Sequence[Samples], each: Map = map) -> list[Samples]:
        """Frames by classes."""
        if self._batched is not None:
            return list(self._batched(sounds))
        padded = (np.pad(sound, (0, WINDOW_SECONDS * RATE - len(sound)))[None, None] for sound in sounds)
        return [own[0] for own in each(self._graph, padded)]


def _utterances(window: Window, scores: Samples) -> list[_Utterance]:
    samples = window.samples
    classes, places = (scores + _LEANING).argmax(axis=1), np.arange(len(samples))
    active = _CLASSES.T.take(classes[places * len(classes) // (WINDOW_SECONDS * RATE)], axis=1)
    voiced, is_alone = (window.probabilities > 0.5)[places // FRAME], active.sum(axis=0, dtype=np.uint8) == 1
    found = []
    for talker, whole in enumerate(active):
        for own in _between_pauses(whole, voiced):
            choices = (own & is_alone & voiced, own & is_alone)
            clearest = next(
                (each for each in choices if np.count_nonzero(each) >= _MIN_ALONE_SECONDS * RATE), own
            )
            spans = [(start, end) for start, end in (_runs(own) / RATE + window.start).round(3).tolist()]
            found.append(
                _Utterance(talker, spans, round(np.count_nonzero(choices[1]) / RATE, 2), samples[clearest])
            )
    return found


def _between_pauses(active: Mask, voiced: Mask) -> Iterator[Mask]:
    cuts, speaks = [0], active & voiced
    for start, end in _runs(~speaks).tolist():
        sides = np.count_nonzero(speaks[cuts[-1] : start]), np.count_nonzero(speaks[end:])
        if end - start >= _PAUSE_SECONDS * RATE and min(sides) >= _PHRASE_SECONDS * RATE:
            cuts.append((start + end) // 2)
    for start, end in itertools.pairwise([*cuts, len(active)]):
        own = np.pad(active[start:end], (start, len(active) - end))
        if np.count_nonzero(own) >= _MIN_SECONDS * RATE:
            yield own


def _runs(mask: Mask) -> NDArray[np.intp]:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
