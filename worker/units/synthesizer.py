"""What every kind that speaks shares: a text in, as sentences, and one audio file out."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.results import JobWarning, Speech
from speechfleet.contract.speech import Sentence
from speechfleet.worker.audio.encoding import change_speed, encode, output_rate
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.text.english import say_in_english
from speechfleet.worker.text.letters import pronounceable, tidy
from speechfleet.worker.text.parts import TextPart
from speechfleet.worker.text.sentences import Break, Cut, count_parts, cuts
from speechfleet.worker.units.base import Decoded, Finalized, Output, Unit

Tokens = TypeVar("Tokens")
Synthesize = Callable[[Tokens], tuple[Samples, bool]]

_PAUSES = {Break.PARAGRAPH: 0.5, Break.SENTENCE: 0.2, Break.CLAUSE: 0.1}
#: Room for the peaks that resampling and lossy formats add.
_PEAK = 0.9
#: A job's first utterance is decoded alone, and the next two together. That buffers the listener for a full batch.
_AWAITED = (0, 2)
#: One utterance on n cores is about n to this power times as fast as on one.
_SCALING = 0.6
#: A text is cut no finer, so that a long run of digits is still read digit by digit.
_LEAST_CHARACTERS = 32
_MOST_WARNINGS, _MOST_QUOTED = 100, 20


@dataclass(frozen=True)
class VoiceModel(Generic[Tokens]):
    """A model with one voice."""

    #: As in `en-us`.
    language: str
    sample_rate: int
    #: On the CPU: the model's tokens for some words, or None if they are silent, and the characters that it lacks.
    tokenize: Callable[[str], tuple[Tokens | None, str]]
    #: On the device: the tokens' audio, and whether the model reached their end.
    synthesize: Synthesize[Tokens]
    #: The same on one core, for a model that can run several utterances at once.
    synthesize_on_one_core: Synthesize[Tokens] | None = None


@dataclass(frozen=True)
class Utterance(Generic[Tokens]):
    """The text from the previous utterance's end up to `end`. It may have nothing to say."""

    request: SpeakRequest
    part: TextPart
    voice_model: VoiceModel[Tokens]
    #: There are several if spelt-out numbers have made it too long for the model.
    chunks: list[Tokens]
    end: Cut
    progress: float
    unknown: str
    characters: int
    is_awaited: bool


@dataclass(frozen=True)
class Spoken:
    until: int
    sentence: Sentence | None
    generation: int = 0
    warnings: list[JobWarning] = field(default_factory=list)


class Synthesizer(Unit[SpeakRequest, TextPart, Utterance[Tokens], Spoken]):
    value_type = Spoken
    model: str
    #: The most characters that the model says well in one go.
    most_characters: int
    #: How many utterances it synthesizes at once, each on a core of its own.
    side_by_side = 1

    @abstractmethod
    def voice_model(self, part: TextPart) -> VoiceModel[Tokens]: ...

    def prepare(
        self, request: SpeakRequest, part: TextPart, done: Sequence[Spoken]
    ) -> Iterator[Utterance[Tokens]]:
        voice_model, first = self.voice_model(part), part.start
        start = done[-1].until if done else first
        utterances = self._cut(voice_model, part.text, start, part.cuts(start, self.most_characters))
        for number, (end, chunks, unknown) in enumerate(utterances, len(done)):
            share, is_awaited = (end.at - first) / len(part.text), part.number == 0 and number in _AWAITED
            yield Utterance(
                request, part, voice_model, chunks, end, share, unknown, end.at - start, is_awaited
            )
            start = end.at

    def is_awaited(self, piece: Utterance[Tokens]) -> bool:
        return piece.is_awaited

    def weight(self, piece: Utterance[Tokens]) -> int:
        return int(bool(piece.chunks))

    def decode(self, pieces: Sequence[Utterance[Tokens]]) -> list[Decoded[Spoken]]:
        """Utterances use the cores better side by side than in turn, unless one is much the longest."""
        lengths = [line.characters for line in pieces]
        if self.side_by_side == 1 or max(lengths) * self.side_by_side**_SCALING >= sum(lengths):
            return [_synthesize(line, line.voice_model.synthesize) for line in pieces]
        with ThreadPoolExecutor(self.side_by_side) as threads:
            said = {
                id(line): threads.submit(
                    _synthesize, line, line.voice_model.synthesize_on_one_core or line.voice_model.synthesize
                )
                for line in sorted(pieces, key=lambda line: -line.characters)
            }
        return [said[id(line)].result() for line in pieces]

    def finalize(self, request: SpeakRequest, part: TextPart, values: Sequence[Spoken]) -> Finalized:
        name = part.voice if isinstance(part.voice, str) else part.voice.name
        sentences = [each.sentence for each in values if each.sentence]
        if not sentences:
            raise FleetError("invalid_request", f"{name} can pronounce none of the text. Use another voice.")
        if len({each.sample_rate for each in sentences}) > 1:
            raise FleetError(
                "unit_failed", "The job's workers have models of different sample rates for this unit."
            )
        model = self.model

        def join() -> Speech:
            url, size = part.output_folder.join(sentences)
            return Speech(
                model=model,
                audio=url,
                bytes=size,
                duration=round(sum(each.seconds for each in sentences), 3),
                sample_rate=sentences[0].sample_rate,
                format=request.format,
                voice=name,
                warnings=_warnings(values),
            )

        return join if count_parts(part.text) > 1 else join()

    def _cut(
        self, voice_model: VoiceModel[Tokens], text: str, start: int, ends: Iterable[Cut]
    ) -> Iterator[tuple[Cut, list[Tokens], str]]:
        """Each utterance's end, tokens and unknown characters. One that grows too long when spelt out is cut again."""
        for end in ends:
            chunks, unknown = self._tokenize(voice_model, text[start : end.at])
            if len(chunks) > 1 and (length := end.at - start) > _LEAST_CHARACTERS:
                # To a third of the model's limit, since its memory grows with an utterance's length.
                most = max(_LEAST_CHARACTERS, length // (3 * len(chunks)))
                yield from self._cut(voice_model, text, start, cuts(text, start, end, most))
            else:
                yield end, chunks, unknown
            start = end.at

    def _tokenize(self, voice_model: VoiceModel[Tokens], written: str) -> tuple[list[Tokens], str]:
        language, text = voice_model.language.partition("-")[0], tidy(written)
        text, unknown = pronounceable(text, language)
        if language == "en":
            text = say_in_english(text, day_first=voice_model.language != "en-us")
        chunks, start = [], 0
        for end in cuts(text, 0, Cut(len(text), Break.SENTENCE), self.most_characters):
            words, start = text[start : end.at], end.at
            tokens, missing = voice_model.tokenize(words) if re.search(r"[^\W_]", words) else (None, "")
            chunks += [] if tokens is None else [tokens]
            unknown += missing
        return chunks, unknown


def _synthesize(line: Utterance[Tokens], synthesize: Synthesize[Tokens]) -> Decoded[Spoken]:
    return partial(_store, line, [synthesize(chunk) for chunk in line.chunks])


def _store(line: Utterance[Tokens], runs: Sequence[tuple[Samples, bool]]) -> Output[Spoken]:
    request, rate, voice = line.request, line.voice_model.sample_rate, line.part.voice
    warnings = []
    if unknown := "".join(dict.fromkeys(line.unknown)):
        message = f"The voice can't pronounce {unknown[:_MOST_QUOTED]!r}. It said what comes nearest, or left it out."
        warnings.append(JobWarning(code="unpronounceable", message=message))
    if not all(is_whole for _, is_whole in runs):
        message = "The model didn't come to the end of a sentence, so it may be cut short or garbled."
        warnings.append(JobWarning(code="unreliable_speech", message=message))
    sentence = None
    if runs:
        pause = np.zeros(round(_PAUSES.get(line.end.kind, 0) * rate), np.float32)
        samples = change_speed(
            np.concatenate([*(_level(run) for run, _ in runs), pause]), rate, request.speed
        )
        data, count = encode(samples, rate, request.format, request.sample_rate)
        sentence = Sentence(
            url=line.part.output_folder.save(data),
            bytes=len(data),
            format=request.format,
            sample_rate=output_rate(request.format, request.sample_rate or rate),
            samples=count,
        )
    said = Spoken(line.end.at, sentence, 0 if isinstance(voice, str) else voice.generation, warnings)
    return Output(said, line.progress, [sentence] if sentence else [])


def _level(samples: Samples) -> Samples:
    if not (np.isfinite(peak := np.abs(samples).max(initial=0)) and peak):
        raise FleetError("unit_failed", "The model gave no sound for a sentence.")
    levelled: Samples = samples * np.float32(_PEAK / peak)
    return levelled


def _warnings(values: Sequence[Spoken]) -> list[JobWarning]:
    """The warnings, with their times in the whole file. Past the limit, a code's last warning covers the rest."""
    found: list[JobWarning] = []
    last: dict[str, JobWarning] = {}
    clock, generation = 0.0, values[0].generation
    for said in values:
        start, clock = round(clock, 3), clock + (said.sentence.seconds if said.sentence else 0)
        changed = JobWarning(code="voice_changed", message="The voice was replaced while the job ran.")
        for warning in [*said.warnings, *([changed] if said.generation != generation else [])]:
            if len(found) < _MOST_WARNINGS or warning.code not in last:
                last[warning.code] = warning.model_copy(update={"start": start})
                found.append(last[warning.code])
            last[warning.code].end = round(clock, 3)
        generation = said.generation
    return found
