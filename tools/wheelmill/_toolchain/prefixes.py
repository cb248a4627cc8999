"""Solve and install a prefix: a Python, or a toolkit with its compilers and build tools."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import digest
from wheelmill._base.process import run
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import uv
from wheelmill._toolchain.extras import added_to, link_dependencies, pruned_packages
from wheelmill._toolchain.lockfile import NvccAnswers, Pin, Solution
from wheelmill._toolchain.needs import CompilersNeed, Need, toolkit_specs
from wheelmill._toolchain.toolchain import Toolchain, ask_nvcc, profile_with_top, write_stub
from wheelmill._toolchain.uv import NotOnIndexError

# Before it, the wheel that is named after nvcc holds only ptxas.
FIRST_MAJOR_WITH_NVCC = 13
_PARTS = "nvcc,cudart,cccl,crt,nvvm,cuobjdump"
# Packages of the channel's whose files NVIDIA's wheels have too.
PART_FOR = {
    "cuda-culibos-static": "culibos",
    "cuda-cupti-dev": "cupti",
    "cuda-cuxxfilt": "cuxxfilt",
    "cuda-nvml-dev": "nvml",
    "cuda-nvtx-dev": "nvtx",
    "cuda-profiler-api": "profiler",
    "libnvptxcompiler-dev": "nvptxcompiler",
}
_DRIVER_FUNCTION = re.compile(r"^CUresult\s+(cu\w+)\s*\(", re.MULTILINE)
# Each makes cuda.h declare other names for the same functions.
_DRIVER_DIALECTS = ("-DUSUAL", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM")


@dataclass(frozen=True)
class Prefixes:
    """rattler is imported late, since it is seldom needed."""

    cache: Cache
    channel: str

    def solve(self, need: Need, base: Solution | None = None) -> Solution:
        """`base` is that of the compilers alone, for a need that has extras."""
        if not isinstance(need, CompilersNeed):
            return Solution(need.specs, self.solve_with_conda(need))
        if not base:
            return Solution(need.specs, self._solve_compilers(need))
        wheels = self._extras_from_wheels(need)
        rest = replace(need, specs=tuple(spec for spec in need.specs if spec not in wheels))
        try:
            pins = self._solve_on(base.pins, rest)
        except InputError:
            # Such as an older CMake. This raises where the extras cannot be had at all.
            pins = self._solve_compilers(rest)
            self.cache.reporter.note(
                f"{listing(need.extras)} cannot be added to the shared toolchain, since that has "
                "other versions of some packages. So a whole one is installed."
            )
        if wheels and need.cuda:
            known = {pin.name for pin in pins}
            solved = solve_toolkit_wheels(need.cuda, need.host, ",".join(wheels.values()))
            pins += tuple(pin for pin in solved if pin.name not in known)
        return Solution(need.specs, pins, base.nvcc, added_to(base.pins, pins))

    def ask_nvcc(self, need: CompilersNeed, solution: Solution) -> NvccAnswers:
        prefix = self.install(need.base, solution.base_pins)
        return ask_nvcc(Toolchain(prefix, need.host, need.target, None))

    def install(self, need: Need, pins: tuple[Pin, ...]) -> Path:
        def fill(prefix: Path) -> None:
            with self.cache.reporter.step(f"Install {need.key} ({len(pins)} packages)"):
                self.install_into(prefix, need, pins)

        return self.cache.entry("toolchains", f"{need.name}-{digest(pins)}", fill)

    def install_compilers(self, need: CompilersNeed, solution: Solution) -> Toolchain:
        prefix = self.install(need.base, solution.base_pins)
        toolchain = Toolchain(prefix, need.host, need.target, None)
        if not need.extras:
            return toolchain
        added = [pin for pin in solution.pins if pin.name in solution.added]

        def fill(folder: Path) -> None:
            with self.cache.reporter.step(f"Add {listing(need.extras)} to the toolchain"):
                self.install_into(folder, need, added)
                if pruned := pruned_packages(prefix):
                    with tempfile.TemporaryDirectory(dir=folder) as scratch:
                        again = [pin for pin in solution.pins if pin.name in pruned]
                        self.install_into(Path(scratch), need, again)
                link_dependencies(replace(toolchain, extras=folder), need.extras)

        name = f"extras-{digest(prefix.name, need.extras, added)}"
        return replace(toolchain, extras=self.cache.entry("toolchains", name, fill))

    def install_into(self, prefix: Path, need: Need, pins: Sequence[Pin]) -> None:
        from wheelmill._toolchain import conda

        packages, wheels = [p for p in pins if p.subdir], [p for p in pins if not p.subdir]
        if packages:
            downloads = self.cache.area("downloads")
            conda.install(packages, prefix, need.platform, self.channel, downloads)
        if wheels and isinstance(need, CompilersNeed):
            _install_wheels(wheels, Toolchain(prefix, need.host, need.target, None))

    def _solve_on(self, base: Sequence[Pin], need: CompilersNeed) -> tuple[Pin, ...]:
        wheels = [pin for pin in base if not pin.subdir]
        held = [f"{pin.name} =={pin.version} {pin.build}" for pin in base if pin.subdir]
        if wheels and need.cuda:
            return (*self._solve_without_toolkit(need, need.cuda, held), *wheels)
        return self.solve_with_conda(need, held)

    def _extras_from_wheels(self, need: CompilersNeed) -> dict[str, str]:
        """Those that the channel lacks for this CUDA, each with its part of NVIDIA's wheels."""
        if not need.cuda or need.cuda.major < FIRST_MAJOR_WITH_NVCC:
            return {}
        version = f"cuda-version={need.cuda}"
        parts = {spec: part for spec in need.extras if (part := PART_FOR.get(spec))}
        lacking = (s for s in parts if not self.can_solve(replace(need, specs=(s, version))))
        return {spec: parts[spec] for spec in lacking}

    def _solve_compilers(self, need: CompilersNeed) -> tuple[Pin, ...]:
        if not (cuda := need.cuda):
            return self.solve_with_conda(need)
        try:
            return self.solve_with_conda(need)
        except InputError:
            if self.can_solve(replace(need, specs=toolkit_specs(cuda))):
                raise  # the channel has the toolkit, so something else is wrong
        if cuda.major < FIRST_MAJOR_WITH_NVCC:
            major = FIRST_MAJOR_WITH_NVCC
            raise self._no_compiler(cuda, f"NVIDIA's wheels have none before CUDA {major}")
        try:
            wheels = solve_toolkit_wheels(cuda, need.host, _PARTS)
        except NotOnIndexError:
            reason = "the Python index has no wheels of NVIDIA's for it"
            raise self._no_compiler(cuda, reason) from None
        text = f"{self.channel_name} lacks CUDA {cuda}, so its toolkit comes from NVIDIA's wheels."
        self.cache.reporter.note_once(text, text)
        return (*self._solve_without_toolkit(need, cuda), *wheels)

    def _solve_without_toolkit(
        self, need: Need, cuda: Cuda, held: Sequence[str] = ()
    ) -> tuple[Pin, ...]:
        toolkit = toolkit_specs(cuda)
        rest = replace(need, specs=tuple(spec for spec in need.specs if spec not in toolkit))
        # A library that the project asks for serves every toolkit of its major version.
        return self.solve_with_conda(rest, [f"cuda-version {cuda.major}.*", *held])

    def solve_with_conda(self, need: Need, constraints: Sequence[str] = ()) -> tuple[Pin, ...]:
        from wheelmill._toolchain import conda

        return conda.solve(need, self.channel, self.cache.area("downloads"), constraints)

    def can_solve(self, need: Need) -> bool:
        try:
            self.solve_with_conda(need)
        except InputError:
            return False
        return True

    @property
    def channel_name(self) -> str:
        """A mirror's address may hold a token."""
        return "The conda channel" if "/" in self.channel else self.channel

    def _no_compiler(self, cuda: Cuda, about_wheels: str) -> InputError:
        return InputError(
            "no-toolchain",
            f"There is no compiler for CUDA {cuda}. {self.channel_name} has no whole toolkit of "
            f"that version, and {about_wheels}. Choose another CUDA version, or set "
            "WHEELMILL_CHANNEL to a channel that has it.",
        )


def solve_toolkit_wheels(cuda: Cuda, host: Platform, parts: str) -> tuple[Pin, ...]:
    """Raises `uv.NotOnIndexError` where the index has no such toolkit."""
    return uv.solve_wheels([f"cuda-toolkit[{parts}]=={cuda}.*"], host)


def _install_wheels(pins: Sequence[Pin], toolchain: Toolchain) -> None:
    """Lay NVIDIA's wheels out as conda-forge's toolkit would be, beside the prefix's GCC."""
    prefix, target = toolchain.prefix, toolchain.cuda_target_dir
    with tempfile.TemporaryDirectory(dir=prefix) as scratch:
        uv.install_pinned(pins, toolchain.host, Path(scratch), "NVIDIA's wheels")
        root = next(Path(scratch).glob("nvidia/cu[0-9]*"), None)
        has_nvcc = any(pin.name == "nvidia-cuda-nvcc" for pin in pins)
        if not root or (has_nvcc and not (root / "bin/nvcc").exists()):
            raise StepError("NVIDIA's wheels are not laid out as they were. Upgrade wheelmill.")
        move_files(root / "bin", prefix / "bin")
        move_files(root / "nvvm", prefix / "nvvm")
        move_files(root / "cccl/lib", target / "lib")
        move_files(root, target)
    # A wheel cannot hold links, and the linker looks for the name with no version.
    for library in target.glob("lib/*.so.*"):
        if re.search(r"\.so\.\d+$", library.name):
            _link(library.with_suffix(""), library)
    if has_nvcc:
        _link(target / "nvvm", prefix / "nvvm")
        _link(target / "bin/nvcc", toolchain.nvcc)
        profile = profile_with_top(toolchain, f"$(_HERE_)/../targets/{target.name}")
        (prefix / "bin/nvcc.profile").unlink()
        (prefix / "bin/nvcc.profile").write_text(profile, encoding="utf-8")
        _write_driver_stub(toolchain)


def move_files(source: Path, destination: Path) -> None:
    """Files are replaced and never written to, since they are hard links into other caches."""
    for file in [path for path in source.rglob("*") if not path.is_dir()]:
        moved = destination / file.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        file.replace(moved)


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _write_driver_stub(toolchain: Toolchain) -> None:
    """The wheels have none, so it is made from the functions that cuda.h declares."""
    stub, header = toolchain.driver_stub, toolchain.cuda_target_dir / "include/cuda.h"
    what, env = "Making a stub of the driver", {"PATH": str(toolchain.cc.parent)}
    names: set[str] = set()
    for dialect in _DRIVER_DIALECTS:
        text = run([toolchain.cc, "-E", dialect, header], what=what, env=env)
        names.update(_DRIVER_FUNCTION.findall(text))
    write_stub(stub, "libcuda.so.1", names, toolchain.cc)
