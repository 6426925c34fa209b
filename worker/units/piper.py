"""The `piper` kind: Piper's voices on ONNX Runtime. piper-tts turns words into their phonemes."""

import json
import threading
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from pathlib import Path

from piper import PiperConfig, PiperVoice

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PiperSettings
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.sessions import open_session
from speechfleet.worker.text.parts import TextPart
from speechfleet.worker.units.base import Announce, LoadContext
from speechfleet.worker.units.hub import model_file
from speechfleet.worker.units.synthesizer import Reader, Synthesizer

#: Each voice is a model of its own. The default loads with the unit, and another when a job names it.
_MOST_LOADED = 3
_LINES_A_LANE, _MOST_LANES = 4, 8


class PiperUnit(Synthesizer[list[int]]):
    most_characters = 400

    def __init__(self, settings: PiperSettings, context: LoadContext) -> None:
        self.model, self._revision, self._context = settings.model, settings.revision, context
        self.lanes = min(context.threads, _MOST_LANES) if context.device == "cpu" else 1
        self.batch_size = _LINES_A_LANE * self.lanes if self.lanes > 1 else 1
        self._readers: OrderedDict[str, Reader[list[int]]] = OrderedDict()
        self._lock = threading.Lock()
        reader = self._readers[settings.voices[0]] = self._load(settings.voices[0], context.announce)
        # A missing library or a full device shows only when the model runs.
        reader.say(reader.spell("1")[0] or [0])

    def reader(self, part: TextPart) -> Reader[list[int]]:
        name = part.voice
        assert isinstance(name, str)
        with self._lock:
            if name not in self._readers:
                self._readers[name] = self._load(name, self._context.announce)
                self._context.announce("", None)
                while len(self._readers) > _MOST_LOADED:
                    self._readers.popitem(last=False)
            self._readers.move_to_end(name)
            return self._readers[name]

    def _load(self, name: str, announce: Announce) -> Reader[list[int]]:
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
        lane = (
            replace(voice, session=open_session(weights, self._context.device, 1)) if self.lanes > 1 else None
        )
        return Reader(
            language.lower().replace("_", "-"),
            voice.config.sample_rate,
            partial(_spell, voice),
            partial(_say, voice),
            partial(_say, lane) if lane else None,
        )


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


def _spell(voice: PiperVoice, words: str) -> tuple[list[int] | None, str]:
    phonemes = [each for sentence in voice.phonemize(words) for each in (" ", *sentence)][1:]
    known = [each for each in phonemes if each in voice.config.phoneme_id_map]
    missing = "".join(each for each in phonemes if each.isalpha() and each not in voice.config.phoneme_id_map)
    if not any(each.isalpha() for each in known):
        return None, words
    return voice.phonemes_to_ids(known), missing


def _say(voice: PiperVoice, ids: list[int]) -> tuple[Samples, bool]:
    samples = voice.phoneme_ids_to_audio(ids)
    assert not isinstance(samples, tuple)
    return samples, True
