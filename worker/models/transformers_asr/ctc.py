"""CTC recognisers. The pipeline of transformers turns their tokens into text and word times."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.ctc import CtcModel
from speechfleet.worker.models.runtime.pretrained import half_precision
from speechfleet.worker.models.transformers_asr.adapter import RecognizedText, RecognizerOptions


class CtcRecognizer:
    max_seconds = math.inf

    def __init__(self, folder: Path, device: str) -> None:
        self._pipeline = transformers.pipeline(
            "automatic-speech-recognition", model=str(folder), device=device, dtype=half_precision(device)
        )
        self._model = CtcModel(self._pipeline.model, self._pipeline.feature_extractor)
        self.batching = self._model.batching
        # Word times need the tokenizer's offsets, which only wav2vec2's gives. With any other, asking for them fails.
        has_offsets = isinstance(self._pipeline.tokenizer, transformers.Wav2Vec2CTCTokenizer)
        self.supported_options = ["words"] if has_offsets else []

    def __call__(self, windows: Sequence[Samples], options: RecognizerOptions) -> list[RecognizedText]:
        return [self._read(logits[None], options) for logits in self._model.logits(windows)]

    def _read(self, logits: torch.Tensor, options: RecognizerOptions) -> RecognizedText:
        has_language_model = self._pipeline.type == "ctc_with_lm"
        output = {"logits": logits.cpu()} if has_language_model else {"tokens": logits.argmax(-1).cpu()}
        found = self._pipeline.postprocess([output], return_timestamps="word" if options.words else False)
        words = [(chunk["text"], *chunk["timestamp"]) for chunk in found.get("chunks", ())]
        return RecognizedText(found["text"], words=words)
