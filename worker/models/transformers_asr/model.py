"""The `transformers` kind's model, which runs a CTC or a generative recogniser."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import PipelineSettings
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.base import LoadContext, Model
from speechfleet.worker.models.runtime.grouping import indices_by_key, run_in_groups
from speechfleet.worker.models.runtime.pretrained import begin_loading
from speechfleet.worker.models.transformers_asr.adapter import RecognizedText, Recognizer, RecognizerOptions
from speechfleet.worker.models.transformers_asr.ctc import CtcRecognizer
from speechfleet.worker.models.transformers_asr.generative import GenerativeRecognizer
from speechfleet.worker.models.transformers_asr.processor import PipelineProcessor


class PipelineModel(Model[tuple[Samples, RecognizerOptions], RecognizedText]):
    piece_weight = 20

    def __init__(self, settings: PipelineSettings, context: LoadContext) -> None:
        folder = begin_loading(settings, context)
        self.recognizer = recognizer = _open_recognizer(folder, context.device)
        self.batch_size = recognizer.batching.seconds
        rate = recognizer.batching.rate
        super().__init__(
            partial(PipelineProcessor, settings, recognizer.supported_options, rate, recognizer.max_seconds)
        )
        # Run once now, since a missing library or out-of-memory shows only when the model runs.
        silence = np.zeros(rate // 2, np.float32)
        try:
            recognizer([silence], RecognizerOptions())
        except FleetError:
            recognizer([silence], RecognizerOptions(language="en"))  # Some models require a language.

    def run(self, inputs: Sequence[tuple[Samples, RecognizerOptions]]) -> list[RecognizedText]:
        windows = [samples for samples, _ in inputs]
        options = [own for _, own in inputs]

        def recognize(group: list[int]) -> Sequence[RecognizedText]:
            return self.recognizer([windows[at] for at in group], options[group[0]])

        return run_in_groups(indices_by_key(options).values(), recognize)


def _open_recognizer(folder: Path, device: str) -> Recognizer:
    config = transformers.AutoConfig.from_pretrained(folder)
    is_ctc = type(config) in transformers.MODEL_FOR_CTC_MAPPING
    return CtcRecognizer(folder, device) if is_ctc else GenerativeRecognizer(folder, config, device)
