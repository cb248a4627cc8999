"""Conda channels in a folder, or on this machine's loopback."""

import asyncio
import hashlib
import io
import json
import tarfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import rattler
import requests

from helpers.servers import running
from wheelmill._base.files import write_text
from wheelmill._base.http import download
from wheelmill._toolchain.conda import virtual_packages


def _list(channel, subdir, file_name, row):
    for name in (subdir, "noarch"):
        path = channel / name / "repodata.json"
        if not path.exists():
            empty = {"info": {"subdir": name}, "packages": {}, "packages.conda": {}}
            write_text(path, json.dumps(empty))
    index = json.loads((path := channel / subdir / "repodata.json").read_bytes())
    index["packages.conda" if file_name.endswith(".conda") else "packages"][file_name] = row
    write_text(path, json.dumps(index))


def add_package(channel, subdir, name, version, files=(), depends=(), build="0"):
    """Each file holds its own name."""
    row = {"name": name, "version": version, "build": build, "build_number": 0}
    row |= {"subdir": subdir, "depends": depends}
    paths = [{"_path": file, "path_type": "hardlink"} for file in files]
    info = {"info/index.json": row, "info/paths.json": {"paths": paths, "paths_version": 1}}
    members = {path: json.dumps(fields) for path, fields in info.items()}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:bz2") as tar:
        for path, text in (members | {file: file for file in files}).items():
            entry = tarfile.TarInfo(path)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    file_name = f"{name}-{version}-{build}.tar.bz2"
    row["sha256"] = hashlib.sha256(archive.getvalue()).hexdigest()
    _list(channel, subdir, file_name, row)
    (channel / subdir / file_name).write_bytes(archive.getvalue())


def copy_solution(channel, source, subdir, specs, with_files=False):
    """List what the real channel `source` gives for the specs."""
    place = {"platforms": [subdir, "noarch"], "virtual_packages": virtual_packages(subdir)}
    for record in asyncio.run(rattler.solve([source], specs, **place)):
        row = json.loads(record.to_json())
        _list(channel, record.subdir, record.file_name, row)
        if with_files:
            download(record.url, channel / record.subdir / record.file_name)


@contextmanager
def channel_on_loopback(channel):
    """Windows asks whether a certificate is revoked, which that of a private mirror cannot say."""
    base = str(rattler.Channel(channel).base_url).rstrip("/")

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            with requests.get(base + self.path, timeout=60) as reply:
                self.send_response(reply.status_code)
                self.send_header("Content-Length", str(len(reply.content)))
                self.end_headers()
                self.wfile.write(reply.content)

        def log_message(self, *_):
            pass

    with running(Mirror) as address:
        yield address
