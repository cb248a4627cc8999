"""Pack the final wheel: its planned version and tag, its record, and fixed times and order."""

import base64
import csv
import hashlib
import io
import re
import stat
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from packaging.requirements import Requirement
from packaging.version import Version

from wheelmill._base.errors import StepError
from wheelmill._base.files import EPOCH, normal_mode
from wheelmill._plan.variant import Variant
from wheelmill._targets.label import WheelName
from wheelmill._wheel.requirements import names_torch

_CHUNK = 2**20
_UNIX = 3
_LIBRARY = re.compile(r"\.so(\.\d+)*$")


def stamp(
    wheel: Path, variant: Variant, torch: str | None, extra_files: Mapping[str, str], output: Path
) -> None:
    """`torch` is the one to pin, and `extra_files` go into .dist-info."""
    _check_version(wheel, variant)
    stem = f"{variant.identity.file_stem}-{variant.full_version}"
    info = f"{stem}.dist-info"
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(output, "w") as packed:
        members = {
            re.sub(r"^[^/]+(?=\.(dist-info|data)/)", stem, member.filename): member
            for member in source.infolist()
            if not member.is_dir()
        }
        metadata, tags = (source.read(members[f"{info}/{name}"]) for name in ("METADATA", "WHEEL"))
        written = {
            f"{info}/METADATA": _with_version_and_pin(metadata.decode(), variant, torch),
            f"{info}/WHEEL": _with_tag(tags.decode(), variant.tag),
            **{f"{info}/{name}": text for name, text in extra_files.items()},
        }
        names = {*members, *written} - {f"{info}/RECORD"}
        rows = []
        for name in sorted(names, key=lambda name: (name.startswith(info), name)):
            if name in written:
                rows.append(_add(packed, name, io.BytesIO(written[name].encode())))
            else:
                with source.open(members[name]) as content:
                    rows.append(_add(packed, name, content, members[name]))
        record = io.StringIO()
        csv.writer(record, lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
        _add(packed, f"{info}/RECORD", io.BytesIO(record.getvalue().encode()))


def _check_version(wheel: Path, variant: Variant) -> None:
    made = WheelName.parse(wheel.name)
    if (made.name, made.release) != (variant.name, Version(variant.version)):
        raise StepError(
            f"{variant.sdist} built {wheel.name}. A wheel must have its sdist's name and public "
            "version: make the project's version independent of the build's time and machine."
        )


def _add(
    packed: zipfile.ZipFile, name: str, content: IO[bytes], old: zipfile.ZipInfo | None = None
) -> tuple[str, str, str]:
    entry = zipfile.ZipInfo(name, time.gmtime(EPOCH)[:6])
    entry.compress_type, entry.create_system = zipfile.ZIP_DEFLATED, _UNIX
    mode = normal_mode(old.external_attr >> 16 if old else 0)
    # CMake installs a library as executable unless the host is Debian's kin.
    entry.external_attr = (stat.S_IFREG | (0o755 if _LIBRARY.search(name) else mode)) << 16
    entry.file_size = old.file_size if old else 0  # tells zipfile when ZIP64 is needed
    checksum = hashlib.sha256()
    with packed.open(entry, "w") as member:
        while chunk := content.read(_CHUNK):
            checksum.update(chunk)
            member.write(chunk)
    encoded = base64.urlsafe_b64encode(checksum.digest()).rstrip(b"=").decode()
    return name, f"sha256={encoded}", str(entry.file_size)


def _with_version_and_pin(metadata: str, variant: Variant, torch: str | None) -> str:
    head, _, body = metadata.replace("\r\n", "\n").partition("\n\n")
    lines = []
    for line in head.rstrip("\n").split("\n"):
        field, _, value = line.partition(":")
        if field == "Version":
            line = f"Version: {variant.full_version}"
        elif field == "Requires-Dist" and _is_replaced_by_pin(Requirement(value), variant, torch):
            continue
        lines.append(line)
    added = [*variant.package.declared.dependencies, *([f"torch=={torch}"] if torch else [])]
    lines += [f"Requires-Dist: {Requirement(text)}" for text in added]
    return "\n".join(lines) + "\n" + (f"\n{body}" if body else "")


def _is_replaced_by_pin(requirement: Requirement, variant: Variant, torch: str | None) -> bool:
    if not names_torch(requirement) or requirement.marker or not torch:
        return False
    if torch not in requirement.specifier:
        raise StepError(
            f"{variant.name} requires '{requirement}', which rules out the torch "
            f"{torch} that it was built with. Build with a torch that it allows."
        )
    return True


def _with_tag(text: str, tag: str) -> str:
    kept = [line for line in text.splitlines() if line and not line.startswith(("Tag:", "Build:"))]
    return "\n".join([*kept, f"Tag: {tag}"]) + "\n"
