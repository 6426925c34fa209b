"""The `piper` kind: Piper's voices on ONNX Runtime. piper-tts turns words into their phonemes."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from piper import PiperConfig, PiperVoice

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PiperSettings
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.devices.onnx_sessions import open_session
from speechfleet.worker.text.parts import TextPart
from speechfleet.worker.units.base import Announce, LoadContext
from speechfleet.worker.units.hub import model_file
from speechfleet.worker.units.synthesizer import Synthesizer, VoiceModel

_UTTERANCES_A_CORE, _MOST_CORES = 4, 8


class PiperUnit(Synthesizer[list[int]]):
    most_characters = 400

    def __init__(self, settings: PiperSettings, context: LoadContext) -> None:
        self.model, self._revision, self._context = settings.model, settings.revision, context
        self.side_by_side = min(context.threads, _MOST_CORES) if context.device == "cpu" else 1
        self.batch_size = _UTTERANCES_A_CORE * self.side_by_side if self.side_by_side > 1 else 1
        self._default_name, self._default = settings.voices[0], self._load(settings.voices[0])[0]
        # A missing library or a full device shows only when the model runs.
        self._default.synthesize(self._default.tokenize("1")[0] or [0])

    def voice_model(self, part: TextPart) -> VoiceModel[list[int]]:
        """Each voice is a model of its own. The default loads with the unit, and another when a job names it."""
        name = part.voice
        assert isinstance(name, str)
        return (
            self._default
            if name == self._default_name
            else self._context.use_extra(name, partial(self._load, name))
        )

    def _load(self, name: str) -> tuple[VoiceModel[list[int]], int]:
        """The voice, and the bytes of its sessions' weights."""
        announce = self._context.announce
        described, weights = voice_files(self.model, name, self._revision, announce)
        announce(f"loading {name}", None)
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
        model = VoiceModel(
            language.lower().replace("_", "-"),
            voice.config.sample_rate,
            partial(_tokenize, voice),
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


def _tokenize(voice: PiperVoice, words: str) -> tuple[list[int] | None, str]:
    phonemes = [each for sentence in voice.phonemize(words) for each in (" ", *sentence)][1:]
    known = [each for each in phonemes if each in voice.config.phoneme_id_map]
    missing = "".join(each for each in phonemes if each.isalpha() and each not in voice.config.phoneme_id_map)
    if not any(each.isalpha() for each in known):
        return None, words
    return voice.phonemes_to_ids(known), missing


def _synthesize(voice: PiperVoice, ids: list[int]) -> tuple[Samples, bool]:
    samples = voice.phoneme_ids_to_audio(ids)
    assert not isinstance(samples, tuple)
    return samples, True
