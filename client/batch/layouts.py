"""The options that shape a transcript's files, and finding the ones that a file was written with."""

import html
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from speechfleet.client.batch.written import render_digest
from speechfleet.client.formats.rendering import extension, render
from speechfleet.contract.results import Diarization, Speech, Transcript

#: A transcript's formats besides JSON, by extension.
TRANSCRIPT_FORMATS = {extension(format): format for format in ("text", "srt", "vtt", "tsv", "md")}
_SUBTITLE_FORMATS = ("srt", "vtt")
#: The largest limits that are looked for.
_MAX_LINE_CHARS, _MAX_LINES = 200, 10
#: The more lines a file has, the closer its longest is to the limit. The gap is taken to be at most this number
#: divided by the count of lines, but at least `_MIN_GAP_CHARS`.
_GAP_CHARS_TIMES_LINES, _MIN_GAP_CHARS = 400, 2


class Layout(NamedTuple):
    max_line_chars: int = 42
    max_lines: int = 2
    speaker_labels: bool = True

    def render(self, result: Transcript | Diarization | Speech, format: str, name: str = "audio") -> str:
        return render(result, format, name=name, **self._asdict())

    def options_of(self, format: str) -> list[int] | None:
        """The options that shape a format. Batches store their digest, so a new one may appear only if it is set."""
        limits = [self.max_line_chars, self.max_lines] if format in _SUBTITLE_FORMATS else []
        is_unlabelled = not self.speaker_labels and format in TRANSCRIPT_FORMATS.values()
        return [*limits, False] if is_unlabelled else limits or None


@lru_cache
def layout_with_digest(digest: str | None, format: str) -> Layout | None:
    """A batch's state has only a digest of each file's options, and they are few enough to try."""
    options = itertools.product(range(_MAX_LINE_CHARS + 1), range(_MAX_LINES + 1), (True, False))
    layouts = itertools.starmap(Layout, options)
    return next((each for each in layouts if render_digest(each.options_of(format)) == digest), None)


class LayoutFinder:
    """Finds the layout of a file that has no record, as the one that renders it again from its transcript."""

    def __init__(self) -> None:
        #: By format. The files of one folder mostly share a layout, and a short file fits many.
        self._last_found: dict[str, Layout] = {}

    def find(self, content: str, versions: Sequence[Transcript], format: str) -> Layout | None:
        """None if no layout gives this content from any version of the transcript, as after an edit by hand."""
        has_speakers = any(segment.speaker for segment in versions[0].segments)
        likeliest = self._last_found.get(format, Layout())
        others = (
            Layout(*limits, speaker_labels)
            for limits in _possible_limits(content, format)
            for speaker_labels in ((True, False) if has_speakers else (True,))
        )
        for layout in itertools.chain([likeliest], (each for each in others if each != likeliest)):
            if any(layout.render(each, format) == content for each in versions):
                self._last_found[format] = layout
                return layout
        return None


def _possible_limits(content: str, format: str) -> Iterator[tuple[int, int]]:
    """The defaults, and then the limits that the file keeps to, with the tightest first so that none is exceeded."""
    default = Layout()
    yield default.max_line_chars, default.max_lines
    if format not in _SUBTITLE_FORMATS:
        return
    if format == "vtt":
        content = html.unescape(re.sub(r"<[^<>]*>", "", content))
    cues = [cue.splitlines() for cue in re.findall(r"-->.*\n((?:.+\n)+)", content)]
    lines = [line for cue in cues for line in cue]
    # A word that is longer than the limit has a line to itself.
    shortest_limit = max((len(line) for line in lines if " " in line), default=1)
    longest_line = max(map(len, lines), default=1)
    gap = max(_MIN_GAP_CHARS, _GAP_CHARS_TIMES_LINES // max(len(lines), 10))
    widths = [width + more for width in (shortest_limit, longest_line) for more in range(gap + 1)]
    most_lines = max(map(len, cues), default=1)
    heights = [max(most_lines, default.max_lines), most_lines, most_lines + 1, 0]
    yield from itertools.product(dict.fromkeys([*widths, 0]), dict.fromkeys(heights))
