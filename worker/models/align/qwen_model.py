"""Qwen3's forced aligner, which takes a whole recording with its text and predicts each word's start and end."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from transformers.models.qwen3_asr.processing_qwen3_asr import FORCED_ALIGNER_LANGUAGES, LANGUAGE_CODE_TO_NAME

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import CtcSettings
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.align.qwen_processor import QwenAlignProcessor, WordTime
from speechfleet.worker.models.base import Model
from speechfleet.worker.models.runtime.pretrained import Batching, half_precision
from speechfleet.worker.models.runtime.torch_layers import inference

_LANGUAGES = sorted(code for code, name in LANGUAGE_CODE_TO_NAME.items() if name in FORCED_ALIGNER_LANGUAGES)


#: A whole recording, and each word of its text as the model's processor splits it.
_SplitInput = tuple[Samples, list[list[str]]]


class QwenAlignModel(Model[tuple[Samples, list[str]], list[WordTime]]):
    piece_weight = 20

    def __init__(self, settings: CtcSettings, folder: Path, device: str) -> None:
        super().__init__(partial(QwenAlignProcessor, settings.model, _LANGUAGES))
        config = transformers.AutoConfig.from_pretrained(folder)
        if config.architectures != ["Qwen3ASRForTokenClassification"]:
            raise FleetError(
                "load_failed", f'{settings.model} is a recogniser, not an aligner. Set kind = "transformers".'
            )
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        dtype = half_precision(device, config.dtype)
        network = transformers.AutoModelForTokenClassification.from_pretrained(folder, dtype=dtype)
        self._network = network.eval().to(device)
        self._batching = Batching(self._network.device, RATE)
        self.batch_size = self._batching.seconds
        # Warm up now, so that a missing library or a full device fails the load and not the first job.
        self.run([(np.zeros(RATE, np.float32), ["a"])])

    def run(self, inputs: Sequence[tuple[Samples, list[str]]]) -> list[list[WordTime]]:
        split = [
            (samples, list(map(self._processor.split_words_for_alignment, words)))
            for samples, words in inputs
        ]
        spoken = [(samples, words) for samples, words in split if any(words)]
        found = iter(self._batching.run(self._align, spoken, [len(samples) for samples, _ in spoken]))
        return [_by_word(words, next(found) if any(words) else []) for _, words in split]

    @inference()
    def _align(self, split: Sequence[_SplitInput]) -> list[list[WordTime]]:
        network = self._network
        timestamp_token = network.config.timestamp_token_id
        texts = [" ".join(each for word in words for each in word) for _, words in split]
        inputs, words = self._processor.prepare_forced_aligner_inputs(
            [samples for samples, _ in split], texts
        )
        logits = network(**inputs.to(network.device, network.dtype)).logits
        found = self._processor.decode_forced_alignment(logits, inputs["input_ids"], words, timestamp_token)
        # A word's confidence is the mean probability of its two predicted timestamps.
        confidences = (
            row[tokens == timestamp_token].float().softmax(-1).amax(-1).view(-1, 2).mean(1).tolist()
            for row, tokens in zip(logits, inputs["input_ids"], strict=True)
        )
        return [
            [
                (each["start_time"], each["end_time"], probability)
                for each, probability in zip(timestamps, probabilities, strict=True)
            ]
            for timestamps, probabilities in zip(found, confidences, strict=True)
        ]


def _by_word(words: Sequence[Sequence[str]], times: Sequence[WordTime]) -> list[WordTime]:
    """Merge the times of each word's fragments. Punctuation has no fragments, and takes the previous word's end."""
    found = []
    at, end = 0, 0.0
    for word in words:
        fragments = times[at : at + len(word)]
        at += len(word)
        start, end = (fragments[0][0], fragments[-1][1]) if fragments else (end, end)
        confidence = sum(each[2] for each in fragments) / max(1, len(fragments))
        found.append((start, end, round(confidence, 3)))
    return found
