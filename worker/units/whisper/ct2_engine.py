"""Whisper on CTranslate2, the first choice on CUDA.

CTranslate2 can't slice or join its arrays, so torch holds the encoder's output. That stays on the card, unless the
installed torch can't use it.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import ctranslate2
import numpy as np
import torch
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.devices.cublas import load_cublas
from speechfleet.worker.residency.faults import despite_stale_error
from speechfleet.worker.residency.probes import trim_heap
from speechfleet.worker.units.base import LoadContext
from speechfleet.worker.units.budget import seconds_that_fit
from speechfleet.worker.units.conversions import converted
from speechfleet.worker.units.whisper.checkpoint import Checkpoint, Shape
from speechfleet.worker.units.whisper.engine import Attempt, Spans
from speechfleet.worker.units.whisper.features import POSITIONS, LogMel, Spectrogram
from speechfleet.worker.units.whisper.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

#: On an H200, float16 beat int8_float16 for the small and turbo shapes at every batch size from 1 to 32.
_FASTEST_FIRST = ("float16", "int8_float16", "int8_float32", "float32")
#: CTranslate2 can only cut the padding off. Whisper copes with 2 s of it, in a window of at least 10 s.
_KEPT_PADDING = 100
_MIN_POSITIONS = 500
#: Above every count of mel bands, since CTranslate2 tells an encoded window from a spectrogram by its shape.
_MIN_SPAN = 130
#: The audio in a batch: on the CPU, and at most on a card.
_CPU_SECONDS, _MOST_SECONDS = 160, 1280

Encoded: TypeAlias = torch.Tensor


class Ct2Engine:
    pads, mixes_prompts = True, False

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, context: LoadContext) -> None:
        folder, device = converted_folder(checkpoint, vocabulary, context.cache), context.device
        kind, _, index = device.partition(":")
        if kind == "cuda":
            load_cublas()
        self._vocabulary, self._log_mel = vocabulary, LogMel(checkpoint.shape.num_mel_bins)
        self._held_on = torch.device(device if context.can_use("torch") else "cpu")
        silence = Spectrogram(np.zeros((checkpoint.shape.num_mel_bins, 2), np.float32), 0.0)
        precisions = list(_precisions(kind, int(index or 0)))
        for self.precision in precisions:
            self._model = despite_stale_error(
                ctranslate2.models.Whisper,
                str(folder),
                kind,
                device_index=int(index or 0),
                compute_type=self.precision,
                intra_threads=context.threads,
            )
            try:
                self.encode([silence], short=True)
            except RuntimeError as error:
                # Some cards list a precision that their cuBLAS then refuses.
                if "NOT_SUPPORTED" not in str(error) or self.precision == precisions[-1]:
                    raise
                logger.warning("%s can't run %s: %s", device, self.precision, error)
                del self._model
            else:
                break
        self.batch_seconds = _CPU_SECONDS
        if kind == "cuda":
            self.batch_seconds = seconds_that_fit(device, _bytes_a_second(checkpoint.shape), _MOST_SECONDS)

    def features(self, samples: Samples) -> Spectrogram:
        return self._log_mel(samples)

    def encode(self, features: Sequence[Spectrogram], *, short: bool) -> list[Encoded]:
        longest = max(each.heard for each in features)
        positions = min(POSITIONS, max(_MIN_POSITIONS, longest + _KEPT_PADDING)) if short else POSITIONS
        padded = ctranslate2.StorageView.from_array(np.stack([each.padded(positions) for each in features]))
        is_on_host = self._held_on.type == "cpu"
        encoded = despite_stale_error(self._model.encode, padded, to_cpu=is_on_host)
        # The tensor shares the array's memory, and keeps it alive.
        return list(torch.as_tensor(np.array(encoded) if is_on_host else encoded, device=self._held_on))

    def languages(self, windows: Sequence[Encoded], spans: Sequence[Spans]) -> list[list[dict[str, float]]]:
        return [
            [
                self._language(torch.cat([window[span.start : span.stop], window[own.heard :]]))
                for span in own.each
            ]
            for window, own in zip(windows, spans, strict=True)
        ]

    def generate(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        limit = self._vocabulary.max_new_tokens
        results = despite_stale_error(
            self._model.generate,
            _view(windows),
            list(prompts),
            beam_size=1,
            max_length=2 * limit,
            sampling_topk=0 if temperature else 1,
            sampling_temperature=temperature or 1,
            suppress_tokens=self._vocabulary.suppressed,
            return_scores=True,
            return_no_speech_prob=True,
        )
        return [
            Attempt(
                each.sequences_ids[0], len(each.sequences_ids[0]) < limit, each.scores[0], each.no_speech_prob
            )
            for each in results
        ]

    def align(
        self, window: Encoded, prompt: list[int], tokens: list[int], heard: int
    ) -> tuple[NDArray[np.int64], list[float]]:
        (found,) = despite_stale_error(
            self._model.align, _view([window]), prompt, [tokens], 2 * min(heard, len(window))
        )
        places, positions = np.array([(0, 0), *found.alignments, (len(tokens), heard)]).T
        return positions[np.searchsorted(places, np.arange(len(tokens) + 1))], found.text_token_probs

    def release_memory(self) -> None:
        trim_heap()

    def _language(self, part: Encoded) -> dict[str, float]:
        view = _view([part.repeat(-(-_MIN_SPAN // len(part)), 1)])
        (ranked,) = despite_stale_error(self._model.detect_language, view)
        probabilities = {token.strip("<|>"): probability for token, probability in ranked}
        return {code: probabilities.get(code, 0.0) for code in self._vocabulary.languages}


def _bytes_a_second(shape: Shape) -> int:
    """The decoder's keys and values, and an encoder layer's scores and activations, in half precision."""
    kept = 2 * shape.decoder_layers * shape.d_model
    passing = 2 * shape.encoder_attention_heads * POSITIONS + 12 * shape.d_model
    return 2 * (kept + passing) * POSITIONS // 30


def converted_folder(checkpoint: Checkpoint, vocabulary: Vocabulary, cache: Path) -> Path:
    return converted(checkpoint.folder, cache, "ctranslate2", partial(_convert, checkpoint, vocabulary))


def _convert(checkpoint: Checkpoint, vocabulary: Vocabulary, folder: Path) -> None:
    converter = ctranslate2.converters.TransformersConverter(str(checkpoint.folder))
    converter.convert(str(folder), quantization="float16", force=True)
    # The converter finds no languages in a model that doesn't list them, and takes its heads unchecked.
    sound = {
        "lang_ids": sorted(vocabulary.languages.values()),
        "alignment_heads": checkpoint.shape.timing_heads,
    }
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | sound))


def _precisions(kind: str, index: int) -> Iterator[str]:
    supported = ctranslate2.get_supported_compute_types(kind, index)
    return (precision for precision in _FASTEST_FIRST if precision in supported)


def _view(windows: Sequence[Encoded]) -> Any:
    stacked = torch.stack(list(windows))
    if not stacked.is_cuda:
        return ctranslate2.StorageView.from_array(stacked.numpy())
    # CTranslate2 reads on a stream of its own, and takes an array to be on the current card.
    with torch.cuda.device(stacked.device):
        torch.cuda.current_stream().synchronize()
        return ctranslate2.StorageView.from_array(stacked)
