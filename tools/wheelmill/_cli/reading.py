"""inspect and diff."""

from __future__ import annotations

import argparse
from collections import Counter

import wheelmill
from wheelmill import format_size
from wheelmill._cli.flags import SUBJECT_HELP, add_config_flag
from wheelmill._cli.output import print_table

_LEVELS = {"native": "native", "ptx": "by PTX", "partly": "partly", "none": "no"}
_KINDS = {"cubin": "cubin", "ptx": "PTX"}


def inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", metavar="WHEEL", help=SUBJECT_HELP)
    add_config_flag(parser)
    parser.set_defaults(run=_inspect)


def _inspect(args: argparse.Namespace) -> wheelmill.Result:
    found = wheelmill.inspect(args.wheel, config=args.config)
    print(f"{found.name} ({format_size(found.size)})")
    for library in found.libraries:
        _print_code(library, str(library.machine))
    if found.loose_total:
        count = len(found.loose_code)
        _print_code(found.loose_total, "a loose file" if count == 1 else f"{count} loose files")
    if found.triton:
        print(f"\nTriton kernels, precompiled by Triton {found.triton[0].triton}")
        rows = [(t.kernel, t.arch, str(t.launches), format_size(t.size)) for t in found.triton]
        print_table(("Kernel", "Target", "Launches", "Unpacked size"), rows)
    print()
    if found.compiles_at_run_time:
        print("It can compile kernels as it runs, so the GPUs that it supports are unknown.")
    elif found.has_kernels:
        _print_gpus(found)
    elif found.loose_code or found.libraries:
        print("None of that code holds a kernel that the package runs.")
    elif any(library.amd_gpus for library in found.host_libraries):
        print("Its device code is for AMD's GPUs alone.")
    else:
        print("No library holds device code.")
    for heading, text in found.summary:
        print(f"{heading + ':':<17}{text}")
    return found


def _print_code(file: wheelmill.Binary, about: str) -> None:
    toolkits = ", ".join(file.toolkits) or "unknown"
    print(f"\n{file.path} ({about}, {format_size(file.size)}, CUDA {toolkits})")
    rows = ((_KINDS[i.kind], i.arch, str(i.count), format_size(i.size)) for i in file.images)
    print_table(("Kind", "Target", "Images", "Unpacked size"), rows)
    for entry, count in Counter(file.unknown).items():
        print(f"Not understood, and counted for no GPU: {entry} ({count}).")


def _print_gpus(found: wheelmill.Inspection) -> None:
    rows = []
    for row in found.gpus:
        driver = str(row.driver or "")
        if row.driver_for_some:
            driver = f"{row.driver_for_some} ({driver} for all kernels)"
        rows.append((row.gpu, ", ".join(row.names), _LEVELS[row.support], driver))
    print_table(("GPU", "Such as", "Runs", "Oldest driver"), rows)
    if any(row.for_other_gpus for row in found.gpus):
        print("Source files that are for other GPUs only do not count against a GPU.")
    if found.falls_back_to_jit:
        print("Other GPUs need Triton's JIT, and for that a C compiler.")
    print()


def diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=SUBJECT_HELP)
    parser.add_argument("new", metavar="NEW", help="what would replace it")
    parser.set_defaults(run=_diff)


def _diff(args: argparse.Namespace) -> wheelmill.Result:
    result = wheelmill.diff(args.old, args.new)
    print(f"old: {result.old}\nnew: {result.new}\n")
    for change in result.changes:
        print(f"{'breaks' if change.breaking else 'note':<8}{change.message}")
    for file in dict.fromkeys(result.unread):
        print(f"{'unread':<8}{file.path}: {file.reason}.")
    passed = "ok: nothing was found that stops a user of OLD from running NEW."
    print(passed if result.ok else "FAILED: some users of OLD cannot run NEW.")
    return result
