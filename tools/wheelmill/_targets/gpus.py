"""GPUs: their compute capabilities, the products that have each, and what code runs on them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from wheelmill._targets.cuda import Cuda


@dataclass(frozen=True, order=True)
class Arch:
    """A compute capability. Suffix `a` means exactly that GPU, `f` its family from there on."""

    major: int
    minor: int
    suffix: str = ""

    @classmethod
    def from_number(cls, number: int, suffix: str = "") -> "Arch":
        return cls(*divmod(number, 10), suffix)

    @property
    def plain(self) -> "Arch":
        return Arch(self.major, self.minor)

    @property
    def code(self) -> str:
        return f"{self.major}{self.minor}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"


@dataclass(frozen=True, order=True)
class Target:
    """One kind of device code to emit or to expect: machine code or PTX, for one architecture."""

    arch: Arch
    kind: Literal["cubin", "ptx"] = "cubin"


@dataclass(frozen=True)
class GpuModel:
    """The products that share one compute capability."""

    arch: Arch
    first_cuda: Cuda
    names: tuple[str, ...]
    other_names: tuple[str, ...] = ()  # understood when typed, but not shown

    @property
    def name(self) -> str:
        return ", ".join(self.names)


def _geforce(series: int) -> tuple[str, ...]:
    return tuple(f"RTX {series}{tier}" for tier in (50, 60, 70, 80))


GPU_MODELS = (
    GpuModel(Arch(6, 0), Cuda(8, 0), ("P100",)),
    GpuModel(Arch(6, 1), Cuda(8, 0), ("GTX 1080", "P40")),
    GpuModel(Arch(7, 0), Cuda(9, 0), ("V100",)),
    GpuModel(Arch(7, 5), Cuda(10, 0), ("T4", "RTX 2080"), ("RTX 2060", "RTX 2070")),
    GpuModel(Arch(8, 0), Cuda(11, 0), ("A100", "A30"), ("A800",)),
    GpuModel(Arch(8, 6), Cuda(11, 1), ("RTX 3090", "A10", "A40"), ("A10G", *_geforce(30))),
    GpuModel(Arch(8, 7), Cuda(11, 4), ("Jetson Orin",)),
    GpuModel(Arch(8, 9), Cuda(11, 8), ("RTX 4090", "L4", "L40S"), ("L40", *_geforce(40))),
    GpuModel(Arch(9, 0), Cuda(11, 8), ("H100", "H200", "GH200"), ("H20", "H800")),
    GpuModel(Arch(10, 0), Cuda(12, 8), ("B200", "GB200")),
    GpuModel(Arch(10, 3), Cuda(12, 9), ("B300", "GB300")),
    GpuModel(Arch(11, 0), Cuda(13, 0), ("Jetson Thor",)),
    GpuModel(Arch(12, 0), Cuda(12, 8), ("RTX 5090", "RTX PRO 6000"), _geforce(50)),
    GpuModel(Arch(12, 1), Cuda(12, 9), ("DGX Spark",)),
)
MODEL_OF = {model.arch: model for model in GPU_MODELS}
# Stands for every GPU that only PTX can reach.
FUTURE_GPU = Arch(99, 0)


def describe_gpu(arch: Arch) -> str:
    model = MODEL_OF.get(arch.plain)
    return f"{arch.plain} ({model.names[0]})" if model else str(arch.plain)


# The most that one block may have, in KiB, by the CUDA programming guide.
_SHARED_MEMORY = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}
_SHARED_MEMORY |= dict.fromkeys((90, 100, 103, 110), 227)


def most_shared_memory(gpu: Arch) -> int:
    """In bytes. A GPU that is not listed gets the most, and only a launch on it can tell."""
    return 1024 * _SHARED_MEMORY.get(int(gpu.plain.code), max(_SHARED_MEMORY.values()))


# NVIDIA promises no binary compatibility to or from these parts.
TEGRA = frozenset(map(Arch.from_number, (32, 53, 62, 72, 87, 88, 101, 110)))


def runs_on(code: Target, gpu: Arch) -> bool:
    arch, gpu = code.arch.plain, gpu.plain
    if arch == gpu:
        return True
    if code.arch.suffix == "a" or arch > gpu:
        return False
    if code.kind == "ptx" and not code.arch.suffix:
        return True
    return arch.major == gpu.major and arch not in TEGRA and gpu not in TEGRA


def best_code(choices: Iterable[Target], gpu: Arch) -> Target | None:
    """What the driver would load: the newest cubin that runs, or else the newest such PTX."""
    usable = (code for code in choices if runs_on(code, gpu))
    return max(usable, key=lambda code: (code.kind == "cubin", code.arch), default=None)
