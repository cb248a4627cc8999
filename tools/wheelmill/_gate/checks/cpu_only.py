"""cuda-label/cpu: a wheel that is labelled for the CPU needs nothing of CUDA."""

import re
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelmill._base.errors import listing
from wheelmill._gate.terms import Finding, Outcomes, Skipped
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.label import cuda_in_name
from wheelmill._targets.libraries import is_driver, is_nvidias_package, is_toolkit, is_torchs_cuda
from wheelmill._wheel.facts import Facts, Library, is_sample

# A CUDA build of torch defines these for whatever links libtorch, and a CPU build does not.
_CUDA_SYMBOL = re.compile(
    r"(__)?cuda[A-Z]|(cublas|cusparse|cusolver|cufft|cudnn|nccl)[A-Z]|_Z[A-Z]*N[A-Z]*(3c10|2at)4cuda"
    r"|(aoti_)?torch_(?!device_type_)\w*cuda"
)
_CUDA_PACKAGES = ("cuda-toolkit", "cuda-python", "cuda-bindings")
_BUILD_WITHOUT = "Build it with the project's switch for CUDA off, or label it for its CUDA."


def check(facts: Facts) -> Outcomes:
    if unread := [f"{file.path} ({file.reason})" for file in facts.unread if file.is_library]:
        yield Skipped("cuda-label", f"not read: {listing(unread, 1)}.")
    faults = [(lib.path, fault) for lib in facts.libraries if (fault := _fault_of(lib, facts))]
    loose = [*(code.path for code in facts.loose_code), *(each.path for each in facts.triton)]
    faults += ((path, "is device code") for path in loose if not is_sample(path))
    for path, fault in faults:
        message = (
            f"{path} {fault}, but the wheel is labelled for the CPU, and its users have no CUDA. "
            f"{_BUILD_WITHOUT}"
        )
        yield Finding("cuda-label/cpu", "error", path, message)
    if wanted := list(_cuda_requirements(facts)):
        message = (
            f"{facts.name} is labelled for the CPU, but requires {listing(wanted)}, so its users "
            "download CUDA. Require that of the CUDA wheels alone: in a matrix, as `dependencies` "
            "under `for-cuda`."
        )
        yield Finding("cuda-label/cpu", "error", facts.name, message)


def is_of_cuda(name: str) -> bool:
    return is_toolkit(name) or is_driver(name) or is_torchs_cuda(name)


def _fault_of(library: Library, facts: Facts) -> str | None:
    if not library.is_extension_module and is_of_cuda(library.soname or library.name):
        return "is a copy of one of CUDA's libraries"
    if library.images:
        return "holds device code"
    if linked := list(filter(is_of_cuda, library.needed)):
        return f"links {listing(linked)}"
    if calls := sorted(filter(_CUDA_SYMBOL.match, library.imports - facts.exports)):
        return f"calls {listing([short_name(demangle(name)) for name in calls], 3)}"
    return None


def _cuda_requirements(facts: Facts) -> Iterator[Requirement]:
    for requirement in facts.distribution.requirements.required if facts.distribution else ():
        name = canonicalize_name(requirement.name)
        # As in cupy-cuda12x, jax[cuda12] and torch==2.10.0+cu128.
        words = (name, *requirement.extras, str(requirement.specifier))
        if is_nvidias_package(name) or name in _CUDA_PACKAGES or any(map(cuda_in_name, words)):
            yield requirement
