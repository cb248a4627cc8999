"""Read from the web as a user would: with no credentials, unless they are handed in."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from wheelmill._base.errors import StepError
from wheelmill._base.files import atomic_path

if TYPE_CHECKING:
    import httpx

Login = tuple[str, str]
_TIMEOUT_SECONDS = 60


class UnreachableError(StepError):
    """Nothing was learnt: the server did not answer, or there was no way to ask it."""


@contextmanager
def request(
    method: str, url: str, *, login: Login | None = None, follow: bool = True, **options: object
) -> Iterator["httpx.Response"]:
    """Yield the response with its body unread."""
    import httpx

    headers = {"Cache-Control": "no-cache", "Accept": "text/html, */*;q=0.1"}
    try:
        with (
            httpx.Client(timeout=_TIMEOUT_SECONDS, follow_redirects=follow, auth=login) as client,
            client.stream(method, url, headers=headers, **options) as response,  # type: ignore[arg-type]
        ):
            yield response
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise UnreachableError(f"Cannot reach {url}: {cause}. Check the network.") from None


def read_page(url: str) -> bytes | None:
    """None where the server says that there is no such page."""
    with request("GET", url) as response:
        if response.status_code == 404:
            return None
        require_success(url, response)
        return response.read()


def hash_of(url: str, login: Login | None = None) -> str:
    digest = hashlib.sha256()
    with request("GET", url, login=login) as response:
        require_success(url, response)
        for chunk in response.iter_bytes():
            digest.update(chunk)
    return digest.hexdigest()


def download(url: str, destination: Path, login: Login | None = None) -> None:
    with (
        request("GET", url, login=login) as response,
        atomic_path(destination) as partial,
        partial.open("wb") as file,
    ):
        require_success(url, response)
        file.writelines(response.iter_bytes())


def require_success(url: str, response: "httpx.Response") -> None:
    if not response.is_success:
        raise StepError(
            f"Cannot read {url}: HTTP {response.status_code} {response.reason_phrase}. "
            "Check the address, and that it is open to you."
        )
