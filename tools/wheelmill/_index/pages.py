"""The pages for installers (PEP 503, 592, 658 and 714), and the one for people."""

from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from wheelmill._index.catalog import Catalog, by_index
from wheelmill._index.front_page import front_page_context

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
    pages = {}
    for index, entries in by_index(sorted(catalog.wheels, key=lambda e: e.wheel.version)).items():
        names = sorted({entry.wheel.name for entry in entries})
        for name in names:
            links = [(e, e.url or quote(e.file)) for e in entries if e.wheel.name == name]
            pages[f"{index}/{name}/index.html"] = project.render(name=name, links=links)
        pages[f"{index}/index.html"] = variant.render(variant=index, names=names)
    # Or GitHub Pages would run Jekyll over a site that is kept on a branch.
    pages[".nojekyll"] = ""
    pages["index.html"] = _TEMPLATES.get_template("front.html").render(front_page_context(catalog))
    return pages
