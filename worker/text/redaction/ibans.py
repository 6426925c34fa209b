"""Finding IBANs, which have letters among their digits."""

from collections.abc import Iterator, Sequence

from stdnum import iban, numdb

from speechfleet.contract.requests import Redaction
from speechfleet.worker.text.redaction.cues import CUES, Cue
from speechfleet.worker.text.redaction.numbers import Number
from speechfleet.worker.text.redaction.tokens import HESITATIONS, ZEROS, Finding, Token, word_set

_SPELLING = word_set(
    """alpha bravo charlie delta echo foxtrot golf hotel india juliet kilo lima mike november oscar papa quebec romeo
    sierra tango uniform victor whiskey yankee zulu"""
)
#: Norway's has 13 digits, and a model may drop some.
_MIN_DIGITS = 11
#: With no country before them, fewer may be a phone number.
_MIN_BARE_DIGITS = 14
#: So many characters may be a whole IBAN, which an ordinary word then ends.
_USUAL_CHARACTERS = 16
_MAX_CHARACTERS, _MAX_LETTER_TOKENS = 40, 6


def find_ibans(
    tokens: Sequence[Token], numbers: Sequence[Number], cues: Sequence[Cue | None]
) -> Iterator[Finding]:
    numbers, at = [number for number in numbers if number.form != "amount"], 0
    while at < len(numbers):
        first, country = numbers[at].first, ""
        while first and len(country) < 2 and (letters := _letters(tokens, first - 1)):
            first, country = first - 1, letters + country
        is_named = cues[numbers[at].first] == "iban"
        count, written = _extent(tokens, numbers, at) if is_named or _is_country(country) else (1, "")
        if sum(map(str.isdigit, written)) < (_MIN_DIGITS if _is_country(country) else _MIN_BARE_DIGITS):
            at += 1
            continue
        last = numbers[at + count - 1].last
        last += last < len(tokens) and tokens[last].start == tokens[last - 1].end
        kinds: list[Redaction] = ["iban", "digits"]
        kinds += [] if iban.is_valid(country + written, check_country=False) else ["card"]
        yield Finding(tokens[first].start, tokens[last - 1].end, kinds)
        at += count


def _is_country(code: str) -> bool:
    return len(code) == 2 and bool(numdb.get("iban").info(code)[0][1])


def _letters(tokens: Sequence[Token], at: int) -> str:
    """What the token spells, if it is no ordinary word."""
    token = tokens[at]
    if token.word in _SPELLING:
        return token.word[0].upper()
    is_joined = at + 1 < len(tokens) and tokens[at + 1].start == token.end
    is_spelt = len(token.word) == 1 or (len(token.word) <= 4 and (token.written.isupper() or is_joined))
    return token.word.upper() if is_spelt and token.word.isalpha() and token.word not in CUES else ""


def _extent(tokens: Sequence[Token], numbers: Sequence[Number], at: int) -> tuple[int, str]:
    """How many numbers belong together from this one on, and their characters."""
    count, written, unknown = 1, numbers[at].digits, 0
    while at + count < len(numbers) and len(written) < _MAX_CHARACTERS:
        gap = range(numbers[at + count - 1].last, numbers[at + count].first)
        if len(gap) > _MAX_LETTER_TOKENS or any(tokens[each].word in CUES for each in gap):
            break
        spelt = [
            "0" if tokens[each].word in ZEROS else _letters(tokens, each)
            for each in gap
            if tokens[each].word not in HESITATIONS
        ]
        # A bank's code may be written as a word.
        if (unknown := unknown + spelt.count("")) > 2 or ("" in spelt and len(written) >= _USUAL_CHARACTERS):
            break
        written += "".join(spelt) + numbers[at + count].digits
        count += 1
    return count, written
