"""From windows to segments: the language, the first attempt, and what is done when that goes wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from speechfleet.contract.results import JobWarning, Segment
from speechfleet.worker.audio.samples import RATE, level
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.units.recognizer import UNREAD_SPEECH, window_warning
from speechfleet.worker.units.whisper.checkpoint import Shape
from speechfleet.worker.units.whisper.engine import Attempt, Engine
from speechfleet.worker.units.whisper.features import LogMel, Spectrogram
from speechfleet.worker.units.whisper.language import LanguageTracker, Reading, spans_of
from speechfleet.worker.units.whisper.loops import before_loop
from speechfleet.worker.units.whisper.segments import Phrase, read_phrases, to_segments, unread_speech
from speechfleet.worker.units.whisper.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary
from speechfleet.worker.units.whisper.words import time_words

#: How often a window may be cut again, which bounds the work that a bad one costs.
_MAX_DEPTH = 3
_MIN_SPLIT_SECONDS = 4
#: People say three to five. With far fewer, the model has skipped something.
_MIN_TOKENS_A_SECOND = 1.5
#: A piece of a window that went wrong is held to more: the model writes a sentence once where it was said twice.
_MIN_TOKENS_A_SECOND_AGAIN = 2.5
_RETRY_TEMPERATURE = 0.5
#: A phrase that begins or ends this long after the sound shows that the short padding misled the model.
_LATE_START_SECONDS, _LATE_END_SECONDS = 0.5, 3
#: Whisper's own test for a window with nothing said in it.
_NO_SPEECH_CHANCE, _NO_SPEECH_LOG_CHANCE = 0.6, -1.0
_SURELY_SPEECH_SECONDS = 3


@dataclass(frozen=True)
class Steering:
    """One job's options, shared by its windows and by no other job's."""

    language: str | None
    translate: bool
    #: The prompt and the keywords.
    context: Sequence[int]
    tracker: LanguageTracker = field(default_factory=LanguageTracker)
    words: bool = False


@dataclass
class Draft:
    """A window on its way to text."""

    window: Window
    spectrogram: Spectrogram
    steering: Steering
    language: str | None
    depth: int
    said: list[tuple[Segment, str | None]] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)


class Transcriber:
    def __init__(
        self, engine: Engine[Any], vocabulary: Vocabulary, shape: Shape, *, short_windows: bool
    ) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._log_mel = LogMel(shape.num_mel_bins)
        self._lead = shape.attention_lead
        self._short = short_windows

    def try_out(self) -> None:
        """Run the encoder and the decoder once. A missing library or a full device shows only then."""
        spectrogram = self._log_mel(np.zeros(RATE // 10, np.float32))
        (window,) = self._engine.encode([spectrogram], short=True)
        if self._vocabulary.multilingual:
            self._engine.languages(window, [range(spectrogram.heard)], spectrogram.heard)
        else:
            self._engine.generate([window], [self._vocabulary.prompt([], "en", translate=False)], 0)

    def draft(self, window: Window, steering: Steering, language: str | None = None, depth: int = 0) -> Draft:
        return Draft(
            window, self._log_mel(level(window.samples)), steering, language or steering.language, depth
        )

    def transcribe(self, drafts: Sequence[Draft]) -> None:
        """Fill in each draft's `said` and `warnings`."""
        if not drafts:
            return
        encoded = self._engine.encode([draft.spectrogram for draft in drafts], short=self._short)
        self._find_languages(drafts, encoded)
        by_prompt_length: dict[int, list[tuple[Draft, Any]]] = {}
        for draft, window in zip(drafts, encoded, strict=True):
            if draft.language:
                by_prompt_length.setdefault(len(self._prompt(draft)), []).append((draft, window))
        for group in by_prompt_length.values():
            prompts = [self._prompt(draft) for draft, _ in group]
            attempts = self._engine.generate([window for _, window in group], prompts, 0)
            for (draft, window), attempt in zip(group, attempts, strict=True):
                self._settle(draft, window, attempt)

    def _find_languages(self, drafts: Sequence[Draft], encoded: Sequence[Any]) -> None:
        """Give each draft its language. One that holds two is transcribed here, in halves, and gets none."""
        readings = []
        for draft, window in zip(drafts, encoded, strict=True):
            if draft.language is None:
                times = spans_of(draft.window)
                spans = [
                    range(*(round((time - draft.window.start) / SECONDS_PER_TIMESTAMP) for time in span))
                    for span in times
                ]
                reading = Reading(
                    draft.window, times, self._engine.languages(window, spans, draft.spectrogram.heard)
                )
                draft.steering.tracker.observe(reading)
                readings.append((draft, reading))
        for draft, reading in readings:
            if draft.depth < _MAX_DEPTH and (change := reading.change()):
                self._add(draft, draft.window.split(change, change))
            else:
                draft.language = draft.steering.tracker.choose(reading)

    def _settle(self, draft: Draft, encoded: Any, attempt: Attempt) -> None:
        window = draft.window
        overran = any(
            each.start > window.end + _LATE_START_SECONDS or (each.end or 0) > window.end + _LATE_END_SECONDS
            for each in self._phrases(draft, attempt.tokens)
        )
        if self._short and (overran or self._is_bad(attempt)):
            attempt = self._again(draft, temperature=0)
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
            self._add(draft, window.split(window.start + window.seconds / 3, window.end - window.seconds / 3))
            return
        if self._is_bad(attempt) and not self._is_bad(sampled := self._again(draft, _RETRY_TEMPERATURE)):
            attempt = sampled
        if self._is_bad(attempt):
            cut = before_loop(attempt.tokens, self._vocabulary.end)
            fault = "reached its limit of tokens" if cut is None else "kept repeating itself"
            self._keep(draft, encoded, self._phrases(draft, cut or attempt.tokens))
            message = f"The model {fault}, so the text may be wrong or cut short"
            draft.warnings.append(window_warning(window, "unreliable_text", message))
            return
        silent = (
            attempt.no_speech_chance > _NO_SPEECH_CHANCE and attempt.mean_log_chance < _NO_SPEECH_LOG_CHANCE
        )
        phrases = [] if silent else self._phrases(draft, attempt.tokens)
        rest = unread_speech(phrases, window) if phrases else window
        self._keep(draft, encoded, phrases, until=rest.start if rest else None)
        if rest and phrases and draft.depth < _MAX_DEPTH:
            self._add(draft, [rest])
        elif rest and rest.speech_seconds() >= _SURELY_SPEECH_SECONDS:
            draft.warnings.append(window_warning(rest, "unread_speech", UNREAD_SPEECH))

    def _add(self, draft: Draft, windows: Sequence[Window]) -> None:
        parts = [
            self.draft(trimmed, draft.steering, draft.language, draft.depth + 1)
            for window in windows
            if len((trimmed := window.trimmed()).samples)
        ]
        self.transcribe(parts)
        for part in parts:
            draft.said += part.said
            draft.warnings += part.warnings

    def _again(self, draft: Draft, temperature: float) -> Attempt:
        """Decode with the full 30 s of padding."""
        encoded = self._engine.encode([draft.spectrogram], short=False)
        return self._engine.generate(encoded, [self._prompt(draft)], temperature)[0]

    def _is_bad(self, attempt: Attempt) -> bool:
        return not attempt.finished or before_loop(attempt.tokens, self._vocabulary.end) is not None

    def _prompt(self, draft: Draft) -> list[int]:
        assert draft.language is not None
        return self._vocabulary.prompt(
            draft.steering.context, draft.language, translate=draft.steering.translate
        )

    def _phrases(self, draft: Draft, tokens: Sequence[int]) -> list[Phrase]:
        return read_phrases(tokens, draft.window, self._vocabulary)

    def _keep(
        self, draft: Draft, encoded: Any, phrases: Sequence[Phrase], until: float | None = None
    ) -> None:
        segments = to_segments(phrases, draft.window, until)
        if segments and draft.steering.words:
            read = draft.window.frames(
                0, max(1, round((until - draft.window.start) / FRAME_SECONDS)) if until else None
            )
            prompt = self._vocabulary.prompt([], draft.language or "en", translate=draft.steering.translate)
            segments = time_words(
                partial(self._engine.align, encoded, prompt), self._vocabulary, read, segments, self._lead
            )
        draft.said += [(segment, draft.language) for segment in segments]
