"""wheelmill test"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from wheelmill._cli.flags import add_list_flag, add_matrix_flag, open_matrix
from wheelmill._cli.output import print_json, print_table
from wheelmill._cli.progress import TerminalReporter
from wheelmill._plan.selection import Selection
from wheelmill._project.matrix import MATRIX_FILE
from wheelmill._project.pyproject import SuiteDeclarations
from wheelmill._targets.versions import parse_torch
from wheelmill._testing.run import Tester, standing_failures
from wheelmill._testing.trial import Trial
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.dist import DistFile, read_wheels
from wheelmill._wheel.evidence import Result


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "wheels",
        nargs="*",
        type=Path,
        metavar="WHEEL",
        help="the wheels to test (default: all in --dist)",
    )
    add_matrix_flag(parser)
    add("--dist", type=Path, metavar="DIR", help="the folder of built wheels (default: dist)")
    add_list_flag(parser, "--cuda", "VERSION", "only the wheels of this CUDA version")
    add_list_flag(parser, "--variant", "GROUP", "only a GPU group, all (the all-GPU wheel) or pure")
    add_list_flag(parser, "--platform", "NAME", "only the wheels of this platform")
    torch = parser.add_mutually_exclusive_group()
    torch.add_argument("--torch", metavar="VERSION", help="only the matrix's pair with this torch")
    torch.add_argument(
        "--current-torch", action="store_true", help="use this interpreter's torch, and no network"
    )
    add("--cpu-suite", action="store_true", help="also run the package's tests with no GPU visible")
    add_list_flag(parser, "--skip-imports", "PATTERN", "do not import these modules, like pkg.jax*")
    add_list_flag(parser, "--from-source", "NAME", "let this dependency be built from its sdist")
    add("--require-gpu", action="store_true", help="fail if nothing ran on a GPU")


def run(args: argparse.Namespace) -> bool:
    given = {"skip-imports": args.skip_imports, "from-source": args.from_source}
    asked = SuiteDeclarations.model_validate(given)
    if args.matrix or MATRIX_FILE.exists():
        project = open_matrix(args.matrix)
        tester, dist = Tester(project.toolbox, project.plan(), args.cpu_suite, asked), project.dist
    else:
        toolbox = Toolbox(load_settings(Path.cwd()), None, TerminalReporter())
        tester, dist = Tester(toolbox, None, args.cpu_suite, asked), Path("dist")
    wheels = list(map(DistFile.read, args.wheels)) or read_wheels(args.dist or dist)
    wheels = Selection(cudas=args.cuda, groups=args.variant, platforms=args.platform).wheels(wheels)
    if args.current_torch:
        trials = [tester.trial(wheel, None) for wheel in wheels]
    else:
        trials = tester.with_pairs(wheels, args.torch and parse_torch(args.torch))
    ok = not any("failed" in (trial.imported.outcome, trial.gpu.outcome) for trial in trials)
    if args.require_gpu and not any(trial.gpu.outcome == "passed" for trial in trials):
        print("error: --require-gpu was given, but no wheel ran on a GPU.", file=sys.stderr)
        ok = False
    _report(trials, ok, args)
    return ok


def _report(trials: list[Trial], ok: bool, args: argparse.Namespace) -> None:
    for trial in trials:
        for remark in trial.remarks:
            print(f"note: {trial}: {remark}.", file=sys.stderr)
        for result in (trial.imported, trial.gpu):
            if result.outcome == "failed":
                print(f"\nerror: {trial}\n{result.detail}\n", file=sys.stderr)
    for failure in standing_failures(trials):
        print(f"warning: {failure}", file=sys.stderr)
    if args.json:
        results = [asdict(result) for trial in trials for result in (trial.imported, trial.gpu)]
        print_json({"ok": ok, "results": results})
    else:
        headings = ("Wheel", "Python", "torch", "Inspected", "Imported", "Run on a GPU")
        print_table(headings, map(_row, trials))


def _row(trial: Trial) -> tuple[str, ...]:
    environment = trial.imported.environment
    inspected = trial.wheel.outcome_at("inspected") or "no record"
    emulated = " (emulated)" if "emulator" in environment else ""
    imported = _cell(trial.imported) + emulated
    if trial.imported.outcome == "passed" and "suite" in environment:
        imported += f": {trial.imported.detail}"
    gpu = _cell(trial.gpu)
    if trial.gpu.outcome == "passed":
        gpu = f"{trial.gpu.detail} on {trial.gpu.environment['gpu']}"
    versions = (environment.get("python", ""), environment.get("torch", ""))
    return (trial.wheel.name, *versions, inspected, imported, gpu)


def _cell(result: Result) -> str:
    return f"skipped: {result.detail}" if result.outcome == "skipped" else result.outcome
