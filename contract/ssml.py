"""Parsing SSML. It is in the contract so that a producer can refuse broken markup before it sends a job."""

import re
from functools import lru_cache
from typing import NoReturn
from xml.parsers import expat

from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import JobWarning
from speechfleet.contract.script import Script, ScriptWriter, Style
from speechfleet.contract.voices import voice_name

#: The supported tags, with their supported attributes.
_TAGS = {
    "speak": ("version", "xml:lang", "xml:base", "xsi:schemaLocation"),
    "p": (),
    "s": (),
    "break": ("time", "strength"),
    "voice": ("name",),
    "prosody": ("rate",),
    "say-as": ("interpret-as", "format"),
    "sub": ("alias",),
    "phoneme": ("alphabet", "ph"),
}
_UNSPOKEN = ("desc", "metadata")
_BLOCK_PAUSES = {"p": 0.5, "s": 0.2}
_STRENGTHS = {"none": 0, "x-weak": 0.05, "weak": 0.15, "medium": 0.4, "strong": 0.7, "x-strong": 1.2}
_RATES = {"x-slow": 0.6, "slow": 0.8, "medium": 1, "default": 1, "fast": 1.25, "x-fast": 1.6}
_SAY_AS = {each: each for each in ("characters", "digits", "cardinal", "ordinal", "telephone", "date")}
_SAY_AS |= {"spell-out": "characters", "verbatim": "characters", "number": "cardinal"}
#: These `<say-as>` types are accepted and change nothing, since text normalisation already reads them correctly.
_SAY_AS |= dict.fromkeys(("time", "currency", "unit", "fraction", "address"), "plain")
_NUMBER = r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)"
_MAX_WARNINGS = 20


@lru_cache(maxsize=4)
def read_ssml(text: str) -> Script:
    """Parse SSML, with or without `<speak>`. The last few scripts are cached, since each of a job's parts needs one."""
    return _SsmlParser(text).read()


class _SsmlParser:
    def __init__(self, text: str) -> None:
        self._text = text.lstrip("\ufeff \t\r\n")
        self._first_line = text.count("\n", 0, len(text) - len(self._text))
        self._parser = expat.ParserCreate()
        self._writer = ScriptWriter()
        #: Each open tag, and the style outside it.
        self._open: list[tuple[str, Style]] = []
        #: While `<sub>`, `<phoneme>` or `<say-as>` is open: its `Reading`'s kind and value, and its text so far.
        self._reading: tuple[str, str, list[str]] | None = None
        self._voices: set[str] = set()
        self._locale: str | None = None
        self._silence = 0.0
        self._ignored: dict[str, int] = {}

    def read(self) -> Script:
        parser = self._parser
        has_root = re.match(r"(?s)<\?xml|<!DOCTYPE|(<!--.*?-->\s*)?<speak\b", self._text)
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._add
        parser.EntityDeclHandler = parser.SkippedEntityHandler = parser.AttlistDeclHandler = (
            self._refuse_entity
        )
        try:
            parser.Parse(self._text if has_root else f"<speak>{self._text}</speak>", True)
        except expat.ExpatError as error:
            reason = expat.ErrorString(error.code)
            hint = ". Write & as &amp; and < as &lt;" if "token" in reason or "entity" in reason else ""
            users_tags = self._open if has_root else self._open[1:]
            is_unclosed = users_tags and re.match("mismatched|no element", reason)
            self._refuse(reason + (f". <{self._open[-1][0][:40]}> is still open" if is_unclosed else hint))
        message = "Line {}: {} is not supported, and had no effect."
        script = self._writer.finish(
            [
                JobWarning(code="markup_ignored", message=message.format(line, what))
                for what, line in self._ignored.items()
            ],
            self._locale,
        )
        if not re.search(r"[^\W_]", script.text + "".join(each.value for each in script.readings)):
            raise FleetError("invalid_request", "The SSML has only tags, so there is nothing to say.")
        return script

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self._open) >= limits.MAX_MARKUP_DEPTH:
            self._refuse(f"tags are nested more than {limits.MAX_MARKUP_DEPTH} deep")
        if self._reading:
            self._refuse(f"<{self._open[-1][0]}> may hold only text")
        style = self._writer.style
        self._open.append((tag, style))
        if tag not in _TAGS:
            self._ignore(f"<{tag[:40]}>")
            return
        for name in attributes:
            if name not in _TAGS[tag] and not name.startswith("xmlns"):
                self._ignore(f"{name[:40]} in <{tag}>")
        if tag == "speak":
            self._locale = attributes.get("xml:lang", "").strip().lower().replace("_", "-")[:40] or None
        elif tag in _BLOCK_PAUSES:
            self._writer.end_block(_BLOCK_PAUSES[tag])
        elif tag == "break":
            self._break(attributes)
        elif tag == "voice" and "name" in attributes:
            self._writer.style = style._replace(voice=self._voice(attributes["name"]))
        elif tag == "prosody" and "rate" in attributes:
            self._writer.style = style._replace(rate=self._rate(attributes["rate"].strip(), style.rate))
        elif tag in ("sub", "phoneme", "say-as"):
            self._reading = (*self._how_to_read(tag, attributes), [])

    def _end(self, tag: str) -> None:
        if self._reading:
            kind, value, runs = self._reading
            self._reading = None
            text = "".join(runs)
            if len(text) > limits.MAX_READING_CHARACTERS:
                self._refuse(f"<{tag}> may hold up to {limits.MAX_READING_CHARACTERS} characters")
            if kind == "plain" or not (text.strip() or kind in ("text", "ipa")):
                self._add(text)
            else:
                self._writer.add_reading(text if text.strip() else value, kind, value)
        if tag in _BLOCK_PAUSES:
            self._writer.end_block(_BLOCK_PAUSES[tag])
        _, self._writer.style = self._open.pop()

    def _add(self, text: str) -> None:
        if self._reading:
            self._reading[2].append(text)
        elif not any(tag in _UNSPOKEN for tag, _ in self._open):
            self._writer.add(text)

    def _break(self, attributes: dict[str, str]) -> None:
        if "time" not in attributes:
            if (seconds := _STRENGTHS.get(attributes.get("strength", "medium"))) is None:
                self._refuse(f"a break's strength is one of {', '.join(_STRENGTHS)}")
        elif found := re.fullmatch(rf"\s*{_NUMBER} ?(m?)s\s*", attributes["time"]):
            seconds = float(found[1]) / (1000 if found[2] else 1)
        else:
            self._refuse("a break's time looks like 500ms or 2s")
        self._writer.silence = (self._writer.silence or 0) + seconds
        self._silence += seconds
        if self._writer.silence > limits.MAX_BREAK_SECONDS or self._silence > limits.MAX_ALL_BREAKS_SECONDS:
            at_once, in_all = limits.MAX_BREAK_SECONDS, limits.MAX_ALL_BREAKS_SECONDS
            self._refuse(f"breaks may last {at_once} s in one place, and {in_all:,} s in all")

    def _voice(self, text: str) -> str:
        try:
            name = voice_name(text)
        except ValueError as error:
            self._refuse(str(error))
        self._voices.add(name)
        if len(self._voices) > limits.MAX_SCRIPT_VOICES:
            self._refuse(f"a text may have up to {limits.MAX_SCRIPT_VOICES} voices")
        return name

    def _rate(self, text: str, outside: float) -> float:
        if found := re.fullmatch(rf"([+-]?){_NUMBER}(%?)", text):
            share = float(found[1] + found[2]) / (100 if found[3] else 1)
            rate = outside * (1 + share) if found[1] else share
        elif (rate := _RATES.get(text, 0)) == 0:
            self._refuse(f"a rate looks like 80% or +10%, or is one of {', '.join(_RATES)}")
        if not limits.MIN_SPEED <= rate <= limits.MAX_SPEED:
            self._refuse(f"a rate may be from {limits.MIN_SPEED:.0%} to {limits.MAX_SPEED:.0%}")
        return rate

    def _how_to_read(self, tag: str, attributes: dict[str, str]) -> tuple[str, str]:
        needed = {"sub": "alias", "phoneme": "ph", "say-as": "interpret-as"}[tag]
        value = attributes.get(needed, "").strip()
        if not 0 < len(value) <= limits.MAX_READING_CHARACTERS:
            self._refuse(f"<{tag}> needs {needed}, of up to {limits.MAX_READING_CHARACTERS} characters")
        if tag == "sub":
            return "text", value
        if tag == "phoneme" and attributes.get("alphabet", "ipa").lower() == "ipa":
            return "ipa", value
        if tag == "say-as" and value in _SAY_AS:
            return _SAY_AS[value], attributes.get("format", "")
        self._ignore(f"<{tag}> with {attributes.get('alphabet', value)[:40]!r}")
        return "plain", ""

    def _ignore(self, what: str) -> None:
        if len(self._ignored) < _MAX_WARNINGS:
            self._ignored.setdefault(what, self._line)

    def _refuse_entity(self, *_: object) -> NoReturn:
        self._refuse(
            "only XML's own five entities and numbered characters may be used, and nothing may be declared"
        )

    def _refuse(self, reason: str) -> NoReturn:
        raise FleetError(
            "invalid_request", f"The SSML can't be read at line {self._line}: {reason}."
        ) from None

    @property
    def _line(self) -> int:
        return self._first_line + self._parser.CurrentLineNumber
