"""wheelmill slice"""

import argparse
import sys
from pathlib import Path

from wheelmill._base.files import sha256_file
from wheelmill._base.units import format_size
from wheelmill._build.slicing.standalone import Slice, slice_wheel
from wheelmill._cli.flags import add_config_flag, read_config
from wheelmill._cli.output import print_json
from wheelmill._cli.verdicts import print_verdict
from wheelmill._targets.spelling import format_targets, parse_targets


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("wheel", type=Path, metavar="WHEEL", help="anyone's wheel with CUDA kernels")
    add("--gpus", required=True, metavar="LIST", help='the GPUs to keep, such as "8.0;8.6"')
    add(
        "--output",
        type=Path,
        default=Path("dist"),
        metavar="DIR",
        help="where the new wheel goes (default: dist)",
    )
    add_config_flag(parser)


def run(args: argparse.Namespace) -> bool:
    targets = parse_targets(args.gpus)
    made = slice_wheel(args.wheel, targets, read_config(args.config), args.output)
    for note in made.notes:
        print(f"note: {note}", file=sys.stderr)
    if args.json:
        print_json({**_describe(made), "gpus": format_targets(targets)})
        return made.verdict.ok
    print_verdict(made.name, made.verdict)
    if made.path:
        old, new = (format_size(path.stat().st_size) for path in (args.wheel, made.path))
        print(f"Wrote {made.path}: {new}, from {old}.")
    else:
        print(
            "The gate refused the slice, so it was not written. If you accept what it found, "
            "pass a waiver or a GPU exception with --config."
        )
    return made.verdict.ok


def _describe(made: Slice) -> dict[str, object]:
    return {
        "ok": made.verdict.ok,
        "wheel": made.name,
        "path": made.path,
        "sha256": sha256_file(made.path) if made.path else None,
        "size": made.path.stat().st_size if made.path else None,
        "findings": [finding.to_json() for finding in made.verdict.findings],
        "skipped": [vars(skip) for skip in made.verdict.skipped],
    }
