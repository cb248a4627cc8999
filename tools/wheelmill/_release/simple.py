"""Read a project's page in a repository's simple index (PEP 503)."""

from dataclasses import replace
from urllib.parse import unquote, urljoin, urlsplit

from pypi_simple import DistributionPackage, RepositoryPage, UnsupportedRepoVersionError

from wheelmill._base import http
from wheelmill._base.errors import StepError

Links = dict[str, DistributionPackage]  # by file name
_MAX_REDIRECTS = 5
_FIX = "Correct 'simple' under 'repository'."


class LoginNeededError(StepError):
    pass


def is_same_server(first: str, second: str) -> bool:
    return urlsplit(first)[:2] == urlsplit(second)[:2]


def read_links(page: str, login: http.Login | None) -> Links | None:
    """None where there is no such page."""
    for _ in range(_MAX_REDIRECTS):
        with http.request("GET", page, login=login, allow_redirects=False) as response:
            if response.is_redirect:
                target = urljoin(page, response.headers.get("Location", ""))
                # Private servers send unknown projects on to PyPI, whose files are not theirs.
                if not is_same_server(page, target):
                    return None
                page = target
                continue
            if response.status_code == 404:
                return None
            if response.status_code in (401, 403):
                raise LoginNeededError(f"HTTP {response.status_code}")
            http.require_success(page, response)
            try:
                links = RepositoryPage.from_html(response.content, page).links
            except UnsupportedRepoVersionError as error:
                raise StepError(f"{page} is no simple index ({error}). {_FIX}") from None
            # A web server's own listing may shorten or escape a link's text.
            names = {unquote(urlsplit(link.url).path.rpartition("/")[2]): link for link in links}
            return {n: DistributionPackage.from_link(replace(names[n], text=n)) for n in names}
    raise StepError(f"{page} redirects without end. {_FIX}")
