"""Hashing, and writes that either complete or leave nothing."""

import functools
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

AnyPath = str | Path

# 1980-01-01, the earliest time that a zip can hold. Every file that we build from or pack has it.
EPOCH = 315532800


PAYLOADS = Path(__file__).parents[1] / "_payloads"


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def change_mark(path: Path) -> tuple[int, ...] | None:
    """It differs after any write, even one that puts the old bytes and time back."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest(*parts: object) -> str:
    """A short cache key for values whose repr is stable."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def code_digest(subpackage: str = "") -> str:
    """Stands for wheelmill's own code in a cache key, so that a changed stage runs again."""
    folder = Path(__file__).parents[1] / subpackage
    paths = sorted(folder.rglob("*"), key=lambda path: path.parts)  # Windows' order ignores case
    files = (path for path in paths if "__pycache__" not in path.parts)
    return digest([sha256_file(path) for path in files if path.is_file()])


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to write, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def copy_file(source: Path, destination: Path) -> None:
    with atomic_path(destination) as partial:
        shutil.copyfile(source, partial)


def remove_folder(path: Path, *, ignore_errors: bool = False) -> None:
    """If it is there. Windows refuses to delete a read-only file, as each of git's objects is."""
    shutil.rmtree(path, ignore_errors=True)  # noqa: TID251
    if not path.exists():
        return
    for folder, inner, names in () if path.is_symlink() else os.walk(path):
        for left in (Path(folder, name) for name in (".", *inner, *names)):
            with suppress(OSError):
                if not left.is_symlink():
                    left.chmod(left.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR)
    shutil.rmtree(path, ignore_errors=ignore_errors)  # noqa: TID251


def empty_folder(path: Path) -> Path:
    remove_folder(path)
    path.mkdir(parents=True)
    return path


def normal_mode(mode: int) -> int:
    return 0o755 if mode & 0o100 else 0o644
