"""Ask the host or the folder that holds another tool's index what it has at a path."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit
from urllib.request import url2pathname

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, is_address
from wheelmill._index.catalog import SiteLocation
from wheelmill._project.release_section import CATALOG_FILE, PAGE

_ABSENT = (404, 410)


def path_on_disk(address: str) -> Path:
    return Path(url2pathname(urlsplit(address).path))


def below(root: str, address: str) -> str | None:
    """Its path from that folder on. A host serves the same over HTTP and HTTPS."""
    outer, inner = urlsplit(root), urlsplit(address)
    start, path = unquote(outer.path), unquote(inner.path)
    is_alike = is_address(root) == is_address(address) and inner.scheme in ("http", "https", "file")
    if not is_alike or outer.netloc.lower() != inner.netloc.lower():
        return None
    if not as_folder(path).startswith(start):
        return None
    return path[len(start) :]


class Content(NamedTuple):
    text: str
    address: str  # after any redirect, so that is what its links start from


class Found(NamedTuple):
    is_page: bool
    size: int  # 0 where the host does not tell


@dataclass
class OldHost:
    root: str  # the address of the old site's top, on the web or on disk
    _found: dict[str, Found | None] = field(default_factory=dict)

    def location(self, path: str) -> SiteLocation:
        return self.root + quote(path) if is_address(self.root) else path_on_disk(self.root) / path

    @cached_property
    def _probe(self) -> tuple[int, str]:
        """What it answers for a name that no other tool's site has, and from where."""
        with http.request("GET", self.root + CATALOG_FILE) as response:
            return response.status_code, response.url

    @property
    def moved_to(self) -> str:
        """Its top, where every address leads on to another, as from OWNER.github.io."""
        last = self._probe[1] if is_address(self.root) else ""
        return last.removesuffix(CATALOG_FILE) if last.endswith(f"/{CATALOG_FILE}") else self.root

    def _is_absent(self, status: int) -> bool:
        """A bucket that may not be listed forbids what it lacks."""
        return status in _ABSENT or status == self._probe[0] == 403

    def path_of(self, address: str) -> str | None:
        path = below(self.root, address)
        return below(self.moved_to, address) if path is None else path

    def read(self, path: str) -> Content | None:
        if isinstance(place := self.location(path), Path):
            if not place.is_file():
                return None
            content, address = place.read_bytes(), self.root + quote(path)
        else:
            address = place.removesuffix(PAGE) if place.endswith(f"/{PAGE}") else place
            with http.request("GET", address) as response:
                if self._is_absent(response.status_code):
                    return None
                http.require_success(address, response)
                content, address = response.content, response.url
        try:
            return Content(content.decode("utf-8"), address)
        except UnicodeDecodeError:
            return Content(content.decode("latin-1"), address)

    def find(self, path: str, query: str = "") -> Found | None:
        """With no download."""
        if isinstance(place := self.location(path), Path):
            return Found(place.is_dir(), place.stat().st_size) if place.exists() else None
        if (place := place + query) not in self._found:
            with http.request("HEAD", place, headers={"Accept-Encoding": "identity"}) as response:
                length = response.headers.get("Content-Length", "")
                is_page = "html" in response.headers.get("Content-Type", "")
                found = Found(is_page, int(length) if length.isdecimal() else 0)
                self._found[place] = None if self._is_absent(response.status_code) else found
        return self._found[place]

    def on_disk(self, scope: str, *patterns: str) -> list[str]:
        if not isinstance(top := self.location(""), Path):
            return []
        paths = (path for pattern in patterns for path in (top / scope).rglob(pattern))
        return sorted(path.relative_to(top).as_posix() for path in paths if path.is_file())
