"""wheelmill lock"""

import argparse

from wheelmill._cli.flags import add_matrix_flag, open_matrix
from wheelmill._cli.output import print_json, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    add_matrix_flag(parser)
    parser.add_argument(
        "--upgrade", action="store_true", help="solve everything afresh, not only what is missing"
    )


def run(args: argparse.Namespace) -> bool:
    project = open_matrix(args.matrix)
    changes = project.lock(project.toolbox.pins, args.upgrade)
    if args.json:
        print_json({"changes": changes})
    else:
        print_table(("Entry", "Change"), sorted(changes.items()))
    return True
