"""A Python environment that need not be wheelmill's own, and what is installed in it."""

import json
import os
import posixpath
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelmill._advice.machine import Torch
from wheelmill._base.errors import InputError, WheelmillError
from wheelmill._base.files import PAYLOADS, AnyPath
from wheelmill._base.process import Process, excerpt, spawn
from wheelmill._doctor.package import Package
from wheelmill._targets.libraries import is_torch
from wheelmill._wheel.facts import Library, parents_of
from wheelmill._wheel.readers.installation import read_tables, search_folders
from wheelmill._wheel.readers.members import printable

OLDEST_PYTHON = "3.9"
_INTERPRETERS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
_SITE = re.compile(r"^.*/(?:site|dist)-packages/")


class Reply(NamedTuple):
    answer: Any  # None if the process ended before it gave one
    status: int
    output: str


def ask(
    python: Path,
    request: Mapping[str, object],
    variables: Mapping[str, str] | None = None,
    on_start: Callable[[Process], None] = lambda process: None,
) -> Reply:
    """The output goes to a file, since a pipe stays open in whatever a package leaves running."""
    with TemporaryDirectory(prefix="wheelmill-") as folder:
        exchange, log = Path(folder, "exchange.json"), Path(folder, "output")
        exchange.write_text(json.dumps(request), encoding="utf-8")
        command = [python, PAYLOADS / "ask_environment.py", exchange]
        with (
            log.open("wb") as output,
            spawn(command, what=f"Asking {python}", env=variables, stdout=output) as process,
        ):
            on_start(process)
            status = process.wait()
        answer = json.loads(exchange.read_bytes()).get("answer")
        return Reply(answer, status, log.read_text(encoding="utf-8", errors="replace"))


class Environment:
    def __init__(self, python: Path) -> None:
        self.python = python
        facts, _, output = ask(python, {"ask": "describe"})
        if not facts:
            message = (
                f"{python} does not run as a Python of {OLDEST_PYTHON} or later. Name another "
                f"environment with --env.\n{excerpt(output.splitlines())}"
            )
            raise InputError("wrong-file", message.strip())
        self.prefix, self.site = Path(facts["prefix"]), Path(facts["site"])
        self.version, self.is_free_threaded = Version(facts["python"]), facts["is_free_threaded"]
        folders = (Path(folder).resolve() for folder in facts["path"] if folder)
        self.sites = [folder for folder in dict.fromkeys(folders) if folder.is_dir()]
        self._tables: dict[Path, Library | None] = {}

    @cached_property
    def packages(self) -> dict[str, Package]:
        """By canonical name. Of two with one name, Python imports the first."""
        found: dict[str, Package] = {}
        for distribution in metadata.distributions(path=list(map(str, self.sites))):
            if package := Package.of(distribution):
                found.setdefault(package.key, package)
        unlisted = [package for package in found.values() if package.is_unlisted]
        if modules := [module for package in unlisted for module in package.stated_modules]:
            places = ask(self.python, {"ask": "locate", "modules": modules}).answer or {}
            for package in unlisted:
                package.list_files(Path(p) for m in package.stated_modules if (p := places.get(m)))
        for package in found.values():
            inner = (site for site in self.sites if package.root in site.parents)
            package.inner_sites = [site.relative_to(package.root).as_posix() for site in inner]
        return dict(sorted(found.items()))

    @cached_property
    def gpu_packages(self) -> list[Package]:
        """torch comes first, as the others may fail through it."""
        found = (package for package in self.packages.values() if package.is_for_gpu)
        return sorted(found, key=lambda package: package.key != "torch")

    @cached_property
    def torch(self) -> Torch | None:
        return Torch.installed(self.sites)

    @cached_property
    def owners(self) -> Mapping[str, list[Package]]:
        """By each file's path from site-packages."""
        owners = defaultdict(list)
        for package in self.packages.values():
            for path in package.files:
                owners[path].append(package)
        return dict(owners)

    def relative(self, path: str) -> str:
        """From site-packages, also for a path in an error that was copied on another machine."""
        text = posixpath.normpath(path.replace("\\", "/"))
        if not _SITE.match(text):
            roots = sorted({p.root.as_posix() for p in self.packages.values()}, reverse=True)
            text = next((text[len(r) + 1 :] for r in roots if text.startswith(f"{r}/")), text)
        return _SITE.sub("", text)

    def owner_of(self, path: str) -> Package | None:
        owners = self.owners.get(self.relative(path), [])
        return max(owners, key=lambda package: package.is_for_gpu, default=None)

    def owners_of_module(self, module: str) -> list[Package]:
        """Of the module, or of the nearest package around it that is installed."""
        for name in (module, *reversed(parents_of(module))):
            pattern = re.compile(re.escape(name.replace(".", "/")) + r"(/|\.py$|\..*(so|pyd)$)")
            packages = self.packages.values()
            if owners := [
                p for p in packages if any(map(pattern.match, map(p.from_site, p.files)))
            ]:
                return owners
        return []

    def copies_of(self, name: str) -> list[Path]:
        """The installed libraries of that file name."""
        return [path for path in self._libraries_by_name.get(name, ()) if path.is_file()]

    @cached_property
    def _libraries_by_name(self) -> Mapping[str, list[Path]]:
        found = defaultdict(list)
        for package in self.packages.values():
            for path in package.libraries:
                found[posixpath.basename(path)].append(package.root / path)
        return found

    def has_library(self, name: str) -> bool:
        return bool(self.copies_of(name)) or self.is_on_search_path(name)

    def is_on_search_path(self, name: str) -> bool:
        return any(Path(folder, name).is_file() for folder in self.search_folders)

    @cached_property
    def search_folders(self) -> list[str]:
        return search_folders(self.prefix)

    def tables_of(self, path: Path) -> Library | None:
        if path not in self._tables:
            self._tables[path] = read_tables(path)
        return self._tables[path]

    @cached_property
    def torch_exports(self) -> frozenset[str]:
        """Empty where they cannot be read."""
        torch = self.packages.get("torch")
        paths = [torch.root / p for p in torch.libraries if is_torch(Path(p).name)] if torch else []
        return frozenset().union(*(lib.exports for lib in map(self.tables_of, paths) if lib))

    def requirements_of(self, package: Package, extras: Iterable[str] = ()) -> list[Requirement]:
        """Those that hold for this Python."""
        markers = {
            "python_version": f"{self.version.major}.{self.version.minor}",
            "python_full_version": str(self.version),
        }
        found = []
        for each in package.requirements:
            with suppress(UndefinedComparison, UndefinedEnvironmentName, InvalidVersion):
                cases = (markers | {"extra": extra} for extra in ("", *extras))
                if not each.marker or any(map(each.marker.evaluate, cases)):
                    found.append(each)
        return found

    def all_requirements_of(self, package: Package) -> list[tuple[Package, Requirement]]:
        """Each with the package that asks for it, the nearest first."""
        waiting, found = [(package, frozenset[str]())], []
        for asker, extras in waiting:
            for requirement in self.requirements_of(asker, extras):
                found.append((asker, requirement))
                other = self.installed_for(requirement)
                if other and (other, frozenset(requirement.extras)) not in waiting:
                    waiting.append((other, frozenset(requirement.extras)))
        return found

    def installed_for(self, requirement: Requirement) -> Package | None:
        return self.packages.get(canonicalize_name(requirement.name))

    def meets(self, requirement: Requirement) -> bool:
        found = self.installed_for(requirement)
        return bool(found and requirement.specifier.contains(found.version, prereleases=True))

    def dependents_of(self, package: Package) -> list[Package]:
        """Those that ask for it, themselves or through an extra that one of them takes."""
        return [asker for asker, each in self._demands if self.installed_for(each) is package]

    @cached_property
    def _demands(self) -> list[tuple[Package, Requirement]]:
        found = [(p, each) for p in self.packages.values() for each in self.requirements_of(p)]
        for asker, each in list(found):
            if each.extras and (other := self.installed_for(each)):
                found += [(asker, more) for more in self.requirements_of(other, each.extras)]
        return found


def environment_at(place: Path) -> Environment:
    """From its folder, its Python, or a folder inside it."""
    place = place.expanduser().absolute()
    if place.is_file() and os.access(place, os.X_OK):
        return Environment(place)
    python = _python_in(place) or _python_in(place / ".venv")
    if not python and place.name in ("bin", "Scripts", "site-packages"):
        python = python_around(place)
    if not python:
        message = (
            f"{printable(str(place))} is no Python environment. Name the folder that holds "
            "bin/python or Scripts\\python.exe, or that program itself."
        )
        raise InputError("wrong-file", message)
    return Environment(python)


def python_around(path: Path) -> Path | None:
    """Of the virtual or conda environment that a path lies in."""
    for folder in path.absolute().parents:
        if is_environment(folder):
            return _python_in(folder)
    return None


def is_environment(folder: AnyPath) -> bool:
    return any(os.path.lexists(Path(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def active_environment(suits: Callable[[Environment], object], or_own: bool = False) -> Environment:
    """The one that the shell has activated, or else the first of the usual ones that suits."""
    own = Path(sys.executable)
    if activated := next(filter(None, map(_python_in, _activated_folders())), None):
        pythons = [activated, *[own] * or_own]
    elif _is_a_tools(Path(sys.prefix)):
        pythons = [*_usual_pythons(), own]
    else:
        pythons = [own, *_usual_pythons()]
    found: list[Environment] = []
    for python in dict.fromkeys(pythons):
        try:
            found.append(Environment(python))
        except WheelmillError:
            if python in (activated, own):
                raise
            continue
        if len(pythons) == 1 or suits(found[-1]):
            return found[-1]
    return found[0]


def _is_a_tools(prefix: Path) -> bool:
    """Made by pipx or uv for one program. uvx keeps its own two folders down in its cache."""
    marks = ("pipx_metadata.json", "uv-receipt.toml", "../../CACHEDIR.TAG")
    return any(os.path.lexists(prefix / mark) for mark in marks)


def _activated_folders() -> Iterator[Path]:
    # conda activates its base in every shell, so that one counts only by its place on PATH.
    is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    for name in ("VIRTUAL_ENV", *["CONDA_PREFIX"] * (not is_base)):
        if folder := os.environ.get(name):
            yield Path(folder)


def _usual_pythons() -> Iterator[Path]:
    """That of a project's .venv, and the one that the user gets by typing python."""
    here = Path.cwd()
    projects = (_python_in(folder / ".venv") for folder in (here, *here.parents))
    if python := next(filter(None, projects), None):
        yield python
    own = Path(sys.executable).parent
    folders = (Path(folder) for folder in os.get_exec_path())
    others = os.pathsep.join(str(f) for f in folders if f != own and not _is_a_tools(f.parent))
    if typed := shutil.which("python", path=others) or shutil.which("python3", path=others):
        yield Path(typed).absolute()


def _python_in(folder: Path) -> Path | None:
    return next((folder / name for name in _INTERPRETERS if (folder / name).is_file()), None)
