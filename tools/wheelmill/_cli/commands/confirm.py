"""wheelmill confirm"""

import argparse
from pathlib import Path

from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.errors import InputError
from wheelmill._cli.output import print_json
from wheelmill._cli.progress import TerminalReporter
from wheelmill._index.catalog import read_catalog
from wheelmill._release.served import USUAL_PATIENCE, confirm_served


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "site",
        type=Path,
        nargs="?",
        default=Path("site"),
        metavar="DIR",
        help="the folder that was deployed (default: site)",
    )
    add("--url", help="where it is served (default: the address that it was written for)")
    wait = f"how long an old copy may be served (default: {USUAL_PATIENCE})"
    add("--wait", type=int, default=USUAL_PATIENCE, metavar="SECONDS", help=wait)


def run(args: argparse.Namespace) -> bool:
    if not (catalog := read_catalog(args.site)):
        raise InputError(f"{args.site} holds no index. Name the folder that was deployed.")
    if not (url := as_folder(check_address(args.url)) if args.url else catalog.url):
        raise InputError(f"{args.site} does not say where it is served. Give that as --url.")
    confirm_served(catalog, url, args.wait, TerminalReporter())
    if args.json:
        print_json({"ok": True, "url": url, "wheels": len(catalog.wheels)})
    else:
        print(f"{url} serves all {len(catalog.wheels)} wheels of {args.site}.")
    return True
