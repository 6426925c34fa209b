"""Finding card, phone and social security numbers, and other long runs of digits.

No checksum can clear a number, since the model may have misheard a digit. One only helps to choose its label.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase

import phonenumbers
from stdnum import luhn
from stdnum.us import ssn

from speechfleet.contract.requests import Redaction
from speechfleet.worker.text.redaction.cues import CUES, Cue
from speechfleet.worker.text.redaction.numbers import CURRENCIES, Number
from speechfleet.worker.text.redaction.tokens import FILLERS, HESITATIONS, ZEROS, Finding, Token

#: What a model may write for a digit.
_SOUND_ALIKES = {
    "won": "1",
    "to": "2",
    "too": "2",
    "tree": "3",
    "free": "3",
    "for": "4",
    "fore": "4",
    "sex": "6",
}
_SOUND_ALIKES |= {"ate": "8", "nein": "9"} | dict.fromkeys(ZEROS, "0")
#: The most words between two pieces of one number.
_MAX_GAP = 10
_MIN_RUN, _MIN_CARD, _WHOLE_CARD, _MAX_CARD = 6, 12, 15, 19
_PASSED_OVER, _BETWEEN_GROUPS = HESITATIONS | CURRENCIES, FILLERS | CURRENCIES
_SECURITY_CODE = re.compile(r"\b(cvv|cvc|c v [vc]|security code|on the back)\b")


@dataclass
class _Run:
    """Numbers that follow each other with no real word between."""

    numbers: list[Number]
    digits: str

    @property
    def first(self) -> int:
        return self.numbers[0].first

    @property
    def last(self) -> int:
        return self.numbers[-1].last


class DigitRuns:
    def __init__(
        self, tokens: Sequence[Token], numbers: Sequence[Number], cues: Sequence[Cue | None]
    ) -> None:
        self._tokens, self._cues, self._words = tokens, cues, [token.word for token in tokens]
        groups = {each.first for row in self._rows(numbers) if self._is_one_number(row) for each in row}
        read = (
            replace(each, form="plain")
            if self._is_announced(each) or (each.form == "amount" and each.first in groups)
            else each
            for each in numbers
        )
        self._runs = self._join([number for number in read if number.form != "amount"])

    def findings(self) -> Iterator[Finding]:
        at = 0
        while at < len(self._runs):
            pieces = self._pieces(at)
            while not (kinds := self._kinds(pieces)) and len(pieces) > 1:
                pieces.pop()
            yield from (Finding(start, end, kinds) for start, end in self._spans(pieces) if kinds)
            at += len(pieces)

    def _rows(self, numbers: Sequence[Number]) -> list[list[Number]]:
        """Groups of bare digits with no real word between them."""
        rows: list[list[Number]] = []
        for number in numbers:
            if number.form != "amount" or self._words[number.first].replace("-", "").isdecimal():
                is_near = rows and number.first - rows[-1][-1].last <= _MAX_GAP
                if not (
                    is_near and _BETWEEN_GROUPS.issuperset(self._words[rows[-1][-1].last : number.first])
                ):
                    rows.append([])
                rows[-1].append(number)
        return rows

    def _is_one_number(self, row: Sequence[Number]) -> bool:
        """A model may write some of a number's groups as prices. They are its own unless it is whole without them."""
        cue, count = self._cues[row[0].first], sum(len(each.digits) for each in row)
        rest = sum(len(each.digits) for each in row if each.form != "amount")
        least, whole = {"phone": (10, 10), "ssn": (9, 9)}.get(cue or "", (_MIN_CARD, _WHOLE_CARD))
        return (
            rest < whole
            and count >= least
            and (cue in ("card", "phone", "ssn") or any(each.form == "plain" for each in row))
        )

    def _is_announced(self, number: Number) -> bool:
        """Whether the words before it outweigh its being written as a price or a year."""
        cue, before = self._cues[number.first], self._words[max(0, number.first - 2) : number.first]
        if number.form == "amount":
            return (
                len(number.digits) == {"ssn": 9, "phone": 10}.get(cue or "")
                and self._words[number.first][0].isdecimal()
            )
        return cue is not None and before in (["number", "is"], ["number", "was"])

    def _join(self, numbers: Sequence[Number]) -> list[_Run]:
        runs: list[_Run] = []
        for number in numbers:
            if runs and number.first - runs[-1].last <= 3:
                gap = [word for word in self._words[runs[-1].last : number.first] if word not in _PASSED_OVER]
                is_spelt = number.is_spelt and runs[-1].numbers[-1].is_spelt
                if all(word in (_SOUND_ALIKES if is_spelt else ZEROS) for word in gap):
                    runs[-1].numbers.append(number)
                    runs[-1].digits += "".join(map(_SOUND_ALIKES.__getitem__, gap)) + number.digits
                    continue
            runs.append(_Run([number], "0" * (self._before(number.first) in ZEROS) + number.digits))
        return runs

    def _pieces(self, at: int) -> list[_Run]:
        """A run, and those after it that may belong to the same number."""
        pieces, unknown = [self._runs[at]], 0
        cue, count = self._cues[pieces[0].first], len(pieces[0].digits)
        whole = {"phone": 10, "ssn": 9}.get(cue or "", _WHOLE_CARD + 1)
        for run in self._runs[at + 1 : at + _MAX_CARD]:
            gap = self._words[pieces[-1].last : min(run.first, pieces[-1].last + _MAX_GAP + 1)]
            is_card_piece = cue == "card" and min(len(run.digits), len(pieces[-1].digits)) >= 3
            is_word = not (is_card_piece or _BETWEEN_GROUPS.issuperset(gap))
            if (
                count >= whole
                or count + len(run.digits) > _WHOLE_CARD + 2
                or len(gap) > (_MAX_GAP if not is_word else 1 + run.numbers[0].is_spelt)
                or (unknown := unknown + is_word) > 2
                or any(CUES.get(word, cue) != cue for word in gap)
            ):
                break
            pieces.append(run)
            count += len(run.digits)
        return pieces

    def _kinds(self, pieces: Sequence[_Run]) -> list[Redaction]:
        numbers = [number for run in pieces for number in run.numbers]
        digits, first = "".join(run.digits for run in pieces), pieces[0].first
        count, cue = len(digits), self._cues[first]
        if count in (3, 4) and _SECURITY_CODE.search(" ".join(self._words[max(0, first - 6) : first])):
            return ["card"] if len(pieces) == 1 and numbers[0].form != "year" else []
        if not self._is_long(numbers, digits, cue) or (len(pieces) > 1 and count < (7 if cue else 9)):
            return []
        is_abroad = self._before(first) in ("+", "plus") and count <= _WHOLE_CARD
        is_ssn_shaped = re.findall(r"\d+", " ".join(self._words[first : pieces[-1].last])) == [
            digits[:3],
            digits[3:5],
            digits[5:],
        ]
        could_be: dict[Redaction, bool] = {
            "card": not is_abroad and count >= (8 if cue == "card" else _MIN_CARD),
            "ssn": 7 <= count <= 11 if cue == "ssn" else count == 9 and (is_ssn_shaped or not cue),
            "phone": count >= 7 and (is_abroad or cue == "phone" or _is_phone(digits, cue, is_ssn_shaped)),
            "digits": True,
        }
        likely: dict[Redaction, bool] = {
            "card": cue == "card"
            or _WHOLE_CARD <= count <= _MAX_CARD
            or (count > 12 and luhn.is_valid(digits)),
            "ssn": cue == "ssn" or (is_ssn_shaped and ssn.is_valid(digits)),
            "phone": cue in ("phone", None) or is_abroad,
            "digits": cue == "other",
        }
        return sorted((kind for kind in could_be if could_be[kind]), key=lambda kind: not likely[kind])

    def _is_long(self, numbers: Sequence[Number], digits: str, cue: Cue | None) -> bool:
        """Whether it is more than a few prices, years or times in a row."""
        plain = len(digits) - sum(len(number.digits) for number in numbers if number.form != "plain")
        if plain == len(digits):
            is_list = len(numbers) > 1 and not any(number.is_spelt for number in numbers)
            return plain >= _MIN_RUN + (is_list and not cue)
        if plain >= _MIN_RUN or (plain >= 4 and len(digits) >= (7 if cue else _MIN_CARD)):
            return True
        if 4 * sum(number.form == "year" for number in numbers) >= min(len(digits), _MIN_CARD):
            return cue == "card" and len(digits) > _WHOLE_CARD and luhn.is_valid(digits)
        if cue == "phone":
            return len(digits) in (7, 10, 11) and plain >= 3
        return (cue == "card" and len(digits) > _MIN_CARD) or (cue == "ssn" and len(digits) == 9)

    def _spans(self, pieces: Sequence[_Run]) -> list[tuple[int, int]]:
        """What was said between the pieces stays, unless it may be a misheard digit."""
        spans: list[tuple[int, int]] = []
        for run in pieces:
            first = run.first - (self._before(run.first) in ("+", "plus", *ZEROS))
            after = self._tokens[run.last : run.last + 1]
            # A last digit may be written as a letter.
            last = run.last + any(
                each.word == "o"
                or (each.start == self._tokens[run.last - 1].end and each.word in ascii_lowercase)
                for each in after
            )
            gap = self._words[spans[-1][1] : first] if spans else []
            if spans and len(gap) <= 2 and FILLERS.isdisjoint(gap):
                first = spans.pop()[0]
            spans.append((first, last))
        return [(self._tokens[first].start, self._tokens[last - 1].end) for first, last in spans]

    def _before(self, at: int) -> str:
        return self._words[at - 1] if at else ""


def _is_phone(digits: str, cue: Cue | None, is_ssn_shaped: bool) -> bool:
    """After a cue for something else, only a number that North America really has."""
    if len(digits) > _WHOLE_CARD or is_ssn_shaped:
        return False
    if cue is None and (len(digits) in (7, 9, 10, 11, 12) or digits.startswith("0")):
        return True
    return len(digits) in (10, 11) and any(phonenumbers.PhoneNumberMatcher(digits, "US"))
