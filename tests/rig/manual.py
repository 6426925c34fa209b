"""The manual's pages, read as a Markdown renderer reads them."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from rig import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return [CodeBlock(token.info, token.content) for token in _tokens(page) if token.type == "fence"]


def links(page):
    targets = []
    for token in _tokens(page):
        targets += [child.attrGet("href") or child.attrGet("src") for child in token.children or ()]
    return list(filter(None, targets))


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    tokens = _tokens(page)
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def rows(name):
    """The table rows of a page under docs/, each as the heading above it and its cells."""
    found = []
    heading = ""
    in_body = False
    tokens = _tokens(ROOT / "docs" / name)
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[at + 1].content
        elif token.tag == "tbody":
            in_body = token.type == "tbody_open"
        elif in_body and token.type == "tr_open":
            found.append((heading, []))
        elif token.type == "td_open":
            found[-1][1].append(tokens[at + 1].content)
    return found


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
