"""For an engine whose logits come to the host at each step: finding languages, decoding, and timing tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.grouping import places_by, run_in_groups
from speechfleet.worker.models.whisper.checkpoint import Shape
from speechfleet.worker.models.whisper.engine import Attempt, Spans
from speechfleet.worker.models.whisper.features import LogMel, Spectrogram
from speechfleet.worker.models.whisper.search import Search, log_sum_exp
from speechfleet.worker.models.whisper.vocabulary import Vocabulary
from speechfleet.worker.models.whisper.words import read_attention

Heard = TypeVar("Heard")


class DecoderBatch(Protocol):
    """The decoder's state, with a row for each window that is still being decoded."""

    def attend_to(self, spans: Sequence[range], heard: int) -> None:
        """Turn one window into a row for each span, with the rest of the audio masked."""

    def step(self, tokens: Sequence[list[int]]) -> Samples:
        """Feed each row as many tokens, and give the logits after its last."""

    def read(self, tokens: list[int], first: int) -> tuple[Samples, Sequence[Samples]]:
        """One window's whole text at once: the logits from token `first` on, and each layer's attention."""

    def replace_with_last(self, row: int) -> None:
        """Drop a finished window."""


class HostSearchEngine(ABC, Generic[Heard]):
    def __init__(self, shape: Shape, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._suppressed = vocabulary, np.array(vocabulary.suppressed)
        self._timing_heads, self._log_mel = shape.timing_heads, LogMel(shape.num_mel_bins)

    @abstractmethod
    def _batch(self, windows: Sequence[Heard]) -> DecoderBatch: ...

    def features(self, samples: Samples) -> Spectrogram:
        return self._log_mel(samples)

    def languages(self, windows: Sequence[Heard], spans: Sequence[Spans]) -> list[list[dict[str, float]]]:
        return list(map(self._languages, windows, spans))

    def _languages(self, window: Heard, spans: Spans) -> list[dict[str, float]]:
        batch = self._batch([window])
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
        def search(group: list[int]) -> list[Attempt]:
            return self._search([windows[at] for at in group], [prompts[at] for at in group], temperature)

        # A decoder batch has one position for all its rows, so only prompts of one length can share it.
        return run_in_groups(places_by(map(len, prompts)).values(), search)

    def _search(
        self, windows: Sequence[Heard], prompts: Sequence[list[int]], temperature: float
    ) -> list[Attempt]:
        vocabulary = self._vocabulary
        batch = self._batch(windows)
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
        logits, attentions = self._batch([window]).read([*lead, *tokens], len(prompt))
        rows = zip(logits[:, : self._vocabulary.end], tokens, strict=False)
        probabilities = [float(np.exp(row[token] - log_sum_exp(row))) for row, token in rows]
        weights = [attentions[layer][0, head, len(prompt) :, :heard] for layer, head in self._timing_heads]
        return read_attention(np.array(weights)), probabilities
