"""Encoding and storing each utterance's audio, and putting a job's segments and warnings on one timeline."""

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
from speechfleet.worker.models.synthesis.text_part import voice_name
from speechfleet.worker.models.synthesis.utterances import TtsAudio, TtsUtterance
from speechfleet.worker.text.word_times import time_words

#: Audio is normalised to this peak, which leaves headroom for the overshoot of resampling and lossy codecs.
_PEAK = 0.9
#: The codes of warnings that describe the model and not the text, so that a job gets each only once.
_ONCE_PER_JOB = ("option_ignored", "rough_times")
_MAX_WARNINGS = 100
_MAX_QUOTED_CHARACTERS = 20


@dataclass(frozen=True)
class SpokenUtterance:
    """What a part saves for each utterance. Other releases read it, so the fields must stay compatible."""

    #: The position in the text at which the utterance ends.
    until: int
    sentence: Sentence | None
    #: The version of the enrolled voice that spoke, which counts its uploads from 1. Zero for a built-in voice.
    generation: int = 0
    warnings: list[JobWarning] = field(default_factory=list)
    #: `voice` and `language` are empty in values that an older release saved.
    voice: str = ""
    language: str = ""
    #: The utterance's word times, counted from the start of its own audio.
    segment: Segment | None = None
    is_pause: bool = False


def store_utterance(utterance: TtsUtterance, chunk_audio: Sequence[TtsAudio]) -> Output[SpokenUtterance]:
    """Apply an utterance's speed and pauses, encode its audio, and save that in the job's output folder."""
    request = utterance.request
    voice = utterance.voice
    rate = utterance.voice_model.sample_rate
    sentence = segment = None
    if chunk_audio or any(utterance.pauses):
        speed = min(
            MAX_SPEED, max(MIN_SPEED, request.speed * utterance.part.script.style_at(utterance.start).rate)
        )
        before, after = (
            np.zeros(round(each * rate / request.speed), np.float32) for each in utterance.pauses
        )
        speech = []
        if chunk_audio:
            joined = np.concatenate([_normalize_peak(each.samples) for each in chunk_audio])
            speech.append(change_speed(joined, rate, speed))
        wanted = request.sample_rate or utterance.sample_rate
        data, count = encode(np.concatenate([before, *speech, after]), rate, request.format, wanted)
        sentence = Sentence(
            url=utterance.part.output_folder.save(data),
            bytes=len(data),
            format=request.format,
            sample_rate=output_rate(request.format, wanted),
            samples=count,
        )
        if utterance.words:
            edges = (len(before) + _symbol_edges(utterance, chunk_audio) / speed) / rate
            segment = time_words(utterance.words, edges.tolist(), voice_name(voice))
    spoken = SpokenUtterance(
        until=utterance.end,
        sentence=sentence,
        generation=0 if isinstance(voice, str) else voice.generation,
        warnings=list(_utterance_warnings(utterance, chunk_audio)),
        voice=voice_name(voice),
        language=utterance.voice_model.alphabet.language,
        segment=segment,
        is_pause=not chunk_audio,
    )
    progress = (utterance.end - utterance.part.start) / len(utterance.part.text)
    used = {
        "characters": utterance.end - utterance.start,
        "audio_seconds": sentence.seconds if sentence else 0,
    }
    return Output(spoken, progress, [sentence] if sentence else [], used)


def start_times(values: Sequence[SpokenUtterance]) -> list[float]:
    """The time at which each utterance starts in the joined file, followed by the file's end."""
    seconds = (each.sentence.seconds if each.sentence else 0 for each in values)
    return [round(each, 3) for each in itertools.accumulate(seconds, initial=0)]


def all_segments(values: Sequence[SpokenUtterance]) -> list[Segment]:
    segments = []
    for value, start in zip(values, start_times(values), strict=False):
        if value.segment:
            segment = value.segment.model_copy(deep=True)
            segments.append(segment)
            for each in (segment, *(segment.words or ())):
                each.start, each.end = round(start + each.start, 3), round(start + each.end, 3)
    return segments


def timed_warnings(values: Sequence[SpokenUtterance]) -> list[JobWarning]:
    """All utterances' warnings, with their times in the joined file.

    Once there are `_MAX_WARNINGS`, a repeated warning only extends the time span of the last one with its code.
    """
    found: list[JobWarning] = []
    last: dict[str, JobWarning] = {}
    generations: dict[str, int] = {}
    changed = JobWarning(code="voice_changed", message="The voice was replaced while the job ran.")
    for value, (start, end) in zip(values, itertools.pairwise(start_times(values)), strict=True):
        voice = fold_voice(value.voice)
        # An utterance that an older release saved has no voice name, so its voice's generation is kept under "".
        previous = generations.get(voice, generations.get("", value.generation))
        warnings = value.warnings if previous == value.generation else [*value.warnings, changed]
        for warning in warnings:
            if warning.code not in last or (len(found) < _MAX_WARNINGS and warning.code not in _ONCE_PER_JOB):
                last[warning.code] = warning.model_copy(update={"start": start})
                found.append(last[warning.code])
            last[warning.code].end = end
        generations[voice] = value.generation
    return found


def _utterance_warnings(utterance: TtsUtterance, chunk_audio: Sequence[TtsAudio]) -> Iterator[JobWarning]:
    if unknown := "".join(dict.fromkeys(utterance.phonemes.unknown)):
        quoted = unknown[:_MAX_QUOTED_CHARACTERS]
        message = f"The voice can't pronounce {quoted!r}. It said what comes nearest, or left it out."
        yield JobWarning(code="unpronounceable", message=message)
    if not all(each.is_complete for each in chunk_audio):
        message = "The model didn't reach the end of a sentence, so it may be cut short or garbled."
        yield JobWarning(code="unreliable_speech", message=message)
    if utterance.phonemes.skipped_ipa:
        message = "This model takes no IPA, so it read the word as written. Give a respelling."
        yield JobWarning(code="option_ignored", message=message)
    if utterance.words and any(each.edges is None for each in chunk_audio):
        message = "This model gives no durations, so word times are estimated from the number of letters."
        yield JobWarning(code="rough_times", message=message)


def _symbol_edges(utterance: TtsUtterance, chunk_audio: Sequence[TtsAudio]) -> np.ndarray:
    """The sample at which each symbol starts in the utterance's joined chunks, followed by the last one's end."""
    edges = [0.0]
    start = 0
    for symbols, audio in zip(utterance.chunks, chunk_audio, strict=True):
        chunk_edges = (
            np.linspace(*audio.loud_span(), len(symbols) + 1) if audio.edges is None else audio.edges
        )
        edges[-1:] = (start + np.clip(chunk_edges, 0, len(audio.samples))).tolist()
        start += len(audio.samples)
    return np.array(edges)


def _normalize_peak(samples: Samples) -> Samples:
    peak = np.abs(samples).max(initial=0)
    if peak == 0 or not np.isfinite(peak):
        raise FleetError("unit_failed", "The model gave silent or invalid audio for a sentence.")
    levelled: Samples = samples * np.float32(_PEAK / peak)
    return levelled
