"""The `whisper` kind's three steps, and its choice of engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import WhisperSettings
from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Transcript
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.whispering import WhisperingActivity
from speechfleet.worker.units.base import LoadContext, Output, Unit
from speechfleet.worker.units.hub import fetch_model
from speechfleet.worker.units.recognizer import Passage, Stretch, output, stretches, transcript
from speechfleet.worker.units.whisper.checkpoint import Checkpoint
from speechfleet.worker.units.whisper.engine import Engine
from speechfleet.worker.units.whisper.language import LanguageTracker
from speechfleet.worker.units.whisper.transcriber import DecodeOptions, Draft, Transcriber
from speechfleet.worker.units.whisper.vocabulary import Vocabulary

#: What a window costs however short it is, in seconds of audio: with its padding cut, and with all of it.
_LEAST_SECONDS, _FULL_SECONDS = 10, 30

Piece = tuple[Stretch, Draft | None]


class WhisperUnit(Unit[TranscribeRequest, AudioPart, Piece, Passage]):
    value_type = Passage
    piece_weight = 20

    def __init__(self, settings: WhisperSettings, context: LoadContext) -> None:
        self._settings = settings
        checkpoint = Checkpoint(fetch_model(settings, context))
        context.announce(f"loading {settings.model}", None)
        self._vocabulary = vocabulary = Vocabulary(checkpoint)
        shape = checkpoint.shape
        # The turbo and distilled models lost translation when their decoders were cut down.
        self._translates = vocabulary.multilingual and shape.decoder_layers >= shape.encoder_layers
        self.engine: Engine[Any, Any]
        if context.engine == "torch":
            from speechfleet.worker.units.whisper.torch_engine import TorchEngine

            self.engine = TorchEngine(checkpoint, vocabulary, context.threads, context.device)
        elif context.engine == "mlx":
            from speechfleet.worker.units.whisper.mlx_engine import MlxEngine

            self.engine = MlxEngine(checkpoint, vocabulary, context.cache, context.device)
        else:
            from speechfleet.worker.units.whisper.onnx_engine import OnnxEngine

            self.engine = OnnxEngine(checkpoint, vocabulary, context.cache, context.threads)
        short = settings.short_windows
        self._transcriber = Transcriber(self.engine, vocabulary, shape, short_windows=short)
        self._voice = WhisperingActivity()
        self._least_seconds = _LEAST_SECONDS if short else _FULL_SECONDS
        self.batch_size = self.engine.batch_seconds
        self._transcriber.warm_up()

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[Passage]
    ) -> Iterator[Piece]:
        self._check(request)
        context, warnings = self._context(request)
        tracker = part.reader.notes.setdefault("languages", LanguageTracker())
        decode_options = DecodeOptions(
            self._language(request), request.translate, context, tracker, request.needs_words, request.scores
        )
        if request.translate and request.needs_words:
            message = "A translation's words are not the ones that were spoken, so their times are rough."
            warnings.append(JobWarning(code="rough_times", message=message))
        for stretch in stretches(part, done, self._voice, self._settings.window_seconds, warnings):
            yield stretch, self._transcriber.draft(stretch.window, decode_options) if stretch.window else None

    def weight(self, piece: Piece) -> int:
        return piece[0].weight and max(self._least_seconds, piece[0].weight)

    def decode(self, pieces: Sequence[Piece]) -> list[Output[Passage]]:
        # Not for short jobs, which would lose a twentieth of their speed to taking the memory again.
        if any(draft and stretch.until > 2 * PART_SECONDS for stretch, draft in pieces):
            self.engine.release_memory()
        # Copies, so that a batch which failed half way can be decoded again.
        drafts = [draft and replace(draft, said=[], warnings=[]) for _, draft in pieces]
        self._transcriber.transcribe([draft for draft in drafts if draft])
        return [
            output(stretch, draft.said, draft.warnings) if draft else output(stretch)
            for (stretch, _), draft in zip(pieces, drafts, strict=True)
        ]

    def finalize(self, request: TranscribeRequest, part: AudioPart, values: Sequence[Passage]) -> Transcript:
        return transcript(self._settings.model, values, self._language(request), translated=request.translate)

    def _language(self, request: TranscribeRequest) -> str | None:
        return request.language if self._vocabulary.multilingual else "en"

    def _check(self, request: TranscribeRequest) -> None:
        model = self._settings.model
        if request.translate and not self._translates:
            raise FleetError(
                "invalid_request",
                f"{model} can't translate. Use a unit with a model such as openai/whisper-small.",
            )
        known = self._vocabulary.languages if self._vocabulary.multilingual else {"en"}
        if request.language and request.language not in known:
            raise FleetError("invalid_request", f"{model} doesn't know the language {request.language!r}.")

    def _context(self, request: TranscribeRequest) -> tuple[list[int], list[JobWarning]]:
        """The tokens that go before every window: the keywords, then as much of the prompt's end as fits."""
        encode, room = self._vocabulary.encode, self._vocabulary.max_context_tokens
        warnings = []
        tokens: list[int] = []
        for count, keyword in enumerate(request.keywords):
            more = encode(f" {keyword}{'.' if count == len(request.keywords) - 1 else ','}")
            if len(tokens) + len(more) > room:
                message = f"Only the first {count} of {len(request.keywords)} keywords fit in {room} tokens."
                warnings.append(JobWarning(code="keywords_cut", message=message))
                break
            tokens += more
        words = (request.prompt or "").split()
        prompt = encode(" " + " ".join(words)) if words else []
        if (excess := len(tokens) + len(prompt) - room) > 0:
            message = f"Only the last {len(prompt) - excess} of the prompt's {len(prompt)} tokens fit."
            warnings.append(JobWarning(code="prompt_cut", message=message))
            prompt = prompt[excess:]
        return tokens + prompt, warnings
