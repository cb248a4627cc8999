"""Check a deployment where installers see it. A host may report success and serve the old site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.calls import Redacting, Reporter, Result, public
from wheelmill._base.errors import InputError, StepError, WheelmillError, listing
from wheelmill._base.files import AnyPath
from wheelmill._base.http import attempts
from wheelmill._index.catalog import Catalog, by_page, merged, page_address, read_catalog
from wheelmill._index.entry import Entry
from wheelmill._index.old_pages import TakenOver, links_in
from wheelmill._project.release_section import CATALOG_FILE
from wheelmill._targets.label import wheels_among

# GitHub Pages lets its caches keep a page for ten minutes.
_USUAL_PATIENCE = 660


@dataclass(frozen=True)
class Confirmation(Result):
    ok: bool
    url: str
    wheels: int  # how many it serves


@public
def confirm(
    site: AnyPath = "site",
    *,
    url: str | None = None,
    wait: float = _USUAL_PATIENCE,
    reporter: Reporter | None = None,
) -> Confirmation:
    """Check that a deployed index is the one being served. If it is not, raise `StepError`."""
    if not (catalog := read_catalog(Path(site))):
        raise InputError("no-index", f"{site} holds no index. Name the folder that was deployed.")
    if not (url := as_folder(check_address(url)) if url else catalog.url):
        message = f"{site} does not say where it is served. Give that as --url."
        raise InputError("bad-usage", message)
    confirm_served(catalog, url, wait, Redacting(reporter))
    wheels = {*(entry.file for entry in catalog.wheels), *wheels_among(catalog.old.files)}
    return Confirmation(True, url, len(wheels))


def confirm_served(site: Catalog, url: str, patience: float, reporter: Reporter) -> None:
    """What is served may be ahead of `site`, but not behind it."""
    with reporter.step(f"Reading {url}") as progress:
        for _ in attempts(patience):
            try:
                problem = next(_differences(site, url), None)
            except WheelmillError as error:
                problem = str(error)
            if not problem:
                return
            progress(problem)
        raise StepError(
            f"{problem}\nDeploy the whole folder again. GitHub Pages can ignore a tag's deployment "
            "of a commit that it has deployed before, so there, deploy from the default branch."
        )


def _differences(site: Catalog, url: str) -> Iterator[str]:
    if not (served := read_catalog(url)):
        yield f"{url} has no {CATALOG_FILE}."
        return
    listed = {entry.file: entry for entry in served.offered}
    offered = site.expiring(served.expired).offered
    if absent := [entry for entry in offered if entry.file not in listed]:
        yield f"{url} serves an old index, without {_releases(absent)}."
        return
    whole = merged(served, site)
    if stale := [e for e in whole.offered if e.yanked != listed[e.file].yanked]:
        yield f"{url} serves an old index, without the last yank or unyank of {_releases(stale)}."
    pages, entries = {*by_page(offered), *site.old.pages}, by_page(served.offered)
    if lost := sorted(pages - {*entries, *served.old.pages}):
        yield f"{url} serves an old index, without {listing(lost)}."
    if behind := [page for page in site.old.pages if _files(site, page) - _files(served, page)]:
        yield f"{url} serves an old index, without some older links of {listing(behind)}."
    if whole.old.decisions != served.old.decisions:
        yield f"{url} serves an old index, without the last yank or unyank of an older file."
    for page in sorted(pages):
        yield from _page_differences(url, page, entries.get(page, ()), served.old)
    for entry in (entry for entry in served.offered if not entry.url):
        if not _is_whole(url + quote(entry.path), entry.size):
            yield f"{url}{entry.folder}/ lists {entry.file}, but does not serve all of it."
    for path in served.old.hosted:
        if not _is_whole(url + quote(path), served.old.sizes.get(path)):
            yield f"{url} does not serve all of {path}, which the older index had."


def _files(catalog: Catalog, page: str) -> set[str | None]:
    return {link.file for link in catalog.old.links.get(page, ()) if link.file}


def _page_differences(
    url: str, page: str, entries: Sequence[Entry], old: TakenOver
) -> Iterator[str]:
    wanted: dict[str, tuple[str | None, bool]]
    wanted = {entry.file: (entry.sha256, entry.yanked is not None) for entry in entries}
    for link in old.links.get(page, ()):
        wanted |= {link.file: (link.sha256, old.is_yanked(link))} if link.file else {}
    address = url + page_address(page)
    text = (http.read_page(address) or b"").decode(errors="replace")
    links = {link.file: link for link in links_in(text)}
    for file, (sha256, is_yanked) in wanted.items():
        if file not in links or links[file].sha256 != sha256:
            yield f"{address} does not list {file}."
        elif links[file].is_yanked != is_yanked:
            yield f"{address} has not taken the last yank or unyank of {file}."


def _is_whole(url: str, size: int | None) -> bool:
    """By its length, where the host tells it. A site can hold gigabytes."""
    with http.request("GET", url, headers={"Accept-Encoding": "identity"}) as response:
        length = response.headers.get("Content-Length", str(size))
        return response.ok and (size is None or length == str(size))


def _releases(entries: list[Entry]) -> str:
    return listing(dict.fromkeys(f"{e.wheel.name} {e.wheel.release}" for e in entries))
