"""A list of a folder's files, by which later damage shows. Files that are added do not count."""

import json
import os
import stat
from pathlib import Path

from wheelmill._base.files import sha256_file, write_text

# Python and git rewrite these as they please.
_UNSEALED = ("__pycache__", ".git")


def write_seal(seal: Path, *, with_hashes: bool) -> None:
    """For the folder that `seal` lies in."""
    top, marks = seal.parent, {}
    for folder, inner, names in os.walk(top):
        inner[:] = (name for name in inner if name not in _UNSEALED)
        for name in names:
            path = f"{folder}/{name}"
            marks[os.path.relpath(path, top)] = _mark(path, with_hashes)
    write_text(seal, json.dumps({"with_hashes": with_hashes, "files": marks}))


def damaged_files(seal: Path) -> list[Path]:
    try:
        # The seal of an earlier wheelmill is empty.
        listed = json.loads(seal.read_bytes() or '{"with_hashes": false, "files": {}}')
        marks, with_hashes, top = listed["files"].items(), listed["with_hashes"], str(seal.parent)
    except (ValueError, LookupError, TypeError, AttributeError):
        return [seal]
    paths = ((f"{top}/{name}", mark) for name, mark in marks)
    return [Path(path) for path, mark in paths if _mark(path, with_hashes) != mark]


def _mark(path: str, with_hashes: bool) -> str | int | None:
    """It takes text, since a Path for each of a toolchain's files would double the time."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_hashed = with_hashes and stat.S_ISREG(status.st_mode)
    return sha256_file(Path(path)) if is_hashed else status.st_size
