"""Finding the passwords that a model has missed. A spoken one is ordinary words, so a cue must name it."""

import re
from collections.abc import Iterator

from speechfleet.worker.text.redaction.tokens import Detection

_CUE = r"""\b(?:
    pass\ ?(?:word|phrase) | (?:memorable|security|secret|code|safe)\ (?:word|phrase|answer|place|question)
    | contraseña | mot\ de\ passe | passwort | kennwort | senha | wachtwoord
)\b"""
_IS = r"(?:['’]s|\ (?:is|was|to\ be|will\ be|es|est|ist|lautet|é))\b"
_HESITATION = r"(?:(?:uh|um|er|oh|yes|yeah|sure|okay|so|well|then|just|probably|still|now|i\ think)\b\W*)*+"
_LEAD_INS = [
    # "My password for the app is"
    rf"{_CUE} (?:\ (?:on|for)(?:\ \w+){{1,3}})? {_IS}",
    # "Change my password to"
    rf"\b(?:change|changed|set|reset)\ \w+\ {_CUE}\ to\b",
    # "A new password. Let's make it"
    rf"{_CUE} (?s:.){{0,200}}? \b(?:make\ it|let\ it\ be)\b",
    # "Can I have your password? Yes, it's"
    rf"""\b(?:what|tell|give|confirm|have|and)\b [^.?!\n]{{0,30}} \b(?:your|the|a)\ (?:\w+\ )? {_CUE}
        [^.?!\n]{{0,30}} \?\s {_HESITATION} (?:(?:it|that){_IS}|is\ it\b)?+""",
]
#: The words with which people say something about a password, and don't give it.
_ABOUT = r"""not no wrong incorrect invalid locked correct right fine working reset being been too the a an my your
    their his her that this it in on at for to only never always also case i we you sorry what which why can could
    please something sent \w{3,}ed(?!\W*\d)"""
_END = r"[.?!](?!\w)|\n|$|,?\ (?:and\ (?:i|my|it|the)|but|because|please)\b"
_PASSWORD = re.compile(
    rf"""(?:{"|".join(_LEAD_INS)}) [,:]?\s?["“]? {_HESITATION}
        (?!(?:{"|".join(_ABOUT.split())})\b) (?P<value> \b\w[^\n]{{0,80}}? ) ["”]? (?={_END})""",
    re.IGNORECASE | re.VERBOSE,
)


def find_passwords(text: str) -> Iterator[Detection]:
    """A password is also found wherever it is repeated."""
    for password in {match["value"] for match in _PASSWORD.finditer(text)}:
        words = r"[,\s]+".join(map(re.escape, password.replace(",", " ").split()))
        for match in re.finditer(rf"\b{words}(?!\w)", text, re.IGNORECASE):
            yield Detection(*match.span(), ["secret"])
