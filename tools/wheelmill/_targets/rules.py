"""Which device code runs on which GPU, and under which driver, from NVIDIA's guides."""

from collections.abc import Iterable
from dataclasses import dataclass

from wheelmill._targets.gpus import TOOLKIT_TARGETS, Arch, Target

# (12, 8), or (12,) where only the major version is known.
CudaVersion = tuple[int, ...]


@dataclass(frozen=True)
class GpuModel:
    """The products that share one compute capability."""

    arch: Arch
    names: tuple[str, ...]
    first_cuda: CudaVersion

    @property
    def name(self) -> str:
        return ", ".join(self.names)


GPU_MODELS = (
    GpuModel(Arch(6, 0), ("P100",), (8, 0)),
    GpuModel(Arch(6, 1), ("GTX 1080", "P40"), (8, 0)),
    GpuModel(Arch(7, 0), ("V100",), (9, 0)),
    GpuModel(Arch(7, 5), ("T4", "RTX 2080"), (10, 0)),
    GpuModel(Arch(8, 0), ("A100", "A30"), (11, 0)),
    GpuModel(Arch(8, 6), ("RTX 3090", "A10", "A40"), (11, 1)),
    GpuModel(Arch(8, 7), ("Jetson Orin",), (11, 4)),
    GpuModel(Arch(8, 9), ("RTX 4090", "L4", "L40S"), (11, 8)),
    GpuModel(Arch(9, 0), ("H100", "H200", "GH200"), (11, 8)),
    GpuModel(Arch(10, 0), ("B200", "GB200"), (12, 8)),
    GpuModel(Arch(10, 3), ("B300", "GB300"), (12, 9)),
    GpuModel(Arch(11, 0), ("Jetson Thor",), (13, 0)),
    GpuModel(Arch(12, 0), ("RTX 5090", "RTX PRO 6000"), (12, 8)),
    GpuModel(Arch(12, 1), ("DGX Spark",), (12, 9)),
)
_MODEL_OF = {gpu.arch: gpu for gpu in GPU_MODELS}
KNOWN_ARCHES = frozenset(arch.plain for arches in TOOLKIT_TARGETS.values() for arch in arches)

# NVIDIA promises no binary compatibility to or from these parts.
TEGRA = frozenset(map(Arch.from_number, (32, 53, 62, 72, 87, 88, 101, 110)))

# The Linux driver branch that came with each toolkit. Windows branches have the same numbers.
_DRIVER_OF_TOOLKIT: dict[CudaVersion, int] = {
    (8, 0): 367, (9, 0): 384, (9, 1): 390, (9, 2): 396, (10, 0): 410, (10, 1): 418, (10, 2): 440,
    (11, 0): 450, (11, 1): 455, (11, 2): 460, (11, 3): 465, (11, 4): 470, (11, 5): 495,
    (11, 6): 510, (11, 7): 515, (11, 8): 520,
    (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550, (12, 5): 555,
    (12, 6): 560, (12, 8): 570, (12, 9): 575,
    (13, 0): 580, (13, 1): 590, (13, 2): 595,
}  # fmt: skip
_FIRST_MAJOR_WITH_MINOR_COMPATIBILITY = 11
ZSTD_DRIVER = 550

# From PTX 7.0 on, ISA X.y came with CUDA (X + 4).y, but for these. 12.5 and 12.6 share 8.5.
_TOOLKIT_OF_ODD_PTX = {(8, 5): (12, 6), (8, 6): (12, 8), (8, 7): (12, 8), (8, 8): (12, 9)}
_TOOLKIT_OF_OLD_PTX = {(6, 0): (9, 0), (6, 1): (9, 1), (6, 2): (9, 2), (6, 3): (10, 0),
                       (6, 4): (10, 1), (6, 5): (10, 2)}  # fmt: skip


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


def gpus_named(targets: Iterable[Target]) -> tuple[Arch, ...]:
    """The GPUs that a list promises. `9.0a` names 9.0, and `10.0f` its whole family."""
    gpus = set()
    for target in targets:
        gpus.add(target.arch.plain)
        if target.arch.suffix == "f":
            gpus.update(gpu for gpu in KNOWN_ARCHES if runs_on(target, gpu))
    return tuple(sorted(gpus))


def describe_gpu(arch: Arch) -> str:
    gpu = _MODEL_OF.get(arch.plain)
    return f"{arch.plain} ({gpu.names[0]})" if gpu else str(arch.plain)


def cuda_version(text: str) -> CudaVersion:
    return tuple(map(int, text.split(".")[:2]))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def toolkit_of_ptx(major: int, minor: int) -> CudaVersion:
    if major < 7:
        return _TOOLKIT_OF_OLD_PTX.get((major, minor), (8, 0))
    return _TOOLKIT_OF_ODD_PTX.get((major, minor), (major + 4, minor))


def driver_for_ptx(cuda: CudaVersion) -> int:
    """The toolkit's own driver. For a toolkit that is newer than the table, a lower bound."""
    earlier = [driver for toolkit, driver in _DRIVER_OF_TOOLKIT.items() if toolkit <= (*cuda, 0)]
    return max(earlier, default=min(_DRIVER_OF_TOOLKIT.values()))


def driver_for_cubins(cuda: CudaVersion) -> int:
    """Machine code runs on any driver of its major version."""
    return driver_for_ptx(cuda[:1] if cuda[0] >= _FIRST_MAJOR_WITH_MINOR_COMPATIBILITY else cuda)


def driver_for_gpu(arch: Arch) -> int:
    """The driver of the first toolkit that targets the GPU, or 0 where that is not known."""
    if gpu := _MODEL_OF.get(arch.plain):
        return driver_for_ptx(gpu.first_cuda)
    able = [cuda for cuda, arches in TOOLKIT_TARGETS.items() if arch.plain in arches]
    # What the table's oldest toolkit targets may be far older than it.
    if not able or able[0] == next(iter(TOOLKIT_TARGETS)):
        return 0
    return driver_for_ptx(cuda_version(able[0]))
