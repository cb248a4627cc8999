"""What the front page shows."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from urllib.parse import quote

from wheelmill._base.units import format_size
from wheelmill._index.catalog import Catalog
from wheelmill._index.chooser import answers, torch_choice
from wheelmill._index.commands import install_commands
from wheelmill._index.entry import Entry
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import FUTURE_GPU, GPU_MODELS, Arch
from wheelmill._targets.platform import ANY_PLATFORM, LINUX_AARCH64, LINUX_X86_64, WINDOWS, Platform

# Where the site's address is not known, the page's script puts its own in place of this.
_UNKNOWN_SITE = "ADDRESS_OF_THIS_PAGE/"
_TESTED = {"gpu": "Run on a GPU", "imported": "Imported", "inspected": "Inspected"}
_PLATFORM_TITLES = {
    LINUX_X86_64: "Linux x86-64",
    LINUX_AARCH64: "Linux Arm64",
    WINDOWS: "Windows x86-64",
    ANY_PLATFORM: "Any platform",
}


@dataclass(frozen=True)
class _Column:
    gpu: Arch
    capability: str
    short_name: str
    name: str


_COLUMNS = (
    *(_Column(gpu.arch, str(gpu.arch), gpu.names[0], gpu.name) for gpu in GPU_MODELS),
    _Column(FUTURE_GPU, "", "Later GPUs", "A later GPU"),
)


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
        "platforms": {platform: _platform_title(platform) for platform in platforms},
        "torches": torches,
        "answers": answers(current, cudas, platforms, torches),
        "has_default": any(entry.wheel.index_name == "default" for entry in current),
    }


def _package(catalog: Catalog, name: str, current: Sequence[Entry], site: str) -> dict[str, object]:
    entries = [entry for entry in current if entry.wheel.name == name]
    wheels = [_wheel(entry, site) for entry in entries]
    return {
        "name": name,
        "version": entries[0].wheel.release if entries else None,
        "summary": entries[0].summary if entries else "",
        "wheels": wheels,
        "columns": [column for column in _COLUMNS if _popularity(column, entries)],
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
    names = dict.fromkeys(entry.wheel.index_name for entry in sorted(entries, key=_order))
    return {n: all(e.yanked is not None for e in entries if e.wheel.index_name == n) for n in names}


def _wheel(entry: Entry, site: str) -> dict[str, object]:
    profile, passed = entry.profile, entry.trials
    level = next((level for level in _TESTED if any(t.level == level for t in passed)), None)
    tags = (tag for tag in entry.wheel.tags if tag.interpreter not in ("py2", "py3"))
    pythons = sorted(
        {f"{tag.interpreter}+" if tag.abi == "abi3" else tag.interpreter for tag in tags}
    )
    needs = (
        profile.python and f"Python {profile.python}",
        profile.torch and f"torch {profile.torch[0].specifier}".strip(),
        profile.oldest_glibc and f"glibc {profile.oldest_glibc}",
    )
    return {
        "entry": entry,
        "href": entry.url or quote(f"{entry.folder}/{entry.file}"),
        "platform": ", ".join([*map(_platform_title, entry.wheel.platforms), *pythons]),
        "size": format_size(entry.size),
        "driver": profile.oldest_driver,
        "gpus": _served(entry),
        "level": level or "none",
        "tested": _TESTED[level] if level else "No record",
        "tested_on": "; ".join(trial.on for trial in passed if trial.level == level and trial.on),
        "needs": [need for need in needs if need],
        "commands": install_commands(entry, site),
        "is_labelled": bool(entry.wheel.version.local),
    }


def _served(entry: Entry) -> dict[str, dict[str, object]]:
    supports = {str(column.gpu): entry.profile.support(column.gpu) for column in _COLUMNS}
    return {gpu: asdict(support) for gpu, support in supports.items() if support.level != "none"}


def _popularity(column: _Column, entries: Sequence[Entry]) -> int:
    return sum(str(column.gpu) in _served(entry) for entry in entries)


def _platform_title(platform: Platform) -> str:
    return _PLATFORM_TITLES.get(platform, str(platform))


def _rank(platform: Platform) -> tuple[int, str]:
    return ([*_PLATFORM_TITLES, platform].index(platform), str(platform))


def _order(entry: Entry) -> tuple[object, ...]:
    profile = entry.profile
    return (
        not entry.wheel.version.local,
        _rank(entry.wheel.platforms[0]),
        profile.cuda or Cuda(0),
        # The all-GPU wheel, then the groups from the oldest GPU on.
        [
            int(part) if part.isdigit() else part
            for part in re.split(r"(\d+)", entry.wheel.index_name)
        ],
        entry.file,
    )
