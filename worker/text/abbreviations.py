"""English abbreviations and Roman numerals in words."""

import re

from speechfleet.worker.text.numbers import cardinal, ordinal
from speechfleet.worker.text.sentences import OPENERS


def _table(pairs: str) -> dict[str, str]:
    return dict(each.split("=") for each in pairs.split(", "))


#: Before a name, with or without their full stop.
_TITLES = _table(
    "Mr=Mister, Mrs=Missus, Ms=Miz, Prof=Professor, Capt=Captain, Lt=Lieutenant, Sgt=Sergeant, Mt=Mount"
)
#: Before a name, and only with it, since they are also words.
_RANKS = _table(
    "Rev=Reverend, Fr=Father, Hon=Honorable, Gen=General, Col=Colonel, Maj=Major, Sen=Senator, "
    "Rep=Representative, Gov=Governor, Pres=President, Ft=Fort"
)
_BEFORE_NUMBER = _table(
    "no=number, nos=numbers, fig=figure, vol=volume, ch=chapter, p=page, pp=pages, apt=apartment, ste=suite, "
    "ext=extension, tel=telephone, ca=circa, est=established"
)
_ANYWHERE = _table(
    "Ave=Avenue, Rd=Road, Blvd=Boulevard, Ln=Lane, Hwy=Highway, Jr=Junior, Sr=Senior, Inc=Incorporated, "
    "Ltd=Limited, Corp=Corporation, Bros=Brothers, Dept=Department, dept=department, Univ=University, "
    "etc=et cetera, vs=versus, approx=approximately, Approx=approximately, e.g=for example, E.g=for example, "
    "i.e=that is, I.e=that is, cf=compare, et al=and others, w/o=without, Ph.D=P H D, a.m=AM, p.m=PM"
)
_WITH_STOP = _table(
    "Co=Company, Mon=Monday, Tue=Tuesday, Tues=Tuesday, Wed=Wednesday, Thu=Thursday, Thur=Thursday, "
    "Thurs=Thursday, Fri=Friday, Jan=January, Feb=February, Apr=April, Aug=August, Sep=September, "
    "Sept=September, Oct=October, Nov=November, Dec=December"
)
#: Before a name, and after one.
_EITHER = {"St": ("Saint", "Street"), "Dr": ("Doctor", "Drive")}
_ROMAN = r"(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXL])"
_MONARCHS = (
    "Alexander|Benedict|Catherine|Charles|Edward|Elizabeth|Ferdinand|Frederick|George|Gregory|Henry|James|John|Leo|"
    "Louis|Mary|Napoleon|Nicholas|Paul|Peter|Philip|Pius|Ramses|Richard|Wilhelm|William"
)
_COUNTED = "(?i:chapter|part|book|volume|act|scene|section|war|phase|stage|type|class|title|article|appendix)"


def _any_of(table: dict[str, str], flags: str = "") -> str:
    return rf"(?<![\w.])((?{flags}:{'|'.join(map(re.escape, table))}))\b"


def expand(text: str) -> str:
    text = re.sub(r"(?:(\S+) )?\b(St|Dr)\b(\.?)(?=( ?\S*))", _saint_or_street, text)
    text = re.sub(rf"{_any_of(_TITLES)}(?:\.|(?= [A-Za-z]))", lambda found: _TITLES[found[1]], text)
    text = re.sub(rf"{_any_of(_RANKS)}\.(?= [A-Z])", lambda found: _RANKS[found[1]], text)
    text = re.sub(
        rf"{_any_of(_BEFORE_NUMBER, 'ai')}\. ?(?=\d)",
        lambda found: f"{_BEFORE_NUMBER[found[1].lower()]} ",
        text,
    )
    text = re.sub(rf"{_any_of(_ANYWHERE)}(?:\.(?!$))?", lambda found: _ANYWHERE[found[1]], text)
    text = re.sub(rf"{_any_of(_WITH_STOP)}\.(?!$)", lambda found: _WITH_STOP[found[1]], text)
    text = re.sub(rf"\b({_COUNTED}) ({_ROMAN})\b(?!')(?<!\bI(?= [a-z]))", _counted, text)
    text = re.sub(rf"\b({_MONARCHS}) ({_ROMAN})\b(?!'|(?<= I) [a-z]|(?<= [IVXL])\. [A-Z])", _reigning, text)
    text = re.sub(r"(?<=World War )I\b", "one", text)
    text = re.sub(r"\b([A-Z][a-z]+) (II|III|VI|VII|VIII)\b", _counted, text)
    # The phonemiser would take an initial's full stop for a sentence's end, but A without one for a word.
    return re.sub(r"(?<=\b[B-Z])\.(?= \S)", "", text)


def _saint_or_street(found: re.Match[str]) -> str:
    before, short, stop, after = found[1] or "", found[2], found[3], found[4]
    earlier = found.string[: found.start()]
    next_word = re.sub(rf"^(?:{OPENERS}|[NSEW]{{1,2}}|Suite|Apt)\b.*", "", after.strip())
    name_follows = next_word[:1].isupper() or re.match(
        r"(van|von|de|del|da|di|la|le|al|el|bin|ter)\b", next_word
    )
    is_named = re.fullmatch(rf"(?!(?:{OPENERS}|Mount|Port|\w+day)$)[A-Z][\w']*|\d+(st|nd|rd|th)", before)
    is_address = before[:1].isdigit() or re.search(r"\b\d+ $", earlier)
    is_place = is_address or (
        short == "St" and re.search(r"(?i)\b(on|at|of|off|onto|along|down|the) $", earlier)
    )
    word = _EITHER[short][bool(is_named and (is_place or not name_follows))]
    return f"{before} {word}{'' if after else stop}{' ' * after[:1].isalpha()}"


def _counted(found: re.Match[str]) -> str:
    return f"{found[1]} {cardinal(_value(found[2]))}"


def _reigning(found: re.Match[str]) -> str:
    return f"{found[1]} the {ordinal(_value(found[2]))}"


def _value(numeral: str) -> int:
    values = [{"I": 1, "V": 5, "X": 10, "L": 50}[each] for each in numeral]
    return sum(-each if each < then else each for each, then in zip(values, [*values[1:], 0], strict=True))
