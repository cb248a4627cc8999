"""Read members of a wheel on a server without downloading the rest of it."""

import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import httpx

from wheelmill._base.errors import StepError
from wheelmill._base.reporter import Reporter

_BLOCK = 4 * 2**20
_ATTEMPTS = 3
_TIMEOUT_SECONDS = 120


class _RangeReader(io.RawIOBase):
    def __init__(self, client: httpx.Client, url: str, size: int) -> None:
        self._client, self._url, self._size = client, url, size
        self._position = 0
        self._blocks: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        index, start = divmod(self._position, _BLOCK)
        if index not in self._blocks:
            self._blocks[index] = self._fetch(index * _BLOCK)
        data = self._blocks[index][start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int) -> bytes:
        headers = {"Range": f"bytes={start}-{min(start + _BLOCK, self._size) - 1}"}
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._client.get(self._url, headers=headers).raise_for_status().content
            except httpx.TransportError:
                continue
        return self._client.get(self._url, headers=headers).raise_for_status().content


@contextmanager
def _client(url: str) -> Iterator[httpx.Client]:
    try:
        with httpx.Client(follow_redirects=True, timeout=_TIMEOUT_SECONDS) as client:
            yield client
    except (httpx.HTTPError, zipfile.BadZipFile) as error:
        # The address may hold a password, so only the file's name is shown.
        cause = str(error)
        if isinstance(error, httpx.HTTPStatusError):
            cause = f"HTTP {error.response.status_code}"
        name = httpx.URL(url).path.rsplit("/", 1)[-1]
        raise StepError(
            f"Cannot download {name}: {cause}. Check the network, then run again."
        ) from None


def download(url: str) -> bytes:
    with _client(url) as client:
        return client.get(url).raise_for_status().content


@contextmanager
def open_remote_zip(url: str, reporter: Reporter) -> Iterator[zipfile.ZipFile]:
    with _client(url) as client, tempfile.TemporaryFile() as whole:
        source: IO[bytes] = whole
        with client.stream("GET", url, headers={"Range": "bytes=0-0"}) as response:
            if response.raise_for_status().status_code == httpx.codes.PARTIAL_CONTENT:
                size = int(response.headers["Content-Range"].rsplit("/", 1)[1])
                source = io.BufferedReader(_RangeReader(client, url, size))
            else:
                reporter.note("The index ignores range requests, so the whole wheel is fetched.")
                whole.writelines(response.iter_bytes())
        with zipfile.ZipFile(source) as archive:
            yield archive
