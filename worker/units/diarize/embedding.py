"""From one speaker's sound to a direction that stands for the voice."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from speechfleet.worker.audio.mel import HOP, MelPower
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.sessions import open_session
from speechfleet.worker.units.base import LoadContext
from speechfleet.worker.units.diarize import ge2e
from speechfleet.worker.units.hub import file_digest, onnx_file

#: It goes up when the same weights would derive something else from a voice.
_EXTRACTION = 1


class Embedder(ABC):
    #: The likeness from which two speakers in a recording are one, and that from which one is an enrolled voice.
    same_speaker: float
    same_voice: float
    #: How many windows hear each second. More cost as much more, and help only a model that tells voices well apart.
    cover: int

    def __init__(self, graph: Path, weights: Path, device: str) -> None:
        self._session = open_session(graph, device, 1)
        self._input: str = self._session.get_inputs()[0].name
        #: What the speaker cache knows this model by.
        self.identity = f"embedding{_EXTRACTION}-{file_digest(weights)}"

    @abstractmethod
    def __call__(self, sounds: Sequence[Samples]) -> list[Samples]:
        """Each has a length of up to one: less where the sound's own stretches disagree."""


def embedder_weights(name: str, context: LoadContext) -> Path:
    folder = ge2e.download(context.cache, context.announce) if name == "resemblyzer" else Path(name)
    return folder / ge2e.WEIGHTS if (folder / ge2e.WEIGHTS).is_file() else onnx_file(name, context.announce)


def load_embedder(name: str, context: LoadContext) -> Embedder:
    if (weights := embedder_weights(name, context)).name == ge2e.WEIGHTS:
        return Ge2e(ge2e.graph_of(weights.parent, context.cache), weights, context.device)
    return Filterbank(weights, weights, context.device)


class Ge2e(Embedder):
    same_speaker, same_voice, cover = 0.7, 0.83, 2
    #: It was trained on 1.6 s at a time, at -30 dB.
    _FRAMES, _LEVEL = 160, 10**-1.5
    _mel = MelPower(40)

    def __call__(self, sounds: Sequence[Samples]) -> list[Samples]:
        cuts = []
        for sound in sounds:
            sound = np.resize(sound, max(len(sound), self._FRAMES * HOP))
            mel = self._mel(sound * np.float32(self._LEVEL / (sound.std() + 1e-9)), len(sound) // HOP).T
            starts = np.linspace(0, len(mel) - self._FRAMES, -(-len(mel) // self._FRAMES)).astype(int)
            cuts.append([mel[start : start + self._FRAMES] for start in starts])
        (found,) = self._session.run(
            None, {self._input: np.stack([each for own in cuts for each in own], axis=1)}
        )
        groups = np.split(unit_length(found), np.cumsum([len(own) for own in cuts])[:-1])
        return [group.mean(axis=0) for group in groups]


class Filterbank(Embedder):
    """A graph that takes Kaldi's 80 log filterbanks, as WeSpeaker's and 3D-Speaker's do."""

    same_speaker, same_voice, cover = 0.55, 0.7, 4

    def __call__(self, sounds: Sequence[Samples]) -> list[Samples]:
        return [
            unit_length(self._session.run(None, {self._input: _filterbanks(each)[None]})[0][0])
            for each in sounds
        ]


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
