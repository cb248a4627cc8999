"""The pages of an index that was taken over. Each keeps its own text, and new links join it."""

import html
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from html.parser import HTMLParser
from itertools import accumulate
from typing import Annotated, Self
from urllib.parse import unquote, urlsplit

from packaging.utils import parse_sdist_filename
from packaging.version import Version
from pydantic import AfterValidator, AwareDatetime, BaseModel, Field

from wheelmill._targets.label import WheelName

Attributes = Mapping[str, str | None]
_DISTRIBUTION = re.compile(r"\.(whl|egg|zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_START, _END = "<!-- wheelmill -->\n", "<!-- /wheelmill -->\n"
_OURS = re.compile(f"{_START}.*?{_END}", re.DOTALL)
_YANKED = "data-yanked"
_LINK_END = re.compile(r"</a\s*>|(?=<a\s)", re.IGNORECASE)


def is_within_a_site(path: str) -> bool:
    """Whether it names a file that stays in the site's folder, on any system."""
    parts = path.split("/")
    return all(re.fullmatch(r"[^.\\:\x00-\x1f][^\\:\x00-\x1f]*", part) for part in parts)


def _checked_path(path: str) -> str:
    if not is_within_a_site(path):
        raise ValueError("not a path within the site")
    return path


SitePath = Annotated[str, AfterValidator(_checked_path)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


@dataclass(frozen=True)
class Link:
    """An `a` or `base` tag, and where it stands in its page's text."""

    tag: str
    attributes: Attributes
    start: int
    end: int

    @property
    def href(self) -> str:
        return (self.attributes["href"] or "").strip()

    @cached_property
    def file(self) -> str | None:
        """The name of the wheel or sdist that it leads to. Installers ignore a link's text."""
        name = unquote(urlsplit(self.href).path.rpartition("/")[2])
        return name if _DISTRIBUTION.search(name) else None

    @property
    def sha256(self) -> str | None:
        found = re.search(r"[#&]sha256=([0-9a-f]{64})\b", self.href.lower())
        return found[1] if found else None

    @property
    def is_yanked(self) -> bool:
        return _YANKED in self.attributes


class _Parser(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__()
        self._line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
        self.links: list[Link] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in ("a", "base") and (href := dict(attrs).get("href")):
            line, column = self.getpos()
            start = self._line_starts[line - 1] + column
            with suppress(ValueError):  # no address at all
                urlsplit(href)
                end = start + len(self.get_starttag_text() or "")
                self.links.append(Link(tag, dict(attrs), start, end))


def links_in(text: str) -> list[Link]:
    parser = _Parser(text)
    parser.feed(text)
    parser.close()
    return parser.links


def rewritten(text: str, change: Callable[[Link], Attributes | None]) -> str:
    """With the attributes that `change` gives each link. None takes the tag out."""
    parts, position = [], 0
    for link in links_in(text):
        if (attributes := change(link)) != link.attributes:
            parts += [text[position : link.start], _tag(attributes) if attributes else ""]
            position = link.end
    return "".join([*parts, text[position:]])


def _tag(attributes: Attributes) -> str:
    words = (f'{name}="{html.escape(value or "")}"' for name, value in attributes.items())
    return f"<a {' '.join(words)}>"


def _appended(text: str, lines: str) -> str:
    ends = [found.start() for found in re.finditer(r"</body\s*>", text, re.IGNORECASE)]
    place = ends[-1] if ends else len(text)
    return text[:place] + lines + text[place:]


def yank_note(reason: str | None) -> str:
    """The markup that follows a yanked file's link."""
    return f" <mark>Yanked{f': {html.escape(reason)}' if reason else ''}</mark>"


def _with_yanks_shown(text: str) -> str:
    parts, position = [], 0
    for link in links_in(text):
        if link.is_yanked:
            closing = _LINK_END.search(text, link.end)
            end = closing.end() if closing else len(text)
            parts += [text[position:end], _START, yank_note(link.attributes[_YANKED]), _END]
            position = end
    return "".join([*parts, text[position:]])


def with_our_links(text: str, lines: str) -> str:
    return _appended(text, _START + lines + _END) if lines.strip() else text


def our_links(text: str) -> str:
    return "".join(_OURS.findall(text))


def without_our_links(text: str) -> str:
    return _OURS.sub("", text)


def name_and_version(file: str) -> tuple[str, Version] | None:
    with suppress(ValueError):
        wheel = WheelName.parse(file)
        return wheel.name, wheel.version
    with suppress(ValueError):
        return parse_sdist_filename(file)
    return None


class Decision(BaseModel, frozen=True):
    yanked: str | None = None  # the reason; none takes a yank back
    yank_decided: AwareDatetime


class TakenOver(BaseModel, frozen=True):
    sources: tuple[str, ...] = ()  # as they were named
    pages: dict[SitePath, str] = {}  # the text of each
    hosted: dict[SitePath, Sha256 | None] = {}  # the files that the old site served itself
    sizes: dict[SitePath, int] = {}  # of those, where known
    decisions: dict[str, Decision] = {}  # by a file's name

    @cached_property
    def links(self) -> dict[str, list[Link]]:
        """By page."""
        return {path: links_in(text) for path, text in self.pages.items()}

    @cached_property
    def files(self) -> dict[str, str | None]:
        """The hash of each, where it is known. Two pages may give one name to different files."""
        known: dict[str, set[str | None]] = {}
        for link in (link for links in self.links.values() for link in links):
            if link.file:
                known.setdefault(link.file, set()).add(link.sha256)
        for path, sha256 in self.hosted.items():
            known.get(path.rpartition("/")[2], set()).add(sha256)
        hashes = {file: each - {None} for file, each in known.items()}
        return {file: each.pop() if len(each) == 1 else None for file, each in hashes.items()}

    def is_yanked(self, link: Link) -> bool:
        decision = self.decisions.get(link.file or "")
        return decision.yanked is not None if decision else link.is_yanked

    def text_of(self, path: str) -> str:
        """With the yanks that were decided since, and with each yank shown to people."""

        def change(link: Link) -> Attributes:
            if not (decision := self.decisions.get(link.file or "")):
                return link.attributes
            others = {name: value for name, value in link.attributes.items() if name != _YANKED}
            return others if decision.yanked is None else {**others, _YANKED: decision.yanked}

        text = rewritten(self.pages[path], change) if self.decisions else self.pages[path]
        return _with_yanks_shown(text)

    def merged_with(self, other: "TakenOver") -> Self:
        """No link is ever dropped, and the later decision stands."""
        pages = other.pages | self.pages
        for path in other.pages:
            if pages[path] != other.pages[path]:
                pages[path] = _appended(pages[path], _lacking(self.links[path], other.links[path]))
        hosted = other.hosted | {p: h or other.hosted.get(p) for p, h in self.hosted.items()}
        decisions = [*self.decisions.items(), *other.decisions.items()]
        decisions.sort(key=lambda row: row[1].yank_decided)
        return type(self)(
            sources=tuple(dict.fromkeys((*self.sources, *other.sources))),
            pages=dict(sorted(pages.items())),
            hosted=dict(sorted(hosted.items())),
            sizes=dict(sorted((other.sizes | self.sizes).items())),
            decisions=dict(sorted(dict(decisions).items())),
        )


def _lacking(links: Iterable[Link], others: Iterable[Link]) -> str:
    known = {unquote(link.href) for link in links}
    return "".join(
        f"{_tag(link.attributes)}{html.escape(link.file or link.href)}</a><br>\n"
        for link in others
        if unquote(link.href) not in known
    )
