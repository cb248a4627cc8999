"""Add a folder of wheels to a site, and yank or unyank, keeping all that the site had."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from wheelmill._base.errors import InputError
from wheelmill._base.reporter import Reporter
from wheelmill._index.catalog import CATALOG_FILE, Catalog, SiteLocation, merged, read_catalog
from wheelmill._index.entry import Entry
from wheelmill._index.site import linked_to, write_site
from wheelmill._wheel.dist import DistFile, read_wheels


def update_site(
    folder: Path,
    dist: Path | None,
    previous: SiteLocation | None,  # another site whose releases are kept too
    url: str | None,
    files_url: str | None,
    yanks: Sequence[tuple[str, str | None]],  # each with its reason, or None to take it back
    reporter: Reporter,
) -> Catalog:
    earlier = read_catalog(previous) if previous else None
    if previous and not earlier:
        raise InputError(
            f"{previous} has no {CATALOG_FILE}, so its releases would be lost. "
            "Correct --previous, or leave it out to start a new index."
        )
    catalog = merged(earlier, read_catalog(folder))
    if not dist and not catalog.wheels:
        raise InputError(f"{folder} holds no index yet. Name a folder of wheels to add.")

    wheels = _fit_to_list(dist, reporter) if dist else []
    entries = list(map(Entry.of, wheels))
    if files_url:
        with reporter.step("Checking that the linked files are public"):
            entries = [linked_to(e, files_url + quote(e.file), reporter) for e in entries]
    catalog = catalog.adding(entries).model_copy(update={"url": url or catalog.url})
    for what, reason in yanks:
        catalog = catalog.yanking(what, reason)
    write_site(folder, catalog, wheels, previous)
    if not catalog.url:
        reporter.note("With no --url, the front page needs JavaScript to know its own address.")
    return catalog


def _fit_to_list(dist: Path, reporter: Reporter) -> list[DistFile]:
    wheels = []
    for wheel in read_wheels(dist):
        if wheel.facts.record and not wheel.facts.record.publishable:
            reporter.note(f"{wheel.facts.name} is left out: it was built for local use only.")
        elif any(result.outcome == "failed" for result in wheel.results):
            reporter.note(f"{wheel.facts.name} is left out: it failed a test.")
        else:
            wheels.append(wheel)
    if not wheels:
        raise InputError(f"{dist} holds no wheel that can be indexed. Build some first.")
    return wheels
