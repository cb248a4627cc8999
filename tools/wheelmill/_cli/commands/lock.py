"""wheelmill lock"""

import argparse

from wheelmill._base.errors import EXIT_OK
from wheelmill._cli.output import add_json_flag, print_json, print_table
from wheelmill._cli.project import add_matrix_flag, open_project
from wheelmill._toolchain import needs
from wheelmill._toolchain.workshop import linux_host


def configure(parser: argparse.ArgumentParser) -> None:
    add_matrix_flag(parser)
    parser.add_argument(
        "--upgrade", action="store_true", help="solve everything afresh, not only what is missing"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    project, host = open_project(args.matrix), linux_host()
    with project.workshop.cache.in_use():
        wanted = needs.of_plan(project.plan(), host)
        changes = project.workshop.pins.refresh(wanted, host.conda_subdir, args.upgrade)
    if args.json:
        print_json({"changes": changes})
    else:
        print_table(("Entry", "Change"), sorted(changes.items()))
    return EXIT_OK
