"""wheelmill index"""

import argparse
from pathlib import Path
from urllib.parse import quote

from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.errors import EXIT_OK, InputError
from wheelmill._cli.output import add_json_flag, print_json, print_table
from wheelmill._cli.progress import TerminalReporter
from wheelmill._index.catalog import CATALOG_FILE, Catalog, SiteLocation, locate, read_catalog
from wheelmill._index.collect import collect_wheels
from wheelmill._index.site import linked_to, write_site


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dist", type=Path, nargs="?", metavar="DIST", help="a folder of wheels to add")
    add("--output", type=Path, required=True, metavar="DIR", help="what it lists already is kept")
    add("--url", help="where the site will be served, for the commands on its front page")
    add("--files-url", metavar="URL", help="link to the wheels there, instead of copying them")
    add("--previous", metavar="URL|DIR", help="keep the releases of this site too")
    add("--yank", action="append", default=[], metavar="VERSION", help="or one wheel's file name")
    add("--reason", help="why, for installers to show")
    add("--unyank", action="append", default=[], metavar="VERSION", help="take a yank back")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.reason is not None and not args.yank:
        raise InputError("--reason explains a yank. Add --yank VERSION.")
    url, files_url = (
        text and as_folder(check_address(text)) for text in (args.url, args.files_url)
    )
    previous = locate(args.previous) if args.previous else None
    catalog = _existing(args.output, previous)
    if not args.dist and not catalog.wheels:
        raise InputError(f"{args.output} holds no index yet. Name a folder of wheels to add.")

    reporter = TerminalReporter()
    entries = collect_wheels(args.dist, reporter) if args.dist else []
    sources = {entry.file: args.dist / entry.file for entry in entries}
    if files_url:
        with reporter.step("Checking that the linked files are public"):
            entries = [linked_to(e, files_url + quote(e.file), reporter) for e in entries]
    catalog = catalog.adding(entries).model_copy(update={"url": url or catalog.url})
    for what in args.yank:
        catalog = catalog.yanking(what, args.reason or "")
    for what in args.unyank:
        catalog = catalog.yanking(what, None)
    write_site(args.output, catalog, sources, previous)
    if not catalog.url:
        reporter.note("With no --url, the front page needs JavaScript to know its own address.")
    _print(catalog, args)
    return EXIT_OK


def _existing(output: Path, previous: SiteLocation | None) -> Catalog:
    catalog = read_catalog(output) or Catalog(wheels=())
    if previous is None:
        return catalog
    if not (earlier := read_catalog(previous)):
        raise InputError(
            f"{previous} has no {CATALOG_FILE}, so its releases would be lost. "
            "Correct --previous, or leave it out to start a new index."
        )
    return earlier.adding(catalog.wheels).model_copy(update={"url": catalog.url or earlier.url})


def _print(catalog: Catalog, args: argparse.Namespace) -> None:
    site = catalog.url or as_folder(args.output.resolve().as_uri())
    indexes = {
        variant: [entry for entry in catalog.wheels if entry.index_name == variant]
        for variant in sorted({entry.index_name for entry in catalog.wheels})
    }
    if args.json:
        listed = [
            {
                "variant": variant,
                "url": f"{site}{variant}/",
                "files": [entry.file for entry in entries],
                "yanked": [entry.file for entry in entries if entry.yanked is not None],
            }
            for variant, entries in indexes.items()
        ]
        print_json({"ok": True, "indexes": listed})
        return
    rows = [
        (f"{site}{variant}/", str(len(entries)), str(sum(e.yanked is not None for e in entries)))
        for variant, entries in indexes.items()
    ]
    print_table(("Index", "Wheels", "Yanked"), rows)
    print(f"Front page: {args.output / 'index.html'}")
