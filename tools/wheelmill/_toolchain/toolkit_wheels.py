"""A CUDA toolkit from NVIDIA's wheels, laid out in a conda prefix as conda-forge's would be."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from wheelmill._base.errors import StepError
from wheelmill._base.process import run
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import OLDEST_PYTHON
from wheelmill._toolchain import uv
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolchain import Toolchain

# Before it, the wheel that is named after nvcc holds only ptxas.
FIRST_MAJOR_WITH_NVCC = 13
_PARTS = "nvcc,cudart,cccl,crt,nvvm,cuobjdump"
_DRIVER_FUNCTION = re.compile(r"^CUresult\s+(cu\w+)\s*\(", re.MULTILINE)
# Each makes cuda.h declare other names for the same functions.
_DRIVER_DIALECTS = ("-DUSUAL", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM")
_CUDA_ERROR_STUB_LIBRARY = 34


def solve(cuda: Cuda, host: Platform) -> tuple[Pin, ...]:
    """Raises `uv.NotOnIndexError` where the index has no such toolkit."""
    options = ("--only-binary=:all:", *uv.target_options(OLDEST_PYTHON, host))
    return uv.pins_of(uv.resolve([f"cuda-toolkit[{_PARTS}]=={cuda}.*"], *options))


def install(pins: Sequence[Pin], toolchain: Toolchain) -> None:
    """Into a prefix that has its C++ compiler already."""
    prefix, target = toolchain.prefix, toolchain.cuda_target_dir
    with tempfile.TemporaryDirectory(dir=prefix) as scratch:
        locked = Path(scratch, "locked.txt")
        locked.write_text(uv.requirements_text(pins), encoding="utf-8")
        options = ("--target", scratch, *uv.target_options(OLDEST_PYTHON, toolchain.host))
        exactly = ("--require-hashes", "--no-deps", "-r", str(locked))
        uv.run_uv("pip", "install", *options, *exactly, what="Installing NVIDIA's wheels")
        nvcc = next(Path(scratch).glob("nvidia/*/bin/nvcc"), None)
        if not nvcc:
            raise StepError("NVIDIA's wheels have no nvcc where it used to be. Upgrade wheelmill.")
        root = nvcc.parents[1]
        _move(root / "bin", prefix / "bin")
        _move(root / "nvvm", prefix / "nvvm")
        _move(root / "cccl/lib", target / "lib")
        _move(root, target)
    _link(target / "nvvm", prefix / "nvvm")
    _link(target / "bin/nvcc", toolchain.nvcc)
    # A wheel cannot hold links, and the linker looks for the name with no version.
    for library in target.glob("lib/*.so.*"):
        if re.search(r"\.so\.\d+$", library.name):
            _link(library.with_suffix(""), library)
    _point_nvcc_at(target, prefix / "bin/nvcc.profile")
    _write_driver_stub(toolchain)


def _move(source: Path, destination: Path) -> None:
    """Files are replaced and never written to, since they are hard links into other caches."""
    for file in [path for path in source.rglob("*") if not path.is_dir()]:
        moved = destination / file.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, moved)


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _point_nvcc_at(target: Path, profile: Path) -> None:
    text = profile.read_text(encoding="utf-8")
    top = f"TOP = $(_HERE_)/../targets/{target.name}"
    profile.unlink()
    profile.write_text(re.sub(r"(?m)^TOP\s*=.*", top, text), encoding="utf-8")


def _write_driver_stub(toolchain: Toolchain) -> None:
    """The wheels have none, so it is made from the functions that cuda.h declares."""
    stub, header = toolchain.driver_stub, toolchain.cuda_target_dir / "include/cuda.h"
    what, env = "Making a stub of the driver", {"PATH": str(toolchain.cc.parent)}
    names: set[str] = set()
    for dialect in _DRIVER_DIALECTS:
        text = run([toolchain.cc, "-E", dialect, header], what=what, env=env)
        names.update(_DRIVER_FUNCTION.findall(text))
    stub.parent.mkdir(exist_ok=True)
    stub.unlink(missing_ok=True)
    source = stub.with_suffix(".c")
    lines = (f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in names)
    source.write_text("".join(sorted(lines)), encoding="utf-8")
    flags = ("-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1")
    run([toolchain.cc, *flags, source, "-o", stub], what=what, env=env)
