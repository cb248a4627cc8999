"""Source archives: unpacked safely, and packed so that equal sources give equal bytes."""

import calendar
import gzip
import os
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from wheelmill._base.errors import InputError
from wheelmill._base.files import EPOCH, atomic_path, empty_folder, normal_mode
from wheelmill._project.snapshot import read_whole

if TYPE_CHECKING or sys.version_info >= (3, 11, 4):
    import tarfile
else:  # such as Debian 12's Python, whose tarfile has no safe extraction
    from backports import tarfile

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error)


def unpack_sdist(archive: Path, folder: Path) -> None:
    unpack_archive(archive, folder)
    if not (folder / "PKG-INFO").is_file():
        raise InputError(
            "wrong-file",
            f"{archive} is not an sdist: it must hold one folder, with a PKG-INFO in it. "
            "Unpack it, and name the project's folder.",
        )


def unpack_archive(archive: Path, folder: Path) -> None:
    """Put its contents at `folder`, which must not exist. A lone top folder is left out."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        contents = empty_folder(Path(scratch, "contents"))
        try:
            if zipfile.is_zipfile(archive):
                _unzip(archive, contents)
            else:
                with tarfile.open(archive) as tar:
                    tar.extractall(contents, filter="data")
        except _DAMAGE as error:
            cause = str(error).splitlines()[0].rstrip(":")
            message = f"{archive} is not a readable sdist ({cause}). Give a .tar.gz or a folder."
            raise InputError("damaged-file", message) from None
        tops = list(contents.iterdir())
        (tops[0] if len(tops) == 1 and tops[0].is_dir() else contents).rename(folder)


def _unzip(archive: Path, folder: Path) -> None:
    """zipfile drops the modes and times, which scripts and make go by."""
    with zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            path = Path(members.extract(member, folder))
            if not member.is_dir():
                year, month, *rest = member.date_time
                time = calendar.timegm((year, min(max(month, 1), 12), *rest))
                path.chmod(normal_mode(member.external_attr >> 16))
                os.utime(path, (time, time))


def pack_sdist(folder: Path, archive: Path, modes: Mapping[str, int] | None = None) -> None:
    """A link becomes the files that it leads to. `modes` are for a disk that keeps none."""
    top = archive.name.removesuffix(".tar.gz")
    with (
        atomic_path(archive) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT) as tar,
    ):
        for name in sorted(read_whole(folder).files, key=lambda name: name.split("/")):
            entry, path = tarfile.TarInfo(f"{top}/{name}"), folder / name
            mode = path.stat().st_mode if modes is None else modes.get(name, 0)
            entry.size, entry.mode, entry.mtime = path.stat().st_size, normal_mode(mode), EPOCH
            with path.open("rb") as content:
                tar.addfile(entry, content)
