"""Check a deployment where installers see it. A host may report success and serve the old site."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from wheelmill._base import http
from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.calls import Redacting, Reporter, Result, public
from wheelmill._base.errors import InputError, StepError, WheelmillError, listing
from wheelmill._base.files import AnyPath
from wheelmill._base.http import attempts
from wheelmill._index.catalog import CATALOG_FILE, Catalog, Entry, merged, read_catalog
from wheelmill._release.simple import read_links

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
    return Confirmation(True, url, len(catalog.wheels))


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
    if absent := [entry for entry in site.offered if entry.file not in listed]:
        yield f"{url} serves an old index, without {_releases(absent)}."
        return
    if stale := [e for e in merged(served, site).offered if e.yanked != listed[e.file].yanked]:
        yield f"{url} serves an old index, without the last yank or unyank of {_releases(stale)}."
    for folder in sorted({entry.folder for entry in site.offered}):
        yield from _page_differences(
            f"{url}{folder}/", [e for e in served.offered if e.folder == folder]
        )


def _page_differences(page: str, entries: list[Entry]) -> Iterator[str]:
    links = read_links(page, None) or {}
    for entry in entries:
        link = links.get(entry.file)
        if not link or link.digests.get("sha256") != entry.sha256:
            yield f"{page} does not list {entry.file}."
        elif link.is_yanked != (entry.yanked is not None):
            yield f"{page} has not taken the last yank or unyank of {entry.file}."
        elif not entry.url and not _is_whole(page + quote(entry.file), entry.size):
            yield f"{page} lists {entry.file}, but does not serve all of it."


def _is_whole(url: str, size: int) -> bool:
    """By its length, where the host tells it. A site can hold gigabytes."""
    with http.request("GET", url, headers={"Accept-Encoding": "identity"}) as response:
        return response.ok and response.headers.get("Content-Length", str(size)) == str(size)


def _releases(entries: list[Entry]) -> str:
    return listing(dict.fromkeys(f"{e.wheel.name} {e.wheel.release}" for e in entries))
