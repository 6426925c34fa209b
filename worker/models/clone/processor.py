"""The `clone` kind's processor. Pocket TTS takes plain text, and an audio prompt made from the voice's reference."""

from speechfleet.contract.kinds import CloneSettings
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.synthesis.processor import SpeechProcessor
from speechfleet.worker.models.synthesis.text_part import TextPart, Voice
from speechfleet.worker.models.synthesis.utterances import VoiceModel
from speechfleet.worker.text.reading import Alphabet


class CloneProcessor(SpeechProcessor):
    #: Pocket TTS is made for about 50 tokens at a time.
    max_characters = max_symbols = 180

    def __init__(self, settings: CloneSettings, rate: int) -> None:
        super().__init__(settings)
        self._alphabet = Alphabet(settings.language, str)
        self._rate = rate

    def voice_model(self, part: TextPart, voice: Voice) -> VoiceModel:
        (prompt,) = part.run_model([Piece(voice, is_awaited=True)])
        return VoiceModel(self._alphabet, self._rate, prompt)
