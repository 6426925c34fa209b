"""The processor that every kind that speaks shares: a text in, as sentences, and one audio file out."""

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
from speechfleet.worker.models.synthesis.other_language import language_warnings, open_namer
from speechfleet.worker.models.synthesis.spoken import Spoken, all_segments, store, timed_warnings
from speechfleet.worker.models.synthesis.utterances import Line, Sound, Utterance, VoiceModel
from speechfleet.worker.text.parts import TextPart, Voice, name_of
from speechfleet.worker.text.pronunciations import Lexicon
from speechfleet.worker.text.reading import Phonemes, Reader
from speechfleet.worker.text.sentences import Break, Cut, cuts
from speechfleet.worker.text.word_times import place_words

_PAUSES = {Break.PARAGRAPH: 0.5, Break.ITEM: 0.35, Break.SENTENCE: 0.2, Break.CLAUSE: 0.1}
#: A job's first utterance is decoded alone, and the next two together. That buffers the listener for a full batch.
_AWAITED = (0, 2)
#: A text is cut no finer, so that a long run of digits is still read digit by digit.
_MIN_CHARACTERS = 32


class SpeechProcessor(Processor[SpeakRequest, TextPart, Utterance, Spoken]):
    value_type = Spoken
    #: The most that the model says well in one go: of the text's characters, and of its own symbols.
    max_characters: int
    max_symbols: int
    #: Whether the last sentence gets its pause too.
    ends_with_pause = True

    def __init__(self, settings: SpeakingSettings) -> None:
        self._model, self._pronunciations, self._reader = settings.model, settings.pronunciations, Reader()
        # It takes half a second, beside the model's own load.
        self._namer = (beside := ThreadPoolExecutor(1)).submit(open_namer)
        beside.shutdown(wait=False)

    @abstractmethod
    def voice_model(self, part: TextPart, voice: Voice) -> VoiceModel: ...

    def prepare(
        self, request: SpeakRequest, part: TextPart, done: Sequence[Spoken]
    ) -> Iterator[tuple[Utterance, Piece | None]]:
        text, asked, model_of = part.text, part.script.pauses, cache(partial(self.voice_model, part))
        readings = part.readings(Lexicon(self._pronunciations, request.pronunciations))

        def read(start: int, end: int) -> Phonemes:
            return self._reader.read(model_of(part.voice_at(start)).alphabet, text, start, end, readings)

        start, rate = done[-1].until if done else part.start, model_of(part.voice).sample_rate
        utterances = self._cut(read, text, start, part.cuts(start, self.max_characters, readings))
        for number, (end, phonemes) in enumerate(utterances, len(done)):
            voice, symbols = part.voice_at(start), phonemes.symbols
            shown = partial(self._reader.rejoin, (model := model_of(voice)).alphabet.language)
            is_timed = request.words and symbols
            has_pause = bool(symbols) and (self.ends_with_pause or end.at < len(text))
            utterance = Utterance(
                request=request,
                part=part,
                voice=voice,
                voice_model=model,
                sample_rate=rate,
                start=start,
                end=end.at,
                phonemes=phonemes,
                chunks=list(_chunks(symbols, self.max_symbols)),
                words=place_words(text, (start, end.at), readings, symbols, read, shown) if is_timed else [],
                pauses=(
                    0 if start else asked.get(0, 0),
                    asked.get(end.at, _PAUSES.get(end.kind, 0) * has_pause),
                ),
            )
            is_awaited = part.number == 0 and number in _AWAITED
            yield utterance, Piece(Line(model.voice, utterance.chunks), 1, is_awaited) if symbols else None
            start = end.at

    def complete(self, item: Utterance, answer: list[Sound] | None) -> Output[Spoken]:
        return store(item, answer or [])

    def finalize(self, request: SpeakRequest, part: TextPart, values: Sequence[Spoken]) -> Speech:
        name = name_of(part.voice)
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
                *timed_warnings(values),
                *language_warnings(self._namer.result(), part, values),
            ],
        )

    def _cut(
        self, read: Callable[[int, int], Phonemes], text: str, start: int, ends: Iterable[Cut]
    ) -> Iterator[tuple[Cut, Phonemes]]:
        """An utterance that grows too long when spelt out is cut again."""
        for end in ends:
            phonemes = read(start, end.at)
            chunks = math.ceil(len(phonemes.symbols) / self.max_symbols)
            if chunks > 1 and (length := end.at - start) > _MIN_CHARACTERS:
                # To a third of the model's limit, since its memory grows with an utterance's length.
                most = max(_MIN_CHARACTERS, length // (3 * chunks))
                yield from self._cut(read, text, start, cuts(text, start, end, most))
            else:
                yield end, phonemes
            start = end.at


def _chunks(symbols: Sequence[str], most: int) -> Iterator[Sequence[str]]:
    while len(symbols) > most:
        end = max((at + 1 for at in range(most // 2, most) if symbols[at] == " "), default=most)
        yield symbols[:end]
        symbols = symbols[end:]
    if symbols:
        yield symbols
