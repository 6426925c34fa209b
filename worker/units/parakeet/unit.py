"""The `parakeet` kind's three steps, and its choice of engine."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from speechfleet.contract.kinds import ParakeetSettings, describe_kind
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Transcript
from speechfleet.worker.audio.loudness import LoudnessActivity
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.residency.probes import trim_heap
from speechfleet.worker.text.language import LanguageNamer
from speechfleet.worker.units.base import Decoded, LoadContext, Output, Unit
from speechfleet.worker.units.hub import fetch_model
from speechfleet.worker.units.parakeet.checkpoint import Checkpoint
from speechfleet.worker.units.parakeet.engine import Engine, Token
from speechfleet.worker.units.parakeet.keywords import keyword_tree
from speechfleet.worker.units.parakeet.recognizer import Recognizer, Sound
from speechfleet.worker.units.parakeet.vocabulary import Vocabulary
from speechfleet.worker.units.parakeet.words import to_segments
from speechfleet.worker.units.recognizer import (
    UNREAD_SPEECH,
    Passage,
    Stretch,
    output,
    stretches,
    transcript,
    window_warning,
)

#: A window with this many tokens, which are less likely than this on average, is seldom in a language of the model's.
_JUDGED_TOKENS, _LEAST_PROBABILITY = 20, 0.75
#: Loud sound with no words is warned of from this length on, if the voice model hears speech in a sample of it.
_UNREAD_SECONDS, _SAMPLE_FRAMES = 3, 24
_TRIM_SECONDS = 2
#: In less sound, the model may mistake the language and write English in Cyrillic.
_SHORT_SECONDS = 5


@dataclass(frozen=True)
class Piece:
    stretch: Stretch
    sound: Sound | None
    request: TranscribeRequest


class ParakeetUnit(Unit[TranscribeRequest, AudioPart, Piece, Passage]):
    value_type = Passage
    piece_weight = 20
    pads = True

    def __init__(self, settings: ParakeetSettings, context: LoadContext) -> None:
        self._settings, self._fleet = settings, context.fleet
        self._checkpoint = checkpoint = Checkpoint(fetch_model(settings, context))
        context.announce(f"loading {settings.model}", None)
        self._vocabulary = Vocabulary(checkpoint)
        languages = settings.languages or self._vocabulary.languages()
        self._info = describe_kind(settings.kind).model_copy(
            update=settings.abilities() | {"languages": languages}
        )
        # Each takes about a second.
        with ThreadPoolExecutor(1) as beside:
            namer = beside.submit(LanguageNamer, languages)
            self.engine = _open_engine(checkpoint, settings, context)
        self._name_language, self._voice = namer.result(), VoiceActivity()
        self.recognize = Recognizer(self.engine, checkpoint, self._vocabulary)
        self.batch_size, self._trimmed_at = self.engine.batch_seconds, 0.0
        # A missing library or a full device shows only when the model runs.
        self.recognize([Sound.of(np.zeros(1, np.float32))])

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[Passage]
    ) -> Iterator[Piece]:
        model = self._settings.model
        self._info.check(model, request, self._fleet)
        warnings, tree = [], None
        if request.prompt:
            message = f"{model} takes no prompt, so it had no effect on the text. Give names as keywords."
            warnings.append(JobWarning(code="option_ignored", message=message))
        if request.keywords:
            written = [each for each in request.keywords if self._vocabulary.letters.issuperset(each.lower())]
            if lost := len(request.keywords) - len(written):
                message = (
                    f"{lost} of {len(request.keywords)} keywords have characters that {model} can't write."
                )
                warnings.append(JobWarning(code="keywords_cut", message=message))
            tree = part.reader.notes.get("keywords") or part.reader.notes.setdefault(
                "keywords", keyword_tree(written)
            )
        for stretch in stretches(part, done, LoudnessActivity(), self._settings.window_seconds, warnings):
            sound = None
            if window := stretch.window:
                is_short = window.seconds < _SHORT_SECONDS
                sound = Sound.of(
                    window.samples, tree, self._vocabulary.foreign_to(request.language) if is_short else None
                )
            yield Piece(stretch, sound, request)

    def weight(self, piece: Piece) -> int:
        return piece.stretch.weight

    def decode(self, pieces: Sequence[Piece]) -> list[Decoded[Passage]]:
        # Each batch has other shapes, so over a long recording the heap would creep up.
        if time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
            trim_heap()
            self._trimmed_at = time.monotonic()
        found = iter(self.recognize([piece.sound for piece in pieces if piece.sound]))
        return [partial(self._output, piece, next(found) if piece.sound else []) for piece in pieces]

    def finalize(self, request: TranscribeRequest, part: AudioPart, values: Sequence[Passage]) -> Transcript:
        result = transcript(self._settings.model, values, request.language, translated=False)
        result.language = request.language or self._name_language(result.text)
        return result

    def _output(self, piece: Piece, tokens: Sequence[Token]) -> Output[Passage]:
        if not ((window := piece.stretch.window) and piece.sound):
            return output(piece.stretch)
        texts = self._vocabulary.decode([token.id for token in tokens])
        segments = to_segments(
            tokens,
            texts,
            window,
            self._checkpoint.frame_seconds,
            piece.sound.is_loud,
            with_words=piece.request.needs_words or piece.request.scores,
        )
        for segment in segments:
            if piece.request.scores:
                confidences = [max(word.confidence or 0, 1e-3) for word in segment.words or ()]
                segment.avg_logprob = round(float(np.log(confidences).mean()), 4)
            if not piece.request.needs_words:
                segment.words = []
        warnings = list(self._doubts(window, piece.sound, tokens))
        return output(piece.stretch, [(segment, None) for segment in segments], warnings)

    def _doubts(self, window: Window, sound: Sound, tokens: Sequence[Token]) -> Iterator[JobWarning]:
        if (
            len(tokens) >= _JUDGED_TOKENS
            and np.mean([each.probability for each in tokens]) < _LEAST_PROBABILITY
        ):
            message = (
                "The model was unsure of its words. The speech may be unclear, or in a language that it lacks"
            )
            yield window_warning(window, "unreliable_text", message)
        for gap in self.recognize.gaps(sound, tokens):
            first, last = (
                round(each * self._checkpoint.frame_seconds / FRAME_SECONDS) for each in (gap.first, gap.last)
            )
            if (unread := window.frames(first, last)).seconds >= _UNREAD_SECONDS:
                start = int(np.convolve(sound.is_loud[first:last], np.ones(_SAMPLE_FRAMES), "valid").argmax())
                if (
                    self._voice.probabilities(unread.frames(start, start + _SAMPLE_FRAMES).samples) > 0.5
                ).mean() > 0.5:
                    yield window_warning(unread, "unread_speech", UNREAD_SPEECH)


def _open_engine(checkpoint: Checkpoint, settings: ParakeetSettings, context: LoadContext) -> Engine:
    if context.engine == "torch":
        from speechfleet.worker.units.parakeet.torch_engine import TorchEngine

        return TorchEngine(checkpoint, context.device, context.threads)
    if context.engine == "mlx":
        from speechfleet.worker.units.parakeet.mlx_engine import MlxEngine

        return MlxEngine(checkpoint, context.cache, context.device)
    from speechfleet.worker.units.parakeet.onnx_engine import OnnxEngine

    return OnnxEngine(checkpoint, context.cache, context.threads, settings.window_seconds)
