"""A fake of PyPI on loopback: it takes twine's uploads, and its pages lag behind them."""

import hashlib
import json
from datetime import UTC, datetime
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import pytest

from helpers.servers import running
from wheelmill._release import repository

_JSON = "application/vnd.pypi.simple.v1+json"


class FakePypi:
    def __init__(self, clock):
        self.refused = lambda name: False
        self.url, self.stale_for, self.files, self._clock = None, 0, {}, clock

    def add(self, name, data, time=None):
        shown_at = self._clock.now + self.stale_for
        self.files[name] = {"data": data, "time": time or datetime.now(UTC), "shown_at": shown_at}

    def page(self):
        files = [
            {
                "filename": name,
                "url": f"/packages/{name}",
                "hashes": {"sha256": hashlib.sha256(file["data"]).hexdigest()},
                "upload-time": f"{file['time']:%Y-%m-%dT%H:%M:%S.%fZ}",
            }
            for name, file in self.files.items()
            if file["shown_at"] <= self._clock.now
        ]
        return {"meta": {"api-version": "1.1"}, "name": "demo", "files": files}


def _handler_for(pypi):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/packages/"):
                self.answer(200, pypi.files[unquote(self.path).removeprefix("/packages/")]["data"])
            elif _JSON not in self.headers["Accept"]:
                self.answer(406)
            elif (page := pypi.page())["files"]:
                self.answer(200, json.dumps(page).encode(), _JSON)
            else:
                self.answer(404)

        def do_POST(self):
            head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            form = message_from_bytes(head + self.rfile.read(int(self.headers["Content-Length"])))
            file = next((part for part in form.walk() if part.get_filename()), None)
            if not file:
                self.answer(400)
            elif pypi.refused(file.get_filename()):
                self.answer(400, reason="Not now")
            elif file.get_filename() in pypi.files:
                self.answer(400, reason="File already exists")
            else:
                pypi.add(file.get_filename(), file.get_payload(decode=True))
                self.answer(200)

        def answer(self, status, body=b"", kind="application/octet-stream", reason=None):
            self.send_response(status, reason)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Handler


@pytest.fixture
def pypi(clock, monkeypatch):
    """wheelmill takes its address for PyPI's."""
    fake = FakePypi(clock)
    with running(_handler_for(fake)) as fake.url:
        monkeypatch.setitem(repository._SITES, fake.url, fake.url)
        yield fake
