"""Finding email addresses, from "jane@example.com" to "j a n e at example dot com"."""

import re
from collections.abc import Iterator, Sequence

from speechfleet.worker.text.redaction.tokens import Detection, TextToken, tokenize, word_set

_DOT = r"(?:dot|punkt|punto|ponto|point)"
_LABEL = r"[^\W_][\w'’-]{0,62}"
_TOP_LEVEL_DOMAINS = "(?:com|org|net|edu|gov|io|co|uk|de|fr|ca|au|nl|es|eu|info|biz)"
#: A written or spoken dot in a domain, and the name after it. A full stop with a space after it may just end a
#: sentence, so it matches only before a well-known top-level domain.
_DOT_LABEL = (
    rf"(?:\.(?=[^\W\d_]{{2}})|[ ,.]{{1,3}}{_DOT}[ ,.]{{1,3}}|[.,]? ?\. ?(?={_TOP_LEVEL_DOMAINS}\b)){_LABEL}"
)
_DOMAIN = re.compile(
    rf"[ ,.-]{{0,3}}(?:{_LABEL}(?:[ ,]{{1,2}}(?:\w\b|{_LABEL})){{0,2}}?(?:[ ,.]{{1,2}}\w\b){{0,30}}?"
    rf"(?:{_DOT_LABEL}){{1,5}}"
    r"|(?:g ?mail|hotmail|yahoo|outlook|icloud|aol|proton ?mail)\b)",
    re.IGNORECASE,
)
_DOMAIN_WITHOUT_AT = re.compile(
    rf"\b{_LABEL}(?:{_DOT_LABEL}){{0,4}}(?:\.| {_DOT} ){_TOP_LEVEL_DOMAINS}\b(?:{_DOT_LABEL})?", re.IGNORECASE
)
#: Appended to cut text, so that its last words can be read as the name of a whole address.
_STAND_IN_ENDING = " at example.com"
_OPEN_END = re.compile(r"(?:\W{1,3}at)?\W{0,5}\Z", re.IGNORECASE)
_JOINED_NAME = re.compile(r"[^\W\d]{2}(?:_|\.| dot | underscore )(?!com\b)[^\W\d]{2}")
#: The words before an address that is announced, or that answers a question.
_LEAD_IN = re.compile(
    r"(?:mail(?: address)? is|(?:your e-?mail|mail address)[^.?!]{0,30}\?(?:[^?!]{0,20}it(?:'s| is))?)\W{1,4}\Z",
    re.IGNORECASE,
)
_ATS = word_set("at arroba arobase chiocciola")
_CUES = word_set("email emails mail gmail send write")
_JOINERS = word_set("dot punkt punto ponto point underscore dash hyphen plus +")
#: Words that often come before an address or a site's name. The backward search for an address's start stops at them.
_STOP_WORDS = _CUES | word_set(
    """address
    is it's that's was be are to me us him her them it you we they the a an and or at on in for from with by my your
    our use try write contact send reach okay ok yes yeah sure so uh um that this there here out up now more online
    look looking looked available found work works working shop site website page visit pin code number ist es est é"""
)
#: The max number of separate words, and of all tokens, in the name before the "at".
_MAX_NAME_WORDS = 3
_MAX_NAME_TOKENS = 64
_MIN_OTHER_NUMBER_DIGITS = 3
#: After a word such as "email", an address with no "at" is looked for within this many tokens.
_MAX_CUE_DISTANCE_TOKENS = 12


def find_emails(text: str, tokens: Sequence[TextToken]) -> Iterator[Detection]:
    for at, token in enumerate(tokens):
        if token.word == "@" or token.word in _ATS:
            domain = _DOMAIN.match(text, token.end)
            first = _name_start(text, tokens, at)
            if token.word == "@" and 0 < at < len(tokens) - 1:
                end = domain.end() if domain else tokens[at + 1].end
                yield Detection(tokens[min(first, at - 1)].start, end, ["email"])
            elif domain and first < at and not domain[0].lstrip().lower().startswith("www"):
                yield Detection(tokens[first].start, domain.end(), ["email"])
        elif token.word in _CUES:
            # The recogniser may have merged the "at" into the address, as in "janeatexample.com".
            near = tokens[min(at + _MAX_CUE_DISTANCE_TOKENS, len(tokens) - 1)].end
            bare = _DOMAIN_WITHOUT_AT.search(text, token.end, near + 100)
            if bare and bare.start() < near:
                yield Detection(*bare.span(), ["email"])


def find_cut_name(text: str) -> Iterator[Detection]:
    """Find the name of an address at the end of text that was cut from longer speech, before its domain was said."""
    unfinished = _OPEN_END.sub("", text)
    completed = unfinished + _STAND_IN_ENDING
    tokens = tokenize(completed)
    at = len(tokens) - len(tokenize(_STAND_IN_ENDING))
    first = _name_start(completed.replace("\n", " "), tokens, at)
    if first == at:
        return
    start = tokens[first].start
    if _LEAD_IN.search(unfinished[:start]) or _JOINED_NAME.search(unfinished[start:]):
        yield Detection(start, len(unfinished), ["email"])


def _name_start(text: str, tokens: Sequence[TextToken], at: int) -> int:
    """The index of the first token of an address's name, given the index of its "at"."""
    first = at
    words = 0
    while first > max(0, at - _MAX_NAME_TOKENS):
        token, following = tokens[first - 1], tokens[first]
        between = text[token.end : following.start]
        is_joined = " " not in between or token.word in _JOINERS or following.word in _JOINERS
        is_spelt = token.word[0].isdigit() or (len(token.word) == 1 and (token.word != "a" or first < at))
        if not (is_joined or is_spelt):
            is_whole = tokens[at].start == tokens[at - 1].end and not token.word.isdigit()
            ends_sentence = first < at and re.search(r"[.?!:] ", between)
            words += 1
            if token.word in _STOP_WORDS or is_whole or ends_sentence or words > _MAX_NAME_WORDS:
                break
        first -= 1
    return _skip_other_number(tokens, first, at)


def _skip_other_number(tokens: Sequence[TextToken], first: int, at: int) -> int:
    """Move a name's start past a number that only stands before it, as in "It's 4821. Jane at example dot com"."""
    word = next((index for index in range(first, at) if not tokens[index].word[0].isdigit()), first)
    is_apart = " " in tokens[word].separator and tokens[word].word not in _JOINERS
    digit_count = sum(len(token.word) for token in tokens[first:word])
    return word if is_apart and digit_count >= _MIN_OTHER_NUMBER_DIGITS else first
