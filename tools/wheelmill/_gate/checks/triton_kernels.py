"""Part of gpu-coverage: precompiled Triton kernels are what they say, for every promised GPU."""

import base64
from collections.abc import Iterator, Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.declare import declaration
from wheelmill._gate.finding import Finding, Outcomes
from wheelmill._gate.promise import Promise
from wheelmill._profile.gpu_support import Unit
from wheelmill._targets.gpus import Arch, describe_gpu, most_shared_memory, runs_on
from wheelmill._wheel.facts import Facts, TritonCubin, TritonFolder

_CHECK = "gpu-coverage"


def check(facts: Facts, units: Sequence[Unit], promise: Promise) -> Outcomes:
    for folder in facts.triton:
        if faults := list(dict.fromkeys(_faults(facts, folder))):
            message = (
                f"{folder.path} is not what its list of kernels says: {listing(faults, 3)}. Users "
                "get Triton's JIT or a failed launch. Build the wheel again."
            )
            yield Finding(_CHECK, "error", folder.path, message)
    for unit in units:
        name = unit.library.path
        gpus = filter(unit.is_meant_for, promise.gpus)
        if lacking := [gpu for gpu in gpus if not _can_launch(facts, name, gpu)]:
            message = (
                f"The Triton kernel {name} has no cubin that runs on "
                f"{listing(map(describe_gpu, lacking), 12)}, so users there need Triton and a C "
                f"compiler. Have the script launch it for every GPU. {declaration([unit], units)}"
            )
            yield Finding(_CHECK, "error", name, message)


def _can_launch(facts: Facts, kernel: str, gpu: Arch) -> bool:
    folders = (folder for folder in facts.triton if runs_on(folder.target, gpu))
    cubins = (cubin for folder in folders for cubin in folder.cubins if cubin.kernel == kernel)
    return any(cubin.shared_memory <= most_shared_memory(gpu) for cubin in cubins)


def _faults(facts: Facts, folder: TritonFolder) -> Iterator[str]:
    for cubin in folder.cubins:
        if fault := _fault_of(facts, folder, cubin):
            yield f"{cubin.path.rpartition('/')[2]} {fault}"
    for module, sha256 in folder.sources.items():
        if (path := facts.modules.get(module)) and _differs(facts, path, sha256):
            yield f"{path} has changed since the kernels were compiled"


def _fault_of(facts: Facts, folder: TritonFolder, cubin: TritonCubin) -> str | None:
    if not cubin.code:
        return "is missing or unreadable"
    if _differs(facts, cubin.path, cubin.sha256):
        return "has another hash"
    if cubin.code.target != folder.target:
        return f"is for {cubin.code.arch_name}"
    return None if cubin.entry in cubin.code.kernels else f"lacks {cubin.entry}"


def _differs(facts: Facts, path: str, sha256: str) -> bool:
    algorithm, _, spelled = (facts.files[path].hash or "").partition("=")
    return algorithm == "sha256" and base64.urlsafe_b64decode(f"{spelled}=").hex() != sha256
