"""Choosing one window's tokens from the decoder's logits, under Whisper's rules for timestamps."""

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.loops import ends_in_loop
from speechfleet.worker.models.whisper.engine import Hypothesis
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

#: Whisper's rule that a window's first timestamp is at most 1 s, in timestamp tokens of 20 ms.
LATEST_FIRST_TIMESTAMP = 50


def log_sum_exp(logits: Samples) -> float:
    peak = float(logits.max())
    return peak + float(np.log(np.exp(logits - peak).sum())) if peak > -np.inf else peak


class Search:
    def __init__(self, vocabulary: Vocabulary, temperature: float, no_speech_probability: float) -> None:
        self._vocabulary = vocabulary
        self._temperature = temperature
        self._no_speech_probability = no_speech_probability
        # Sampling is seeded, so that a job which is run again gives the same text.
        self._random = np.random.default_rng(0) if temperature else None
        self._log_probability = 0.0
        self._earliest = vocabulary.first_timestamp
        self._finished = False
        self.tokens: list[int] = []

    def advance(self, logits: Samples) -> bool:
        """Choose the next token, and return whether decoding goes on. `logits` is overwritten."""
        vocabulary = self._vocabulary
        self._apply_timestamp_rules(logits)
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

    def hypothesis(self) -> Hypothesis:
        mean = self._log_probability / (len(self.tokens) + 1)
        return Hypothesis(self.tokens, self._finished, mean, self._no_speech_probability)

    def _apply_timestamp_rules(self, logits: Samples) -> None:
        """Mask the tokens that break Whisper's rules: text lies between two timestamps, and time never goes back."""
        first_timestamp = self._vocabulary.first_timestamp
        tokens = self.tokens
        if not tokens:
            logits[:first_timestamp] = logits[first_timestamp + LATEST_FIRST_TIMESTAMP + 1 :] = -np.inf
            return
        if tokens[-1] < first_timestamp:
            logits[first_timestamp : self._earliest + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first_timestamp:
            logits[first_timestamp:] = -np.inf
        else:
            logits[: self._vocabulary.end] = logits[first_timestamp : self._earliest] = -np.inf
        # A time's probability is spread over neighbouring timestamps, so their sum competes with the best text token.
        if log_sum_exp(logits[first_timestamp:]) > logits[:first_timestamp].max():
            logits[:first_timestamp] = -np.inf
