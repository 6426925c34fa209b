"""Markdown as a person would read it aloud."""

import re
from collections.abc import Sequence
from functools import lru_cache
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_MARKUP_DEPTH
from speechfleet.contract.script import Script, ScriptWriter

_PAUSES = {"heading": 0.8, "hr": 1.0, "paragraph": 0.5, "list_item": 0.4, "tr": 0.4, "line": 0.3}
_PAUSES |= dict.fromkeys(("bullet_list", "ordered_list", "table", "html_block"), 0.5)
_HTML_BLOCKS = re.compile("p|div|br|li|tr|h[1-6]|blockquote|summary|figcaption|dt|dd")
_HTML_UNSPOKEN = ("script", "style", "pre", "svg")
_ADDRESS = re.compile(r"\( ?(?:https?://|www\.)[^\s()]+ ?\)|\b(?:https?://|www\.)\S*[^\s.,;:!?)\"'”]")
#: A task's box and the kind of an alert, which begin their block, and a heading's id, which ends it.
_MARKS = re.compile(r"^\[(?:[ xX]|![A-Z]+)\](?!\S)|\{#[\w-]+\}$")
_TOML_FRONT_MATTER = re.compile(r"(?ms)\A\+\+\+\s*?\n.*?^\+\+\+$")


@lru_cache(maxsize=4)
def read_markdown(text: str) -> Script:
    """Each of a job's parts needs the script, so the last few are kept."""
    # Past its own limit, the parser would drop text in silence.
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_MARKUP_DEPTH + 3}).enable(["table", "strikethrough"])
    parser.use(front_matter_plugin).use(
        footnote_plugin, move_to_end=False, always_match_refs=True, inline=False
    )
    text = re.sub(r"\A\ufeff?\s*\n|\A\ufeff", "", text.replace("\r\n", "\n"))
    reader = _Reader()
    for token in parser.parse(_TOML_FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)):
        if token.level > MAX_MARKUP_DEPTH:
            where = f" at line {token.map[0] + 1}" if token.map else ""
            raise FleetError(
                "invalid_request", f"The Markdown is nested more than {MAX_MARKUP_DEPTH} deep{where}."
            )
        reader.read_block(token)
    if not re.search(r"[^\W_]", (script := reader.writer.finish([])).text):
        raise FleetError(
            "invalid_request", "The Markdown has only code, images or addresses, so there is nothing to say."
        )
    return script


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.writer, self._unspoken, self._before_cell = ScriptWriter(), "", 0

    def read_block(self, token: Token) -> None:
        name = token.type.removesuffix("_open").removesuffix("_close")
        if name in _PAUSES and not token.hidden:
            self.writer.end_block(_PAUSES[name])
        if token.type == "inline":
            self._read_inline(token.children or ())
        elif token.type == "html_block":
            self._read_html(token.content)
            self.writer.end_block(_PAUSES[name])
        elif token.type == "list_item_open" and token.info:
            self.writer.add(f"{token.info}, ")
        elif token.type == "tr_open":
            self._before_cell = self.writer.length
        elif token.type in ("td_open", "th_open") and self.writer.length > self._before_cell:
            self.writer.add(", ")
            self._before_cell = self.writer.length

    def _read_inline(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            if token.type in ("text", "code_inline"):
                self.handle_data(_MARKS.sub("", token.content))
            elif token.type == "softbreak":
                self.writer.add(" ")
            elif token.type == "hardbreak":
                self.writer.end_block(_PAUSES["line"])
            elif token.type == "html_inline":
                self._read_html(token.content)

    def _read_html(self, html: str) -> None:
        self.feed(html)
        self.close()
        self.reset()
        self._unspoken = ""

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._unspoken = self._unspoken or tag * (tag in _HTML_UNSPOKEN)
        if _HTML_BLOCKS.fullmatch(tag):
            self.writer.end_block(_PAUSES["line"])

    def handle_endtag(self, tag: str) -> None:
        self._unspoken = "" if tag == self._unspoken else self._unspoken
        if _HTML_BLOCKS.fullmatch(tag):
            self.writer.end_block(_PAUSES["line"])
        elif tag in ("td", "th"):
            self.writer.add(", ")

    def handle_data(self, data: str) -> None:
        if not self._unspoken:
            self.writer.add(_ADDRESS.sub("", data))
