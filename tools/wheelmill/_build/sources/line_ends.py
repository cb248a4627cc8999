"""On Windows, a backend writes its own text files with CRLF. Give them the LF that Linux gets."""

import hashlib
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path

from wheelmill._base.files import atomic_path
from wheelmill._project.snapshot import Snapshot, read_whole
from wheelmill._wheel.pack import with_members


def mend_sdist(folder: Path, source: Snapshot) -> None:
    if sys.platform == "win32":
        own = _hashes(source)
        for path in (folder / name for name in read_whole(folder).files):
            if mended := _with_lf(path.read_bytes(), own):
                path.write_bytes(mended)


def mend_wheel(wheel: Path, source: Snapshot, scratch: Path) -> None:
    if sys.platform == "win32":
        own, replaced = _hashes(source), {}
        with zipfile.ZipFile(wheel) as archive:
            for number, name in enumerate(archive.namelist()):
                if mended := _with_lf(archive.read(name), own):
                    replaced[name] = scratch / f"with-lf-{number}"
                    replaced[name].write_bytes(mended)
        with atomic_path(wheel) as copy:
            with_members(wheel, copy, replaced)


def _hashes(source: Snapshot) -> set[str]:
    return {sha256 for _, sha256 in source.contents.values()}


def _with_lf(content: bytes, own: Collection[str]) -> bytes | None:
    """None for one of the project's own files, and for whatever text mode cannot have written."""
    if b"\0" in content or not content.count(b"\r\n") == content.count(b"\n") > 0:
        return None
    try:
        content.decode()
    except UnicodeDecodeError:
        return None
    return None if hashlib.sha256(content).hexdigest() in own else content.replace(b"\r\n", b"\n")
