"""Add a folder of wheels to a site, and yank or unyank, keeping all that the site had."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from wheelmill._base.errors import InputError
from wheelmill._base.reporter import Reporter
from wheelmill._index.catalog import (
    CATALOG_FILE,
    REBUILD,
    Catalog,
    SiteLocation,
    merged,
    read_catalog,
)
from wheelmill._index.entry import Entry
from wheelmill._index.recovery import recover_catalog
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
    rebuild: bool = False,  # take what the sites hold from their pages and files
) -> Catalog:
    wheels = _fit_to_list(dist, reporter) if dist else []
    if rebuild:
        catalog = recover_catalog(folder, previous, wheels, reporter)
    else:
        catalog = merged(_previous_catalog(previous), read_catalog(folder))
    if not wheels and not catalog.wheels:
        raise InputError(f"{folder} holds no index yet. Name a folder of wheels to add.")

    entries = list(map(Entry.of, wheels))
    if files_url:
        with reporter.step("Checking that the linked files are public"):
            entries = [linked_to(e, files_url + quote(e.file), reporter) for e in entries]
    catalog = catalog.adding(entries).model_copy(update={"url": url or catalog.url})
    for what, reason in yanks:
        catalog = catalog.yanking(what, reason)
    catalog = write_site(folder, catalog, wheels, previous, reporter, is_rebuilt=rebuild)
    if not catalog.url:
        reporter.note("With no --url, the front page needs JavaScript to know its own address.")
    return catalog


def _previous_catalog(previous: SiteLocation | None) -> Catalog | None:
    catalog = read_catalog(previous) if previous else None
    if previous and not catalog:
        raise InputError(
            f"{previous} has no {CATALOG_FILE}, so its releases would be lost. Correct --previous, "
            f"or leave it out to start a new index. If that file is lost, {REBUILD}."
        )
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
