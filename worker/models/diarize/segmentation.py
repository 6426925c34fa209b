"""Who speaks when within one window, by pyannote's segmentation model. Its speakers are local to that window."""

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
#: Added to each class's log probability, by its number of speakers. The bias favours overlap, which the model misses
#: far more often than it invents.
_CLASS_BIAS = np.array([0.5, 0, 1.5])[_CLASSES.sum(axis=1)]
_MIN_PHRASE_SECONDS = 0.15
#: A phrase with this much clean speech is embedded without its overlapped speech.
_MIN_ALONE_SECONDS = 0.5
#: The model may miss a change of speaker at a pause, so a local speaker's speech is split at each pause this long.
_MIN_PAUSE_SECONDS = 0.15
#: Speech is split at a pause only if this much of it is left on both sides.
_MIN_SPLIT_SECONDS = 0.6

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class SpeakerPhrase:
    """A phrase: what one speaker says between two pauses, within one window."""

    #: The index of the local speaker in the window.
    talker: int
    #: When the speaker is active, in seconds from the start of the recording.
    spans: list[tuple[float, float]]
    #: The seconds of the phrase in which nobody else speaks.
    alone: float
    #: The speaker embedding, as float16 in base64.
    packed: str

    @property
    def embedding(self) -> Samples:
        return np.frombuffer(base64.b64decode(self.packed), "<f2").astype(np.float32)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.spans)


@dataclass(frozen=True)
class _PhraseAudio:
    """A phrase that is not embedded yet, with the samples to embed."""

    talker: int
    spans: list[tuple[float, float]]
    alone: float
    samples: Samples


class Segmenter:
    def __init__(self, graph: Path, context: LoadContext) -> None:
        self.identity = file_digest(graph)
        self._on_torch = None
        if context.engine == "torch":
            from speechfleet.worker.models.diarize.torch_models import TorchSegmentation

            try:
                self._on_torch = TorchSegmentation(graph, WINDOW_SECONDS * RATE, context.device)
            except ValueError as error:
                logger.warning("%s, so it runs on ONNX Runtime", error)
        if self._on_torch is None:
            self._graph = OnnxGraph(graph, context)
        if self.scores([np.zeros(1, np.float32)])[0].shape[1] != len(_CLASSES):
            raise ValueError(f"{graph} does not give the seven classes of pyannote's segmentation 3.0")

    def phrases(
        self, windows: Sequence[Window], embed: Embedder, map_: Map = map
    ) -> list[list[SpeakerPhrase]]:
        if not windows:
            return []
        scores = self.scores([window.samples for window in windows], map_)
        found = list(map_(_find_phrases, windows, scores))
        clips = [phrase.samples for row in found for phrase in row]
        embeddings = embed(clips, map_) if clips else []
        packed = (base64.b64encode(vector.astype("<f2").tobytes()).decode() for vector in embeddings)
        return [
            [SpeakerPhrase(phrase.talker, phrase.spans, phrase.alone, next(packed)) for phrase in row]
            for row in found
        ]

    def scores(self, clips: Sequence[Samples], map_: Map = map) -> list[Samples]:
        """The log probabilities for each clip, as [frames, classes]."""
        if self._on_torch is not None:
            return list(self._on_torch(clips))
        padded = (np.pad(clip, (0, WINDOW_SECONDS * RATE - len(clip)))[None, None] for clip in clips)
        return [row[0] for row in map_(self._graph, padded)]


def _find_phrases(window: Window, scores: Samples) -> list[_PhraseAudio]:
    samples = window.samples
    classes = (scores + _CLASS_BIAS).argmax(axis=1)
    positions = np.arange(len(samples))
    active = _CLASSES.T.take(classes[positions * len(classes) // (WINDOW_SECONDS * RATE)], axis=1)
    voiced = (window.probabilities > 0.5)[positions // FRAME]
    is_alone = active.sum(axis=0, dtype=np.uint8) == 1
    found = []
    for talker, activity in enumerate(active):
        for phrase in _split_at_pauses(activity, voiced):
            alone = phrase & is_alone
            clean = (
                each
                for each in (alone & voiced, alone)
                if np.count_nonzero(each) >= _MIN_ALONE_SECONDS * RATE
            )
            spans = [
                (start, end) for start, end in (true_ranges(phrase) / RATE + window.start).round(3).tolist()
            ]
            alone_seconds = round(np.count_nonzero(alone) / RATE, 2)
            found.append(_PhraseAudio(talker, spans, alone_seconds, samples[next(clean, phrase)]))
    return found


def _split_at_pauses(active: Mask, voiced: Mask) -> Iterator[Mask]:
    cuts = [0]
    speaks = active & voiced
    for start, end in true_ranges(~speaks).tolist():
        sides = np.count_nonzero(speaks[cuts[-1] : start]), np.count_nonzero(speaks[end:])
        if end - start >= _MIN_PAUSE_SECONDS * RATE and min(sides) >= _MIN_SPLIT_SECONDS * RATE:
            cuts.append((start + end) // 2)
    for start, end in itertools.pairwise([*cuts, len(active)]):
        phrase = np.pad(active[start:end], (start, len(active) - end))
        if np.count_nonzero(phrase) >= _MIN_PHRASE_SECONDS * RATE:
            yield phrase


def true_ranges(mask: Mask) -> NDArray[np.intp]:
    """The start and end of each unbroken range of true values, as [ranges, 2]."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
