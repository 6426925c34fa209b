"""Dates and times in English words."""

import re

from speechfleet.worker.text.numbers import cardinal, ordinal, pair, year

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTH = (
    rf"(?P<month>{'|'.join(_MONTHS)}|(?:Sept|{'|'.join(each[:3] for each in _MONTHS if each != 'May')})\b\.?)"
)
_DAY = r"(?P<day>3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?(?![\w%]|[:.,]\d| (?:hundred|thousand|[mb]illion|percent)\b)"
_YEAR = r"(?:,? (?P<year>[12]\d{3})\b)?"

ISO_DATE = re.compile(
    r"(?<![\w/-])(?P<year>\d{4})([-/])(?P<month>1[0-2]|0?[1-9])\2(?P<day>3[01]|[12]\d|0?[1-9])(?:(?P<then>T)(?=\d)|\b)"
)
SHORT_DATE = re.compile(r"(?<![\w/.-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|(?<=/)\d\d)\b")
MONTH_FIRST = re.compile(rf"\b{_MONTH} (?:(?P<low>[123]?\d)[-–])?{_DAY}{_YEAR}")
DAY_FIRST = re.compile(
    rf"(?:\b(?P<the>[Tt]he) )?(?<![\w.,:])(?:(?P<low>[123]?\d)(?:st|nd|rd|th)?[-–])?"
    rf"{_DAY} (?:of )?{_MONTH}(?![a-z]){_YEAR}"
)
MONTH_AND_YEAR = re.compile(rf"\b{_MONTH},? (?P<year>[12]\d{{3}})\b")
_NOON = r"(?: ?(?P<noon>[AaPp])(?:\.[Mm]\b\.?|[Mm]\b))"
TIME = re.compile(
    rf"(?<![\w:.])(?P<hour>2[0-4]|[01]?\d)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?!\d)(?P<utc>Z\b)?"
    rf"|(?:\.(?P<dotted>[0-5]\d))?(?= ?[AaPp]\.?[Mm]\b)){_NOON}?(?P<until> ?[-–] ?(?=\d))?"
)


def iso_date(found: re.Match[str]) -> str:
    said = f"{_MONTHS[int(found['month']) - 1]} {ordinal(found['day'])}, {year(found['year'])}"
    return f"{said}, at " if found["then"] else said


def short_date(found: re.Match[str], *, day_first: bool) -> str:
    """Where either number could be the month, dots or the voice's country decide."""
    month, day = int(found[1]), int(found[3])
    if month > 12 or (day <= 12 and (day_first or found[2] == ".")):
        month, day = day, month
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return found[0]
    return f"{_MONTHS[month - 1]} {ordinal(day)}, {year(found[4]) if len(found[4]) == 4 else pair(found[4])}"


def month_first(found: re.Match[str]) -> str:
    # As in "in March 20 people came".
    if (
        found.string[: found.start()].endswith(("In ", " in "))
        and found[0][-1].isdigit()
        and not found["year"]
    ):
        return found[0]
    return f"{_month(found)} {_low(found)}{ordinal(found['day'])}{_year(found)}"


def day_first(found: re.Match[str]) -> str:
    return f"{found['the'] or 'the'} {_low(found)}{ordinal(found['day'])} of {_month(found)}{_year(found)}"


def month_and_year(found: re.Match[str]) -> str:
    return f"{_month(found)} {year(found['year'])}"


def time(found: re.Match[str]) -> str:
    hour, minute, second = (
        int(found["hour"]),
        found["minute"] or found["dotted"] or "00",
        int(found["second"] or 0),
    )
    said = [cardinal(hour)]
    if minute != "00":
        said.append(pair(minute))
    elif not found["noon"]:
        said = ["midnight"] if hour % 24 == 0 else [*said, "o'clock" if hour <= 12 else "hundred"]
    said += [f"and {cardinal(second)} second{'s' * (second > 1)}"] if second else []
    said += [f"{found['noon'].upper()}M"] if found["noon"] else ["UTC"] if found["utc"] else []
    return " ".join(said) + (" to " if found["until"] else " ")


def _month(found: re.Match[str]) -> str:
    return next(each for each in _MONTHS if each.startswith(found["month"][:3]))


def _low(found: re.Match[str]) -> str:
    return f"{ordinal(found['low'])} to " if found["low"] else ""


def _year(found: re.Match[str]) -> str:
    return f", {year(found['year'])}" if found["year"] else ""
