"""A text to speak with its markup taken out, and what the markup asked for."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from speechfleet.contract.results import JobWarning

_VOICE_PAUSE = 0.3
#: These belong to the words before them, also where a tag stands between.
_TRAILING = re.compile(r"(?:\s|[.,;:!?…)”»]+(?!\w))*")


class Style(NamedTuple):
    #: None for the job's own.
    voice: str | None = None
    rate: float = 1


class Reading(NamedTuple):
    """How a span of the text is said."""

    start: int
    end: int
    #: `text` or `ipa` with the thing to say, or what `say-as` calls the span with its format.
    kind: str
    value: str


@dataclass(frozen=True)
class Script:
    text: str
    #: The seconds of silence at some places in the text, in place of the usual.
    pauses: dict[int, float] = field(default_factory=dict)
    #: Each style, with the place where it begins.
    styles: list[tuple[int, Style]] = field(default_factory=lambda: [(0, Style())])
    readings: list[Reading] = field(default_factory=list)
    warnings: list[JobWarning] = field(default_factory=list)

    @cached_property
    def breaks(self) -> list[int]:
        """Where an utterance must end."""
        return sorted({*self.pauses, *(place for place, _ in self.styles)})

    @cached_property
    def voices(self) -> list[str | None]:
        return list(dict.fromkeys(style.voice for _, style in self.styles))

    def style_at(self, place: int) -> Style:
        return self.styles[bisect_right(self.styles, place, key=lambda each: each[0]) - 1][1]


class ScriptWriter:
    """A pause or a change of style takes its place when the next word comes."""

    def __init__(self) -> None:
        self.style, self.length = Style(), 0
        #: The silence that was asked for since the last word.
        self.silence: float | None = None
        self._runs: list[str] = []
        self._gap, self._min_pause = "", 0.0
        self._script = Script("", styles=[])

    def add(self, text: str) -> None:
        """White space counts as one space."""
        text = re.sub(r"\s+", " ", text)
        trailing = found[0] if self.length and (found := _TRAILING.match(text)) else ""
        self._write(trailing.strip())
        rest = text[len(trailing) :]
        self._gap = self._gap or " " * (trailing.endswith(" ") or rest.startswith(" "))
        if rest.strip():
            self._begin_word()
            self._write(rest.strip())
            self._gap = " " * rest.endswith(" ")

    def add_reading(self, text: str, kind: str, value: str) -> None:
        self._gap = self._gap or " " * text[:1].isspace()
        self._begin_word()
        start = self.length
        self._write(" ".join(text.split()))
        self._script.readings.append(Reading(start, self.length, kind, value))
        self._gap = " " * text[-1:].isspace()

    def end_block(self, pause: float) -> None:
        self._gap, self._min_pause = "\n\n", max(pause, self._min_pause)

    def finish(self, warnings: list[JobWarning]) -> Script:
        own = self._script
        own.pauses.update({self.length: self.silence} if self.silence else {})
        return Script("".join(self._runs), own.pauses, own.styles or [(0, Style())], own.readings, warnings)

    def _begin_word(self) -> None:
        pauses, styles = self._script.pauses, self._script.styles
        if styles and styles[-1][1].voice != self.style.voice:
            self.end_block(_VOICE_PAUSE)
        self._write(self._gap if self.length else "")
        if not styles or styles[-1][1] != self.style:
            styles.append((self.length, self.style))
        if self.silence is not None or (self._min_pause and self.length):
            pauses[self.length] = self._min_pause if self.silence is None else self.silence
        self._gap, self._min_pause, self.silence = "", 0, None

    def _write(self, text: str) -> None:
        self._runs.append(text)
        self.length += len(text)
