"""An installed toolchain, and where its parts are."""

from dataclasses import dataclass, field
from pathlib import Path

from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import Platform


@dataclass(frozen=True)
class Toolchain:
    prefix: Path
    host: Platform
    target: Platform
    cross_runtime: Path | None  # the folder with the target's libcudart_static.a
    extras: Path | None = None  # a prefix with only the packages that the project asked for
    arches: frozenset[Arch] = field(default=frozenset(), repr=False)  # what its nvcc can target

    @property
    def triplet(self) -> str:
        return f"{self.target.machine}-conda-linux-gnu"

    def tool(self, name: str) -> Path:
        return self.prefix / "bin" / f"{self.triplet}-{name}"

    @property
    def cc(self) -> Path:
        return self.tool("gcc")

    @property
    def cxx(self) -> Path:
        return self.tool("g++")

    @property
    def nvcc(self) -> Path:
        return self.prefix / "bin" / "nvcc"

    @property
    def cuda_target_dir(self) -> Path:
        """CUDA's headers serve every CPU type, so a cross build uses the host's."""
        name = "sbsa" if self.host.machine == "aarch64" else self.host.machine
        return self.prefix / "targets" / f"{name}-linux"

    @property
    def library_folders(self) -> tuple[Path, ...]:
        """Where the target's shared libraries are."""
        system = (self.sysroot / "lib64", self.sysroot / "usr/lib64")
        compiler = self.prefix / self.triplet / "lib"
        if self.cross_runtime:
            return (compiler, *system)
        return (self.cuda_target_dir / "lib", compiler, self.prefix / "lib", *system)

    @property
    def driver_stub(self) -> Path:
        """It has every function of the driver's, and each returns an error."""
        return self.cuda_target_dir / "lib/stubs/libcuda.so"

    @property
    def sysroot(self) -> Path:
        return self.prefix / self.triplet / "sysroot"
