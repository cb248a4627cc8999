"""What the page for people shows of a catalog."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple
from urllib.parse import quote

from packaging.tags import Tag
from packaging.version import Version

from wheelmill._advice.diagnosis import PYPI_TORCHES, torch_to_install_first
from wheelmill._base.units import format_size
from wheelmill._index.advice import install_commands
from wheelmill._index.catalog import Catalog, by_index
from wheelmill._index.chooser import Choices, answers, pythons_served, serves_torch, torch_choices
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import FUTURE_GPU, GPU_MODELS, Arch
from wheelmill._targets.platform import ANY_PLATFORM, LINUX_AARCH64, LINUX_X86_64, WINDOWS, Platform
from wheelmill._targets.toolkits import driver_for_cubins

# Where the site's address is not known, the page's script puts its own in place of this.
_UNKNOWN_SITE = "ADDRESS_OF_THIS_PAGE/"
_NAMES_IN_A_TITLE = 3
_TESTED = {"gpu": "Run on a GPU", "imported": "Imported", "inspected": "Inspected"}
_TITLES = {
    LINUX_X86_64: "Linux x86-64",
    LINUX_AARCH64: "Linux Arm64",
    WINDOWS: "Windows x86-64",
    ANY_PLATFORM: "Any platform",
}


class _Column(NamedTuple):
    gpu: Arch
    capability: Arch | None
    short_name: str
    name: str


_COLUMNS = [_Column(model.arch, model.arch, model.names[0], model.name) for model in GPU_MODELS]
_COLUMNS.append(_Column(FUTURE_GPU, None, "Later GPUs", "A later GPU"))


def front_page_context(catalog: Catalog) -> dict[str, object]:
    site, names = catalog.url or _UNKNOWN_SITE, catalog.names
    current = {name: sorted(catalog.current(name), key=_order) for name in names}
    copies = {name: catalog.current_auto(name) for name in names}
    entries = [entry for name in names for entry in current[name]]
    return {
        "title": ", ".join(names) if len(names) <= _NAMES_IN_A_TITLE else f"{len(names)} packages",
        "site": site,
        "unknown_site": None if catalog.url else _UNKNOWN_SITE,
        "packages": [_package(catalog, name, current[name], copies[name], site) for name in names],
        "gpus": _COLUMNS,
        "first_gpu": max(_COLUMNS, key=lambda column: _popularity(column, entries)).gpu,
        "forms": {name: _form(current[name], copies[name]) for name in names},
        "has_auto": any(copies.values()),
        "has_default": any(entry.wheel.index_name == "default" for entry in entries),
    }


def _form(entries: Sequence[Entry], copies: Sequence[AutoEntry]) -> dict[str, object]:
    """Each question's values with their titles, and the answers."""
    choices = Choices.of(entries)
    has_macos = any(platform.system == "macos" for platform in choices.platform)
    titles = _TITLES | {ANY_PLATFORM: "Other" if has_macos else "macOS or other"}
    options = {
        "torch": [(torch or "",) * 2 for torch in choices.torch],
        "python": [(python or "",) * 2 for python in choices.python],
        "platform": [(str(p), titles.get(p, str(p))) for p in choices.platform],
        "cuda": [(str(cuda or ""),) * 2 for cuda in choices.cuda],
    }
    pins_cuda = any(copy.wheel.label.cuda for copy in copies)
    return {
        "options": options,
        "pinsCuda": pins_cuda,
        "usualCuda": {torch: _usual_cuda(entries, torch) for torch in choices.torch if torch},
        **answers(entries, copies, choices),
    }


def _usual_cuda(entries: Sequence[Entry], torch: str) -> str | None:
    """The oldest that has wheels for this torch as PyPI builds it, or else for any build of it."""
    profiles = (
        entry.profile for entry in entries if torch_choices(entry) and serves_torch(entry, torch)
    )
    cudas = [(bool(torch_to_install_first(p)), p.cuda) for p in profiles if p.cuda]
    return str(min(cudas)[1]) if cudas else None


def _package(
    catalog: Catalog, name: str, entries: Sequence[Entry], copies: Sequence[AutoEntry], site: str
) -> dict[str, object]:
    versions = sorted({copy.wheel.version for copy in copies}, reverse=True)
    choices = Choices.of(entries)
    return {
        "name": name,
        "version": entries[0].wheel.release if entries else None,
        "summary": entries[0].summary if entries else "",
        "autos": [
            _auto([copy for copy in copies if copy.wheel.version == version], entries, site)
            for version in versions
        ],
        "wheels": [_wheel(entry, choices, site) for entry in entries],
        "columns": [column for column in _COLUMNS if _popularity(column, entries)],
        "releases": [
            _release(catalog, name, *release) for release in catalog.releases(name).items()
        ],
    }


def _auto(copies: Sequence[AutoEntry], entries: Sequence[Entry], site: str) -> dict[str, object]:
    """The one command, for the copies of one version."""
    first = min(copies, key=lambda c: (c.is_pure, bool(c.properties), c.profile.oldest_driver or 0))
    commands = install_commands(first, site)
    if all(copy.properties for copy in copies):
        del commands["pip"]
    label = first.wheel.label
    # Its name has lost the toolkit's minor version, which the address of torch's index needs.
    source = next((entry for entry in entries if entry.file == first.source), first)
    torch = " or ".join(torch_choices(source)) or label.torch
    needs = (torch and f"torch {torch}", label.cuda and f"CUDA {label.cuda}")
    return {
        "pin": f"{first.wheel.name}=={first.wheel.version}",
        "commands": commands,
        "chooses": any(copy.properties for copy in copies),
        "is_pure": first.is_pure,
        "is_for": " and ".join(need for need in needs if need),
        "torch_first": torch_to_install_first(source.profile),
        "old_driver_pin": _old_driver_pin(first),
    }


def _release(
    catalog: Catalog, name: str, version: Version, entries: Sequence[Entry]
) -> dict[str, object]:
    copies = (c for c in catalog.auto if (c.wheel.name, c.wheel.release) == (name, version))
    indexes = by_index([*copies, *sorted(entries, key=_order)])
    is_yanked = {index: all(e.yanked is not None for e in indexes[index]) for index in indexes}
    reasons = sorted({entry.yanked for entry in entries if entry.yanked is not None})
    return {"version": version, "variants": is_yanked, "yanked": reasons}


def _wheel(entry: Entry, choices: Choices, site: str) -> dict[str, object]:
    profile, passed = entry.profile, entry.trials
    level = next((level for level in _TESTED if any(t.level == level for t in passed)), None)
    tags = (tag for tag in entry.wheel.tags if tag.interpreter not in ("py2", "py3"))
    pythons = set(map(_python_title, tags))
    titles = [_TITLES.get(platform, str(platform)) for platform in entry.wheel.platforms]
    torches = (torch for torch in choices.torch if torch and serves_torch(entry, torch))
    needs = (
        profile.python and f"Python {profile.python}",
        profile.needs_torch and f"torch {profile.torch[0].specifier}".strip(),
        profile.oldest_glibc and f"glibc {profile.oldest_glibc}",
    )
    return {
        "entry": entry,
        "href": entry.url or quote(entry.path),
        "platform": ", ".join([*titles, *sorted(pythons)]),
        "torch": " ".join(torches) if torch_choices(entry) else "",
        "pythons": " ".join(pythons_served(entry, choices)),
        "size": format_size(entry.size),
        "driver": profile.oldest_driver,
        "gpus": _served(entry),
        "level": level or "none",
        "tested": _TESTED[level] if level else "No record",
        "tested_on": "; ".join(trial.on for trial in passed if trial.level == level and trial.on),
        "needs": [need for need in needs if need],
        "torch_first": torch_to_install_first(profile),
        "old_driver_pin": _old_driver_pin(entry),
        "commands": install_commands(entry, site),
        "is_labelled": bool(entry.wheel.version.local),
    }


def _python_title(tag: Tag) -> str:
    if tag.abi == "abi3":
        return f"{tag.interpreter}+"
    return tag.abi if tag.abi == f"{tag.interpreter}t" else tag.interpreter


def _old_driver_pin(entry: Entry) -> tuple[int, str | None] | None:
    """The page does not know the driver, so it says below which one PyPI's latest torch fails."""
    profile, (latest, earlier, *_) = entry.profile, PYPI_TORCHES
    driver = driver_for_cubins(latest.cuda)
    is_for_linux = any(platform.is_linux for platform in profile.platforms)
    if entry.is_for_cpu or entry.other_gpus:
        return None
    if not profile.needs_torch or not (is_for_linux or ANY_PLATFORM in profile.platforms):
        return None
    if (profile.oldest_driver or 0) >= driver or not latest.suits(replace(profile, linked_cuda=())):
        return None
    return driver, earlier.pin if earlier.suits(profile) else None


def _served(entry: Entry) -> dict[str, dict[str, object]]:
    supports = {str(column.gpu): entry.profile.support(column.gpu) for column in _COLUMNS}
    return {gpu: asdict(support) for gpu, support in supports.items() if support.level != "none"}


def _popularity(column: _Column, entries: Sequence[Entry]) -> int:
    return sum(str(column.gpu) in _served(entry) for entry in entries)


def _rank(platform: Platform) -> tuple[int, str]:
    return ([*_TITLES, platform].index(platform), str(platform))


def _order(entry: Entry) -> tuple[object, ...]:
    wheel, cuda = entry.wheel, entry.profile.cuda or Cuda(0)
    # The all-GPU wheel, then the groups from the oldest GPU on.
    names = (wheel.label.without_torch, wheel.index_name)
    index = [re.sub(r"\d+", lambda number: number[0].zfill(9), name) for name in names]
    return (not wheel.version.local, _rank(wheel.platforms[0]), cuda, index, entry.file)
