"""Make a lost catalog anew. Pages give hashes, addresses and yanks, and wheels give the rest."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from wheelmill._base import http
from wheelmill._base.addresses import as_folder
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import sha256_file
from wheelmill._base.reporter import Reporter
from wheelmill._index.catalog import Catalog, SiteLocation, intact_catalog, merged
from wheelmill._index.entry import read_entry
from wheelmill._index.published import Listing, read_listings, read_memo
from wheelmill._wheel.dist import DistFile


def recover_catalog(
    folder: Path, previous: SiteLocation | None, wheels: Sequence[DistFile], reporter: Reporter
) -> Catalog:
    """All that the two sites show. A catalog that can still be read is believed."""
    sites = [previous, folder] if previous else [folder]
    catalogs = [
        intact_catalog(site) or _from_pages(site, sites, wheels, reporter) for site in sites
    ]
    if previous and not catalogs[0].wheels:
        raise InputError(f"{previous} shows no release. Give its front page or its folder.")
    return merged(*catalogs)


def _from_pages(
    site: SiteLocation,
    sites: Sequence[SiteLocation],
    wheels: Sequence[DistFile],
    reporter: Reporter,
) -> Catalog:
    (listings, lost_pages), memo = read_listings(site), read_memo(site)
    entries = {}
    for listing in listings:
        with reporter.step(f"Reading {listing.file}"), _copy_of(listing, sites, wheels) as wheel:
            entry = read_entry(wheel)
        shown = {
            "url": listing.url,
            "metadata_sha256": entry.metadata_sha256 if listing.has_metadata else None,
            "yanked": listing.yanked,
            "yank_decided": memo.yank_decided.get(entry.file),
        }
        entries[entry.file] = entry.model_validate({**dict(entry), **shown})
    for path in sorted(site.glob("*/*/*.whl")) if isinstance(site, Path) else ():
        if path.name not in entries:
            entries[path.name] = read_entry(DistFile.read(path))
            reporter.note(f"No page lists {path}. It is added, and if it was yanked, that is lost.")
    found = {f"{entry.folder}/" for entry in (*entries.values(), *map(read_entry, wheels))}
    if lost := [page for page in lost_pages if page not in found]:
        raise StepError(
            f"The front page of {site} names {lost[0]}, but that page and its wheels are gone. "
            "Put the released files in a folder, and name that as DIST."
        )
    for entry in entries.values():
        if entry.wheel.is_auto and entry.is_pure and not entry.yank_decided:
            # Its page shows the yank of a plain wheel, for as long as that lasts.
            entries[entry.file] = entry.model_copy(update={"yanked": None})
    return Catalog(url=memo.url, wheels=()).adding(entries.values())


@contextmanager
def _copy_of(
    listing: Listing, sites: Sequence[SiteLocation], wheels: Sequence[DistFile]
) -> Iterator[DistFile]:
    """The bytes that the page names, from the nearest place that has them."""
    paths = [wheel.path for wheel in wheels if wheel.name == listing.file]
    paths += [site / listing.path for site in sites if isinstance(site, Path)]
    for path in paths:
        if path.is_file() and sha256_file(path) == listing.sha256:
            yield DistFile.read(path)
            return
    served = (as_folder(site) + quote(listing.path) for site in sites if isinstance(site, str))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, listing.file)
        if url := listing.url or next(served, None):
            http.download(url, path)
        if not path.is_file() or sha256_file(path) != listing.sha256:
            raise StepError(
                f"A page lists {listing.file}, but no copy with its hash was found. "
                "Put the released file in a folder, and name that as DIST."
            )
        yield DistFile.read(path)
