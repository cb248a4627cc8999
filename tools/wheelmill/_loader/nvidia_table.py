"""Read nvidia_wheels.json, which tools/dev/nvidia_table writes from the published wheels.

Each package has a row, which leaves out what is empty:

    releases    the oldest first
    yanked      those that only an exact pin installs
    requires    {package: {"[extras]specifier; the extras that ask for it": SPANS}}, on Linux
    libraries   {file name: {folders: {folder: SPANS}, read: SPANS, added: {release: symbols}}}

Lists are parted by spaces. SPANS lists releases, and `A..B` stands for those from A to B. `read`
has the releases whose symbols were read; `added` gives a symbol under the first of them to have it.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version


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
