"""The manual's pages, and the examples, links and headings in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}

_FENCED = re.compile(r"^```(.*?)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    code: str  # after blank lines, so that a traceback has the page's line numbers
    needs_gpu: bool


def examples(page: Path) -> list[Example]:
    text = page.read_text(encoding="utf-8")
    return [
        Example("\n" * text.count("\n", 0, block.start(2)) + block[2], "gpu" in block[1].split())
        for block in _FENCED.finditer(text)
        if block[1].startswith("python")
    ]


def _prose(page: Path) -> str:
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def local_links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor, which may be empty, of each."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", _prose(page)))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
