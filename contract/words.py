"""What counts as a word, and where a transcript's words stand in its text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

Span = tuple[int, int]

#: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)


def word_spans(text: str) -> list[Span]:
    """Each word's span. In a script without spaces, each character is a word. Punctuation stays with its word."""
    if not _UNSPACED.search(text):
        return [found.span() for found in re.finditer(r"\S+", text)]
    spans: list[Span] = []
    for found in re.finditer(r"\S+", text):
        start, has_letter, was_unspaced, opened = found.start(), False, False, None
        for at in range(*found.span()) if _UNSPACED.search(found[0]) else ():
            kind = unicodedata.category(text[at])
            if kind in ("Ps", "Pi") and opened is None:
                opened = at
            elif kind[0] in "LN":
                is_unspaced = bool(_UNSPACED.match(text[at]))
                if has_letter and (is_unspaced or was_unspaced):
                    spans.append((start, start := opened or at))
                has_letter, was_unspaced, opened = True, is_unspaced, None
        spans.append((start, found.end()))
    return spans


def locate(words: Sequence[str], text: str) -> list[Span] | None:
    """Each word's span in the text, or None unless the words in this order make up the whole text."""
    spans, end = [], 0
    for word in map(str.strip, words):
        if not word or (start := text.find(word, end)) < 0 or text[end:start].strip():
            return None
        spans.append((start, end := start + len(word)))
    return None if text[end:].strip() else spans


def join_texts(texts: Iterable[str]) -> str:
    """Join with spaces, except within a script that has none."""
    joined: list[str] = []
    for text in filter(None, texts):
        is_unspaced = joined and _UNSPACED.search(joined[-1][-2:]) and _UNSPACED.search(text[:2])
        joined.append(f" {text}" if joined and not is_unspaced else text)
    return "".join(joined)
