"""From an utterance's sound to a stored sentence, and from all of a job's to its warnings and segments."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_SPEED, MIN_SPEED
from speechfleet.contract.results import JobWarning, Segment
from speechfleet.contract.speech import Sentence
from speechfleet.contract.voices import fold_voice
from speechfleet.worker.audio.encoding import change_speed, encode, output_rate
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.synthesis.utterances import Sound, Utterance
from speechfleet.worker.text.parts import name_of
from speechfleet.worker.text.word_times import time_words

#: Room for the peaks that resampling and lossy formats add.
_PEAK = 0.9
#: These are about the model, so one of each covers the whole job.
_ONCE = ("option_ignored", "rough_times")
_MAX_WARNINGS, _MAX_QUOTED = 100, 20


@dataclass(frozen=True)
class Spoken:
    until: int
    sentence: Sentence | None
    generation: int = 0
    warnings: list[JobWarning] = field(default_factory=list)
    #: Stored parts may lack both.
    voice: str = ""
    language: str = ""
    #: Its times count from the sentence's start.
    segment: Segment | None = None
    is_pause: bool = False


def store(line: Utterance, sounds: Sequence[Sound]) -> Output[Spoken]:
    request, rate, voice = line.request, line.voice_model.sample_rate, line.voice
    sentence = segment = None
    if sounds or any(line.pauses):
        speed = min(MAX_SPEED, max(MIN_SPEED, request.speed * line.part.script.style_at(line.start).rate))
        before, after = (np.zeros(round(each * rate / request.speed), np.float32) for each in line.pauses)
        said = (
            [change_speed(np.concatenate([_level(each.samples) for each in sounds]), rate, speed)]
            if sounds
            else []
        )
        wanted = request.sample_rate or line.sample_rate
        data, count = encode(np.concatenate([before, *said, after]), rate, request.format, wanted)
        sentence = Sentence(
            url=line.part.output_folder.save(data),
            bytes=len(data),
            format=request.format,
            sample_rate=output_rate(request.format, wanted),
            samples=count,
        )
        if line.words:
            edges = (len(before) + _edges(line, sounds) / speed) / rate
            segment = time_words(line.words, edges.tolist(), name_of(voice))
    generation, warnings = 0 if isinstance(voice, str) else voice.generation, list(_doubts(line, sounds))
    language = line.voice_model.alphabet.language
    spoken = Spoken(line.end, sentence, generation, warnings, name_of(voice), language, segment, not sounds)
    progress = (line.end - line.part.start) / len(line.part.text)
    return Output(spoken, progress, [sentence] if sentence else [])


def clock_of(values: Sequence[Spoken]) -> list[float]:
    """When each starts in the whole file, and then the file's end."""
    seconds = (each.sentence.seconds if each.sentence else 0 for each in values)
    return [round(each, 3) for each in itertools.accumulate(seconds, initial=0)]


def all_segments(values: Sequence[Spoken]) -> list[Segment]:
    segments = []
    for said, start in zip(values, clock_of(values), strict=False):
        if said.segment:
            segments.append(segment := said.segment.model_copy(deep=True))
            for each in (segment, *(segment.words or ())):
                each.start, each.end = round(start + each.start, 3), round(start + each.end, 3)
    return segments


def timed_warnings(values: Sequence[Spoken]) -> list[JobWarning]:
    """The warnings, with their times in the whole file. Past the limit, a code's last warning covers the rest."""
    found: list[JobWarning] = []
    last: dict[str, JobWarning] = {}
    generations: dict[str, int] = {}
    changed = JobWarning(code="voice_changed", message="The voice was replaced while the job ran.")
    for said, (start, end) in zip(values, itertools.pairwise(clock_of(values)), strict=True):
        has_changed = (
            generations.get(voice := fold_voice(said.voice), generations.get("", said.generation))
            != said.generation
        )
        for warning in [*said.warnings, *[changed] * has_changed]:
            if warning.code not in last or (len(found) < _MAX_WARNINGS and warning.code not in _ONCE):
                last[warning.code] = warning.model_copy(update={"start": start})
                found.append(last[warning.code])
            last[warning.code].end = end
        generations[voice] = said.generation
    return found


def _doubts(line: Utterance, sounds: Sequence[Sound]) -> Iterator[JobWarning]:
    if unknown := "".join(dict.fromkeys(line.phonemes.unknown)):
        message = f"The voice can't pronounce {unknown[:_MAX_QUOTED]!r}. It said what comes nearest, or left it out."
        yield JobWarning(code="unpronounceable", message=message)
    if not all(each.is_whole for each in sounds):
        message = "The model didn't come to the end of a sentence, so it may be cut short or garbled."
        yield JobWarning(code="unreliable_speech", message=message)
    if line.phonemes.skipped_ipa:
        message = "This model takes no IPA, so it read the word as written. Give a respelling."
        yield JobWarning(code="option_ignored", message=message)
    if line.words and any(each.edges is None for each in sounds):
        message = "This model gives no durations, so each sentence's time is shared out by its letters."
        yield JobWarning(code="rough_times", message=message)


def _edges(line: Utterance, sounds: Sequence[Sound]) -> np.ndarray:
    edges, start = [0.0], 0
    for symbols, sound in zip(line.chunks, sounds, strict=True):
        own = np.linspace(*sound.loud_span(), len(symbols) + 1) if sound.edges is None else sound.edges
        edges[-1:] = (start + np.clip(own, 0, len(sound.samples))).tolist()
        start += len(sound.samples)
    return np.array(edges)


def _level(samples: Samples) -> Samples:
    if not (np.isfinite(peak := np.abs(samples).max(initial=0)) and peak):
        raise FleetError("unit_failed", "The model gave no sound for a sentence.")
    levelled: Samples = samples * np.float32(_PEAK / peak)
    return levelled
