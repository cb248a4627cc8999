"""What names promise: `+cu128.sm90`, `+cu12torch2.8cxx11abiTRUE`, `cupy-cuda12x`."""

import re
from dataclasses import dataclass

from wheelmill._targets.gpus import Arch, Target
from wheelmill._targets.rules import CudaVersion

_CUDA = re.compile(
    r"(?<![a-z])cu(?:da)?_?(?P<major>1[0-9]|[89](?=[0-9]))(?:\.?(?P<minor>[0-9]))?(?![0-9])"
)
_GPU = re.compile(r"(?<![b-eg-z])sm([3-9][0-9]|1[0-9]{2})(?![0-9])([af](?![a-rt-z]))?")
_TORCH = re.compile(r"torch([0-9])\.([0-9]{1,2})(?![0-9])")
_CXX11_ABI = re.compile(r"cxx11\.?abi(true|false)")


def cuda_in_name(name: str) -> CudaVersion | None:
    match = _CUDA.search(name.lower())
    return tuple(int(part) for part in match.groups() if part) if match else None


def without_cuda_version(name: str) -> str:
    """Equal for libraries that stand side by side, such as x_cuda118.so and x_cuda128.so."""
    return _CUDA.sub("cuda", name.lower())


@dataclass(frozen=True)
class Label:
    cuda: CudaVersion | None = None
    targets: tuple[Target, ...] = ()
    torch: tuple[int, int] | None = None
    cxx11_abi: bool | None = None

    @classmethod
    def parse(cls, name: str, local_version: str | None) -> "Label":
        local = (local_version or "").lower()
        arches = (Arch.from_number(int(number), suffix) for number, suffix in _GPU.findall(local))
        torch = _TORCH.search(local)
        cxx11_abi = _CXX11_ABI.search(local)
        return cls(
            cuda=cuda_in_name(local) or cuda_in_name(name),
            targets=tuple(sorted(set(map(Target, arches)))),
            torch=(int(torch[1]), int(torch[2])) if torch else None,
            cxx11_abi=cxx11_abi[1] == "true" if cxx11_abi else None,
        )
