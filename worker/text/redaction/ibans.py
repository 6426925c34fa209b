"""Finding IBANs, which have letters among their digits."""

from collections.abc import Iterator, Sequence

from stdnum import iban, numdb

from speechfleet.contract.requests import Redaction
from speechfleet.worker.text.redaction.cues import CUES, NumberCue
from speechfleet.worker.text.redaction.numbers import Number
from speechfleet.worker.text.redaction.tokens import HESITATIONS, ZEROS, Detection, TextToken, word_set

_NATO_ALPHABET = word_set(
    """alpha bravo charlie delta echo foxtrot golf hotel india juliet kilo lima mike november oscar papa quebec romeo
    sierra tango uniform victor whiskey yankee zulu"""
)
#: The min digits in an IBAN. The shortest, Norway's, has 13, but a recogniser may drop a few.
_MIN_DIGITS = 11
#: Without a country code an IBAN needs this many digits, since fewer may be a phone number.
_MIN_BARE_DIGITS = 14
#: An IBAN of this length may be complete, so the next ordinary word ends it.
_COMPLETE_CHARACTERS = 16
_MAX_CHARACTERS = 40
#: The max number of tokens between two of an IBAN's numbers.
_MAX_LETTER_TOKENS = 6


def find_ibans(
    tokens: Sequence[TextToken], numbers: Sequence[Number], cues: Sequence[NumberCue | None]
) -> Iterator[Detection]:
    numbers = [number for number in numbers if number.form != "amount"]
    at = 0
    while at < len(numbers):
        first = numbers[at].first
        country = ""
        while first and len(country) < 2 and (letters := _letters(tokens, first - 1)):
            first -= 1
            country = letters + country
        is_named = cues[numbers[at].first] == "iban"
        count, written = _extent(tokens, numbers, at) if is_named or _is_country(country) else (1, "")
        if sum(map(str.isdigit, written)) < (_MIN_DIGITS if _is_country(country) else _MIN_BARE_DIGITS):
            at += 1
            continue
        last = numbers[at + count - 1].last
        if last < len(tokens) and tokens[last].start == tokens[last - 1].end:
            last += 1
        kinds: list[Redaction] = ["iban", "digits"]
        if not iban.is_valid(country + written, check_country=False):
            kinds.append("card")
        yield Detection(tokens[first].start, tokens[last - 1].end, kinds)
        at += count


def _is_country(code: str) -> bool:
    return len(code) == 2 and bool(numdb.get("iban").info(code)[0][1])


def _letters(tokens: Sequence[TextToken], at: int) -> str:
    """The letters that a token spells out, such as "B" for "bravo", or "" for an ordinary word."""
    token = tokens[at]
    if token.word in _NATO_ALPHABET:
        return token.word[0].upper()
    is_joined = at + 1 < len(tokens) and tokens[at + 1].start == token.end
    is_spelt = len(token.word) == 1 or (len(token.word) <= 4 and (token.written.isupper() or is_joined))
    return token.word.upper() if is_spelt and token.word.isalpha() and token.word not in CUES else ""


def _extent(tokens: Sequence[TextToken], numbers: Sequence[Number], at: int) -> tuple[int, str]:
    """How many numbers from index `at` on belong to one IBAN, and its characters without the country code."""
    written = numbers[at].digits
    count = 1
    unknown = 0
    while at + count < len(numbers) and len(written) < _MAX_CHARACTERS:
        gap = range(numbers[at + count - 1].last, numbers[at + count].first)
        if len(gap) > _MAX_LETTER_TOKENS or any(tokens[each].word in CUES for each in gap):
            break
        spelt = [
            "0" if tokens[each].word in ZEROS else _letters(tokens, each)
            for each in gap
            if tokens[each].word not in HESITATIONS
        ]
        # Allow two ordinary words in an incomplete IBAN, since a recogniser may write a bank's code as a word.
        unknown += spelt.count("")
        if unknown > 2 or ("" in spelt and len(written) >= _COMPLETE_CHARACTERS):
            break
        written += "".join(spelt) + numbers[at + count].digits
        count += 1
    return count, written
