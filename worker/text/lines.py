"""Telling a line break that is meant from one that only wraps prose."""

import re

#: A line that is longer is no item, and with nothing else to go by one must be shorter still.
_LONGEST_ITEM, _LONGEST_BARE_ITEM = 60, 45
#: The lines this near to a break are looked at.
_REACH = 240
_BULLET = re.compile(r"(?:[-*•◦▪–]|\d{1,3}[.)])\s")
_UNFINISHED = re.compile(
    r"\b(?:an?|the|and|or|but|of|to|in|on|at|by|for|from|with|as|that|is|are|was|my|our|your"
    r"|his|her|their|de|del|des|di|da|do|du|la|le|les|el|il|y|e|et|con|com|der|die|das|und)$"
)
#: A word that is broken at the end of a line. A hyphen that a PDF marks as optional counts.
HYPHENATED = re.compile(r"(?<![^\W\d_])([^\W\d_]{1,40})([-‐\u00ad])[ \t]*\r?\n[ \t]*([^\W\d_]{1,40})")


def is_hyphenated(text: str, end: int) -> bool:
    """Whether the line that ends there breaks a word."""
    return bool(HYPHENATED.match(text[max(0, end - 2) : end + _REACH]))


def ends_item(text: str, start: int, end: int) -> bool:
    """Whether the line break from `start` to `end` ends a heading, or an item of a list."""
    above = re.split(r"\n\s*\n", text[max(0, start - _REACH) : start])[-1].split("\n")
    below = re.split(r"\n\s*\n", text[end : end + _REACH])[0].split("\n")
    line, following = above[-1].strip(), below[0].strip()
    if _BULLET.match(following) and (
        not following[0].isdigit() or line.endswith(":") or any(map(_BULLET.match, above))
    ):
        return True
    if not following or len(line) > _LONGEST_ITEM or _UNFINISHED.search(line):
        return False
    # The outermost lines may be cut.
    lines = [each.strip() for each in (*above[len(above) > 3 :], *below[: -1 if len(below) > 3 else None])]
    had_room = len(line) + len(following.split()[0]) < 0.6 * max(map(len, lines))
    if had_room and not following[0].islower():
        return True
    if not any(each[:1].islower() for each in lines):
        return len(line) <= _LONGEST_BARE_ITEM
    # Items in small letters are known by their few words, and by there being no sentence.
    return len(lines) > 2 and all(
        len(each.split()) <= 3 and not re.search(r"[.!?,;]$", each) for each in lines
    )
