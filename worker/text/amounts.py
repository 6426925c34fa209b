"""Money and measures in English words."""

import re

from speechfleet.worker.text.numbers import NUMBER, cardinal, fraction

#: Each with one and several of itself, and of its hundredth.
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
#: The name of one, with `|` where several take an s, or both forms with a slash between.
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
#: The dash between two whole amounts.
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


def price(found: re.Match[str]) -> str:
    parts = found.groupdict()
    one, several, cent, cents = _MONEY[found["sign"]]
    number, low = found["number"], parts.get("low")
    whole, _, decimals = number.replace(",", "").partition(".")
    # As in "a five dollar bill".
    if re.search(r"\b[Aa]n? $", found.string[: found.start()]) and not found["per"]:
        several, cents = one, cent
    if scale := (found["scale"] or found["letter"] or "").lower():
        said = f"{cardinal(number)} {_SCALES.get(scale, scale)} {several}"
    elif cent and 0 < len(decimals) <= 2:
        counts = (int(whole or 0), one, several), (int(decimals.ljust(2, "0")), cent, cents)
        amounts = [f"{cardinal(count)} {names[count != 1]}" for count, *names in counts if count]
        said = " and ".join(amounts) or f"zero {several}"
    else:
        said = f"{cardinal(number)} {one if number == '1' else several}"
    return (
        f" {'minus ' * bool(parts.get('minus'))}{f'{cardinal(low)} to ' if low else ''}{said}{_rate(found)} "
    )


def measure(found: re.Match[str]) -> str:
    number, unit, gap = found["number"], found["unit"], found["gap"]
    # The 1990s, her 80s, and a road's number are no measures.
    is_decade = len(number) == 4 or re.search(_BEFORE_DECADE, found.string[: found.start()])
    if (unit == "s" and not gap and number.endswith("0") and is_decade) or (gap == "-" and unit.isupper()):
        return found[0]
    said, is_one = cardinal(number) if "/" not in number else "", number == "1" and not found["low"]
    if not said:
        whole, _, share = number.rpartition(" ")
        above, below = map(int, share.split("/"))
        if not 0 < above < below:
            return found[0]
        said, is_one = f"{cardinal(whole)} and " * bool(whole) + fraction(above, below), not whole
    shape = (
        "square "
        if found["square"]
        else {"": "", "²": "square ", "2": "square "}.get(found["power"] or "", "cubic ")
    )
    low = f"{cardinal(found['low'])} to " if found["low"] else ""
    return f" {low}{said} {shape}{_name(unit, is_one or gap == '-')}{_rate(found)} "


def _name(unit: str, is_one: bool) -> str:
    one, _, several = _UNITS[unit].partition("/")
    return one.replace("|", "") if is_one else several or one.replace("|", "s")


def _rate(found: re.Match[str]) -> str:
    per = found["per"]
    return f" per {_PER.get(per) or _name(per, True)}" if per else ""
