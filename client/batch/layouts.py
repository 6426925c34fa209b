"""The options that shape a transcript's files, and finding the ones that a file was written with."""

import html
import itertools
import re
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
#: How far below the limit a file's longest line may be. The gap narrows with more lines, and each try takes longer.
_SHORT_FILE_LINES, _SHORT_FILE_GAP_CHARS, _LONG_FILE_GAP_CHARS = 200, 10, 2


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

    def find(self, content: str, format: str, old: Transcript, new: Transcript) -> Layout | None:
        """None if no layout gives this content from the `old` transcript, as after an edit by hand."""
        likeliest = self._last_found.get(format, Layout())
        # A command that was killed may have written this file from the `new` one already.
        if any(likeliest.render(each, format) == content for each in (old, new)):
            return likeliest
        for layout in _possible_layouts(content, format, old):
            if layout != likeliest and layout.render(old, format) == content:
                self._last_found[format] = layout
                return layout
        return None


def _possible_layouts(content: str, format: str, transcript: Transcript) -> list[Layout]:
    """The default limits, and then those that the file keeps to, with the tightest first so that none is exceeded."""
    if format not in _SUBTITLE_FORMATS:
        return [Layout(), Layout(speaker_labels=False)]
    speakers = {segment.speaker for segment in transcript.segments if segment.speaker}
    shown = html.unescape(re.sub(r"<[^<>]*>", "", content)) if format == "vtt" else content
    cues = [cue.splitlines() for cue in re.findall(r"-->.*\n((?:.+\n)+)", shown)]
    lines = [line for cue in cues for line in cue]
    if format == "vtt":
        is_labelled = "<v " in content
    else:
        unspaced = "".join(" ".join(lines).split())  # A label may be wrapped over lines.
        is_labelled = any("".join(name.split()) + ":" in unspaced for name in speakers)
    default = Layout(speaker_labels=is_labelled or not speakers)
    longest_line = max(map(len, lines), default=1)
    most_lines = max(map(len, cues), default=1)
    gap = _SHORT_FILE_GAP_CHARS if len(lines) <= _SHORT_FILE_LINES else _LONG_FILE_GAP_CHARS
    widths = [*range(longest_line, longest_line + gap + 1), 0]
    heights = dict.fromkeys([max(most_lines, default.max_lines), most_lines, most_lines + 1, 0])
    others = (Layout(width, height, default.speaker_labels) for width in widths for height in heights)
    return [default, *others]
