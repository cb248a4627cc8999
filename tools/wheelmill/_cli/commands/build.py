"""wheelmill build"""

import argparse
import sys
from pathlib import Path

from wheelmill._base.errors import EXIT_FAILED, EXIT_OK, InputError
from wheelmill._base.files import sha256_file
from wheelmill._base.units import format_duration, format_size
from wheelmill._build.adhoc import open_source
from wheelmill._build.engines.choose import choose_engines
from wheelmill._build.pipeline import Built, Pipeline
from wheelmill._cli.output import add_json_flag, print_json, print_table
from wheelmill._cli.project import (
    Project,
    add_list_flag,
    add_matrix_flag,
    add_nightly_flag,
    open_project,
)
from wheelmill._plan.plan import check_buildable
from wheelmill._plan.selection import Selection
from wheelmill._plan.variant import CUSTOM, PURE, Variant
from wheelmill._project.fields import parse_torch
from wheelmill._targets.gpus import format_targets, parse_targets
from wheelmill._targets.platform import host_platform


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", type=Path, metavar="SOURCE", help="a folder or sdist, with no matrix"
    )
    add_matrix_flag(parser)
    add_list_flag(parser, "--cuda", "VERSION", "default: every one in the matrix")
    add_list_flag(parser, "--variant", "GROUP", "a GPU group, all (the all-GPU wheel) or pure")
    add_list_flag(parser, "--platform", "NAME", "like linux-aarch64, or all; default: this machine")
    add_list_flag(parser, "--package", "NAME", "default: every one in the matrix")
    parser.add_argument("--gpus", metavar="LIST", help='like "8.0;9.0"; overrides the matrix')
    add_list_flag(parser, "--torch", "VERSION", "one of the matrix's, or the one for SOURCE")
    add_list_flag(parser, "--python", "VERSION", "with SOURCE; default: the one running wheelmill")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--pypi", action="store_true", help="the sdist, pure and default wheels")
    scope.add_argument("--all", action="store_true", help="every file in the plan")
    add_nightly_flag(parser)
    parser.add_argument(
        "--engine", choices=("native", "cibuildwheel"), help="default: the matrix's"
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: dist")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    project = open_source(args) if args.source else open_project(args.matrix)
    with project.workshop.cache.in_use():
        variants, with_sdist = _choose(args, project)
        for variant in variants:
            check_buildable(variant)
        engine = args.engine or project.matrix.spec.engine
        engines = choose_engines(engine, variants, project.workshop)
        dist = args.output or project.dist
        _make_folder(dist)
        pipeline = Pipeline(project.workshop, engines, dist, adopt_python_tag=bool(args.source))
        results = pipeline.build(variants)
        sdists = [pipeline.deliver_sdist(variant) for variant in with_sdist]
    _report(results, sdists, args)
    return EXIT_FAILED if any(result.error for result in results) else EXIT_OK


def _choose(args: argparse.Namespace, project: Project) -> tuple[list[Variant], list[Variant]]:
    """The wheels to build, and a variant of each package whose sdist is wanted too."""
    if args.source:
        return [v for v in project.plan(nightly=args.nightly).variants if v.cuda], []
    if args.python:
        raise InputError("--python goes with SOURCE. In a matrix, set it there.")
    targets = (
        parse_targets(args.gpus) if args.gpus is not None else project.workshop.settings.targets
    )
    if targets and (args.pypi or args.all or set(args.variant) - {CUSTOM}):
        raise InputError(
            "An overridden GPU list (--gpus or WHEELMILL_GPUS) replaces the matrix's variants. "
            "Unset it, or drop --variant, --pypi and --all."
        )
    if targets:
        project.workshop.reporter.note(
            f"Building for {format_targets(targets)}, not for the matrix's groups. "
            "Such a wheel has its own label, and is never published."
        )
    plan = project.plan(nightly=args.nightly, targets=targets)
    kinds = ("cuda",) * (not args.pypi) + ("default", "pure") * (args.pypi or args.all)
    platforms = args.platform or (["all"] if args.all else [])
    torches = list(map(parse_torch, args.torch))
    selection = Selection(args.package, args.cuda, args.variant, platforms, kinds, torches)
    if args.pypi and args.variant == [PURE] and all(variant.cuda for variant in plan.variants):
        project.workshop.reporter.note("No package has a pure wheel, so only sdists are made.")
        variants = []
    else:
        variants = selection.apply(plan.variants)
    if args.all and not args.platform:
        variants = _buildable_here(variants, project)
    wanted = Selection(args.package, platforms=["all"]).apply(plan.variants)
    first_of_each = {variant.package.name: variant for variant in reversed(wanted)}
    return variants, list(first_of_each.values()) if args.pypi or args.all else []


def _buildable_here(variants: list[Variant], project: Project) -> list[Variant]:
    host = host_platform()
    here = []
    for variant in variants:
        if not variant.platform or (host and host.can_build(variant.platform)):
            here.append(variant)
        else:
            project.workshop.reporter.note(f"Skipped {variant.wheel}: it needs its own system.")
    return here


def _make_folder(dist: Path) -> None:
    try:
        dist.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write to {dist}: {error.strerror}. Give another --output."
        ) from None


def _report(results: list[Built], sdists: list[Path], args: argparse.Namespace) -> None:
    for result in results:
        for finding in result.findings:
            where = f"{result.variant.wheel}: [{finding.check}] {finding.path}"
            print(f"{finding.severity}: {where}: {finding.message}", file=sys.stderr)
    _print_errors([result for result in results if result.error])
    if args.json:
        ok = not any(result.error for result in results)
        print_json(
            {"ok": ok, "wheels": list(map(_describe, results)), "sdists": list(map(str, sdists))}
        )
        return
    rows = list(map(_row, results))
    rows += [(path.name, "", format_size(path.stat().st_size), "", "", "built") for path in sdists]
    print_table(("File", "GPUs", "Size", "Time", "sccache", "Result"), rows)


def _print_errors(failed: list[Built]) -> None:
    """Wheels that failed alike, but for their log's name, share one message."""
    alike: dict[str, list[Built]] = {}
    for result in failed:
        lines = (line for line in result.error.splitlines() if "error" in line.lower())
        alike.setdefault(next(lines, result.error), []).append(result)
    for group in alike.values():
        names = "\n       ".join(result.variant.wheel for result in group)
        print(f"\nerror: {names}\n{group[0].error}\n", file=sys.stderr)


def _row(result: Built) -> tuple[str, ...]:
    counts = result.counts
    return (
        result.variant.wheel,
        format_targets(result.variant.targets),
        format_size(result.path.stat().st_size) if result.path else "",
        format_duration(result.seconds),
        f"{counts.hits} hit, {counts.misses} missed" if counts else "",
        result.status,
    )


def _describe(result: Built) -> dict[str, object]:
    return {
        "wheel": result.variant.wheel,
        "status": result.status,
        "path": str(result.path) if result.path else None,
        "sha256": sha256_file(result.path) if result.path else None,
        "size": result.path.stat().st_size if result.path else None,
        "gpus": format_targets(result.variant.targets),
        "seconds": round(result.seconds, 2),
        "cache_hits": result.counts.hits if result.counts else None,
        "cache_misses": result.counts.misses if result.counts else None,
        "findings": [finding.to_json() for finding in result.findings],
        "error": result.error or None,
    }
