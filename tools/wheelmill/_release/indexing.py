"""`wheelmill index`: add to a site or yank from it, by its flags or by a matrix."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name, canonicalize_version

from wheelmill._base.addresses import as_folder, check_address
from wheelmill._base.calls import Redacting, Reporter, Words, as_text, public
from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import AnyPath, atomic_path
from wheelmill._base.http import UnreachableError
from wheelmill._index.auto import make_auto_files
from wheelmill._index.catalog import (
    REBUILD,
    Catalog,
    SiteLocation,
    intact_catalog,
    locate,
    merged,
    read_catalog,
)
from wheelmill._index.entry import METADATA_SUFFIX, Entry, read_auto_entry, read_entry
from wheelmill._index.layout import check_places, placed, reshaped, without_expired
from wheelmill._index.memo import Memo
from wheelmill._index.recovery import read_memo, recover_catalog
from wheelmill._index.site import Site, Supply, catalog_in, caught_up, linked_to, locked, write_site
from wheelmill._index.takeover import take_over as take_over_sources
from wheelmill._project.matrix import MATRIX_FILE, Matrix, load_matrix
from wheelmill._project.release_section import (
    CATALOG_FILE,
    PAGES,
    IndexSection,
    NightlySection,
    parse_find_links,
    parse_layout,
    parse_source,
)
from wheelmill._release.gh import Api, NotFoundError, find_repository
from wheelmill._targets.label import is_nightly
from wheelmill._wheel.evidence import DistFile, read_wheels
from wheelmill._wheel.pack import read_metadata


@public
def index(
    dist: AnyPath | None = None,
    *,
    output: AnyPath | None = None,
    root: AnyPath | None = None,
    matrix: AnyPath | None = None,
    url: str | None = None,
    layout: str | None = None,
    find_links: Words = (),
    take_over: Words = (),
    files_url: str | None = None,
    previous: AnyPath | None = None,
    yank: Words = (),
    reason: str | None = None,
    unyank: Words = (),
    auto: bool = True,
    auto_files: AnyPath | None = None,
    rebuild: bool = False,
    reporter: Reporter | None = None,
) -> Site:
    """Write a static site from which pip and uv install the wheels, or add to one.

    What is not given comes from the matrix. With no `matrix`, that is ./matrix.yaml, unless
    `output` is another folder than its index's.
    """
    if reason is not None and not yank:
        raise InputError("bad-usage", "--reason explains a yank. Add --yank NAME==VERSION.")
    reporter, config = Redacting(reporter), _matrix_for(matrix, output, root)
    section = _section(config, layout, find_links)
    nightly = config.spec.release.nightly if config else NightlySection()
    base = config.document.path.parent if config else Path()
    folder = Path(root, section.under or "") if root else Path(output or base / section.folder)
    files_url = files_url and as_folder(check_address(files_url))
    url = _address(url, section, config, folder, bool(root), reporter)
    sources = [*section.take_over, *(_from(base, each) for each in _several(take_over))]

    earlier = [locate(str(previous))] if previous else []
    served = _served(url, folder, bool(output), rebuild, reporter) if config and url else None
    wheels = _fit_to_list(Path(dist), reporter) if dist else []
    if rebuild:
        earlier += [url] if url and served and not previous else []
        catalog = recover_catalog(folder, next(iter(earlier), None), wheels, reporter)
    else:
        catalog = merged(served, *map(_previous_catalog, earlier))
        catalog = merged(catalog, catalog_in(folder, bool(sources or catalog.old.pages)))
        earlier += [url] if url and served else []
    catalog = reshaped(catalog, section, reporter).model_copy(update={"url": url or catalog.url})
    catalog, origins = take_over_sources(catalog, sources, base, folder, reporter, rebuild)
    if not wheels and not catalog.wheels and not catalog.old.pages:
        message = f"{folder} holds no index yet. Name a folder of wheels to add."
        raise InputError("no-index", message)

    wheels = [wheel for wheel in wheels if _is_new_beside(catalog, wheel, reporter)]
    catalog = _with_entries(catalog, _entries(wheels, files_url, reporter), nightly.folder)
    if any(is_nightly(wheel.distribution.release) for wheel in wheels):
        catalog = without_expired(catalog, nightly.keep)
        listed = {entry.file for entry in catalog.files}
        if expired := [wheel.name for wheel in wheels if wheel.name not in listed]:
            reporter.note(f"The index keeps only later nightlies than {listing(expired)}.")
    for note in check_places(catalog, {wheel.name for wheel in wheels}):
        reporter.note(note)
    for names, why in ((yank, reason or ""), (unyank, None)):
        for what in as_text(names).split(",") if names else ():
            catalog = catalog.yanking(what, why)
    with locked(folder, reporter), tempfile.TemporaryDirectory() as scratch:
        # Which copies are made depends on those that the site has.
        catalog, place = caught_up(catalog, folder, rebuild), Path(auto_files or scratch)
        copies = make_auto_files(catalog, wheels, place, reporter) if auto and section.auto else []
        catalog = placed(catalog, _auto_entries(copies, auto_files, files_url, reporter))
        supply = Supply([*wheels, *copies], earlier, origins)
        catalog = write_site(folder, catalog, supply, reporter, rebuild)
    if not catalog.url:
        reporter.note("With no --url, the front page needs JavaScript to know its own address.")
    return Site.of(catalog, folder, section)


def _matrix_for(
    matrix: AnyPath | None, output: AnyPath | None, root: AnyPath | None
) -> Matrix | None:
    if output and root:
        raise InputError("bad-usage", "--output and --root each name the site. Drop either.")
    if output and not matrix:
        with suppress(InputError):  # this folder needs no matrix
            found = _matrix_for(MATRIX_FILE, None, None)
            if found and Path(_section(found).folder).resolve() == Path(output).resolve():
                return found
        return None
    if not matrix and not MATRIX_FILE.is_file():
        raise InputError("bad-usage", f"There is no {MATRIX_FILE} here. Give --output DIR.")
    found = load_matrix(Path(matrix or MATRIX_FILE))
    if not found.spec.release.index:
        message = "This release has no index. Add 'index' under 'release', or give --output alone."
        raise found.document.error("missing-key", ("release",), message)
    return found


def _section(
    matrix: Matrix | None, layout: str | None = None, find_links: Words = ()
) -> IndexSection:
    """A flag takes the place of its key."""
    section = (matrix and matrix.spec.release.index) or IndexSection(folder="site")
    pages = tuple(map(parse_find_links, _several(find_links))) or section.find_links
    layout = section.layout if layout is None else parse_layout(layout)
    return section.model_copy(update={"layout": layout, "find_links": pages})


def _several(words: Words) -> Sequence[str]:
    """A path may hold a comma or a space, so nothing is split."""
    return [words] if isinstance(words, str) else words


def _from(base: Path, source: str) -> str:
    """A flag's path starts from here, and not from the matrix."""
    is_relative = "://" not in parse_source(source) and base != Path()
    return str(Path(source).absolute()) if is_relative else source


def _address(
    url: str | None,
    section: IndexSection,
    matrix: Matrix | None,
    folder: Path,
    has_root: bool,
    reporter: Reporter,
) -> str | None:
    if url or section.url != PAGES or not matrix:
        site = check_address(url) if url else section.url
        # With --root, that is the whole site's, which on Pages may be named like `under`.
        return site and section.served_at(site, is_on_pages=has_root and section.url == PAGES)
    if (local := intact_catalog(folder)) and local.url:
        return section.served_at(local.url, is_on_pages=False)
    github = matrix.spec.release.github
    slug = (github and github.repository) or find_repository(matrix.root)
    with suppress(NotFoundError):
        if slug:
            site = str(Api(reporter).get(f"repos/{slug}/pages")["html_url"])
            return section.served_at(site, is_on_pages=True)
    raise StepError("GitHub names no site on Pages for this repository. Give its address as --url.")


def _served(
    url: str, folder: Path, is_named: bool, rebuild: bool, reporter: Reporter
) -> Catalog | None:
    """For a rebuild, an empty catalog stands for pages that have lost theirs."""
    try:
        if not rebuild:
            return read_catalog(url)
        return intact_catalog(url) or (Catalog(wheels=()) if read_memo(url) != Memo() else None)
    except UnreachableError as error:
        if not (is_named and any(folder.glob("*.html"))):
            raise
        reporter.note(f"{folder} is taken as it is, and may be behind what is served. {error}")
        return None


def _with_entries(catalog: Catalog, entries: Iterable[Entry], nightlies: str) -> Catalog:
    entries = list(entries)
    catalog = placed(catalog, (e for e in entries if not is_nightly(e.wheel.release)))
    return placed(catalog, (e for e in entries if is_nightly(e.wheel.release)), nightlies)


def _is_new_beside(catalog: Catalog, wheel: DistFile, reporter: Reporter) -> bool:
    """A name on a page that was taken over is published, and never changes its bytes."""
    if (known := catalog.old.files.get(wheel.name, wheel.sha256)) is None:
        reporter.note(f"{wheel.name} is left out: a page that was taken over lists that name.")
    elif known != wheel.sha256:
        raise StepError(
            f"A page that was taken over lists {wheel.name} with other bytes. "
            "A published name never changes: release a new version."
        )
    return known is not None


def _entries(wheels: Sequence[DistFile], files_url: str | None, reporter: Reporter) -> list[Entry]:
    entries = list(map(read_entry, wheels))
    if not files_url or not entries:
        return entries
    with reporter.step("Checking that the linked files are public"):
        return [linked_to(entry, files_url + quote(entry.file), reporter) for entry in entries]


def _auto_entries(
    copies: Sequence[DistFile],
    auto_files: AnyPath | None,
    files_url: str | None,
    reporter: Reporter,
) -> list[Entry]:
    """Nobody can have uploaded the copies before a first run has made them."""
    for copy in copies if auto_files else ():
        with atomic_path(copy.path.with_name(copy.name + METADATA_SUFFIX)) as partial:
            partial.write_bytes(read_metadata(copy.path))
    try:
        return _entries(copies, files_url, reporter)
    except UnreachableError:
        raise
    except StepError as error:
        where = f"in {auto_files}" if auto_files else "that --auto-files DIR writes"
        reporter.note(
            f"auto/ does not have these wheels yet. Upload the files {where} to "
            f"{files_url}, and run this again. {error}"
        )
        return []


def _previous_catalog(previous: SiteLocation) -> Catalog:
    if not (catalog := read_catalog(previous)):
        raise InputError(
            "no-index",
            f"{previous} has no {CATALOG_FILE}, so its releases would be lost. Correct --previous, "
            f"or leave it out to start a new index. If that file is lost, {REBUILD}.",
        )
    return catalog


def _fit_to_list(dist: Path, reporter: Reporter) -> list[DistFile]:
    wheels: list[DistFile] = []
    unfit: set[str] = set()
    # A copy that was made for `auto` goes last, since it stands or falls with its source.
    for wheel in sorted(read_wheels(dist), key=lambda wheel: wheel.distribution.is_auto):
        if reason := _why_unfit(wheel, unfit):
            unfit.add(wheel.name)
            reporter.note(f"{wheel.facts.name} is left out: {reason}.")
        else:
            wheels.append(wheel)
    if not wheels:
        message = f"{dist} holds no wheel that can be indexed. Build some first."
        raise InputError("no-wheels", message)
    return wheels


def _why_unfit(wheel: DistFile, unfit: set[str]) -> str | None:
    named = wheel.distribution
    if wheel.facts.record and not wheel.facts.record.publishable:
        return "it was built for local use only"
    stated = (named.metadata_name or "", named.metadata_version or "")
    is_alike = canonicalize_version(stated[1]) == canonicalize_version(named.version)
    if not is_alike or canonicalize_name(stated[0]) != named.name:
        return f"its name and its METADATA differ: that says {' '.join(stated).strip() or 'none'}"
    if any(result.outcome == "failed" for result in wheel.results):
        return "it failed a test"
    if named.is_auto and (source := read_auto_entry(wheel).source) in unfit:
        return f"it is a copy of {source}"
    if not named.is_auto and (named.variant or named.stated_variant):
        return "it is a wheel variant already, and auto/ makes its own from ordinary wheels"
    return None
