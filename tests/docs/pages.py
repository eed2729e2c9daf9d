"""The manual's pages, and the blocks of code in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """Each fenced block's language and code."""
    return [(language, textwrap.dedent(code)) for language, code in _FENCED.findall(text_of(page))]


def prose(page):
    return _FENCED.sub("", text_of(page))
