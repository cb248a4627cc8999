"""Everything that an index has ever listed. It lies beside the front page."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
)

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, check_address, is_address
from wheelmill._base.errors import InputError, suggest
from wheelmill._base.stored import DamagedError, StoredFormat
from wheelmill._index.entry import AutoEntry, Entry, VersionText
from wheelmill._index.old_pages import Decision, TakenOver, name_and_version
from wheelmill._project.release_section import (
    CATALOG_FILE,
    FRONT_PAGE_ASIDE,
    PAGE,
    parse_find_links,
    parse_layout,
)
from wheelmill._targets.label import WheelName, is_nightly

REBUILD = "make it anew from the published files with `wheelmill index --rebuild`"
_FORMAT = StoredFormat(2, f"Restore it from the last deployed site, or {REBUILD}.")
# A reader of schema 1 would drop these keys. A catalog that has none of them keeps that number.
_LATER_KEYS = frozenset(("shape", "old", "expired"))
_LATER_ENTRY_KEYS = frozenset(("meaning", "torches", "recipe", "indexes", "pages", "nightly"))
# Control characters other than white space, and what Python makes of bytes that are not UTF-8.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

# A folder, or a web address.
SiteLocation = Path | str
SiteAddress = Annotated[str, Field(pattern=r"^(?i:https?)://[!-~]+/$")]


class Shape(BaseModel, frozen=True):
    """The templates that the last run was given."""

    layout: Annotated[str, AfterValidator(parse_layout)] | None = None
    find_links: tuple[Annotated[str, AfterValidator(parse_find_links)], ...] = ()


class Catalog(BaseModel, frozen=True):
    url: SiteAddress | None = None
    wheels: tuple[Entry, ...]
    auto: tuple[AutoEntry, ...] = ()
    shape: Shape = Shape()
    old: TakenOver = TakenOver()
    expired: dict[str, VersionText] = {}  # of each package, the last nightly that was removed

    def to_json(self) -> str:
        empty = Catalog(wheels=())
        unused = {
            key for key in ("auto", *_LATER_KEYS) if getattr(self, key) == getattr(empty, key)
        }
        fields = self.model_dump(mode="json", exclude_none=True, exclude=unused)
        entries = [*fields["wheels"], *fields.get("auto", ())]
        for entry in entries:
            for key in _LATER_ENTRY_KEYS:
                if entry.get(key) == []:
                    del entry[key]
        is_later = _LATER_KEYS & set(fields) or any(_LATER_ENTRY_KEYS & set(e) for e in entries)
        return _FORMAT.to_json({"schema": 2 if is_later else 1, **fields}, indent=1)

    @property
    def nightly_folders(self) -> list[str]:
        return sorted({entry.nightly for entry in self.wheels if entry.nightly})

    def part(self, nightly: str | None) -> "Catalog":
        """The releases, or one folder of nightlies, as if that were a site by itself."""
        update = {"nightly": None}
        return Catalog(
            url=self.url and self.url + (as_folder(nightly) if nightly else ""),
            wheels=tuple(e.model_copy(update=update) for e in self.wheels if e.nightly == nightly),
            auto=tuple(e.model_copy(update=update) for e in self.auto if e.nightly == nightly),
        )

    def has_expired(self, wheel: WheelName) -> bool:
        last = self.expired.get(wheel.name)
        return bool(last and is_nightly(wheel.release) and wheel.release <= Version(last))

    def expiring(self, last: Mapping[str, str]) -> Self:
        """The mark stays, so that a merge with an older catalog brings no nightly back."""
        marks = sorted([*self.expired.items(), *last.items()], key=lambda row: Version(row[1]))
        return self.model_copy(update={"expired": dict(sorted(dict(marks).items()))}).adding(())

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

    def candidates(self, name: str) -> list[Version]:
        """The releases to offer, newest first. A pre-release counts only if there is no other."""
        offered = {
            e.wheel.release for e in self.wheels if e.wheel.name == name and e.yanked is None
        }
        return sorted([each for each in offered if not each.is_prerelease] or offered, reverse=True)

    def copies(self, name: str, release: Version) -> list[AutoEntry]:
        """What `auto` offers of that release."""
        copies = (e for e in self.auto if (e.wheel.name, e.wheel.release) == (name, release))
        return [entry for entry in _as_offered(copies) if entry.yanked is None]

    def adding(self, entries: Iterable[Entry]) -> Self:
        """Nothing but an expired nightly is ever dropped, and a name never changes its bytes."""
        files = {entry.file: entry for entry in self.files}
        for entry in entries:
            files[entry.file] = files.get(entry.file, entry).merged_with(entry)
        listed = [files[file] for file in sorted(files)]
        listed = [e for e in listed if not (e.nightly and self.has_expired(e.wheel))]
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
        decided = [entry.yank_decided for entry in self.files]
        decided += [decision.yank_decided for decision in self.old.decisions.values()]
        time = max([datetime.now(UTC), *(each + timedelta.resolution for each in decided if each)])
        decision = Decision(yanked=reason, yank_decided=time)
        old = TakenOver(decisions=dict.fromkeys(named & set(self.old.files), decision))
        entries = (e.model_copy(update=dict(decision)) for e in self.files if e.file in named)
        return self.adding(entries).model_copy(update={"old": self.old.merged_with(old)})

    def _named(self, what: str) -> set[str]:
        """By a file's name or NAME==VERSION. A version alone must be that of one package."""
        name, _, version = map(str.strip, what.rpartition("=="))
        if not name and version in self.old.files:
            return {version}
        everything = (*(entry.file for entry in self.files), *self.old.files)
        known = {file: found for file in everything if (found := name_and_version(file))}
        files = [file for file in known if not name or known[file][0] == canonicalize_name(name)]
        if name and not files:
            names = sorted({package for package, _ in known.values()})
            message = f"The index has no package '{name}'. {suggest(name, names)}"
            raise InputError("unknown-name", message)
        # With its label, and without.
        versions = {file: (str(known[file][1]), known[file][1].public) for file in files}
        named = {file for file in files if version == file or version in versions[file]}
        if not named:
            start = name and f"{name}=="
            texts = dict.fromkeys(start + text for file in files for text in versions[file])
            message = f"The index has no version or file '{what}'. {suggest(what, texts)}"
            raise InputError("unknown-name", message)
        choices = sorted({f"{known[file][0]}=={version}" for file in named})
        if len(choices) > 1:
            raise InputError(
                "ambiguous",
                f"{len(choices)} packages have the version {version}, so nothing was changed. "
                f"Name the one that you mean: {', '.join(choices)}.",
            )
        return named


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
    """By the folder of each simple index."""
    indexes: dict[str, list[Entry]] = {}
    for entry in entries:
        for folder in entry.index_folders:
            indexes.setdefault(entry.in_site(folder), []).append(entry)
    return indexes


def by_page(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """By the path of each page that links to them, be it a project's or for --find-links."""
    pages: dict[str, list[Entry]] = {}
    for entry in entries:
        of_projects = (f"{index}/{entry.wheel.name}/{PAGE}" for index in entry.index_folders)
        for page in dict.fromkeys(map(entry.in_site, (*of_projects, *entry.pages))):
            pages.setdefault(page, []).append(entry)
    return pages


def page_address(page: str) -> str:
    """As a link from the site's top spells it."""
    return quote(re.sub(rf"(^|/){PAGE}$", r"\1", page))


def locate(text: str) -> SiteLocation:
    """A site as people name it: by its folder or its front page, on disk or on the web."""
    text = text.removesuffix(PAGE).removesuffix(FRONT_PAGE_ASIDE) or "."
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
                f"which lists its releases. Restore that file, name another folder, or {REBUILD}. "
                "If another tool made those pages, take them over with --take-over.",
            ) from None
        return None
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. Name an index's folder."
        raise InputError("cannot-read", message) from None


def intact_catalog(location: SiteLocation) -> Catalog | None:
    """For a rebuild, to which a damaged catalog is as good as none."""
    try:
        return read_catalog(location)
    except DamagedError:
        return None


def merged(*catalogs: Catalog | None) -> Catalog:
    """All that any of them lists, with the address and the templates of the last that has any."""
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
        whole = whole.adding([*catalog.wheels, *copies]).expiring(catalog.expired)
        shape = whole.shape if catalog.shape == Shape() else catalog.shape
        old = whole.old.merged_with(catalog.old)
        whole = whole.model_copy(
            update={"url": catalog.url or whole.url, "shape": shape, "old": old}
        )
    return whole
