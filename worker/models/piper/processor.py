"""The `piper` kind's processor, which gets each voice's phonemes from piper-tts."""

from functools import partial
from pathlib import Path

from piper import PiperVoice

from speechfleet.contract.kinds import PiperSettings
from speechfleet.worker.models.piper.files import read_config, voice_files
from speechfleet.worker.models.synthesis.processor import SpeechProcessor
from speechfleet.worker.models.synthesis.text_part import TextPart, Voice
from speechfleet.worker.models.synthesis.utterances import VoiceModel
from speechfleet.worker.text.reading import Alphabet


class PiperProcessor(SpeechProcessor):
    max_characters = 400
    max_symbols = 480

    def __init__(self, settings: PiperSettings, cache: Path) -> None:
        super().__init__(settings)
        self._settings = settings
        self._cache = cache
        self._voices: dict[str, VoiceModel] = {}

    def voice_model(self, part: TextPart, voice: Voice) -> VoiceModel:
        assert isinstance(voice, str)
        if voice not in self._voices:
            # The weights are downloaded here with the config, so that the device process doesn't wait for them.
            config_file, _ = voice_files(self._settings.model, voice, self._settings.revision, part.announce)
            part.announce("", None)
            config, language = read_config(config_file)
            phonemizer = PiperVoice(None, config, download_dir=self._cache)
            locale = language.lower().replace("_", "-")
            from_ipa = list if config.phoneme_type == "espeak" else None
            alphabet = Alphabet(locale, partial(_phonemize, phonemizer), from_ipa, config.phoneme_id_map)
            self._voices[voice] = VoiceModel(alphabet, config.sample_rate, voice)
        return self._voices[voice]


def _phonemize(voice: PiperVoice, text: str) -> list[str]:
    """The phonemes of all the text's sentences, with a space between sentences."""
    return [each for sentence in voice.phonemize(text) for each in (" ", *sentence)][1:]
