"""The `transformers` kind: any speech-recognition model that the library's pipeline runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Segment, Transcript
from speechfleet.contract.settings import UnitSettings
from speechfleet.worker.audio.encoding import resample
from speechfleet.worker.audio.parts import AudioPart
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.units.base import LoadContext, Output, Unit
from speechfleet.worker.units.hub import model_folder
from speechfleet.worker.units.recognizer import Passage, Stretch, output, stretches, transcript

Piece = tuple[Stretch, TranscribeRequest]


class PipelineUnit(Unit[TranscribeRequest, AudioPart, Piece, Passage]):
    """It decodes one window at a time: padding changes what models such as wav2vec2 hear."""

    value_type = Passage

    def __init__(self, settings: UnitSettings, context: LoadContext) -> None:
        self._settings = settings
        folder = model_folder(settings.model, settings.revision, context.announce)
        context.announce(f"loading {settings.model}", None)
        torch.set_num_threads(context.threads)
        transformers.logging.disable_progress_bar()
        self._pipeline = transformers.pipeline(
            "automatic-speech-recognition",
            model=str(folder),
            device=context.device,
            dtype=torch.float16 if context.device.startswith("cuda") else torch.float32,
        )
        generation = getattr(self._pipeline.model, "generation_config", None)
        self._takes_language = bool(getattr(generation, "lang_to_id", None))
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
        text = window and self._recognize(level(window.samples), request.language)
        if not window or not text:
            return output(stretch)
        start, end = window.speech[0][0], window.speech[-1][1]
        return output(
            stretch, [(Segment(start=round(start, 3), end=round(end, 3), text=text), request.language)]
        )

    def _recognize(self, samples: Samples, language: str | None) -> str:
        options: dict[str, Any] = {}
        if language and self._takes_language:
            options["generate_kwargs"] = {"language": language}
        # The pipeline would need torchaudio to resample.
        rate = self._pipeline.feature_extractor.sampling_rate
        text: str = self._pipeline({"raw": resample(samples, RATE, rate), "sampling_rate": rate}, **options)[
            "text"
        ]
        return text.strip()
