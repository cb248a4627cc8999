"""Read members of a wheel on a server without downloading the rest of it."""

import tempfile
import zipfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from remotezip import RemoteZip, RemoteZipError

from wheelmill._base import http
from wheelmill._base.reporter import Reporter


def read_remote_folder(url: str, folder: str, reporter: Reporter) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file under `folder` in the zip."""
    with http.session_for(url) as session, tempfile.TemporaryDirectory() as scratch:
        # Some indexes refuse a range that counts from the end.
        options = {"support_suffix_range": False, "allow_redirects": True}
        try:
            try:
                archive = RemoteZip(url, session=session, timeout=http.TIMEOUT_SECONDS, **options)
                archive.fp.set_position_to_size(_spans(archive, folder))
            except RemoteZipError:
                reporter.note("A range request failed, so the whole wheel is fetched.")
                http.download(url, Path(scratch, "whole.zip"))
                archive = zipfile.ZipFile(Path(scratch, "whole.zip"))
            with archive:
                for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
                    if member.filename.startswith(folder) and not member.is_dir():
                        yield member.filename.removeprefix(folder), archive.read(member)
        except (RemoteZipError, zipfile.BadZipFile, EOFError) as error:
            raise http.unreachable(url, error) from None


def _spans(archive: zipfile.ZipFile, folder: str) -> dict[int, int]:
    """How much to fetch from each offset: neighbours come in one request, not in thousands."""
    spans: dict[int, int] = {}
    end = archive.start_dir
    members = sorted(archive.infolist(), key=lambda member: -member.header_offset)
    for _, run in groupby(members, lambda member: member.filename.startswith(folder)):
        offsets = [member.header_offset for member in run]
        spans |= {offset: end - offset for offset in offsets}
        end = offsets[-1]
    return spans
