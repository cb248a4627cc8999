"""Solve and install a prefix: a Python, or a toolkit with its compilers and build tools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.errors import InputError
from wheelmill._base.files import digest
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import toolkit_wheels
from wheelmill._toolchain.lockfile import Pin, Solution
from wheelmill._toolchain.needs import CompilersNeed, Need, toolkit_specs
from wheelmill._toolchain.nvcc import ask_nvcc
from wheelmill._toolchain.toolchain import Toolchain
from wheelmill._toolchain.uv import NotOnIndexError


@dataclass(frozen=True)
class Prefixes:
    """rattler is imported late, since it is seldom needed."""

    cache: Cache
    channel: str

    def solve(self, need: Need) -> Solution:
        if not isinstance(need, CompilersNeed):
            return Solution(need.specs, self._solve_with_conda(need))
        pins = self._solve_compilers(need)
        if need.cuda in BUILD_TOOLKITS:
            return Solution(need.specs, pins)
        toolchain = Toolchain(self.install(need, pins), need.host, need.target, None)
        return Solution(need.specs, pins, ask_nvcc(toolchain))

    def install(self, need: Need, pins: tuple[Pin, ...]) -> Path:
        def fill(prefix: Path) -> None:
            from wheelmill._toolchain import conda

            packages, wheels = [p for p in pins if p.subdir], [p for p in pins if not p.subdir]
            with self.cache.reporter.step(f"Install {need.key} ({len(pins)} packages)"):
                downloads = self.cache.area("downloads")
                conda.install(packages, prefix, need.platform, self.channel, downloads)
                if wheels and isinstance(need, CompilersNeed):
                    toolkit_wheels.install(wheels, Toolchain(prefix, need.host, need.target, None))

        return self.cache.entry("toolchains", f"{need.name}-{digest(pins)}", fill)

    def _solve_compilers(self, need: CompilersNeed) -> tuple[Pin, ...]:
        cuda, toolkit = need.cuda, toolkit_specs(need.cuda)
        try:
            return self._solve_with_conda(need)
        except InputError:
            if self._can_solve(replace(need, specs=toolkit)):
                raise  # the channel has the toolkit, so something else is wrong
        if cuda.major < toolkit_wheels.FIRST_MAJOR_WITH_NVCC:
            major = toolkit_wheels.FIRST_MAJOR_WITH_NVCC
            raise self._no_compiler(cuda, f"NVIDIA's wheels have none before CUDA {major}")
        try:
            wheels = toolkit_wheels.solve(cuda, need.host)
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
            f"There is no compiler for CUDA {cuda}. {self._channel_name} has no whole toolkit of "
            f"that version, and {about_wheels}. Choose another CUDA version, or set "
            "WHEELMILL_CHANNEL to a channel that has it."
        )
