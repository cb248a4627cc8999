"""Read a project's page in a repository's simple index (PEP 503)."""

from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from wheelmill._base import http
from wheelmill._base.errors import StepError

_MAX_REDIRECTS = 5


@dataclass(frozen=True)
class Link:
    url: str
    sha256: str | None
    is_yanked: bool


class LoginNeededError(StepError):
    pass


class _LinkReader(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self._page = page
        self.links: dict[str, Link] = {}

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "a" and (href := attributes.get("href")):
            url, fragment = urldefrag(urljoin(self._page, href))
            algorithm, _, value = fragment.partition("=")
            name = unquote(urlsplit(url).path.rpartition("/")[2])
            sha256 = value.lower() if algorithm == "sha256" else None
            self.links[name] = Link(url, sha256, "data-yanked" in attributes)


def is_same_server(first: str, second: str) -> bool:
    return urlsplit(first)[:2] == urlsplit(second)[:2]


def read_links(page: str, login: http.Login | None) -> dict[str, Link] | None:
    """By file name. None where there is no such page."""
    for _ in range(_MAX_REDIRECTS):
        with http.request("GET", page, login=login, follow=False) as response:
            if response.is_redirect:
                target = urljoin(page, response.headers.get("Location", ""))
                # Private servers send unknown projects on to PyPI, whose files are not theirs.
                if not is_same_server(page, target):
                    return None
                page = target
                continue
            if response.status_code == 404:
                return None
            if response.status_code in (401, 403):
                raise LoginNeededError(f"HTTP {response.status_code}")
            http.require_success(page, response)
            reader = _LinkReader(page)
            reader.feed(response.read().decode("utf-8", "replace"))
            return reader.links
    raise StepError(f"{page} redirects without end. Correct 'simple' under 'repository'.")
