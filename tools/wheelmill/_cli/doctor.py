"""doctor."""

from __future__ import annotations

import argparse
from collections import Counter

import wheelmill
from wheelmill._cli.flags import given
from wheelmill._cli.reading import print_advice, print_remarks

_VERDICTS = {
    "fails": "will not run",
    "partly": "will run only in part",
    "unknown": "may run, but that is not known",
}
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
    add("subjects", nargs="*", metavar="WHEEL|NAME", help="a wheel, or an installed package")
    add("--index", metavar="URL|DIR", help="choose a wheel from the site of `wheelmill index`")
    group = parser.add_argument_group("to describe another machine")
    for name, example in _MACHINE_FLAGS.items():
        group.add_argument(f"--{name}", help=example)
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> wheelmill.Result:
    result = wheelmill.doctor(*args.subjects, **given(args, f"index {' '.join(_MACHINE_FLAGS)}"))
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
    print_remarks(result.remarks)
    for wheel in result.wheels:
        statuses = {remark.status for remark in wheel.remarks}
        verdict = next((words for s, words in _VERDICTS.items() if s in statuses), "will run")
        print(f"\n{wheel.name} {verdict}:")
        print_remarks(wheel.remarks)
    for package in result.packages:
        print_advice(package)
    if not args.subjects and not args.index:
        print("\nName a wheel or an installed package to check it, or give --index to choose one.")
    return result
