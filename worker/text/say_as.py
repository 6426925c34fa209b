"""Writing out a span in the way that SSML's `say-as` asks."""

import re
from datetime import date

from babel import dates
from babel.localedata import exists

from speechfleet.worker.text import localized, numbers
from speechfleet.worker.text.signs import decimal_point, sign_name


def say_as(text: str, kind: str, format: str, locale: str) -> str:
    """Spell out `text` as the `kind` that SSML's `interpret-as` names. Text that doesn't fit the kind is unchanged."""
    language = locale.partition("-")[0]
    groups = re.findall(r"[0-9]+", text)
    is_number = (
        bool(re.fullmatch(r"[0-9][0-9,. ]*(?:st|nd|rd|th)?", text))
        and len("".join(groups)) <= numbers.MAX_DIGITS
    )
    if kind == "characters":
        # The commas make each letter be read by its name. Without them, "a" would be read as the article.
        return ", ".join(filter(None, (_character(text, at, language) for at in range(len(text)))))
    if kind in ("digits", "telephone"):
        if kind == "digits":
            text = re.sub(r"(?<=[0-9])\.(?=[0-9])", f" {decimal_point(language)} ", text)
        parted = re.sub(r"(?<=[0-9])[-.) ]+(?=[0-9])", ", ", text.replace("(", ""))
        return re.sub(
            r"[0-9]+",
            lambda match: numbers.digits(match[0]) if language == "en" else " ".join(match[0]),
            parted,
        )
    if kind == "ordinal" and is_number:
        return (
            numbers.ordinal("".join(groups))
            if language == "en"
            else localized.ordinal("".join(groups), language)
        )
    if kind == "cardinal" and language == "en" and re.fullmatch(numbers.NUMBER, text):
        return numbers.cardinal(text)
    order = re.sub(r"([dmy])\1*|.", r"\1", format.lower())
    if kind == "date" and len(order) == len(groups) and len("".join(groups)) <= 8 and exists(language):
        return _date(dict(zip(order, map(int, groups), strict=True)), language) or text
    return text


def _character(text: str, at: int, language: str) -> str:
    character = text[at]
    if character.isalnum():
        return character.upper()
    if character == "." and re.fullmatch(r"[0-9]*\.[0-9]+", text):
        return decimal_point(language)
    return sign_name(character, language)


def _date(fields: dict[str, int], language: str) -> str | None:
    year = fields.get("y", 2000)
    if year < 100:
        year += 2000 if year < 50 else 1900
    try:
        day = date(year, fields.get("m", 1), fields.get("d", 1))
    except ValueError:
        return None
    skeleton = "".join(field for field in ("y", "MMMM", "d") if field[0].lower() in fields)
    return dates.format_skeleton(skeleton, day, locale=language)
