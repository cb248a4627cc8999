"""Read from the web as a user would: with no credentials, unless they are handed in."""

import hashlib
import os
import tempfile
import time
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from remotezip import RemoteZip, RemoteZipError

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import atomic_path

Login = tuple[str, str]
_TIMEOUT = 60  # seconds
_RETRIES = urllib3.Retry(2, read=False, respect_retry_after_header=False)
_CHUNK = 2**20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)
_LONGEST_PAUSE = 30


class UnreachableError(StepError):
    """Nothing was learnt: the server did not answer, or there was no way to ask it."""


class _Session(requests.Session):
    def request(self, *arguments: Any, **options: Any) -> requests.Response:
        certificates = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
        options.update(verify=certificates or True, timeout=_TIMEOUT)
        try:
            return super().request(*arguments, **options)
        except ValueError as error:  # such as a redirect to a malformed address
            raise requests.RequestException from error

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """After a redirect, requests' own would send a login from ~/.netrc."""
        if self.should_strip_auth(response.request.url, prepared_request.url):
            prepared_request.headers.pop("Authorization", None)


@contextmanager
def session_for(url: str, login: Login | None = None) -> Iterator[requests.Session]:
    with _Session() as session:
        session.headers.update({"Cache-Control": "no-cache", "Accept": "text/html, */*;q=0.1"})
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=_RETRIES))
        # With no `auth`, requests takes the login in the address, or else one from ~/.netrc.
        if login:
            session.auth = requests.auth.HTTPBasicAuth(login[0].encode(), login[1].encode())
        elif "@" not in urlsplit(url).netloc:
            session.auth = lambda request: request
        try:
            yield session
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _unreachable(url, error) from None


def _unreachable(url: str, error: BaseException) -> UnreachableError:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    cause = str(error).replace(url, _shown(url)).rstrip(".") or type(error).__name__
    return UnreachableError(f"Cannot reach {_shown(url)}: {cause}. Check the network.")


@contextmanager
def request(
    method: str, url: str, *, login: Login | None = None, **options: Any
) -> Iterator[requests.Response]:
    """Yield the response with its body unread."""
    with (
        session_for(url, login) as session,
        session.request(method, url, stream=True, **options) as response,
    ):
        yield response


def read_page(url: str) -> bytes | None:
    """None where the server says that there is no such page."""
    with request("GET", url) as response:
        if response.status_code == 404:
            return None
        require_success(url, response)
        return response.content


def hash_of(url: str, login: Login | None = None) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(url, login):
        digest.update(chunk)
    return digest.hexdigest()


def download(url: str, destination: Path, login: Login | None = None) -> None:
    with atomic_path(destination) as partial, partial.open("wb") as file:
        file.writelines(_chunks(url, login))


def _chunks(url: str, login: Login | None) -> Iterator[bytes]:
    with request("GET", url, login=login) as response:
        require_success(url, response)
        yield from response.iter_content(_CHUNK)


def require_success(url: str, response: requests.Response) -> None:
    if not 200 <= response.status_code < 300:
        raise StepError(
            f"Cannot read {_shown(url)}: HTTP {response.status_code} {response.reason}. "
            "Check the address, and that it is open to you."
        )


def _shown(url: str) -> str:
    """Without the parts that may hold a password."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def read_remote_folder(url: str, folder: str, reporter: Reporter) -> dict[str, bytes]:
    """The content of each file under `folder` in the zip, by its name there."""
    # Some servers refuse a range that counts from the end, and others the HEAD that spares it.
    for from_end in (False, True, False):
        with suppress(RemoteZipError, StepError, *_DAMAGE), session_for(url) as session:
            options = {"support_suffix_range": from_end, "allow_redirects": True}
            archive = RemoteZip(url, session=session, **options)
            names = {name for name in archive.namelist() if name.startswith(folder)}
            archive.fp.set_position_to_size(_spans(archive, names))
            return _read_files(archive, folder)
    reporter.note("Range requests failed, so the whole wheel is fetched.")
    with tempfile.TemporaryDirectory() as scratch:
        download(url, whole := Path(scratch, "whole.zip"))
        try:
            with zipfile.ZipFile(whole) as archive:
                return _read_files(archive, folder)
        except _DAMAGE as error:
            raise StepError(f"The index sent a damaged wheel: {error}. Try again.") from None


def _read_files(archive: zipfile.ZipFile, folder: str) -> dict[str, bytes]:
    members = sorted(archive.infolist(), key=lambda member: member.header_offset)
    files = (m for m in members if m.filename.startswith(folder) and not m.is_dir())
    return {file.filename.removeprefix(folder): archive.read(file) for file in files}


def _spans(archive: zipfile.ZipFile, names: Collection[str]) -> dict[int, int]:
    """How much to fetch from each offset: neighbours come in one request, not in thousands."""
    spans: dict[int, int] = {}
    end = archive.start_dir
    members = sorted(archive.infolist(), key=lambda member: -member.header_offset)
    for _, run in groupby(members, lambda member: member.filename in names):
        offsets = [member.header_offset for member in run]
        spans |= {offset: end - offset for offset in offsets}
        end = offsets[-1]
    return spans


def pause(seconds: float) -> None:
    time.sleep(seconds)


def attempts(patience: float) -> Iterator[None]:
    """Yield at once, and again after growing pauses, until `patience` seconds have been waited."""
    yield
    seconds = 1.0
    while patience > 0:
        pause(min(seconds, patience))
        patience -= seconds
        seconds = min(2 * seconds, _LONGEST_PAUSE)
        yield
