"""wheelmill inspect"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from wheelmill._base.errors import EXIT_OK
from wheelmill._base.units import format_size
from wheelmill._cli.output import add_json_flag, print_json, print_table
from wheelmill._cli.subjects import SUBJECT_HELP, add_config_flag, read_config, read_subject
from wheelmill._support.gpu_support import GpuSupport, support_grid
from wheelmill._support.needs import Needs, needs_of
from wheelmill._targets.gpus import Target
from wheelmill._targets.rules import GpuModel, dotted
from wheelmill._wheel.facts import Facts, Image, Library

_LEVELS = {"native": "native", "ptx": "by PTX", "partly": "partly", "none": "no"}
_KINDS = {"cubin": "cubin", "ptx": "PTX"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", metavar="WHEEL", help=SUBJECT_HELP)
    add_config_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    exceptions, _ = read_config(args.config)
    facts = read_subject(args.wheel)
    grid, needs = support_grid(facts, exceptions), needs_of(facts)
    if args.json:
        print_json(_as_json(facts, grid, needs))
    else:
        _print_report(facts, grid, needs)
    return EXIT_OK


def _totals(images: Iterable[Image]) -> list[tuple[Target, int, int]]:
    """Each target with its count and its bytes, cubins first."""
    counts, sizes = Counter[Target](), Counter[Target]()
    for image in images:
        counts[image.target] += 1
        sizes[image.target] += image.size
    targets = sorted(counts, key=lambda target: (target.kind, target.arch))
    return [(target, counts[target], sizes[target]) for target in targets]


def _unknown(library: Library) -> list[str]:
    return [entry for fatbin in library.fatbins for entry in fatbin.unknown_entries]


def _as_json(facts: Facts, grid: Mapping[GpuModel, GpuSupport], needs: Needs) -> dict[str, object]:
    return {
        "name": facts.name,
        "size": facts.size,
        "libraries": [_with_device_code(lib) for lib in facts.libraries if lib.fatbins],
        "host_libraries": [_library(lib) for lib in facts.libraries if not lib.fatbins],
        "unread": [{"path": file.path, "reason": file.reason} for file in facts.unread],
        "gpus": [
            {"gpu": str(gpu.arch), "names": gpu.names, "support": row.level, "driver": row.driver}
            for gpu, row in grid.items()
        ],
        "needs": {
            "glibc": needs.glibc and dotted(needs.glibc),
            "glibcxx": needs.glibcxx and dotted(needs.glibcxx),
            "python": None if needs.requires_python is None else str(needs.requires_python),
            "torch": None if needs.requires_torch is None else str(needs.requires_torch),
            "torch_abi": needs.torch_abi,
            "stable_torch_since": needs.stable_torch_since and dotted(needs.stable_torch_since),
        },
    }


def _library(library: Library) -> dict[str, object]:
    return {
        "path": library.path,
        "machine": library.machine,
        "size": library.size,
        "needed": library.needed,
    }


def _with_device_code(library: Library) -> dict[str, object]:
    totals = _totals(library.images)
    return {
        **_library(library),
        "toolkits": [dotted(toolkit) for toolkit in library.toolkits],
        "images": [
            {"kind": target.kind, "arch": f"sm_{target.arch.code}", "count": count}
            for target, count, _ in totals
        ],
        "bytes": {f"{target.kind} sm_{target.arch.code}": size for target, _, size in totals},
        "unknown": _unknown(library),
    }


def _print_report(facts: Facts, grid: Mapping[GpuModel, GpuSupport], needs: Needs) -> None:
    print(f"{facts.name} ({format_size(facts.size)})")
    with_code = [library for library in facts.libraries if library.fatbins]
    for library in with_code:
        made_by = ", ".join(map(dotted, library.toolkits)) or "unknown"
        print(f"\n{library.path} ({library.machine}, {format_size(library.size)}, CUDA {made_by})")
        rows = (
            (_KINDS[target.kind], f"sm_{target.arch.code}", str(count), format_size(size))
            for target, count, size in _totals(library.images)
        )
        print_table(("Kind", "Target", "Images", "Unpacked size"), rows)
        for entry, count in Counter(_unknown(library)).items():
            print(f"Not understood, and counted for no GPU: {entry} ({count}).")
    print()
    if with_code:
        grid_rows = (
            (str(gpu.arch), gpu.name, _LEVELS[row.level], str(row.driver or ""))
            for gpu, row in grid.items()
        )
        print_table(("GPU", "Such as", "Runs", "Oldest driver"), grid_rows)
        print()
    else:
        print("No library holds device code.")
    for heading, text in _summary(facts, needs):
        print(f"{heading + ':':<17}{text}")


def _summary(facts: Facts, needs: Needs) -> Iterator[tuple[str, str]]:
    if needs.machines:
        yield "CPU", ", ".join(needs.machines)
    if needs.glibc:
        yield "glibc", f"{dotted(needs.glibc)} or later"
    if needs.glibcxx:
        yield "libstdc++", f"with GLIBCXX_{dotted(needs.glibcxx)}"
    if needs.linked_cuda:
        yield "CUDA libraries", ", ".join(map(str, needs.linked_cuda))
    if facts.distribution:
        tags = sorted({f"{tag.interpreter}-{tag.abi}" for tag in facts.distribution.tags})
        yield "Python", f"{needs.requires_python or 'any version'}, tagged {', '.join(tags)}"
    if needs.requires_torch is not None or needs.torch_abi:
        declared = "not declared" if needs.requires_torch is None else needs.requires_torch or "any"
        abi = f", {needs.torch_abi} ABI" if needs.torch_abi else ""
        if needs.torch_abi == "stable" and needs.stable_torch_since:
            abi += f" of {dotted(needs.stable_torch_since)}"
        yield "torch", f"{declared}{abi}"
    if others := sum(not library.fatbins for library in facts.libraries):
        yield "Host libraries", f"{others} with no device code"
    for reason, count in Counter(file.reason for file in facts.unread).items():
        first = next(file.path for file in facts.unread if file.reason == reason)
        yield "Not read", f"{first}{f' and {count - 1} more' * (count > 1)}: {reason}"
