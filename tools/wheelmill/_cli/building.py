"""plan, lock, build, shell and test."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

import wheelmill
from wheelmill import format_duration, format_size
from wheelmill._cli.flags import (
    MATRIX,
    add_list_flag,
    add_matrix_flag,
    add_nightly_flag,
    add_project_flags,
    given,
    open_chosen,
    open_matrix,
)
from wheelmill._cli.output import TerminalReporter, print_table


def plan(parser: argparse.ArgumentParser) -> None:
    add_matrix_flag(parser)
    add_nightly_flag(parser)
    _add_release_flags(parser, "as a release does: in a farm, only what is missing")
    about = "only the small part that a pull request builds"
    parser.add_argument("--pull-request", action="store_true", help=about)
    parser.set_defaults(run=_plan)


def _add_release_flags(parser: argparse.ArgumentParser, for_release: str) -> None:
    about = "only the files that the release's destinations lack"
    parser.add_argument("--missing", action="store_true", help=about)
    parser.add_argument("--for-release", action="store_true", help=for_release)


def _plan(args: argparse.Namespace) -> wheelmill.Result:
    result = open_matrix(args).plan(**given(args, "nightly missing for_release pull_request"))
    rows = [(each.wheel, each.gpus or "none", each.session) for each in result.variants]
    rows += [(sdist, "none", "build-pypi") for sdist in result.sdists]
    if rows:
        print_table(("File", "GPUs", "Session"), rows)
    if result.jobs.builds and result.jobs.builds != result.cells:
        print()
        _print_jobs(result)
    return result


def _print_jobs(plan: wheelmill.Overview) -> None:
    rows = []
    for job in plan.jobs.builds:
        shards = sum(fnmatchcase(shard.name, job.takes) for shard in plan.jobs.shards)
        chosen = (text.replace(",", ", ") or "all" for text in (job.packages, job.pythons))
        rows.append((job.name, *chosen, str(shards or "none")))
    print_table(("Job", "Packages", "Pythons", "Shards"), rows)


def lock(parser: argparse.ArgumentParser) -> None:
    add_matrix_flag(parser)
    about = "solve everything afresh, not only what is missing"
    parser.add_argument("--upgrade", action="store_true", help=about)
    parser.set_defaults(run=_lock)


def _lock(args: argparse.Namespace) -> wheelmill.Result:
    result = open_matrix(args).lock(upgrade=args.upgrade)
    print_table(("Entry", "Change"), sorted(result.changes.items()))
    return result


def build(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_project_flags(parser)
    about = "build for this platform, like linux-aarch64, or for all (default: this machine's)"
    add_list_flag(parser, "--platform", "NAME", about)
    scopes = parser.add_mutually_exclusive_group()
    scope = partial(scopes.add_argument, action="store_const", dest="scope")
    scope("--pypi", const="pypi", help="build the sdist, the pure wheel and the default wheel")
    scope("--all", const="all", help="build all of the plan that this machine can")
    add_nightly_flag(parser)
    _add_release_flags(parser, "stop on a stray file in dist, and in a farm imply --missing")
    about = "what runs the compile (default: the matrix's choice, or native)"
    add("--engine", choices=("native", "cibuildwheel"), help=about)
    add("--clean", action="store_true", help="compile again, and use nothing compiled earlier")
    add("--trial", action="store_true", help="compile one CUDA file, check the rest, and stop")
    about = "compile one share of the files, like 2/4, into dist/.shards for a later build"
    add("--shard", metavar="I/N", help=about)
    about = "stop after this long, like 5h, with exit 3; the same command goes on from there"
    add("--time-limit", metavar="TIME", help=about)
    add("--output", metavar="DIR", help="where the wheels go (default: dist)")
    parser.set_defaults(run=_build)


def _build(args: argparse.Namespace) -> wheelmill.Result:
    project, choice = open_chosen(args)
    options = given(args, "nightly missing for_release engine clean trial shard time_limit output")
    result = project.build(**choice, **options)
    for finding in (finding for wheel in result.wheels for finding in wheel.findings):
        print(f"{finding.worded_severity}: {finding.wheel}: {finding}", file=sys.stderr)
    _print_errors(result.wheels)
    rows = list(map(_built_row, result.wheels))
    rows += [(p.name, "", format_size(p.stat().st_size), "", "", "built") for p in result.sdists]
    for wheel in (wheel for wheel in result.wheels if wheel.status != "unfinished"):
        for problem in wheel.problems:
            print(f"warning: {wheel.wheel}: {problem}", file=sys.stderr)
    if args.trial:
        _print_trials(result.wheels)
    elif args.shard:
        _print_shares(result.wheels)
    elif rows:
        print_table(("File", "GPUs", "Size", "Time", "sccache", "Result"), rows)
    if unfinished := [wheel for wheel in result.wheels if wheel.status == "unfinished"]:
        for wheel in unfinished:
            for place in wheel.problems:
                print(f"\n{wheel.wheel}: {place}", file=sys.stderr)
        message = f"The time limit of {args.time_limit} was reached. Run the same command to go on."
        print(message, file=sys.stderr)
    elif result.cures or (result.matrix and result.ok and not args.shard):
        does = "repeats the build" if result.ok else "gets as far"
        print(f"\nThis matrix {does}:\n\n{result.matrix}")
    return result


def _print_trials(results: Sequence[wheelmill.BuiltWheel]) -> None:
    rows = []
    for each in results:
        outcome = "passed, with warnings" if each.problems else "passed"
        outcome = outcome if each.status == "tried" else each.status
        rows.append(
            (each.wheel, each.gpus, each.tried or "", format_duration(each.seconds), outcome)
        )
    print_table(("Wheel", "GPUs", "Compiled", "Time", "Trial"), rows)


def _print_shares(results: Sequence[wheelmill.BuiltWheel]) -> None:
    rows = []
    for each in results:
        count = str(len(each.shared)) if each.status == "shared" else ""
        rows.append((each.wheel, each.gpus, count, format_duration(each.seconds), each.status))
    if rows:
        print_table(("Wheel", "GPUs", "Files", "Time", "Result"), rows)


def _print_errors(results: Sequence[wheelmill.BuiltWheel]) -> None:
    """Wheels that failed alike, but for their own names, share one message."""
    alike: dict[str, list[wheelmill.BuiltWheel]] = {}
    for result in results:
        if result.error:
            lines = (line for line in result.error.splitlines() if "error" in line.lower())
            nameless = result.error.replace(result.wheel, "")
            alike.setdefault(next(lines, nameless), []).append(result)
    for group in alike.values():
        names = "\n       ".join(result.wheel for result in group)
        print(f"\nerror: {names}\n{group[0].error}\n", file=sys.stderr)


def _built_row(wheel: wheelmill.BuiltWheel) -> tuple[str, ...]:
    how = "sliced" if wheel.sliced else ""
    if wheel.cache_hits is not None:
        how = f"{wheel.cache_hits} hit, {wheel.cache_misses} missed"
    name, size = (
        (wheel.wheel, format_size(wheel.size)) if wheel.size else (f"none ({wheel.title})", "")
    )
    return name, wheel.gpus, size, format_duration(wheel.seconds), how, wheel.status


def shell(parser: argparse.ArgumentParser) -> None:
    add_project_flags(parser)
    parser.set_defaults(run=_shell)


def _shell(args: argparse.Namespace) -> wheelmill.Result:
    project, choice = open_chosen(args)
    return project.shell(**choice)


def test(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("wheels", nargs="*", metavar="WHEEL", help="the wheels to test (default: all in --dist)")
    add_matrix_flag(parser)
    add("--dist", metavar="DIR", help="the folder of built wheels (default: dist)")
    add_list_flag(parser, "--cuda", "VERSION", "only the wheels of this CUDA version")
    add_list_flag(parser, "--variant", "GROUP", "only a GPU group, all (the all-GPU wheel) or pure")
    add_list_flag(parser, "--platform", "NAME", "only the wheels of this platform")
    torch = parser.add_mutually_exclusive_group()
    torch.add_argument("--torch", metavar="VERSION", help="only the matrix's pair with this torch")
    about = "use this interpreter's torch, and no network"
    torch.add_argument("--current-torch", action="store_true", help=about)
    add("--cpu-suite", action="store_true", help="also run the package's tests with no GPU visible")
    add_list_flag(parser, "--skip-imports", "PATTERN", "do not import these modules, like pkg.jax*")
    add_list_flag(parser, "--from-source", "NAME", "let this dependency be built from its sdist")
    add("--require-gpu", action="store_true", help="fail if nothing ran on a GPU")
    add("--for-release", action="store_true", help="pass if the build left no wheel to test")
    parser.set_defaults(run=_test)


def _test(args: argparse.Namespace) -> wheelmill.Result:
    if args.matrix is not None or MATRIX.exists():
        project = open_matrix(args)
    else:
        project = wheelmill.Project.without_matrix(reporter=TerminalReporter())
    choice = given(args, "dist cuda variant platform torch current_torch")
    options = given(args, "cpu_suite skip_imports from_source require_gpu for_release")
    result = project.test(*args.wheels, **choice, **options)
    imports, runs = result.results[::2], result.results[1::2]
    if args.require_gpu and runs and not any(run.outcome == "passed" for run in runs):
        print("error: --require-gpu was given, but no wheel ran on a GPU.", file=sys.stderr)
    for each in (each for each in result.results if each.outcome == "failed"):
        print(f"\nerror: {each.file}{each.place}\n{each.detail}\n", file=sys.stderr)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    headings = ("Wheel", "Python", "torch", "Inspected", "Imported", "Run on a GPU")
    if runs:
        print_table(headings, map(partial(_trial_row, result), imports, runs))
    return result


def _trial_row(
    result: wheelmill.Trials, imported: wheelmill.Evidence, run: wheelmill.Evidence
) -> tuple[str, ...]:
    environment = imported.environment
    on_cpu, on_gpu = (
        f"skipped: {e.detail}" if e.outcome == "skipped" else e.outcome for e in (imported, run)
    )
    if "emulator" in environment:
        on_cpu += " (emulated)"
    if imported.outcome == "passed" and "suite" in environment:
        on_cpu += f": {imported.detail}"
    if run.outcome == "passed":
        on_gpu = f"{run.detail} on {run.environment['gpu']}"
    versions = (environment.get("python", ""), environment.get("torch", ""))
    return imported.file, *versions, result.inspected[imported.file] or "no record", on_cpu, on_gpu
