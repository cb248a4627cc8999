"""doctor."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Iterable, Sequence

import wheelmill
from wheelmill import format_size
from wheelmill._cli.flags import given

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
            _print_remarks(shown)
    print(end="\n" * bool(result.wheels))
    _print_machine(result)
    for package in result.packages:
        _print_advice(package)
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
    _print_remarks(result.remarks)


def _print_remarks(remarks: Iterable[wheelmill.Remark]) -> None:
    for remark in remarks:
        print(f"  {remark.status:<8} {remark.message}{f' [{remark.code}]' if remark.code else ''}")


def _print_advice(package: wheelmill.AdvisedPackage) -> None:
    release = f"{package.name} {package.version}"
    remarks = {wheel.name: wheel.remarks for wheel in package.wheels}

    def print_offer(title: str, offer: wheelmill.Offer) -> None:
        print(
            f"\n{title} ({offer.variant}, {format_size(offer.size)}):\n  {offer.pip}\n  {offer.uv}"
        )
        _print_remarks(remark for remark in remarks[offer.wheel] if remark.status != "ok")

    by_reasons: dict[tuple[str, ...], list[str]] = {}
    for version, reasons in package.passed_over.items():
        by_reasons.setdefault(reasons, []).append(version)
    for reasons, versions in by_reasons.items():
        verb = "is newer, but does" if len(versions) == 1 else "are newer, but do"
        print(f"\n{package.name} {', '.join(versions)} {verb} not fit:")
        for reason in reasons:
            print(f"  {reason}")
    if package.auto:
        print(f"\nInstall {release}, and let the installer choose:")
        for auto in package.auto.values():
            print(f"  {auto.command}\n    Here it takes {auto.takes}.")
    if first := package.recommended:
        start = "Or name the wheel" if package.auto else f"Install {release},"
        print_offer(f"{start} {first.holds}", first)
        _print_remarks(package.remarks)
    elif package.version:
        print(f"\nNo wheel of {release} will run, nor of any earlier release.")
    else:
        print(f"\nEvery release of {package.name} is yanked.")
    if package.smallest and package.smallest != first:
        print_offer("Or the smallest that fits", package.smallest)
    if package.also_fit:
        print(f"\nThese fit too: {', '.join(package.also_fit)}")
    if package.unfit:
        print("\nThese will not run:")
    for reason, indexes in package.unfit.items():
        print(f"  {', '.join(indexes)}\n    {reason}")
