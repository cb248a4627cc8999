"""wheelmill publish"""

import argparse
import os
import shlex
import sys
import tempfile
import textwrap
from dataclasses import asdict
from pathlib import Path

from wheelmill._base.units import format_size
from wheelmill._cli.flags import add_matrix_flag, add_nightly_flag, open_matrix
from wheelmill._cli.output import print_json, print_table
from wheelmill._release.contents import read_release
from wheelmill._release.destinations import Destinations, open_destinations
from wheelmill._release.evidence import never_run_on_a_gpu
from wheelmill._release.model import Destination, Release
from wheelmill._release.preflight import Preflight


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--upload", action="store_true", help="send the files; without it, this is a dry run")
    add(
        "--dist",
        type=Path,
        metavar="DIR",
        help="the files to publish (default: dist/ beside the matrix)",
    )
    add(
        "--accept-loss",
        action="append",
        default=[],
        metavar="WHAT",
        help="go on although users lose this, such as GPU 7.5",
    )
    add("--new-index", action="store_true", help="go on although there is no previous index")
    add_matrix_flag(parser)
    add_nightly_flag(parser)


def run(args: argparse.Namespace) -> bool:
    project = open_matrix(args.matrix)
    reporter = project.toolbox.reporter
    release = read_release(project.plan(nightly=args.nightly), args.dist or project.dist)
    with tempfile.TemporaryDirectory() as scratch:
        destinations = open_destinations(project.matrix, release, Path(scratch), reporter)
        report = Preflight(release, destinations, project.matrix.spec.release)
        report.run(reporter, args.accept_loss, args.new_index, args.upload)
        if not args.json:
            _print_report(report)
        if is_sent := args.upload and report.ok:
            destinations.upload(reporter)
            _tell_workflow(destinations)
    if args.json:
        checks = list(map(asdict, report.checks))
        places = [_describe(place, destinations) for place in destinations]
        fields: dict[str, object] = {"version": release.version, "commit": release.commit}
        fields["uploaded"] = is_sent
        fields["never_ran_on_a_gpu"] = never_run_on_a_gpu(release)[0]
        print_json({"ok": report.ok, **fields, "checks": checks, "destinations": places})
    else:
        print(f"\n{_conclusion(report, is_sent)}")
    return report.ok


def _tell_workflow(destinations: Destinations) -> None:
    """The release workflow learns from this where the site is, and whether it goes to Pages."""
    index, outputs = destinations.index, os.environ.get("GITHUB_OUTPUT")
    if outputs and index and not destinations.index_waits:
        with Path(outputs).open("a", encoding="utf-8") as file:
            file.write(f"site={index.folder}\npages={str(index.is_on_pages).lower()}\n")


def _print_report(report: Preflight) -> None:
    release, destinations = report.release, report.destinations
    packages = ", ".join(f"{name} {version}" for name, version in release.packages.items())
    print(f"\nRelease {release.version} ({packages}) goes to")
    for place in destinations:
        is_draft = place is destinations.github and destinations.leave_draft
        print(f"  {place.name:<11} {place.address}{', left a draft' if is_draft else ''}")
    sent = (file for place in destinations for file in place.files)
    files = {file.name: file for file in (*release.files, *sent)}
    actions = [
        {file.name: destinations.action(file, place) for file in place.files}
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
    print(f"\n{_gpu_runs(release)}")
    sys.stdout.flush()


def _gpu_runs(release: Release) -> str:
    untried, total = never_run_on_a_gpu(release)
    if not untried:
        return "Every wheel with GPU code ran on a GPU." if total else "No wheel has GPU code."
    return (
        f"{len(untried)} of {total} wheels with GPU code never ran on a GPU. "
        "`gpu-evidence` in the matrix can demand that they do."
    )


def _conclusion(report: Preflight, is_sent: bool) -> str:
    release, destinations = report.release, report.destinations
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
        folder = destinations.index.folder
        lines.append(f"The index is written. Deploy the folder {folder} next.")
        if destinations.index.is_served:
            lines.append(f"Then check it with `wheelmill confirm {shlex.quote(str(folder))}`.")
    return "\n".join(lines)


def _describe(place: Destination, destinations: Destinations) -> dict[str, object]:
    files = []
    for f in place.files:
        action = destinations.action(f, place)
        files.append({"file": f.name, "sha256": f.sha256, "size": f.size, "action": action})
    return {"name": place.name, "address": place.address, "files": files}
