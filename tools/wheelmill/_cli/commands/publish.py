"""wheelmill publish"""

import argparse
import sys
import tempfile
import textwrap
from dataclasses import asdict
from pathlib import Path

from wheelmill._base.units import format_size
from wheelmill._cli.output import print_json, print_table
from wheelmill._cli.project import add_matrix_flag, add_nightly_flag, open_matrix
from wheelmill._release.contents import read_release
from wheelmill._release.destinations import Destinations, open_destinations
from wheelmill._release.model import Destination, Release
from wheelmill._release.preflight import Conditions, Preflight, preflight


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--upload", action="store_true", help="send the files; without it, this is a dry run")
    add("--dist", type=Path, metavar="DIR", help="default: dist/ beside the matrix")
    add(
        "--accept-loss",
        action="append",
        default=[],
        metavar="WHAT",
        help="what this release drops, as the check `losses` names it",
    )
    add("--new-index", action="store_true", help="go on although there is no previous index")
    add_matrix_flag(parser)
    add_nightly_flag(parser)


def run(args: argparse.Namespace) -> bool:
    project = open_matrix(args.matrix)
    section, reporter = project.matrix.spec.release, project.workshop.reporter
    release = read_release(project.plan(nightly=args.nightly), args.dist or project.dist)
    accepted = (*section.accept_loss, *args.accept_loss)
    conditions = Conditions(section.gpu_evidence, accepted, args.new_index, args.upload)
    with tempfile.TemporaryDirectory() as scratch:
        destinations = open_destinations(project.matrix, release, Path(scratch), reporter)
        report = preflight(release, destinations, conditions, reporter)
        if not args.json:
            _print_report(release, destinations, report)
        is_sent = args.upload and report.ok
        if is_sent:
            destinations.upload(report.surveys, reporter)
    if args.json:
        print_json(_fields(release, destinations, report) | {"uploaded": is_sent})
    else:
        print(f"\n{_conclusion(release, destinations, report, is_sent)}")
    return report.ok


def _print_report(release: Release, destinations: Destinations, report: Preflight) -> None:
    print(f"\n{', '.join(release.packages)} {release.version} goes to")
    for place in destinations:
        is_draft = place is destinations.github and destinations.leave_draft
        print(f"  {place.name:<11} {place.address}{', left a draft' if is_draft else ''}")
    sent = (file for place in destinations for file in place.files)
    files = {file.name: file for file in (*release.files, *sent)}
    actions = [
        {file.name: destinations.action(file, place, report.surveys) for file in place.files}
        for place in destinations
    ]
    rows = [
        (name, format_size(file.size), *(column.get(name, "-") for column in actions))
        for name, file in files.items()
    ]
    print()
    print_table(("File", "Size", *(place.name for place in destinations)), rows)
    print()
    for check in report.checks:
        print(f"{check.outcome:<8} {check.name}")
        for message in check.messages:
            print(textwrap.indent(message, " " * 11))
    sys.stdout.flush()


def _conclusion(
    release: Release, destinations: Destinations, report: Preflight, is_sent: bool
) -> str:
    if not report.ok:
        return "The release is stopped. Nothing was uploaded."
    if not is_sent:
        has_skips = any(check.outcome == "skipped" for check in report.checks)
        caveat = " An upload must pass the skipped checks too." if has_skips else ""
        return f"This was a dry run: nothing was uploaded. Add --upload to send it.{caveat}"
    lines = [f"Released {release.version}. Every file is confirmed by its hash."]
    if destinations.github and not destinations.github.is_public:
        lines.append(f"The {destinations.github.address} is still a draft.")
    if destinations.index_waits:
        lines.append("The index is not written. Publish the draft, then run this again.")
    elif destinations.index:
        lines.append(f"The index is written. Deploy the folder {destinations.index.folder} next.")
    return "\n".join(lines)


def _fields(release: Release, destinations: Destinations, report: Preflight) -> dict[str, object]:
    def describe(place: Destination) -> dict[str, object]:
        files = [
            {
                "file": file.name,
                "sha256": file.sha256,
                "size": file.size,
                "action": destinations.action(file, place, report.surveys),
            }
            for file in place.files
        ]
        return {"name": place.name, "address": place.address, "files": files}

    return {
        "ok": report.ok,
        "version": str(release.version),
        "commit": release.commit,
        "checks": [asdict(check) for check in report.checks],
        "destinations": [describe(place) for place in destinations],
    }
