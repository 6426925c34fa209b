"""Whisper's tokens: the special ones, the prompt that steers a window, and text."""

from collections.abc import Sequence

from speechfleet.contract.kinds import WHISPER_LANGUAGES
from speechfleet.worker.models.whisper.checkpoint import Checkpoint

SECONDS_PER_TIMESTAMP = 0.02
_ENGLISH_ONLY_VOCAB_SIZE = 51864


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        shape = checkpoint.shape
        self._tokenizer = checkpoint.tokenizer()
        # A prompt that spells out "<|endoftext|>" must be encoded as text, not as the special token.
        self._tokenizer.encode_special_tokens = True
        self.size = shape.vocab_size
        self.end = self._special("endoftext")
        self.start = self._special("startoftranscript")
        self._previous = self._special("startofprev")
        self._tasks = {False: self._special("transcribe"), True: self._special("translate")}
        self.no_timestamps = no_timestamps = self._special("notimestamps")
        self.no_speech = no_timestamps - 1
        self.first_timestamp = no_timestamps + 1
        self.multilingual = (
            shape.is_multilingual is not False and shape.vocab_size != _ENGLISH_ONLY_VOCAB_SIZE
        )
        tokens = {code: self._tokenizer.token_to_id(f"<|{code}|>") for code in WHISPER_LANGUAGES}
        self.languages = {code: token for code, token in tokens.items() if token is not None}
        #: The tokens that are never generated: subtitle symbols for noises and speakers, and all special tokens but the
        #: end.
        self.suppressed = sorted({*(shape.suppress_tokens or ()), *range(self.end + 1, self.first_timestamp)})
        #: Half of the decoder's positions are for generated tokens, and the rest for the prompt.
        self.max_new_tokens = shape.max_target_positions // 2
        self.max_context_tokens = shape.max_target_positions - self.max_new_tokens - 4

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in tokens if token < self.end]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Encode as much of `text` as fits in the decoder. Returns the tokens, and each one's range of characters."""
        found = self._tokenizer.encode(text, add_special_tokens=False)
        max_tokens = 2 * self.max_new_tokens - 4
        ends = [end for _, end in found.offsets[:max_tokens]]
        # Start each token no later than the previous one's end, since a tokenizer's offsets may omit a leading space.
        starts = [
            min(start, before) for (start, _), before in zip(found.offsets, [0, *ends[:-1]], strict=False)
        ]
        return found.ids[:max_tokens], list(zip(starts, ends, strict=True))

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode([token for token in tokens if token < self.end])
        return text

    def prompt(self, context: Sequence[int], language: str, *, translate: bool) -> list[int]:
        before = [self._previous, *context] if context else []
        task = [self.languages[language], self._tasks[translate]] if self.multilingual else []
        return [*before, self.start, *task]

    def _special(self, name: str) -> int:
        token: int | None = self._tokenizer.token_to_id(f"<|{name}|>")
        if token is None:
            raise ValueError(f"the model's tokenizer has no <|{name}|> token")
        return token
