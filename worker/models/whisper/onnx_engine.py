"""Whisper on the CPU, in int8 on ONNX Runtime."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.int8 import weight_limit
from speechfleet.worker.models.runtime.onnx_sessions import SharedSession, open_own_session
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.features import POSITIONS, Spectrogram, sample_positions
from speechfleet.worker.models.whisper.host_search import HostSearchEngine
from speechfleet.worker.models.whisper.vocabulary import Vocabulary
from speechfleet.worker.residency.probes import trim_heap

#: Raise this when the graphs change, so that cached conversions are made again.
_GRAPH_VERSION = 3
#: The memory for a batch's cross-attention keys and values.
_BATCH_BYTES = 2**30
#: On a CPU, a larger batch takes much more memory. It gains whisper-small nothing, and smaller models under a tenth.
_MAX_BATCH_SECONDS = 120
_LAST_TOKEN = np.array([-1])


@dataclass(frozen=True)
class OnnxEncoderOutput:
    """A window's encoder output, already projected for cross-attention."""

    #: The int8 keys and values of each decoder layer and their scales, by their names in the graphs (`heard_*`).
    arrays: dict[str, NDArray[Any]]
    #: The attention bias of each position.
    bias: Samples


class OnnxEngine(HostSearchEngine[OnnxEncoderOutput]):
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, cache: Path, threads: int) -> None:
        shape = checkpoint.shape
        super().__init__(shape, vocabulary)
        limit = weight_limit(checkpoint.folder, cache)

        def convert(folder: Path) -> None:
            from speechfleet.worker.models.whisper.onnx_graphs import write_decoder, write_encoder

            write_encoder(checkpoint, limit, folder / "encoder.onnx")
            write_decoder(checkpoint, limit, folder / "decoder.onnx")
            checkpoint.close()

        folder = converted(checkpoint.folder, cache, f"onnx{_GRAPH_VERSION}-{limit}", convert)
        # Two windows are encoded at once, since small operators can't keep all cores busy. A lone
        # window gets all cores.
        self._concurrent_windows = min(2, threads)
        self._session = open_own_session(folder / "encoder.onnx", threads)
        self._encoder = SharedSession(self._session)
        self._decoder = open_own_session(folder / "decoder.onnx", threads)
        self._cross_names = [each.name for each in self._session.get_outputs()]
        self._bands = shape.num_mel_bins
        full_window_bytes = 2 * shape.decoder_layers * shape.d_model * POSITIONS
        self.batch_seconds = max(30, min(_MAX_BATCH_SECONDS, 30 * _BATCH_BYTES // full_window_bytes))

    def encode(self, features: Sequence[Spectrogram], *, short: bool) -> list[OnnxEncoderOutput]:
        # Windows are encoded separately, so that none is padded to another's length.
        def encode_one(spectrogram: Spectrogram) -> OnnxEncoderOutput:
            positions, bias = sample_positions(spectrogram.audio_positions if short else POSITIONS)
            padded = spectrogram.padded(len(positions))[None]
            arrays = self._encoder.run({"features": padded, "positions": positions, "bias": bias})
            return OnnxEncoderOutput(dict(zip(self._cross_names, arrays, strict=True)), bias)

        if len(features) < 2 or self._concurrent_windows < 2:
            return list(map(encode_one, features))
        with ThreadPoolExecutor(self._concurrent_windows) as pool:
            # The longest windows go first, so that the threads end together.
            order = sorted(range(len(features)), key=lambda index: -features[index].audio_positions)
            encoding = {index: pool.submit(encode_one, features[index]) for index in order}
        return [encoding[index].result() for index in range(len(features))]

    def release_memory(self) -> None:
        # ONNX Runtime shrinks its memory arena only at the end of a call, so make the smallest possible call.
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        features = np.zeros((1, self._bands, 2), np.float32)
        inputs = {"features": features, "positions": np.arange(1), "bias": np.zeros(1, np.float32)}
        self._session.run(None, inputs, options)
        trim_heap()

    def _batch(self, windows: Sequence[OnnxEncoderOutput]) -> "_OnnxDecoderBatch":
        return _OnnxDecoderBatch(self._decoder, windows)


class _OnnxDecoderBatch:
    """The decoder's inputs for the windows that are still being decoded."""

    def __init__(self, decoder: onnxruntime.InferenceSession, windows: Sequence[OnnxEncoderOutput]) -> None:
        self._decoder = decoder
        self._position = 0
        heads, _, size = windows[0].arrays["heard_values0"].shape
        layers = range(sum(name.startswith("heard_values") for name in windows[0].arrays))
        self._pasts = [f"past_{name}{layer}" for layer in layers for name in ("keys", "values")]
        self._step_outputs = ["logits", *(f"next_{name}" for name in self._pasts)]
        self._teacher_force_outputs = ["logits", *(f"attention{layer}" for layer in layers)]
        self._inputs = {
            name: _stack([each.arrays[name] for each in windows], 0) for name in windows[0].arrays
        }
        self._inputs |= {name: np.zeros((len(windows), heads, 0, size), np.float32) for name in self._pasts}
        self._inputs["bias"] = _stack([window.bias[None, None] for window in windows], -np.inf)

    def attend_to(self, spans: Sequence[range], audio_positions: int) -> None:
        """Make a row for each span. The cross-attention keys and values (`heard_*`) are broadcast, not copied."""
        for name, array in self._inputs.items():
            if not name.startswith("heard"):
                self._inputs[name] = np.repeat(array, len(spans), axis=0)
        for bias, span in zip(self._inputs["bias"], spans, strict=True):
            bias[..., : span.start] = bias[..., span.stop : audio_positions] = -np.inf

    def decode_step(self, tokens: Sequence[list[int]]) -> Samples:
        positions = np.arange(self._position, self._position + len(tokens[0]))
        self._position += len(positions)
        logits: Samples
        inputs = {"tokens": np.array(tokens), "positions": positions, "picked": _LAST_TOKEN, **self._inputs}
        logits, *pasts = self._decoder.run(self._step_outputs, inputs)
        self._inputs.update(zip(self._pasts, pasts, strict=True))
        return logits

    def teacher_force(self, tokens: list[int], first: int) -> tuple[Samples, list[Samples]]:
        positions = np.arange(len(tokens))
        inputs = {
            "tokens": np.array([tokens]),
            "positions": positions,
            "picked": positions[first:],
            **self._inputs,
        }
        logits, *attentions = self._decoder.run(self._teacher_force_outputs, inputs)
        return logits, attentions

    def replace_with_last(self, row: int) -> None:
        for name, array in self._inputs.items():
            if row < len(array) - 1:
                array[row] = array[-1]
            self._inputs[name] = array[:-1]


def _stack(arrays: Sequence[NDArray[Any]], padding: float) -> NDArray[Any]:
    if len(arrays) == 1:
        return arrays[0][None]
    stacked = np.full((len(arrays), *max(array.shape for array in arrays)), padding, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[:, : array.shape[1], : array.shape[2]] = array
    return stacked
