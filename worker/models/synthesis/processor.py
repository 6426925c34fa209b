"""The processor that all text-to-speech kinds share, which cuts a text into utterances and joins their audio."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import SpeakingSettings
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.results import Speech
from speechfleet.worker.models.base import Output, Processor
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.synthesis.other_language import (
    language_warnings,
    load_language_detector,
    locale_warnings,
)
from speechfleet.worker.models.synthesis.spoken import (
    SpokenUtterance,
    all_segments,
    store_utterance,
    timed_warnings,
)
from speechfleet.worker.models.synthesis.text_part import TextPart, Voice, voice_name
from speechfleet.worker.models.synthesis.utterances import TtsAudio, TtsInput, TtsUtterance, VoiceModel
from speechfleet.worker.text.pronunciations import Lexicon
from speechfleet.worker.text.reading import Phonemes, Phonemizer
from speechfleet.worker.text.sentences import Break, Cut, cuts
from speechfleet.worker.text.word_times import place_words

_PAUSE_SECONDS = {Break.PARAGRAPH: 0.5, Break.ITEM: 0.35, Break.SENTENCE: 0.2, Break.CLAUSE: 0.1}
#: The indexes of the utterances that end a batch at once, without waiting for it to fill. A job's first utterance thus
#: runs alone and the next two together, which gives a streaming listener audio until the first full batch is done.
_AWAITED_UTTERANCES = (0, 2)
#: An utterance with too many phonemes is cut again only if it has more characters than this. A long string of digits
#: that was cut smaller would be read as several numbers, and not digit by digit.
_MIN_CHARACTERS = 32


class SpeechProcessor(Processor[SpeakRequest, TextPart, TtsUtterance, SpokenUtterance]):
    value_type = SpokenUtterance
    #: The longest utterance that the model speaks well, in characters of text and in the model's symbols.
    max_characters: int
    max_symbols: int
    #: Whether the text's last sentence is followed by a pause, as the others are.
    ends_with_pause = True

    def __init__(self, settings: SpeakingSettings) -> None:
        self._model = settings.model
        self._pronunciations = settings.pronunciations
        self._phonemizer = Phonemizer()
        # The language detector takes half a second to load, so it loads on a thread while the model does.
        background = ThreadPoolExecutor(1)
        self._language_detector = background.submit(load_language_detector)
        background.shutdown(wait=False)

    @abstractmethod
    def voice_model(self, part: TextPart, voice: Voice) -> VoiceModel: ...

    def prepare(
        self, request: SpeakRequest, part: TextPart, done: Sequence[SpokenUtterance]
    ) -> Iterator[tuple[TtsUtterance, Piece | None]]:
        text = part.text
        marked_pauses = part.script.pauses
        model_of = cache(partial(self.voice_model, part))
        readings = part.readings(Lexicon(self._pronunciations, request.pronunciations))

        def read(start: int, end: int) -> Phonemes:
            return self._phonemizer.read(model_of(part.voice_at(start)).alphabet, text, start, end, readings)

        start = done[-1].until if done else part.start
        rate = model_of(part.voice).sample_rate
        utterances = self._cut_to_fit(read, text, start, part.cuts(start, self.max_characters, readings))
        for number, (end, phonemes) in enumerate(utterances, len(done)):
            voice = part.voice_at(start)
            model = model_of(voice)
            symbols = phonemes.symbols
            words = []
            if request.words and symbols:
                dehyphenate = partial(self._phonemizer.dehyphenate, model.alphabet.language)
                words = place_words(text, (start, end.at), readings, symbols, read, dehyphenate)
            has_pause = symbols and (self.ends_with_pause or end.at < len(text))
            pause_before = marked_pauses.get(0, 0) if start == 0 else 0
            pause_after = marked_pauses.get(end.at, _PAUSE_SECONDS.get(end.kind, 0) if has_pause else 0)
            utterance = TtsUtterance(
                request=request,
                part=part,
                voice=voice,
                voice_model=model,
                sample_rate=rate,
                start=start,
                end=end.at,
                phonemes=phonemes,
                chunks=list(_chunks(symbols, self.max_symbols)),
                words=words,
                pauses=(pause_before, pause_after),
            )
            is_awaited = part.number == 0 and number in _AWAITED_UTTERANCES
            yield (
                utterance,
                Piece(TtsInput(model.voice, utterance.chunks), 1, is_awaited) if symbols else None,
            )
            start = end.at

    def complete(self, item: TtsUtterance, answer: list[TtsAudio] | None) -> Output[SpokenUtterance]:
        return store_utterance(item, answer or [])

    def finalize(self, request: SpeakRequest, part: TextPart, values: Sequence[SpokenUtterance]) -> Speech:
        name = voice_name(part.voice)
        sentences = [each.sentence for each in values if each.sentence]
        if all(each.is_pause or not each.sentence for each in values):
            raise FleetError("invalid_request", f"{name} can pronounce none of the text. Use another voice.")
        if len({each.sample_rate for each in sentences}) > 1:
            raise FleetError(
                "unit_failed", "The job's workers have models of different sample rates for this unit."
            )
        url, size = part.output_folder.join(sentences)
        return Speech(
            model=self._model,
            audio=url,
            bytes=size,
            duration=round(sum(each.seconds for each in sentences), 3),
            sample_rate=sentences[0].sample_rate,
            format=request.format,
            voice=name,
            segments=all_segments(values),
            warnings=[
                *part.script.warnings,
                *locale_warnings(part, values),
                *timed_warnings(values),
                *language_warnings(self._language_detector.result(), part, values),
            ],
        )

    def _cut_to_fit(
        self, read: Callable[[int, int], Phonemes], text: str, start: int, ends: Iterable[Cut]
    ) -> Iterator[tuple[Cut, Phonemes]]:
        """Phonemise the text up to each of `ends`, and cut again wherever that gives over `max_symbols`."""
        for end in ends:
            phonemes = read(start, end.at)
            chunks = math.ceil(len(phonemes.symbols) / self.max_symbols)
            length = end.at - start
            if chunks > 1 and length > _MIN_CHARACTERS:
                # Aim for a third of the model's limit, since its memory use grows with an utterance's length.
                max_length = max(_MIN_CHARACTERS, length // (3 * chunks))
                yield from self._cut_to_fit(read, text, start, cuts(text, start, end, max_length))
            else:
                yield end, phonemes
            start = end.at


def _chunks(symbols: Sequence[str], max_length: int) -> Iterator[Sequence[str]]:
    while len(symbols) > max_length:
        end = max(
            (at + 1 for at in range(max_length // 2, max_length) if symbols[at] == " "), default=max_length
        )
        yield symbols[:end]
        symbols = symbols[end:]
    if symbols:
        yield symbols
