"""What the front page shows."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple
from urllib.parse import quote

from packaging.version import Version

from wheelmill._base.units import format_size
from wheelmill._index.catalog import Catalog, by_index
from wheelmill._index.chooser import answers, torch_choice
from wheelmill._index.commands import install_commands
from wheelmill._index.entry import Entry
from wheelmill._index.published import Memo
from wheelmill._support.torch_fit import PYPI_TORCHES, torch_to_install_first
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import FUTURE_GPU, GPU_MODELS, Arch
from wheelmill._targets.platform import ANY_PLATFORM, LINUX_AARCH64, LINUX_X86_64, WINDOWS, Platform
from wheelmill._targets.toolkits import driver_for_cubins

# Where the site's address is not known, the page's script puts its own in place of this.
_UNKNOWN_SITE = "ADDRESS_OF_THIS_PAGE/"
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
    site = catalog.url or _UNKNOWN_SITE
    current = sorted((e for name in catalog.names for e in catalog.current(name)), key=_order)
    platforms = sorted({p for e in current for p in e.wheel.platforms} - {ANY_PLATFORM}, key=_rank)
    cudas = sorted({entry.profile.cuda for entry in current if entry.profile.cuda})
    torches = sorted(set(filter(None, map(torch_choice, current))))
    return {
        "title": ", ".join(catalog.names),
        "site": site,
        "unknown_site": None if catalog.url else _UNKNOWN_SITE,
        "packages": [_package(catalog, name, current, site) for name in catalog.names],
        "gpus": _COLUMNS,
        "first_gpu": max(_COLUMNS, key=lambda column: _popularity(column, current)).gpu,
        "cudas": cudas,
        "platforms": {platform: _TITLES.get(platform, platform) for platform in platforms},
        "torches": torches,
        "answers": answers(current, cudas, platforms, torches),
        "memo": Memo.of(catalog).model_dump(mode="json", exclude_defaults=True),
        "has_default": any(entry.wheel.index_name == "default" for entry in current),
    }


def _package(catalog: Catalog, name: str, current: Sequence[Entry], site: str) -> dict[str, object]:
    entries = [entry for entry in current if entry.wheel.name == name]
    return {
        "name": name,
        "version": entries[0].wheel.release if entries else None,
        "summary": entries[0].summary if entries else "",
        "wheels": [_wheel(entry, site) for entry in entries],
        "columns": [column for column in _COLUMNS if _popularity(column, entries)],
        "releases": [_release(*release) for release in catalog.releases(name).items()],
    }


def _release(version: Version, entries: Sequence[Entry]) -> dict[str, object]:
    indexes = by_index(sorted(entries, key=_order))
    is_yanked = {name: all(e.yanked is not None for e in indexes[name]) for name in indexes}
    reasons = sorted({entry.yanked for entry in entries if entry.yanked is not None})
    return {"version": version, "variants": is_yanked, "yanked": reasons}


def _wheel(entry: Entry, site: str) -> dict[str, object]:
    profile, passed = entry.profile, entry.trials
    level = next((level for level in _TESTED if any(t.level == level for t in passed)), None)
    tags = (tag for tag in entry.wheel.tags if tag.interpreter not in ("py2", "py3"))
    pythons = {f"{tag.interpreter}+" if tag.abi == "abi3" else tag.interpreter for tag in tags}
    titles = [_TITLES.get(platform, str(platform)) for platform in entry.wheel.platforms]
    needs = (
        profile.python and f"Python {profile.python}",
        profile.needs_torch and f"torch {profile.torch[0].specifier}".strip(),
        profile.oldest_glibc and f"glibc {profile.oldest_glibc}",
    )
    return {
        "entry": entry,
        "href": entry.url or quote(f"{entry.folder}/{entry.file}"),
        "platform": ", ".join([*titles, *sorted(pythons)]),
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


def _old_driver_pin(entry: Entry) -> tuple[int, str | None] | None:
    """The page does not know the driver, so it says below which one PyPI's latest torch fails."""
    profile, (latest, earlier, *_) = entry.profile, PYPI_TORCHES
    driver = driver_for_cubins(latest.cuda)
    is_for_linux = any(platform.is_linux for platform in profile.platforms)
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
    index = [part.zfill(9) for part in re.split(r"(\d+)", wheel.index_name)]
    return (not wheel.version.local, _rank(wheel.platforms[0]), cuda, index, entry.file)
