"""What a build may do to the files that lie in dist/ already."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

from wheelmill._base.errors import InputError
from wheelmill._targets.gpus import Target, format_targets
from wheelmill._wheel.pack import read_info_file
from wheelmill._wheel.record import RECORD_FILE, BuildRecord

OUTDATED_FOLDER = ".outdated"


def record_in(wheel: Path) -> BuildRecord | None:
    """None also where the wheel is absent or damaged."""
    with suppress(OSError, BadZipFile, InputError):
        if content := read_info_file(wheel, RECORD_FILE):
            return BuildRecord.from_json(content)
    return None


def check_replaceable(wheel: Path, targets: Sequence[Target]) -> None:
    """Its name says too little to tell two GPU lists apart."""
    old = record_in(wheel)
    if old and old.targets != tuple(targets):
        raise InputError(
            "would-overwrite",
            f"{wheel} holds code for {format_targets(old.targets)}, and would be replaced by a "
            f"wheel of the same name for {format_targets(targets)}. Give another --output, or "
            "delete that wheel first.",
        )


def set_aside(file: Path) -> Path | None:
    """Put an earlier build's file where nothing takes it for this build's."""
    if not file.exists():
        return None
    _aside(file).parent.mkdir(exist_ok=True)
    return file.replace(_aside(file))


def earlier_copy(file: Path) -> Path | None:
    return next((path for path in (file, _aside(file)) if path.is_file()), None)


def bring_back(file: Path) -> None:
    if not file.exists():
        _aside(file).replace(file)
    discard_earlier(file)


def discard_earlier(file: Path) -> None:
    _aside(file).unlink(missing_ok=True)
    with suppress(OSError):  # it holds others
        _aside(file).parent.rmdir()


def _aside(file: Path) -> Path:
    # Under another suffix, so that not even a recursive search for wheels finds it.
    return file.parent / OUTDATED_FOLDER / f"{file.name}.old"
