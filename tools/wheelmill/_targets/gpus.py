"""GPU targets: how people spell them, how build tools spell them, and what each toolkit offers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from wheelmill._base.errors import InputError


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


def _arches(codes: str) -> frozenset[Arch]:
    return frozenset(
        Arch.from_number(int(code.rstrip("af")), code.lstrip("0123456789"))
        for code in codes.split()
    )


_CUDA_12_6 = _arches("50 52 53 60 61 62 70 72 75 80 86 87 89 90 90a")
_CUDA_12_8 = _CUDA_12_6 | _arches("100 100a 101 101a 120 120a")
_CUDA_12_9 = _CUDA_12_8 | _arches("100f 101f 103 103a 103f 120f 121 121a 121f")
_CUDA_13_0 = _arches(
    "75 80 86 87 88 89 90 90a 100 100a 100f 103 103a 103f 110 110a 110f 120 120a 120f 121 121a 121f"
)
TOOLKIT_TARGETS = {
    "12.6": _CUDA_12_6,
    "12.8": _CUDA_12_8,
    "12.9": _CUDA_12_9,
    "13.0": _CUDA_13_0,
    "13.4": _CUDA_13_0 | _arches("107 107a 107f"),
}
_RENAMED_IN_CUDA_13 = {Arch(10, 1): Arch(11, 0)}

_SPELLING = re.compile(
    r"(?P<prefix>sm_?|compute_?)?(?:(?P<major>\d{1,2})\.(?P<minor>\d)|(?P<number>\d{2,3}))"
    r"(?P<suffix>[af])?(?P<mode>\+ptx|-real|-virtual)?",
    re.ASCII,
)
_EXAMPLES = "8.0, 80, sm_80, 9.0a, 100f, 12.0+PTX, 120-real or 120-virtual"
_OLDEST_MAJOR = 3


def parse_targets(text: str) -> tuple[Target, ...]:
    """Read a list parted by `;`, `,` or spaces into sorted, distinct targets."""
    words = re.findall(r"[^;,\s]+", re.sub(r"\s*\+\s*", "+", text))
    if not words:
        raise InputError(f"The GPU list is empty. Name GPUs like {_EXAMPLES}.")
    return tuple(sorted({target for word in words for target in _parse_word(word)}))


def _parse_word(word: str) -> list[Target]:
    if word.isascii() and word.isdigit() and 5 <= int(word[:3]) <= 12:
        raise InputError(f"'{word}' is not a GPU. Did you mean '{word}.0'?")
    match = _SPELLING.fullmatch(word.lower())
    if match:
        number = int(match["number"] or match["major"] + match["minor"])
        arch = Arch.from_number(number, match["suffix"] or "")
    if not match or arch.major < _OLDEST_MAJOR:
        raise InputError(f"'{word}' is not a GPU. Write a compute capability like {_EXAMPLES}.")
    if match["mode"] == "+ptx":
        return [Target(arch), Target(arch, "ptx")]
    is_virtual = match["mode"] == "-virtual" or (match["prefix"] or "").startswith("compute")
    return [Target(arch, "ptx" if is_virtual else "cubin")]


def format_targets(targets: Iterable[Target]) -> str:
    """The spelling for people and stored files. `parse_targets` reads it back unchanged."""
    return ";".join(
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
    return [
        f"-gencode=arch=compute_{target.arch.code},"
        f"code={'compute' if target.kind == 'ptx' else 'sm'}_{target.arch.code}"
        for target in targets
    ]


def _kinds_by_arch(targets: Iterable[Target]) -> dict[Arch, set[str]]:
    kinds: dict[Arch, set[str]] = {}
    for target in sorted(targets):
        kinds.setdefault(target.arch, set()).add(target.kind)
    return kinds


def _torch_word(arch: Arch, kinds: set[str]) -> str:
    return f"{arch}+PTX" if "ptx" in kinds else str(arch)


def why_toolkit_cannot_target(cuda: str, arch: Arch) -> str | None:
    """None when it can. `cuda` is a key of TOOLKIT_TARGETS."""
    if arch in TOOLKIT_TARGETS[cuda]:
        return None
    able = [version for version, arches in TOOLKIT_TARGETS.items() if arch in arches]
    if not able:
        return f"no known toolkit targets {arch}"
    order = list(TOOLKIT_TARGETS)
    if order.index(able[0]) > order.index(cuda):
        return f"{arch} needs CUDA {able[0]} or later"
    if renamed := _RENAMED_IN_CUDA_13.get(arch.plain):
        return f"CUDA 13 renamed {arch} to {renamed}{arch.suffix}"
    return f"{arch} was dropped after CUDA {able[-1]}"
