"""The `kokoro` kind's processor: a voice's files, and the phonemes of its language."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speechfleet.contract.kinds import KokoroSettings
from speechfleet.contract.voices import KOKORO_LOCALES, blend_of
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.kokoro import phonemes
from speechfleet.worker.models.kokoro.files import voice_file
from speechfleet.worker.models.synthesis.processor import SpeechProcessor
from speechfleet.worker.models.synthesis.spoken import SpokenUtterance
from speechfleet.worker.models.synthesis.text_part import TextPart, Voice
from speechfleet.worker.models.synthesis.utterances import TtsAudio, TtsUtterance, VoiceModel
from speechfleet.worker.text.reading import Alphabet


class Blend(NamedTuple):
    """A weighted mix of Kokoro voices, or a single voice."""

    name: str
    paths: tuple[Path, ...]
    shares: tuple[float, ...]
    #: The files' paths and modification times, so that the speaker cache misses once a file has changed.
    stamp: str


class KokoroProcessor(SpeechProcessor):
    max_characters = 300
    max_symbols = 400
    #: No pause is added after the last sentence. Kokoro's audio starts with little silence, and if such a file also
    #: ends with a pause, the Parakeet recogniser hallucinates a word when it transcribes the file.
    ends_with_pause = False

    def __init__(self, settings: KokoroSettings, ids: dict[str, int], rate: int) -> None:
        """`ids` maps each of the model's symbols to its token."""
        super().__init__(settings)
        self._settings = settings
        self._ids = ids
        self._rate = rate

    def voice_model(self, part: TextPart, voice: Voice) -> VoiceModel:
        assert isinstance(voice, str)
        names, shares = zip(*blend_of(voice), strict=True)
        paths = tuple(voice_file(self._settings, name, part.announce) for name in names)
        part.announce("", None)
        stamp = " ".join(f"{path}@{path.stat().st_mtime_ns}" for path in paths)
        locale = KOKORO_LOCALES[names[0][0]]
        alphabet = Alphabet(
            locale, partial(phonemes.from_text, locale), partial(phonemes.from_ipa, locale), self._ids
        )
        return VoiceModel(alphabet, self._rate, Blend(voice, paths, shares, stamp))

    def complete(self, item: TtsUtterance, answer: list[TtsAudio] | None) -> Output[SpokenUtterance]:
        if answer and item.words:
            answer = list(map(_clip_edges, answer))
        return super().complete(item, answer)


def _clip_edges(audio: TtsAudio) -> TtsAudio:
    """Clip the phonemes' edges to the audible span, since the last phoneme would include the trailing silence."""
    assert audio.edges is not None
    return replace(audio, edges=np.clip(audio.edges, *audio.loud_span()).tolist())
