"""wheelmill schema"""

import argparse
from pathlib import Path

from wheelmill._cli.output import print_json
from wheelmill._project.matrix import SCHEMA_FILE, editor_comment, write_schema


def configure(parser: argparse.ArgumentParser) -> None:
    where = f"where to write it, in place of an earlier one (default: {SCHEMA_FILE})"
    parser.add_argument(
        "file", nargs="?", type=Path, default=SCHEMA_FILE, metavar="FILE", help=where
    )


def run(args: argparse.Namespace) -> bool:
    path = write_schema(args.file)
    if args.json:
        print_json({"written": path})
    else:
        print(f"Wrote {path}. Begin matrix.yaml with this line:\n\n{editor_comment(path)}")
    return True
