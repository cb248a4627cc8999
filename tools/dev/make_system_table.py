"""Write wheelmill's table of the symbols that Pythons and C libraries export.

It reads conda-forge's builds of CPython, glibc and libgcc, and Debian's of musl, so it needs
micromamba and apt-get. wheelmill/_loader/system_symbols.py describes the table.
"""

import json
import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

from wheelmill._base.files import write_text
from wheelmill._wheel.facts import Library
from wheelmill._wheel.readers.elf import read_elf

TABLE = Path(__file__).parents[1] / "wheelmill/_loader/system_symbols.json"
PYTHONS = ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t", "3.15")
GLIBCS = ("2.17", "2.28", "2.34", "2.39")
CPUS = ("64", "aarch64")
# The interpreter links these.
IN_EVERY_PROCESS = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libutil.so.1")
APART = ("librt.so.1", "libresolv.so.2", "libanl.so.1", "libmvec.so.1")
OLDEST_WITH_ALL_APART = "2.28"


def unpacked(spec: str, scratch: Path) -> Path:
    """One package, without its dependencies."""
    prefix = Path(tempfile.mkdtemp(dir=scratch), "prefix")
    command = ["micromamba", "create", "-qy", "--no-deps", "-c", "conda-forge", "-p", prefix, spec]
    env = {"CONDA_OVERRIDE_GLIBC": GLIBCS[-1]}
    subprocess.run(list(map(str, command)), env=os.environ | env, check=True)
    return prefix


def libraries_in(prefix: Path, *patterns: str) -> list[Library]:
    found = []
    for path in {path.resolve() for pattern in patterns for path in prefix.rglob(pattern)}:
        with path.open("rb") as file:
            if file.read(4) == b"\x7fELF":
                found.append(read_elf(path.name, file, tables_only=True))
    return [library for library in found if isinstance(library, Library)]


def exports(libraries: Iterable[Library]) -> set[str]:
    return {name for each in libraries for name in each.exports - each.defined_versions}


def of_pythons(scratch: Path) -> dict[str, set[str]]:
    """Private symbols come and go within a series, so its first and last releases are read."""
    having = defaultdict(list)
    for python in PYTHONS:
        series = python.removesuffix("t")
        is_named_by_abi = Version(series) >= Version("3.13")
        build = f"*_cp{python.replace('.', '')}" if is_named_by_abi else "*"
        releases = (f"=={series}.0", f"{series}.*")
        prefixes = [unpacked(f"python {each} {build}", scratch) for each in releases]
        programs = (each for p in prefixes for each in libraries_in(p / "bin", "python3*"))
        for name in exports(programs):
            if name.startswith(("Py", "_Py")):
                having[name].append(python)
    return grouped({name: " ".join(pythons) for name, pythons in having.items()})


def of_glibc(scratch: Path) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    since: dict[str, str] = {}
    apart, previous = {}, Version(GLIBCS[0])
    for glibc in map(Version, GLIBCS):
        roots = [unpacked(f"sysroot_linux-{cpu} =={glibc}", scratch) for cpu in CPUS]
        read = [each for root in roots for each in libraries_in(root, *IN_EVERY_PROCESS, "ld-*")]
        stated = {pair for each in read for pair in each.versioned_exports}
        numbered = sorted((Version(v[6:]), name) for name, v in stated if v[6:7].isdigit())
        for version, name in numbered:
            if previous < version <= glibc:
                since.setdefault(name, str(version))
        since = dict.fromkeys(exports(read), str(glibc)) | since
        if str(glibc) == OLDEST_WITH_ALL_APART:
            apart = {n: exports(e for root in roots for e in libraries_in(root, n)) for n in APART}
        previous = glibc
    return grouped(since), apart


def of_musl(scratch: Path) -> set[str]:
    subprocess.run(["apt-get", "download", "musl"], cwd=scratch, check=True)
    subprocess.run(["dpkg-deb", "-x", *scratch.glob("musl_*.deb"), scratch / "musl"], check=True)
    return exports(libraries_in(scratch / "musl", "libc.so"))


def grouped(key_of: dict[str, str]) -> dict[str, set[str]]:
    groups = defaultdict(set)
    for name, key in key_of.items():
        groups[key].add(name)
    return groups


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        glibc, apart = of_glibc(scratch)
        libgcc = libraries_in(unpacked("libgcc", scratch), "libgcc_s.so.1")
        apart["libgcc_s.so.1"] = exports(libgcc)
        table = {"python": of_pythons(scratch), "glibc": glibc, "apart": apart}
        text = json.dumps(
            table | {"musl": of_musl(scratch)},
            default=lambda names: " ".join(sorted(names)),
            indent=1,
            sort_keys=True,
        )
    write_text(TABLE, f"{text}\n")


if __name__ == "__main__":
    main()
