"""Solve and install a prefix: a Python, or a toolkit with its compilers and build tools."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest
from wheelmill._base.process import run
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import OLDEST_PYTHON
from wheelmill._toolchain import uv
from wheelmill._toolchain.lockfile import NvccAnswers, Pin, Solution
from wheelmill._toolchain.needs import CompilersNeed, Need, toolkit_specs
from wheelmill._toolchain.toolchain import Toolchain, ask_nvcc, write_stub
from wheelmill._toolchain.uv import NotOnIndexError

# Before it, the wheel that is named after nvcc holds only ptxas.
FIRST_MAJOR_WITH_NVCC = 13
_PARTS = "nvcc,cudart,cccl,crt,nvvm,cuobjdump"
_DRIVER_FUNCTION = re.compile(r"^CUresult\s+(cu\w+)\s*\(", re.MULTILINE)
# Each makes cuda.h declare other names for the same functions.
_DRIVER_DIALECTS = ("-DUSUAL", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM")


@dataclass(frozen=True)
class Prefixes:
    """rattler is imported late, since it is seldom needed."""

    cache: Cache
    channel: str

    def solve(self, need: Need) -> Solution:
        if not (isinstance(need, CompilersNeed) and need.cuda):
            return Solution(need.specs, self._solve_with_conda(need))
        return Solution(need.specs, self._solve_compilers(need, need.cuda))

    def ask_nvcc(self, need: CompilersNeed, pins: tuple[Pin, ...]) -> NvccAnswers:
        return ask_nvcc(Toolchain(self.install(need, pins), need.host, need.target, None))

    def install(self, need: Need, pins: tuple[Pin, ...]) -> Path:
        def fill(prefix: Path) -> None:
            from wheelmill._toolchain import conda

            packages, wheels = [p for p in pins if p.subdir], [p for p in pins if not p.subdir]
            with self.cache.reporter.step(f"Install {need.key} ({len(pins)} packages)"):
                downloads = self.cache.area("downloads")
                conda.install(packages, prefix, need.platform, self.channel, downloads)
                if wheels and isinstance(need, CompilersNeed):
                    _install_wheels(wheels, Toolchain(prefix, need.host, need.target, None))

        return self.cache.entry("toolchains", f"{need.name}-{digest(pins)}", fill)

    def _solve_compilers(self, need: CompilersNeed, cuda: Cuda) -> tuple[Pin, ...]:
        toolkit = toolkit_specs(cuda)
        try:
            return self._solve_with_conda(need)
        except InputError:
            if self._can_solve(replace(need, specs=toolkit)):
                raise  # the channel has the toolkit, so something else is wrong
        if cuda.major < FIRST_MAJOR_WITH_NVCC:
            major = FIRST_MAJOR_WITH_NVCC
            raise self._no_compiler(cuda, f"NVIDIA's wheels have none before CUDA {major}")
        try:
            wheels = _solve_wheels(cuda, need.host)
        except NotOnIndexError:
            reason = "the Python index has no wheels of NVIDIA's for it"
            raise self._no_compiler(cuda, reason) from None
        text = f"{self._channel_name} lacks CUDA {cuda}, so its toolkit comes from NVIDIA's wheels."
        self.cache.reporter.note_once(text, text)
        rest = replace(need, specs=tuple(spec for spec in need.specs if spec not in toolkit))
        # A library that the project asks for serves every toolkit of its major version.
        return (*self._solve_with_conda(rest, [f"cuda-version {cuda.major}.*"]), *wheels)

    def _solve_with_conda(self, need: Need, constraints: Sequence[str] = ()) -> tuple[Pin, ...]:
        from wheelmill._toolchain import conda

        return conda.solve(need, self.channel, self.cache.area("downloads"), constraints)

    def _can_solve(self, need: Need) -> bool:
        try:
            self._solve_with_conda(need)
        except InputError:
            return False
        return True

    @property
    def _channel_name(self) -> str:
        """A mirror's address may hold a token."""
        return "The conda channel" if "/" in self.channel else self.channel

    def _no_compiler(self, cuda: Cuda, about_wheels: str) -> InputError:
        return InputError(
            "no-toolchain",
            f"There is no compiler for CUDA {cuda}. {self._channel_name} has no whole toolkit of "
            f"that version, and {about_wheels}. Choose another CUDA version, or set "
            "WHEELMILL_CHANNEL to a channel that has it.",
        )


def _solve_wheels(cuda: Cuda, host: Platform) -> tuple[Pin, ...]:
    """Raises `uv.NotOnIndexError` where the index has no such toolkit."""
    options = ("--only-binary=:all:", *uv.target_options(OLDEST_PYTHON, host))
    return uv.pins_of(uv.resolve([f"cuda-toolkit[{_PARTS}]=={cuda}.*"], *options))


def _install_wheels(pins: Sequence[Pin], toolchain: Toolchain) -> None:
    """Lay NVIDIA's wheels out as conda-forge's toolkit would be, beside the prefix's GCC."""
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
    write_stub(stub, "libcuda.so.1", names, toolchain.cc)
