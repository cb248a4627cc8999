"""The pages for installers (PEP 503, 592, 658 and 714), and the one for people."""

from collections.abc import Iterable
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from wheelmill._index.catalog import Catalog, by_index
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._index.front_page import front_page_context
from wheelmill._targets.wheel_variants import INDEX_FILE_SUFFIX, write_variants

_TEMPLATES = Environment(
    loader=PackageLoader("wheelmill._index"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render_pages(catalog: Catalog) -> dict[str, str]:
    """Text by path, each page after those that it links to."""
    project, variant = map(_TEMPLATES.get_template, ("project.html", "variant.html"))
    pages: dict[str, str] = {}
    files = sorted(catalog.offered, key=lambda e: e.wheel.version)
    for index, entries in by_index(files).items():
        names = sorted({entry.wheel.name for entry in entries})
        for name in names:
            own = [entry for entry in entries if entry.wheel.name == name]
            tables = _variant_tables(own)
            pages |= {f"{index}/{name}/{file}": text for file, text in tables.items()}
            links = [(entry, entry.url or quote(entry.file)) for entry in own]
            text = project.render(name=name, links=links, tables={f: quote(f) for f in tables})
            pages[f"{index}/{name}/index.html"] = text
        pages[f"{index}/index.html"] = variant.render(variant=index, names=names)
    # Or GitHub Pages would run Jekyll over a site that is kept on a branch.
    pages[".nojekyll"] = ""
    pages["index.html"] = _TEMPLATES.get_template("front.html").render(front_page_context(catalog))
    return pages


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
