"""wheelmill init"""

import argparse
import os
from pathlib import Path

from wheelmill._cli.output import print_json, print_table
from wheelmill._cli.progress import TerminalReporter
from wheelmill._init.first_files import initialise
from wheelmill._init.first_matrix import Wishes
from wheelmill._project.schema import DEFAULT_TORCH
from wheelmill._targets.spelling import parse_targets
from wheelmill._targets.toolkits import parse_build_cuda
from wheelmill._targets.versions import parse_torch


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="the project's folder (default: this one)",
    )
    add(
        "--cuda",
        metavar="VERSION",
        help="the CUDA version (default: the one that torch was built with, or else 12.8)",
    )
    add("--gpus", metavar="LIST", help='one list of GPUs, like "8.0;9.0" (default: four groups)')
    add(
        "--torch",
        metavar="VERSION",
        help=f"the torch to build with (default: {DEFAULT_TORCH}, or the newest allowed)",
    )
    add(
        "--wheelmill",
        metavar="URL",
        help="where nox gets wheelmill (default: where this one came from)",
    )


def run(args: argparse.Namespace) -> bool:
    wishes = Wishes(
        None if args.cuda is None else parse_build_cuda(args.cuda),
        None if args.gpus is None else parse_targets(args.gpus),
        None if args.torch is None else parse_torch(args.torch),
    )
    done = initialise(args.folder, wishes, args.wheelmill, TerminalReporter())
    root = done.matrix.root
    if args.json:
        print_json(
            {"root": str(root), "written": done.written, "kept": done.kept, "setup": done.setup}
        )
        return True
    results = dict.fromkeys(done.written, "written") | dict.fromkeys(done.kept, "kept as it was")
    rows = sorted((os.path.relpath(root / name), result) for name, result in results.items())
    print_table(("File", "Result"), rows)
    print(f"\nNext, in {root}: nox -s build-{done.matrix.spec.cuda[0].label} test-wheels")
    tag = done.matrix.spec.release.tag.format(version="VERSION")
    print(f"To release, commit these files, and push the tag {tag}.")
    if done.setup:
        print("\nBefore the first release:", *(f"  - {step}" for step in done.setup), sep="\n")
    return True
