"""Who speaks when within one window, by pyannote's segmentation model. Its speakers are local to that window."""

import logging
from pathlib import Path

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.diarize.clips import Clips
from speechfleet.worker.models.diarize.embedding import Map, OnnxGraph
from speechfleet.worker.models.diarize.phrases import WINDOW_SAMPLES
from speechfleet.worker.models.diarize.ranges import Mask
from speechfleet.worker.models.runtime.hub import file_digest

logger = logging.getLogger(__name__)

#: The model's classes: nobody, each of three speakers, and each pair.
_CLASSES = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], bool)
#: Added to each class's log probability, by its number of speakers. The bias favours overlap, which the model misses
#: far more often than it invents.
_CLASS_BIAS = np.array([0.5, 0, 1.5], np.float32)[_CLASSES.sum(axis=1)]


class Segmenter:
    def __init__(self, graph: Path, context: LoadContext) -> None:
        self.identity = file_digest(graph)
        self._on_torch = None
        if context.engine == "torch":
            from speechfleet.worker.models.diarize.torch_models import TorchSegmentation

            try:
                self._on_torch = TorchSegmentation(graph, context.device)
            except ValueError as error:
                logger.warning("%s, so it runs on ONNX Runtime", error)
        if self._on_torch is None:
            self._graph = OnnxGraph(graph, context)
        silence = Clips.whole([np.zeros(1, np.float32)], context.device)
        if self.scores(silence).shape[-1] != len(_CLASSES):
            raise ValueError(f"{graph} does not give the seven classes of pyannote's segmentation 3.0")

    def activity(self, windows: Clips, map_: Map = map) -> Mask:
        """Whether each local speaker is active, as [windows, talkers, frames]."""
        classes = (self.scores(windows, map_) + _CLASS_BIAS).argmax(axis=-1)
        return np.stack([is_active.take(classes) for is_active in _CLASSES.T], axis=1)

    def scores(self, windows: Clips, map_: Map = map) -> Samples:
        """The log probabilities, as [windows, frames, classes]. Each window is a single range."""
        if self._on_torch is not None:
            scores: Samples = self._on_torch(windows)
            return scores
        padded = (np.pad(each, (0, WINDOW_SAMPLES - len(each)))[None, None] for each in windows.samples())
        return np.concatenate(list(map_(self._graph, padded)))
