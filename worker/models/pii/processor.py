"""The processor half of the `pii` kind: it cuts a transcript into windows of tokens, and redacts what is found."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from tokenizers import Encoding, Tokenizer

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import RedactRequest
from speechfleet.contract.results import Transcript
from speechfleet.contract.words import Span
from speechfleet.worker.models.base import Output, Processor
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.models.pii.transcript_part import TranscriptPart
from speechfleet.worker.text.redaction.entities import Entity
from speechfleet.worker.text.redaction.proper_nouns import find_proper_nouns
from speechfleet.worker.text.redaction.tokens import tokenize
from speechfleet.worker.text.redaction.transcripts import redact, text_to_search

Tokens = npt.NDArray[np.int32]
#: A row for each token, with a column for each kind of data that the model finds.
Probabilities = npt.NDArray[np.float32]

MAX_WINDOW_TOKENS = 512
#: Neighbouring windows share this fraction of their tokens, so that each word is once read with its context.
_OVERLAP = 1 / 8
#: A token is removed from this probability on. It is under a half, since a leak is worse than a false alarm.
_MIN_PROBABILITY = 0.3
#: Models that were trained on documents miss half of the names that are said in passing. So each proper noun is also
#: put into this sentence, where they tell a person from a brand or a place.
_PROBE = "Please forward this to {}."
_MIN_PROBE_PROBABILITY = 0.3
#: Only a model can find these kinds. Rules find the usual forms of birth dates and secrets too.
_NEEDED_KINDS = ("name", "address")


class _Window(NamedTuple):
    #: Each token's span in the text. That of a special token is empty.
    offsets: list[Span]
    is_probe: bool
    progress: float


class PiiProcessor(Processor[RedactRequest, TranscriptPart, _Window, list[Entity]]):
    value_type = list[Entity]

    def __init__(self, model: str, tokenizer_json: str, window_tokens: int, kinds: Sequence[str]) -> None:
        self._model, self._kinds = model, kinds
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        #: The tokens of text in a window, beside the model's special ones.
        self._text_tokens = window_tokens - self._tokenizer.num_special_tokens_to_add(is_pair=False)

    def prepare(
        self, request: RedactRequest, part: TranscriptPart, done: Sequence[list[Entity]]
    ) -> Iterator[tuple[_Window, Piece | None]]:
        self._check_kinds(request)
        if not part.transcript.text:
            return
        text = text_to_search(part.transcript, request.preceding_text)
        inputs = [(each.ids, each.offsets, False) for each in self._windows(text.replace("\n", " "))]
        if _wants(request, "name"):
            nouns = find_proper_nouns(text, tokenize(text), part.transcript.language)
            different = {text[start:end]: (start, end) for start, end in nouns}
            inputs += (self._probe(text, *span) for span in different.values())
        for number, (ids, offsets, is_probe) in enumerate(inputs[len(done) :], start=len(done) + 1):
            yield _Window(offsets, is_probe, number / len(inputs)), Piece(np.array(ids, np.int32), len(ids))

    def complete(self, item: _Window, answer: Probabilities) -> Output[list[Entity]]:
        if item.is_probe:
            found = np.flatnonzero(answer[:, self._kinds.index("name")] >= _MIN_PROBE_PROBABILITY)
            entities = [Entity(*item.offsets[at], "name") for at in found]
        else:
            found = np.flatnonzero(answer.sum(axis=1) >= _MIN_PROBABILITY)
            entities = [Entity(*item.offsets[at], self._kinds[answer[at].argmax()]) for at in found]
        return Output([each for each in entities if each.start < each.end], item.progress)

    def finalize(
        self, request: RedactRequest, part: TranscriptPart, values: Sequence[list[Entity]]
    ) -> Transcript:
        return redact(part.transcript, request.redact, request.preceding_text, list(chain(*values)))

    def _check_kinds(self, request: RedactRequest) -> None:
        for kind in _NEEDED_KINDS:
            if kind not in self._kinds and _wants(request, kind):
                raise FleetError(
                    "invalid_request",
                    f"The pii unit's model, {self._model}, has no label for {kind}. "
                    "Set the unit's `labels`, or use another model.",
                )

    def _windows(self, text: str) -> list[Encoding]:
        """The text is cut after it is encoded, since some releases' own truncation drops all but the first window."""
        whole = self._tokenizer.encode(text, add_special_tokens=False)
        whole.truncate(self._text_tokens, stride=int(_OVERLAP * self._text_tokens))
        first = self._tokenizer.post_process(whole)
        return [first, *first.overflowing]

    def _probe(self, text: str, start: int, end: int) -> tuple[list[int], list[Span], bool]:
        """The tokens of `_PROBE` with a proper noun in it, and their spans in the transcript's text."""
        encoding = self._windows(_PROBE.format(text[start:end]))[0]
        shift = start - _PROBE.index("{")
        offsets = [(max(start, first + shift), min(end, last + shift)) for first, last in encoding.offsets]
        return encoding.ids, offsets, True


def _wants(request: RedactRequest, kind: str) -> bool:
    return kind in request.redact or "all" in request.redact
