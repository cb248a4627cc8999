"""The pages for installers (PEP 503, 592, 658 and 714), and the one for people."""

import posixpath
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from jinja2 import Environment, PackageLoader, StrictUndefined

from wheelmill._index.catalog import Catalog, by_index, by_page, page_address
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._index.front_page import front_page_context
from wheelmill._index.memo import Memo
from wheelmill._index.old_pages import with_our_links, yank_note
from wheelmill._project.release_section import FRONT_PAGE_ASIDE, PAGE
from wheelmill._targets.wheel_variants import INDEX_FILE_SUFFIX, write_variants

_TEMPLATES = Environment(
    loader=PackageLoader("wheelmill._index"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["yank_note"] = yank_note
_TEMPLATES.policies["json.dumps_kwargs"] = {"sort_keys": True, "separators": (",", ":")}


def render_pages(catalog: Catalog) -> dict[str, str]:
    """Text by path, each page after those that it links to."""
    pages = installer_pages(catalog)
    # Or GitHub Pages would run Jekyll over a site that is kept on a branch.
    pages[".nojekyll"] = ""
    for nightly in (*catalog.nightly_folders, None):
        path, part = front_page_path(catalog, nightly), catalog.part(nightly)
        memo = (Memo() if nightly else Memo.of(catalog)).model_dump(
            mode="json", exclude_defaults=True
        )
        others = [] if nightly else _other_places(catalog)
        if part.wheels:
            context = front_page_context(part) | {"memo": memo, "others": others}
            pages[path] = _TEMPLATES.get_template("front.html").render(context)
        else:
            links = _link_lines(dict(others), [], "")
            pages[path] = _whole_page("Wheels", links, memo)
    return pages


def page_paths(catalog: Catalog) -> set[str]:
    fronts = (front_page_path(catalog, nightly) for nightly in (*catalog.nightly_folders, None))
    return {*installer_pages(catalog), *fronts}


def front_page_path(catalog: Catalog, nightly: str | None = None) -> str:
    usual = posixpath.join(nightly or "", PAGE)
    wheels = (entry for entry in catalog.wheels if entry.nightly == nightly)
    is_taken = usual in catalog.old.pages or any(
        PAGE in e.pages or "." in e.indexes for e in wheels
    )
    return posixpath.join(nightly or "", FRONT_PAGE_ASIDE) if is_taken else usual


def _other_places(catalog: Catalog) -> list[tuple[str, str]]:
    """What the front page does not describe, by address and title."""
    places = [(front_page_path(catalog, folder), "Nightlies") for folder in catalog.nightly_folders]
    for page, links in catalog.old.links.items():
        if any(link.file for link in links):
            places.append((page, unquote(page_address(page)) or "All files"))
    return [(page_address(page) or "./", title) for page, title in places]


def installer_pages(catalog: Catalog) -> dict[str, str]:
    """All but the front pages. One that was taken over gains the links that it lacks."""
    files = sorted(catalog.offered, key=lambda e: e.wheel.version)
    wheels, titles, pages = by_page(files), dict[str, str](), dict[str, str]()
    children: dict[str, dict[str, str]] = {}  # the other links of each page, with their texts
    for index, entries in by_index(files).items():
        root = posixpath.normpath(f"{index}/{PAGE}")
        for name in sorted({entry.wheel.name for entry in entries}):
            folder = posixpath.normpath(f"{index}/{name}")
            tables = _variant_tables(entry for entry in entries if entry.wheel.name == name)
            pages |= {f"{folder}/{file}": text for file, text in tables.items()}
            children.setdefault(f"{folder}/{PAGE}", {}).update({quote(f): f for f in tables})
            children.setdefault(root, {})[f"{name}/"] = name
            titles |= {f"{folder}/{PAGE}": f"Links for {name}", root: index}
    for nightly in (*catalog.nightly_folders, None):
        top = posixpath.join(nightly or "", PAGE)
        if front_page_path(catalog, nightly) != top:
            beside = {p for e in files if e.nightly == nightly for p in e.pages if "/" not in p}
            links = {quote(page): page for page in sorted(beside - {PAGE})}
            children.setdefault(top, {}).update(links | {FRONT_PAGE_ASIDE: "Which wheel?"})
    old = catalog.old
    for path in sorted({*wheels, *children, *old.pages}, key=lambda p: (p in children, -len(p), p)):
        known = {link.file or unquote(link.href).rstrip("/") for link in old.links.get(path, ())}
        links = children.get(path, {})
        lines = _link_lines(
            {href: links[href] for href in links if unquote(href).rstrip("/") not in known},
            [entry for entry in wheels.get(path, ()) if entry.file not in known],
            posixpath.dirname(path),
        )
        if path in old.pages:
            pages[path] = with_our_links(old.text_of(path), lines)
        else:
            pages[path] = _whole_page(titles.get(path, "Links for wheels"), lines)
    return pages


def _link_lines(others: Mapping[str, str], entries: Iterable[Entry], folder: str) -> str:
    links = [(e, e.url or quote(posixpath.relpath(f"/{e.path}", f"/{folder}"))) for e in entries]
    return _TEMPLATES.get_template("links.html").render(links=links, others=others)


def _whole_page(title: str, lines: str, memo: object = None) -> str:
    return _TEMPLATES.get_template("page.html").render(title=title, lines=lines, memo=memo)


def _variant_tables(entries: Iterable[Entry]) -> dict[str, str]:
    """For each version that has wheel variants, the file from which an installer chooses one."""
    versions: dict[str, list[AutoEntry]] = {}
    for copy in (entry for entry in entries if isinstance(entry, AutoEntry)):
        versions.setdefault("-".join(copy.file.split("-")[:2]), []).append(copy)
    tables = {}
    for stem, copies in versions.items():
        # uv takes a yanked file of a pinned version, though the pin names no variant.
        offered = [copy for copy in copies if copy.yanked is None] or copies
        variants = {
            c.wheel.variant: c.properties for c in offered if c.wheel.variant and c.properties
        }
        if any(copy.properties for copy in copies):
            tables[stem + INDEX_FILE_SUFFIX] = write_variants(variants)
    return tables
