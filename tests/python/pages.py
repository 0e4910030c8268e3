"""The project's Markdown pages, parsed."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page, *kinds):
    return [part for token in _tokens(page) for part in token.children or () if part.type in kinds]


def blocks(page, *languages):
    """The fenced blocks that are marked as one of those."""
    fences = (token for token in _tokens(page) if token.type == "fence")
    return [Block(page, f.map[0] + 1, f.content) for f in fences if f.info.strip() in languages]


def spans(page):
    """What stands between backticks."""
    return [part.content for part in _inline(page, "code_inline")]


def links(page):
    parts = _inline(page, "link_open", "image")
    return [part.attrs.get("href") or part.attrs["src"] for part in parts]


def anchors(page):
    """Those that GitHub gives the headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for index in (i for i, token in enumerate(tokens) if token.type == "heading_open"):
        text = "".join(part.content for part in tokens[index + 1].children)
        name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found
