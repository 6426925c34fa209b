"""Speaker embeddings."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speechfleet.worker.audio.mel import HOP, MelPower
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.diarize import ge2e
from speechfleet.worker.models.runtime.hub import file_digest, onnx_file
from speechfleet.worker.models.runtime.onnx_sessions import open_session

#: Raise this when extraction changes, so that the speaker cache's old entries are not used.
_EXTRACTION = 2
#: The cuts that one thread takes at a time.
_CUTS = 8

#: `map`, or a thread pool's.
Map = Callable[..., Iterable[Any]]


class OnnxGraph:
    """One with a single input and output, on the GPU if ONNX Runtime can use it."""

    def __init__(self, graph: Path, context: LoadContext) -> None:
        self._session = open_session(graph, context.device if context.can_use("onnxruntime") else "cpu", 1)
        self._input: str = self._session.get_inputs()[0].name

    def __call__(self, given: Samples) -> Samples:
        found: Samples = self._session.run(None, {self._input: given})[0]
        return found


class Embedder(ABC):
    #: The similarity from which two speakers in a recording are one, and that from which one is an enrolled voice.
    same_speaker: float
    same_voice: float
    #: How many windows cover each second. More cost more, and help only a model that separates voices well.
    cover: int

    def __init__(self, weights: Path) -> None:
        #: What the speaker cache knows this model by.
        self.identity = f"embedding{_EXTRACTION}-{file_digest(weights)}"

    @abstractmethod
    def __call__(self, sounds: Sequence[Samples], each: Map = map) -> list[Samples]:
        """Embed each sound. A vector's norm is below one where the sound's own stretches disagree."""


def embedder_weights(name: str, context: LoadContext) -> Path:
    folder = ge2e.download(context.cache, context.announce) if name == "resemblyzer" else Path(name)
    return folder / ge2e.WEIGHTS if (folder / ge2e.WEIGHTS).is_file() else onnx_file(name, context.announce)


def load_embedder(name: str, context: LoadContext) -> Embedder:
    weights = embedder_weights(name, context)
    return (Ge2e if weights.name == ge2e.WEIGHTS else Filterbank)(weights, context)


class Ge2e(Embedder):
    same_speaker, same_voice, cover = 0.7, 0.83, 2
    #: It was trained at -30 dB.
    _LEVEL = 10**-1.5
    _mel = MelPower(ge2e.BANDS)

    def __init__(self, weights: Path, context: LoadContext) -> None:
        super().__init__(weights)
        self._batched = None
        if context.engine == "torch":
            from speechfleet.worker.models.diarize.torch_models import TorchGe2e

            self._batched = TorchGe2e(weights, context.device)
        else:
            self._graph = OnnxGraph(ge2e.graph_of(weights.parent, context.cache), context)

    def __call__(self, sounds: Sequence[Samples], each: Map = map) -> list[Samples]:
        sounds = list(each(self._level, sounds))
        counts = (len(sound) // HOP for sound in sounds)
        starts = [
            np.linspace(0, count - ge2e.FRAMES, math.ceil(count / ge2e.FRAMES)).astype(int).tolist()
            for count in counts
        ]
        if self._batched:
            found = self._batched(sounds, starts)
        else:
            cuts = [cut for own in each(self._cuts, sounds, starts) for cut in own]
            groups = (np.stack(cuts[first : first + _CUTS], axis=1) for first in range(0, len(cuts), _CUTS))
            found = np.concatenate(list(each(self._graph, groups)))
        by_sound = np.split(unit_length(found), np.cumsum([len(own) for own in starts])[:-1])
        return [own.mean(axis=0) for own in by_sound]

    def _level(self, sound: Samples) -> Samples:
        sound = np.resize(sound, max(len(sound), ge2e.FRAMES * HOP))
        return sound * np.float32(self._LEVEL / (sound.std() + 1e-9))

    def _cuts(self, sound: Samples, starts: Sequence[int]) -> list[Samples]:
        mel = self._mel(sound, len(sound) // HOP).T
        return [mel[start : start + ge2e.FRAMES] for start in starts]


class Filterbank(Embedder):
    """A graph that takes Kaldi's 80 log filterbanks, as WeSpeaker's and 3D-Speaker's do."""

    same_speaker, same_voice, cover = 0.55, 0.7, 4

    def __init__(self, weights: Path, context: LoadContext) -> None:
        super().__init__(weights)
        self._graph = OnnxGraph(weights, context)

    def __call__(self, sounds: Sequence[Samples], each: Map = map) -> list[Samples]:
        return list(each(lambda sound: unit_length(self._graph(_filterbanks(sound)[None])[0]), sounds))


def _filterbanks(sound: Samples) -> Samples:
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    banks = kaldi.OnlineFbank(options)
    banks.accept_waveform(RATE, (np.resize(sound, max(len(sound), RATE)) * 32_768).tolist())
    frames = np.stack([banks.get_frame(at) for at in range(banks.num_frames_ready)])
    centred: Samples = frames - frames.mean(axis=0)
    return centred


def unit_length(vectors: Samples) -> Samples:
    scaled: Samples = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-9))
    return scaled
