"""wheelmill test"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from wheelmill._base.errors import EXIT_FAILED, EXIT_OK, InputError, suggest
from wheelmill._cli.output import add_json_flag, print_json, print_table
from wheelmill._cli.progress import TerminalReporter
from wheelmill._cli.project import MATRIX_FILE, add_list_flag, add_matrix_flag, open_project
from wheelmill._project.fields import parse_platform, parse_torch
from wheelmill._project.package import Package
from wheelmill._project.schema import Spec
from wheelmill._targets.driver import detect_devices
from wheelmill._testing.cases import Pair, Subject, pairs_for, read_subject
from wheelmill._testing.sandbox import find_emulator, prepare_base
from wheelmill._testing.trial import Trial, run_trial, skip_trial
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.workshop import Workshop
from wheelmill._wheel.evidence import Result, load_results, outcome_at, save_result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "wheels", nargs="*", type=Path, metavar="WHEEL", help="default: all in dist"
    )
    add_matrix_flag(parser)
    parser.add_argument("--dist", type=Path, metavar="DIR", help="default: dist")
    add_list_flag(parser, "--cuda", "VERSION", "only the wheels of this CUDA version")
    add_list_flag(parser, "--variant", "GROUP", "only a GPU group, all (the all-GPU wheel) or pure")
    add_list_flag(parser, "--platform", "NAME", "only the wheels of this platform")
    torch = parser.add_mutually_exclusive_group()
    torch.add_argument("--torch", metavar="VERSION", help="only the matrix's pair with this torch")
    torch.add_argument(
        "--current-torch", action="store_true", help="use this interpreter's torch, and no network"
    )
    parser.add_argument(
        "--cpu-suite", action="store_true", help="also run the package's tests with no GPU visible"
    )
    parser.add_argument("--require-gpu", action="store_true", help="fail if nothing ran on a GPU")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    spec: Spec | None = None
    packages: dict[str, Package] = {}
    dist = args.dist or Path("dist")
    if args.matrix or MATRIX_FILE.exists():
        project = open_project(args.matrix)
        spec, workshop, dist = project.matrix.spec, project.workshop, args.dist or project.dist
        packages = {package.name: package for package in project.plan().packages}
    else:
        workshop = Workshop(load_settings(Path.cwd()), None, TerminalReporter())
    subjects = _choose(args, [read_subject(path, packages) for path in _wheels(args, dist)])
    with workshop.cache.in_use():
        glibc = spec.glibc if spec else Spec.model_fields["glibc"].default
        trials = [
            _try(*case, workshop, glibc, args.cpu_suite) for case in _cases(args, subjects, spec)
        ]
    ok = not any("failed" in (trial.imported.outcome, trial.gpu.outcome) for trial in trials)
    if args.require_gpu and not any(trial.gpu.outcome == "passed" for trial in trials):
        print("error: --require-gpu was given, but no wheel ran on a GPU.", file=sys.stderr)
        ok = False
    _report(trials, ok, args)
    return EXIT_OK if ok else EXIT_FAILED


def _wheels(args: argparse.Namespace, dist: Path) -> list[Path]:
    wheels: list[Path] = args.wheels or sorted(dist.glob("*.whl"))
    if not wheels:
        raise InputError(f"There are no wheels in {dist}. Build some first, or give --dist.")
    return wheels


def _choose(args: argparse.Namespace, subjects: list[Subject]) -> list[Subject]:
    platforms = [parse_platform(name) for name in args.platform if name != "all"]
    chosen = [
        subject
        for subject in subjects
        if (not args.cuda or subject.record.cuda in args.cuda)
        and (not args.variant or subject.group in args.variant)
        and (not platforms or subject.platform in platforms)
    ]
    if not chosen:
        labels = ", ".join(dict.fromkeys(subject.record.label for subject in subjects))
        raise InputError(f"No wheel matches --cuda, --variant and --platform. There are: {labels}.")
    return chosen


def _cases(
    args: argparse.Namespace, subjects: list[Subject], spec: Spec | None
) -> list[tuple[Subject, Pair]]:
    if args.current_torch:
        return [(subject, Pair()) for subject in subjects]
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    default = Pair(running, (spec and spec.torch.build) or "")
    listed = spec.tests if spec else ()
    cases = [(s, pair) for s in subjects for pair in pairs_for(s, listed, default)]
    if args.torch:
        offered = dict.fromkeys(pair.torch for _, pair in cases)
        if (torch := parse_torch(args.torch)) not in offered:
            raise InputError(f"No wheel is tested with torch {torch}. {suggest(torch, offered)}")
        cases = [(subject, pair) for subject, pair in cases if pair.torch == torch]
    return sorted(cases, key=lambda case: case[1])


def _try(subject: Subject, pair: Pair, workshop: Workshop, glibc: str, cpu_suite: bool) -> Trial:
    if subject.is_foreign and not (pair.python and find_emulator(subject)):
        why = "it is for another platform; on Linux, qemu-user lets it be imported"
        trial = skip_trial(subject, pair, why)
    else:
        base = prepare_base(subject, pair, workshop, glibc)
        log = workshop.cache.new_log(f"test-{subject.path.stem}-{pair.python}-{pair.torch}")
        with workshop.reporter.step(f"Test {subject.path.name} with {_name(pair)}") as progress:
            trial = run_trial(subject, base, detect_devices(), log, progress, cpu_suite)
    for result in (trial.imported, trial.gpu):
        save_result(subject.path.parent, result)
    return trial


def _name(pair: Pair) -> str:
    if not pair.python:
        return "the current interpreter"
    return f"Python {pair.python}" + (f", torch {pair.torch}" if pair.torch else "")


def _report(trials: list[Trial], ok: bool, args: argparse.Namespace) -> None:
    for trial in trials:
        for result in (trial.imported, trial.gpu):
            if result.outcome == "failed":
                print(f"\nerror: {result.file}, {_name(trial.pair)}", file=sys.stderr)
                print(f"{result.detail}\n", file=sys.stderr)
    if args.json:
        results = [asdict(result) for trial in trials for result in (trial.imported, trial.gpu)]
        print_json({"ok": ok, "results": results})
    else:
        headings = ("Wheel", "Python", "torch", "Inspected", "Imported", "Run on a GPU")
        print_table(headings, map(_row, trials))


def _row(trial: Trial) -> tuple[str, ...]:
    subject, environment = trial.subject, trial.imported.environment
    inspected = outcome_at(load_results(subject.path.parent, subject.sha256), "inspected")
    emulated = " (emulated)" if "emulator" in environment else ""
    imported = _cell(trial.imported) + emulated
    if trial.imported.outcome == "passed" and "suite" in environment:
        imported += f": {trial.imported.detail}"
    gpu = _cell(trial.gpu)
    if trial.gpu.outcome == "passed":
        gpu = f"{trial.gpu.detail} on {trial.gpu.environment['gpu']}"
    versions = (environment.get("python", ""), environment.get("torch", ""))
    return (
        subject.path.name,
        *versions,
        inspected or "no record",
        imported,
        gpu,
    )


def _cell(result: Result) -> str:
    return f"skipped: {result.detail}" if result.outcome == "skipped" else result.outcome
