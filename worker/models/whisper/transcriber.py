"""From windows to segments: detecting the language, decoding, and retrying a window that went wrong."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from speechfleet.contract.results import JobWarning, Segment
from speechfleet.worker.audio.samples import RATE, level
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.recognition.window_warnings import (
    overflow_error,
    unread_speech_warning,
    window_warning,
    wrong_language_warning,
)
from speechfleet.worker.models.runtime.loops import before_loop
from speechfleet.worker.models.whisper.checkpoint import Shape
from speechfleet.worker.models.whisper.coverage import cut_at_pauses, may_lack_text, repeats, uncovered
from speechfleet.worker.models.whisper.endings import may_run_past_audio
from speechfleet.worker.models.whisper.engine import Engine, Hypothesis, PositionSpans
from speechfleet.worker.models.whisper.features import positions_in
from speechfleet.worker.models.whisper.language import LanguageScores, LanguageTracker, spans_of
from speechfleet.worker.models.whisper.pieces import DecodeOptions, Passage, WhisperInput
from speechfleet.worker.models.whisper.segments import (
    RawSegment,
    read_raw_segments,
    to_segments,
    unread_speech,
)
from speechfleet.worker.models.whisper.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary
from speechfleet.worker.models.whisper.words import WordTiming, known_text, time_words

#: How many times over a window may be split and decoded again, which bounds the work that a bad window costs.
_MAX_DEPTH = 3
_MIN_SPLIT_SECONDS = 4
#: People speak three to five tokens a second. Below this rate the model has skipped speech, so the
#: window is split and decoded again.
_MIN_TOKENS_PER_SECOND = 1.5
#: The minimum token rate for a window that comes from a split. It is stricter, to catch a repeated
#: sentence that the model wrote only once.
_MIN_RETRY_TOKENS_PER_SECOND = 2.5
_RETRY_TEMPERATURE = 0.5
#: If a segment starts or ends this long after the audio's end, padding the window to less than 30 s has misled the
#: model. The window is then decoded again with full padding.
_LATE_START_SECONDS, _LATE_END_SECONDS = 0.5, 3
#: Whisper takes a window for silence if its no-speech probability is high and its mean log probability is low.
_NO_SPEECH_PROBABILITY, _NO_SPEECH_LOG_PROBABILITY = 0.6, -1.0
#: A window is checked for too few tokens a second only if it has at least this much speech.
_MIN_JUDGED_SECONDS = 3
#: Speech that got no words is reported in a warning from this length on.
_MIN_UNREAD_SECONDS = 1.5
_MAX_TRACKED_JOBS = 1024


@dataclass
class Draft:
    """A window that is being transcribed, with its segments and warnings so far."""

    window: Window
    #: What `Engine.features` gave for the window.
    features: Any
    decode_options: DecodeOptions
    language: str | None
    #: How many times the original window was cut to get this one.
    depth: int
    spans: list[tuple[float, float]]
    passages: list[Passage] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)


#: A draft, and the windows that were cut from it to be decoded again.
_Cut = tuple[Draft, Sequence[Window]]


@dataclass
class _Reading:
    """A hypothesis that is kept, unless its word times show that it is wrong."""

    draft: Draft
    encoded: Any
    hypothesis: Hypothesis
    segments: list[Segment]
    #: The audio that the model transcribed, and what is left if it stopped before the speech did.
    read: Window
    rest: Window | None = None
    is_unreliable: bool = False
    #: The model may skip a sentence, or finish one that was cut off. Word times show both.
    may_have_gaps: bool = False
    may_run_on: bool = False
    timing: WordTiming | None = None

    @property
    def processor_needs_times(self) -> bool:
        return self.may_run_on or self.draft.decode_options.words


class Transcriber:
    def __init__(
        self, engine: Engine[Any, Any], vocabulary: Vocabulary, shape: Shape, *, short_windows: bool
    ) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._lead = shape.attention_lead
        self._short = short_windows
        self._codes = codes = list(vocabulary.languages)
        self._tracker_of = lru_cache(_MAX_TRACKED_JOBS)(lambda job_key: LanguageTracker(len(codes)))

    def warm_up(self) -> None:
        """Run the encoder and the decoder once, since a missing library or out-of-memory shows only when they run."""
        samples = np.zeros(RATE // 10, np.float32)
        audio_positions = positions_in(len(samples))
        (window,) = self._engine.encode([self._engine.features(samples)], short=True)
        if self._vocabulary.multilingual:
            self._engine.languages([window], [PositionSpans([range(audio_positions)], audio_positions)])
        else:
            self._engine.generate([window], [self._vocabulary.prompt([], "en", translate=False)], 0)

    def draft(self, model_input: WhisperInput, features: Any) -> Draft:
        options = model_input.decode_options
        return Draft(model_input.window, features, options, options.language, 0, model_input.spans)

    def transcribe(self, drafts: Sequence[Draft]) -> None:
        """Fill in each draft's `passages` and `warnings`."""
        if not drafts:
            return
        encoded = self._engine.encode([draft.features for draft in drafts], short=self._short)
        further = self._find_languages(drafts, encoded)
        known = [(draft, window) for draft, window in zip(drafts, encoded, strict=True) if draft.language]
        hypotheses = self._generate(known, 0)
        # Retries are batched too: on a GPU, a window alone takes nearly as long as a full batch.
        if self._short:
            misled = [at for at, (draft, _) in enumerate(known) if self._was_misled(draft, hypotheses[at])]
            retried = self._decode_fully_padded([known[at][0] for at in misled], 0)
            for at, hypothesis in zip(misled, retried, strict=True):
                hypotheses[at] = hypothesis
        readings = []
        for (draft, encoded_window), hypothesis in zip(known, hypotheses, strict=True):
            if halves := self._halves_to_retry(draft, hypothesis):
                further.append((draft, halves))
            else:
                readings.append(self._reading(draft, encoded_window, hypothesis))
        self._align(readings)
        further += [(reading.draft, self._keep_covered(reading)) for reading in readings]
        self._transcribe_further(further)

    def _generate(self, encoded: Sequence[tuple[Draft, Any]], temperature: float) -> list[Hypothesis]:
        prompts = [self._prompt(draft) for draft, _ in encoded]
        return self._engine.generate([window for _, window in encoded], prompts, temperature)

    def _find_languages(self, drafts: Sequence[Draft], encoded: Sequence[Any]) -> list[_Cut]:
        """Set each draft's language. One whose language changes midway gets none, and is returned cut in two."""
        chosen = [at for at, draft in enumerate(drafts) if draft.spans]
        spans = [_as_positions(drafts[at].window, drafts[at].spans) for at in chosen]
        found = self._engine.languages([encoded[at] for at in chosen], spans)
        scored = []
        for at, probabilities in zip(chosen, found, strict=True):
            draft = drafts[at]
            _check_finite(draft.window, probabilities[0].sum())
            scores = LanguageScores(draft.window, draft.spans, probabilities, self._codes)
            if draft.language is None:
                scored.append((draft, scores))
            elif other := scores.contradicts(draft.language):
                draft.warnings.append(wrong_language_warning(draft.language, other))
        for draft, scores in scored:
            self._tracker_of(draft.decode_options.job_key).observe(scores)
        cuts: list[_Cut] = []
        for draft, scores in scored:
            change = scores.change() if draft.depth < _MAX_DEPTH else None
            if change:
                cuts.append((draft, draft.window.split(change, change)))
            else:
                draft.language = self._tracker_of(draft.decode_options.job_key).choose(scores)
        return cuts

    def _was_misled(self, draft: Draft, hypothesis: Hypothesis) -> bool:
        """Whether a hypothesis has faults that padding to less than 30 s can cause, so that full padding may help."""
        end = draft.window.end
        return self._is_bad(hypothesis) or any(
            each.start > end + _LATE_START_SECONDS or (each.end or 0) > end + _LATE_END_SECONDS
            for each in self._raw_segments(draft, hypothesis.tokens)
        )

    def _halves_to_retry(self, draft: Draft, hypothesis: Hypothesis) -> Sequence[Window]:
        """Split a window that went wrong, in its middle third.

        That also helps where the speech really does repeat, or is too dense for the token limit.
        """
        window = draft.window
        can_split = window.seconds >= _MIN_SPLIT_SECONDS and draft.depth < _MAX_DEPTH
        if can_split and (self._is_bad(hypothesis) or self._has_too_few_tokens(draft, hypothesis)):
            return window.split(window.start + window.seconds / 3, window.end - window.seconds / 3)
        return ()

    def _has_too_few_tokens(self, draft: Draft, hypothesis: Hypothesis) -> bool:
        count = sum(token < self._vocabulary.end for token in hypothesis.tokens)
        spoken = draft.window.speech_seconds()
        min_rate = _MIN_RETRY_TOKENS_PER_SECOND if draft.depth else _MIN_TOKENS_PER_SECOND
        return spoken >= _MIN_JUDGED_SECONDS and count < min_rate * spoken

    def _reading(self, draft: Draft, encoded: Any, hypothesis: Hypothesis) -> _Reading:
        if self._is_bad(hypothesis):
            (sampled,) = self._decode_fully_padded([draft], _RETRY_TEMPERATURE)
            if self._is_bad(sampled):
                return self._unreliable_reading(draft, encoded, hypothesis)
            hypothesis = sampled
        window = draft.window
        is_silent = (
            hypothesis.no_speech_probability > _NO_SPEECH_PROBABILITY
            and hypothesis.mean_log_probability < _NO_SPEECH_LOG_PROBABILITY
        )
        raw_segments = [] if is_silent else self._raw_segments(draft, hypothesis.tokens)
        rest = unread_speech(raw_segments, window) if raw_segments else window
        read = window.frames(0, max(1, _frame_at(window, rest.start))) if rest else window
        segments = to_segments(raw_segments, window, rest.start if rest else None)
        reading = _Reading(draft, encoded, hypothesis, segments, read, rest)
        if segments and not draft.decode_options.translate:
            reading.may_have_gaps = may_lack_text(segments, read)
            is_in_last_part = draft.decode_options.is_in_last_part
            reading.may_run_on = not rest and may_run_past_audio(
                raw_segments, window, is_in_last_part=is_in_last_part
            )
        return reading

    def _unreliable_reading(self, draft: Draft, encoded: Any, hypothesis: Hypothesis) -> _Reading:
        """Read a hypothesis that looped or hit the token limit, with a warning. A loop is cut to its first copy."""
        _check_finite(draft.window, hypothesis.mean_log_probability)
        cut = before_loop(hypothesis.tokens, self._vocabulary.end)
        segments = to_segments(self._raw_segments(draft, cut or hypothesis.tokens), draft.window)
        fault = "reached its limit of tokens" if cut is None else "kept repeating itself"
        message = f"The model {fault}, so the text may be wrong or cut short"
        draft.warnings.append(window_warning(draft.window, "unreliable_text", message))
        return _Reading(draft, encoded, hypothesis, segments, draft.window, is_unreliable=True)

    def _align(self, readings: Sequence[_Reading]) -> None:
        """Set the `timing` of the readings that need word times, all in one batch."""
        chosen = [
            each for each in readings if each.segments and (each.may_have_gaps or each.processor_needs_times)
        ]
        texts = [
            known_text(
                self._vocabulary, self._prompt(each.draft, with_context=False), each.read, each.segments
            )
            for each in chosen
        ]
        alignments = self._engine.align([each.encoded for each in chosen], texts)
        for reading, alignment in zip(chosen, alignments, strict=True):
            reading.timing = WordTiming(alignment, reading.read.start, reading.read.end)

    def _keep_covered(self, reading: _Reading) -> Sequence[Window]:
        """Keep a reading if its text covers the speech. Returns the windows that must be decoded again."""
        draft, segments, rest = reading.draft, reading.segments, reading.rest
        window = draft.window
        can_retry = draft.depth < _MAX_DEPTH and not reading.is_unreliable
        gaps = []
        if reading.timing and reading.may_have_gaps:
            timed = time_words(reading.timing.alignment, self._vocabulary, reading.read, segments, self._lead)
            words = itertools.chain.from_iterable(segment.words or () for segment in timed)
            gaps = uncovered([(word.start, word.end) for word in words], reading.read)
        doubted = [(window.start, window.end)] if repeats(segments) else gaps
        if doubted and can_retry:
            shorter = cut_at_pauses(window, doubted)
            if len(shorter) > 1:
                return shorter

        draft.passages.append(_passage(reading))
        for start, end in gaps:
            if window.speech_seconds(start, end) >= _MIN_UNREAD_SECONDS:
                gap = window.frames(_frame_at(window, start), _frame_at(window, end))
                draft.warnings.append(unread_speech_warning(gap))
        if rest and segments and can_retry:
            return [rest]
        if rest and rest.speech_seconds() >= _MIN_UNREAD_SECONDS:
            draft.warnings.append(unread_speech_warning(rest))
        return []

    def _transcribe_further(self, further: Sequence[_Cut]) -> None:
        """Transcribe the windows that were cut from each draft, and append their segments and warnings to it."""
        children = []
        for draft, windows in further:
            for window in windows:
                trimmed = window.trimmed()
                if len(trimmed.samples):
                    children.append((draft, self._child_draft(draft, trimmed)))
        self.transcribe([child for _, child in children])
        for draft, child in children:
            draft.passages += child.passages
            draft.warnings += child.warnings

    def _child_draft(self, draft: Draft, window: Window) -> Draft:
        features = self._engine.features(level(window.samples))
        spans = [] if draft.language else spans_of(window)
        return Draft(window, features, draft.decode_options, draft.language, draft.depth + 1, spans)

    def _decode_fully_padded(self, drafts: Sequence[Draft], temperature: float) -> list[Hypothesis]:
        """Decode with each window padded to the full 30 s, in groups that fit a batch at that length."""
        hypotheses = []
        size = max(1, self._engine.batch_seconds // 30)
        for first in range(0, len(drafts), size):
            group = drafts[first : first + size]
            encoded = self._engine.encode([draft.features for draft in group], short=False)
            hypotheses += self._generate(list(zip(group, encoded, strict=True)), temperature)
        return hypotheses

    def _is_bad(self, hypothesis: Hypothesis) -> bool:
        """Whether decoding hit the token limit, fell into a loop, or gave NaN."""
        if not math.isfinite(hypothesis.mean_log_probability):
            return True
        return not hypothesis.finished or before_loop(hypothesis.tokens, self._vocabulary.end) is not None

    def _prompt(self, draft: Draft, *, with_context: bool = True) -> list[int]:
        assert draft.language is not None
        options = draft.decode_options
        context = options.context if with_context else ()
        return self._vocabulary.prompt(context, draft.language, translate=options.translate)

    def _raw_segments(self, draft: Draft, tokens: Sequence[int]) -> list[RawSegment]:
        return read_raw_segments(tokens, draft.window, self._vocabulary)


def _passage(reading: _Reading) -> Passage:
    hypothesis = reading.hypothesis
    if reading.draft.decode_options.scores:
        for segment in reading.segments:
            segment.avg_logprob = round(hypothesis.mean_log_probability, 4)
            segment.no_speech_prob = round(hypothesis.no_speech_probability, 4)
    timing = reading.timing if reading.processor_needs_times else None
    return Passage(reading.segments, reading.draft.language, timing, reading.may_run_on)


def _check_finite(window: Window, score: float) -> None:
    if not math.isfinite(score):
        raise overflow_error(window)


def _frame_at(window: Window, time: float) -> int:
    return round((time - window.start) / FRAME_SECONDS)


def _as_positions(window: Window, times: Sequence[tuple[float, float]]) -> PositionSpans:
    def position(time: float) -> int:
        return round((time - window.start) / SECONDS_PER_TIMESTAMP)

    ranges = [range(position(start), position(end)) for start, end in times]
    return PositionSpans(ranges, positions_in(len(window.samples)))
