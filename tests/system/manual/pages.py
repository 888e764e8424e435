"""The manual, read as Markdown: its blocks of code, its inline code, its links and its headings."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
COMMAND = re.compile(r"(seamline|make|python|pip|curl|torchrun|\.venv/bin/\w+) ")
CODE = re.compile(r"""('[^']*'|"[^"]*"|[^#])*""")  # up to a # that is not in quotes


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    """Every fenced block, and the indented ones that hold commands. The others are diagrams, sums and messages."""
    return [
        Block(page, token.map[0] + 1, token.info if token.type == "fence" else "sh", token.content)
        for token in _tokens(page)
        if token.type == "fence" or (token.type == "code_block" and COMMAND.match(token.content))
    ]


def spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    return [
        token.attrs.get("href") or token.attrs["src"] for token in _inline(page) if token.type in ("link_open", "image")
    ]


def anchors(page):
    """As GitHub derives them from the headings."""
    tokens = _tokens(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(text):
    """One for each line, with continued lines joined and comments dropped."""
    lines = re.sub(r" *\\\n *", " ", text).splitlines()
    return [command for line in lines if (command := CODE.match(line)[0].strip())]
