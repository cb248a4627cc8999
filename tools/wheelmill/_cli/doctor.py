"""doctor."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

import wheelmill
from wheelmill._cli.flags import given
from wheelmill._cli.reading import print_advice, print_remarks

_VERDICTS = {
    "fails": "will not run",
    "partly": "will run only in part",
    "unknown": "may run, but that is not known",
}
_NONE = "No GPU package was examined. Name a wheel, a package, or another environment with --env.\n"
_MACHINE_FLAGS = {
    "gpus": "its GPUs, like 9.0, 'A100, RTX 4090' or none",
    "driver": "its driver, like 550.54",
    "platform": "its platform, like linux-aarch64, windows-amd64 or macos-arm64",
    "glibc": "its glibc, like 2.28",
    "python": "its Python, like 3.12",
    "torch": "its torch, like 2.10.0, 2.10.0+cu128 or none",
}


def doctor(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "subjects",
        nargs="*",
        metavar="TARGET",
        help="a package, module, library, wheel or pasted error; - reads the error from input. "
        "With none, every GPU package of the environment",
    )
    add("--env", metavar="DIR", help="the environment, or its Python, if not the active one")
    add("--no-import", action="store_true", help="run no code of installed packages")
    add("--index", metavar="URL|DIR", help="choose a wheel from the site of `wheelmill index`")
    group = parser.add_argument_group("to describe another machine")
    for name, example in _MACHINE_FLAGS.items():
        group.add_argument(f"--{name}", help=example)
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> wheelmill.Result:
    subjects = [_pasted() if subject == "-" else subject for subject in args.subjects]
    flags = given(args, f"env no_import index {' '.join(_MACHINE_FLAGS)}")
    result = wheelmill.doctor(*subjects, **flags)
    for fault in result.faults:
        _print_fault(fault)
    told = {fault.message for fault in result.faults}
    # Where doctor chose the packages itself, each gets a line.
    is_scan = not args.index and (not subjects or len(result.wheels) != len(subjects))
    if is_scan and result.ok:
        print("No fault was found that stops a GPU package.\n" if result.wheels else _NONE)
    width = max((len(name) for name, *_ in result.wheels), default=0)
    for name, _, remarks in result.wheels:
        shown = [remark for remark in remarks if remark.message not in told]
        shown.sort(key=lambda remark: remark.status not in ("fails", "partly"))
        if is_scan:
            notes = (remark.message for remark in shown if remark.status != "ok")
            print(" ".join([f"{name:<{width}}  {_verdict(remarks)}.", *notes]))
        else:
            print(f"{name} {_verdict(remarks)}{':' if shown else '.'}")
            print_remarks(shown)
    print(end="\n" * bool(result.wheels))
    _print_machine(result)
    for package in result.packages:
        print_advice(package)
    return result


def _verdict(remarks: Sequence[wheelmill.Remark]) -> str:
    statuses = {remark.status for remark in remarks}
    worst = next((status for status in _VERDICTS if status in statuses), None)
    if worst == "unknown" and ("import", "ok") in {(r.topic, r.status) for r in remarks}:
        return "imports"
    return _VERDICTS[worst] if worst else "will run"


def _pasted() -> str:
    if sys.stdin.isatty():
        print("Paste the error, and end with Ctrl-D (Ctrl-Z on Windows).", file=sys.stderr)
    if not (text := sys.stdin.buffer.read().decode("utf-8", "replace")).strip():
        raise wheelmill.InputError("bad-usage", "The input is empty. Give the error's text there.")
    return text


def _print_fault(fault: wheelmill.Fault) -> None:
    print(f"{'Warning: ' * (fault.status == 'warning')}{fault.message}")
    if fault.also_stops:
        print(f"  That also stops {', '.join(fault.also_stops)}.")
    for advice, commands in fault.mends:
        print(f"  {advice}{':' if commands else '.'}")
        for command in commands:
            print(f"    {command}")
    if fault.error:
        print(f"  The error: {fault.error}")
    print()


def _print_machine(result: wheelmill.Diagnosis) -> None:
    machine = result.machine
    gpus = (
        f"{f'{count} x ' if count > 1 else ''}{gpu.name} ({gpu.capability})"
        for gpu, count in Counter(machine.gpus).items()
    )
    print(f"GPU     {', '.join(gpus) or 'none'}")
    print(f"Driver  {machine.driver or ('not known' if machine.gpus else 'none')}")
    print(f"System  {machine.platform}{f', glibc {machine.glibc}' if machine.glibc else ''}")
    print(f"Python  {machine.python}{'t' if machine.is_free_threaded else ''}")
    print(f"torch   {machine.torch or 'none found or given'}")
    if result.environment:
        print(f"Env     {result.environment}")
    print_remarks(result.remarks)
