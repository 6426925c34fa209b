"""A text to speak with its markup taken out, and what the markup asked for."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from speechfleet.contract.results import JobWarning

_VOICE_CHANGE_PAUSE_SECONDS = 0.3
#: Leading spaces and punctuation, which stay with the previous word even if a tag stands between them and it.
_TRAILING = re.compile(r"(?:\s|[.,;:!?…)”»]+(?!\w))*")


class Style(NamedTuple):
    #: None stands for the job's main voice.
    voice: str | None = None
    rate: float = 1


class Reading(NamedTuple):
    """How a span of the text is to be pronounced, as `<sub>`, `<phoneme>` or `<say-as>` asked."""

    start: int
    end: int
    #: For `text` and `ipa`, `value` is what to say. Any other kind is from `<say-as>`, and `value` is its format.
    kind: str
    value: str


@dataclass(frozen=True)
class Script:
    text: str
    #: Seconds of silence by their offset in the text. Each replaces the pause that would be made there.
    pauses: dict[int, float] = field(default_factory=dict)
    #: Pairs of an offset in the text and the style that begins there.
    styles: list[tuple[int, Style]] = field(default_factory=lambda: [(0, Style())])
    readings: list[Reading] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)
    #: The locale that the markup declares, in lower case, such as `es-es`.
    locale: str | None = None

    @cached_property
    def breaks(self) -> list[int]:
        """The offsets at which an utterance must end, because a pause or another style begins."""
        return sorted({*self.pauses, *(offset for offset, _ in self.styles)})

    @cached_property
    def voices(self) -> list[str | None]:
        return list(dict.fromkeys(style.voice for _, style in self.styles))

    def style_at(self, offset: int) -> Style:
        return self.styles[bisect_right(self.styles, offset, key=lambda each: each[0]) - 1][1]


class ScriptWriter:
    """Builds a `Script` from a markup parser's events. A pause or a new style is placed at the next word's start."""

    def __init__(self) -> None:
        self.style = Style()
        self.length = 0
        #: The silence that was asked for since the last word.
        self.silence: float | None = None
        self._runs: list[str] = []
        #: The white space that is written before the next word.
        self._gap = ""
        self._min_pause = 0.0
        self._script = Script("", styles=[])

    def add(self, text: str) -> None:
        """Add plain text, in which any run of white space counts as one space."""
        text = re.sub(r"\s+", " ", text)
        trailing = found[0] if self.length and (found := _TRAILING.match(text)) else ""
        self._write(trailing.strip())
        rest = text[len(trailing) :]
        if trailing.endswith(" ") or rest.startswith(" "):
            self._gap = self._gap or " "
        if rest.strip():
            self._begin_word()
            self._write(rest.strip())
            self._gap = " " if rest.endswith(" ") else ""

    def add_reading(self, text: str, kind: str, value: str) -> None:
        if text[:1].isspace():
            self._gap = self._gap or " "
        self._begin_word()
        start = self.length
        self._write(" ".join(text.split()))
        self._script.readings.append(Reading(start, self.length, kind, value))
        self._gap = " " if text[-1:].isspace() else ""

    def end_block(self, pause: float) -> None:
        self._gap = "\n\n"
        self._min_pause = max(pause, self._min_pause)

    def finish(self, warnings: list[JobWarning], locale: str | None = None) -> Script:
        own = self._script
        if self.silence:
            own.pauses[self.length] = self.silence
        return Script(
            "".join(self._runs), own.pauses, own.styles or [(0, Style())], own.readings, warnings, locale
        )

    def _begin_word(self) -> None:
        pauses, styles = self._script.pauses, self._script.styles
        if styles and styles[-1][1].voice != self.style.voice:
            self.end_block(_VOICE_CHANGE_PAUSE_SECONDS)
        self._write(self._gap if self.length else "")
        if not styles or styles[-1][1] != self.style:
            styles.append((self.length, self.style))
        if self.silence is not None or (self._min_pause and self.length):
            pauses[self.length] = self._min_pause if self.silence is None else self.silence
        self._gap, self._min_pause, self.silence = "", 0, None

    def _write(self, text: str) -> None:
        self._runs.append(text)
        self.length += len(text)
