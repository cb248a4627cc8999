"""What inspect, verify and diff are pointed at, and the declarations that go with it."""

import argparse
import re
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.read import read_facts, read_installed
from wheelmill._wheel.record import GpuException

SUBJECT_HELP = "a wheel, a library, a folder, or an installed name or .dist-info"
_DISTRIBUTION_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_FILE_NAME = re.compile(r"\.(whl|zip|gz|dll|pyd|so)(\.\d+)*$")


def read_subject(text: str) -> Facts:
    path = Path(text)
    if not path.exists() and _DISTRIBUTION_NAME.fullmatch(text) and not _FILE_NAME.search(text):
        return read_installed(text)
    if wheels := wheels_in(text):
        raise InputError(f"{text} is a folder of wheels. Name one, such as {wheels[0]}.")
    return read_facts(path)


def wheels_in(text: str) -> list[str]:
    """The wheels of a folder such as dist/. An unpacked package is not one, whatever it ships."""
    folder = Path(text)
    if not folder.is_dir() or any(folder.glob("*.dist-info")) or (folder / "__init__.py").exists():
        return []
    return sorted(map(str, folder.glob("*.whl")))


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a TOML file with a [tool.wheelmill] table"
    )


def read_config(path: Path | None) -> tuple[tuple[GpuException, ...], bool | None]:
    """The GPU exceptions, and whether the package keeps to torch's stable ABI."""
    if path is None:
        return (), None
    from wheelmill._project.declarations import read_declarations, read_toml

    declared = read_declarations(path, read_toml(path))
    return declared.gpu_exceptions, declared.torch_abi and declared.torch_abi == "stable"
