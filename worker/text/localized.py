"""Spelling out amounts, dates and ordinals in languages other than English. espeak-ng reads plain numbers itself."""

import re
from datetime import date
from functools import partial

from babel import Locale, dates, numbers, units
from babel.localedata import exists
from num2words import CONVERTER_CLASSES, num2words

from speechfleet.worker.text.numbers import SPACED_NUMBER
from speechfleet.worker.text.roman import ROMAN, roman_value

_NUMBER = r"(?<![\d.,])(?P<number>\d{1,3}(?: \d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)*)"
_CURRENCIES = {"R$": "BRL", "US$": "USD", "$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR"}
_CURRENCIES |= {code: code for code in (*_CURRENCIES.values(), "CHF", "MXN")}
_SIGN = rf"(?<![A-Za-z])(?P<sign>{'|'.join(map(re.escape, _CURRENCIES))})(?![A-Za-z])"
_SCALE = r"(?P<scale> (?:mil|mila|mille|[mb]ill?[ihoó]\w+|Milli\w+|हज\u093c?ार|लाख|करोड\u093c?)(?!\w))?"
_MEASURES = {
    "km/h": "speed-kilometer-per-hour",
    "km": "length-kilometer",
    "cm": "length-centimeter",
    "mm": "length-millimeter",
    "m²": "area-square-meter",
    "m": "length-meter",
    "kg": "mass-kilogram",
    "mg": "mass-milligram",
    "g": "mass-gram",
    "ml": "volume-milliliter",
    "min": "duration-minute",
    "°C": "temperature-celsius",
    "°F": "temperature-fahrenheit",
}
#: Languages in which a currency's name starts with its noun, so only its first word is spoken: "dólares", and not
#: "dólares estadounidenses".
_ROMANCE = ("ca", "es", "fr", "it", "pt", "ro")
#: Languages in which espeak-ng says nothing for the point of 2.5.
_SILENT_POINT = ("nl", "pl", "pt")
_ONE_BEFORE_NOUN = {"es": "un", "it": "un", "de": "ein"}
#: The word between a million and its noun, as in "dos millones de euros".
_AFTER_MILLION = {"es": "de", "pt": "de", "fr": "de", "it": "di"}
#: A dash that is a minus sign: it stands directly before a number, and not between two.
_MINUS = re.compile(r"(?<![\w)%°.-])(?<!\d )[-–−](?=(?:[A-Z]{0,3}[$€£¥₹])?\d)")
#: For the languages that num2words lacks.
_OTHER_MINUS_WORDS = {"hi": "माइनस", "el": "μείον", "bg": "минус", "zh": "负"}
_RULER = re.compile(
    rf"\b(?!Rayos|Raios?|Generación|Geração)([A-ZÁÉÍ][a-zà-ü]{{2,}}) (?!X*L\b)({ROMAN})\b(?![-'’]|\. [A-Z])"
)
_CODE = re.compile(
    r"(?i)(?:\b(?:code|código|codice|pin|otp|cep|cap|plz)\b|कोड)[^\d.,]{1,24}(\d{4,}(?:-\d+)?)(?![.,]?\d)"
)


def spell_ordinals(text: str, language: str) -> str:
    """Spell out ordinals such as 1º. Call this before `letters.tidy`, after which 1º looks like a temperature."""
    if language in ("es", "pt"):
        text = _RULER.sub(partial(_ruler, language), text)
    if language in ("es", "it", "pt"):
        return re.sub(
            r"\b(\d{1,3})\.?([ºª])(?! ?[CF]\b)",
            lambda match: ordinal(match[1], language, match[2] == "ª"),
            text,
        )
    if language == "de":
        # A ruler's number, as in "Ludwig XIV.". espeak-ng would say "römisch" before it.
        ruler = rf"\b([A-ZÄÖÜ][a-zäöüß]+) (?=[IVX]{{2}})({ROMAN})\.(?!$)"
        return re.sub(
            ruler, lambda match: f"{match[1]} der {ordinal(str(roman_value(match[2])), language)}", text
        )
    if language == "fr":
        # espeak-ng would spell a Roman ordinal out, and say "romain" after any other numeral. "Le" is the article.
        text = re.sub(rf"\b(?!Le\b|Ve?r|Xer|L[eè]re|Ler)({ROMAN})(?=(?:er|re|ère|e|ème|ᵉ)\b)", _arabic, text)
        text = re.sub(rf"\b(?!X*L\b)(?=[IVX]{{2}})({ROMAN})\b|(?<=[a-zé] )(V)\b(?![.'’])", _arabic, text)
        text = re.sub(r"\b(Louis|Charles|Pie|Léon|[Cc]hapitre) X\b", r"\1 10", text)
        text = re.sub(r"\b1(?:re|ère)\b", "première", text)
        return re.sub(r"\b(\d{1,3})(?:er|e|ème|ᵉ)\b", lambda match: ordinal(match[1], language), text)
    return text


def _ruler(language: str, match: re.Match[str]) -> str:
    """Spanish and Portuguese say a ruler's number as an ordinal up to ten, and as a cardinal above."""
    name, value = match[1], roman_value(match[2])
    is_feminine = name.endswith("a") or name in ("Isabel", "Elizabeth", "Beatriz", "Leonor")
    return f"{name} {ordinal(str(value), language, is_feminine) if value <= 10 else value}"


def _arabic(match: re.Match[str]) -> str:
    return str(roman_value(match[0]))


def ordinal(number: str, language: str, is_feminine: bool = False) -> str:
    try:
        said: str = num2words(int(number), lang=language, to="ordinal")
    except (NotImplementedError, OverflowError):
        return number
    return re.sub(r"o\b", "a", said) if is_feminine else said


def say_localized(text: str, language: str) -> str:
    """Spell out a sentence that `letters.tidy` has cleaned."""
    if not exists(language):
        return text
    locale = Locale(language)
    text = _CODE.sub(
        lambda match: match[0].removesuffix(match[1]) + " ".join(match[1].replace("-", ",")), text
    )
    text = re.sub(r"\b(?P<d>\d\d?)[/.](?P<m>\d\d?)[/.](?P<y>\d{4})\b", partial(_date, locale), text)
    text = re.sub(r"\b(?P<y>\d{4})-(?P<m>\d\d)-(?P<d>\d\d)\b", partial(_date, locale), text)
    text = _MINUS.sub(f"{_minus(language)} ", text)
    text = re.sub(r"(?<![\w.,])\d+(?:[.,]\d+)+", partial(_with_own_separators, locale), text)
    for price in (rf"{_NUMBER}{_SCALE} ?{_SIGN}(?! ?\d)", rf"{_SIGN} ?{_NUMBER}{_SCALE}"):
        text = re.sub(price, partial(_price, locale), text)
    text = re.sub(rf"{_NUMBER} ?(?P<unit>{'|'.join(_MEASURES)})(?![\w'/])", partial(_measure, locale), text)
    hours = "[h:]" if language == "fr" else "h"
    text = re.sub(rf"\b(\d\d?) ?(?:{hours} ?([0-5]\d)|h)\b", partial(_time, locale), text)
    return re.sub(SPACED_NUMBER, lambda match: match[0].replace(" ", ""), text)


def _minus(language: str) -> str:
    if language not in CONVERTER_CLASSES:
        return _OTHER_MINUS_WORDS.get(language, "minus")
    said: str = num2words(-1, lang=language)
    return said.removesuffix(num2words(1, lang=language)).strip()


def _with_own_separators(locale: Locale, match: re.Match[str]) -> str:
    """Rewrite a number such as 1,250.50 or 0.125, whose separators espeak-ng would read by the language's own rules."""
    written = match[0]
    decimal_mark = numbers.get_decimal_symbol(locale)
    groups = re.split(r"[.,]", written)
    marks = re.findall(r"[.,]", written)
    if len(groups[1]) < 3:
        is_time = match.string.startswith(" uur", match.end())
        is_fraction = len(marks) == 1 and locale.language in _SILENT_POINT and not is_time
    else:
        is_fraction = len(marks) == 1 and (groups[0] == "0" or len(max(groups, key=len)) > 3)
    if is_fraction or (len(set(marks)) == 2 and marks[-1] not in marks[:-1]):
        return "".join(groups[:-1]) + decimal_mark + groups[-1]
    is_grouped = len(groups[0]) <= 3 and all(len(group) == 3 for group in groups[1:])
    # One mark before three digits may be either. The language's own is decimal, except in a price or before 000.
    is_price = re.search(rf"{_SIGN} ?$", match.string[max(0, match.start() - 5) : match.start()])
    if is_grouped and (len(marks) > 1 or marks[0] != decimal_mark or is_price or groups[1] == "000"):
        return "".join(groups)
    return written


def _date(locale: Locale, match: re.Match[str]) -> str:
    try:
        return dates.format_date(date(*map(int, match.group("y", "m", "d"))), "long", locale)
    except ValueError:
        return match[0]


def _price(locale: Locale, match: re.Match[str]) -> str:
    language = locale.language
    scale = match["scale"] or ""
    whole, cents = match["number"].replace(" ", ""), ""
    if not scale and re.search(r"[.,]\d\d$", whole):
        whole, cents = whole[:-3], whole[-2:]
    is_one = whole == "1" and not scale
    name = numbers.get_currency_name(_CURRENCIES[match["sign"]], 1 if is_one else 100, locale)
    if language in _ROMANCE:
        name = name.split()[0].lower()
    if is_one:
        whole = _ONE_BEFORE_NOUN.get(language, whole)
    # Only millions and above take a preposition. Their words are told from those for a thousand by being longer.
    between = _AFTER_MILLION.get(language, "") if len(scale) > len(" mille") else ""
    return f" {whole}{scale} {between} {name} {cents.lstrip('0')} "


def _measure(locale: Locale, match: re.Match[str]) -> str:
    return _counted(match["number"].replace(" ", ""), _MEASURES[match["unit"]], locale)


def _time(locale: Locale, match: re.Match[str]) -> str:
    return f"{_counted(str(int(match[1])), 'duration-hour', locale)} {(match[2] or '').lstrip('0')}"


def _counted(number: str, unit: str, locale: Locale) -> str:
    """A number as it was written, followed by its unit's name in the matching plural form."""
    count = int(number) if number.isdigit() and len(number) < 4 else 100
    said = units.format_unit(count, unit, "long", locale=locale).replace("\xa0", " ")
    is_masculine_one = count == 1 and not unit.startswith("duration")
    return said.replace(
        str(count), _ONE_BEFORE_NOUN.get(locale.language, number) if is_masculine_one else number
    )
