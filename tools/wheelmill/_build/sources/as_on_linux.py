"""On Windows, a backend writes CRLF and takes modes from names. Give what Linux would get."""

import hashlib
import re
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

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
        own, replaced, executable = _hashes(source), {}, set()
        # A backend may move a file to another folder.
        programs = {
            (PurePosixPath(name).name, sha256)
            for name, (mode, sha256) in source.contents.items()
            if mode & 0o100
        }
        with zipfile.ZipFile(wheel) as archive:
            for number, name in enumerate(archive.namelist()):
                content = archive.read(name)
                known = (PurePosixPath(name).name, hashlib.sha256(content).hexdigest())
                if known in programs or re.match(r"[^/]+\.data/scripts/", name):
                    executable.add(name)
                if mended := _with_lf(content, own):
                    replaced[name] = scratch / f"with-lf-{number}"
                    replaced[name].write_bytes(mended)
        with atomic_path(wheel) as copy:
            with_members(wheel, copy, replaced, executable)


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
