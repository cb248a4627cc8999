"""GPUs: their compute capabilities and products, what code runs on each, and how it is spelled."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.cuda import Cuda

_CAPABILITY = re.compile(
    r"(?P<prefix>sm_?|compute_?)?(?:(?P<major>\d{1,2})\.(?P<minor>\d)|(?P<number>\d{2,3}))"
    r"(?P<suffix>[af])?(?P<mode>-real|-virtual)?",
    re.ASCII,
)
_EXAMPLES = "8.0, 80, sm_80, 9.0a, 100f, 12.0+PTX, 120-real or 120-virtual"
_OLDEST_MAJOR = 3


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

    @property
    def name(self) -> str:
        return ", ".join(self.names)


def _series(start: str, ends: str) -> tuple[str, ...]:
    return tuple(start + end for end in ends.split(","))


# Understood when typed, but not shown in tables.
_OTHER_NAMES = {
    "6.0": ("Quadro GP100",),
    "6.1": (
        *("P4", "TITAN Xp"),
        *_series("GTX 10", "50,60,70"),
        *_series("Quadro P", "1000,2000,4000,5000,6000"),
    ),
    "7.0": ("V100S", "TITAN V", "Quadro GV100"),
    "7.5": (
        *("T4G", "T400", "T600", "T1000", "TITAN RTX"),
        *_series("GTX 16", "50,60"),
        *_series("RTX 20", "60,70"),
        *_series("Quadro RTX ", "4000,5000,6000,8000"),
    ),
    "8.0": ("A800",),
    "8.6": (
        *("A2", "A10G", "A16", "RTX 2050"),
        *_series("RTX 30", "50,60,70,80"),
        *_series("RTX A", "1000,2000,3000,4000,4500,5000,5500,6000"),
    ),
    "8.7": ("Orin",),
    "8.9": (
        *("L20", "L40"),
        *_series("RTX 40", "50,60,70,80"),
        *_series("RTX ", "2000 Ada,4000 Ada,4000 SFF Ada,4500 Ada,5000 Ada,5880 Ada,6000 Ada"),
    ),
    "9.0": ("H20", "H800"),
    "11.0": ("Thor",),
    "12.0": (*_series("RTX 50", "50,60,70,80"), *_series("RTX PRO ", "2000,4000,4500,5000")),
    "12.1": ("GB10",),
}
GPU_MODELS = (
    GpuModel(Arch(6, 0), Cuda(8, 0), ("P100",)),
    GpuModel(Arch(6, 1), Cuda(8, 0), ("GTX 1080", "P40")),
    GpuModel(Arch(7, 0), Cuda(9, 0), ("V100",)),
    GpuModel(Arch(7, 5), Cuda(10, 0), ("T4", "RTX 2080")),
    GpuModel(Arch(8, 0), Cuda(11, 0), ("A100", "A30")),
    GpuModel(Arch(8, 6), Cuda(11, 1), ("RTX 3090", "A10", "A40")),
    GpuModel(Arch(8, 7), Cuda(11, 4), ("Jetson Orin",)),
    GpuModel(Arch(8, 9), Cuda(11, 8), ("RTX 4090", "L4", "L40S")),
    GpuModel(Arch(9, 0), Cuda(11, 8), ("H100", "H200", "GH200")),
    GpuModel(Arch(10, 0), Cuda(12, 8), ("B200", "GB200")),
    GpuModel(Arch(10, 3), Cuda(12, 9), ("B300", "GB300")),
    GpuModel(Arch(11, 0), Cuda(13, 0), ("Jetson Thor",)),
    GpuModel(Arch(12, 0), Cuda(12, 8), ("RTX 5090", "RTX PRO 6000")),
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


PRODUCTS = {
    name: gpu.arch
    for gpu in GPU_MODELS
    for name in (*gpu.names, *_OTHER_NAMES.get(str(gpu.arch), ()))
}
_PRODUCT_BY_KEY = {name.replace(" ", "").upper(): name for name in PRODUCTS}
# People leave out the start of RTX 4090 and RTX A6000.
_ENDINGS = Counter(name.split()[-1].upper() for name in PRODUCTS)
_SHORT_NAMES = {
    ending: name
    for name in PRODUCTS
    if _ENDINGS[ending := name.split()[-1].upper()] == 1 and re.fullmatch(r"[A-Z]?\d{4}", ending)
}
# As nvidia-smi prints one, too: NVIDIA A100-SXM4-80GB.
_PRODUCT = (
    rf"(?i)(?:(?:nvidia|geforce|tesla)[ -]*)*({'|'.join(PRODUCTS).replace(' ', '[ -]?')})"
    r"(?:[ -](?:sxm\d?|pcie|nvl|hbm\de?|\d+gb|ti|super|laptop|gpu))*"
)


def gpu_words(text: str) -> list[str]:
    """Part a list at `;`, `,` and spaces, but not at those inside a product's name."""
    pattern = rf"{_PRODUCT}(?:\+ptx)?(?![^;,\s])|[^;,\s]+"
    return [match[0] for match in re.finditer(pattern, re.sub(r"\s*\+\s*", "+", text))]


def product_name(word: str) -> str | None:
    match = re.fullmatch(_PRODUCT, word, re.ASCII)
    if not match:
        return _SHORT_NAMES.get(word.upper())
    return _PRODUCT_BY_KEY[re.sub("[ -]", "", match[1].upper())]


def parse_targets(text: str) -> tuple[Target, ...]:
    """Sorted, and distinct."""
    if not (words := gpu_words(text)):
        raise InputError("bad-gpu", f"The GPU list is empty. Name GPUs like {_EXAMPLES}.")
    return tuple(sorted({target for word in words for target in _parse_word(word)}))


def _parse_word(word: str) -> list[Target]:
    if word.lower().endswith("+ptx"):
        arch = _parse_one(word[: -len("+ptx")]).arch
        return [Target(arch), Target(arch, "ptx")]
    return [_parse_one(word)]


def _parse_one(word: str) -> Target:
    if product := product_name(word):
        return Target(PRODUCTS[product])
    if word.isascii() and word.isdigit() and 5 <= int(word[:3]) <= 12:
        raise InputError("bad-gpu", f"'{word}' is not a GPU. Did you mean '{word}.0'?")
    match = _CAPABILITY.fullmatch(word.lower())
    if match:
        number = int(match["number"] or match["major"] + match["minor"])
        arch = Arch.from_number(number, match["suffix"] or "")
    if not match or arch.major < _OLDEST_MAJOR:
        message = f"'{word}' is not a GPU. Write a compute capability like {_EXAMPLES}."
        if re.match(r"(?i)(?!sm|compute)[a-z]", word):
            message += f" Or name a product that wheelmill knows. {suggest(word.upper(), PRODUCTS)}"
        raise InputError("bad-gpu", message)
    is_compute = (match["prefix"] or "").startswith("compute")
    if is_compute and match["mode"] == "-real":
        raise InputError(
            "bad-gpu",
            f"'{word}' asks for PTX (compute_) and for machine code (-real). "
            f"Write {arch} for machine code, or {arch}+PTX for both.",
        )
    return Target(arch, "ptx" if is_compute or match["mode"] == "-virtual" else "cubin")


def format_targets(targets: Iterable[Target], separator: str = ";") -> str:
    """The spelling for people and stored files. `parse_targets` reads it back unchanged."""
    return separator.join(
        f"{arch.code}-virtual" if kinds == {"ptx"} else _torch_word(arch, kinds)
        for arch, kinds in _kinds_by_arch(targets).items()
    )


def for_torch(targets: Iterable[Target]) -> str:
    """TORCH_CUDA_ARCH_LIST. It has no way to ask for PTX alone, so that brings a cubin too."""
    return ";".join(_torch_word(arch, kinds) for arch, kinds in _kinds_by_arch(targets).items())


def for_cmake(targets: Iterable[Target]) -> str:
    """CUDAARCHS and CMAKE_CUDA_ARCHITECTURES."""
    return ";".join(
        f"{target.arch.code}-{'virtual' if target.kind == 'ptx' else 'real'}" for target in targets
    )


def for_nvcc(targets: Iterable[Target]) -> list[str]:
    return [f"-gencode=arch=compute_{t.arch.code},code={nvcc_code(t)}" for t in targets]


def nvcc_code(target: Target) -> str:
    return f"{'compute' if target.kind == 'ptx' else 'sm'}_{target.arch.code}"


def _kinds_by_arch(targets: Iterable[Target]) -> dict[Arch, set[str]]:
    kinds: dict[Arch, set[str]] = {}
    for target in sorted(targets):
        kinds.setdefault(target.arch, set()).add(target.kind)
    return kinds


def _torch_word(arch: Arch, kinds: set[str]) -> str:
    return f"{arch}+PTX" if "ptx" in kinds else str(arch)
