"""Read a project's page in a repository's simple index (PEP 503 and 691)."""

from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from pypi_simple import (
    DistributionPackage,
    ProjectPage,
    RepositoryPage,
    UnsupportedRepoVersionError,
)

from wheelmill._base import http
from wheelmill._base.errors import StepError

Links = dict[str, DistributionPackage]  # by file name
_MAX_REDIRECTS = 5
# Only the JSON form says when a file was uploaded.
_JSON = "application/vnd.pypi.simple.v1+json"
_ACCEPT = {"Accept": f"{_JSON}, text/html;q=0.5, */*;q=0.1"}
_FIX = "Correct 'simple' under 'repository'."


class LoginNeededError(StepError):
    pass


def is_same_server(first: str, second: str) -> bool:
    return urlsplit(first)[:2] == urlsplit(second)[:2]


def read_links(page: str, login: http.Login | None) -> Links | None:
    """None where there is no such page."""
    for _ in range(_MAX_REDIRECTS):
        with http.request(
            "GET", page, login=login, allow_redirects=False, headers=_ACCEPT
        ) as response:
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
                if response.headers.get("Content-Type", "").startswith(_JSON):
                    return _read_json(response.json(), page)
                links = RepositoryPage.from_html(response.content, page).links
            except (UnsupportedRepoVersionError, ValueError) as error:
                raise StepError(f"{page} is no simple index ({error}). {_FIX}") from None
            # A web server's own listing may shorten or escape a link's text.
            names = {unquote(urlsplit(link.url).path.rpartition("/")[2]): link for link in links}
            return {n: DistributionPackage.from_link(replace(names[n], text=n)) for n in names}
    raise StepError(f"{page} redirects without end. {_FIX}")


def _read_json(fields: Any, page: str) -> Links:
    if isinstance(fields, dict) and "projects" in fields:  # the index's root
        return {}
    return {file.filename: file for file in ProjectPage.from_json_data(fields, page).packages}
