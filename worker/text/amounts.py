"""Spelling out prices and measurements in English."""

import re

from speechfleet.worker.text.numbers import NUMBER, cardinal, fraction

#: Each currency's signs, and its names: singular and plural, then the singular and plural of its cent.
_CURRENCIES = {
    "$ US$ USD": "dollar/dollars/cent/cents",
    "C$ CA$ CAN$ CAD": "Canadian dollar/Canadian dollars/cent/cents",
    "A$ AU$ AUD": "Australian dollar/Australian dollars/cent/cents",
    "€ EUR": "euro/euros/cent/cents",
    "£ GBP": "pound/pounds/penny/pence",
    "¥ JPY": "yen/yen//",
    "₹ INR": "rupee/rupees/paisa/paise",
    "R$ BRL": "real/reais/centavo/centavos",
    "MX$ MXN": "Mexican peso/Mexican pesos/centavo/centavos",
    "NZ$ NZD": "New Zealand dollar/New Zealand dollars/cent/cents",
    "HK$ HKD": "Hong Kong dollar/Hong Kong dollars/cent/cents",
    "S$ SGD": "Singapore dollar/Singapore dollars/cent/cents",
    "NT$ TWD": "Taiwan dollar/Taiwan dollars/cent/cents",
    "CN¥ CNY RMB": "yuan/yuan//",
    "₩ KRW": "won/won//",
    "₽ RUB": "ruble/rubles/kopek/kopeks",
    "₺": "lira/liras//",
    "₪ ILS": "shekel/shekels//",
    "₴ UAH": "hryvnia/hryvnias//",
    "₦ NGN": "naira/naira//",
    "₱": "peso/pesos/centavo/centavos",
    "CHF": "Swiss franc/Swiss francs/centime/centimes",
}
_MONEY = {sign: names.split("/") for signs, names in _CURRENCIES.items() for sign in signs.split()}
_SCALES = {"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion", "t": "trillion"}
#: The signs and name of each unit of measure. A `|` marks the plural's s, and a slash precedes an irregular plural.
_MEASURES = {
    "%": "percent",
    "‰": "per mille",
    "¢": "cent|",
    "°C": "degree| Celsius",
    "°F": "degree| Fahrenheit",
    "°": "degree|",
    "km": "kilometer|",
    "m": "meter|",
    "cm": "centimeter|",
    "mm": "millimeter|",
    "μm": "micrometer|",
    "nm": "nanometer|",
    "mi": "mile|",
    "yd yds": "yard|",
    "ft": "foot/feet",
    "kg kgs": "kilogram|",
    "g": "gram|",
    "mg": "milligram|",
    "μg mcg": "microgram|",
    "lb lbs": "pound|",
    "oz": "ounce|",
    "L l": "liter|",
    "mL ml": "milliliter|",
    "gal": "gallon|",
    "tsp": "teaspoon|",
    "tbsp": "tablespoon|",
    "h hr hrs": "hour|",
    "min mins": "minute|",
    "s sec secs": "second|",
    "ms": "millisecond|",
    "μs": "microsecond|",
    "yr yrs": "year|",
    "m/s²": "meter| per second squared",
    "mph": "mile| per hour",
    "kph kmh": "kilometer| per hour",
    "mpg": "mile| per gallon",
    "rpm": "revolution| per minute",
    "bpm": "beat| per minute",
    "fps": "frame| per second",
    "psi": "pound| per square inch",
    "kB KB": "kilobyte|",
    "MB": "megabyte|",
    "GB": "gigabyte|",
    "TB": "terabyte|",
    "kbps": "kilobit| per second",
    "Mbps": "megabit| per second",
    "Gbps": "gigabit| per second",
    "Hz": "hertz",
    "kHz": "kilohertz",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "dB": "decibel|",
    "V": "volt|",
    "W": "watt|",
    "kW": "kilowatt|",
    "MW": "megawatt|",
    "kWh": "kilowatt hour|",
    "mAh": "milliamp hour|",
    "Ω": "ohm|",
    "kcal": "kilocalorie|",
}
_UNITS = {sign: name for signs, name in _MEASURES.items() for sign in signs.split()}
_PERIODS = ("second", "minute", "hour", "day", "night", "week", "month", "year")
_PER = {"mo": "month", "wk": "week"} | {each: each for each in _PERIODS}


def _any_of(signs: dict[str, str] | dict[str, list[str]]) -> str:
    return "|".join(map(re.escape, sorted(signs, key=len, reverse=True)))


_BEFORE_DECADE = r"(?i)(\b(the|my|your|his|her|our|their|early|mid|late|and|or)[ -]|'|0s,? ?-?)$"
_SCALE = r"(?i:[ -]?(?P<scale>thousand|million|billion|trillion|bn)|(?P<letter>mn|[kmbt]))\b"
_RATE = rf"(?:/(?P<per>{_any_of(_PER | _UNITS)})\b)?"
_SIGN = rf"(?<![A-Za-z])(?:{_any_of(_MONEY)})(?![A-Za-z])"
#: The dash in a range whose two amounts each have a sign or a unit, as in "$5-$10" or "5kg-10kg".
RANGE = re.compile(
    rf"(\d(?: ?(?:{_any_of(_UNITS | _SCALES)}|[KMB]|[mb]illion))?)[-–]"
    rf"(?=[A-Z]{{0,3}}[$€£¥₹]\d|(?<=\D.)\d[\d.,]* ?(?:{_any_of(_UNITS)})(?![A-Za-z]))"
)
PRICE = re.compile(
    rf"(?P<sign>{_SIGN}) ?(?P<minus>-)?(?:(?P<low>{NUMBER})[-–])?(?P<number>{NUMBER})"
    rf"(?:{_SCALE})?{_RATE}"
)
PRICE_BEHIND = re.compile(rf"(?P<number>{NUMBER})(?:{_SCALE})? ?(?P<sign>{_SIGN})(?! ?\d){_RATE}")
MEASURE = re.compile(
    rf"(?<![A-Za-z\d])(?:(?P<low>{NUMBER})[-–])?(?P<number>(?:\d+ )?\d/\d\d?|{NUMBER})(?P<gap>[ -]?)"
    rf"(?P<square>sq\.? ?)?(?P<unit>{_any_of(_UNITS)})(?P<power>[²³]|(?<=m)[23](?!\d))?{_RATE}(?![A-Za-z'])"
    r"(?:\.(?= [a-z]))?"
)


def price(match: re.Match[str]) -> str:
    parts = match.groupdict()
    singular, plural, cent, cents = _MONEY[match["sign"]]
    number = match["number"]
    whole, _, decimals = number.replace(",", "").partition(".")
    # After "a" or "an" a price is an adjective and stays singular, as in "a five dollar bill".
    if re.search(r"\b[Aa]n? $", match.string[: match.start()]) and not match["per"]:
        plural, cents = singular, cent
    scale = (match["scale"] or match["letter"] or "").lower()
    if scale:
        said = f"{cardinal(number)} {_SCALES.get(scale, scale)} {plural}"
    elif cent and 0 < len(decimals) <= 2:
        counts = [(int(whole or 0), singular, plural), (int(decimals.ljust(2, "0")), cent, cents)]
        amounts = [f"{cardinal(count)} {one if count == 1 else many}" for count, one, many in counts if count]
        said = " and ".join(amounts) or f"zero {plural}"
    else:
        said = f"{cardinal(number)} {singular if number == '1' else plural}"
    minus = "minus " if parts.get("minus") else ""
    low = f"{cardinal(parts['low'])} to " if parts.get("low") else ""
    return f" {minus}{low}{said}{_rate(match)} "


def measure(match: re.Match[str]) -> str:
    number, unit, gap = match.group("number", "unit", "gap")
    # Leave decades such as "1990s" and "her 80s", and labels such as "9-W", which only look like measurements.
    is_decade = len(number) == 4 or re.search(_BEFORE_DECADE, match.string[: match.start()])
    if (unit == "s" and not gap and number.endswith("0") and is_decade) or (gap == "-" and unit.isupper()):
        return match[0]
    if "/" in number:
        whole, _, share = number.rpartition(" ")
        numerator, denominator = map(int, share.split("/"))
        if not 0 < numerator < denominator:
            return match[0]
        said = fraction(numerator, denominator)
        if whole:
            said = f"{cardinal(whole)} and {said}"
        is_one = not whole
    else:
        said = cardinal(number)
        is_one = number == "1" and not match["low"]
    shape = ""
    if match["square"] or match["power"] in ("²", "2"):
        shape = "square "
    elif match["power"]:
        shape = "cubic "
    low = f"{cardinal(match['low'])} to " if match["low"] else ""
    return f" {low}{said} {shape}{_name(unit, is_one or gap == '-')}{_rate(match)} "


def _name(unit: str, is_one: bool) -> str:
    singular, _, plural = _UNITS[unit].partition("/")
    return singular.replace("|", "") if is_one else plural or singular.replace("|", "s")


def _rate(match: re.Match[str]) -> str:
    per = match["per"]
    return f" per {_PER.get(per) or _name(per, True)}" if per else ""
