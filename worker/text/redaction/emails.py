"""Finding email addresses, from "jane@example.com" to "j a n e at example dot com"."""

import re
from collections.abc import Iterator, Sequence

from speechfleet.worker.text.redaction.tokens import Finding, Token, word_set

_DOT = r"(?:dot|punkt|punto|ponto|point)"
_LABEL = r"[^\W_][\w'’-]{0,62}"
_ENDINGS = "(?:com|org|net|edu|gov|io|co|uk|de|fr|ca|au|nl|es|eu|info|biz)"
#: A full stop with a space after it is part of an address only before a well-known ending.
_STEP = rf"(?:\.(?=[^\W\d_]{{2}})|[ ,.]{{1,3}}{_DOT}[ ,.]{{1,3}}|[.,]? ?\. ?(?={_ENDINGS}\b)){_LABEL}"
_DOMAIN = re.compile(
    rf"[ ,.-]{{0,3}}(?:{_LABEL}(?:[ ,]{{1,2}}(?:\w\b|{_LABEL})){{0,2}}?(?:[ ,.]{{1,2}}\w\b){{0,30}}?(?:{_STEP}){{1,5}}"
    r"|(?:g ?mail|hotmail|yahoo|outlook|icloud|aol|proton ?mail)\b)",
    re.IGNORECASE,
)
_BARE = re.compile(rf"\b{_LABEL}(?:{_STEP}){{0,4}}(?:\.| {_DOT} ){_ENDINGS}\b(?:{_STEP})?", re.IGNORECASE)
_ATS = word_set("at arroba arobase chiocciola")
_CUES = word_set("email emails mail gmail send write")
_JOINERS = word_set("dot punkt punto ponto point underscore dash hyphen plus +")
#: These come before an address, or before a site's name, and are no part of one.
_OTHER_WORDS = _CUES | word_set(
    """address
    is it's that's was be are to me us him her them it you we they the a an and or at on in for from with by my your
    our use try write contact send reach okay ok yes yeah sure so uh um that this there here out up now more online
    look looking looked available found work works working shop site website page visit ist es est é"""
)
#: How many words of a name, and how many tokens in all, may come before the "at".
_NAME_WORDS, _MAX_TOKENS = 3, 64
_CUE_TOKENS = 12


def find_emails(text: str, tokens: Sequence[Token]) -> Iterator[Finding]:
    for at, token in enumerate(tokens):
        if token.word == "@" or token.word in _ATS:
            domain = _DOMAIN.match(text, token.end)
            first = _name_start(text, tokens, at)
            if token.word == "@" and 0 < at < len(tokens) - 1:
                end = domain.end() if domain else tokens[at + 1].end
                yield Finding(tokens[min(first, at - 1)].start, end, ["email"])
            elif domain and first < at and not domain[0].lstrip().lower().startswith("www"):
                yield Finding(tokens[first].start, domain.end(), ["email"])
        elif token.word in _CUES:
            # The model may have lost the "at", as in "janeatexample.com".
            near = tokens[min(at + _CUE_TOKENS, len(tokens) - 1)].end
            if (bare := _BARE.search(text, token.end, near + 100)) and bare.start() < near:
                yield Finding(*bare.span(), ["email"])


def _name_start(text: str, tokens: Sequence[Token], at: int) -> int:
    """The first token of the part before the "at"."""
    first, words = at, 0
    while first > max(0, at - _MAX_TOKENS):
        token, following = tokens[first - 1], tokens[first]
        between = text[token.end : following.start]
        is_joined = " " not in between or token.word in _JOINERS or following.word in _JOINERS
        is_spelt = token.word[0].isdigit() or (len(token.word) == 1 and (token.word != "a" or first < at))
        if not (is_joined or is_spelt):
            is_whole = tokens[at].start == tokens[at - 1].end and not token.word.isdigit()
            ends_sentence = first < at and re.search(r"[.?!:] ", between)
            if token.word in _OTHER_WORDS or is_whole or ends_sentence or (words := words + 1) > _NAME_WORDS:
                break
        first -= 1
    return first
