"""Finding a card's security code and a PIN. They are too short to tell by their digits, so a cue must name them."""

import bisect
import re
from collections.abc import Iterator, Sequence

from speechfleet.contract.requests import Redaction
from speechfleet.worker.text.redaction.numbers import Number, group_numbers
from speechfleet.worker.text.redaction.tokens import (
    DIGIT_HOMOPHONES,
    FILLERS,
    ZEROS,
    Detection,
    TextToken,
    word_set,
)

_CUE = re.compile(
    r"""\b(?:
        (?P<card>
            c\W{0,2}[vs]\W{0,2}[vc]2? | c\W{0,2}i\W{0,2}d | security\W(?:code|number|digits)
            | card(?:'s)?\W(?:verification|code) | code\W(?:on|from|of|for)\W(?:\w+\W){1,2}card
            | signature\W(?:strip|stripe|panel|box|line)
            | (?:on|from)\Wthe\Wback(?!\Wof\W(?!it\b|that\b)) | back\Wof\W(?:\w+\W){1,2}(?:card|visa)
            | (?:three|3)\Wdigits?
            | c[oó]digo\Wde\Wsegur\w+ | code\Wde\Ws[eé]curit[eé] | cryptogramme | codice\Wdi\Wsicurezza
            | sicherheitscode | (?:karten)?prüf(?:nummer|ziffer) | beveiligingscode
        ) | (?P<secret>
            p\W{0,2}i\W{0,2}n(?:code)?(?!\ (?:it|them|the|this|down)\b)
            | pen\W(?:number|code) | (?:my|your|digit)\Wp[ei]ng?(?=\Wis\b|'s\b|\?)
            | pass\W?(?:code|word) | personal\Widentification | otp
            | (?:verification|access|secret|one\Wtime|digit)\Wcode
            | nip | clave | contraseña | senha | (?:c[oó]digo|n[uú]mero|codice)\Wse[cg]reto
            | code\W(?:secret|confidentiel) | geheim(?:zahl|nummer) | пин | पिन
        ) | (?P<code>
            (?:(?<=\ba\ )|(?<=the\ )|(?<=your\ )|(?<=its\ ))code
            | (?:gate|door|alarm|entry|unlock|login)\Wcode | lock\W?box | key\Wsafe
        )
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
#: A PIN is also removed for those who ask for `card`, since it is often a card's.
_KINDS: dict[str | None, list[Redaction]] = {
    "card": ["card", "secret"],
    "secret": ["secret", "card"],
    "code": ["secret"],
}
#: A cue names the numbers in this many tokens after it, which leaves the caller time to look for the card.
_MAX_TOKENS_AFTER_CUE = 60
#: A cue also names a number shortly before it, as in "482 is the security code".
_MAX_TOKENS_BEFORE_CUE = 5
#: These words show that a number just after them is no code, unless a cue is as near.
_OTHER_NUMBERS = word_set(
    "ending ends expires expiry expiration order reference invoice ticket room flight extension zip postcode"
)
_MAX_OTHER_DISTANCE_TOKENS = 4
_MIN_DIGITS, _MAX_DIGITS = 3, 8


def find_codes(
    text: str, tokens: Sequence[TextToken], numbers: Sequence[Number], *, is_cut: bool
) -> Iterator[Detection]:
    """`is_cut` says that the text was cut from longer speech, so that even one digit may be part of a code."""
    starts = [token.start for token in tokens]
    cues = {bisect.bisect_left(starts, cue.end()) - 1: _KINDS[cue.lastgroup] for cue in _CUE.finditer(text)}
    if not cues:
        return
    positions = list(cues)
    kinds_by_code: dict[str, list[Redaction]] = {}
    candidates = [number for number in numbers if number.form != "amount" or _is_lone(number, tokens)]
    for group in group_numbers(candidates, tokens, FILLERS | DIGIT_HOMOPHONES.keys()):
        for part in _split_long(group):
            first, last = _extent(part, tokens)
            digits = "".join(number.digits for number in part)
            homophones = sum(token.word in DIGIT_HOMOPHONES for token in tokens[first:last])
            if len(digits) > _MAX_DIGITS or (len(digits) + homophones < _MIN_DIGITS and not is_cut):
                continue
            cue = _cue_for(first, last, positions, tokens)
            # A code is also removed where it is read back later.
            if kinds := kinds_by_code.get(digits) if cue is None else cues[cue]:
                kinds_by_code[digits] = kinds
                yield Detection(tokens[first].start, tokens[last - 1].end, kinds)


def _is_lone(number: Number, tokens: Sequence[TextToken]) -> bool:
    """Whether an amount is all that its sentence says, as when a recogniser writes "It's 482" as "It's $4.82"."""
    if number.last < len(tokens) and not tokens[number.last].starts_sentence:
        return False
    for token in reversed(tokens[max(0, number.first - _MAX_OTHER_DISTANCE_TOKENS) : number.first]):
        if token.word not in FILLERS and token.word != "$":
            return False
        if token.starts_sentence:
            return True
    return False


def _split_long(group: list[Number]) -> list[list[Number]]:
    """Split a group that is too long for one code, since a code may be said twice or be followed by another number."""
    if sum(len(number.digits) for number in group) <= _MAX_DIGITS:
        return [group]
    parts: list[list[Number]] = []
    for number in group:
        continues = parts and len(number.digits) < _MIN_DIGITS and number.first == parts[-1][-1].last
        if not continues:
            parts.append([])
        parts[-1].append(number)
    return parts


def _extent(numbers: Sequence[Number], tokens: Sequence[TextToken]) -> tuple[int, int]:
    """The numbers' tokens, with a word on either side that may be a misrecognised digit of a code."""
    first, last = numbers[0].first, numbers[-1].last
    is_short = sum(len(number.digits) for number in numbers) < _MIN_DIGITS
    digit_words = DIGIT_HOMOPHONES if is_short else ZEROS
    if first and tokens[first - 1].word in digit_words and not tokens[first].starts_sentence:
        first -= 1
    if last < len(tokens) and tokens[last].word in digit_words and not tokens[last].starts_sentence:
        last += 1
    return first, last


def _cue_for(first: int, last: int, positions: Sequence[int], tokens: Sequence[TextToken]) -> int | None:
    """The position of the cue that names the number between these tokens, if one does."""
    index = bisect.bisect_left(positions, first)
    before = positions[index - 1] if index else None
    nearby = tokens[max(0, first - _MAX_OTHER_DISTANCE_TOKENS, before or 0) : first]
    if any(token.word in _OTHER_NUMBERS for token in nearby) and not _answers_cue(first, before, tokens):
        return None
    if before is not None and first - before <= _MAX_TOKENS_AFTER_CUE:
        return before
    if index < len(positions) and positions[index] - last < _MAX_TOKENS_BEFORE_CUE:
        return positions[index]
    return None


def _answers_cue(first: int, cue: int | None, tokens: Sequence[TextToken]) -> bool:
    """Whether a number is in the sentence after the cue's, with no other number named there.

    One question may ask for both, as in "The security code and the expiry date? 482."
    """
    if cue is None or first - cue > _MAX_TOKENS_AFTER_CUE:
        return False
    starts = [at for at in range(cue + 1, first + 1) if tokens[at].starts_sentence]
    return bool(starts) and _OTHER_NUMBERS.isdisjoint(token.word for token in tokens[starts[0] : first])
