"""Where each library lies once the wheel is installed, and where the loader looks."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from wheelmill._loader.nvidia_wheels import Supplied, supplied_by
from wheelmill._targets.libraries import is_toolkit, is_torch
from wheelmill._wheel.facts import Facts, Library, Unread, installed_path

_SOME_SITE = "/environment/lib/python/site-packages"
_OUTSIDE_SITE = re.compile(r"^[^/]+\.data/(data|scripts)/")
_FROM_SITE = {"data": "../../../", "scripts": "../../../bin/"}


class Places:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        around = facts.surroundings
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
        if self.facts.surroundings:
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
