"""Speaker embeddings, from Resemblyzer's GE2E encoder or from an ONNX model over filterbanks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from speechfleet.worker.audio.mel import HOP, MelPower
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.diarize import ge2e
from speechfleet.worker.models.diarize.clips import Clips
from speechfleet.worker.models.diarize.ranges import Integers, enumerate_members, offsets_of
from speechfleet.worker.models.runtime.hub import file_digest, onnx_file
from speechfleet.worker.models.runtime.onnx_sessions import open_session

#: Part of the speaker cache's keys. Raise it when the way of embedding a voice changes, so that old entries miss.
_EXTRACTION_VERSION = 2
#: GE2E embeds a clip as the mean over its "partials", which are fixed-length slices. One ONNX Runtime call takes this
#: many.
_PARTIALS_PER_CALL = 8

#: The built-in `map`, or a thread pool's `map` to spread the work over cores.
Map = Callable[..., Iterable[Any]]


class OnnxGraph:
    """An ONNX graph with one input and one output, which runs on the GPU if ONNX Runtime can use it."""

    def __init__(self, graph: Path, context: LoadContext) -> None:
        self._session = open_session(graph, context.device if context.can_use("onnxruntime") else "cpu", 1)
        self._input: str = self._session.get_inputs()[0].name

    def __call__(self, inputs: Samples) -> Samples:
        found: Samples = self._session.run(None, {self._input: inputs})[0]
        return found


class Embedder(ABC):
    #: The default similarity at which two clusters of a recording are the same speaker.
    same_speaker: float
    #: The default similarity at which a speaker gets an enrolled voice's name.
    same_voice: float
    #: How many overlapping windows cover each second of audio. A higher number is slower, and helps only an embedding
    #: model that separates voices well.
    coverage: int

    def __init__(self, weights: Path) -> None:
        #: The model's name in the speaker cache's keys.
        self.identity = f"embedding{_EXTRACTION_VERSION}-{file_digest(weights)}"

    @abstractmethod
    def __call__(self, clips: Clips, map_: Map = map) -> Samples:
        """Embed each clip. An embedding's norm is below one if the voice varies within the clip."""


def embedder_weights(name: str, context: LoadContext) -> Path:
    folder = ge2e.download(context.cache, context.announce) if name == "resemblyzer" else Path(name)
    return folder / ge2e.WEIGHTS if (folder / ge2e.WEIGHTS).is_file() else onnx_file(name, context.announce)


def load_embedder(name: str, context: LoadContext) -> Embedder:
    weights = embedder_weights(name, context)
    embedder = Ge2eEmbedder if weights.name == ge2e.WEIGHTS else FilterbankEmbedder
    return embedder(weights, context)


class Ge2eEmbedder(Embedder):
    same_speaker = 0.7
    same_voice = 0.83
    coverage = 2
    _mel = MelPower(ge2e.BANDS)

    def __init__(self, weights: Path, context: LoadContext) -> None:
        super().__init__(weights)
        self._on_torch = None
        if context.engine == "torch":
            from speechfleet.worker.models.diarize.torch_models import TorchGe2e

            self._on_torch = TorchGe2e(weights, context.device)
        else:
            self._graph = OnnxGraph(ge2e.onnx_graph(weights.parent, context.cache), context)

    def __call__(self, clips: Clips, map_: Map = map) -> Samples:
        clips = clips.looped(ge2e.FRAMES * HOP)
        # A clip's partials are evenly spaced from its start to its end.
        frame_counts = clips.lengths // HOP
        counts = np.ceil(frame_counts / ge2e.FRAMES).astype(np.intp)
        owners, nths = enumerate_members(counts)
        first_frames = nths * (frame_counts - ge2e.FRAMES)[owners] // (counts - 1).clip(1)[owners]
        if self._on_torch:
            found = self._on_torch(clips, owners, first_frames)
        else:
            found = self._on_onnx(clips, owners, first_frames, map_)
        means: Samples = np.add.reduceat(unit_length(found), offsets_of(counts))
        means /= counts[:, None]
        return means

    def _on_onnx(self, clips: Clips, owners: Integers, first_frames: Integers, map_: Map) -> Samples:
        mels = list(map_(self._levelled_mel, clips.samples()))
        partials = [
            mels[owner][first : first + ge2e.FRAMES]
            for owner, first in zip(owners, first_frames, strict=True)
        ]
        groups = (
            np.stack(partials[first : first + _PARTIALS_PER_CALL], axis=1)
            for first in range(0, len(partials), _PARTIALS_PER_CALL)
        )
        return np.concatenate(list(map_(self._graph, groups)))

    def _levelled_mel(self, clip: Samples) -> Samples:
        levelled = clip * np.float32(ge2e.LEVEL / (clip.std() + 1e-9))
        return self._mel(levelled, len(clip) // HOP).T


class FilterbankEmbedder(Embedder):
    """An ONNX model that takes Kaldi's 80 log filterbanks, as WeSpeaker's and 3D-Speaker's models do."""

    same_speaker = 0.55
    same_voice = 0.7
    coverage = 4

    def __init__(self, weights: Path, context: LoadContext) -> None:
        super().__init__(weights)
        self._graph = OnnxGraph(weights, context)

    def __call__(self, clips: Clips, map_: Map = map) -> Samples:
        found = map_(lambda clip: self._graph(_filterbanks(clip)[None])[0], clips.looped(RATE).samples())
        return unit_length(np.array(list(found)))


def _filterbanks(clip: Samples) -> Samples:
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = 80
    banks = kaldi.OnlineFbank(options)
    banks.accept_waveform(RATE, (clip * 32_768).tolist())
    frames = np.stack([banks.get_frame(at) for at in range(banks.num_frames_ready)])
    centred: Samples = frames - frames.mean(axis=0)
    return centred


def unit_length(vectors: Samples) -> Samples:
    scaled: Samples = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-9))
    return scaled
