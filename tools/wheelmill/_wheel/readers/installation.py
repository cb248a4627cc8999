"""Find the libraries that an installed distribution needs, wherever this machine has them."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from wheelmill._wheel.facts import Installation, Library
from wheelmill._wheel.readers.elf import read_elf
from wheelmill._wheel.readers.members import CorruptError

_LISTED_LIBRARY = re.compile(rb"^([^,\n]+\.so[\d.]*),", re.MULTILINE)


def read_installation(own: Sequence[Library], sites: Sequence[Path]) -> Installation | None:
    """`own` lie in the first of `sites`. None where this machine's loader is not theirs."""
    if sys.platform != "linux" or not any(library.format == "elf" for library in own):
        return None
    site = sites[0].resolve()
    system_folders = tuple(dict.fromkeys(_system_folders(site.parent.parent.parent)))
    library_path = tuple(str(Path(folder).resolve()) for folder in _library_path())
    listed = _listed_libraries(sites)
    seen = {site / library.path for library in own}
    waiting = [(site / library.path, library) for library in own]
    found = []
    while waiting:
        path, library = waiting.pop()
        folders = [*library.search_path(str(path.parent)), *library_path, *system_folders]
        for name in library.needed:
            for candidate in (*listed[name], *(Path(folder, name) for folder in folders)):
                if candidate not in seen and (other := read_tables(candidate)):
                    found.append(other)
                    waiting.append((candidate, other))
                seen.add(candidate)
    numpys = (path.name.split("-")[1] for s in sites for path in s.glob("numpy-[0-9].*.dist-info"))
    numpy_major = next((int(version[0]) for version in numpys), None)
    return Installation(str(site), library_path, system_folders, tuple(found), numpy_major)


def _library_path() -> list[str]:
    """An empty entry means the working folder."""
    text = os.environ.get("LD_LIBRARY_PATH")
    return re.split("[:;]", text) if text else []


def search_folders(prefix: Path) -> list[str]:
    """Where the loader looks for a library that has no search path of its own."""
    if sys.platform != "linux":
        return os.get_exec_path()
    return [*_library_path(), *_system_folders(prefix)]


def _system_folders(prefix: Path) -> Iterator[str]:
    from auditwheel.lddtree import load_ld_paths

    # conda's Python has its environment's lib/ on its own RPATH.
    if (prefix / "conda-meta").is_dir():
        yield str(prefix / "lib")
    yield from map(os.path.normpath, load_ld_paths(None)["conf"])


def _listed_libraries(sites: Sequence[Path]) -> dict[str, list[Path]]:
    """By file name, those that any distribution has installed."""
    listed = defaultdict(list)
    for site in dict.fromkeys(site.resolve() for site in sites):
        for record in site.glob("*.dist-info/RECORD"):
            for row in _LISTED_LIBRARY.findall(record.read_bytes()):
                path = Path(os.path.normpath(site / os.fsdecode(row)))
                listed[path.name].append(path)
    return listed


def read_tables(path: Path) -> Library | None:
    # The loader too passes over what is absent, or is no library.
    with suppress(OSError, CorruptError):
        if path.is_file():
            with path.open("rb") as file:
                library = read_elf(str(path), file, tables_only=True)
            return library if isinstance(library, Library) else None
    return None
