"""wheelmill triton"""

import argparse
from pathlib import Path

from wheelmill._build.triton.stage import write_front
from wheelmill._cli.output import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="the package's folder, such as src/my_package"
    )


def run(args: argparse.Namespace) -> bool:
    path = write_front(args.folder)
    if args.json:
        print_json({"written": path})
    else:
        print(
            f"Wrote {path}. Put its `@precompiled` on each kernel, and name a script that "
            "launches them:\n\n"
            '[tool.wheelmill.triton]\nscript = "precompile.py"'
        )
    return True
