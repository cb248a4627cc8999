"""What the front page shows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from packaging.version import Version

from wheelmill._base.units import format_size
from wheelmill._index.catalog import Catalog
from wheelmill._index.commands import install_commands
from wheelmill._index.entry import Entry
from wheelmill._support.profile import FUTURE_GPU
from wheelmill._targets.rules import GPU_MODELS
from wheelmill._targets.tags import ANY_PLATFORM

# Where the site's address is not known, the page's script puts its own in place of this.
_UNKNOWN_SITE = "ADDRESS_OF_THIS_PAGE/"
_TESTED = {"gpu": "Run on a GPU", "imported": "Imported", "inspected": "Inspected"}
_PLATFORM_TITLES = {
    "linux-x86_64": "Linux x86-64",
    "linux-aarch64": "Linux Arm64",
    "windows-amd64": "Windows x86-64",
    ANY_PLATFORM: "Any platform",
}


@dataclass(frozen=True)
class _Gpu:
    key: str
    capability: str
    short_name: str
    name: str


_GPUS = (
    *(_Gpu(str(gpu.arch), str(gpu.arch), gpu.names[0], gpu.name) for gpu in GPU_MODELS),
    _Gpu(str(FUTURE_GPU), "", "Later GPUs", "A later GPU"),
)


def front_page_context(catalog: Catalog) -> dict[str, object]:
    site = catalog.url or _UNKNOWN_SITE
    current = sorted((e for name in catalog.names for e in catalog.current(name)), key=_order)
    platforms = {platform for entry in current for platform in entry.platforms} - {ANY_PLATFORM}
    pins = {pin for entry in current if (pin := _torch_pin(entry))}
    return {
        "title": ", ".join(catalog.names),
        "site": site,
        "unknown_site": None if catalog.url else _UNKNOWN_SITE,
        "packages": [_package(catalog, name, current, site) for name in catalog.names],
        "gpus": _GPUS,
        "first_gpu": max(_GPUS, key=lambda gpu: _popularity(gpu, current)).key,
        "cudas": sorted({e.profile.cuda for e in current if e.profile.cuda}, key=Version),
        "platforms": {name: _platform_title(name) for name in sorted(platforms, key=_rank)},
        "torches": sorted(pins),
        "has_default": any(entry.index_name == "default" for entry in current),
    }


def _package(catalog: Catalog, name: str, current: Sequence[Entry], site: str) -> dict[str, object]:
    entries = [entry for entry in current if entry.name == name]
    wheels = [_wheel(entry, site) for entry in entries]
    return {
        "name": name,
        "version": entries[0].release if entries else None,
        "summary": entries[0].summary if entries else "",
        "wheels": wheels,
        "columns": [gpu for gpu in _GPUS if any(gpu.key in _served(entry) for entry in entries)],
        "releases": [
            {
                "version": version,
                "variants": _variants(of_release),
                "yanked": sorted({e.yanked for e in of_release if e.yanked is not None}),
            }
            for version, of_release in catalog.releases(name).items()
        ],
    }


def _variants(entries: Sequence[Entry]) -> dict[str, bool]:
    """Whether each is yanked in full."""
    names = dict.fromkeys(entry.index_name for entry in sorted(entries, key=_order))
    return {n: all(e.yanked is not None for e in entries if e.index_name == n) for n in names}


def _wheel(entry: Entry, site: str) -> dict[str, object]:
    profile, passed = entry.profile, entry.trials
    level = next((level for level in _TESTED if any(t.level == level for t in passed)), None)
    tags = (tag for tag in entry.tags if tag.interpreter not in ("py2", "py3"))
    pythons = sorted(
        {f"{tag.interpreter}+" if tag.abi == "abi3" else tag.interpreter for tag in tags}
    )
    needs = (
        profile.python and f"Python {profile.python}",
        profile.torch is not None and f"torch {profile.torch}".strip(),
        entry.glibc and f"glibc {entry.glibc}",
    )
    return {
        "entry": entry,
        "href": entry.url or quote(f"{entry.folder}/{entry.file}"),
        "platform": ", ".join([*map(_platform_title, entry.platforms), *pythons]),
        "size": format_size(entry.size),
        "driver": profile.oldest_driver,
        "gpus": _served(entry),
        "level": level or "none",
        "tested": _TESTED[level] if level else "No record",
        "tested_on": "; ".join(trial.on for trial in passed if trial.level == level and trial.on),
        "needs": [need for need in needs if need],
        "commands": install_commands(entry, site),
        "facts": {
            "package": entry.name,
            "cuda": profile.cuda,
            "platforms": entry.platforms,
            "torch": _torch_pin(entry),
            "gpus": _served(entry),
            "reach": profile.reach,
            "size": entry.size,
            "labelled": bool(entry.version.local),
        },
    }


def _served(entry: Entry) -> dict[str, dict[str, object]]:
    supports = ((gpu.key, entry.profile.gpus.get(gpu.key)) for gpu in _GPUS)
    return {
        key: {"level": support.level, "driver": support.driver}
        for key, support in supports
        if support and support.level != "none"
    }


def _popularity(gpu: _Gpu, entries: Sequence[Entry]) -> int:
    return sum(gpu.key in _served(entry) for entry in entries)


def _torch_pin(entry: Entry) -> str | None:
    match = re.fullmatch(r"==([\w.+*]+)", entry.profile.torch or "")
    return match[1] if match else None


def _platform_title(name: str) -> str:
    return _PLATFORM_TITLES.get(name, name)


def _rank(platform: str) -> tuple[int, str]:
    return ([*_PLATFORM_TITLES, platform].index(platform), platform)


def _order(entry: Entry) -> tuple[object, ...]:
    profile = entry.profile
    return (
        not entry.version.local,
        _rank(entry.platforms[0]),
        Version(profile.cuda or "0"),
        # The all-GPU wheel, then the groups from the oldest GPU on.
        [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", entry.index_name)],
        entry.file,
    )
