"""Finding the names that a model has missed: after a title or an introduction, spelt out, or wherever one recurs."""

from collections.abc import Iterator, Sequence
from functools import cache

import regex
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from speechfleet.contract.words import Span
from speechfleet.worker.text.redaction.tokens import FILLERS, Detection, word_set

_SHORT_TITLES = "mr mrs ms mx dr prof"
_TITLES = "mister missus misses doctor professor herr frau señor señora monsieur madame"
#: With a small letter, "miss" is a verb.
_TITLE = rf"(?:(?i:{'|'.join(_SHORT_TITLES.split())})\b\.?|(?i:{'|'.join(_TITLES.split())})\b|Miss\b)"
#: These have a capital because they begin a sentence, as after "Maple Dr." or a segment's end.
_OPENERS = "i we you he she it they the this that there what when where how is are can could please and but so yes no"
_CAPITALISED = (
    rf"(?!(?i:{'|'.join(_OPENERS.split())})\b|\w+day\b)"
    r"\p{Lu}[\p{L}\p{M}]*(?:(?:-|['’](?!s\b))[\p{L}\p{M}]+)*"
)
_INTRODUCED = regex.compile(
    rf"""\b(?:
        {_TITLE}
        | (?i: (?:my|his|her|their|first|last|middle|maiden|full|family)\ name (?:\ is|\ was) | name['’]s ) ,?
        | (?i: surname (?:['’]s|\ is|\ was)? ) ,?
        | (?i: thanks | thank\ you ) (?:\ (?:so|very)\ much)? ,
        | (?i: speaking\ (?:with|to) | ask\ for | call\ (?:me|him|her) )
        | (?i: (?:my|your|his|her)\ (?:son|daughter|wife|husband|partner|brother|sister|mother|father|friend) ) ,?
    )
    \s (?:{_TITLE}\s)? (?P<name> {_CAPITALISED} (?:\ {_CAPITALISED}){{0,3}} )""",
    regex.VERBOSE,
)
_LEADING_TITLE = regex.compile(rf"{_TITLE}\s*")
#: "This is" may also introduce a company, but seldom with one word that ends the sentence.
_GREETING = regex.compile(
    rf"\b[Tt]his is (?P<name>{_CAPITALISED})(?=[.,]| from\b)"
    rf"|(?P<name>\b{_CAPITALISED}) (?:speaking|this side)(?:\.|(?<!ly speaking),)"
)
#: Letters that are said one by one, as in "S-M-I-T-H", "S, M, I, T, H" or "double L".
_LETTER = r"(?:(?i:double)[ -])?\p{L}"
_SPELLING = regex.compile(rf"(?<![\w'’]){_LETTER}(?:[-,. ]{{1,2}}{_LETTER}(?![\w'’])){{2,}}")
_SPELLING_CUE = regex.compile(r"\b(?:spell|spelt|spelled|spelling|name|surname)\b", regex.IGNORECASE)
_MAX_CUE_DISTANCE_CHARACTERS = 80
_WORD = regex.compile(r"(?:\p{Lu}['’](?=\p{Lu}))?[\p{L}\p{M}]+")
_UNSPACED_NAME = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}ー]{2,}")

#: A model may take these words into a name's span, but alone they name nobody.
_NOT_NAMES = FILLERS | word_set(
    f"{_SHORT_TITLES} {_TITLES} {_OPENERS} miss van von der den de del la le da di du al bin hi hello dear my"
)
#: These begin a question far more often than they name someone.
_QUESTION = regex.compile(r"(?:Will|May) (?:I|you|we|he|she|it|they|th\w+|my|your|do)\b")
#: From this length on, a word is the name even in lower case or with one letter changed, as a recogniser may spell it.
#: A shorter one may be an ordinary word, such as "mark" or "bill".
_MIN_DISTINCT_LETTERS = 6


def find_names(text: str, found: Sequence[Detection], proper_nouns: Sequence[Span]) -> Iterator[Detection]:
    """`found` are the model's names. Those are yielded too, without their titles."""
    spans = [match.span("name") for each in (_INTRODUCED, _GREETING) for match in each.finditer(text)]
    spans += (_without_title(text, each.start, each.end) for each in found)
    names = {text[start:end] for start, end in spans}
    words = {word.casefold() for name in names for word in _WORD.findall(name) if len(word) > 1} - _NOT_NAMES
    for match in _SPELLING.finditer(text):
        spelt = _spelt_word(match[0])
        before = max(0, match.start() - _MAX_CUE_DISTANCE_CHARACTERS)
        if _resembles(spelt, words) or _SPELLING_CUE.search(text, before, match.start()):
            spans.append(match.span())
            words.add(spelt)
    spans += _recurrences(text, words)
    for part in set(_UNSPACED_NAME.findall(" ".join(names))):
        spans += (match.span() for match in regex.finditer(regex.escape(part), text))
    # The rest of a run of proper nouns is the rest of the name.
    covered = {at for start, end in spans for at in range(start, end)}
    spans += (_without_title(text, *each) for each in proper_nouns if not covered.isdisjoint(range(*each)))
    yield from (Detection(start, end, ["name"]) for start, end in _joined(text, spans))


def _without_title(text: str, start: int, end: int) -> Span:
    title = _LEADING_TITLE.match(text, start, end)
    return title.end() if title else start, end


def _spelt_word(letters: str) -> str:
    doubled = regex.sub(r"(?i)double[ -](\p{L})", r"\1\1", letters)
    return "".join(filter(str.isalpha, doubled)).casefold()


def _resembles(word: str, names: set[str]) -> bool:
    if word in names or len(word) < _MIN_DISTINCT_LETTERS:
        return word in names
    return process.extractOne(word, names, scorer=Levenshtein.distance, score_cutoff=1) is not None


def _recurrences(text: str, names: set[str]) -> Iterator[Span]:
    has_case = not text.islower()

    @cache
    def is_name(word: str) -> bool:
        if word.islower() and has_case:
            return len(word) >= _MIN_DISTINCT_LETTERS and word.casefold() in names
        return _resembles(word.casefold(), names)

    for match in _WORD.finditer(text):
        if is_name(match[0]) and not _QUESTION.match(text, match.start()):
            yield match.span()


def _joined(text: str, spans: Sequence[Span]) -> list[Span]:
    """Join the spans that overlap or are a space or a hyphen apart, so that a full name gets one label."""
    joined: list[Span] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if joined and text[joined[-1][1] : start] in ("", " ", "-"):
            start, end = joined[-1][0], max(joined.pop()[1], end)
        joined.append((start, end))
    return joined
