"""From windows to segments: the language, the first attempt, and what is done when that goes wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from speechfleet.contract.results import JobWarning, Segment
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.recognition.recognizer import UNREAD_SPEECH, Said, window_warning
from speechfleet.worker.models.whisper.checkpoint import Shape
from speechfleet.worker.models.whisper.coverage import cut_at_pauses, may_lack_text, repeats, uncovered
from speechfleet.worker.models.whisper.engine import Attempt, Engine, Spans
from speechfleet.worker.models.whisper.features import Spectrogram, positions_in
from speechfleet.worker.models.whisper.language import LanguageTracker, Reading, spans_of
from speechfleet.worker.models.whisper.loops import before_loop
from speechfleet.worker.models.whisper.segments import Phrase, read_phrases, to_segments, unread_speech
from speechfleet.worker.models.whisper.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary
from speechfleet.worker.models.whisper.words import time_words

#: How often a window may be cut again, which bounds the work that a bad one costs.
_MAX_DEPTH = 3
_MIN_SPLIT_SECONDS = 4
#: People say three to five. With far fewer, the model has skipped something.
_MIN_TOKENS_A_SECOND = 1.5
#: A retried piece has a higher minimum, since the model may write a repeated sentence only once.
_MIN_TOKENS_A_SECOND_AGAIN = 2.5
_RETRY_TEMPERATURE = 0.5
#: A phrase that begins or ends this long after the sound shows that the short padding misled the model.
_LATE_START_SECONDS, _LATE_END_SECONDS = 0.5, 3
#: Whisper's own test for a window with nothing said in it.
_NO_SPEECH_PROBABILITY, _NO_SPEECH_LOG_PROBABILITY = 0.6, -1.0
_SURELY_SPEECH_SECONDS = 3
#: So much speech with no words is warned of.
_WARNED_SECONDS = 1.5
_TRACKED_JOBS = 1024


@dataclass(frozen=True)
class DecodeOptions:
    """One job's options, shared by its windows and by no other job's."""

    language: str | None
    translate: bool
    #: The prompt and the keywords.
    context: Sequence[int]
    #: Names the job, so that its windows share one `LanguageTracker`.
    job_key: str
    words: bool = False
    scores: bool = False


class Query(NamedTuple):
    """A window for the model."""

    window: Window
    #: Its samples at an ordinary level, and their spectrogram if the processor has made that.
    levelled: Samples
    spectrogram: Spectrogram | None
    decode_options: DecodeOptions
    #: The times to detect the language in, unless the job names one.
    spans: list[tuple[float, float]]


class Text(NamedTuple):
    said: list[Said]
    warnings: list[JobWarning]


@dataclass
class Draft:
    """A window on its way to text."""

    window: Window
    #: The engine's own.
    features: Any
    decode_options: DecodeOptions
    language: str | None
    depth: int
    spans: list[tuple[float, float]]
    said: list[Said] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)


class Transcriber:
    def __init__(
        self, engine: Engine[Any, Any], vocabulary: Vocabulary, shape: Shape, *, short_windows: bool
    ) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._lead = shape.attention_lead
        self._short = short_windows
        self._tracker_of = lru_cache(_TRACKED_JOBS)(lambda job_key: LanguageTracker())

    def warm_up(self) -> None:
        """Run the encoder and the decoder once. A missing library or a full device shows only then."""
        heard = positions_in(len(samples := np.zeros(RATE // 10, np.float32)))
        (window,) = self._engine.encode([self._engine.features(samples)], short=True)
        if self._vocabulary.multilingual:
            self._engine.languages([window], [Spans([range(heard)], heard)])
        else:
            self._engine.generate([window], [self._vocabulary.prompt([], "en", translate=False)], 0)

    def draft(self, query: Query, features: Any) -> Draft:
        options = query.decode_options
        return Draft(query.window, features, options, options.language, 0, query.spans)

    def transcribe(self, drafts: Sequence[Draft]) -> None:
        """Fill in each draft's `said` and `warnings`."""
        if not drafts:
            return
        encoded = self._engine.encode([draft.features for draft in drafts], short=self._short)
        self._find_languages(drafts, encoded)
        known = [(draft, window) for draft, window in zip(drafts, encoded, strict=True) if draft.language]
        attempts = self._generate(known, 0)
        # Retries are batched too: on a GPU, a window alone takes nearly as long as a full batch.
        misled = [
            at for at, (draft, _) in enumerate(known) if self._short and self._was_misled(draft, attempts[at])
        ]
        for at, attempt in zip(misled, self._again([known[at][0] for at in misled], 0), strict=True):
            attempts[at] = attempt
        self._add(
            [(each[0], self._settle(*each, attempt)) for each, attempt in zip(known, attempts, strict=True)]
        )

    def _generate(self, encoded: Sequence[tuple[Draft, Any]], temperature: float) -> list[Attempt]:
        prompts = [self._prompt(draft) for draft, _ in encoded]
        return self._engine.generate([window for _, window in encoded], prompts, temperature)

    def _find_languages(self, drafts: Sequence[Draft], encoded: Sequence[Any]) -> None:
        """Give each draft its language. One that holds two is transcribed here, in halves, and gets none."""
        unknown = [at for at, draft in enumerate(drafts) if draft.language is None]
        times = [drafts[at].spans for at in unknown]
        spans = [_as_positions(drafts[at].window, own) for at, own in zip(unknown, times, strict=True)]
        found = self._engine.languages([encoded[at] for at in unknown], spans)
        readings = [
            (drafts[at], Reading(drafts[at].window, own, probabilities))
            for at, own, probabilities in zip(unknown, times, found, strict=True)
        ]
        for draft, reading in readings:
            self._tracker_of(draft.decode_options.job_key).observe(reading)
        for draft, reading in readings:
            if draft.depth < _MAX_DEPTH and (change := reading.change()):
                self._add([(draft, draft.window.split(change, change))])
            else:
                draft.language = self._tracker_of(draft.decode_options.job_key).choose(reading)

    def _was_misled(self, draft: Draft, attempt: Attempt) -> bool:
        """Whether the short padding may be why the attempt went wrong."""
        end = draft.window.end
        return self._is_bad(attempt) or any(
            each.start > end + _LATE_START_SECONDS or (each.end or 0) > end + _LATE_END_SECONDS
            for each in self._phrases(draft, attempt.tokens)
        )

    def _settle(self, draft: Draft, encoded: Any, attempt: Attempt) -> Sequence[Window]:
        """Keep the good part of an attempt. Returns the audio that must be decoded again."""
        window = draft.window
        written, spoken = (
            sum(token < self._vocabulary.end for token in attempt.tokens),
            window.speech_seconds(),
        )
        least = _MIN_TOKENS_A_SECOND_AGAIN if draft.depth else _MIN_TOKENS_A_SECOND
        too_few = spoken >= _SURELY_SPEECH_SECONDS and written < least * spoken
        if (
            (too_few or self._is_bad(attempt))
            and window.seconds >= _MIN_SPLIT_SECONDS
            and draft.depth < _MAX_DEPTH
        ):
            # Halves also read speech that really does repeat, or that is too dense for the token limit.
            return window.split(window.start + window.seconds / 3, window.end - window.seconds / 3)
        if self._is_bad(attempt) and not self._is_bad(sampled := self._again([draft], _RETRY_TEMPERATURE)[0]):
            attempt = sampled
        if self._is_bad(attempt):
            cut = before_loop(attempt.tokens, self._vocabulary.end)
            fault = "reached its limit of tokens" if cut is None else "kept repeating itself"
            segments = to_segments(self._phrases(draft, cut or attempt.tokens), window)
            self._keep(
                draft, attempt, self._timed(draft, encoded, window, segments, draft.decode_options.words)
            )
            message = f"The model {fault}, so the text may be wrong or cut short"
            draft.warnings.append(window_warning(window, "unreliable_text", message))
            return []
        silent = (
            attempt.no_speech_probability > _NO_SPEECH_PROBABILITY
            and attempt.mean_log_probability < _NO_SPEECH_LOG_PROBABILITY
        )
        phrases = [] if silent else self._phrases(draft, attempt.tokens)
        rest = unread_speech(phrases, window) if phrases else window
        read = (
            window.frames(0, max(1, round((rest.start - window.start) / FRAME_SECONDS))) if rest else window
        )
        segments = to_segments(phrases, window, rest.start if rest else None)
        is_checked = bool(segments) and not draft.decode_options.translate and may_lack_text(segments, read)
        timed = self._timed(draft, encoded, read, segments, is_checked or draft.decode_options.words)
        spans = [(word.start, word.end) for segment in timed for word in segment.words or ()]
        gaps = uncovered(spans, read) if is_checked else []
        doubted = [(window.start, window.end)] if repeats(segments) else gaps
        if doubted and draft.depth < _MAX_DEPTH and len(pieces := cut_at_pauses(window, doubted)) > 1:
            return pieces
        self._keep(draft, attempt, timed if draft.decode_options.words else segments)
        for start, end in gaps:
            if window.speech_seconds(start, end) >= _WARNED_SECONDS:
                gap = window.frames(*(round((each - window.start) / FRAME_SECONDS) for each in (start, end)))
                draft.warnings.append(window_warning(gap, "unread_speech", UNREAD_SPEECH))
        if rest and phrases and draft.depth < _MAX_DEPTH:
            return [rest]
        if rest and rest.speech_seconds() >= _WARNED_SECONDS:
            draft.warnings.append(window_warning(rest, "unread_speech", UNREAD_SPEECH))
        return []

    def _add(self, further: Sequence[tuple[Draft, Sequence[Window]]]) -> None:
        """Transcribe more windows for each draft, and append what they say."""
        parts = [
            (draft, self._narrowed(draft, trimmed))
            for draft, windows in further
            for window in windows
            if len((trimmed := window.trimmed()).samples)
        ]
        self.transcribe([part for _, part in parts])
        for draft, part in parts:
            draft.said += part.said
            draft.warnings += part.warnings

    def _narrowed(self, draft: Draft, window: Window) -> Draft:
        features, spans = (
            self._engine.features(level(window.samples)),
            [] if draft.language else spans_of(window),
        )
        return Draft(window, features, draft.decode_options, draft.language, draft.depth + 1, spans)

    def _again(self, drafts: Sequence[Draft], temperature: float) -> list[Attempt]:
        """Decode with the full 30 s of padding, as many at once as then fit."""
        attempts, most = [], max(1, self._engine.batch_seconds // 30)
        for group in (drafts[first : first + most] for first in range(0, len(drafts), most)):
            encoded = self._engine.encode([draft.features for draft in group], short=False)
            attempts += self._generate(list(zip(group, encoded, strict=True)), temperature)
        return attempts

    def _is_bad(self, attempt: Attempt) -> bool:
        return not attempt.finished or before_loop(attempt.tokens, self._vocabulary.end) is not None

    def _prompt(self, draft: Draft) -> list[int]:
        assert draft.language is not None
        return self._vocabulary.prompt(
            draft.decode_options.context, draft.language, translate=draft.decode_options.translate
        )

    def _phrases(self, draft: Draft, tokens: Sequence[int]) -> list[Phrase]:
        return read_phrases(tokens, draft.window, self._vocabulary)

    def _timed(
        self, draft: Draft, encoded: Any, read: Window, segments: list[Segment], is_wanted: bool
    ) -> list[Segment]:
        """With their words, if `is_wanted`. `read` is the window up to where their speech ends."""
        if not (segments and is_wanted):
            return segments
        prompt = self._vocabulary.prompt([], draft.language or "en", translate=draft.decode_options.translate)
        return time_words(
            partial(self._engine.align, encoded, prompt), self._vocabulary, read, segments, self._lead
        )

    def _keep(self, draft: Draft, attempt: Attempt, segments: Sequence[Segment]) -> None:
        for segment in segments if draft.decode_options.scores else ():
            segment.avg_logprob = round(attempt.mean_log_probability, 4)
            segment.no_speech_prob = round(attempt.no_speech_probability, 4)
        draft.said += [(segment, draft.language) for segment in segments]


def _as_positions(window: Window, times: Sequence[tuple[float, float]]) -> Spans:
    each = [range(*(round((time - window.start) / SECONDS_PER_TIMESTAMP) for time in span)) for span in times]
    return Spans(each, positions_in(len(window.samples)))
