"""wheelmill build"""

import argparse
import sys
from pathlib import Path

from wheelmill._base.files import sha256_file
from wheelmill._base.units import format_duration, format_size
from wheelmill._build.pipeline import Built
from wheelmill._cli.flags import add_list_flag, add_nightly_flag
from wheelmill._cli.output import print_json, print_table
from wheelmill._cli.project_flags import add_project_flags, open_chosen
from wheelmill._plan.selection import Scope
from wheelmill._plan.variant import Variant
from wheelmill._targets.spelling import format_targets


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_project_flags(parser)
    add_list_flag(
        parser,
        "--platform",
        "NAME",
        "build for this platform, like linux-aarch64, or for all (default: this machine's)",
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--pypi", action="store_true", help="build the sdist, the pure wheel and the default wheel"
    )
    scope.add_argument(
        "--all", action="store_true", help="build all of the plan that this machine can"
    )
    add_nightly_flag(parser)
    add(
        "--engine",
        choices=("native", "cibuildwheel"),
        help="what runs the compile (default: the matrix's choice, or native)",
    )
    add("--clean", action="store_true", help="compile again, and use nothing compiled earlier")
    add("--output", type=Path, metavar="DIR", help="where the wheels go (default: dist)")


def run(args: argparse.Namespace) -> bool:
    scope: Scope = "all" if args.all else "pypi" if args.pypi else "labelled"
    project, selection, targets = open_chosen(args, args.platform, scope)
    dist = args.output or project.dist
    results, sdists = project.build(selection, targets, args.nightly, args.engine, dist, args.clean)
    _report(results, sdists, args)
    return not any(result.error for result in results)


def _report(results: list[Built], sdists: list[Path], args: argparse.Namespace) -> None:
    for result in results:
        for finding in result.findings:
            print(f"{finding.severity}: {result.variant.wheel}: {finding}", file=sys.stderr)
    _print_errors(results)
    if args.json:
        ok = not any(result.error for result in results)
        print_json({"ok": ok, "wheels": list(map(_describe, results)), "sdists": sdists})
        return
    rows = list(map(_row, results))
    rows += [(path.name, "", format_size(path.stat().st_size), "", "", "built") for path in sdists]
    print_table(("File", "GPUs", "Size", "Time", "sccache", "Result"), rows)


def _print_errors(results: list[Built]) -> None:
    """Wheels that failed alike, but for their own names, share one message."""
    alike: dict[str, list[Built]] = {}
    for result in results:
        if result.error:
            lines = (line for line in result.error.splitlines() if "error" in line.lower())
            nameless = result.error.replace(result.variant.wheel, "")
            alike.setdefault(next(lines, nameless), []).append(result)
    for group in alike.values():
        names = "\n       ".join(result.variant.wheel for result in group)
        print(f"\nerror: {names}\n{group[0].error}\n", file=sys.stderr)


def _title(variant: Variant) -> str:
    """Of a wheel that was not made, and so has no file."""
    python = f", Python {variant.own_python}" if variant.own_python else ""
    return f"none ({variant.name} {variant.full_version}, {variant.platform}{python})"


def _how_made(result: Built) -> str:
    if counts := result.counts:
        return f"{counts.hits} hit, {counts.misses} missed"
    return "sliced" if result.is_slice else ""


def _row(result: Built) -> tuple[str, ...]:
    return (
        result.variant.wheel if result.path else _title(result.variant),
        format_targets(result.variant.targets),
        format_size(result.path.stat().st_size) if result.path else "",
        format_duration(result.seconds),
        _how_made(result),
        result.status,
    )


def _describe(result: Built) -> dict[str, object]:
    return {
        "wheel": result.variant.wheel,
        "status": result.status,
        "sliced": result.is_slice,
        "path": result.path,
        "sha256": sha256_file(result.path) if result.path else None,
        "size": result.path.stat().st_size if result.path else None,
        "gpus": format_targets(result.variant.targets),
        "seconds": round(result.seconds, 2),
        "cache_hits": result.counts.hits if result.counts else None,
        "cache_misses": result.counts.misses if result.counts else None,
        "findings": [finding.to_json() for finding in result.findings],
        "error": result.error,
    }
