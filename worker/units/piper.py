"""The `piper` kind: Piper's voices on ONNX Runtime. piper-tts turns words into their phonemes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from piper import PiperConfig, PiperVoice

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PiperSettings
from speechfleet.worker.devices.onnx_sessions import open_session
from speechfleet.worker.text.parts import TextPart, Voice
from speechfleet.worker.text.reading import Alphabet
from speechfleet.worker.units.base import Announce, LoadContext
from speechfleet.worker.units.conversions import converted
from speechfleet.worker.units.hub import model_file
from speechfleet.worker.units.synthesizer import Synthesizer
from speechfleet.worker.units.utterances import Sound, VoiceModel

_UTTERANCES_A_CORE, _MOST_CORES = 4, 8


class PiperUnit(Synthesizer):
    most_characters, most_symbols = 400, 480

    def __init__(self, settings: PiperSettings, context: LoadContext) -> None:
        super().__init__(settings)
        self._revision, self._context = settings.revision, context
        self.side_by_side = min(context.threads, _MOST_CORES) if context.device == "cpu" else 1
        self.batch_size = _UTTERANCES_A_CORE * self.side_by_side if self.side_by_side > 1 else 1
        self._default_name, self._default = settings.voices[0], self._load(settings.voices[0])[0]
        # A missing library or a full device shows only when the model runs.
        self._default.synthesize([" "])

    def voice_model(self, part: TextPart, voice: Voice) -> VoiceModel:
        """Each voice is a model of its own. The default loads with the unit, and another when a job names it."""
        assert isinstance(voice, str)
        if voice == self._default_name:
            return self._default
        model: VoiceModel = self._context.use_extra(voice, partial(self._load, voice))
        return model

    def _load(self, name: str) -> tuple[VoiceModel, int]:
        """The voice, and the bytes of its sessions' weights."""
        announce = self._context.announce
        described, weights = voice_files(self.model, name, self._revision, announce)
        announce(f"loading {name}", None)
        weights = _with_durations(weights, self._context.cache)
        try:
            description = json.loads(described.read_bytes())
            voice = PiperVoice(
                open_session(weights, self._context.device, self._context.threads),
                PiperConfig.from_dict(description),
            )
        except (ValueError, LookupError) as error:
            raise FleetError(
                "load_failed", f"{described} is no Piper voice's description: {error!r}"
            ) from error
        voice = replace(voice, download_dir=self._context.cache)
        # Some American voices were trained on the phonemes of British English.
        language = description.get("language", {}).get("code") or voice.config.espeak_voice
        one_core = replace(voice, session=open_session(weights, "cpu", 1)) if self.side_by_side > 1 else None
        announce("", None)
        locale, from_ipa = (
            language.lower().replace("_", "-"),
            list if voice.config.phoneme_type == "espeak" else None,
        )
        model = VoiceModel(
            Alphabet(locale, partial(_phonemize, voice), from_ipa, voice.config.phoneme_id_map),
            voice.config.sample_rate,
            partial(_synthesize, voice),
            partial(_synthesize, one_core) if one_core else None,
        )
        return model, weights.stat().st_size * (2 if one_core else 1)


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
