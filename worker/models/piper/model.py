"""The `piper` kind: Piper's voices on ONNX Runtime. piper-tts turns words into their phonemes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from piper import PiperConfig, PiperVoice

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PiperSettings
from speechfleet.worker.models.base import Announce, LoadContext
from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.hub import model_file
from speechfleet.worker.models.runtime.onnx_sessions import open_session
from speechfleet.worker.models.synthesis.processor import SpeechProcessor
from speechfleet.worker.models.synthesis.synthesizer import Synthesize, Synthesizer
from speechfleet.worker.models.synthesis.utterances import Sound, VoiceModel
from speechfleet.worker.text.parts import TextPart, Voice
from speechfleet.worker.text.reading import Alphabet

_UTTERANCES_A_CORE, _MAX_CORES = 4, 8


class PiperProcessor(SpeechProcessor):
    max_characters, max_symbols = 400, 480

    def __init__(self, settings: PiperSettings, cache: Path) -> None:
        super().__init__(settings)
        self._settings, self._cache = settings, cache
        self._voices: dict[str, VoiceModel] = {}

    def voice_model(self, part: TextPart, voice: Voice) -> VoiceModel:
        assert isinstance(voice, str)
        if voice not in self._voices:
            # The weights are fetched here too, so that their download doesn't hold up the device.
            described, _ = voice_files(self._settings.model, voice, self._settings.revision, part.announce)
            part.announce("", None)
            config, language = _read_description(described)
            reader = PiperVoice(None, config, download_dir=self._cache)
            locale = language.lower().replace("_", "-")
            from_ipa = list if config.phoneme_type == "espeak" else None
            alphabet = Alphabet(locale, partial(_phonemize, reader), from_ipa, config.phoneme_id_map)
            self._voices[voice] = VoiceModel(alphabet, config.sample_rate, voice)
        return self._voices[voice]


class _Sessions(NamedTuple):
    all_cores: PiperVoice
    one_core: PiperVoice


class PiperModel(Synthesizer):
    def __init__(self, settings: PiperSettings, context: LoadContext) -> None:
        super().__init__(partial(PiperProcessor, settings, context.cache))
        self._settings, self._context = settings, context
        self.side_by_side = min(context.threads, _MAX_CORES) if context.device == "cpu" else 1
        self.batch_size = _UTTERANCES_A_CORE * self.side_by_side if self.side_by_side > 1 else 1
        self._default, _ = self._load(settings.voices[0])
        # A missing library or a full device shows only when the model runs.
        _synthesize(self._default.all_cores, [" "])

    def speaking_as(self, voice: str, *, on_one_core: bool) -> Synthesize:
        """Each voice is a model of its own. The default loads with the unit, and another when a job names it."""
        sessions = self._default
        if voice != self._settings.voices[0]:
            sessions = self._context.use_extra(voice, partial(self._load, voice))
        return partial(_synthesize, sessions.one_core if on_one_core else sessions.all_cores)

    def _load(self, name: str) -> tuple[_Sessions, int]:
        """The voice, and the bytes of its sessions' weights."""
        context = self._context
        described, weights = voice_files(
            self._settings.model, name, self._settings.revision, context.announce
        )
        context.announce(f"loading {name}", None)
        weights = _with_durations(weights, context.cache)
        config, _ = _read_description(described)
        voice = one_core = PiperVoice(open_session(weights, context.device, context.threads), config)
        if self.side_by_side > 1:
            one_core = replace(voice, session=open_session(weights, "cpu", 1))
        context.announce("", None)
        return _Sessions(voice, one_core), weights.stat().st_size * (1 if one_core is voice else 2)


def fetch_voices(settings: PiperSettings, context: LoadContext) -> None:
    for voice in settings.voices:
        voice_files(settings.model, voice, settings.revision, context.announce)


def voice_files(model: str, name: str, revision: str | None, announce: Announce) -> list[Path]:
    """Its description and its weights."""
    locale, *rest = name.split("-")
    filed = "/".join([locale.partition("_")[0], locale, *rest, name])
    # A folder may hold the files directly.
    stem = name if Path(model, f"{name}.onnx").is_file() else filed
    return [model_file(model, f"{stem}{suffix}", revision, announce) for suffix in (".onnx.json", ".onnx")]


def _read_description(path: Path) -> tuple[PiperConfig, str]:
    """A voice's settings and its language."""
    try:
        description = json.loads(path.read_bytes())
        config = PiperConfig.from_dict(description)
    except (ValueError, LookupError) as error:
        raise FleetError("load_failed", f"{path} is no Piper voice's description: {error!r}") from error
    # Some American voices were trained on the phonemes of British English.
    return config, description.get("language", {}).get("code") or config.espeak_voice


def _with_durations(weights: Path, cache: Path) -> Path:
    """A copy of the graph that also gives each phoneme's length, where it has them."""

    def convert(folder: Path) -> None:
        import onnx
        from piper.patch_voice_with_alignment import add_alignment_output

        model = onnx.load(weights)
        with suppress(ValueError):
            add_alignment_output(model)
        onnx.save(model, folder / "voice.onnx")

    return converted(weights, cache, "durations", convert) / "voice.onnx"


def _phonemize(voice: PiperVoice, words: str) -> list[str]:
    return [each for sentence in voice.phonemize(words) for each in (" ", *sentence)][1:]


def _synthesize(voice: PiperVoice, phonemes: Sequence[str]) -> Sound:
    made = voice.phoneme_ids_to_audio(voice.phonemes_to_ids(list(phonemes)), include_alignments=True)
    samples, lengths = made if isinstance(made, tuple) else (made, None)
    # The ids are a start, and then each phoneme and the end with a gap before it.
    if lengths is None or len(lengths) != 2 * len(phonemes) + 3:
        return Sound(samples)
    return Sound(samples, (np.cumsum(lengths)[1::2] - lengths[1::2] / 2).tolist())
