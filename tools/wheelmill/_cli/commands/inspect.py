"""wheelmill inspect"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from wheelmill._base.units import format_size
from wheelmill._cli.flags import SUBJECT_HELP, add_config_flag, read_config
from wheelmill._cli.output import print_json, print_table
from wheelmill._profile.coverage import GpuSupport
from wheelmill._profile.gpu_support import pattern_for
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import GPU_MODELS, GpuModel, Target
from wheelmill._targets.toolkits import is_driver_known
from wheelmill._wheel.facts import (
    Distribution,
    Facts,
    Fatbin,
    Image,
    Library,
    TritonCubin,
    TritonFolder,
)
from wheelmill._wheel.read import read_subject

_LEVELS = {"native": "native", "ptx": "by PTX", "partly": "partly", "none": "no"}
_KINDS = {"cubin": "cubin", "ptx": "PTX"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", metavar="WHEEL", help=SUBJECT_HELP)
    add_config_flag(parser)


def run(args: argparse.Namespace) -> bool:
    exceptions = read_config(args.config).gpu_exceptions
    facts = read_subject(args.wheel, for_gate=False)
    profile = Profile.of(facts, exceptions)
    if args.json:
        print_json(_as_json(facts, profile))
    else:
        _print_report(facts, profile)
    return True


def _totals(images: Iterable[Image]) -> list[tuple[Target, int, int]]:
    """Each target with its count and its bytes, cubins first."""
    counts, sizes = Counter[Target](), Counter[Target]()
    for image in images:
        counts[image.target] += 1
        sizes[image.target] += image.size
    targets = sorted(counts, key=lambda target: (target.kind, target.arch))
    return [(target, counts[target], sizes[target]) for target in targets]


def _images(fatbins: Iterable[Fatbin]) -> list[Image]:
    return [image for fatbin in fatbins for image in fatbin.images]


def _unknown(fatbins: Iterable[Fatbin]) -> list[str]:
    return [entry for fatbin in fatbins for entry in fatbin.unknown_entries]


def _toolkits(fatbins: Iterable[Fatbin]) -> list[Cuda]:
    return sorted({image.toolkit for image in _images(fatbins) if image.toolkit})


def _as_json(facts: Facts, profile: Profile) -> dict[str, object]:
    measured = ("glibc", "glibcxx", "python", "torch_abi", "stable_torch_since")
    torch = facts.torch_ranges[0].specifier if facts.torch_ranges else None
    return {
        "name": facts.name,
        "size": facts.size,
        "libraries": [
            _library(lib) | _code(lib.fatbins, lib.toolkits)
            for lib in facts.libraries
            if lib.fatbins
        ],
        "host_libraries": [_library(lib) for lib in facts.libraries if not lib.fatbins],
        "loose_code": [
            {"path": file.path, "size": file.size, **_code(file.fatbins, _toolkits(file.fatbins))}
            for file in facts.loose_code
        ],
        "triton": [
            {"kernel": kernel, "arch": f"sm_{folder.target.arch.code}", "triton": folder.triton}
            | {"launches": len(cubins), "size": _size_of(cubins)}
            for kernel, folder, cubins in _triton_rows(facts)
        ],
        "compiles_at_run_time": profile.compiles_at_run_time,
        "unread": [{"path": file.path, "reason": file.reason} for file in facts.unread],
        "gpus": [
            {
                "gpu": model.arch,
                "names": model.names,
                "support": _level(profile, row),
                "driver": row.driver,
                "driver_for_some": row.driver_for_some,
                "for_other_gpus": row.for_other_gpus,
            }
            for model, row in _grid(profile).items()
        ],
        "needs": {**{key: getattr(profile, key) for key in measured}, "torch": torch},
        "wheel_variant": _variant(facts.distribution),
    }


def _variant(wheel: Distribution | None) -> dict[str, object] | None:
    if not wheel or not (label := wheel.variant or wheel.stated_variant):
        return None
    properties = wheel.variant_properties
    return {"label": label, "properties": properties.to_json() if properties else None}


def _triton_rows(facts: Facts) -> Iterator[tuple[str, TritonFolder, list[TritonCubin]]]:
    for kernel in sorted({cubin.kernel for folder in facts.triton for cubin in folder.cubins}):
        for folder in sorted(facts.triton, key=lambda folder: folder.target):
            if cubins := [cubin for cubin in folder.cubins if cubin.kernel == kernel]:
                yield kernel, folder, cubins


def _size_of(cubins: Iterable[TritonCubin]) -> int:
    return sum({cubin.path: cubin.code.size for cubin in cubins if cubin.code}.values())


def _grid(profile: Profile) -> dict[GpuModel, GpuSupport]:
    return {model: profile.support(model.arch) for model in GPU_MODELS}


def _level(profile: Profile, row: GpuSupport) -> str:
    """Loose code that a package ships beside its compiler is only a part of what it runs."""
    return "unknown" if profile.compiles_at_run_time else row.level


def _library(library: Library) -> dict[str, object]:
    return {key: getattr(library, key) for key in ("path", "machine", "size", "needed")}


def _code(fatbins: Sequence[Fatbin], toolkits: Sequence[Cuda]) -> dict[str, object]:
    totals = _totals(_images(fatbins))
    return {
        "toolkits": toolkits,
        "images": [
            {"kind": target.kind, "arch": f"sm_{target.arch.code}", "count": count}
            for target, count, _ in totals
        ],
        "bytes": {f"{target.kind} sm_{target.arch.code}": size for target, _, size in totals},
        "unknown": _unknown(fatbins),
    }


def _print_report(facts: Facts, profile: Profile) -> None:
    print(f"{facts.name} ({format_size(facts.size)})")
    for library in facts.libraries:
        if library.fatbins:
            about = f"{library.machine}, {format_size(library.size)}"
            _print_code(library.path, about, library.fatbins, library.toolkits)
    if loose := facts.loose_code:
        fatbins = [fatbin for file in loose for fatbin in file.fatbins]
        count = "a loose file" if len(loose) == 1 else f"{len(loose)} loose files"
        about = f"{count}, {format_size(sum(file.size for file in loose))}"
        _print_code(pattern_for([file.path for file in loose]), about, fatbins, _toolkits(fatbins))
    if facts.triton:
        print(f"\nTriton kernels, precompiled by Triton {facts.triton[0].triton}")
        launches = (
            (
                kernel,
                f"sm_{folder.target.arch.code}",
                str(len(cubins)),
                format_size(_size_of(cubins)),
            )
            for kernel, folder, cubins in _triton_rows(facts)
        )
        print_table(("Kernel", "Target", "Launches", "Unpacked size"), launches)
    print()
    if profile.compiles_at_run_time:
        print("It can compile kernels as it runs, so the GPUs that it supports are unknown.")
    elif profile.code:
        rows = (
            (str(gpu.arch), gpu.name, _LEVELS[row.level], _drivers(row))
            for gpu, row in _grid(profile).items()
        )
        print_table(("GPU", "Such as", "Runs", "Oldest driver"), rows)
        if any(row.for_other_gpus for row in _grid(profile).values()):
            print("Source files that are for other GPUs only do not count against a GPU.")
        if profile.falls_back_to_jit:
            print("Other GPUs need Triton's JIT, and for that a C compiler.")
        print()
    elif facts.loose_code or any(library.fatbins for library in facts.libraries):
        print("None of that code holds a kernel that the package runs.")
    else:
        print("No library holds device code.")
    for heading, text in _summary(facts, profile):
        print(f"{heading + ':':<17}{text}")


def _print_code(path: str, about: str, fatbins: Sequence[Fatbin], toolkits: Sequence[Cuda]) -> None:
    print(f"\n{path} ({about}, CUDA {', '.join(map(str, toolkits)) or 'unknown'})")
    rows = (
        (_KINDS[target.kind], f"sm_{target.arch.code}", str(count), format_size(size))
        for target, count, size in _totals(_images(fatbins))
    )
    print_table(("Kind", "Target", "Images", "Unpacked size"), rows)
    for entry, count in Counter(_unknown(fatbins)).items():
        print(f"Not understood, and counted for no GPU: {entry} ({count}).")


def _drivers(row: GpuSupport) -> str:
    if row.driver_for_some:
        return f"{row.driver_for_some} ({row.driver} for all kernels)"
    return str(row.driver or "")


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
    if others := sum(not library.fatbins for library in facts.libraries):
        yield "Host libraries", f"{others} with no device code"
    for reason, count in Counter(file.reason for file in facts.unread).items():
        first = next(file.path for file in facts.unread if file.reason == reason)
        yield "Not read", f"{first}{f' and {count - 1} more' * (count > 1)}: {reason}"
