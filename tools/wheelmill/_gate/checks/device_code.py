"""Part of gpu-coverage: device code that is not what it seems, and exceptions that excuse none."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wheelmill._base.errors import listing
from wheelmill._gate.declare import declaration
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if
from wheelmill._profile.gpu_support import Unit, own_gpus, path_matches
from wheelmill._profile.symbols import demangle, short_name
from wheelmill._targets.gpus import Arch, best_code, describe_gpu, most_shared_memory, runs_on
from wheelmill._wheel.facts import Facts, Image, Library, LooseCode, TritonCubin, TritonFolder

_CHECK = "gpu-coverage"


def check_unknown(units: Sequence[Unit], promise: Promise) -> Outcomes:
    path = units[0].library.path
    unknown = [entry for unit in units for entry in unit.fatbin.unknown_entries]
    if unknown:
        message = (
            f"{path} holds device code that wheelmill cannot read: "
            f"{listing(dict.fromkeys(unknown))}. It counts for no GPU, and may fail to load. Build "
            "plain cubins or PTX (no --concat, and link LTO code), or upgrade wheelmill."
        )
        # A loose file of LTO IR is meant for a linker that the package runs.
        is_excused = all(
            unit.exceptions or unit.is_bundled or unit.is_loose
            for unit in units
            if unit.fatbin.unknown_entries
        )
        yield Finding(
            "gpu-coverage/unreadable", error_if(promise.targets and not is_excused), path, message
        )
        yield Skipped(_CHECK, f"{path} holds entries that could not be read.")


def check_misnamed(facts: Facts) -> Outcomes:
    files: list[Library | LooseCode] = [*facts.libraries, *facts.loose_code]
    for file in files:
        pairs = dict.fromkeys(
            f"code for sm_{image.stated_target.arch.code} under a header for {image.arch_name}"
            for fatbin in file.fatbins
            for image in fatbin.images
            if image.stated_target
        )
        if pairs:
            message = (
                f"{file.path} holds {listing(pairs)}. The driver picks an entry by its header, so "
                "a GPU gets code that was made for another, and loading it can fail with 'device "
                "kernel image is invalid'. Compile it again, and check whatever packs or edits its "
                "fatbins."
            )
            yield Finding("gpu-coverage/wrong-header", "error", file.path, message)


def check_empty_kernels(units: Sequence[Unit], promise: Promise) -> Outcomes:
    library = units[0].library
    hollow: dict[str, set[str]] = defaultdict(set)
    for unit in units:
        cubins = [image for image in unit.fatbin.images if image.target.kind == "cubin"]
        # Before sm_75 the instructions differ, and an empty kernel is not recognised.
        known = [image for image in cubins if image.target.arch >= Arch(7, 5)]
        real = frozenset().union(*(image.kernels - image.empty_kernels for image in known))
        for image in known:
            if _is_used(image, unit, promise):
                hollow[image.arch_name] |= real & image.empty_kernels if image.kernels else real
    if arches := [arch for arch, kernels in hollow.items() if kernels]:
        kernels = sorted(set().union(*hollow.values()))
        names = dict.fromkeys(short_name(demangle(kernel)) for kernel in kernels)
        message = (
            f"In {library.path}, kernels that have code for other GPUs are empty for "
            f"{listing(arches, 8)}: {listing(names)} ({len(kernels)} in all). A launch there "
            "traps, or succeeds and computes nothing. Check their __CUDA_ARCH__ guards, or declare "
            "an exception with the GPUs that they serve."
        )
        yield Finding("gpu-coverage/empty-kernel", "warning", library.path, message)


def _is_used(image: Image, unit: Unit, promise: Promise) -> bool:
    gpus = promise.gpus or (image.target.arch.plain,)
    return any(
        unit.is_meant_for(gpu) and best_code(unit.fatbin.targets, gpu) == image.target
        for gpu in gpus
    )


def check_triton_kernels(facts: Facts, units: Sequence[Unit], promise: Promise) -> Outcomes:
    for folder in facts.triton:
        if faults := list(dict.fromkeys(_faults(facts, folder))):
            message = (
                f"{folder.path} is not what its list of kernels says: {listing(faults, 3)}. Users "
                "get Triton's JIT or a failed launch. Build the wheel again."
            )
            yield Finding("gpu-coverage/triton-damaged", "error", folder.path, message)
    for unit in units:
        name = unit.library.path
        gpus = filter(unit.is_meant_for, promise.gpus)
        if lacking := [gpu for gpu in gpus if not _can_launch(facts, name, gpu)]:
            message = (
                f"The Triton kernel {name} has no cubin that runs on "
                f"{listing(map(describe_gpu, lacking), 12)}, so users there need Triton and a C "
                f"compiler. Have the script launch it for every GPU. {declaration([unit], units)}"
            )
            yield Finding("gpu-coverage/triton-gap", "error", name, message)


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
    algorithm, _, spelled = facts.files[path].hash.partition("=")
    return algorithm == "sha256" and base64.urlsafe_b64decode(f"{spelled}=").hex() != sha256


def check_stale_exceptions(facts: Facts, units: Sequence[Unit], promise: Promise) -> Outcomes:
    for exception in promise.gpu_exceptions:
        selected = [unit for unit in units if exception in unit.exceptions]
        gpus = promise.gpus or own_gpus(units)
        excused = [gpu for gpu in gpus if not any(runs_on(code, gpu) for code in exception.targets)]
        if selected:
            is_unneeded = all(
                u.serves(gpu) and not _has_stubs(u) for u in selected for gpu in excused
            )
            if exception.cuda or not excused or not is_unneeded:
                continue
            state = f"is not needed: that code also runs on {listing(excused)}"
        elif promise.gpus and len(excused) == len(gpus):
            continue  # a wheel for other GPUs may leave that code out
        elif exception.cuda and any(
            path_matches(library.path, exception.library or "") for library in facts.libraries
        ):
            continue
        else:
            state = "matches no device code"
            if exception.source and not any(unit.fatbin.source for unit in units):
                state += ", as none names its source (compile with -Xfatbin=--ident=PATH)"
        selectors = filter(None, (exception.library, exception.source, exception.kernel))
        message = (
            f"The GPU exception for {' '.join(map(repr, selectors))} {state}. A stale exception "
            "can hide a real gap. Correct it or remove it."
        )
        yield Finding("gpu-coverage/stale-exception", "warning", facts.name, message)


def _has_stubs(unit: Unit) -> bool:
    cubins = (image for image in unit.fatbin.images if image.target.kind == "cubin")
    return any(image.empty_kernels or not image.kernels for image in cubins)
