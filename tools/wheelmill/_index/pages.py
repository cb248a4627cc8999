"""The pages for installers (PEP 503, 592, 658 and 714), and the one for people."""

from functools import cache
from itertools import groupby
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from wheelmill._index.catalog import Catalog
from wheelmill._index.front_page import front_page_context


@cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader("wheelmill._index"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render_pages(catalog: Catalog) -> dict[str, str]:
    """Text by path, each page after those that it links to."""
    render = {
        name: _templates().get_template(f"{name}.html").render
        for name in ("project", "variant", "front")
    }
    pages = {}
    entries = sorted(
        catalog.wheels,
        key=lambda entry: (entry.wheel.index_name, entry.wheel.name, entry.wheel.version),
    )
    for index, of_index in groupby(entries, key=lambda entry: entry.wheel.index_name):
        names = []
        for name, wheels in groupby(of_index, key=lambda entry: entry.wheel.name):
            links = [(entry, entry.url or quote(entry.file)) for entry in wheels]
            pages[f"{index}/{name}/index.html"] = render["project"](name=name, links=links)
            names.append(name)
        pages[f"{index}/index.html"] = render["variant"](variant=index, names=names)
    # Or GitHub Pages would run Jekyll over a site that is kept on a branch.
    pages[".nojekyll"] = ""
    pages["index.html"] = render["front"](front_page_context(catalog))
    return pages
