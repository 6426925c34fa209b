"""The model half of a CTC aligner: from a window of audio to each frame's log probabilities."""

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
from speechfleet.worker.models.runtime.pretrained import fast_precision


class CtcAlignModel(Model[Samples, Samples]):
    piece_weight = 20

    def __init__(self, settings: CtcSettings, folder: Path, device: str) -> None:
        network = transformers.AutoModelForCTC.from_pretrained(folder, dtype=fast_precision(device))
        network = network.eval().to(device)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        config = network.config
        if extractor.sampling_rate != RATE or not hasattr(config, "conv_stride"):
            raise FleetError("load_failed", f"{settings.model} is not a 16 kHz model of wav2vec2's family.")
        self._model = CtcModel(network, extractor)
        self.batch_size = self._model.batching.seconds
        hop = math.prod(config.conv_stride)
        super().__init__(
            partial(CtcAlignProcessor, settings, hop, tokenizer.get_vocab(), config.pad_token_id)
        )
        # Warm up now, so that a missing library or a full device fails the load and not the first job.
        self.run([np.zeros(MIN_SAMPLES, np.float32)])

    def run(self, inputs: Sequence[Samples]) -> list[Samples]:
        return [logits.log_softmax(-1).cpu().numpy() for logits in self._model.logits(inputs)]
