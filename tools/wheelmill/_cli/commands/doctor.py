"""wheelmill doctor"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from wheelmill._advice.machine import Machine, Remark, failures
from wheelmill._advice.torch_fit import diagnose_torch
from wheelmill._base.units import format_size
from wheelmill._cli.output import print_json
from wheelmill._doctor.consult import consult_index, diagnose_facts
from wheelmill._doctor.describe import NONE, describe_machine
from wheelmill._index.advice import Advice, AutoAdvice, describe_picks, install_commands
from wheelmill._index.catalog import SiteLocation, address_of, locate
from wheelmill._index.entry import Entry
from wheelmill._targets.spelling import format_targets
from wheelmill._wheel.read import read_subject

_VERDICTS = {
    "fails": "will not run",
    "partly": "will run only in part",
    "unknown": "will run, as far as is known",
}
_MACHINE_FLAGS = {
    "gpus": f"its GPUs, like 9.0, 'A100, RTX 4090' or {NONE}",
    "driver": "its driver, like 550.54",
    "platform": "its platform, like linux-aarch64, windows-amd64 or macos-arm64",
    "glibc": "its glibc, like 2.28",
    "python": "its Python, like 3.12",
    "torch": f"its torch, like 2.10.0, 2.10.0+cu128 or {NONE}",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subjects", nargs="*", metavar="WHEEL|NAME", help="a wheel, or an installed package")
    add("--index", metavar="URL|DIR", help="choose a wheel from the site of `wheelmill index`")
    group = parser.add_argument_group("to describe another machine")
    for name, example in _MACHINE_FLAGS.items():
        group.add_argument(f"--{name}", help=example)


def run(args: argparse.Namespace) -> bool:
    machine = describe_machine(**{name: getattr(args, name) for name in _MACHINE_FLAGS})
    if args.index:
        return _choose(locate(args.index), args.subjects, machine, args.json)
    return _diagnose(args.subjects, machine, args.json)


def _diagnose(subjects: Sequence[str], machine: Machine, as_json: bool) -> bool:
    found = [(f.name, diagnose_facts(f, machine)) for f in map(read_subject, subjects)]
    on_torch = [] if subjects else diagnose_torch(machine)
    is_ok = not on_torch and not any(failures(remarks) for _, remarks in found)
    if as_json:
        wheels = [_verdict(name, remarks) for name, remarks in found]
        fields = {"wheels": wheels, "remarks": [asdict(remark) for remark in on_torch]}
        print_json({"ok": is_ok, "machine": _machine_fields(machine), **fields})
        return is_ok
    _print_machine(machine)
    _print_remarks(on_torch)
    for name, remarks in found:
        statuses = {remark.status for remark in remarks}
        verdict = next((words for s, words in _VERDICTS.items() if s in statuses), "will run")
        print(f"\n{name} {verdict}:")
        _print_remarks(remarks)
    if not subjects:
        print("\nName a wheel or an installed package to check it, or give --index to choose one.")
    return is_ok


def _choose(location: SiteLocation, names: Sequence[str], machine: Machine, as_json: bool) -> bool:
    advices, site = consult_index(location, names, machine), address_of(location)
    is_ok = all(advice.ok for advice, _ in advices.values())
    if as_json:
        packages = [_advice_fields(name, *pair, site) for name, pair in advices.items()]
        print_json({"ok": is_ok, "machine": _machine_fields(machine), "packages": packages})
        return is_ok
    _print_machine(machine)
    for name, (advice, auto) in advices.items():
        if advice.entries:
            _print_auto(auto, advice, site)
            _print_advice(advice, site, is_alternative=bool(_auto_commands(auto, advice, site)))
        else:
            print(f"\nEvery release of {name} is yanked.")
    return is_ok


def _verdict(name: str, remarks: list[Remark]) -> dict[str, object]:
    return {"name": name, "ok": not failures(remarks), "remarks": list(map(asdict, remarks))}


def _advice_fields(name: str, advice: Advice, auto: AutoAdvice, site: str) -> dict[str, object]:
    def offer(entry: Entry | None) -> dict[str, object] | None:
        if not entry:
            return None
        commands = install_commands(entry, site, advice.torch_pin(entry))
        return {"wheel": entry.file, "variant": entry.wheel.index_name, **commands}

    commands = _auto_commands(auto, advice, site)
    by_tool = {
        tool: {"command": command, "wheels": [pick.copy.file for pick in auto.picks_of(tool)]}
        for tool, command in commands.items()
    }
    return {
        "name": name,
        "auto": by_tool or None,
        "recommended": offer(advice.recommended),
        "smallest": offer(advice.smallest or advice.recommended),
        "remarks": [asdict(remark) for remark in advice.obstacles],
        "wheels": [_verdict(file, remarks) for file, remarks in advice.remarks.items()],
    }


def _auto_commands(auto: AutoAdvice, advice: Advice, site: str) -> dict[str, str]:
    """By each tool that would choose well, unless all that it would get is the pure wheel."""
    firsts = {tool: picks[0] for tool in ("uv", "pip") if (picks := auto.picks_of(tool))}
    return {
        tool: install_commands(pick.copy, site, advice.torch_pin(pick.source))[tool]
        for tool, pick in firsts.items()
        if advice.ok and not pick.source.is_pure
    }


def _machine_fields(machine: Machine) -> dict[str, object]:
    fields = {name: value for name, value in vars(machine).items() if name != "devices"}
    gpus = [{"name": gpu.name, "capability": str(gpu.arch)} for gpu in machine.devices]
    return {"gpus": gpus, **fields}


def _print_machine(machine: Machine) -> None:
    gpus = (
        f"{f'{count} x ' if count > 1 else ''}{gpu.name} ({gpu.arch})"
        for gpu, count in Counter(machine.devices).items()
    )
    glibc = f", glibc {machine.glibc}" if machine.glibc else ""
    print(f"GPU     {', '.join(gpus) or 'none'}")
    print(f"Driver  {machine.driver or ('not known' if machine.devices else 'none')}")
    print(f"System  {machine.platform}{glibc}")
    print(f"Python  {machine.python_name}")
    print(f"torch   {machine.torch or 'none found or given'}")


def _print_remarks(remarks: Sequence[Remark]) -> None:
    for remark in remarks:
        print(f"  {remark.status:<8} {remark.message}")


def _print_auto(auto: AutoAdvice, advice: Advice, site: str) -> None:
    if commands := _auto_commands(auto, advice, site):
        wheel = advice.entries[0].wheel
        print(f"\nInstall {wheel.name} {wheel.release}, and let the installer choose:")
    for tool, command in commands.items():
        print(f"  {command}\n    Here it takes {describe_picks(auto.picks_of(tool))}.")


def _print_advice(advice: Advice, site: str, is_alternative: bool) -> None:
    entries = advice.entries
    release = f"{entries[0].wheel.name} {entries[0].wheel.release}"
    if first := advice.recommended:
        held = format_targets(first.profile.code, ", ")
        title = f"for GPUs {held}" if advice.has_code(first) else "with no GPU code"
        if first.profile.compiles_at_run_time and not advice.has_code(first):
            title = "which compiles its kernels as it runs"
        start = "Or name the wheel" if is_alternative else f"Install {release},"
        _print_offer(f"{start} {title}", first, advice, site)
        _print_remarks(advice.obstacles)
    else:
        print(f"\nNo wheel of {release} will run.")
    if advice.smallest:
        _print_offer("Or the smallest that fits", advice.smallest, advice, site)
    rest = (e for e in entries if e.profile.code and e not in (first, advice.smallest))
    if others := [entry for entry in rest if advice.fits(entry)]:
        print(f"\nThese fit too: {_index_names(others)}")
    if by_reason := advice.unfit_by_reason():
        print("\nThese will not run:")
    for reason, unfit in by_reason.items():
        print(f"  {_index_names(unfit)}\n    {reason}")


def _print_offer(title: str, entry: Entry, advice: Advice, site: str) -> None:
    print(f"\n{title} ({entry.wheel.index_name}, {format_size(entry.size)}):")
    for command in install_commands(entry, site, advice.torch_pin(entry)).values():
        print(f"  {command}")
    _print_remarks([remark for remark in advice.remarks[entry.file] if remark.status != "ok"])


def _index_names(entries: Sequence[Entry]) -> str:
    return ", ".join(sorted({entry.wheel.index_name for entry in entries}))
