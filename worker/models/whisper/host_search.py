"""Language detection, decoding and alignment in NumPy, for engines whose logits reach the host at each decode step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.grouping import indices_by_key, run_in_groups
from speechfleet.worker.models.whisper.checkpoint import Shape
from speechfleet.worker.models.whisper.engine import Alignment, Hypothesis, KnownText, PositionSpans
from speechfleet.worker.models.whisper.features import LogMel, Spectrogram
from speechfleet.worker.models.whisper.search import Search, log_sum_exp
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

Encoded = TypeVar("Encoded")


class DecoderBatch(Protocol):
    """The decoder's state, with a row for each window that is still being decoded."""

    def attend_to(self, spans: Sequence[range], audio_positions: int) -> None:
        """Turn a batch of one window into a row for each span, whose cross-attention masks the audio outside it."""

    def decode_step(self, tokens: Sequence[list[int]]) -> Samples:
        """Feed each row its tokens, the same number for all rows, and return the logits after the last."""

    def teacher_force(self, tokens: list[int], first: int) -> tuple[Samples, Sequence[Samples]]:
        """Feed one window all its tokens at once.

        Returns the logits from index `first` on, and each layer's cross-attention.
        """

    def replace_with_last(self, row: int) -> None:
        """Drop a finished window's row, by moving the last row into its place."""


class HostSearchEngine(ABC, Generic[Encoded]):
    def __init__(self, shape: Shape, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._suppressed = np.array(vocabulary.suppressed)
        self._timing_heads = shape.timing_heads
        self._log_mel = LogMel(shape.num_mel_bins)

    @abstractmethod
    def _batch(self, windows: Sequence[Encoded]) -> DecoderBatch: ...

    def features(self, samples: Samples) -> Spectrogram:
        return self._log_mel(samples)

    def languages(self, windows: Sequence[Encoded], spans: Sequence[PositionSpans]) -> list[Samples]:
        return list(map(self._languages, windows, spans))

    def _languages(self, window: Encoded, spans: PositionSpans) -> Samples:
        batch = self._batch([window])
        batch.attend_to(spans.ranges, spans.audio_positions)
        logits = batch.decode_step([[self._vocabulary.start]] * len(spans.ranges))
        rows = logits[:, list(self._vocabulary.languages.values())]
        return np.array([np.exp(row - log_sum_exp(row)) for row in rows])

    def generate(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Hypothesis]:
        def search(group: list[int]) -> list[Hypothesis]:
            return self._search([windows[at] for at in group], [prompts[at] for at in group], temperature)

        # A decoder batch has one position for all its rows, so only prompts of one length can share it.
        return run_in_groups(indices_by_key(map(len, prompts)).values(), search)

    def _search(
        self, windows: Sequence[Encoded], prompts: Sequence[list[int]], temperature: float
    ) -> list[Hypothesis]:
        vocabulary = self._vocabulary
        batch = self._batch(windows)
        # The probability of no speech is read right after the start token, so the prompt is fed in two halves.
        after_start = prompts[0].index(vocabulary.start) + 1
        logits = batch.decode_step([prompt[:after_start] for prompt in prompts])
        searches = [
            Search(vocabulary, temperature, float(np.exp(row[vocabulary.no_speech] - log_sum_exp(row))))
            for row in logits
        ]
        if after_start < len(prompts[0]):
            logits = batch.decode_step([prompt[after_start:] for prompt in prompts])
        active = list(searches)
        while True:
            logits[:, self._suppressed] = -np.inf
            for row in reversed(range(len(active))):
                if not active[row].advance(logits[row]):
                    active[row] = active[-1]
                    active.pop()
                    batch.replace_with_last(row)
            if not active:
                return [search.hypothesis() for search in searches]
            logits = batch.decode_step([search.tokens[-1:] for search in active])

    def align(self, windows: Sequence[Encoded], texts: Sequence[KnownText]) -> list[Alignment]:
        return list(map(self._align, windows, texts))

    def _align(self, window: Encoded, text: KnownText) -> Alignment:
        first = len(text.prompt)
        given = [*text.prompt, self._vocabulary.no_timestamps, *text.tokens]
        logits, attentions = self._batch([window]).teacher_force(given, first)
        rows = zip(logits[:, : self._vocabulary.end], text.tokens, strict=False)
        probabilities = [float(np.exp(row[token] - log_sum_exp(row))) for row, token in rows]
        weights = np.array(
            [attentions[layer][0, head, first:, : text.audio_positions] for layer, head in self._timing_heads]
        )
        weights /= weights.sum(axis=2, keepdims=True) + np.float32(1e-20)
        return Alignment(weights.mean(axis=0), probabilities)
