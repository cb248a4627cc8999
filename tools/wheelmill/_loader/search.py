"""Follow NEEDED from one entry as the system's loader does: breadth first, and by path."""

import posixpath
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from wheelmill._loader.entries import Earlier, Entry, Reach
from wheelmill._loader.nvidia_wheels import Supplied, is_shipped_by, supplied_by
from wheelmill._loader.policy import Policy, is_runtime, is_system_library, policy_for
from wheelmill._targets.libraries import (
    comes_with_torch,
    comes_with_windows,
    is_driver,
    is_rocm,
    is_toolkit,
    is_torch,
)
from wheelmill._wheel.facts import Facts, Library, Unread, installed_path
from wheelmill._wheel.requirements import are_all_known, is_provided

_SOME_SITE = "/environment/lib/python/site-packages"
_OUTSIDE_SITE = re.compile(r"^[^/]+\.data/(data|scripts)/")
_FROM_SITE = {"data": "../../../", "scripts": "../../../bin/"}


class Places:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        around = facts.installation
        self.site = around.site if around else _SOME_SITE
        placeholders = [file for file in facts.unread if file.is_placeholder]
        own: list[Library | Unread] = [*facts.libraries, *placeholders]
        self.own = {file.path: file for file in own}
        files = (*(around.libraries if around else ()), *self.own.values())
        self._files = {f"{self.folder_of(file)}/{name_of(file)}": file for file in files}
        self._by_name: dict[str, list[Library | Unread]] = {}
        for file in self._files.values():
            self._by_name.setdefault(name_of(file), []).append(file)

    def folder_of(self, file: Library | Unread) -> str:
        path = _OUTSIDE_SITE.sub(lambda found: _FROM_SITE[found[1]], installed_path(file.path))
        return posixpath.dirname(posixpath.normpath(posixpath.join(self.site, path)))

    def search_path(self, chain: Sequence[Library], earlier: Earlier) -> list[str]:
        """For the needs of the first library, each of which the next one loaded."""
        needer, around = chain[0], self.facts.installation
        if needer.format == "pe":
            added = (posixpath.join(self.site, folder).rstrip("/") for folder in earlier.folders)
            return [self.folder_of(chain[-1]), *sorted(added)]
        owners = chain[:1] if needer.has_runpath else [o for o in chain if not o.has_runpath]
        stated = [f for owner in owners for f in owner.search_path(self.folder_of(owner))]
        asked, system = (around.library_path, around.system_folders) if around else ((), ())
        # LD_LIBRARY_PATH comes after an RPATH, and before a RUNPATH.
        return [*asked, *stated, *system] if needer.has_runpath else [*stated, *asked, *system]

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

    def is_reached_by_another(self, name: str, needer: Library) -> bool:
        """Then it is there for `needer` too, if that other library is loaded first."""
        others = (o for o in self.facts.libraries if o is not needer and name in o.needed)
        return any(self.find(name, o, self.search_path([o], Earlier())) for o in others)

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

    def is_on_every_system(self, name: str, needer: Library) -> bool:
        if needer.format == "pe":
            return comes_with_windows(name)
        if self.facts.installation:
            return is_runtime(name)  # the rest were looked for
        return self.policy.provides(name) if self.policy else is_system_library(name)

    def is_of_another_package(self, folder: str) -> bool:
        inside = folder.removeprefix(f"{self.site}/").partition("/")[0]
        return folder.startswith(f"{self.site}/") and inside not in self._top_folders

    @cached_property
    def policy(self) -> Policy | None:
        """Of the oldest system that the tags name."""
        tags = self.facts.distribution.tags if self.facts.distribution else ()
        policies = filter(None, map(policy_for, sorted({tag.platform for tag in tags})))
        return min(
            policies, key=lambda each: each.glibc.release if each.glibc else (), default=None
        )

    @cached_property
    def _top_folders(self) -> set[str]:
        return {installed_path(path).partition("/")[0] for path in self.facts.files}

    @cached_property
    def _supplied(self) -> dict[str, Supplied]:
        distribution = self.facts.distribution
        return supplied_by(distribution.requirements.required) if distribution else {}

    @cached_property
    def dependencies(self) -> set[str]:
        distribution = self.facts.distribution
        return distribution.requirements.names(extras=False) if distribution else set()


def name_of(file: Library | Unread) -> str:
    """As a need spells it. Windows ignores case."""
    name = posixpath.basename(file.path)
    return name.lower() if name.lower().endswith((".dll", ".pyd")) else name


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
    is_sure: bool  # False where something that was not followed may supply it
    misnamed: Library | None = None  # the file that has this SONAME, under another name
    is_sought: bool = False  # the import goes without it, and other code looks for it by name


@dataclass
class Load:
    """What comes of loading one entry."""

    entry: Entry
    files: list[Library | Unread] = field(default_factory=list)  # the entry first
    by_name: dict[str, Library | Unread] = field(default_factory=dict)
    outside: set[str] = field(default_factory=set)  # names that resolve to files we cannot read
    misses: list[Miss] = field(default_factory=list)
    before: Sequence["Load"] = ()  # those that are in the process already

    @property
    def libraries(self) -> list[Library]:
        return [file for file in self.files if isinstance(file, Library)]


def load_of(entry: Entry, before: Sequence[Load], places: Places) -> Load:
    first = places.own[entry.path]
    if not isinstance(first, Library):
        return Load(entry, [first])
    load = Load(entry, [first], before=before if first.role == "shared" else ())
    # Of two libraries with one name, the first stays.
    present = {name: file for old in reversed(load.before) for name, file in old.by_name.items()}
    outside_before = {name for old in load.before for name in old.outside}
    # On Linux, a library that was opened by its path answers to its SONAME alone.
    if own_name := name_of(first) if first.format == "pe" else first.soname:
        present.setdefault(own_name, first)
    waiting: deque[tuple[Library, ...]] = deque([(first,)])
    opening = []
    while waiting:
        chain = waiting.popleft()
        needer, folders = chain[0], places.search_path(chain, entry.earlier)
        opening.append((needer, folders))
        for name in needer.needed:
            found = present.get(name) or places.find(name, needer, folders)
            if found is None and name not in load.outside and name not in outside_before:
                load.misses += _missed(name, needer, folders, entry, places, "link")
            # Whatever becomes of it, what lies beyond it is still worth a look.
            if not (found := found or places.anywhere(name, needer)):
                load.outside.add(name)
                continue
            present[name] = found
            if all(found is not file for file in load.files):
                load.files.append(found)
                if isinstance(found, Library):
                    present.setdefault(found.soname or name, found)
                    waiting.append((found, *chain))
    load.by_name = present
    for needer, folders in opening:
        for name in sorted(needer.opened_names - {*present, *load.outside, *outside_before}):
            if name != needer.name and not places.find(name, needer, folders):
                load.misses += _missed(name, needer, folders, entry, places, "dlopen")
    return load


def _missed(
    name: str,
    needer: Library,
    folders: list[str],
    entry: Entry,
    places: Places,
    by: Literal["link", "dlopen"],
) -> Iterator[Miss]:
    """Nothing, if the name will be found after all."""
    earlier, has_torch = entry.earlier, "torch" in entry.earlier.modules
    if is_driver(name) or places.is_on_every_system(name, needer):
        return
    if needer.path not in places.own and (by == "dlopen" or has_torch or not earlier.is_whole):
        return  # a dependency's own import may have loaded it
    found, expected = places.anywhere(name, needer), places.expected_folders(name)
    misnamed = None if found or expected or by == "dlopen" else places.with_soname(name)
    file = found or misnamed
    folder = places.folder_of(file) if file else None
    names = [name, *([misnamed.name] if misnamed else [])]
    is_asked_for = any(earlier.has_asked_for(each, folder) for each in names)
    if is_asked_for and (file or expected or by == "dlopen"):
        return
    if comes_with_torch(name) and (found or not places.facts.installation):
        may_have_torch = earlier.has_strangers or not earlier.is_whole
        supplied = places.supplied_as(name)
        is_torchs = is_torch(name) or (supplied is not None and supplied.through == "torch")
        if has_torch or (may_have_torch and is_torchs):
            return
    is_sure = by == "link" and earlier.names.isdisjoint(names) and not earlier.is_open_ended
    if is_asked_for or (not earlier.is_whole and places.is_reached_by_another(name, needer)):
        is_sure = False
    is_alone = earlier.is_whole and not earlier.has_strangers
    if file:
        may_add_folder = needer.format == "pe" and places.facts.python_files
        is_own = file.path in places.own and (earlier.is_whole or not may_add_folder)
        yield Miss(needer, name, folder, by, is_sure and (is_own or is_alone), misnamed)
    elif expected:
        if unreached := [place for place in expected if place not in folders]:
            is_sure = is_sure and is_alone and unreached[0] == expected[0]
            yield Miss(needer, name, unreached[0], by, is_sure)
    elif by == "link" and places.facts.installation:
        yield Miss(needer, name, None, by, is_sure or (earlier.is_whole and not is_asked_for))
    elif by == "link":
        yield from _from_nowhere(Miss(needer, name, None, by, is_sure), folders, entry, places)


def _from_nowhere(miss: Miss, folders: list[str], entry: Entry, places: Places) -> Iterator[Miss]:
    """The wheel lacks it. A dependency's copy is found only on a search path, or once loaded."""
    name, earlier, distribution = miss.name, entry.earlier, places.facts.distribution
    if not distribution or not any(miss.needer.suits(each) for each in distribution.platforms):
        return
    leads_out = any(map(places.is_of_another_package, folders))
    may_be_loaded = earlier.has_strangers or not miss.is_sure or not earlier.is_whole
    if leads_out or may_be_loaded:
        requirements = distribution.requirements
        asked = requirements.required if entry.reach == Reach.CERTAIN else requirements.all
        has_torch = requirements.torch or any(map(is_torch, miss.needer.needed))
        if is_shipped_by(name, asked) or (has_torch and comes_with_torch(name)):
            return
        # A dependency was asked to load its own library, and that comes with all that it needs.
        others = (other for other in miss.needer.needed if not is_toolkit(other))
        asked_ones = [r for r in asked if any(is_provided(m, [r.name]) for m in earlier.loaders)]
        if any(is_shipped_by(other, asked_ones) for other in others):
            return
    may_be_brought = (leads_out or may_be_loaded) and not are_all_known(places.dependencies)
    # Many machines have CUDA or ROCm installed for the whole system.
    may_be_there = may_be_brought or is_toolkit(name) or is_rocm(name)
    is_sought = not earlier.is_whole and earlier.has_asked_for(name, None)
    yield replace(miss, is_sure=miss.is_sure and not may_be_there, is_sought=is_sought)
