"""Telling a deliberate line break, as after a heading or a list item, from one that only wraps prose."""

import re

#: A longer line is taken for wrapped prose, unless a bullet follows it.
_MAX_ITEM_CHARACTERS = 60
#: The max length of a list item that has no bullet, where the only evidence of a list is that no nearby line starts in
#: lower case.
_MAX_UNMARKED_ITEM_CHARACTERS = 45
#: How much text on each side of a line break is examined.
_CONTEXT_CHARACTERS = 240
_BULLET = re.compile(r"(?:[-*•◦▪–]|\d{1,3}[.)])\s")
_UNFINISHED = re.compile(
    r"\b(?:an?|the|and|or|but|of|to|in|on|at|by|for|from|with|as|that|is|are|was|my|our|your"
    r"|his|her|their|de|del|des|di|da|do|du|la|le|les|el|il|y|e|et|con|com|der|die|das|und)$"
)
#: A word that is hyphenated across a line break, with an ordinary hyphen or a PDF's soft hyphen.
HYPHENATED = re.compile(r"(?<![^\W\d_])([^\W\d_]{1,40})([-‐\u00ad])[ \t]*\r?\n[ \t]*([^\W\d_]{1,40})")


def is_hyphenated(text: str, end: int) -> bool:
    """Whether the line that ends at position `end` stops in the middle of a hyphenated word."""
    return bool(HYPHENATED.match(text[max(0, end - 2) : end + _CONTEXT_CHARACTERS]))


def ends_item(text: str, start: int, end: int) -> bool:
    """Whether the line break from `start` to `end` ends a heading, or an item of a list."""
    above = re.split(r"\n\s*\n", text[max(0, start - _CONTEXT_CHARACTERS) : start])[-1].split("\n")
    below = re.split(r"\n\s*\n", text[end : end + _CONTEXT_CHARACTERS])[0].split("\n")
    line, following = above[-1].strip(), below[0].strip()
    if _BULLET.match(following) and (
        not following[0].isdigit() or line.endswith(":") or any(map(_BULLET.match, above))
    ):
        return True
    if not following or len(line) > _MAX_ITEM_CHARACTERS or _UNFINISHED.search(line):
        return False
    # The first and last lines of the examined text may be truncated, so leave them out if there are enough others.
    if len(above) > 3:
        above = above[1:]
    if len(below) > 3:
        below = below[:-1]
    lines = [each.strip() for each in (*above, *below)]
    next_word_fits = len(line) + len(following.split()[0]) < 0.6 * max(map(len, lines))
    if next_word_fits and not following[0].islower():
        return True
    if not any(each[:1].islower() for each in lines):
        return len(line) <= _MAX_UNMARKED_ITEM_CHARACTERS
    # Lines in lower case are a list only if each has few words and no closing punctuation.
    return len(lines) > 2 and all(
        len(each.split()) <= 3 and not re.search(r"[.!?,;]$", each) for each in lines
    )
