"""Carry what CMake learnt of the compilers from one wheel to the next.

Probing them takes longer than a compile that hits the cache. Only CMake's own findings are kept,
never the project's cache entries, which may hold the earlier wheel's GPU list.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

_FINDINGS = "CMakeFiles/[0-9]*/CMake*.cmake"
_TOOL_ENTRIES = re.compile(
    r"^CMAKE_(?:\w+:FILEPATH|(?:EXECUTABLE_FORMAT|PLATFORM_INFO_INITIALIZED):INTERNAL)=.*\n",
    re.MULTILINE,
)
_saved: dict[object, dict[Path, str]] = {}


@contextlib.contextmanager
def shared_probes(key: object, build: Path) -> Iterator[None]:
    """Around a build in the empty folder `build`. Builds with equal keys share findings."""
    for name, text in _saved.get(key, {}).items():
        (build / name).parent.mkdir(parents=True, exist_ok=True)
        (build / name).write_text(text, encoding="utf-8")
    yield
    cache = build / "CMakeCache.txt"
    if key not in _saved and cache.is_file():
        findings = {p.relative_to(build): p.read_text("utf-8") for p in build.glob(_FINDINGS)}
        entries = "".join(_TOOL_ENTRIES.findall(cache.read_text("utf-8")))
        _saved[key] = {**findings, Path(cache.name): entries}
