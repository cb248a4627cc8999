"""Read what the Linux x86-64 wheels of a project on the package index hold, by range requests."""

import json
import os
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar
from zipfile import ZIP_DEFLATED

from packaging.metadata import parse_email
from packaging.version import Version
from pypi_simple import PYPI_SIMPLE_ENDPOINT, PyPISimple
from remotezip import RemoteZip
from zlib_ng import zlib_ng

import exported_symbols
from wheelmill._base import http
from wheelmill._base.errors import StepError
from wheelmill._base.files import write_text

T = TypeVar("T")
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_FOR_LINUX = re.compile(r".*(linux\w*_x86_64|-any)\.whl")
_LIBRARY = re.compile(r".+/lib[^/]+\.so(\.\d+)*")
_LOCAL_HEADER = struct.Struct("<26xHH")
_FIRST_RANGE, _LARGEST_RANGE, _CHUNK = 2**18, 2**25, 2**18
_LOCKS: dict[Path, Lock] = {}


@dataclass(frozen=True)
class Wheel:
    project: str
    version: Version
    filename: str
    url: str
    is_yanked: bool


@dataclass(frozen=True)
class Member:
    path: str
    offset: int
    packed_size: int
    is_deflated: bool
    identity: str  # the same for copies, which is what links become in a wheel


@dataclass(frozen=True)
class Contents:
    requires: list[str]
    libraries: list[Member]


def list_wheels(project: str) -> list[Wheel]:
    """One for each release, the oldest first."""
    index = next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), PYPI_SIMPLE_ENDPOINT)
    with http.session_for(index) as session:
        files = PyPISimple(index, session=session).get_project_page(project).packages
    wheels = {}
    for file in sorted(files, key=lambda file: (not file.is_yanked, file.filename)):
        if file.version and _FOR_LINUX.fullmatch(file.filename):
            version = Version(file.version)
            wheels[version] = Wheel(project, version, file.filename, file.url, file.is_yanked)
    return [wheels[version] for version in sorted(wheels)]


def read_contents(wheel: Wheel, cache: Path) -> Contents:
    found = _cached(cache / f"{wheel.filename}.json", lambda: _read_directory(wheel.url))
    return Contents(found["requires"], [Member(*row) for row in found["libraries"]])


def read_exports(wheel: Wheel, member: Member, cache: Path, *, whole: bool) -> list[str] | None:
    """None where that takes the whole library, and `whole` does not allow it."""
    names = _cached(
        cache / f"{member.identity}.start.json",
        lambda: exported_symbols.from_start(_inflate(wheel.url, member)),
    )
    if names is not None or not whole:
        return names
    return _cached(
        cache / f"{member.identity}.whole.json",
        lambda: exported_symbols.from_whole(_inflate(wheel.url, member)),
    )


def _cached(file: Path, read: Callable[[], T]) -> T:
    with _LOCKS.setdefault(file, Lock()):  # releases share libraries
        if not file.exists():
            write_text(file, json.dumps(read()))
        stored: T = json.loads(file.read_bytes())
        return stored


def _read_directory(url: str) -> dict[str, Any]:
    with (
        http.session_for(url) as session,
        RemoteZip(url, session=session, support_suffix_range=False, allow_redirects=True) as wheel,
    ):
        (name,) = filter(re.compile(r"[^/]+\.dist-info/METADATA").fullmatch, wheel.namelist())
        metadata, _ = parse_email(wheel.read(name))
        libraries = [
            (
                member.filename,
                member.header_offset,
                member.compress_size,
                member.compress_type == ZIP_DEFLATED,
                f"{member.file_size}-{member.CRC:08x}",
            )
            for member in wheel.infolist()
            if _LIBRARY.fullmatch(member.filename)
        ]
    return {"requires": metadata.get("requires_dist", []), "libraries": libraries}


def _inflate(url: str, member: Member) -> Iterator[bytes]:
    """In growing ranges: remotezip asks for a whole member, which a proxy then fetches whole."""
    with http.session_for(url) as session:

        def fetch(start: int, size: int) -> Iterator[bytes]:
            headers = {"Range": f"bytes={start}-{start + size - 1}"}
            with session.get(url, headers=headers, stream=True) as response:
                http.require_success(url, response)
                if response.status_code != 206:
                    raise StepError("The index does not serve ranges. Use another one.")
                yield from response.iter_content(_CHUNK)

        header = b"".join(fetch(member.offset, _LOCAL_HEADER.size))
        position = member.offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        end, size = position + member.packed_size, _FIRST_RANGE
        inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        while position < end:
            for chunk in fetch(position, min(size, end - position)):
                yield inflater.decompress(chunk) if member.is_deflated else chunk
            position += size
            size = min(4 * size, _LARGEST_RANGE)
