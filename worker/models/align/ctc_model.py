"""A CTC model for forced alignment: from a window to each frame's log probabilities."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import transformers

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import CtcSettings
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.align.ctc_processor import MIN_SAMPLES, CtcAlignProcessor
from speechfleet.worker.models.base import Model
from speechfleet.worker.models.runtime.ctc import CtcModel
from speechfleet.worker.models.runtime.pretrained import half_precision


class CtcAlignModel(Model[Samples, Samples]):
    piece_weight = 20

    def __init__(self, settings: CtcSettings, folder: Path, device: str) -> None:
        network = (
            transformers.AutoModelForCTC.from_pretrained(folder, dtype=half_precision(device))
            .eval()
            .to(device)
        )
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        tokenizer, config = transformers.AutoTokenizer.from_pretrained(folder), network.config
        if extractor.sampling_rate != RATE or not hasattr(config, "conv_stride"):
            raise FleetError("load_failed", f"{settings.model} is no model of wav2vec2's family, at 16 kHz.")
        self._model = CtcModel(network, extractor)
        self.batch_size = self._model.batching.seconds
        hop, vocabulary = math.prod(config.conv_stride), tokenizer.get_vocab()
        super().__init__(partial(CtcAlignProcessor, settings, hop, vocabulary, config.pad_token_id))
        # A missing library or a full device shows only when the model runs.
        self.run([np.zeros(MIN_SAMPLES, np.float32)])

    def run(self, inputs: Sequence[Samples]) -> list[Samples]:
        return [own.log_softmax(-1).cpu().numpy() for own in self._model.logits(inputs)]
