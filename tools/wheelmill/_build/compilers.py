"""Present a toolchain to a build backend as an ordinary CUDA install and compiler."""

import json
from pathlib import Path

from wheelmill._base.process import run
from wheelmill._build import launcher
from wheelmill._build.backend import Backend
from wheelmill._targets.gpus import Target
from wheelmill._targets.spelling import for_cmake, for_torch
from wheelmill._toolchain.workshop import Toolchain

_LAUNCHED = ("gcc", "g++", "cc", "c++", "nvcc")
_BINUTILS = (
    *("addr2line", "ar", "as", "ld", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip"),
    *("gcc-ar", "gcc-nm", "gcc-ranlib"),
)
# libgcc stays shared: with a static one, the first C++ exception aborts the process.
_LINK_FLAGS = ("-static-libstdc++", "-Wl,--exclude-libs,ALL", "-Wl,--gc-sections", "-s")


def compiler_env(
    toolchain: Toolchain, targets: tuple[Target, ...], backend: Backend, sccache: Path | None
) -> dict[str, str]:
    """Lay out cuda/ in the work folder, and return the variables that lead a build to it."""
    home, tools = backend.work / "cuda", backend.work / "cuda/bin"
    python = backend.workshop.python(backend.setup.python)
    tools.mkdir(parents=True)
    config = {
        "gcc": toolchain.cc,
        "g++": toolchain.cxx,
        "nvcc": toolchain.nvcc,
        "sccache": sccache or "",
        "cross_runtime": toolchain.cross_runtime or "",
        "cuda_target": toolchain.cuda_target_dir.name,
        "work": backend.work,
        "cache": backend.workshop.cache.root,
    }
    (tools / "launcher.json").write_text(json.dumps(config, default=str), encoding="utf-8")
    script = f"#!{python} -IS\n{Path(launcher.__file__).read_text(encoding='utf-8')}"
    for name in _LAUNCHED:
        (tools / name).write_text(script, encoding="utf-8")
        (tools / name).chmod(0o755)
    for name in _BINUTILS:
        (tools / name).symlink_to(toolchain.tool(name))
    libraries = toolchain.cross_runtime or toolchain.cuda_target_dir / "lib"
    (home / "include").symlink_to(toolchain.cuda_target_dir / "include")
    (home / "lib64").symlink_to(libraries)
    (home / "nvvm").symlink_to(toolchain.prefix / "nvvm")
    link_flags = [f"-specs={_write_specs(toolchain, home)}", f"-L{libraries}", *_LINK_FLAGS]
    env = {
        "PATH": f"{tools}:{toolchain.prefix / 'bin'}",
        "CC": str(tools / "gcc"),
        "CXX": str(tools / "g++"),
        "CUDACXX": str(tools / "nvcc"),
        "CUDAHOSTCXX": str(toolchain.cxx),
        "CUDA_HOME": str(home),
        "CUDA_PATH": str(home),
        "LDFLAGS": " ".join(link_flags),
        # These replace the flags that conda's Python was built with, its RPATH among them.
        "LDSHARED": f"{tools / 'gcc'} -shared",
        "LDCXXSHARED": f"{tools / 'g++'} -shared",
        **target_env(targets),
    }
    if toolchain.cross_runtime:
        system = home / "cross.cmake"
        machine = toolchain.target.machine
        system.write_text(f"set(CMAKE_SYSTEM_NAME Linux)\nset(CMAKE_SYSTEM_PROCESSOR {machine})\n")
        env |= {"CMAKE_TOOLCHAIN_FILE": str(system), "_PYTHON_HOST_PLATFORM": f"linux-{machine}"}
    else:
        # Where the package's extra toolchain packages put their files.
        env["CMAKE_PREFIX_PATH"] = f"{toolchain.cuda_target_dir}:{toolchain.prefix}"
        env["CPATH"] = f"{home / 'include'}:{toolchain.prefix / 'include'}"
    return env


def target_env(targets: tuple[Target, ...]) -> dict[str, str]:
    return {
        "CUDAARCHS": for_cmake(targets),
        "CMAKE_ARGS": f"-DCMAKE_CUDA_ARCHITECTURES={for_cmake(targets)}",
        "TORCH_CUDA_ARCH_LIST": for_torch(targets),
        # The usual way to tell a setup.py to build its kernels though it sees no GPU.
        "FORCE_CUDA": "1",
        "CMAKE_GENERATOR": "Ninja",
    }


def _write_specs(toolchain: Toolchain, home: Path) -> Path:
    """conda's GCC puts its own prefix into RPATH. Copy its specs without that rule."""
    found = run([toolchain.cxx, "-print-file-name=specs"], what="Finding GCC's specs", env={})
    original = Path(found.strip())
    text = original.read_text(encoding="utf-8") if original.is_absolute() else ""
    path = home / "no-rpath.specs"
    path.write_text(text.replace(f"-rpath {toolchain.prefix}/lib", ""), encoding="utf-8")
    return path
