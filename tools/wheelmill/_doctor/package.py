"""An installed distribution: its files, its modules, where it came from, and its use of GPUs."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._base.errors import InputError
from wheelmill._profile.profile import COMPILER_PACKAGES
from wheelmill._targets.libraries import is_driver, is_toolkit, is_torch
from wheelmill._wheel.facts import Facts, Library, is_sample, module_name, parents_of
from wheelmill._wheel.read import read_listed, with_installation
from wheelmill._wheel.readers.content import LIBRARY_NAME, glance_at
from wheelmill._wheel.readers.distribution import parse_manifest
from wheelmill._wheel.readers.members import CorruptError

_GPU_WORD = re.compile(r"(^|-)(gpu|cuda\d*x?|cu\d+)(-|$)")
_DEVICE_FILES = (".cubin", ".ptx", ".fatbin")


@dataclass(eq=False)
class Package:
    name: str
    version: Version
    root: Path  # site-packages, or the source folder of an editable install
    files: dict[str, tuple[str, str]]  # the hash and size of each, or empty texts
    requirements: list[Requirement]
    distribution: metadata.Distribution
    inner_sites: Sequence[str] = ()  # folders below `root` that are on Python's path too
    _glances: dict[str, tuple[bool, Sequence[str]]] = field(default_factory=dict)

    @classmethod
    def of(cls, distribution: metadata.Distribution) -> Self | None:
        """None for what a broken uninstall leaves, which installers pass over too."""
        try:
            headers = distribution.metadata
            name, version = headers["Name"], Version(headers["Version"])
            canonicalize_name(name, validate=True)
            listed = parse_manifest((distribution.read_text("RECORD") or "").encode())
        except (OSError, ValueError, TypeError, KeyError, CorruptError):
            return None
        # Scripts and data lie outside site-packages.
        files = {p: row for p, row in listed.items() if not re.match(r"/|\w:|(.*/)?\.\./", p)}
        requirements = []
        for text in headers.get_all("Requires-Dist") or distribution.requires or ():
            with suppress(InvalidRequirement):
                requirements.append(Requirement(text))
        root = Path(str(distribution.locate_file("")))
        return cls(name, version, root, files, requirements, distribution)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def key(self) -> str:
        return canonicalize_name(self.name)

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Its direct_url.json, which is empty for a package from an index."""
        with suppress(ValueError):
            found = json.loads(self.distribution.read_text("direct_url.json") or "")
            if isinstance(found, dict) and isinstance(found.get("url"), str):
                return found
        return {}

    @property
    def is_editable(self) -> bool:
        return bool(self.origin.get("dir_info", {}).get("editable"))

    @property
    def is_unlisted(self) -> bool:
        """Its installer did not list its real files."""
        return not self.files or (
            self.is_editable and not any(map(LIBRARY_NAME.search, self.files))
        )

    @property
    def is_built_from_source(self) -> bool:
        """No index of published wheels takes the bare Linux tag that a local build gets."""
        if self.origin:
            return not self.origin["url"].endswith(".whl")
        return "-linux_" in (self.distribution.read_text("WHEEL") or "")

    @property
    def installer(self) -> str:
        return (self.distribution.read_text("INSTALLER") or "").strip()

    @property
    def stated_modules(self) -> list[str]:
        names = (self.distribution.read_text("top_level.txt") or "").split()
        return [name for name in names or [self.key.replace("-", "_")] if name.isidentifier()]

    def list_files(self, places: Iterable[Path]) -> None:
        """Take the files of its modules from where Python finds them."""
        if not (places := [place.resolve() for place in places]):
            return
        self.root = places[0].parent
        beside = (place for place in places if place.parent == self.root)
        paths = (path for place in beside for path in (place, *place.rglob("*")) if path.is_file())
        self.files = {path.relative_to(self.root).as_posix(): ("", "") for path in paths}

    @cached_property
    def libraries(self) -> list[str]:
        return [path for path in self.files if LIBRARY_NAME.search(path) and not is_sample(path)]

    def libraries_among(self, paths: Iterable[str]) -> list[str]:
        """An installer may have linked its files from a cache."""
        real = set(map(os.path.realpath, paths))
        return [path for path in self.libraries if os.path.realpath(self.root / path) in real]

    def module_of(self, path: str) -> str | None:
        return module_name(self.from_site(path))

    def from_site(self, path: str) -> str:
        return min(
            (path.removeprefix(f"{site}/") for site in self.inner_sites), key=len, default=path
        )

    @cached_property
    def modules(self) -> list[str]:
        """What its users import: the outermost that are named like it, and then compiled ones."""
        sources = (path for path in self.files if path.endswith(".py") and not is_sample(path))
        named = {name for path in sources if (name := self.module_of(path))}
        compiled = (path for path in self.libraries if re.search(r"\.(cp\w+-|abi3|pyd$)", path))
        named |= {name for path in compiled if (name := self.module_of(path))}
        outermost = sorted(name for name in named if named.isdisjoint(parents_of(name)))
        outermost = [name for name in outermost if not name.startswith("__editable__")]
        spelled = {name: canonicalize_name(name) for name in outermost}
        exact = [name for name in outermost if spelled[name] == self.key]
        alike = [name for name in outermost if f"-{spelled[name]}-" in f"-{self.key}-"]
        owners = {name for path in self.libraries for name in _modules_around(self.from_site(path))}
        with_code = [name for name in outermost if name in owners]
        main = exact or alike or (outermost if len(outermost) == 1 else [])
        packages_first = sorted(with_code, key=lambda name: name not in self._packages)
        return list(dict.fromkeys([*main, *packages_first])) or sorted(
            self._packages & {*outermost}
        )

    @cached_property
    def _packages(self) -> set[str]:
        return {self.module_of(path) or "" for path in self.files if path.endswith("/__init__.py")}

    @cached_property
    def is_nvidias(self) -> bool:
        """It holds NVIDIA's libraries or tools, and nothing that users import."""
        folders = {path.partition("/")[0] for path in self.files if not is_sample(path)}
        is_in_their_folder = all(f == "nvidia" or f.endswith("-info") for f in folders)
        has_code = any(p.endswith(".py") and size != "0" for p, (_, size) in self.files.items())
        return self.key.startswith("nvidia-") and is_in_their_folder and not has_code

    @property
    def is_too_large(self) -> bool:
        """To be read. torch lists its GPUs, and NVIDIA's libraries choose theirs as they run."""
        return self.key == "torch" or self.is_nvidias

    @cached_property
    def is_for_gpu(self) -> bool:
        if self.key == "torch":
            return True
        if self.is_nvidias or not (self.libraries or self.modules):
            return False
        always = (r for r in self.requirements if "extra" not in str(r.marker))
        required = {canonicalize_name(requirement.name) for requirement in always}
        if any(map(COMPILER_PACKAGES.fullmatch, (self.key, *required))):
            return True
        if self.libraries and any(map(_GPU_WORD.search, (self.key, *required))):
            return True
        endings = (*_DEVICE_FILES, *[".cu"] * ("torch" in required))
        if any(path.endswith(endings) and not is_sample(path) for path in self.files):
            return True
        return any(map(self._is_gpu_library, self.libraries))

    def _is_gpu_library(self, path: str) -> bool:
        has_code, needs = self._glance(path)
        return has_code or any(is_torch(n) or is_toolkit(n) or is_driver(n) for n in needs)

    def needs_of(self, path: str) -> Sequence[str]:
        return self._glance(path)[1]

    def needers_of(self, name: str) -> list[str]:
        return [path for path in self.libraries if name in self.needs_of(path)]

    @property
    def links_torch(self) -> bool:
        return any(is_torch(name) for path in self.libraries for name in self.needs_of(path))

    def _glance(self, path: str) -> tuple[bool, Sequence[str]]:
        if path not in self._glances:
            self._glances[path] = glance_at(self.root / path)
        return self._glances[path]

    @cached_property
    def facts(self) -> Facts:
        facts = read_listed(str(self), self.root, self.files)
        self._glances |= {each.path: (bool(each.fatbins), each.needed) for each in facts.libraries}
        return facts

    @cached_property
    def families(self) -> dict[str, list[Library]]:
        found = defaultdict(list)
        for library in self.facts.libraries:
            if library.role == "shared" and not is_sample(library.path):
                found[family_of(library.path)].append(library)
        return dict(found)

    @cached_property
    def main_family(self) -> str | None:
        """That with the most device code. Others are often for what a user may add."""
        with suppress(InputError):
            sizes = {lib.path: sum(i.size for i in lib.images) for lib in self.facts.libraries}
            if any(sizes.values()):
                return family_of(max(sizes, key=sizes.__getitem__))
        return None

    def absent_libraries(self, library: Library, is_elsewhere: Callable[[str], bool]) -> list[str]:
        """Those of NVIDIA that one of its own needs, and that nothing has."""
        own = {path.rpartition("/")[2] for path in self.libraries}
        folders = library.search_path((self.root / library.path).parent.as_posix())
        return [
            name
            for name in (library.needed if library.format == "elf" else ())
            if is_toolkit(name) and name not in own and not is_elsewhere(name)
            if not any(Path(folder, name).is_file() for folder in folders)
        ]

    def facts_in(self, sites: Sequence[Path]) -> Facts:
        """With the libraries around it."""
        return with_installation(self.facts, [self.root, *sites])


def family_of(path: str) -> str:
    """Equal for libraries among which a package chooses one, by a version or a GPU."""
    return re.sub(r"\d+", "", path)


def _modules_around(path: str) -> list[str]:
    name = module_name(path) or path.rpartition("/")[0].replace("/", ".")
    return [*parents_of(name), name]
