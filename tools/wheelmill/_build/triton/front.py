"""Give a package the one file by which it launches its precompiled kernels."""

from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import PAYLOADS, copy_file
from wheelmill._wheel.triton_manifest import FRONT_FILE

_TEMPLATE = PAYLOADS / "triton_front.py"


def write_front(folder: Path) -> Path:
    if not (folder / "__init__.py").is_file():
        found = [*folder.glob("src/*/__init__.py"), *folder.glob("*/__init__.py")]
        such_as = found[0].parent if found else "src/my_package"
        raise InputError(
            f"{folder} has no __init__.py. Name the package's folder, such as {such_as}."
        )
    path = folder / FRONT_FILE
    if path.exists() and path.read_bytes() != _TEMPLATE.read_bytes():
        raise InputError(f"{path} is there, and differs. To have it written anew, delete it first.")
    copy_file(_TEMPLATE, path)
    return path
