"""wheelmill cache"""

import argparse
import time
from pathlib import Path

from wheelmill._base.cache import AREAS, Cache
from wheelmill._base.errors import InputError, suggest
from wheelmill._base.units import format_size
from wheelmill._cli.output import print_json, print_table
from wheelmill._cli.progress import TerminalReporter
from wheelmill._toolchain.settings import load_settings

_SECONDS_PER_DAY = 86400


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "action",
        nargs="?",
        choices=("show", "prune"),
        default="show",
        help="what to do (default: show)",
    )
    add("areas", nargs="*", metavar="AREA", help=f"only these of {', '.join(AREAS)}")
    add(
        "--older-than",
        type=float,
        default=0,
        metavar="DAYS",
        help="prune only what has not been used for so long",
    )


def run(args: argparse.Namespace) -> bool:
    for area in args.areas:
        if area not in AREAS:
            raise InputError(f"The cache has no area '{area}'. {suggest(area, AREAS)}")
    areas = args.areas or list(AREAS)
    cache = Cache(load_settings(Path.cwd()).cache, TerminalReporter())
    sizes, freed = cache.sizes(), 0
    if args.action == "prune":
        cache.prune(areas, unused_since=time.time() - args.older_than * _SECONDS_PER_DAY)
        before, sizes = sizes, cache.sizes()
        freed = sum(before.values()) - sum(sizes.values())
    if args.json:
        print_json({"path": str(cache.root), "areas": {a: sizes[a] for a in areas}, "freed": freed})
        return True
    print_table(("Area", "Size", "Holds"), [(a, format_size(sizes[a]), AREAS[a]) for a in areas])
    print(f"\n{format_size(sum(sizes.values()))} in {cache.root}")
    if args.action == "prune":
        print(f"Freed {format_size(freed)}. uv keeps its own downloads: see `uv cache clean`.")
    return True
