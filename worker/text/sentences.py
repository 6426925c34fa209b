"""Where to cut a text: at paragraphs and sentences, then clauses, then words.

Workers of different releases must find the same seams between a job's parts, so a change to `_break_kind` is a change
of the record format. The rules in `lines.py` apply only within a part, and may change freely.
"""

import math
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from speechfleet.worker.text.lines import ends_item, is_hyphenated

PART_CHARACTERS = 1000
#: The seam between two parts is looked for within this many characters of a multiple of `PART_CHARACTERS`.
_SEAM_SEARCH_CHARACTERS = 300
#: A shorter remainder at the end of a text stays with the part before it.
_MIN_LAST_PART_CHARACTERS = 400

#: Abbreviations whose full stop never ends a sentence.
_TITLES = (
    "mr mrs ms mx messrs prof rev fr hon gen col maj capt lt sgt sen rep gov pres mt vs cf approx e.g i.e"
)
#: Abbreviations whose full stop ends a sentence only if one of `SENTENCE_OPENERS` follows.
_ABBREVIATIONS = (
    "dr st ave rd blvd ln hwy jr sr inc ltd corp co bros dept univ apt ste est etc al no nos fig vol ch pp p ca "
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thur thurs fri sat sun ft lb lbs oz "
    "min hr hrs sec tel ext sq tbsp tsp"
)
SENTENCE_OPENERS = (
    "A|After|All|An|And|As|At|But|For|He|Her|His|How|However|I|If|In|It|Its|My|No|Now|On|Our|Please|She|So|That|"
    "The|Their|Then|There|These|They|This|To|Was|We|What|When|Where|Who|Why|Yes|You|Your"
)
_OPENER = re.compile(rf"[\"'“‘(]*(?:{SENTENCE_OPENERS})\b(?!\.)")
_LAST_WORD = re.compile(r"[\w.]*$")
_GAP = re.compile(
    r"(?P<wide>[。！？，、；：—]+)[」』”）]*\s*|(?P<mark>[.!?…।؟,;:،]*)(?P<closing>[\"'”’»)\]*_]*)\s+"
)


class Break(IntEnum):
    """The kinds of place where a text can be cut, from the worst to the best."""

    LETTER = 0
    #: A gap between words that are read together, as in "Dr. Reed" or "$2 billion".
    BOUND = 1
    WORD = 2
    LINE = 3
    CLAUSE = 4
    SENTENCE = 5
    #: The end of a heading or a list item.
    ITEM = 6
    PARAGRAPH = 7


class Cut(NamedTuple):
    at: int
    kind: Break


def count_parts(text: str) -> int:
    return 1 + max(0, (len(text) - _MIN_LAST_PART_CHARACTERS) // PART_CHARACTERS)


def seam(text: str, part: int) -> Cut:
    """Where a part begins. Only the nearby text is read, so that each worker can find its own part's seams."""
    if not 0 < part < count_parts(text):
        return Cut(0 if part == 0 else len(text), Break.SENTENCE)
    return _best_cut(text, part * PART_CHARACTERS, _SEAM_SEARCH_CHARACTERS, is_seam=True)


def cuts(text: str, start: int, end: Cut, max_characters: int) -> Iterator[Cut]:
    """The end of each sentence from `start` to `end`, with more cuts in any that is over `max_characters` long."""
    if start >= end.at:
        return
    inside = [cut for cut in _gaps(text, start, end.at) if cut.kind >= Break.SENTENCE and cut.at < end.at]
    for cut in [*inside, end]:
        while (length := cut.at - start) > max_characters:
            # Cut a long sentence into even shares, so that no single word is left over at its end.
            share = length // math.ceil(length / max_characters)
            best = _best_cut(text, start + share, share * 3 // 4, start + max_characters)
            yield best
            start = best.at
        yield cut
        start = cut.at


def _best_cut(text: str, near: int, radius: int, latest: int | None = None, *, is_seam: bool = False) -> Cut:
    latest = min(near + radius, latest or len(text))
    found = [cut for cut in _gaps(text, near - radius, latest + 1, is_seam=is_seam) if cut.at <= latest]
    return max(found, key=lambda cut: (cut.kind, -abs(cut.at - near)), default=Cut(near, Break.LETTER))


def _gaps(text: str, start: int, end: int, *, is_seam: bool = False) -> Iterator[Cut]:
    for gap in _GAP.finditer(text, start, end):
        kind = _break_kind(text, gap)
        if not is_seam and "\n" in gap[0] and kind in (Break.LINE, Break.CLAUSE):
            if is_hyphenated(text, gap.start()):
                kind = Break.LETTER
            elif ends_item(text, gap.start() + len(gap[0].rstrip()), gap.end()):
                kind = Break.ITEM
        yield Cut(gap.end(), kind)


def _break_kind(text: str, gap: re.Match[str]) -> Break:
    if gap[0] == " " and text[gap.start() - 1 : gap.end() + 1 : 2].isalpha() and gap.start():
        return Break.WORD  # A fast path, since most gaps are one space between two letters.
    space = gap[0].replace("\r\n", "\n")
    if len(re.findall(r"[\n\r]", space)) > 1 or "\u2029" in space or "\f" in space:
        return Break.PARAGRAPH
    if gap["wide"]:
        return Break.SENTENCE if gap["wide"][0] in "。！？" else Break.CLAUSE
    mark = gap["mark"][-1:]
    before, after = text[max(0, gap.start() - 12) : gap.start()], text[gap.end() : gap.end() + 12]
    last_word = _LAST_WORD.search(before)
    word = last_word[0] if last_word else ""
    if gap["mark"] == "." and not gap["closing"]:
        return Break.SENTENCE if _full_stop_ends_sentence(word, before, after) else Break.BOUND
    if mark and mark in ".!?…।؟":
        # A lower-case word continues the sentence after a quotation or an ellipsis, as in: "Stop!" she said.
        goes_on = after[:1].islower() and (gap["closing"] or mark in ".…")
        return Break.CLAUSE if goes_on else Break.SENTENCE
    if word[-1:].isdigit() and (not mark or after[:1].isdigit()):
        return Break.LINE if "\n" in space else Break.BOUND
    if mark or before.endswith((" -", "--", "–")):
        return Break.CLAUSE
    if "\n" in space:
        return Break.LINE
    return Break.BOUND if after[:1].isdigit() else Break.WORD


def _full_stop_ends_sentence(word: str, before: str, after: str) -> bool:
    if word.lower() in _TITLES.split():
        return False
    if word in ("no", "sat", "sun", "mar"):
        return True
    if re.fullmatch(r"\d\d?", word):
        # The full stop after a list item's number, or after a German ordinal as in "am 3. Mai", ends no sentence.
        return not (
            re.search(r"(^|\n)\s*\d+$|\b([Aa]m|[Dd]e[mnr]|[Vv]om|[Zz]um) \d+$", before) or after[:1].islower()
        )
    is_abbreviation = word.lower() in _ABBREVIATIONS.split() or re.fullmatch(
        r"\d*([^\W\d]{1,2}\.)*[^\W\d]", word
    )
    return not is_abbreviation or bool(_OPENER.match(after))
