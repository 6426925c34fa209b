"""Finding street addresses and postcodes, and the rest of an address that a model has found a part of.

An address grows from its core, which is a street, a postcode or a model's finding, over the words that fit into one.
"""

import bisect
import re
from collections.abc import Iterator, Sequence

from speechfleet.worker.text.redaction.numbers import Number, group_numbers
from speechfleet.worker.text.redaction.proper_nouns import is_common, is_proper_noun
from speechfleet.worker.text.redaction.tokens import (
    DIGIT_HOMOPHONES,
    HESITATIONS,
    ZEROS,
    Detection,
    TextToken,
    word_set,
)

_STREETS = word_set("street road avenue ave lane drive boulevard blvd crescent terrace parkway highway")
#: These are everyday words too, so they end a street's name only if they have a capital.
_OTHER_STREETS = word_set("close gardens grove parade mews rise quay apartments nagar marg")
#: These are in the names of many other things, so they also need a house number.
_NUMBERED_STREETS = word_set(
    "st rd court place way square circle row trail walk hill green view cross park knoll house"
)
#: The words that stand before a number or between the numbers of an address.
_WITH_NUMBERS = word_set(
    "flat apartment apt suite unit number slash floor block sector box double st nd rd th"
)
_BETWEEN_PARTS = HESITATIONS | DIGIT_HOMOPHONES.keys() | word_set("in first second third fourth fifth")
#: A British or Canadian postcode, written with `L` for each token of letters and `d` for each digit or number word.
_POSTCODE = re.compile(r"L{1,2}d{1,2}L?dL{1,2}")
_OTHER_CORES = re.compile(r"\b(?:County [A-Z]\w+|P\.? ?O\.? Box)\b")
_CUE = re.compile(r"\b(?:zip|(?:post(?:al)?|air|eir)\W?codes?|(?<!mail )(?<!IP )address)\b", re.IGNORECASE)
#: A cue names the first number in this many tokens after it, if that number has letters or a place beside it.
_MAX_TOKENS_AFTER_CUE = 15
_ZIP_DIGITS = range(4, 7)
_MAX_STREET_WORDS = 3
_MAX_HOUSE_DIGITS = 4
#: A longer number next to an address is something else, such as a phone number.
_MAX_DIGITS = 9


class AddressFinder:
    def __init__(
        self, text: str, tokens: Sequence[TextToken], numbers: Sequence[Number], language: str | None
    ) -> None:
        self._text, self._tokens, self._language = text, tokens, language
        self._starts = [token.start for token in tokens]
        #: For each token of a number that may be an address's, how many digits that number has.
        self._digits: dict[int, int] = {}
        for group in group_numbers(numbers, tokens, ZEROS):
            count = sum(len(each.digits) for each in group)
            # A house number such as "three thirty-one" reads as a time, unless one sees the street after it.
            is_before_place = group[-1].last < len(tokens) and self._is_place(group[-1].last)
            if count <= _MAX_DIGITS and (is_before_place or all(each.form != "amount" for each in group)):
                self._digits |= dict.fromkeys(range(group[0].first, group[-1].last), count)

    def detections(self, found: Sequence[Detection]) -> Iterator[Detection]:
        """`found` are a model's addresses."""
        spans = [(each.start, each.end) for each in found]
        spans += [match.span() for match in _OTHER_CORES.finditer(self._text)]
        cores = [(self._token_at(start), self._token_at(end - 1)) for start, end in spans]
        cores += [*self._streets(), *self._postcodes(), *self._answers_to_cues()]
        cores += [each for _, last in cores for each in self._late_numbers(last)]
        reached = -1
        for first, last in sorted(cores):
            if last > reached:
                reached = self._grow_forwards(last)
                first = self._grow_backwards(first)
                yield Detection(self._tokens[first].start, self._tokens[reached].end, ["address"])

    def _token_at(self, character: int) -> int:
        return max(0, bisect.bisect_right(self._starts, character) - 1)

    def _streets(self) -> Iterator[tuple[int, int]]:
        """The first and last token of each street's name, such as "Maple Street"."""
        for at, token in enumerate(self._tokens):
            has_capital = token.written[0].isupper()
            if token.word in _STREETS or (has_capital and token.word in _OTHER_STREETS | _NUMBERED_STREETS):
                first = at
                while first > max(0, at - _MAX_STREET_WORDS) and self._names_street(first - 1):
                    first -= 1
                has_number = first - 1 in self._digits or self._is_suffix(first - 1)
                if first < at and (has_number or (has_capital and token.word not in _NUMBERED_STREETS)):
                    yield first, at

    def _names_street(self, at: int) -> bool:
        token, following = self._tokens[at : at + 2]
        if at in self._digits or following.follows_punctuation:
            return False
        return self._is_place(at) or not is_common(token.word)

    def _postcodes(self) -> Iterator[tuple[int, int]]:
        signs, owners = [], []
        for at, token in enumerate(self._tokens):
            sign = "L" if self._is_letters(at) else " "
            if at in self._digits or token.word in DIGIT_HOMOPHONES:
                sign = "d" * (len(token.word) if token.word.isdecimal() else 1)
            signs.append(sign)
            owners += [at] * len(sign)
        for match in _POSTCODE.finditer("".join(signs)):
            yield owners[match.start()], owners[match.end() - 1]

    def _answers_to_cues(self) -> Iterator[tuple[int, int]]:
        for cue in _CUE.finditer(self._text):
            after = self._token_at(cue.end() - 1) + 1
            at = next((at for at in range(after, after + _MAX_TOKENS_AFTER_CUE) if at in self._digits), None)
            if at is None:
                continue
            last = self._grow_forwards(at)
            around = range(self._grow_backwards(at), last + 1)
            is_zip = cue[0].lower() != "address" and self._digits[at] in _ZIP_DIGITS
            if is_zip or any(each not in self._digits and self._is_place(each) for each in around):
                yield at, last

    def _late_numbers(self, last: int) -> Iterator[tuple[int, int]]:
        """A house or flat number that is added soon after its street, as in "Hang on, number nine"."""
        for at in range(last + 1, last + _MAX_TOKENS_AFTER_CUE):
            is_short = self._digits.get(at + 1, _MAX_DIGITS) <= _MAX_HOUSE_DIGITS
            if is_short and self._tokens[at].word in ("number", "flat", "apartment", "unit"):
                yield at, at + 1

    def _is_place(self, at: int) -> bool:
        """Whether a token may be a place's name, or some letters of a postcode."""
        return self._is_letters(at) or self._is_suffix(at) or is_proper_noun(self._tokens, at, self._language)

    def _is_letters(self, at: int) -> bool:
        written = self._tokens[at].written
        return written.isupper() and len(written) <= 2 and written not in ("I", "OK")

    def _is_suffix(self, at: int) -> bool:
        """Whether a token ends the number before it, as in "53a" and "5th"."""
        return at - 1 in self._digits and not self._tokens[at].separator

    def _fits(self, at: int) -> bool:
        return at in self._digits or self._is_place(at) or self._tokens[at].word in _STREETS

    def _is_link(self, at: int) -> bool:
        """Whether a token may stand inside an address, though it can't end one."""
        return self._tokens[at].word in _WITH_NUMBERS or self._tokens[at].word in _BETWEEN_PARTS

    def _grow_forwards(self, last: int) -> int:
        """A recogniser may end a sentence at any pause, so a later sentence is taken too if all of it fits."""
        sure = last
        is_first_sentence = True
        for at in range(last + 1, len(self._tokens)):
            token = self._tokens[at]
            if token.starts_sentence:
                sure, is_first_sentence = last, False
                if "?" in token.separator:
                    return last
            if self._fits(at):
                last = at
            elif not self._is_link(at):
                return last if is_first_sentence else sure
        return last

    def _grow_backwards(self, first: int) -> int:
        """Take the flat and the house number. A proper noun there is more likely the person's name."""
        for at in range(first - 1, -1, -1):
            token = self._tokens[at]
            if "?" in self._tokens[at + 1].separator:
                break
            if (
                at in self._digits
                or self._is_letters(at)
                or self._is_suffix(at)
                or token.word in _WITH_NUMBERS
            ):
                first = at
            elif token.word not in HESITATIONS | DIGIT_HOMOPHONES.keys():
                break
        return first
