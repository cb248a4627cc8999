"""Write wheelmill's table of NVIDIA's wheels from what the package index serves.

Run as a script, it renews every row, and with names only the rows of those
packages. What it reads is cached, so that a rerun fetches only new releases.
wheelmill/_loader/nvidia_wheels.py describes the table.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from published_wheels import Contents, Member, Wheel, list_wheels, read_contents, read_exports
from wheelmill._base.errors import suggest
from wheelmill._base.files import write_text
from wheelmill._toolchain.settings import load_settings

TABLE = Path(__file__).parents[2] / "wheelmill/_loader/nvidia_wheels.json"
THREADS = 12

# From CUDA 13 on, the toolkit's own packages have no suffix.
_IN_TOOLKIT = ("-cu11", "-cu12", "")
_SINCE_12 = ("-cu12", "")
_APART = ("-cu11", "-cu12", "-cu13")
_APART_SINCE_12 = ("-cu12", "-cu13")
_SUFFIXES = {
    "cublas": _IN_TOOLKIT,
    "cublasmp": _APART_SINCE_12,
    "cuda-cupti": _IN_TOOLKIT,
    "cuda-nvcc": ("-cu11", "-cu12"),  # for libnvvm, which later became a package
    "cuda-nvrtc": _IN_TOOLKIT,
    "cuda-runtime": _IN_TOOLKIT,
    "cudnn": _APART,
    "cudss": _APART_SINCE_12,
    "cufft": _IN_TOOLKIT,
    "cufile": _SINCE_12,
    "curand": _IN_TOOLKIT,
    "cusolver": _IN_TOOLKIT,
    "cusolvermp": _APART_SINCE_12,
    "cusparse": _IN_TOOLKIT,
    "cusparselt": _APART_SINCE_12,
    "libnvcomp": _APART_SINCE_12,
    "nccl": _APART,
    "npp": _IN_TOOLKIT,
    "nvfatbin": _SINCE_12,
    "nvjitlink": _SINCE_12,
    "nvjpeg": _IN_TOOLKIT,
    "nvjpeg2k": _APART,
    "nvshmem": _APART,
    "nvtiff": _APART,
    "nvtx": _IN_TOOLKIT,
    "nvvm": ("",),
}
# Only their requirements are read, from this release on.
BRINGERS = {"cuda-toolkit": Version("11"), "torch": Version("2")}
PACKAGES = [*BRINGERS, *(f"nvidia-{name}{end}" for name in _SUFFIXES for end in _SUFFIXES[name])]

# Nobody links to these, or libcudnn stands in for them.
_PRIVATE = re.compile(r"lib(cudnn_|nvrtc-builtins|nvperf_|nvblas|checkpoint|pcsampling)|.*\.alt\.")
_C_API = re.compile(r"(?!_Z)_*(cu|nv|nccl|npp)\w+", re.IGNORECASE)
_LINUX = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
    "python_version": "3.12",
    "python_full_version": "3.12.0",
}

Releases = dict[Wheel, Contents]


def make_row(package: str, cache: Path, pool: Executor) -> dict[str, Any]:
    wheels = [w for w in list_wheels(package) if w.version >= BRINGERS.get(package, w.version)]
    releases = dict(zip(wheels, pool.map(lambda w: read_contents(w, cache), wheels), strict=True))
    libraries = {}
    if package not in BRINGERS:
        # A release with no library only holds the name.
        releases = {wheel: found for wheel, found in releases.items() if found.libraries}
        libraries = _libraries(releases, cache, pool)
    row = {
        "releases": " ".join(str(wheel.version) for wheel in releases),
        "yanked": " ".join(str(wheel.version) for wheel in releases if wheel.is_yanked),
        "requires": _requirements(releases),
        "libraries": libraries,
    }
    print(f"{package}: {len(releases)} releases", file=sys.stderr)
    return {key: value for key, value in row.items() if value}


def _requirements(releases: Releases) -> dict[str, dict[str, str]]:
    found: dict[tuple[str, str], set[Wheel]] = defaultdict(set)
    for wheel, contents in releases.items():
        extras_of: dict[tuple[str, str], set[str]] = defaultdict(set)
        for requirement in map(Requirement, contents.requires):
            name: str = canonicalize_name(requirement.name)
            marker = requirement.marker
            if name not in PACKAGES:
                continue
            asked = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
            for extra in re.findall(r'extra == "(.+?)"', str(marker)) or [""]:
                if not marker or marker.evaluate(_LINUX | {"extra": extra}):
                    extras_of[name, f"{asked}{requirement.specifier}"].add(canonicalize_name(extra))
        for (name, terms), extras in extras_of.items():
            condition = "" if "" in extras else f"; {' '.join(sorted(extras))}"
            found[name, terms + condition].add(wheel)
    table: dict[str, dict[str, str]] = defaultdict(dict)
    for name, terms in sorted(found, key=lambda key: key[0]):
        table[name][terms] = _spans(found[name, terms], list(releases))
    return table


def _libraries(releases: Releases, cache: Path, pool: Executor) -> dict[str, Any]:
    members: dict[str, dict[Wheel, Member]] = defaultdict(dict)
    folders: dict[str, dict[str, set[Wheel]]] = defaultdict(lambda: defaultdict(set))
    for wheel, contents in releases.items():
        for member in contents.libraries:
            folder, _, name = member.path.rpartition("/")
            members[name].setdefault(wheel, member)
            folders[name][folder].add(wheel)
    rows = {}
    for name in sorted(members):
        row: dict[str, Any] = {
            "folders": {f: _spans(wheels, list(releases)) for f, wheels in folders[name].items()}
        }
        if not _PRIVATE.match(name) and len(members[name]) > 1:
            exports = _exports(members[name], cache, pool)
            if added := _additions(exports):
                row |= {"read": _spans(exports, list(releases)), "added": added}
        rows[name] = row
    return rows


def _exports(members: dict[Wheel, Member], cache: Path, pool: Executor) -> dict[Wheel, set[str]]:
    """Of every release where that is cheap, and at least of the last of each minor version."""
    last = {wheel.version.release[:2]: wheel for wheel in members}.values()
    found = pool.map(lambda w: read_exports(w, members[w], cache, whole=w in last), members)
    return {
        wheel: set(filter(_C_API.fullmatch, names))
        for wheel, names in zip(members, found, strict=True)
        if names is not None
    }


def _additions(exports: dict[Wheel, set[str]]) -> dict[str, str]:
    first, *later = exports
    seen, added = set(exports[first]), {}
    for wheel in later:
        if new := exports[wheel] - seen:
            added[str(wheel.version)] = " ".join(sorted(new))
            seen |= new
    return added


def _spans(chosen: Collection[Wheel], wheels: Sequence[Wheel]) -> str:
    runs = [list(run) for is_in, run in groupby(wheels, chosen.__contains__) if is_in]
    return " ".join(
        f"{run[0].version}..{run[-1].version}" if run[1:] else str(run[0].version) for run in runs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE")
    parser.add_argument("--output", type=Path, default=TABLE, help="the table to write or renew")
    parser.add_argument("--cache", type=Path, help="default: a folder in wheelmill's cache")
    args = parser.parse_args()
    for name in set(args.packages) - set(PACKAGES):
        parser.error(f"'{name}' is not in the table. {suggest(name, PACKAGES)}")
    cache = args.cache or load_settings(Path.cwd()).cache / "downloads" / "nvidia-table"
    table = json.loads(args.output.read_bytes()) if args.packages and args.output.exists() else {}
    names = args.packages or PACKAGES
    # Two pools, because a row waits for its reads.
    with ThreadPoolExecutor(THREADS) as reads, ThreadPoolExecutor(THREADS) as rows:
        made = rows.map(lambda name: make_row(name, cache, reads), names)
        table.update(zip(names, made, strict=True))
    write_text(args.output, json.dumps(dict(sorted(table.items())), indent=1) + "\n")


if __name__ == "__main__":
    main()
