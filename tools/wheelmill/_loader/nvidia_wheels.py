"""Which of NVIDIA's libraries a list of requirements installs, where, and how old they may be.

tools/dev/nvidia_table writes nvidia_wheels.json from the published wheels.
Each package has a row, which leaves out what is empty:

    releases    the oldest first
    yanked      those that only an exact pin installs
    requires    {package: {"[extras]specifier; the extras that ask for it": SPANS}}, on Linux
    libraries   {file name: {folders: {folder: SPANS}, read: SPANS, added: {release: symbols}}}

Lists are parted by spaces. SPANS lists releases, and `A..B` stands for those from A to B. `read`
has the releases whose symbols were read; `added` gives a symbol under the first of them to have it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from packaging.ranges import VersionRange
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._targets.libraries import is_toolkit, stem

# Their pins hold as a set, so each release is followed alone. Doing so for all would take seconds.
_PINNING = ("torch", "cuda-toolkit")
_METAPACKAGES, _IN_THE_TABLE = ("cuda-toolkit", "tensorrt"), ("nvidia-", "cuda-toolkit")


@dataclass(frozen=True)
class Dependency:
    requirement: Requirement
    extras: frozenset[str]  # any of which asks for it; none if it is always required


class Row:
    """Each part is parsed when it is first used."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._stored = stored
        self._requires: dict[str, dict[str, str]] = stored.get("requires", {})
        self._libraries: dict[str, dict[str, Any]] = stored.get("libraries", {})
        self.required_names = tuple(self._requires)
        self.library_names = tuple(self._libraries)

    @cached_property
    def releases(self) -> tuple[Version, ...]:
        return tuple(map(Version, self._stored["releases"].split()))

    @cached_property
    def yanked(self) -> frozenset[Version]:
        return frozenset(map(Version, self._stored.get("yanked", "").split()))

    @cached_property
    def dependencies(self) -> dict[Version, list[Dependency]]:
        found: dict[Version, list[Dependency]] = {release: [] for release in self.releases}
        for name, cases in self._requires.items():
            for terms, spans in cases.items():
                asked, _, extras = terms.partition(";")
                dependency = Dependency(Requirement(name + asked), frozenset(extras.split()))
                for release in self._expand(spans):
                    found[release].append(dependency)
        return found

    def places(self, library: str) -> Iterator[tuple[Version, str]]:
        """Each release that has the library, with its folder."""
        for folder, spans in self._libraries[library]["folders"].items():
            yield from ((release, folder) for release in self._expand(spans))

    def symbols_missing_from(self, library: str, release: Version) -> dict[str, Version]:
        """Each with the first read release that has it."""
        stored = self._libraries.get(library, {})
        # A release that was not read is only known to lack what the next one that was read lacks.
        witness = next((r for r in self._expand(stored.get("read", "")) if r >= release), None)
        missing: dict[str, Version] = {}
        for text, symbols in stored.get("added", {}).items():
            if witness and (since := Version(text)) > witness:
                missing |= dict.fromkeys(symbols.split(), since)
        return missing

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {text: position for position, text in enumerate(self._stored["releases"].split())}

    def _expand(self, spans: str) -> Iterator[Version]:
        for span in spans.split():
            first, _, last = span.partition("..")
            yield from self.releases[self._positions[first] : self._positions[last or first] + 1]


@cache
def load_table() -> dict[str, Row]:
    stored = json.loads(Path(__file__).with_name("nvidia_wheels.json").read_bytes())
    return {package: Row(row) for package, row in stored.items()}


@dataclass(frozen=True)
class Supplied:
    name: str  # as NEEDED spells it
    package: str
    folders: tuple[str, ...]  # from site-packages, the newest allowed release's first
    oldest: Version  # of the known releases that are allowed, and that have this library
    through: str  # the direct requirement that brings it


@dataclass(frozen=True)
class _Demand:
    versions: VersionRange
    extras: frozenset[str]
    through: str


@dataclass(frozen=True)
class _Install:
    """One way to meet the requirements: what it asks of each package."""

    demands: dict[str, _Demand]
    has_conflict: bool = False

    def adding(self, package: str, demand: _Demand) -> "_Install":
        if earlier := self.demands.get(package):
            versions = earlier.versions & demand.versions
            if versions.is_empty:
                return replace(self, has_conflict=True)
            demand = _Demand(versions, earlier.extras | demand.extras, earlier.through)
        return replace(self, demands=self.demands | {package: demand})


def supplied_by(requirements: Iterable[Requirement]) -> dict[str, Supplied]:
    """By library name: each that some allowed release brings. Markers are ignored."""
    table = load_table()
    offers: dict[str, list[Supplied]] = defaultdict(list)
    for package, releases in _installable(requirements).items():
        for name in table[package].library_names:
            for release, folder in table[package].places(name):
                if through := releases.get(release):
                    offers[name].append(Supplied(name, package, (folder,), release, through))
    return {name: _merge(offers[name]) for name in sorted(offers)}


def packages_with(name: str) -> tuple[str, ...]:
    """The packages that ship a library of this file name."""
    return tuple(package for package, row in load_table().items() if name in row.library_names)


def is_shipped_by(library: str, requirements: Sequence[Requirement]) -> bool:
    """By the table, or else by name: apache-tvm-ffi ships libtvm_ffi.so."""
    dependencies = {canonicalize_name(each.name) for each in requirements}
    name = stem(library).replace("_", "-").replace("cudart", "runtime")
    if is_toolkit(library):
        if library in supplied_by(requirements):
            return True
        if packages_with(library):
            dependencies = {d for d in dependencies if not d.startswith(_IN_THE_TABLE)}
        if any(dependency.startswith(_METAPACKAGES) for dependency in dependencies):
            return True
    for dependency in dependencies:
        core = re.sub(r"^(nvidia-(cuda-)?|lib)|-cu\d+$", "", dependency)
        is_nvidias = dependency.startswith("nvidia-")
        if f"-{name}-" in f"-{core}-" or (is_nvidias and name.startswith(core)):
            return True
    return False


def too_new(library: Supplied, symbols: Iterable[str]) -> dict[str, Version]:
    """Those that `library.oldest` is known to lack, each with the first read release to have it."""
    missing = load_table()[library.package].symbols_missing_from(library.name, library.oldest)
    return {symbol: missing[symbol] for symbol in symbols if symbol in missing}


def _merge(offers: list[Supplied]) -> Supplied:
    """Two packages may ship one name: libnccl.so.2 is in those for CUDA 12 and for 13."""
    direct = [offer for offer in offers if offer.through == offer.package]
    offers = sorted(direct or offers, key=lambda offer: offer.oldest, reverse=True)
    return replace(offers[-1], folders=tuple(dict.fromkeys(offer.folders[0] for offer in offers)))


def _installable(requirements: Iterable[Requirement]) -> dict[str, dict[Version, str]]:
    """The releases of each package that may be installed, each with the requirement behind it."""
    table = load_table()
    start = _Install({})
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        # torch==2.8.0+cu129 is another index's build, whose pins the table does not have.
        if name in table and "+" not in str(requirement.specifier):
            start = start.adding(name, _demand(requirement, through=name))
    installs = [start]
    order = TopologicalSorter({name: row.required_names for name, row in table.items()})
    for package in reversed(list(order.static_order())):
        installs = [after for install in installs for after in _follow(install, package)]
        # Where all conflict, a build from elsewhere is meant, and the direct requirement holds.
        installs = [install for install in installs if not install.has_conflict] or installs
    found: dict[str, dict[Version, str]] = defaultdict(dict)
    for package, demand in dict.fromkeys(pair for i in installs for pair in i.demands.items()):
        for release in _allowed(table[package], demand.versions):
            found[package].setdefault(release, demand.through)
    return found


def _demand(requirement: Requirement, through: str) -> _Demand:
    extras = frozenset(map(canonicalize_name, requirement.extras))
    return _Demand(requirement.specifier.to_range(), extras, through)


def _follow(install: _Install, package: str) -> Iterator[_Install]:
    """The ways to go on, once the package's own requirements are added."""
    row, demand = load_table()[package], install.demands.get(package)
    if not demand or not row.required_names:
        yield install
        return
    is_newer = demand.versions.is_disjoint(_up_to(row.releases[-1]))
    releases = _allowed(row, demand.versions)
    groups = [[release] for release in releases] if package in _PINNING else [releases]
    for group in groups:
        after = install
        for name, wanted in _needed_by_any(row, group, demand).items():
            if is_newer:  # its pins are unknown, so nothing may be held to an old one
                newest = load_table()[name].releases[-1]
                wanted = replace(wanted, versions=SpecifierSet(f">{newest}").to_range())
            after = after.adding(name, wanted)
        yield after


def _needed_by_any(row: Row, releases: Iterable[Version], demand: _Demand) -> dict[str, _Demand]:
    needed: dict[str, _Demand] = {}
    for dependency in (d for release in releases for d in row.dependencies[release]):
        if dependency.extras and not dependency.extras & demand.extras:
            continue
        name = dependency.requirement.name
        wanted = _demand(dependency.requirement, demand.through)
        if other := needed.get(name):
            versions, extras = wanted.versions | other.versions, wanted.extras | other.extras
            wanted = _Demand(versions, extras, demand.through)
        needed[name] = wanted
    return needed


def _allowed(row: Row, versions: VersionRange) -> list[Version]:
    """What an installer may choose. For a release that is not known, the next one stands in."""
    known = [release for release in row.releases if release in versions]
    usual = [release for release in known if release not in row.yanked]
    if known:
        return list(versions.filter(usual)) or known
    if versions.is_subset(_up_to(row.releases[0])):
        return []  # older than the table, and perhaps of another CUDA
    later = (r for r in row.releases if not versions.is_disjoint(_up_to(r)))
    return [next(later, row.releases[-1])]


def _up_to(last: Version) -> VersionRange:
    return SpecifierSet(f"<={last}").to_range()
