"""Write a changed copy of a wheel, with a true RECORD and with fixed times, modes and order."""

import csv
import hashlib
import io
import re
import stat
import time
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO

from wheelmill._base.errors import InputError
from wheelmill._base.files import EPOCH, normal_mode
from wheelmill._wheel.readers.distribution import spelled_hash

_CHUNK = 2**20
_UNIX = 3
_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_NAMED_FOLDER = re.compile(r"^[^/]+(?=\.(dist-info|data)/)")
# A signature of the old RECORD would be false.
_MANIFESTS = ("RECORD", "RECORD.jws", "RECORD.p7s")


def read_info_file(wheel: Path, name: str) -> bytes | None:
    """A file in the wheel's .dist-info, such as METADATA."""
    with zipfile.ZipFile(wheel) as archive:
        pattern = rf"[^/]+\.dist-info/{re.escape(name)}"
        found = (member for member in archive.namelist() if re.fullmatch(pattern, member))
        return next(map(archive.read, found), None)


def with_fields(content: bytes, **fields: Sequence[str]) -> bytes:
    """A METADATA or WHEEL file with these values in place of each field's own."""
    head, _, body = content.replace(b"\r\n", b"\n").partition(b"\n\n")
    entries = re.split(rb"\n(?![ \t])", head.rstrip(b"\n"))
    for key, values in fields.items():
        start = f"{key.replace('_', '-')}:".encode()
        old = [entry for entry in entries if entry.lower().startswith(start.lower())]
        place = entries.index(old[0]) if old else len(entries)
        entries = [entry for entry in entries if entry not in old]
        entries[place:place] = [b"%s %s" % (start, value.encode()) for value in values]
    return b"\n".join(entries) + b"\n" + (body and b"\n" + body)


def repack(
    wheel: Path,
    output: Path,
    stem: str,
    info_files: Mapping[str, bytes],
    replaced: Mapping[str, Path | None] | None = None,
    compression: int = zipfile.ZIP_DEFLATED,
    executable: Collection[str] | None = None,
) -> None:
    """`stem` is the copy's NAME-VERSION, and `info_files` go into its .dist-info.

    `replaced` gives new content for members, by their names in `wheel`. It may name new ones, and
    None takes one out. With `executable`, those members are so, and no others.
    """
    info, replaced = f"{stem}.dist-info", replaced or {}
    written = {f"{info}/{name}": content for name, content in info_files.items()}
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(output, "w", compression) as packed:
        listed = [*map(zipfile.ZipInfo, replaced), *source.infolist()]
        members = {
            _NAMED_FOLDER.sub(stem, member.filename): member
            for member in listed
            if not member.is_dir() and replaced.get(member.filename, wheel)
        }
        names = {*members, *written} - {f"{info}/{name}" for name in _MANIFESTS}
        rows = []
        for name in sorted(names, key=lambda name: (name.startswith(info), name)):
            if name in written:
                rows.append(_add(packed, name, io.BytesIO(written[name])))
                continue
            member = members[name]
            if executable is not None:
                member.external_attr = (0o755 if member.filename in executable else 0o644) << 16
            new = replaced.get(member.filename)
            with new.open("rb") if new else source.open(member) as content:
                rows.append(_add(packed, name, content, member))
        record = io.StringIO()
        csv.writer(record, lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
        _add(packed, f"{info}/RECORD", io.BytesIO(record.getvalue().encode()))


def with_members(
    wheel: Path,
    output: Path,
    replaced: Mapping[str, Path],
    executable: Collection[str] | None = None,
) -> None:
    """A copy for a later stage, which packs it again. So it is not compressed."""
    with zipfile.ZipFile(wheel) as source:
        (record,) = (n for n in source.namelist() if re.fullmatch(r"[^/]+\.dist-info/RECORD", n))
    stem = record.removesuffix(".dist-info/RECORD")
    repack(wheel, output, stem, {}, replaced, zipfile.ZIP_STORED, executable)


def _add(
    packed: zipfile.ZipFile, name: str, content: IO[bytes], old: zipfile.ZipInfo | None = None
) -> tuple[str, str, str]:
    entry = zipfile.ZipInfo(name, time.gmtime(EPOCH)[:6])
    entry.compress_type, entry.create_system = packed.compression, _UNIX
    mode = normal_mode(old.external_attr >> 16 if old else 0)
    # CMake installs a library as executable unless the host is Debian's kin.
    entry.external_attr = (stat.S_IFREG | (0o755 if _LIBRARY.search(name) else mode)) << 16
    entry.file_size = old.file_size if old else 0  # tells zipfile when ZIP64 is needed
    checksum = hashlib.sha256()
    with packed.open(entry, "w") as member:
        while chunk := content.read(_CHUNK):
            checksum.update(chunk)
            member.write(chunk)
    return name, spelled_hash("sha256", checksum.digest()), str(entry.file_size)


def member_hashes(wheel: Path) -> dict[str, str]:
    """The SHA-256 of each file but the metadata, to tell whether two builds made the same."""
    hashes = {}
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if not name.endswith("/") and ".dist-info/" not in name:
                with archive.open(name) as member:
                    hashes[name] = hashlib.file_digest(member, "sha256").hexdigest()  # type: ignore[call-overload]
    return hashes


def read_metadata(wheel: Path) -> bytes:
    """The exact bytes, since installers check them against the hash on the page."""
    with zipfile.ZipFile(wheel) as archive:
        names = [n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)]
        if len(names) != 1:
            message = f"{wheel} has {len(names)} METADATA files, not one. Rebuild it."
            raise InputError("damaged-file", message)
        return archive.read(names[0])
