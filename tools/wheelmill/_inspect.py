"""What `inspect` tells of a wheel."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from wheelmill._base.calls import Result, public, text_of
from wheelmill._base.files import AnyPath
from wheelmill._gate.terms import Promise
from wheelmill._profile.gpu_support import pattern_for
from wheelmill._profile.profile import Profile
from wheelmill._targets.gpus import GPU_MODELS, GpuModel
from wheelmill._targets.toolkits import is_driver_known
from wheelmill._wheel.facts import Distribution, Facts, Library, LooseCode
from wheelmill._wheel.read import read_subject


class Images(NamedTuple):
    kind: str  # cubin or ptx
    arch: str  # such as sm_90a
    count: int  # type: ignore[assignment]
    size: int


class Binary(NamedTuple):
    path: str
    machine: str | None  # the CPU of a library
    size: int
    needed: tuple[str, ...]  # the libraries that are loaded with it
    toolkits: tuple[str, ...]  # the CUDA versions that made its device code
    images: tuple[Images, ...]  # cubins first
    bytes: Mapping[str, int]  # the size of each row of `images`, by a key like "cubin sm_80"
    unknown: tuple[str, ...]  # device code that was not understood
    amd_gpus: tuple[str, ...]  # those that its HIP code is for, such as gfx942


class TritonLaunches(NamedTuple):
    kernel: str
    arch: str
    triton: str  # the version that compiled it
    launches: int
    size: int


class UnreadFile(NamedTuple):
    path: str
    reason: str


class GpuRow(NamedTuple):
    gpu: str  # a compute capability
    names: tuple[str, ...]  # products that have it
    support: str  # native, ptx, partly, none or unknown
    driver: int | None  # the oldest branch that runs all of its kernels
    driver_for_some: int | None  # an older one, which runs a part
    for_other_gpus: int  # source files that have no code for it, and are taken to need none


class Needs(NamedTuple):
    glibc: str | None
    glibcxx: str | None
    python: str | None  # a range of versions
    torch_abi: str | None  # stable or unstable
    stable_torch_since: str | None
    torch: str | None  # the range that it declares


class WheelVariant(NamedTuple):
    label: str
    properties: Mapping[str, Mapping[str, list[str]]] | None  # by namespace and feature


@dataclass(frozen=True)
class Inspection(Result):
    name: str
    size: int
    libraries: tuple[Binary, ...]  # those with CUDA code
    host_libraries: tuple[Binary, ...]  # those without
    loose_code: tuple[Binary, ...]  # cubins, fatbins and PTX in files of their own
    loose_total: Binary | None  # all of those as one, whose path is a pattern
    triton: tuple[TritonLaunches, ...]  # precompiled Triton kernels
    has_kernels: bool
    compiles_at_run_time: bool  # so its files do not tell which GPUs it supports
    falls_back_to_jit: bool  # all its code is Triton's, which other GPUs can compile
    unread: tuple[UnreadFile, ...]
    gpus: tuple[GpuRow, ...]
    needs: Needs
    wheel_variant: WheelVariant | None
    summary: tuple[tuple[str, str], ...]  # headings, each with a line for people


@public
def inspect(wheel: AnyPath, *, config: AnyPath | None = None) -> Inspection:
    """Show what a wheel holds, and which GPUs it runs on."""
    exceptions = Promise.in_file(config).gpu_exceptions
    facts = read_subject(str(wheel))
    profile, loose, total = Profile.of(facts, exceptions), facts.loose_code, None
    if loose:
        path, size = pattern_for([file.path for file in loose]), sum(file.size for file in loose)
        total = _binary(LooseCode(path, size, tuple(f for file in loose for f in file.fatbins)))
    needs = (getattr(profile, key) for key in Needs._fields[:-1])
    torch = facts.torch_ranges[0].specifier if facts.torch_ranges else None
    return Inspection(
        name=facts.name,
        size=facts.size,
        libraries=tuple(_binary(library) for library in facts.libraries if library.fatbins),
        host_libraries=tuple(_binary(each) for each in facts.libraries if not each.fatbins),
        loose_code=tuple(map(_binary, loose)),
        loose_total=total,
        triton=tuple(_triton_launches(facts)),
        has_kernels=bool(profile.code),
        compiles_at_run_time=profile.compiles_at_run_time,
        falls_back_to_jit=profile.falls_back_to_jit,
        unread=tuple(UnreadFile(file.path, file.reason) for file in facts.unread),
        gpus=tuple(_gpu_row(model, profile) for model in GPU_MODELS),
        needs=Needs(*map(text_of, (*needs, torch))),
        wheel_variant=_variant(facts.distribution),
        summary=tuple(_summary(facts, profile)),
    )


def _binary(file: Library | LooseCode) -> Binary:
    images = [
        image for fatbin in file.fatbins for image in fatbin.images if not image.is_relocatable
    ]
    rows = []
    for target in sorted({image.target for image in images}, key=lambda t: (t.kind, t.arch)):
        sizes = [image.size for image in images if image.target == target]
        rows.append(Images(target.kind, f"sm_{target.arch.code}", len(sizes), sum(sizes)))
    needed: tuple[str, ...] = ()
    amd: tuple[str, ...] = ()
    machine, toolkits = None, sorted({i.toolkit for i in images if i.toolkit})
    if isinstance(file, Library):
        machine, needed, toolkits = file.machine, file.needed, list(file.toolkits)
        amd = file.amd_gpus
    versions, by_key = tuple(map(str, toolkits)), {f"{r.kind} {r.arch}": r.size for r in rows}
    unknown = tuple(entry for fatbin in file.fatbins for entry in fatbin.unknown_entries)
    return Binary(
        file.path, machine, file.size, needed, versions, tuple(rows), by_key, unknown, amd
    )


def _triton_launches(facts: Facts) -> Iterator[TritonLaunches]:
    for kernel in sorted({cubin.kernel for folder in facts.triton for cubin in folder.cubins}):
        for folder in sorted(facts.triton, key=lambda folder: folder.target):
            if cubins := [cubin for cubin in folder.cubins if cubin.kernel == kernel]:
                size = sum({cubin.path: cubin.code.size for cubin in cubins if cubin.code}.values())
                arch = f"sm_{folder.target.arch.code}"
                yield TritonLaunches(kernel, arch, folder.triton, len(cubins), size)


def _gpu_row(model: GpuModel, profile: Profile) -> GpuRow:
    row = profile.support(model.arch)
    # Loose code that a package ships beside its compiler is only a part of what it runs.
    level = "unknown" if profile.compiles_at_run_time else row.level
    drivers = row.driver, row.driver_for_some
    return GpuRow(str(model.arch), model.names, level, *drivers, row.for_other_gpus)


def _variant(wheel: Distribution | None) -> WheelVariant | None:
    if not wheel or not (label := wheel.variant or wheel.stated_variant):
        return None
    properties = wheel.variant_properties
    return WheelVariant(label, properties.to_json() if properties else None)


def _summary(facts: Facts, profile: Profile) -> Iterator[tuple[str, str]]:
    if profile.cpus:
        yield "CPU", ", ".join(profile.cpus)
    if profile.cuda and not all(is_driver_known(profile.cuda, t.kind) for t in profile.code):
        yield "Driver", f"not known for CUDA {profile.cuda}: the figures are lower bounds"
    if profile.glibc:
        yield "glibc", f"{profile.glibc} or later"
    if profile.glibcxx:
        yield "libstdc++", f"with GLIBCXX_{profile.glibcxx}"
    if majors := profile.linked_cuda or profile.brought_cuda:
        yield "CUDA libraries", ", ".join(map(str, majors))
    if facts.distribution:
        tags = sorted({f"{tag.interpreter}-{tag.abi}" for tag in facts.distribution.tags})
        yield "Python", f"{profile.python or 'any version'}, tagged {', '.join(tags)}"
    if (wheel := facts.distribution) and (label := wheel.variant or wheel.stated_variant):
        said = wheel.variant_properties or wheel.variant_fault or "it has no variant.json"
        yield "Wheel variant", f"{label}: {said}"
    if facts.torch_ranges or profile.torch_abi:
        declared = next((torch.specifier or "any" for torch in facts.torch_ranges), "not declared")
        abi = f", {profile.torch_abi} ABI" if profile.torch_abi else ""
        if profile.torch_abi == "stable" and profile.stable_torch_since:
            abi += f" of {profile.stable_torch_since}"
        yield "torch", f"{declared}{abi}{', for an extra' if profile.torch_is_optional else ''}"
    for library in facts.libraries:
        if linked := sorted({image.arch_name for image in library.images if image.is_relocatable}):
            yield "Relocatable PTX", f"{library.path}: {', '.join(linked)}"
        if library.amd_gpus:
            yield "HIP code", f"{library.path}: {', '.join(library.amd_gpus)}"
    if others := sum(not (library.fatbins or library.amd_gpus) for library in facts.libraries):
        yield "Host libraries", f"{others} with no device code"
    for reason, count in Counter(file.reason for file in facts.unread).items():
        first = next(file.path for file in facts.unread if file.reason == reason)
        yield "Not read", f"{first}{f' and {count - 1} more' * (count > 1)}: {reason}"
