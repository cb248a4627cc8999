"""What the page for people shows of a catalog."""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from packaging.tags import Tag
from packaging.version import Version

from wheelmill._advice.diagnosis import PYPI_TORCHES
from wheelmill._base.units import format_size
from wheelmill._index.advice import Release, install_commands, releases_of
from wheelmill._index.catalog import Catalog, by_index
from wheelmill._index.chooser import OTHER_PLATFORM, Tables
from wheelmill._index.entry import Entry
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import FUTURE_GPU, GPU_MODELS, PRODUCTS
from wheelmill._targets.platform import ANY_PLATFORM, LINUX_AARCH64, LINUX_X86_64, WINDOWS, Platform
from wheelmill._targets.toolkits import driver_for_cubins
from wheelmill._targets.versions import PYTHONS, pythons_in

# It prints what the form asks, and imports no torch, which may be broken. Between its double quotes
# stands nothing that bash, zsh, PowerShell or cmd would expand. Old drivers know no compute_cap.
PROBE = (
    'python -c "import importlib.util as u,platform as p,runpy,shutil,subprocess as s,sysconfig;'
    "n='nvidia-smi';print('GPU',shutil.which(n) and s.getoutput("
    "n+' --query-gpu=name,compute_cap,driver_version --format=csv,noheader||'+n));"
    "print('System',p.system(),p.machine(),*p.libc_ver());"
    "print('Python',p.python_version()+'t'*bool(sysconfig.get_config_var('Py_GIL_DISABLED')));"
    "t=u.find_spec('torch');"
    "v=runpy.run_path(t.origin[:-11]+'version.py') if t and t.origin else {};"
    "print('torch',v.get('__version__'),'CUDA',v.get('cuda'))\""
)
# Where the site's address is not known, the page's script puts its own in place of this.
_UNKNOWN_SITE = "ADDRESS_OF_THIS_PAGE/"
_NAMES_IN_A_TITLE = 3
_TESTED = {"gpu": "Run on a GPU", "imported": "Imported", "inspected": "Inspected"}
_TITLES = {
    LINUX_X86_64: "Linux x86-64",
    LINUX_AARCH64: "Linux Arm64",
    WINDOWS: "Windows x86-64",
    Platform("macos", "arm64"): "macOS Arm64",
    Platform("macos", "x86_64"): "macOS x86-64",
}
_COLUMNS = [(model.arch, model.names[0], model.name) for model in GPU_MODELS]
_COLUMNS.append((FUTURE_GPU, "Later GPUs", "A later GPU"))
# The form lists these and the site's own. Pasted text and the address may give any other.
_USUAL_PYTHONS = ("3.9", "3.15")
_FREE_THREADED_SINCE = "3.13"
_USUAL_CUDAS = tuple(map(Cuda.parse, ("11.8", "12.1", "12.4", "12.6", "12.8", "12.9", "13.0")))


def front_page_context(catalog: Catalog) -> dict[str, object]:
    site, names, wheels = catalog.url or _UNKNOWN_SITE, catalog.names, catalog.wheels
    named = {platform for entry in wheels for platform in entry.wheel.platforms}
    own = sorted((p for p in named - {ANY_PLATFORM} if p.machine != "universal2"), key=str)
    platforms = {p: _TITLES.get(p, str(p)) for p in (*_TITLES, *own)}
    built_for = {entry.profile.cuda for entry in wheels}
    cudas = {
        *_USUAL_CUDAS,
        PYPI_TORCHES[0].cuda,
        *(c for c in built_for if c and c.minor is not None),
    }
    tables = Tables(platforms, cudas)
    packages = [_package(catalog, name, tables, site) for name in names]
    data = {
        "packages": packages,
        "options": {
            "platform": [(str(p), title) for p, title in platforms.items()]
            + [(str(OTHER_PLATFORM), "Another")],
            "driver": _drivers(wheels, cudas),
            "python": _pythons(wheels),
            "cuda": [str(cuda) for cuda in sorted(cudas, reverse=True)],
            "glibc": sorted({str(floor) for e in wheels if (floor := e.profile.oldest_glibc)}),
        },
        "products": [(name, str(gpu)) for name, gpu in PRODUCTS.items()],
        "columns": [(None if gpu == FUTURE_GPU else str(gpu), *names) for gpu, *names in _COLUMNS],
    }
    latest, earlier, *_ = PYPI_TORCHES
    return {
        "title": ", ".join(names) if len(names) <= _NAMES_IN_A_TITLE else f"{len(names)} packages",
        "site": site,
        "unknown_site": None if catalog.url else _UNKNOWN_SITE,
        "probe": PROBE,
        "packages": [
            package | {"listed": _listed(catalog, package["name"])} for package in packages
        ],
        "data": _packed(data),
        "needs_torch": any(entry.profile.needs_torch for entry in wheels),
        "latest_torch_driver": driver_for_cubins(latest.cuda),
        "earlier_torch": earlier.pin,
    }


def _drivers(entries: Iterable[Entry], cudas: Iterable[Cuda]) -> list[str]:
    """Those from which on an answer may differ."""
    supports = (support for entry in entries for support in entry.profile.gpus.values())
    floors = {driver for s in supports for driver in (s.driver, s.driver_for_some) if driver}
    return [str(driver) for driver in sorted(floors | set(map(driver_for_cubins, cudas)))]


def _pythons(entries: Iterable[Entry]) -> list[str]:
    """Newest first, and the free-threaded ones last."""
    profiles = {entry.profile.tags: entry.profile for entry in entries}.values()
    firsts = (python for profile in profiles for python in pythons_in(profile.pythons)[:1])
    oldest, newest = map(PYTHONS.index, _USUAL_PYTHONS)
    usual = PYTHONS[oldest : max([newest, *map(PYTHONS.index, firsts)]) + 1][::-1]
    return [*usual, *(f"{python}t" for python in usual[: usual.index(_FREE_THREADED_SINCE) + 1])]


def _torches(entries: Sequence[Entry]) -> list[str]:
    """To suggest, newest first: those that its wheels name, and the series in their ranges."""
    versions = {Version(torch) for entry in entries for torch in entry.own_torches}
    latest = PYPI_TORCHES[0].since
    for required in {entry.profile.torch[0] for entry in entries if entry.profile.torch}:
        named = [Version(f"{v.major}.{v.minor}.{v.micro}") for v in required.named]
        series = (Version(f"{latest.major}.{minor}.0") for minor in range(latest.minor + 1))
        versions |= {version for version in (*named, *series) if version in required.specifier}
    return [str(version) for version in sorted(versions, reverse=True)]


def _package(catalog: Catalog, name: str, tables: Tables, site: str) -> dict[str, Any]:
    releases, candidates = releases_of(catalog, name), catalog.candidates(name)
    entries = [entry for release in releases.values() for entry in release.entries]
    shares_a_version = any(entry.wheel.index_name == "default" for entry in entries)
    return {
        "name": name,
        "version": str(candidates[0]) if candidates else None,
        "summary": (releases[candidates[0]].entries if candidates else entries)[0].summary,
        "torches": _torches(entries),
        "asksTorch": any(entry.profile.torch for entry in entries),
        "releases": [
            {
                "version": str(version),
                "isOffered": version in candidates,
                "wheels": [
                    _wheel(e, release, tables, site, shares_a_version) for e in release.entries
                ],
            }
            for version, release in releases.items()
        ],
    }


def _wheel(
    entry: Entry, release: Release, tables: Tables, site: str, shares_a_version: bool
) -> list[object]:
    """In parts that many wheels have in common, which `_packed` then writes once."""
    profile, passed = entry.profile, entry.trials
    level = next((level for level in _TESTED if any(t.level == level for t in passed)), None)
    commands = install_commands(entry, site, "{pin}")
    folder, _, last = (entry.url or quote(entry.path)).rpartition("/")
    stem, *tags = entry.file.rsplit("-", 3)
    build = {
        "stem": stem,
        "folder": folder,
        "last": None if last == quote(entry.file) else last,
        "index": entry.wheel.index_name,
        "commands": {tool: command.split(" ") for tool, command in commands.items()},
        "yanked": entry.yanked,
        "buildTrees": tables.for_build(entry, release),
        "about": {
            "torch": str(profile.torch[0]) if profile.needs_torch else None,
            "cuda": str(profile.cuda) if profile.cuda and not entry.wheel.version.local else None,
            "driver": profile.oldest_driver,
            "reach": profile.reach,
            "levels": [profile.support(gpu).level for gpu, *_ in _COLUMNS],
            "sharesVersion": shares_a_version and not entry.wheel.version.local,
        },
    }
    pythons = {_python_title(t) for t in entry.wheel.tags if t.interpreter not in ("py2", "py3")}
    titles = _TITLES | {ANY_PLATFORM: "Any platform"}
    system = {
        "tags": "-".join(tags),
        "platform": ", ".join(
            [*(titles.get(p, str(p)) for p in profile.platforms), *sorted(pythons)]
        ),
        "glibc": str(profile.oldest_glibc or ""),
        "systemTrees": tables.for_system(entry),
        "tested": _TESTED[level] if level else "No record",
        "testedOn": "; ".join(trial.on for trial in passed if trial.level == level and trial.on),
    }
    return [build, system, entry.size, format_size(entry.size)]


def _python_title(tag: Tag) -> str:
    if tag.abi == "abi3":
        return f"{tag.interpreter}+"
    return tag.abi if tag.abi == f"{tag.interpreter}t" else tag.interpreter


def _listed(catalog: Catalog, name: str) -> list[dict[str, object]]:
    """Each release, with its indexes. A rebuild finds the project pages by these links."""
    own = [copy for copy in catalog.auto if copy.wheel.name == name]
    listed: list[dict[str, object]] = []
    for version, entries in catalog.releases(name).items():
        indexes = by_index([*(copy for copy in own if copy.wheel.release == version), *entries])
        order = sorted(indexes, key=lambda index: re.sub(r"\d+", lambda n: n[0].zfill(9), index))
        is_yanked = {index: all(e.yanked is not None for e in indexes[index]) for index in order}
        reasons = sorted({entry.yanked for entry in entries if entry.yanked is not None})
        is_whole = all(entry.yanked is not None for entry in entries)
        listed.append(
            {"version": version, "indexes": is_yanked, "reasons": reasons, "is_yanked": is_whole}
        )
    return listed


def _packed(data: object) -> list[object]:
    """Every distinct value once, each after its parts, which it names by their places.

    A list is [0, PART, ...], and a mapping is [KEYS + 1, PART, ...], where KEYS is a list.
    """
    places: dict[tuple[type, object], int] = {}  # with the type, since True == 1
    # Trees are shared by many wheels. Holding each keeps its id from being used again.
    seen: dict[int, tuple[object, int]] = {}

    def place_of(value: object) -> int:
        if id(value) in seen:
            return seen[id(value)][1]
        row = value
        if isinstance(value, dict):
            row = (place_of(list(value)) + 1, *map(place_of, value.values()))
        elif isinstance(value, list | tuple):
            row = (0, *map(place_of, value))
        place = places.setdefault((type(row), row), len(places))
        if isinstance(value, dict) and "ask" in value:
            seen[id(value)] = (value, place)
        return place

    place_of(data)
    return [row for _, row in places]
