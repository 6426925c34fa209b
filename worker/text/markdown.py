"""Turning Markdown into a script to speak, with pauses for its structure and without its code or URLs."""

import html
import re
from functools import lru_cache
from typing import Any

import pyromark

from speechfleet.contract.errors import FleetError
from speechfleet.contract.script import Script, ScriptWriter

#: The parser's own options for front matter and headings' ids are off, since they also swallow ordinary text.
_OPTIONS = (
    pyromark.Options.ENABLE_TABLES
    | pyromark.Options.ENABLE_FOOTNOTES
    | pyromark.Options.ENABLE_STRIKETHROUGH
    | pyromark.Options.ENABLE_TASKLISTS
    | pyromark.Options.ENABLE_GFM
)
_PAUSE_SECONDS = {"Rule": 1.0, "Heading": 0.8, "HardBreak": 0.3}
_PAUSE_SECONDS |= dict.fromkeys(("Paragraph", "List", "Table", "HtmlBlock"), 0.5)
_PAUSE_SECONDS |= dict.fromkeys(("Item", "TableHead", "TableRow"), 0.4)
_UNSPOKEN = ("CodeBlock", "Image")
_FRONT_MATTER = re.compile(r"(?ms)\A(\+\+\+|---)[ \t]*\n.*?^\1[ \t]*$")
_URL = re.compile(r"\( ?(?:https?://|www\.)[^\s()]+ ?\)|\b(?:https?://|www\.)\S*[^\s.,;:!?)\"'”]")
#: What the parser leaves as text: a heading's id, and a reference to a footnote that is not defined.
_UNSPOKEN_SYNTAX = re.compile(r"\{#[\w-]+\}$|\[\^[\w-]+\]")

#: A comment, a declaration or a tag. The standard library's parser takes quadratic time on unclosed tags.
_HTML_MARKUP = re.compile(
    r"""<!--.*?(?:-->|\Z) | <[!?][^<>]*> | <(?P<end>/?)(?P<tag>[a-z][\w-]*+)(?:"[^"<]*"|'[^'<]*'|[^<>])*+>""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_HTML_BLOCKS = re.compile("p|div|br|li|tr|h[1-6]|blockquote|summary|figcaption|dt|dd")
_HTML_UNSPOKEN = ("script", "style", "pre", "svg")


@lru_cache(maxsize=4)
def read_markdown(text: str) -> Script:
    """Parse Markdown into a script. Results are cached, since every part of a job needs the same one."""
    text = re.sub(r"\A\ufeff?\s*\n|\A\ufeff", "", text.replace("\r\n", "\n"))
    reader = _MarkdownReader()
    for event in pyromark.events(_FRONT_MATTER.sub("", text), options=_OPTIONS):
        reader.read(*_name_and_value(event))
    script = reader.writer.finish([])
    if not re.search(r"[^\W_]", script.text):
        raise FleetError(
            "invalid_request", "The Markdown has only code, images or addresses, so there is nothing to say."
        )
    return script


def _name_and_value(event: Any) -> tuple[str, Any]:
    """The parser gives an event or a tag as its bare name, or as a dict from its name to its value."""
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


class _MarkdownReader:
    def __init__(self) -> None:
        self.writer = ScriptWriter()
        #: How many code blocks and images are open.
        self._unspoken_depth = 0
        #: The next item's number in each open list, or None for a list of bullets.
        self._item_numbers: list[int | None] = []
        self._cell_start = 0
        self._html_lines: list[str] = []

    def read(self, event: str, value: Any) -> None:
        if event == "Start":
            self._start(*_name_and_value(value))
        elif event == "End":
            self._end(_name_and_value(value)[0])
        elif self._unspoken_depth:
            return
        elif event in ("Text", "Code"):
            self._add_text(_UNSPOKEN_SYNTAX.sub("", value))
        elif event == "SoftBreak":
            self.writer.add(" ")
        elif event == "InlineHtml":
            self._read_html(value)
        elif event == "Html":
            self._html_lines.append(value)
        else:
            self._pause_for(event)

    def _start(self, tag: str, value: Any) -> None:
        self._pause_for(tag)
        if tag in _UNSPOKEN:
            self._unspoken_depth += 1
        elif tag == "List":
            self._item_numbers.append(value)
        elif tag == "Item" and (number := self._item_numbers[-1]) is not None:
            self.writer.add(f"{number}, ")
            self._item_numbers[-1] = number + 1
        elif tag in ("TableHead", "TableRow"):
            self._cell_start = self.writer.length
        elif tag == "TableCell" and self.writer.length > self._cell_start:
            self.writer.add(", ")
            self._cell_start = self.writer.length

    def _end(self, tag: str) -> None:
        if tag in _UNSPOKEN:
            self._unspoken_depth -= 1
        elif tag == "List":
            self._item_numbers.pop()
        elif tag == "HtmlBlock":
            self._read_html("".join(self._html_lines))
            self._html_lines = []
        self._pause_for(tag)

    def _pause_for(self, name: str) -> None:
        if name in _PAUSE_SECONDS:
            self.writer.end_block(_PAUSE_SECONDS[name])

    def _read_html(self, source: str) -> None:
        unspoken_tag = ""
        text_start = 0
        for markup in _HTML_MARKUP.finditer(source):
            if not unspoken_tag:
                self._add_text(html.unescape(source[text_start : markup.start()]))
            text_start = markup.end()
            tag = (markup["tag"] or "").lower()
            if markup["end"] and tag == unspoken_tag:
                unspoken_tag = ""
            elif not (markup["end"] or unspoken_tag or markup[0].endswith("/>")) and tag in _HTML_UNSPOKEN:
                unspoken_tag = tag
            elif markup["end"] and tag in ("td", "th"):
                self.writer.add(", ")
            elif _HTML_BLOCKS.fullmatch(tag):
                self._pause_for("HardBreak")
        if not unspoken_tag:
            self._add_text(html.unescape(source[text_start:]))

    def _add_text(self, text: str) -> None:
        self.writer.add(_URL.sub("", text))
