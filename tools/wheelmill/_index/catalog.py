"""Everything that an index has ever listed. It lies beside the front page."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import BaseModel, Field

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, check_address, is_address
from wheelmill._base.errors import InputError, suggest
from wheelmill._base.stored import DamagedError, StoredFormat
from wheelmill._index.entry import AutoEntry, Entry

CATALOG_FILE = "wheelmill-index.json"
REBUILD = "make it anew from the published files with `wheelmill index --rebuild`"
_FORMAT = StoredFormat(1, f"Restore it from the last deployed site, or {REBUILD}.")
# Control characters other than white space, and what Python makes of bytes that are not UTF-8.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

# A folder, or a web address.
SiteLocation = Path | str
SiteAddress = Annotated[str, Field(pattern=r"^(?i:https?)://[!-~]+/$")]


class Catalog(BaseModel, frozen=True):
    url: SiteAddress | None = None
    wheels: tuple[Entry, ...]
    auto: tuple[AutoEntry, ...] = ()

    def to_json(self) -> str:
        unused = None if self.auto else {"auto"}
        fields = self.model_dump(mode="json", exclude_none=True, exclude=unused)
        return _FORMAT.to_json(fields, indent=1)

    @property
    def files(self) -> tuple[Entry, ...]:
        return (*self.wheels, *self.auto)

    @property
    def offered(self) -> tuple[Entry, ...]:
        """Every file, with the yank that its page shows."""
        return (*self.wheels, *_as_offered(self.auto))

    @property
    def names(self) -> list[str]:
        return sorted({entry.wheel.name for entry in self.wheels})

    def releases(self, name: str) -> dict[Version, list[Entry]]:
        """Newest first."""
        releases: dict[Version, list[Entry]] = {}
        for entry in self.wheels:
            if entry.wheel.name == name:
                releases.setdefault(entry.wheel.release, []).append(entry)
        return dict(sorted(releases.items(), reverse=True))

    def current(self, name: str) -> list[Entry]:
        """The newest release that is not yanked. A pre-release counts only if there is no other."""
        offered = [e for e in self.wheels if e.wheel.name == name and e.yanked is None]
        final = [entry for entry in offered if not entry.wheel.release.is_prerelease]
        newest = max((entry.wheel.release for entry in final or offered), default=None)
        return [entry for entry in offered if entry.wheel.release == newest]

    def current_auto(self, name: str) -> list[AutoEntry]:
        """What `auto` offers of the current release."""
        releases = {(name, entry.wheel.release) for entry in self.current(name)}
        copies = (e for e in self.auto if (e.wheel.name, e.wheel.release) in releases)
        return [entry for entry in _as_offered(copies) if entry.yanked is None]

    def adding(self, entries: Iterable[Entry]) -> Self:
        """Nothing is ever dropped, and a name never changes its bytes."""
        files = {entry.file: entry for entry in self.files}
        for entry in entries:
            files[entry.file] = files.get(entry.file, entry).merged_with(entry)
        listed = [files[file] for file in sorted(files)]
        wheels = tuple(entry for entry in listed if not isinstance(entry, AutoEntry))
        # A copy is yanked with the wheel that it is made from.
        copies = (entry for entry in listed if isinstance(entry, AutoEntry))
        auto = tuple(copy.following(files.get(copy.source, copy)) for copy in copies)
        return self.model_copy(update={"wheels": wheels, "auto": auto})

    def yanking(self, what: str, reason: str | None) -> Self:
        """No reason takes a yank back."""
        named = self._named(what)
        if reason and (found := _NOT_TEXT.search(reason)):
            raise InputError(
                "bad-value",
                f"The reason is not plain text: it holds {found[0]!a} at position "
                f"{found.start() + 1}. Write it in UTF-8, with no control characters.",
            )
        # Later than every decision so far, even if the machine that took one had a fast clock.
        earlier = (e.yank_decided + timedelta.resolution for e in self.files if e.yank_decided)
        decision = {"yanked": reason, "yank_decided": max([datetime.now(UTC), *earlier])}
        return self.adding(entry.model_copy(update=decision) for entry in named)

    def _named(self, what: str) -> list[Entry]:
        """By a file's name or NAME==VERSION. A version alone must be that of one package."""
        name, _, version = map(str.strip, what.rpartition("=="))
        entries = [e for e in self.files if not name or e.wheel.name == canonicalize_name(name)]
        if name and not entries:
            names = sorted({entry.wheel.name for entry in self.files})
            raise InputError(
                "unknown-name", f"The index has no package '{name}'. {suggest(name, names)}"
            )
        named = [e for e in entries if version == e.file or version in _versions_of(e)]
        if not named:
            start = name and f"{name}=="
            known = dict.fromkeys(start + text for e in entries for text in _versions_of(e))
            raise InputError(
                "unknown-name", f"The index has no version or file '{what}'. {suggest(what, known)}"
            )
        choices = sorted({f"{entry.wheel.name}=={version}" for entry in named})
        if len(choices) > 1:
            raise InputError(
                "ambiguous",
                f"{len(choices)} packages have the version {version}, so nothing was changed. "
                f"Name the one that you mean: {', '.join(choices)}.",
            )
        return named


def _versions_of(entry: Entry) -> tuple[str, str]:
    """With its label, and without."""
    return str(entry.wheel.version), str(entry.wheel.release)


def _as_offered(copies: Iterable[AutoEntry]) -> list[AutoEntry]:
    """Where a yank leaves no plain wheel, installers must not slip to the one with no GPU code."""
    copies = list(copies)
    plain = [entry for entry in copies if not entry.properties and not entry.is_pure]
    served = {(e.wheel.name, e.wheel.version, e.audience) for e in plain if e.yanked is None}
    gone = {
        (entry.wheel.name, entry.wheel.release): entry
        for entry in plain
        if (entry.wheel.name, entry.wheel.version, entry.audience) not in served
    }
    offered = []
    for entry in copies:
        lost = gone.get((entry.wheel.name, entry.wheel.release))
        is_held_back = lost and entry.is_pure and entry.yanked is None
        offered.append(
            entry.model_copy(update={"yanked": lost.yanked}) if lost and is_held_back else entry
        )
    return offered


def by_index(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    indexes: dict[str, list[Entry]] = {}
    for entry in entries:
        indexes.setdefault(entry.wheel.index_name, []).append(entry)
    return indexes


def locate(text: str) -> SiteLocation:
    """A site as people name it: by its folder or its front page, on disk or on the web."""
    text = text.removesuffix("index.html") or "."
    if is_address(text):
        return as_folder(check_address(text))
    return Path(url2pathname(urlsplit(text).path) if text.startswith("file:") else text)


def address_of(site: SiteLocation) -> str:
    return as_folder(site.resolve().as_uri() if isinstance(site, Path) else site)


def read_catalog(location: SiteLocation) -> Catalog | None:
    """None only where there is plainly no index. One that cannot be read is an error."""
    if isinstance(location, str):
        where = as_folder(location) + CATALOG_FILE
        text = http.read_page(where)
        return None if text is None else _FORMAT.read(where, text, Catalog.model_validate)
    # Looked for first: another run may be starting the site, and it writes the pages last.
    pages = [*location.glob("index.html"), *location.glob("*/*/index.html")]
    path = location / CATALOG_FILE
    try:
        return _FORMAT.read(path, path.read_bytes(), Catalog.model_validate)
    except FileNotFoundError:
        if pages:
            raise DamagedError(
                "damaged-file",
                f"{location} holds pages ({pages[0].relative_to(location)}) but no {CATALOG_FILE}, "
                f"which lists its releases. Restore that file, name another folder, or {REBUILD}.",
            ) from None
        return None
    except OSError as error:
        raise InputError(
            "cannot-read", f"Cannot read {path}: {error.strerror}. Name an index's folder."
        ) from None


def intact_catalog(location: SiteLocation) -> Catalog | None:
    """For a rebuild, to which a damaged catalog is as good as none."""
    try:
        return read_catalog(location)
    except DamagedError:
        return None


def merged(*catalogs: Catalog | None) -> Catalog:
    """All that any of them lists, under the address of the last that has one."""
    whole = Catalog(wheels=())
    for catalog in filter(None, catalogs):
        hashes = {copy.file: copy.sha256 for copy in whole.auto}
        labels = {copy.label_key: copy.properties for copy in whole.auto}
        # Two sites that got different wheels of a release may have given two copies one name.
        # The first keeps it, and the other is made again under a new name when it is next at hand.
        copies = (
            copy
            for copy in catalog.auto
            if hashes.get(copy.file, copy.sha256) == copy.sha256
            and labels.get(copy.label_key, copy.properties) == copy.properties
        )
        whole = whole.adding([*catalog.wheels, *copies])
        whole = whole.model_copy(update={"url": catalog.url or whole.url})
    return whole
