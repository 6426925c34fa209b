"""Whisper on CTranslate2, the engine for CUDA."""

import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.residency.probes import trim_heap
from speechfleet.worker.units.budget import seconds_that_fit
from speechfleet.worker.units.conversions import converted
from speechfleet.worker.units.whisper.checkpoint import Checkpoint, Shape
from speechfleet.worker.units.whisper.engine import Attempt
from speechfleet.worker.units.whisper.features import POSITIONS, Spectrogram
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

Encoded = NDArray[np.floating[Any]]


class Ct2Engine:
    pads = True

    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, cache: Path, threads: int, device: str
    ) -> None:
        folder = converted(checkpoint.folder, cache, "ctranslate2", partial(_convert, checkpoint, vocabulary))
        kind, _, index = device.partition(":")
        self._vocabulary = vocabulary
        silence = Spectrogram(np.zeros((checkpoint.shape.num_mel_bins, 2), np.float32), 0.0)
        precisions = list(_precisions(kind, int(index or 0)))
        for self.precision in precisions:
            self._model = ctranslate2.models.Whisper(
                str(folder),
                kind,
                device_index=int(index or 0),
                compute_type=self.precision,
                intra_threads=threads,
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

    def encode(self, spectrograms: Sequence[Spectrogram], *, short: bool) -> list[Encoded]:
        longest = max(each.heard for each in spectrograms)
        positions = min(POSITIONS, max(_MIN_POSITIONS, longest + _KEPT_PADDING)) if short else POSITIONS
        features = _view([each.padded(positions) for each in spectrograms])
        return list(np.array(self._model.encode(features, to_cpu=True)))

    def languages(self, window: Encoded, spans: Sequence[range], heard: int) -> list[dict[str, float]]:
        found = []
        for span in spans:
            part = np.concatenate([window[span.start : span.stop], window[heard:]])
            part = np.tile(part, (-(-_MIN_SPAN // len(part)), 1))
            (ranked,) = self._model.detect_language(_view([part]))
            chances = {token.strip("<|>"): chance for token, chance in ranked}
            found.append({code: chances.get(code, 0.0) for code in self._vocabulary.languages})
        return found

    def generate(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        limit = self._vocabulary.max_new_tokens
        results = self._model.generate(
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
        (found,) = self._model.align(_view([window]), prompt, [tokens], 2 * min(heard, len(window)))
        places, positions = np.array([(0, 0), *found.alignments, (len(tokens), heard)]).T
        return positions[np.searchsorted(places, np.arange(len(tokens) + 1))], found.text_token_probs

    def give_back(self) -> None:
        trim_heap()


def _bytes_a_second(shape: Shape) -> int:
    """The decoder's keys and values, and an encoder layer's scores and activations, in half precision."""
    kept = 2 * shape.decoder_layers * shape.d_model
    passing = 2 * shape.encoder_attention_heads * POSITIONS + 12 * shape.d_model
    return 2 * (kept + passing) * POSITIONS // 30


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


def _view(arrays: Sequence[Encoded]) -> Any:
    return ctranslate2.StorageView.from_array(np.stack(arrays))
