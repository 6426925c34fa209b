"""What counts as a word, and where a transcript's words stand in its text."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

Span = tuple[int, int]

#: The scripts that have no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)

_CLOSING_MARKS = r"[\"'”’»)\]」』）]*$"
_SENTENCE_END = re.compile(rf"[.!?…。！？؟।]{_CLOSING_MARKS}")
_CLAUSE_END = re.compile(rf"[,;:—–，、；：،]{_CLOSING_MARKS}")
_ABBREVIATION = re.compile(r"(?:[A-Z]\.)+|(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|Mt|vs)\.|e\.g\.|i\.e\.")


def word_spans(text: str) -> list[Span]:
    """Each word's span. In a script without spaces, each character is a word. Punctuation stays with its word."""
    if not UNSPACED.search(text):
        return [found.span() for found in re.finditer(r"\S+", text)]
    spans: list[Span] = []
    for found in re.finditer(r"\S+", text):
        inner = _word_starts(text, *found.span()) if UNSPACED.search(found[0]) else ()
        spans += pairwise([found.start(), *inner, found.end()])
    return spans


def _word_starts(text: str, start: int, end: int) -> Iterator[int]:
    """Where a new word begins inside a run with no spaces. An opening bracket or quote goes with the word after it."""
    has_letter = was_unspaced = False
    opened_at = None
    for at in range(start, end):
        category = unicodedata.category(text[at])
        if category in ("Ps", "Pi") and opened_at is None:
            opened_at = at
        elif category[0] in "LN":
            is_unspaced = bool(UNSPACED.match(text[at]))
            if has_letter and (is_unspaced or was_unspaced):
                yield opened_at or at
            has_letter = True
            was_unspaced = is_unspaced
            opened_at = None


def locate(words: Sequence[str], text: str) -> list[Span] | None:
    """Each word's span in the text, or None unless the words in this order make up the whole text."""
    spans, end = [], 0
    for word in map(str.strip, words):
        start = text.find(word, end)
        if not word or start < 0 or text[end:start].strip():
            return None
        end = start + len(word)
        spans.append((start, end))
    return None if text[end:].strip() else spans


def join_texts(texts: Iterable[str]) -> str:
    """Join with spaces, except within a script that has none."""
    joined: list[str] = []
    for text in filter(None, texts):
        is_unspaced = joined and UNSPACED.search(joined[-1][-2:]) and UNSPACED.search(text[:2])
        joined.append(f" {text}" if joined and not is_unspaced else text)
    return "".join(joined)


def ends_sentence(text: str) -> bool:
    last_word = text.rstrip().rpartition(" ")[2]
    return bool(_SENTENCE_END.search(last_word)) and not _ABBREVIATION.fullmatch(last_word)


def ends_clause(text: str) -> bool:
    return bool(_CLAUSE_END.search(text))
