"""Read the manual's pages."""

import re
from dataclasses import dataclass

from helpers.projects import REPOSITORY

_PLACES = ("*.md", "docs/**/*.md", "packages/*/*.md")
PAGES = sorted(page for place in _PLACES for page in REPOSITORY.glob(place))
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    lead: str  # the prose since the block before

    def commands(self):
        """Each command of a `console` block, with the output that is shown for it."""
        return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", self.text, re.MULTILINE)


def blocks_of(page):
    parts = _FENCED.split(page.read_text())
    return list(map(Block, parts[1::3], parts[2::3], parts[0::3]))


def prose_of(page):
    return _FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
