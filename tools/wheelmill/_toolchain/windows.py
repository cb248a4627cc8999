"""Solve and lay out what a Windows build runs with, but for MSVC. Any machine can do both."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import digest
from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import LINUX_X86_64, WINDOWS
from wheelmill._toolchain import uv
from wheelmill._toolchain.import_library import import_library
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.needs import Need, WindowsPackagesNeed, WindowsToolkitNeed, package_in
from wheelmill._toolchain.prefixes import (
    FIRST_MAJOR_WITH_NVCC,
    PART_FOR,
    Prefixes,
    move_files,
    solve_toolkit_wheels,
)

# The part of NVIDIA's wheels that has the files of each of the channel's packages.
_PART_FOR = PART_FOR | {
    "cuda-nvcc-impl": "nvcc,cudart,cccl,crt,nvvm",
    "cuda-cccl": "cccl",
    "cuda-cudart-dev": "cudart",
    "cuda-cudart-static": "cudart",
    "cuda-cuobjdump": "cuobjdump",
    "cuda-nvrtc-dev": "nvrtc",
    **{
        f"lib{part}-dev": part
        for part in (
            *("cublas", "cufft", "curand", "cusolver", "cusparse"),
            *("npp", "nvfatbin", "nvjitlink", "nvjpeg"),
        )
    },
}
# Not NVRTC's other builds and its built-ins, which nothing links against.
_LIBRARY_OF_DLL = re.compile(r"([A-Za-z_]+?)(?:64)?(?:_[\d_.]+)?\.dll")
# It comes with MSVC, and a copy in the toolkit could end up in a wheel.
_MICROSOFTS_RUNTIME = re.compile(r"ucrt|vc|vc\d+_runtime|vcomp\d+|vs\d+_runtime")


@dataclass(frozen=True)
class WindowsTools:
    toolkit: Path | None  # laid out as NVIDIA's installer lays one out
    programs: tuple[Path, ...]  # folders for PATH, with cmake.exe and ninja.exe
    sccache: Path | None  # the program
    extras: Path | None  # the project's packages that are no part of a toolkit
    arches: frozenset[Arch]  # what nvcc can target. Empty if that is not known


def solve(prefixes: Prefixes, need: WindowsPackagesNeed) -> tuple[Pin, ...]:
    if not isinstance(need, WindowsToolkitNeed):
        return _solve_packages(prefixes, need)
    cuda = need.cuda
    wheels: tuple[Pin, ...] = ()
    assert cuda
    if cuda.major >= FIRST_MAJOR_WITH_NVCC:
        parts = ",".join(_PART_FOR[spec] for spec in need.specs if spec in _PART_FOR)
        try:
            wheels = solve_toolkit_wheels(cuda, WINDOWS, parts)
        except uv.NotOnIndexError:
            raise _no_toolkit(need, "The Python index has no wheels of NVIDIA's for it.") from None
        rest = (spec for spec in need.specs[1:] if spec not in _PART_FOR)
        need = replace(need, specs=tuple(rest))
    elif not prefixes.can_solve(replace(need, specs=need.specs[:2])):
        raise _no_toolkit(
            need,
            f"{prefixes.channel_name} has none of that version, and NVIDIA's wheels have none "
            f"before CUDA {FIRST_MAJOR_WITH_NVCC}.",
        )
    packages = _solve_packages(prefixes, need)
    return (*(pin for pin in packages if not _MICROSOFTS_RUNTIME.fullmatch(pin.name)), *wheels)


def _no_toolkit(need: WindowsToolkitNeed, cause: str) -> InputError:
    return InputError(
        "no-toolchain",
        f"There is no Windows compiler for CUDA {need.cuda}. {cause} Choose another CUDA version, "
        "or install this one on the machine that builds.",
    )


def _solve_packages(prefixes: Prefixes, need: WindowsPackagesNeed) -> tuple[Pin, ...]:
    """A package has one list for all platforms, so what exists only for Linux is left out."""

    def exists(spec: str, subdir: str) -> bool:
        return prefixes.can_solve(replace(need, platform=subdir, specs=(package_in(spec),)))

    lacking = (spec for spec in need.specs if spec in need.extras)
    lacking = (spec for spec in lacking if not exists(spec, need.platform))
    if linuxs := [spec for spec in lacking if exists(spec, LINUX_X86_64.conda_subdir)]:
        text = (
            f"{prefixes.channel_name} has {listing(linuxs)} for Linux but not for Windows, "
            "so the Windows wheels are built without."
        )
        prefixes.cache.reporter.note_once(text, text)
    if not (specs := tuple(spec for spec in need.specs if spec not in linuxs)):
        return ()
    # A library serves every toolkit of its major version.
    held = [f"cuda-version {need.cuda.major}.*"] if need.cuda else []
    return prefixes.solve_with_conda(replace(need, specs=specs), held)


def install_toolkit(prefixes: Prefixes, need: Need, pins: tuple[Pin, ...]) -> Path:
    packages, wheels = [p for p in pins if p.subdir], [p for p in pins if not p.subdir]

    def fill(toolkit: Path) -> None:
        with prefixes.cache.reporter.step(f"Install {need.key} ({len(pins)} packages)"):
            if packages:
                with tempfile.TemporaryDirectory(dir=toolkit) as scratch:
                    prefixes.install_into(Path(scratch), need, packages)
                    _move_packages(Path(scratch, "Library"), toolkit)
            if wheels:
                with tempfile.TemporaryDirectory(dir=toolkit) as scratch:
                    uv.install_pinned(wheels, WINDOWS, Path(scratch), "NVIDIA's wheels")
                    for root in Path(scratch).glob("nvidia/cu[0-9]*"):
                        _move_wheels(root, toolkit)
            _require(toolkit, ("bin/nvcc.exe", "bin/nvcc.profile", "lib/x64/cudart_static.lib"))

    return prefixes.cache.entry("toolchains", f"{need.name}-{digest(pins)}", fill)


def _move_packages(library: Path, toolkit: Path) -> None:
    """conda-forge moves CCCL's and NVTX's headers down, and the libraries up."""
    move_files(library / "include/targets/x64", toolkit / "include")
    move_files(library / "lib/x64/cmake", toolkit / "lib/cmake")
    (toolkit / "lib/x64").mkdir(parents=True, exist_ok=True)
    for file in list(library.glob("lib/*.lib")):
        file.replace(toolkit / "lib/x64" / file.name)
    move_files(library, toolkit)


def _move_wheels(root: Path, toolkit: Path) -> None:
    move_files(root / "bin/x86_64", toolkit / "bin/x64")
    for name in ("bin", "include", "lib", "nvvm"):
        move_files(root / name, toolkit / name)
    _write_import_libraries(toolkit)


def _write_import_libraries(toolkit: Path) -> None:
    """Most of the wheels have a DLL alone, where the installer has a cublas.lib too."""
    from wheelmill._wheel.readers.pe import exported_names

    for dll in sorted(toolkit.glob("bin/x64/*.dll")):
        named = _LIBRARY_OF_DLL.fullmatch(dll.name)
        if named and not (library := toolkit / f"lib/x64/{named[1]}.lib").exists():
            with dll.open("rb") as file:
                library.write_bytes(import_library(dll.name, exported_names(file)))


def install_programs(prefixes: Prefixes, need: Need, pins: tuple[Pin, ...]) -> Path:
    """The folder with CMake's and Ninja's programs. Their Python packages are left behind."""

    def fill(folder: Path) -> None:
        step = prefixes.cache.reporter.step(f"Install {need.key}")
        with step, tempfile.TemporaryDirectory(dir=folder) as scratch:
            uv.install_pinned(pins, WINDOWS, Path(scratch), listing(need.specs))
            move_files(Path(scratch, "cmake/data"), folder)
            for ninja in list(Path(scratch).glob("*/ninja.exe")):
                ninja.replace(folder / "bin/ninja.exe")
        _require(folder, ("bin/cmake.exe", "bin/ninja.exe"))

    return prefixes.cache.entry("toolchains", f"{need.name}-{digest(pins)}", fill) / "bin"


def _require(folder: Path, files: Sequence[str]) -> None:
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise StepError(
            f"The packages of {folder.name} are not laid out as they were: there is no "
            f"{listing(missing)}. Upgrade wheelmill."
        )
