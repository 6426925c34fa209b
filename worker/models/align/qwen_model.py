"""Qwen3's forced aligner. It reads a whole recording with its text, and names each word's start and end."""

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


#: A whole recording, and the model's own split of each word.
Split = tuple[Samples, list[list[str]]]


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
        loader, dtype = transformers.AutoModelForTokenClassification, half_precision(device, config.dtype)
        self._network = loader.from_pretrained(folder, dtype=dtype).eval().to(device)
        self._batching = Batching(self._network.device, RATE)
        self.batch_size = self._batching.seconds
        # A missing library or a full device shows only when the model runs.
        self.run([(np.zeros(RATE, np.float32), ["a"])])

    def run(self, inputs: Sequence[tuple[Samples, list[str]]]) -> list[list[WordTime]]:
        split = [
            (sound, list(map(self._processor.split_words_for_alignment, words))) for sound, words in inputs
        ]
        spoken = [(sound, words) for sound, words in split if any(words)]
        found = iter(self._batching.run(self._align, spoken, [len(sound) for sound, _ in spoken]))
        return [_by_word(words, next(found) if any(words) else []) for _, words in split]

    @inference()
    def _align(self, split: Sequence[Split]) -> list[list[WordTime]]:
        network, mark = self._network, self._network.config.timestamp_token_id
        texts = [" ".join(each for word in words for each in word) for _, words in split]
        inputs, words = self._processor.prepare_forced_aligner_inputs([sound for sound, _ in split], texts)
        logits = network(**inputs.to(network.device, network.dtype)).logits
        found = self._processor.decode_forced_alignment(logits, inputs["input_ids"], words, mark)
        sure = (
            own[tokens == mark].float().softmax(-1).amax(-1).view(-1, 2).mean(1).tolist()
            for own, tokens in zip(logits, inputs["input_ids"], strict=True)
        )
        return [
            [
                (each["start_time"], each["end_time"], probability)
                for each, probability in zip(own, probabilities, strict=True)
            ]
            for own, probabilities in zip(found, sure, strict=True)
        ]


def _by_word(words: Sequence[Sequence[str]], times: Sequence[WordTime]) -> list[WordTime]:
    """The model may split a word, and has no place for one that is only punctuation."""
    found, at, end = [], 0, 0.0
    for word in words:
        own, at = times[at : at + len(word)], at + len(word)
        start, end = (own[0][0], own[-1][1]) if own else (end, end)
        found.append((start, end, round(sum(each[2] for each in own) / max(1, len(own)), 3)))
    return found
