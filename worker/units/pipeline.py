"""The `transformers` kind: any speech-recognition model that the library's pipeline runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PipelineSettings
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Segment, Transcript, Word
from speechfleet.contract.words import locate, word_spans
from speechfleet.worker.audio.encoding import resample
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.units.base import LoadContext, Output, Unit
from speechfleet.worker.units.pretrained import begin_loading
from speechfleet.worker.units.recognizer import Passage, Stretch, output, stretches, transcript

Piece = tuple[Stretch, TranscribeRequest]


class PipelineUnit(Unit[TranscribeRequest, AudioPart, Piece, Passage]):
    """It decodes one window at a time: padding changes what models such as wav2vec2 hear."""

    value_type = Passage

    def __init__(self, settings: PipelineSettings, context: LoadContext) -> None:
        self._settings = settings
        folder = begin_loading(settings, context)
        self._pipeline = transformers.pipeline(
            "automatic-speech-recognition",
            model=str(folder),
            device=context.device,
            dtype=torch.float16 if context.device.startswith("cuda") else torch.float32,
        )
        generation = getattr(self._pipeline.model, "generation_config", None)
        self._takes_language = bool(getattr(generation, "lang_to_id", None))
        # The pipeline asks any CTC model's tokenizer for offsets, which only wav2vec2's has.
        self._times_words = self._pipeline.type.startswith("ctc") and isinstance(
            self._pipeline.tokenizer, transformers.Wav2Vec2CTCTokenizer
        )
        self._voice = VoiceActivity()
        # A missing library or a full device shows only when the model runs.
        self._recognize(np.zeros(RATE // 2, np.float32), None)

    def prepare(
        self, request: TranscribeRequest, part: AudioPart, done: Sequence[Passage]
    ) -> Iterator[Piece]:
        model = self._settings.model
        if request.translate:
            raise FleetError(
                "invalid_request", f"{model} can't translate in a transformers unit. Use a whisper unit."
            )
        unused = ["prompt", "keywords"] if self._takes_language else ["language", "prompt", "keywords"]
        warnings = [
            JobWarning(
                code="option_ignored", message=f"{model} takes no {option}, so it had no effect on the text."
            )
            for option in unused
            if getattr(request, option)
        ]
        if request.needs_words and not self._times_words:
            message = f"{model} gives no word times, so the words are spread evenly over the speech."
            warnings.append(JobWarning(code="rough_times", message=message))
        for stretch in stretches(part, done, self._voice, self._settings.window_seconds, warnings):
            yield stretch, request

    def weight(self, piece: Piece) -> int:
        return int(piece[0].window is not None)

    def decode(self, pieces: Sequence[Piece]) -> list[Output[Passage]]:
        return [self._decode(stretch, request) for stretch, request in pieces]

    def finalize(self, request: TranscribeRequest, part: AudioPart, values: Sequence[Passage]) -> Transcript:
        return transcript(self._settings.model, values, request.language, translated=False)

    def _decode(self, stretch: Stretch, request: TranscribeRequest) -> Output[Passage]:
        window = stretch.window
        heard = self._recognize(level(window.samples), request) if window else {}
        if not window or not (text := heard["text"].strip()):
            return output(stretch)
        start, end = window.speech[0][0], window.speech[-1][1]
        words = _words(text, heard.get("chunks", []), window) if request.needs_words else []
        start, end = (words[0].start, words[-1].end) if words else (round(start, 3), round(end, 3))
        return output(stretch, [(Segment(start=start, end=end, text=text, words=words), request.language)])

    def _recognize(self, samples: Samples, request: TranscribeRequest | None) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if request and request.language and self._takes_language:
            options["generate_kwargs"] = {"language": request.language}
        if request and request.needs_words and self._times_words:
            options["return_timestamps"] = "word"
        # The pipeline would need torchaudio to resample.
        rate = self._pipeline.feature_extractor.sampling_rate
        return dict(self._pipeline({"raw": resample(samples, RATE, rate), "sampling_rate": rate}, **options))


def _words(text: str, chunks: Sequence[dict[str, Any]], window: Window) -> list[Word]:
    """Where the model gives no times, the words are spread over the speech by their lengths."""
    if spans := locate([each["text"] for each in chunks], text):
        times = window.start + np.array([each["timestamp"] for each in chunks])
    else:
        spans, start, end = word_spans(text), window.speech[0][0], window.speech[-1][1]
        times = start + np.array(spans) * (end - start) / len(text)
    return [
        Word(word=text[first:last], start=start, end=end)
        for (first, last), (start, end) in zip(spans, times.round(3).tolist(), strict=True)
    ]
