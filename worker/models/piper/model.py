"""The `piper` kind's model, which runs Piper's voices on ONNX Runtime."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from piper import PiperVoice

from speechfleet.contract.kinds import PiperSettings
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.piper.files import read_config, voice_files
from speechfleet.worker.models.piper.processor import PiperProcessor
from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.onnx_sessions import open_session
from speechfleet.worker.models.synthesis.synthesizer import Synthesize, Synthesizer
from speechfleet.worker.models.synthesis.utterances import TtsAudio

_UTTERANCES_PER_CORE = 4
_MAX_CORES = 8


class _Sessions(NamedTuple):
    all_cores: PiperVoice
    one_core: PiperVoice


class PiperModel(Synthesizer):
    def __init__(self, settings: PiperSettings, context: LoadContext) -> None:
        super().__init__(partial(PiperProcessor, settings, context.cache))
        self._settings = settings
        self._context = context
        self.parallelism = min(context.threads, _MAX_CORES) if context.device == "cpu" else 1
        self.batch_size = _UTTERANCES_PER_CORE * self.parallelism if self.parallelism > 1 else 1
        self._default, _ = self._load(settings.voices[0])
        # Warm up now, so that a missing library or a full device fails the load and not the first job.
        _synthesize(self._default.all_cores, [" "])

    def synthesizer_for(self, voice: str, *, on_one_core: bool) -> Synthesize:
        """A function that speaks in `voice`, whose own weights are loaded on demand unless it is the default."""
        sessions = self._default
        if voice != self._settings.voices[0]:
            sessions = self._context.use_extra(voice, partial(self._load, voice))
        return partial(_synthesize, sessions.one_core if on_one_core else sessions.all_cores)

    def _load(self, name: str) -> tuple[_Sessions, int]:
        """Open a voice's ONNX sessions. Also returns the size of their weights in bytes."""
        context = self._context
        config_file, weights = voice_files(
            self._settings.model, name, self._settings.revision, context.announce
        )
        context.announce(f"loading {name}", None)
        weights = _with_durations(weights, context.cache)
        config, _ = read_config(config_file)
        voice = one_core = PiperVoice(open_session(weights, context.device, context.threads), config)
        if self.parallelism > 1:
            one_core = replace(voice, session=open_session(weights, "cpu", 1))
        context.announce("", None)
        return _Sessions(voice, one_core), weights.stat().st_size * (1 if one_core is voice else 2)


def fetch_voices(settings: PiperSettings, context: LoadContext) -> None:
    for voice in settings.voices:
        config, _ = voice_files(settings.model, voice, settings.revision, context.announce)
        read_config(config)


def _with_durations(weights: Path, cache: Path) -> Path:
    """A copy of the ONNX graph that also outputs each phoneme's duration, if the graph computes them."""

    def convert(folder: Path) -> None:
        import onnx
        from piper.patch_voice_with_alignment import add_alignment_output

        model = onnx.load(weights)
        with suppress(ValueError):
            add_alignment_output(model)
        onnx.save(model, folder / "voice.onnx")

    return converted(weights, cache, "durations", convert) / "voice.onnx"


def _synthesize(voice: PiperVoice, phonemes: Sequence[str]) -> TtsAudio:
    result = voice.phoneme_ids_to_audio(voice.phonemes_to_ids(list(phonemes)), include_alignments=True)
    samples, lengths = result if isinstance(result, tuple) else (result, None)
    # Piper's ids are a start token, then a pad and a token for each phoneme, then a pad and an end token.
    if lengths is None or len(lengths) != 2 * len(phonemes) + 3:
        return TtsAudio(samples)
    return TtsAudio(samples, (np.cumsum(lengths)[1::2] - lengths[1::2] / 2).tolist())
