"""Turning Markdown into a script to speak, with pauses for its structure and without its code or URLs."""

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

_PAUSE_SECONDS = {"heading": 0.8, "hr": 1.0, "paragraph": 0.5, "list_item": 0.4, "tr": 0.4, "line": 0.3}
_PAUSE_SECONDS |= dict.fromkeys(("bullet_list", "ordered_list", "table", "html_block"), 0.5)
_HTML_BLOCKS = re.compile("p|div|br|li|tr|h[1-6]|blockquote|summary|figcaption|dt|dd")
_HTML_UNSPOKEN = ("script", "style", "pre", "svg")
_URL = re.compile(r"\( ?(?:https?://|www\.)[^\s()]+ ?\)|\b(?:https?://|www\.)\S*[^\s.,;:!?)\"'”]")
#: Markdown extensions that the parser leaves as text: a task's checkbox, an alert's type, and a heading's id.
_UNSPOKEN_SYNTAX = re.compile(r"^\[(?:[ xX]|![A-Z]+)\](?!\S)|\{#[\w-]+\}$")
_TOML_FRONT_MATTER = re.compile(r"(?ms)\A\+\+\+\s*?\n.*?^\+\+\+$")


@lru_cache(maxsize=4)
def read_markdown(text: str) -> Script:
    """Parse Markdown into a script. Results are cached, since every part of a job needs the same one."""
    # The parser silently drops text beyond its nesting limit, so its limit is set above the one that is checked below.
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_MARKUP_DEPTH + 3}).enable(["table", "strikethrough"])
    parser.use(front_matter_plugin).use(
        footnote_plugin, move_to_end=False, always_match_refs=True, inline=False
    )
    text = re.sub(r"\A\ufeff?\s*\n|\A\ufeff", "", text.replace("\r\n", "\n"))
    reader = _MarkdownReader()
    for token in parser.parse(_TOML_FRONT_MATTER.sub(lambda match: "\n" * match[0].count("\n"), text)):
        if token.level > MAX_MARKUP_DEPTH:
            where = f" at line {token.map[0] + 1}" if token.map else ""
            raise FleetError(
                "invalid_request", f"The Markdown is nested more than {MAX_MARKUP_DEPTH} deep{where}."
            )
        reader.read_block(token)
    script = reader.writer.finish([])
    if not re.search(r"[^\W_]", script.text):
        raise FleetError(
            "invalid_request", "The Markdown has only code, images or addresses, so there is nothing to say."
        )
    return script


class _MarkdownReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.writer = ScriptWriter()
        #: The open HTML tag whose content is skipped, or "".
        self._unspoken_tag = ""
        self._cell_start = 0

    def read_block(self, token: Token) -> None:
        name = token.type.removesuffix("_open").removesuffix("_close")
        if name in _PAUSE_SECONDS and not token.hidden:
            self.writer.end_block(_PAUSE_SECONDS[name])
        if token.type == "inline":
            self._read_inline(token.children or ())
        elif token.type == "html_block":
            self._read_html(token.content)
            self.writer.end_block(_PAUSE_SECONDS[name])
        elif token.type == "list_item_open" and token.info:
            self.writer.add(f"{token.info}, ")
        elif token.type == "tr_open":
            self._cell_start = self.writer.length
        elif token.type in ("td_open", "th_open") and self.writer.length > self._cell_start:
            self.writer.add(", ")
            self._cell_start = self.writer.length

    def _read_inline(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            if token.type in ("text", "code_inline"):
                self.handle_data(_UNSPOKEN_SYNTAX.sub("", token.content))
            elif token.type == "softbreak":
                self.writer.add(" ")
            elif token.type == "hardbreak":
                self.writer.end_block(_PAUSE_SECONDS["line"])
            elif token.type == "html_inline":
                self._read_html(token.content)

    def _read_html(self, html: str) -> None:
        self.feed(html)
        self.close()
        self.reset()
        self._unspoken_tag = ""

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if not self._unspoken_tag and tag in _HTML_UNSPOKEN:
            self._unspoken_tag = tag
        if _HTML_BLOCKS.fullmatch(tag):
            self.writer.end_block(_PAUSE_SECONDS["line"])

    def handle_endtag(self, tag: str) -> None:
        if tag == self._unspoken_tag:
            self._unspoken_tag = ""
        if _HTML_BLOCKS.fullmatch(tag):
            self.writer.end_block(_PAUSE_SECONDS["line"])
        elif tag in ("td", "th"):
            self.writer.add(", ")

    def handle_data(self, data: str) -> None:
        if not self._unspoken_tag:
            self.writer.add(_URL.sub("", data))
