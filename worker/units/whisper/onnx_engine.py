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
from speechfleet.worker.devices.onnx_sessions import open_own_session
from speechfleet.worker.residency.probes import trim_heap
from speechfleet.worker.units.conversions import converted
from speechfleet.worker.units.int8 import weight_limit
from speechfleet.worker.units.whisper.checkpoint import Checkpoint
from speechfleet.worker.units.whisper.engine import Attempt, Spans
from speechfleet.worker.units.whisper.features import POSITIONS, LogMel, Spectrogram, sample_positions
from speechfleet.worker.units.whisper.search import Search, log_sum_exp
from speechfleet.worker.units.whisper.vocabulary import Vocabulary
from speechfleet.worker.units.whisper.words import read_attention

#: Raise this when the graphs change, so that cached conversions are made again.
_GRAPH_VERSION = 3
_BATCH_BYTES = 2**30
#: A larger batch is no faster on a CPU.
_MOST_SECONDS = 320
_LAST = np.array([-1])


@dataclass(frozen=True)
class Heard:
    """An encoded window."""

    #: The keys and values of each decoder layer and their scales, by the decoder's names for them.
    arrays: dict[str, NDArray[Any]]
    #: What attention adds to each position's score.
    bias: Samples


class OnnxEngine:
    pads = mixes_prompts = False

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, cache: Path, threads: int) -> None:
        limit = weight_limit(checkpoint.folder, cache)

        def convert(folder: Path) -> None:
            from speechfleet.worker.units.whisper.onnx_graphs import write_decoder, write_encoder

            write_encoder(checkpoint, limit, folder / "encoder.onnx")
            write_decoder(checkpoint, limit, folder / "decoder.onnx")

        folder = converted(checkpoint.folder, cache, f"onnx{_GRAPH_VERSION}-{limit}", convert)
        # Two windows are encoded at once, on two threads, to keep the cores busy through small operators.
        self._side_by_side = min(2, threads)
        self._encoder = open_own_session(folder / "encoder.onnx", threads - self._side_by_side + 1)
        self._decoder = open_own_session(folder / "decoder.onnx", threads)
        self._heard_names = [each.name for each in self._encoder.get_outputs()]
        self._vocabulary = vocabulary
        self._suppressed = np.array(vocabulary.suppressed)
        shape = checkpoint.shape
        self._bands, self._timing_heads = shape.num_mel_bins, shape.timing_heads
        self._log_mel = LogMel(self._bands)
        full_window_bytes = 2 * shape.decoder_layers * shape.d_model * POSITIONS
        self.batch_seconds = max(30, min(_MOST_SECONDS, 30 * _BATCH_BYTES // full_window_bytes))

    def features(self, samples: Samples) -> Spectrogram:
        return self._log_mel(samples)

    def encode(self, features: Sequence[Spectrogram], *, short: bool) -> list[Heard]:
        # Each on its own, so that none is padded to its neighbour's length.
        def encode_one(spectrogram: Spectrogram) -> Heard:
            positions, bias = sample_positions(spectrogram.heard if short else POSITIONS)
            padded = spectrogram.padded(len(positions))[None]
            arrays = self._encoder.run(None, {"features": padded, "positions": positions, "bias": bias})
            return Heard(dict(zip(self._heard_names, arrays, strict=True)), bias)

        if len(features) < 2 or self._side_by_side < 2:
            return list(map(encode_one, features))
        with ThreadPoolExecutor(self._side_by_side) as pool:
            # The longest go first, so that the threads end together.
            order = sorted(range(len(features)), key=lambda index: -features[index].heard)
            encoding = {index: pool.submit(encode_one, features[index]) for index in order}
        return [encoding[index].result() for index in range(len(features))]

    def languages(self, windows: Sequence[Heard], spans: Sequence[Spans]) -> list[list[dict[str, float]]]:
        return list(map(self._languages, windows, spans))

    def _languages(self, window: Heard, spans: Spans) -> list[dict[str, float]]:
        batch = _Batch(self._decoder, [window])
        batch.attend_to(spans.each, spans.heard)
        logits = batch.step([[self._vocabulary.start]] * len(spans.each))[
            :, list(self._vocabulary.languages.values())
        ]
        return [
            dict(zip(self._vocabulary.languages, np.exp(row - log_sum_exp(row)).tolist(), strict=True))
            for row in logits
        ]

    def generate(
        self, windows: Sequence[Heard], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        vocabulary = self._vocabulary
        batch = _Batch(self._decoder, windows)
        task = prompts[0].index(vocabulary.start) + 1
        logits = batch.step([prompt[:task] for prompt in prompts])
        searches = [
            Search(vocabulary, temperature, float(np.exp(row[vocabulary.no_speech] - log_sum_exp(row))))
            for row in logits
        ]
        if task < len(prompts[0]):
            logits = batch.step([prompt[task:] for prompt in prompts])
        active = list(searches)
        while True:
            logits[:, self._suppressed] = -np.inf
            for row in reversed(range(len(active))):
                if not active[row].advance(logits[row]):
                    active[row] = active[-1]
                    active.pop()
                    batch.replace_with_last(row)
            if not active:
                return [search.attempt() for search in searches]
            logits = batch.step([search.tokens[-1:] for search in active])

    def align(
        self, window: Heard, prompt: list[int], tokens: list[int], heard: int
    ) -> tuple[NDArray[np.int64], list[float]]:
        lead = [*prompt, self._vocabulary.no_timestamps]
        logits, attentions = _Batch(self._decoder, [window]).read([*lead, *tokens], len(prompt))
        rows = zip(logits[:, : self._vocabulary.end], tokens, strict=False)
        probabilities = [float(np.exp(row[token] - log_sum_exp(row))) for row, token in rows]
        weights = [attentions[layer][0, head, len(prompt) :, :heard] for layer, head in self._timing_heads]
        return read_attention(np.array(weights)), probabilities

    def release_memory(self) -> None:
        # An arena shrinks only at the end of a run, so this makes the smallest one.
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        features = np.zeros((1, self._bands, 2), np.float32)
        nothing = {"features": features, "positions": np.arange(1), "bias": np.zeros(1, np.float32)}
        self._encoder.run(None, nothing, options)
        trim_heap()


class _Batch:
    """The decoder's inputs for the windows that are still being decoded."""

    def __init__(self, decoder: onnxruntime.InferenceSession, windows: Sequence[Heard]) -> None:
        self._decoder = decoder
        self._position = 0
        heads, _, size = windows[0].arrays["heard_values0"].shape
        layers = range(sum(name.startswith("heard_values") for name in windows[0].arrays))
        self._pasts = [f"past_{name}{layer}" for layer in layers for name in ("keys", "values")]
        self._stepping = ["logits", *(f"next_{name}" for name in self._pasts)]
        self._reading = ["logits", *(f"attention{layer}" for layer in layers)]
        self._inputs = {
            name: _stack([each.arrays[name] for each in windows], 0) for name in windows[0].arrays
        }
        self._inputs |= {name: np.zeros((len(windows), heads, 0, size), np.float32) for name in self._pasts}
        self._inputs["bias"] = _stack([window.bias[None, None] for window in windows], -np.inf)

    def attend_to(self, spans: Sequence[range], heard: int) -> None:
        """Turn one window into a row for each span, with the rest of the audio masked. The rows share its keys."""
        for name, array in self._inputs.items():
            if not name.startswith("heard"):
                self._inputs[name] = np.repeat(array, len(spans), axis=0)
        for bias, span in zip(self._inputs["bias"], spans, strict=True):
            bias[..., : span.start] = bias[..., span.stop : heard] = -np.inf

    def step(self, tokens: Sequence[list[int]]) -> Samples:
        positions = np.arange(self._position, self._position + len(tokens[0]))
        self._position += len(positions)
        logits: Samples
        inputs = {"tokens": np.array(tokens), "positions": positions, "picked": _LAST, **self._inputs}
        logits, *pasts = self._decoder.run(self._stepping, inputs)
        self._inputs.update(zip(self._pasts, pasts, strict=True))
        return logits

    def read(self, tokens: list[int], first: int) -> tuple[Samples, list[Samples]]:
        """One window's whole text at once: the logits from token `first` on, and each layer's attention."""
        positions = np.arange(len(tokens))
        inputs = {
            "tokens": np.array([tokens]),
            "positions": positions,
            "picked": positions[first:],
            **self._inputs,
        }
        logits, *attentions = self._decoder.run(self._reading, inputs)
        return logits, attentions

    def replace_with_last(self, row: int) -> None:
        """Drop a finished window by copying one row, not all of them."""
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
