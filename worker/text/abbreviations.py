"""Expanding English abbreviations and Roman numerals into words."""

import re

from speechfleet.worker.text.numbers import cardinal, ordinal
from speechfleet.worker.text.roman import ROMAN, roman_value
from speechfleet.worker.text.sentences import SENTENCE_OPENERS


def _table(pairs: str) -> dict[str, str]:
    return dict(each.split("=") for each in pairs.split(", "))


#: Titles that are expanded before a name, with or without their full stop.
_TITLES = _table(
    "Mr=Mister, Mrs=Missus, Ms=Miz, Prof=Professor, Capt=Captain, Lt=Lieutenant, Sgt=Sergeant, Mt=Mount"
)
#: Titles that may also be words or names, so they are expanded only with a full stop and before a capital.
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
_NEED_FULL_STOP = _table(
    "Co=Company, Mon=Monday, Tue=Tuesday, Tues=Tuesday, Wed=Wednesday, Thu=Thursday, Thur=Thursday, "
    "Thurs=Thursday, Fri=Friday, Jan=January, Feb=February, Apr=April, Aug=August, Sep=September, "
    "Sept=September, Oct=October, Nov=November, Dec=December"
)
#: Abbreviations with two readings: a title before a name, and a kind of street after one.
_TITLE_OR_STREET = {"St": ("Saint", "Street"), "Dr": ("Doctor", "Drive")}
_MONARCHS = (
    "Alexander|Benedict|Catherine|Charles|Edward|Elizabeth|Ferdinand|Frederick|George|Gregory|Henry|James|John|Leo|"
    "Louis|Mary|Napoleon|Nicholas|Paul|Peter|Philip|Pius|Ramses|Richard|Wilhelm|William"
)
_NUMBERED_NOUNS = (
    "(?i:chapter|part|book|volume|act|scene|section|war|phase|stage|type|class|title|article|appendix)"
)


def _any_of(table: dict[str, str], flags: str = "") -> str:
    return rf"(?<![\w.])((?{flags}:{'|'.join(map(re.escape, table))}))\b"


def expand(text: str) -> str:
    text = re.sub(r"(?:(\S+) )?\b(St|Dr)\b(\.?)(?=( ?\S*))", _title_or_street, text)
    text = re.sub(rf"{_any_of(_TITLES)}(?:\.|(?= [A-Za-z]))", lambda match: _TITLES[match[1]], text)
    text = re.sub(rf"{_any_of(_RANKS)}\.(?= [A-Z])", lambda match: _RANKS[match[1]], text)
    text = re.sub(
        rf"{_any_of(_BEFORE_NUMBER, 'ai')}\. ?(?=\d)",
        lambda match: f"{_BEFORE_NUMBER[match[1].lower()]} ",
        text,
    )
    text = re.sub(rf"{_any_of(_ANYWHERE)}(?:\.(?!$))?", lambda match: _ANYWHERE[match[1]], text)
    text = re.sub(rf"{_any_of(_NEED_FULL_STOP)}\.(?!$)", lambda match: _NEED_FULL_STOP[match[1]], text)
    text = re.sub(rf"\b({_NUMBERED_NOUNS}) ({ROMAN})\b(?!')(?<!\bI(?= [a-z]))", _with_cardinal, text)
    text = re.sub(
        rf"\b({_MONARCHS}) ({ROMAN})\b(?!'|(?<= I) [a-z]|(?<= [IVXL])\. [A-Z])", _with_ordinal, text
    )
    text = re.sub(r"(?<=World War )I\b", "one", text)
    text = re.sub(r"\b([A-Z][a-z]+) (II|III|VI|VII|VIII)\b", _with_cardinal, text)
    # Drop an initial's full stop, which espeak-ng takes for a sentence's end. The initial "A." keeps its full stop,
    # since espeak-ng would otherwise read it as the article "a".
    return re.sub(r"(?<=\b[B-Z])\.(?= \S)", "", text)


def _title_or_street(match: re.Match[str]) -> str:
    """Expand "St" or "Dr" to a title or a street, going by the words around it."""
    before = match[1] or ""
    short, stop, after = match.group(2, 3, 4)
    earlier = match.string[: match.start()]
    next_word = re.sub(rf"^(?:{SENTENCE_OPENERS}|[NSEW]{{1,2}}|Suite|Apt)\b.*", "", after.strip())
    name_follows = next_word[:1].isupper() or re.match(
        r"(van|von|de|del|da|di|la|le|al|el|bin|ter)\b", next_word
    )
    is_named = re.fullmatch(
        rf"(?!(?:{SENTENCE_OPENERS}|Mount|Port|\w+day)$)[A-Z][\w']*|\d+(st|nd|rd|th)", before
    )
    is_address = before[:1].isdigit() or re.search(r"\b\d+ $", earlier)
    is_place = is_address or (
        short == "St" and re.search(r"(?i)\b(on|at|of|off|onto|along|down|the) $", earlier)
    )
    title, street = _TITLE_OR_STREET[short]
    word = street if is_named and (is_place or not name_follows) else title
    if not after:
        return f"{before} {word}{stop}"
    return f"{before} {word} " if after[0].isalpha() else f"{before} {word}"


def _with_cardinal(match: re.Match[str]) -> str:
    return f"{match[1]} {cardinal(roman_value(match[2]))}"


def _with_ordinal(match: re.Match[str]) -> str:
    return f"{match[1]} the {ordinal(roman_value(match[2]))}"
