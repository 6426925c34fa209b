"""Spelling out dates and times in English."""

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
_AM_PM = r"(?: ?(?P<am_pm>[AaPp])(?:\.[Mm]\b\.?|[Mm]\b))"
TIME = re.compile(
    rf"(?<![\w:.])(?P<hour>2[0-4]|[01]?\d)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?!\d)(?P<utc>Z\b)?"
    rf"|(?:\.(?P<dotted>[0-5]\d))?(?= ?[AaPp]\.?[Mm]\b)){_AM_PM}?(?P<until> ?[-–] ?(?=\d))?"
)


def iso_date(match: re.Match[str]) -> str:
    said = f"{_MONTHS[int(match['month']) - 1]} {ordinal(match['day'])}, {year(match['year'])}"
    return f"{said}, at " if match["then"] else said


def short_date(match: re.Match[str], *, day_first: bool) -> str:
    """Spell out a date such as 3/4/2031.

    An ambiguous date is read with the month first, unless `day_first` is set or it has dots, as in 3.4.2031.
    """
    month, day = int(match[1]), int(match[3])
    if month > 12 or (day <= 12 and (day_first or match[2] == ".")):
        month, day = day, month
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return match[0]
    return f"{_MONTHS[month - 1]} {ordinal(day)}, {year(match[4]) if len(match[4]) == 4 else pair(match[4])}"


def month_first(match: re.Match[str]) -> str:
    # A number after "in" and a month is a count and not a day, as in "in March 20 people came", so leave it.
    if (
        match.string[: match.start()].endswith(("In ", " in "))
        and match[0][-1].isdigit()
        and not match["year"]
    ):
        return match[0]
    return f"{_month(match)} {_range_start(match)}{ordinal(match['day'])}{_year(match)}"


def day_first(match: re.Match[str]) -> str:
    return f"{match['the'] or 'the'} {_range_start(match)}{ordinal(match['day'])} of {_month(match)}{_year(match)}"


def month_and_year(match: re.Match[str]) -> str:
    return f"{_month(match)} {year(match['year'])}"


def time(match: re.Match[str]) -> str:
    hour = int(match["hour"])
    minute = match["minute"] or match["dotted"] or "00"
    second = int(match["second"] or 0)
    said = [cardinal(hour)]
    if minute != "00":
        said.append(pair(minute))
    elif not match["am_pm"]:
        if hour % 24 == 0:
            said = ["midnight"]
        else:
            said.append("o'clock" if hour <= 12 else "hundred")
    if second:
        said.append(f"and {cardinal(second)} {'second' if second == 1 else 'seconds'}")
    if match["am_pm"]:
        said.append(f"{match['am_pm'].upper()}M")
    elif match["utc"]:
        said.append("UTC")
    return " ".join(said) + (" to " if match["until"] else " ")


def _month(match: re.Match[str]) -> str:
    return next(each for each in _MONTHS if each.startswith(match["month"][:3]))


def _range_start(match: re.Match[str]) -> str:
    return f"{ordinal(match['low'])} to " if match["low"] else ""


def _year(match: re.Match[str]) -> str:
    return f", {year(match['year'])}" if match["year"] else ""
