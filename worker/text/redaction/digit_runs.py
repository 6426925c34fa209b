"""Finding payment card, phone and social security numbers, and other long runs of digits.

A failed checksum never spares a number, since the recogniser may have got a digit wrong. Checksums only choose labels.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase

import phonenumbers
from stdnum import luhn
from stdnum.us import ssn

from speechfleet.contract.requests import Redaction
from speechfleet.worker.text.redaction.cues import CUES, NumberCue
from speechfleet.worker.text.redaction.numbers import CURRENCIES, Number
from speechfleet.worker.text.redaction.tokens import (
    DIGIT_HOMOPHONES,
    FILLERS,
    HESITATIONS,
    ZEROS,
    Detection,
    TextToken,
)

#: The max number of words between two runs of digits that belong to one number.
_MAX_GAP_WORDS = 10
#: A number with fewer digits is left to `find_codes`.
_MIN_DIGITS = 6
_MIN_CARD_DIGITS = 12
#: A card number with this many digits may be complete. American Express has 15, the fewest in common use.
_COMPLETE_CARD_DIGITS = 15
_MAX_CARD_DIGITS = 19
#: The words that may interrupt a run of digits, and (below) those that may separate the runs of one number.
_INSIDE_RUN = HESITATIONS | CURRENCIES
_BETWEEN_GROUPS = FILLERS | CURRENCIES


@dataclass
class _DigitRun:
    """Numbers that follow each other with nothing but hesitations between them."""

    numbers: list[Number]
    digits: str

    @property
    def first(self) -> int:
        return self.numbers[0].first

    @property
    def last(self) -> int:
        return self.numbers[-1].last


class DigitRunFinder:
    def __init__(
        self, tokens: Sequence[TextToken], numbers: Sequence[Number], cues: Sequence[NumberCue | None]
    ) -> None:
        self._tokens = tokens
        self._cues = cues
        self._words = [token.word for token in tokens]
        grouped = {each.first for row in self._rows(numbers) if self._is_one_number(row) for each in row}
        candidates = []
        for number in numbers:
            if self._is_cued(number) or (number.form == "amount" and number.first in grouped):
                candidates.append(replace(number, form="plain"))
            elif number.form != "amount":
                candidates.append(number)
        self._runs = self._join(candidates)

    def detections(self) -> Iterator[Detection]:
        at = 0
        while at < len(self._runs):
            runs = self._related_runs(at)
            # Take the longest series of runs that could be a number to redact.
            while not (kinds := self._kinds(runs)) and len(runs) > 1:
                runs.pop()
            if kinds:
                yield from (Detection(start, end, kinds) for start, end in self._spans(runs))
            at += len(runs)

    def _rows(self, numbers: Sequence[Number]) -> list[list[Number]]:
        """Group into rows the numbers that have only filler words between them.

        An amount, such as a price, is included only if it is written in bare digits.
        """
        rows: list[list[Number]] = []
        for number in numbers:
            if number.form != "amount" or self._words[number.first].replace("-", "").isdecimal():
                is_near = rows and number.first - rows[-1][-1].last <= _MAX_GAP_WORDS
                if not (
                    is_near and _BETWEEN_GROUPS.issuperset(self._words[rows[-1][-1].last : number.first])
                ):
                    rows.append([])
                rows[-1].append(number)
        return rows

    def _is_one_number(self, row: Sequence[Number]) -> bool:
        """Whether adjacent numbers are one personal number, of which the recogniser wrote some groups as prices.

        That is assumed only if the number would be incomplete without those groups.
        """
        cue = self._cues[row[0].first]
        count = sum(len(each.digits) for each in row)
        rest = sum(len(each.digits) for each in row if each.form != "amount")
        min_digits, complete = {"phone": (10, 10), "ssn": (9, 9)}.get(
            cue or "", (_MIN_CARD_DIGITS, _COMPLETE_CARD_DIGITS)
        )
        return (
            rest < complete
            and count >= min_digits
            and (cue in ("card", "phone", "ssn") or any(each.form == "plain" for each in row))
        )

    def _is_cued(self, number: Number) -> bool:
        """Whether a cue such as "phone" shows that a number is personal, though it looks like a price or year."""
        cue = self._cues[number.first]
        before = self._words[max(0, number.first - 2) : number.first]
        if number.form == "amount":
            return (
                len(number.digits) == {"ssn": 9, "phone": 10}.get(cue or "")
                and self._words[number.first][0].isdecimal()
            )
        return cue is not None and before in (["number", "is"], ["number", "was"])

    def _join(self, numbers: Sequence[Number]) -> list[_DigitRun]:
        runs: list[_DigitRun] = []
        for number in numbers:
            if runs and number.first - runs[-1].last <= 3:
                gap = [word for word in self._words[runs[-1].last : number.first] if word not in _INSIDE_RUN]
                is_spelt = number.is_spelt and runs[-1].numbers[-1].is_spelt
                if all(word in (DIGIT_HOMOPHONES if is_spelt else ZEROS) for word in gap):
                    runs[-1].numbers.append(number)
                    runs[-1].digits += "".join(map(DIGIT_HOMOPHONES.__getitem__, gap)) + number.digits
                    continue
            leading_zero = "0" if self._before(number.first) in ZEROS else ""
            runs.append(_DigitRun([number], leading_zero + number.digits))
        return runs

    def _related_runs(self, at: int) -> list[_DigitRun]:
        """The run at index `at`, and the runs after it that may belong to the same number."""
        runs = [self._runs[at]]
        cue = self._cues[runs[0].first]
        count = len(runs[0].digits)
        interruptions = 0
        complete = {"phone": 10, "ssn": 9}.get(cue or "", _COMPLETE_CARD_DIGITS + 1)
        for run in self._runs[at + 1 : at + _MAX_CARD_DIGITS]:
            gap = self._words[runs[-1].last : min(run.first, runs[-1].last + _MAX_GAP_WORDS + 1)]
            is_card_group = cue == "card" and min(len(run.digits), len(runs[-1].digits)) >= 3
            is_interrupted = not (is_card_group or _BETWEEN_GROUPS.issuperset(gap))
            max_gap = _MAX_GAP_WORDS
            if is_interrupted:
                interruptions += 1
                max_gap = 2 if run.numbers[0].is_spelt else 1
            if (
                count >= complete
                or count + len(run.digits) > _COMPLETE_CARD_DIGITS + 2
                or len(gap) > max_gap
                or interruptions > 2
                or any(CUES.get(word, cue) != cue for word in gap)
            ):
                break
            runs.append(run)
            count += len(run.digits)
        return runs

    def _kinds(self, runs: Sequence[_DigitRun]) -> list[Redaction]:
        """The kinds of personal number that the runs could form together, likeliest first."""
        numbers = [number for run in runs for number in run.numbers]
        digits = "".join(run.digits for run in runs)
        count = len(digits)
        first = runs[0].first
        cue = self._cues[first]
        if not self._is_long(numbers, digits, cue) or (len(runs) > 1 and count < (7 if cue else 9)):
            return []
        is_international = self._before(first) in ("+", "plus") and count <= _COMPLETE_CARD_DIGITS
        groups = re.findall(r"\d+", " ".join(self._words[first : runs[-1].last]))
        is_ssn_shaped = groups == [digits[:3], digits[3:5], digits[5:]]
        could_be: dict[Redaction, bool] = {
            "card": not is_international and count >= (8 if cue == "card" else _MIN_CARD_DIGITS),
            "ssn": 7 <= count <= 11 if cue == "ssn" else count == 9 and (is_ssn_shaped or not cue),
            "phone": count >= 7
            and (is_international or cue == "phone" or _is_phone(digits, cue, is_ssn_shaped)),
            "digits": True,
        }
        likely: dict[Redaction, bool] = {
            "card": cue == "card"
            or _COMPLETE_CARD_DIGITS <= count <= _MAX_CARD_DIGITS
            or (count > 12 and luhn.is_valid(digits)),
            "ssn": cue == "ssn" or (is_ssn_shaped and ssn.is_valid(digits)),
            "phone": cue in ("phone", None) or is_international,
            "digits": cue == "other",
        }
        return sorted((kind for kind in could_be if could_be[kind]), key=lambda kind: not likely[kind])

    def _is_long(self, numbers: Sequence[Number], digits: str, cue: NumberCue | None) -> bool:
        """Whether the digits form one long number, and not just a few prices, years or times in a row."""
        plain = len(digits) - sum(len(number.digits) for number in numbers if number.form != "plain")
        if plain == len(digits):
            is_list = len(numbers) > 1 and not any(number.is_spelt for number in numbers)
            return plain >= (_MIN_DIGITS + 1 if is_list and not cue else _MIN_DIGITS)
        if plain >= _MIN_DIGITS or (plain >= 4 and len(digits) >= (7 if cue else _MIN_CARD_DIGITS)):
            return True
        if 4 * sum(number.form == "year" for number in numbers) >= min(len(digits), _MIN_CARD_DIGITS):
            return cue == "card" and len(digits) > _COMPLETE_CARD_DIGITS and luhn.is_valid(digits)
        if cue == "phone":
            return len(digits) in (7, 10, 11) and plain >= 3
        return (cue == "card" and len(digits) > _MIN_CARD_DIGITS) or (cue == "ssn" and len(digits) == 9)

    def _spans(self, runs: Sequence[_DigitRun]) -> list[tuple[int, int]]:
        """The character spans to redact. Words between the runs stay, unless they may be misrecognised digits."""
        spans: list[tuple[int, int]] = []
        for run in runs:
            first, last = run.first, run.last
            if self._before(first) in ("+", "plus", *ZEROS):
                first -= 1
            if last < len(self._tokens):
                # A recogniser may write a number's last digit as a letter, such as "o" for zero.
                after = self._tokens[last]
                is_attached = after.start == self._tokens[last - 1].end
                if after.word == "o" or (is_attached and after.word in ascii_lowercase):
                    last += 1
            if spans and self._may_be_digits(spans[-1][1], first):
                first = spans.pop()[0]
            spans.append((first, last))
        return [(self._tokens[first].start, self._tokens[last - 1].end) for first, last in spans]

    def _may_be_digits(self, first: int, last: int) -> bool:
        """Whether the words between two runs may be misrecognised digits. A sentence of its own is not."""
        gap = self._words[first:last]
        is_sentence = gap and self._tokens[first].starts_sentence and self._tokens[last].starts_sentence
        return len(gap) <= 2 and FILLERS.isdisjoint(gap) and not is_sentence

    def _before(self, at: int) -> str:
        return self._words[at - 1] if at else ""


def _is_phone(digits: str, cue: NumberCue | None, is_ssn_shaped: bool) -> bool:
    """Whether the digits could be a phone number. After a cue such as "card", only a valid North American one is."""
    if len(digits) > _COMPLETE_CARD_DIGITS or is_ssn_shaped:
        return False
    if cue is None and (len(digits) in (7, 9, 10, 11, 12) or digits.startswith("0")):
        return True
    return len(digits) in (10, 11) and any(phonenumbers.PhoneNumberMatcher(digits, "US"))
