"""Choosing between the two pronunciations of English words such as "live" and "record", by the words around them.

espeak-ng knows both, but takes a word for a verb only after a few words such as "to". So the wanted pronunciation is
taken from a phrase that it reads right, and put in place of the other. Where the context is unclear, its choice stands.
"""

import itertools
import re
from collections.abc import Callable, Sequence


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_VERB_OR_NOUN = _set(
    """abuse alternate appropriate approximate attribute close compound conduct conflict console construct contest
    contract contrast convert convict coordinate defect deliberate desert digest elaborate estimate export extract
    graduate increase insert live moderate object perfect permit present produce progress project protest rebel recall
    record refund refuse separate survey suspect tear transfer transport update upgrade use wind"""
)
#: For each word, a phrase that ends in its verb's pronunciation, and one that ends in its other one.
_PHRASES = {word: (f"to {word}", f"the {word}") for word in _VERB_OR_NOUN} | {
    "excuse": ("excuze", "the excuse"),
    "lives": ("livs", "the lives"),
    "records": ("rickords", "the records"),
    "uses": ("yoozes", "the uses"),
    "read": ("reed", "red"),
    "wound": ("wowned", "the wound"),
}
_BEFORE_VERBS = _set(
    """please kindly i we you they he she who let's don't doesn't didn't won't can't cannot couldn't shouldn't wouldn't
    will would can could shall should must might i'll we'll you'll they'll he'll she'll it'll"""
)
_DETERMINERS = _set("the a an my your his our their its every any another")
_OBJECTS = _DETERMINERS | _set("it them him her me us this that these those all everything yourself")
_BEFORE_NOUNS = _DETERMINERS | _set("of in on for with by from at no")
_BEFORE_ADJECTIVES = _set(
    "is are was were am be been being isn't aren't wasn't it's i'm we're you're they're he's she's that's very too"
)
#: These may stand between a word and the one that shows what it is, as in "we are now live".
_ADVERBS = _set(
    "now not also just then still never always often finally already really so quite currently all"
)
_BEFORE_LIVE = _set("go goes going gone went broadcast streamed streaming stream watch watching performed")
_PAST_BEFORE_READ = (
    _set("have has had i've we've you've they've haven't hasn't hadn't he she") | _BEFORE_ADJECTIVES
)
_AFTER_LIVE = _set(
    "music stream streams streaming coverage video chat updates broadcast demo audio show concert"
)
_SUBJECTS = _set("i we you they")
_PAST_TIMES = _set("yesterday ago last earlier recently")
_MAX_CLAUSE_WORDS = 12
_OTHER_PLURALS = _set("people children men women staff police both many most")
#: Between a plural and one of these, a word is taken for the plural's verb, as in "stores close at nine".
_AFTER_VERBS = _OBJECTS | _set("at in near nearby here there together alone abroad early late soon down")
#: A word of text, or the punctuation that ends a clause.
_TOKEN = re.compile(r"[a-z]+(?:'[a-z]+)?|[.,;:!?]")
#: A word of phonemes.
_SPOKEN_WORD = re.compile(r"[^\s.,;:!?…—()“”\"]+")


def with_heteronyms_resolved(
    text: str, symbols: Sequence[str], from_text: Callable[[str], Sequence[str]]
) -> list[str]:
    """Correct `symbols`, which are the phonemes that `from_text` gave for `text`."""
    tokens = _TOKEN.findall(text.lower())
    present = sorted(_PHRASES.keys() & tokens)
    if not present:
        return list(symbols)
    spoken = "".join(symbols)
    for word in present:
        choices = [_choose(tokens, at) for at, token in enumerate(tokens) if token == word]
        if any(choice is not None for choice in choices):
            readings = [_SPOKEN_WORD.findall("".join(from_text(phrase)))[-1] for phrase in _PHRASES[word]]
            spoken = _replace(spoken, readings, choices)
    return list(spoken)


def _choose(tokens: Sequence[str], at: int) -> int | None:
    """The index of the word's pronunciation in `_PHRASES`, or None if its context doesn't tell."""
    word = tokens[at]
    start = at
    while start and tokens[start - 1] in _ADVERBS:
        start -= 1
    before = tokens[start - 1] if start else "."
    after = tokens[at + 1] if at + 1 < len(tokens) else "."
    if word == "live" and after in _AFTER_LIVE:
        return 1
    if word == "read":
        is_past = before in _PAST_BEFORE_READ or (before in _SUBJECTS and _tells_of_past(tokens, at))
        return 1 if is_past and not _is_question(tokens, start) else None
    if before in _BEFORE_NOUNS or before in _BEFORE_ADJECTIVES or (word == "live" and before in _BEFORE_LIVE):
        return None if word == "wound" else 1
    if before in _BEFORE_VERBS:
        # In "are we live?", the subject follows its verb.
        return 1 if start > 1 and tokens[start - 2] in _BEFORE_ADJECTIVES else 0
    starts_clause = not before.isalpha() or before in ("and", "or", "but")
    if word == "live" and starts_clause and after == "from":
        return 1
    is_verb = after in _OBJECTS if starts_clause else _is_plural(before) and after in _AFTER_VERBS
    return 0 if is_verb else None


def _is_plural(word: str) -> bool:
    return word in _OTHER_PLURALS or bool(re.fullmatch(r"[a-z]{2,}[^isu']s", word))


def _tells_of_past(tokens: Sequence[str], at: int) -> bool:
    clause = itertools.takewhile(str.isalpha, tokens[at : at + _MAX_CLAUSE_WORDS])
    return not _PAST_TIMES.isdisjoint(clause)


def _is_question(tokens: Sequence[str], at: int) -> bool:
    """Whether the subject before `at` follows a helping verb, as in "can she read"."""
    return at > 1 and tokens[at - 2] in (*_BEFORE_VERBS, "did", "does")


def _replace(spoken: str, readings: Sequence[str], choices: Sequence[int | None]) -> str:
    """Give each occurrence of either reading its choice. Nothing changes if they can't be paired up."""
    unstressed = set(map(_unstressed, readings))
    found = [match for match in _SPOKEN_WORD.finditer(spoken) if _unstressed(match[0]) in unstressed]
    if len(found) != len(choices):
        return spoken
    for match, choice in reversed(list(zip(found, choices, strict=True))):
        if choice is not None:
            spoken = spoken[: match.start()] + readings[choice] + spoken[match.end() :]
    return spoken


def _unstressed(phonemes: str) -> str:
    return re.sub("[ˈˌ]", "", phonemes)
