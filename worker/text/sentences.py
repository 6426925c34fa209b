"""Where to cut a text: at paragraphs and sentences, then clauses, then words.

Workers of one job must agree on the seams between its parts, so `_kind` belongs to the records' format. The rules for
lines apply only within a part.
"""

import math
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from speechfleet.worker.text.lines import ends_item, is_hyphenated

PART_CHARACTERS = 1000
#: A seam lies this near to a multiple of a part's length, and a shorter remainder stays with the part before.
_REACH, _LEAST = 300, 400

#: A full stop after one of these never ends a sentence.
_TITLES = (
    "mr mrs ms mx messrs prof rev fr hon gen col maj capt lt sgt sen rep gov pres mt vs cf approx e.g i.e"
)
#: And after one of these, only before a word that sentences begin with.
_SHORT = (
    "dr st ave rd blvd ln hwy jr sr inc ltd corp co bros dept univ apt ste est etc al no nos fig vol ch pp p ca "
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thur thurs fri sat sun ft lb lbs oz "
    "min hr hrs sec tel ext sq tbsp tsp"
)
OPENERS = (
    "A|After|All|An|And|As|At|But|For|He|Her|His|How|However|I|If|In|It|Its|My|No|Now|On|Our|Please|She|So|That|"
    "The|Their|Then|There|These|They|This|To|Was|We|What|When|Where|Who|Why|Yes|You|Your"
)
_OPENER = re.compile(rf"[\"'“‘(]*(?:{OPENERS})\b(?!\.)")
_LAST_WORD = re.compile(r"[\w.]*$")
_GAP = re.compile(
    r"(?P<wide>[。！？，、；：—]+)[」』”）]*\s*|(?P<mark>[.!?…।؟,;:،]*)(?P<closing>[\"'”’»)\]*_]*)\s+"
)


class Break(IntEnum):
    """From the worst place for a cut to the best."""

    LETTER = 0
    #: Between words that are read together, as in "Dr. Reed" or "$2 billion".
    BOUND = 1
    WORD = 2
    LINE = 3
    CLAUSE = 4
    SENTENCE = 5
    #: After a short line that stands alone.
    ITEM = 6
    PARAGRAPH = 7


class Cut(NamedTuple):
    at: int
    kind: Break


def count_parts(text: str) -> int:
    return 1 + max(0, (len(text) - _LEAST) // PART_CHARACTERS)


def seam(text: str, part: int) -> Cut:
    """Where a part begins. It is found without looking at any other part."""
    if not 0 < part < count_parts(text):
        return Cut(part and len(text), Break.SENTENCE)
    return _best_cut(text, part * PART_CHARACTERS, _REACH, is_seam=True)


def cuts(text: str, start: int, end: Cut, most: int) -> Iterator[Cut]:
    """The end of each sentence from `start` on, with more cuts wherever one has over `most` characters."""
    inside = [cut for cut in _gaps(text, start, end.at) if cut.kind >= Break.SENTENCE and cut.at < end.at]
    for cut in [*inside, end] if start < end.at else []:
        while (length := cut.at - start) > most:
            # As near to even shares as it can, so that no word is left alone at the end.
            share = length // math.ceil(length / most)
            best = _best_cut(text, start + share, share * 3 // 4, start + most)
            yield best
            start = best.at
        yield cut
        start = cut.at


def _best_cut(text: str, near: int, reach: int, latest: int | None = None, *, is_seam: bool = False) -> Cut:
    latest = min(near + reach, latest or len(text))
    found = [cut for cut in _gaps(text, near - reach, latest + 1, is_seam=is_seam) if cut.at <= latest]
    return max(found, key=lambda cut: (cut.kind, -abs(cut.at - near)), default=Cut(near, Break.LETTER))


def _gaps(text: str, start: int, end: int, *, is_seam: bool = False) -> Iterator[Cut]:
    for gap in _GAP.finditer(text, start, end):
        kind = _kind(text, gap)
        if not is_seam and "\n" in gap[0] and kind in (Break.LINE, Break.CLAUSE):
            if is_hyphenated(text, gap.start()):
                kind = Break.LETTER
            elif ends_item(text, gap.start() + len(gap[0].rstrip()), gap.end()):
                kind = Break.ITEM
        yield Cut(gap.end(), kind)


def _kind(text: str, gap: re.Match[str]) -> Break:
    if gap[0] == " " and text[gap.start() - 1 : gap.end() + 1 : 2].isalpha() and gap.start():
        return Break.WORD  # Most gaps are a space between two letters, and the rest of this is slow.
    space = gap[0].replace("\r\n", "\n")
    if len(re.findall(r"[\n\r]", space)) > 1 or "\u2029" in space or "\f" in space:
        return Break.PARAGRAPH
    if gap["wide"]:
        return Break.SENTENCE if gap["wide"][0] in "。！？" else Break.CLAUSE
    mark = gap["mark"][-1:]
    before, after = text[max(0, gap.start() - 12) : gap.start()], text[gap.end() : gap.end() + 12]
    word = last[0] if (last := _LAST_WORD.search(before)) else ""
    if gap["mark"] == "." and not gap["closing"]:
        return Break.SENTENCE if _may_end(word, before, after) else Break.BOUND
    if mark and mark in ".!?…।؟":
        # The sentence goes on in: "Stop!" she said.
        goes_on = after[:1].islower() and (gap["closing"] or mark in ".…")
        return Break.CLAUSE if goes_on else Break.SENTENCE
    if word[-1:].isdigit() and (not mark or after[:1].isdigit()):
        return Break.LINE if "\n" in space else Break.BOUND
    if mark or before.endswith((" -", "--", "–")):
        return Break.CLAUSE
    return Break.LINE if "\n" in space else Break.BOUND if after[:1].isdigit() else Break.WORD


def _may_end(word: str, before: str, after: str) -> bool:
    if word.lower() in _TITLES.split():
        return False
    if word in ("no", "sat", "sun", "mar"):
        return True
    if re.fullmatch(r"\d\d?", word):
        # A list's number, or an ordinal as German writes it.
        return not (
            re.search(r"(^|\n)\s*\d+$|\b([Aa]m|[Dd]e[mnr]|[Vv]om|[Zz]um) \d+$", before) or after[:1].islower()
        )
    is_short = word.lower() in _SHORT.split() or re.fullmatch(r"\d*([^\W\d]{1,2}\.)*[^\W\d]", word)
    return not is_short or bool(_OPENER.match(after))
