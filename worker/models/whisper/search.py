"""Choosing one window's tokens from the decoder's logits, under Whisper's rules for timestamps."""

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.whisper.engine import Attempt
from speechfleet.worker.models.whisper.loops import ends_in_loop
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

LATEST_FIRST_TIMESTAMP = 50


def log_sum_exp(logits: Samples) -> float:
    peak = float(logits.max())
    return peak + float(np.log(np.exp(logits - peak).sum())) if peak > -np.inf else peak


class Search:
    def __init__(self, vocabulary: Vocabulary, temperature: float, no_speech_probability: float) -> None:
        self._vocabulary = vocabulary
        self._temperature = temperature
        self._no_speech_probability = no_speech_probability
        # Seeded, so that a job which is run again gives the same text.
        self._random = np.random.default_rng(0) if temperature else None
        self._log_probability = 0.0
        self._earliest = vocabulary.first_timestamp
        self._finished = False
        self.tokens: list[int] = []

    def advance(self, logits: Samples) -> bool:
        """Take the next token, and say whether more are wanted. This overwrites `logits`."""
        vocabulary = self._vocabulary
        self._forbid(logits)
        if self._random:
            token = int(np.argmax(logits / self._temperature + self._random.gumbel(size=len(logits))))
        else:
            token = int(logits.argmax())
        self._log_probability += float(logits[token]) - log_sum_exp(logits)
        self._finished = token == vocabulary.end
        if self._finished:
            return False
        self.tokens.append(token)
        self._earliest = max(self._earliest, token)
        return len(self.tokens) < vocabulary.max_new_tokens and not ends_in_loop(self.tokens, vocabulary.end)

    def attempt(self) -> Attempt:
        mean = self._log_probability / (len(self.tokens) + 1)
        return Attempt(self.tokens, self._finished, mean, self._no_speech_probability)

    def _forbid(self, logits: Samples) -> None:
        """Text stands between two timestamps, and time never runs backwards."""
        stamps, tokens = self._vocabulary.first_timestamp, self.tokens
        if not tokens:
            logits[:stamps] = logits[stamps + LATEST_FIRST_TIMESTAMP + 1 :] = -np.inf
            return
        if tokens[-1] < stamps:
            logits[stamps : self._earliest + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= stamps:
            logits[stamps:] = -np.inf
        else:
            logits[: self._vocabulary.end] = logits[stamps : self._earliest] = -np.inf
        # A time's probability is spread over many neighbouring tokens, so they compete with text together.
        if log_sum_exp(logits[stamps:]) > logits[:stamps].max():
            logits[:stamps] = -np.inf
