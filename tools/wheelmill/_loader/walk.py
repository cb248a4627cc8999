"""Follow NEEDED from each entry as glibc's loader does: breadth first, and by path."""

import posixpath
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from wheelmill._loader.entries import Entry, Reach, entries_of
from wheelmill._loader.nvidia_wheels import Supplied, supplied_by
from wheelmill._loader.policy import is_system_library
from wheelmill._targets.libraries import comes_with_torch, is_driver, is_toolkit, is_torch
from wheelmill._wheel.facts import ANYTHING, Facts, Library, Unread, installed_path

_SOME_SITE = "/environment/lib/python/site-packages"
_OUTSIDE_SITE = re.compile(r"^[^/]+\.data/(data|scripts)/")
_FROM_SITE = {"data": "../../../", "scripts": "../../../bin/"}


class Places:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        around = facts.installation
        self.site = around.site if around else _SOME_SITE
        self.system_folders = around.system_folders if around else ()
        placeholders = [file for file in facts.unread if file.is_placeholder]
        own: list[Library | Unread] = [*facts.libraries, *placeholders]
        self.own = {file.path: file for file in own}
        files = (*(around.libraries if around else ()), *self.own.values())
        self._files = {self._location(file.path): file for file in files}
        self._by_name: dict[str, list[Library | Unread]] = {}
        for location, file in self._files.items():
            self._by_name.setdefault(posixpath.basename(location), []).append(file)

    def folder_of(self, file: Library | Unread) -> str:
        return posixpath.dirname(self._location(file.path))

    def search_path(self, chain: Sequence[Library]) -> list[str]:
        """For the needs of the first library, each of which the next one loaded."""
        owners = chain[:1] if chain[0].has_runpath else [o for o in chain if not o.has_runpath]
        folders = (f for owner in owners for f in owner.search_path(self.folder_of(owner)))
        return [*folders, *self.system_folders]

    def find(self, name: str, needer: Library, folders: Iterable[str]) -> Library | Unread | None:
        if "/" in name:
            located = [posixpath.normpath(name.replace("$ORIGIN", self.folder_of(needer)))]
        else:
            located = [f"{folder}/{name}" for folder in folders]
        files = filter(None, map(self._files.get, located))
        return next((file for file in files if _suits(file, needer)), None)

    def anywhere(self, name: str, needer: Library) -> Library | Unread | None:
        """A file of that name, whether or not the loader would look there."""
        files = (file for file in self._by_name.get(name, ()) if _suits(file, needer))
        return next((file for file in files if "/stubs/" not in file.path), None)

    def with_soname(self, name: str) -> Library | None:
        return next((library for library in self.facts.libraries if library.soname == name), None)

    def expected_folders(self, name: str) -> list[str]:
        """Where a dependency puts that library, in its newest release first."""
        if self.facts.installation:
            return []
        if is_torch(name):
            return [f"{self.site}/torch/lib"]
        supplied = self.supplied_as(name)
        return [f"{self.site}/{folder}" for folder in supplied.folders] if supplied else []

    def supplied_as(self, name: str) -> Supplied | None:
        return self._supplied.get(name) if is_toolkit(name) else None

    @cached_property
    def _supplied(self) -> dict[str, Supplied]:
        distribution = self.facts.distribution
        return supplied_by(distribution.requirements.required) if distribution else {}

    @cached_property
    def dependencies(self) -> set[str]:
        distribution = self.facts.distribution
        return distribution.requirements.names(extras=False) if distribution else set()

    def _location(self, path: str) -> str:
        from_site = _OUTSIDE_SITE.sub(lambda found: _FROM_SITE[found[1]], installed_path(path))
        return posixpath.normpath(posixpath.join(self.site, from_site))


def _suits(file: Library | Unread, needer: Library) -> bool:
    """The loader passes over a library for another CPU."""
    return isinstance(file, Unread) or (file.machine, file.role) == (needer.machine, "shared")


@dataclass(frozen=True)
class Miss:
    """A library that is asked for by name, and not found."""

    needer: Library
    name: str
    folder: str | None  # where it really lies, if anywhere
    by: Literal["link", "dlopen"]
    is_sure: bool  # False where something that was not followed may load it first
    misnamed: Library | None = None  # the file that has this SONAME, under another name


@dataclass
class Load:
    """What comes of loading one entry."""

    entry: Entry
    files: list[Library | Unread] = field(default_factory=list)  # the entry first
    by_name: dict[str, Library | Unread] = field(default_factory=dict)
    outside: set[str] = field(default_factory=set)  # names that resolve to files we cannot read
    misses: list[Miss] = field(default_factory=list)
    earlier: list[Library] = field(default_factory=list)  # in the process before it

    @property
    def libraries(self) -> list[Library]:
        return [file for file in self.files if isinstance(file, Library)]


@dataclass(frozen=True)
class Walk:
    places: Places
    loads: tuple[Load, ...]
    reach: Mapping[str, Reach]  # of each library, program and placeholder in the wheel


def walk(facts: Facts) -> Walk:
    places = Places(facts)
    reach: dict[str, Reach] = {}
    loads: list[Load] = []
    latest: dict[str, Load] = {}
    for entry in entries_of(facts):
        others = entry.earlier.paths - {entry.path}
        before = [load for path, load in latest.items() if path in others]
        loads.append(_load(entry, before, places))
        latest[entry.path] = loads[-1]
    for load in loads:
        unfound = (places.anywhere(m.name, m.needer) for m in load.misses if m.by == "link")
        for file in (*load.files, *filter(None, unfound)):
            reach[file.path] = max(reach.get(file.path, Reach.NEVER), load.entry.reach)
    return Walk(places, tuple(loads), {path: reach.get(path, Reach.NEVER) for path in places.own})


def _load(entry: Entry, before: list[Load], places: Places) -> Load:
    first = places.own[entry.path]
    load = Load(entry, [first])
    if not isinstance(first, Library):
        return load
    present: dict[str, Library | Unread] = {}
    outside_before: set[str] = set()
    if first.role == "shared":
        load.earlier = list({id(o): o for other in before for o in other.libraries}.values())
        present = {name: file for other in before for name, file in other.by_name.items()}
        outside_before = {name for other in before for name in other.outside}
    load.by_name[first.soname or first.name] = first
    waiting: deque[tuple[Library, ...]] = deque([(first,)])
    opening = []
    while waiting:
        chain = waiting.popleft()
        needer, folders = chain[0], places.search_path(chain)
        opening.append((needer, folders))
        for name in needer.needed:
            if name in load.by_name or name in load.outside:
                continue
            found = present.get(name) or _find(name, needer, folders, places)
            if found is None and name not in outside_before:
                load.misses += _missed(name, needer, folders, entry, places, "link")
            # Whatever becomes of it, what lies beyond it is still worth a look.
            if found := found or places.anywhere(name, needer):
                load.by_name[name] = found
                load.files.append(found)
            else:
                load.outside.add(name)
            if isinstance(found, Library):
                load.by_name.setdefault(found.soname or name, found)
                waiting.append((found, *chain))
    known = {*load.by_name, *load.outside, *present, *outside_before}
    for needer, folders in opening:
        for name in sorted(needer.opened_names - known - {needer.name}):
            if not places.find(name, needer, folders):
                load.misses += _missed(name, needer, folders, entry, places, "dlopen")
    return load


def _find(
    name: str, needer: Library, folders: list[str], places: Places
) -> Library | Unread | None:
    if needer.format == "pe":
        # Python code adds folders to the search as it likes, with os.add_dll_directory.
        return places.anywhere(name, needer)
    return places.find(name, needer, folders)


def _missed(
    name: str,
    needer: Library,
    folders: list[str],
    entry: Entry,
    places: Places,
    by: Literal["link", "dlopen"],
) -> Iterator[Miss]:
    """Nothing, if the name will be found after all, or if nothing can be said of it."""
    earlier = entry.earlier
    if needer.format != "elf" or needer.path not in places.own:
        return
    if is_driver(name) or is_system_library(name):
        return
    found, expected = places.anywhere(name, needer), places.expected_folders(name)
    misnamed = None if found or expected or by == "dlopen" else places.with_soname(name)
    file = found or misnamed
    folder = places.folder_of(file) if file else None
    is_own = file is not None and file.path in places.own
    is_open_ended = ANYTHING in earlier.words
    if earlier.has_asked_for(name, folder) or (is_open_ended and not is_own):
        return
    if misnamed and earlier.has_asked_for(misnamed.name, folder):
        return
    if comes_with_torch(name) and (found or not places.facts.installation):
        may_have_torch = earlier.has_strangers or not earlier.is_whole
        supplied = places.supplied_as(name)
        is_torchs = is_torch(name) or (supplied is not None and supplied.through == "torch")
        if "torch" in earlier.modules or (may_have_torch and is_torchs):
            return
    is_alone = earlier.is_whole and not earlier.has_strangers
    is_sure = by == "link" and not is_open_ended and (is_own or is_alone)
    if file:
        yield Miss(needer, name, folder, by, is_sure, misnamed)
    elif unreached := [place for place in expected if place not in folders]:
        yield Miss(needer, name, unreached[0], by, is_sure and unreached[0] == expected[0])
    elif places.facts.installation and by == "link":
        # Of several libraries that no code was seen to load, this may be an optional one.
        is_wanted = earlier.is_whole or needer.is_extension_module or len(places.own) == 1
        yield Miss(needer, name, None, by, is_wanted)
