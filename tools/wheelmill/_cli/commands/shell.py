"""wheelmill shell"""

import argparse

from wheelmill._cli.output import print_json
from wheelmill._cli.project_flags import add_project_flags, open_chosen


def configure(parser: argparse.ArgumentParser) -> None:
    add_project_flags(parser)


def run(args: argparse.Namespace) -> bool:
    project, selection, targets = open_chosen(args)
    status = project.shell(selection, targets)
    if args.json:
        print_json({"ok": status == 0, "status": status})
    return status == 0
