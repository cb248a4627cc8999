"""What inspect, verify and diff are pointed at, and the declarations that go with it."""

import argparse
from pathlib import Path

from wheelmill._wheel.record import GpuException

SUBJECT_HELP = "a wheel, a library, a folder, or an installed name or .dist-info"


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a TOML file with a [tool.wheelmill] table"
    )


def read_config(path: Path | None) -> tuple[tuple[GpuException, ...], bool | None]:
    """The GPU exceptions, and whether the package keeps to torch's stable ABI."""
    if path is None:
        return (), None
    from wheelmill._project.pyproject import Config, read_toml

    declared = read_toml(path, Config).declared
    return declared.gpu_exceptions, declared.torch_abi and declared.torch_abi == "stable"
