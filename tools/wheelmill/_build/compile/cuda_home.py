"""Join a toolkit and a project's extra packages into one ordinary CUDA install, made of links.

Its path does not depend on what it holds, so sccache knows a source again after a library is added.
"""

import os
import re
import shutil
from pathlib import Path

from wheelmill._base.files import write_text
from wheelmill._payloads.compiler_shim import nvidia_smi
from wheelmill._targets.libraries import cuda_library_named
from wheelmill._toolchain.toolchain import Toolchain, profile_with_top

_PROGRAMS = re.compile(
    r"ptxas|nvlink|fatbinary|bin2c|cudafe\+\+|crt|tileiras|cuobjdump|nvdisasm|nvprune|cu\+\+filt"
)


def real_nvcc(home: Path) -> Path:
    """nvcc takes its folders from the profile that lies beside the name it was called by."""
    return home / "real/nvcc"


def lay_out_toolkit(toolchain: Toolchain, home: Path) -> None:
    """`home` has its bin/ already."""
    target = toolchain.cuda_target_dir.relative_to(toolchain.prefix)
    prefixes = list(filter(None, (toolchain.prefix, toolchain.extras)))
    for prefix in prefixes:
        _merge(prefix / target / "include", home / "include")
        _merge(toolchain.cross_runtime or prefix / target / "lib", home / "lib")
    if toolchain.extras:
        for folder in ("include",) if toolchain.cross_runtime else ("include", "lib"):
            _link_add_ons(toolchain.extras / folder, home / folder)
    links = {"lib64": "lib", f"{target}/include": "include", f"{target}/lib": "lib"}
    if (home / "include/cupti.h").exists():
        links |= {"extras/CUPTI/include": "include", "extras/CUPTI/lib64": "lib"}
    for name, folder in links.items():
        _link(home / name, home / folder)
    _link(home / "nvvm", toolchain.prefix / "nvvm")

    nvcc = real_nvcc(home)
    _link(nvcc, toolchain.nvcc)
    write_text(nvcc.with_name("nvcc.profile"), profile_with_top(toolchain, str(home)))
    for prefix in prefixes:
        for program in (path for path in prefix.glob("bin/*") if _PROGRAMS.fullmatch(path.name)):
            _link(home / "bin" / program.name, program)
            _link(nvcc.with_name(program.name), program)
        for path in prefix.glob("lib/pkgconfig/*.pc"):
            text = path.read_text(encoding="utf-8", errors="replace")
            text, is_cudas = re.subn(r"(?m)^cudaroot=.*", f"cudaroot={home}", text)
            if is_cudas:
                write_text(home / "pkgconfig" / path.name, text)


def lay_out_for_windows(toolkit: Path, home: Path) -> Path:
    """With hard links, as the others need a right that few users have. Returns the real nvcc."""
    nvcc = real_nvcc(home).with_suffix(".exe")
    shutil.copytree(toolkit, home, copy_function=os.link, dirs_exist_ok=True)
    # Its profile leads one folder up, and so to `home` from here too.
    answered = shutil.ignore_patterns(*(f"{name}.exe" for name in nvidia_smi.PROGRAMS))
    shutil.copytree(toolkit / "bin", nvcc.parent, copy_function=os.link, ignore=answered)
    return nvcc


def link_programs(toolchain: Toolchain, home: Path) -> Path:
    """A folder for PATH. It lacks the real nvcc, since some scripts take the last one they find."""
    for program in toolchain.prefix.glob("bin/*"):
        if program.name != toolchain.nvcc.name:
            _link(home / "programs" / program.name, program)
    return home / "programs"


def link_loadable(toolchain: Toolchain, folder: Path) -> Path:
    """A folder of the extras' shared libraries, for LD_LIBRARY_PATH.

    The toolchain's own are left out, or the system's programs would load its OpenSSL and ncurses.
    """
    assert toolchain.extras
    folder.mkdir()
    for library in toolchain.extras.glob("lib/*.so*"):
        if not (toolchain.prefix / "lib" / library.name).exists():
            _link(folder / library.name, library)
    return folder


def _link_add_ons(source: Path, destination: Path) -> None:
    """cuDNN, NCCL and the like are no part of the toolkit, but are usually copied into it."""
    for path in source.glob("*.*"):
        library = cuda_library_named(path.name.removeprefix("lib").partition(".")[0])
        if library and not library.is_in_toolkit:
            _link(destination / path.name, path)


def _merge(source: Path, destination: Path) -> None:
    """What is there already stays."""
    destination.mkdir(exist_ok=True)
    for path in source.glob("*"):
        link = destination / path.name
        if not (path.is_dir() and link.is_dir()):
            _link(link, path)
            continue
        if link.is_symlink():
            earlier = link.readlink()
            link.unlink()
            _merge(earlier, link)
        _merge(path, link)


def _link(link: Path, target: Path) -> None:
    if not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
