"""The `whisper` kind's processor: from a part to windows of speech, and from their segments to a transcript."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import WhisperSettings
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Segment, Transcript
from speechfleet.worker.audio.samples import level
from speechfleet.worker.audio.thorough_vad import ThoroughVad
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.base import Output
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.recognition.audio_part import AudioPart, AudioProcessor
from speechfleet.worker.models.recognition.items import AudioItem, ItemTranscript, audio_items, output
from speechfleet.worker.models.recognition.transcripts import transcript
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.endings import without_invented_ending
from speechfleet.worker.models.whisper.features import LogMel
from speechfleet.worker.models.whisper.language import spans_of
from speechfleet.worker.models.whisper.pieces import DecodeOptions, Passage, WhisperAnswer, WhisperInput
from speechfleet.worker.models.whisper.vocabulary import Vocabulary
from speechfleet.worker.models.whisper.words import time_words

#: The fewest seconds of a batch that a window counts as, with and without `short_windows`. Even a very short window
#: costs that much, since its padding is encoded too.
_MIN_SHORT_WEIGHT, _MIN_FULL_WEIGHT = 10, 30
#: A job's own `language` is checked in this many windows at the recording's start, since each costs a decode step.
_LANGUAGE_CHECKS = 2


class WhisperItem(NamedTuple):
    audio_item: AudioItem
    with_words: bool


class WhisperProcessor(AudioProcessor[WhisperItem, ItemTranscript]):
    value_type = ItemTranscript

    def __init__(
        self, settings: WhisperSettings, folder: Path, vad_graph: Path, *, makes_spectrograms: bool
    ) -> None:
        self._settings = settings
        checkpoint = Checkpoint(folder)
        shape = checkpoint.shape
        self.vocabulary = Vocabulary(checkpoint)
        self._lead = shape.attention_lead
        self.vad = ThoroughVad(vad_graph)
        # Turbo and distilled models can't translate. They are told by a decoder with fewer layers than the encoder.
        self._translates = self.vocabulary.multilingual and shape.decoder_layers >= shape.encoder_layers
        self._log_mel = LogMel(shape.num_mel_bins) if makes_spectrograms else None
        self._min_weight = _MIN_SHORT_WEIGHT if settings.short_windows else _MIN_FULL_WEIGHT

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[ItemTranscript]
    ) -> Iterator[tuple[WhisperItem, Piece | None]]:
        self._check(request)
        context, warnings = self._context(request)
        options = DecodeOptions(
            language=self._language(request),
            translate=request.translate,
            context=context,
            job_key=part.job_key,
            is_in_last_part=part.place == "last",
            # Word times let two channels' segments be cut at their pauses, and so be put in order.
            words=request.needs_words or bool(part.decoded.separated),
            scores=request.scores,
        )
        if request.translate and request.needs_words:
            message = "A translation's words are not the ones that were spoken, so their times are rough."
            warnings.append(JobWarning(code="rough_times", message=message))
        checks_left = _LANGUAGE_CHECKS if self.vocabulary.multilingual and not part.number else 0
        for item in audio_items(part, done, self.vad, self._settings.window_seconds, warnings):
            window = item.window
            if not window:
                yield WhisperItem(item, options.words), None
                continue
            samples = level(window.samples)
            spectrogram = self._log_mel(samples) if self._log_mel else None
            spans = spans_of(window) if checks_left > 0 or not options.language else []
            checks_left -= 1
            model_input = WhisperInput(window, samples, spectrogram, options, spans)
            yield WhisperItem(item, options.words), Piece(model_input, max(self._min_weight, item.weight))

    def complete(self, item: WhisperItem, answer: WhisperAnswer | None) -> Output[ItemTranscript]:
        window = item.audio_item.window
        if not (answer and window):
            return output(item.audio_item)
        said = [
            (segment, passage.language)
            for passage in answer.passages
            for segment in self._segments(passage, window, with_words=item.with_words)
        ]
        return output(item.audio_item, said, answer.warnings)

    def finalize(
        self, request: TranscribeRequest, part: AudioPart, values: Sequence[ItemTranscript]
    ) -> Transcript:
        return transcript(self._settings.model, values, self._language(request), translated=request.translate)

    def _segments(self, passage: Passage, window: Window, *, with_words: bool) -> list[Segment]:
        segments = passage.segments
        if not passage.timing:
            return segments
        read = passage.timing.window_in(window)
        timed = time_words(passage.timing.alignment, self.vocabulary, read, segments, self._lead)
        if passage.may_run_on:
            segments, timed = without_invented_ending(segments, timed, read)
        return timed if with_words else segments

    def _language(self, request: TranscribeRequest) -> str | None:
        return request.language if self.vocabulary.multilingual else "en"

    def _check(self, request: TranscribeRequest) -> None:
        model = self._settings.model
        if request.translate and not self._translates:
            raise FleetError(
                "invalid_request",
                f"{model} can't translate. Use a unit with a model such as openai/whisper-small.",
            )
        known = self.vocabulary.languages if self.vocabulary.multilingual else {"en"}
        if request.language and request.language not in known:
            raise FleetError("invalid_request", f"{model} doesn't know the language {request.language!r}.")

    def _context(self, request: TranscribeRequest) -> tuple[list[int], list[JobWarning]]:
        """The tokens that go before every window: the keywords, then as much of the prompt's end as fits."""
        encode = self.vocabulary.encode
        room = self.vocabulary.max_context_tokens
        warnings = []
        tokens: list[int] = []
        for count, keyword in enumerate(request.keywords):
            separator = "." if count == len(request.keywords) - 1 else ","
            more = encode(f" {keyword}{separator}")
            if len(tokens) + len(more) > room:
                message = f"Only the first {count} of {len(request.keywords)} keywords fit in {room} tokens."
                warnings.append(JobWarning(code="keywords_cut", message=message))
                break
            tokens += more
        words = (request.prompt or "").split()
        prompt = encode(" " + " ".join(words)) if words else []
        excess = len(tokens) + len(prompt) - room
        if excess > 0:
            message = f"Only the last {len(prompt) - excess} of the prompt's {len(prompt)} tokens fit."
            warnings.append(JobWarning(code="prompt_cut", message=message))
            prompt = prompt[excess:]
        return tokens + prompt, warnings
