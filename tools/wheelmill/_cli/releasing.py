"""index, publish and confirm."""

from __future__ import annotations

import argparse
import os
import textwrap
from pathlib import Path

import wheelmill
from wheelmill import format_size
from wheelmill._cli.flags import (
    add_list_flag,
    add_matrix_flag,
    add_nightly_flag,
    given,
    open_matrix,
)
from wheelmill._cli.output import TerminalReporter, print_table


def index(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dist", nargs="?", metavar="DIST", help="a folder of wheels to add")
    about = "the index's folder (default: the matrix's); what it lists already is kept"
    add("--output", metavar="DIR", help=about)
    add("--root", metavar="DIR", help="a whole site, such as the docs, with the index in `under`")
    about = "the matrix to read (default: ./matrix.yaml, unless --output is another folder)"
    add("--matrix", metavar="FILE", help=about)
    add("--url", help="where the site will be served, for the commands on its front page")
    add("--layout", metavar="TEMPLATE", help='the folder of each index, like "whl/{label}"')
    about = 'a page for pip -f, like "torch-{torch}+{cuda.label}.html"'
    add_list_flag(parser, "--find-links", "TEMPLATE", about)
    about = "keep every page and link of this index, which another tool made"
    add_list_flag(parser, "--take-over", "URL|PATH", about)
    add("--files-url", metavar="URL", help="link to the wheels there, instead of copying them")
    add("--previous", metavar="URL|DIR", help="keep the releases of this site too")
    about = "yank a release, or one wheel by its file name"
    add_list_flag(parser, "--yank", "NAME==VERSION", about)
    add("--reason", help="why it is yanked, for installers to show")
    add_list_flag(parser, "--unyank", "NAME==VERSION", "take a yank back")
    auto = parser.add_mutually_exclusive_group().add_argument
    about = "add no copies of the wheels to auto/"
    auto("--no-auto", dest="auto", action="store_false", help=about)
    about = "keep the new copies for auto/ here too, so that you can upload them"
    auto("--auto-files", metavar="DIR", help=about)
    add("--rebuild", action="store_true", help="restore a lost catalog from the published files")
    parser.set_defaults(run=_index)


def _index(args: argparse.Namespace) -> wheelmill.Result:
    names = (
        "dist output root matrix url layout find_links take_over files_url previous yank reason "
        "unyank auto auto_files rebuild"
    )
    site = wheelmill.index(**given(args, names), reporter=TerminalReporter())
    listed = sorted(filter(None, (*site.indexes, site.auto, *site.pages)))
    rows = [(each.url, str(len(each.files)), str(len(each.yanked))) for each in listed]
    print_table(("Index", "Wheels", "Yanked"), rows)
    print(f"Front page: {site.front_page}")
    _tell_the_workflow(site.site, site.is_for_pages, site.under)
    return site


def _tell_the_workflow(site: Path, is_for_pages: bool, under: str) -> None:
    """It learns from this where the site is, and whether and where it goes to Pages."""
    if outputs := os.environ.get("GITHUB_OUTPUT"):
        with Path(outputs).open("a", encoding="utf-8") as file:
            file.write(f"site={site}\npages={str(is_for_pages).lower()}\nunder={under}\n")


def publish(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--upload", action="store_true", help="send the files; without it, this is a dry run")
    add("--dist", metavar="DIR", help="the files to publish (default: dist/ beside the matrix)")
    about = "go on although users lose this, such as GPU 7.5"
    add("--accept-loss", action="append", default=[], metavar="WHAT", help=about)
    add("--new-index", action="store_true", help="go on although there is no previous index")
    add_matrix_flag(parser)
    add_nightly_flag(parser)
    parser.set_defaults(run=_publish)


def _publish(args: argparse.Namespace) -> wheelmill.Result:
    options = given(args, "upload dist accept_loss new_index nightly")
    result = open_matrix(args).publish(**options, on_checked=_print_checks)
    if result.site:
        _tell_the_workflow(result.site, result.is_for_pages, result.under)
    if not result.ok:
        print("\nThe release is stopped. Nothing was uploaded.")
    elif result.uploaded:
        done = f"\nReleased {result.version}. Every file is confirmed by its hash."
        print(done, *result.next_steps, sep="\n")
    else:
        has_skips = any(check.outcome == "skipped" for check in result.checks)
        caveat = " An upload must pass the skipped checks too." if has_skips else ""
        print(f"\nThis was a dry run: nothing was uploaded. Add --upload to send it.{caveat}")
    return result


def _print_checks(result: wheelmill.Publication) -> None:
    packages = ", ".join(f"{name} {version}" for name, version in result.packages.items())
    print(f"\nRelease {result.version} ({packages}) goes to")
    places = result.destinations
    for place in places:
        print(f"  {place.name:<11} {place.address}{', left a draft' * place.is_left_a_draft}")
    sizes = {**result.files, **{sent.file: sent.size for place in places for sent in place.files}}
    actions = [{sent.file: sent.action for sent in place.files} for place in places]
    rows = [(f, format_size(sizes[f]), *(column.get(f, "-") for column in actions)) for f in sizes]
    print()
    if rows:
        print_table(("File", "Size", *(place.name for place in places)), rows)
    if result.ok and all(action == "skip" for column in actions for action in column.values()):
        print("Nothing was missing.")
    print()
    for check in result.checks:
        print(f"{check.outcome:<8} {check.name}")
        for message in check.messages:
            print(textwrap.indent(message, " " * 11))
    untried, total = len(result.never_ran_on_a_gpu), result.wheels_with_gpu_code
    runs = "Every wheel with GPU code ran on a GPU." if total else "No wheel has GPU code."
    if untried:
        runs = (
            f"{untried} of {total} wheels with GPU code never ran on a GPU. "
            "`gpu-evidence` in the matrix can demand that they do."
        )
    if count := len(result.extra_wheels):
        runs += f"\nWheels from other tools: {count}. wheelmill gated them, and did not test them."
    print(f"\n{runs}", flush=True)


def confirm(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "the folder that was deployed (default: site)"
    add("site", nargs="?", default="site", metavar="DIR", help=about)
    add("--url", help="where it is served (default: the address that it was written for)")
    wait = "how long an old copy may be served (default: longer than GitHub Pages keeps one)"
    add("--wait", type=int, metavar="SECONDS", help=wait)
    parser.set_defaults(run=_confirm)


def _confirm(args: argparse.Namespace) -> wheelmill.Result:
    result = wheelmill.confirm(**given(args, "site url wait"), reporter=TerminalReporter())
    print(f"{result.url} serves all {result.wheels} wheels of {args.site}.")
    return result
