"""A fake of GitHub's release API and Pages on loopback, for the real gh to talk to.

Its quirks are those that GitHub documents, or that are reported in the issues named here.
"""

import hashlib
import itertools
import json
import re
import shutil
import ssl
import subprocess
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from helpers.projects import git
from helpers.servers import running
from helpers.workflow import SLUG, TOKEN

_PAGE_SIZE = 4


class FakeGithub:
    def __init__(self, clock):
        self.url = self.pages_url = self.cut_upload = None
        self.refs, self.releases, self.assets = {}, [], []
        self.private, self.gives_digests, self.damages_uploads = False, True, False
        self.writes, self.dispatches = [], []
        self.has_other_workflows = False  # on the default branch, than at the release's commit
        self.download_delay = 0  # from going public until a file is served
        self.limited_from = self.limited_until = None  # a request's path; a time
        self.limit_kind = "primary"
        self.is_immutable, self.burnt_tags = False, set()  # an immutable release's tag stays taken
        self.may_write, self.may_read_pages = True, True  # the token's permissions
        self.downloads = []
        self.pages_folder, self._deployed = None, set()
        self.pages_branch = None  # a repository and its branch, where Pages serves one
        self._clock = clock
        self._ids = itertools.count(1)

    def files(self, tag):
        release = next(release for release in self.releases if release["tag_name"] == tag)
        complete = (asset for asset in self.assets if asset["state"] == "uploaded")
        return {asset["name"]: asset["data"] for asset in complete if asset["release"] is release}

    def add_release(self, tag, files):
        """As another tool would have made it."""
        self.releases.append(release := {"id": next(self._ids), "tag_name": tag, "draft": False})
        for name, data in files.items():
            asset = {"id": next(self._ids), "name": name, "release": release, "data": data}
            self.assets.append(asset | {"state": "uploaded"})

    def deploy_pages(self, site, commit, ref_type):
        """A tag's deployment of a deployed commit succeeds, unserved (actions/deploy-pages#383)."""
        if ref_type != "tag" or commit not in self._deployed:
            shutil.rmtree(self.pages_folder, ignore_errors=True)
            shutil.copytree(site, self.pages_folder)
        self._deployed.add(commit)

    def _rate_limit(self, request):
        if not (self.limited_from and self.limited_from in request.path):
            return None
        if (seconds := self.limited_until - self._clock.now) <= 0:
            return None
        request.body()
        if self.limit_kind == "primary":
            reset = int(time.time() + seconds)
            request.extra_headers = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": reset}
            return 403, {"message": "API rate limit exceeded for installation ID 1."}
        if self.limit_kind == "secondary with Retry-After":
            request.extra_headers = {"Retry-After": int(seconds)}
        return 403, {"message": "You have exceeded a secondary rate limit."}

    def _is_served(self, release):
        is_early = self._clock.now < release.get("public_at", 0) + self.download_delay
        return not (release["draft"] or self.private or is_early)

    def answer(self, request):
        """Gives a status and a body."""
        address = urlsplit(request.path)
        path = unquote(address.path).removeprefix(f"/api/v3/repos/{SLUG}")
        if match := re.fullmatch(r"/download/([^/]+)/(.+)", path):
            is_public = any(r["tag_name"] == match[1] and self._is_served(r) for r in self.releases)
            self.downloads.append(match[2])
            data = self.files(match[1]).get(match[2]) if is_public else None
            return (200, data) if data else (404, {"message": "Not Found"})
        if request.headers.get("Authorization", "").split()[-1:] != [TOKEN]:
            return 401, {"message": "Bad credentials"}
        if refusal := self._rate_limit(request):
            return refusal
        if request.command != "GET":
            if not self.may_write:
                return 403, {"message": "Resource not accessible by integration"}
            self.writes.append(f"{request.command} {path}")
        number = int(match[0]) if (match := re.search(r"(?<=/)\d+(?=/|$)", path)) else None
        release = next((release for release in self.releases if release["id"] == number), None)
        asset = next((asset for asset in self.assets if asset["id"] == number), None)
        match request.command, path.strip("/").split("/"):
            case "GET", [""]:
                return 200, {"private": self.private, "has_pages": bool(self.pages_url)}
            case "GET", ["pages"] if not self.may_read_pages:
                return 403, {"message": "Resource not accessible by integration"}
            case "GET", ["pages"] if self.pages_url:
                source = {"branch": self.pages_branch and self.pages_branch[1], "path": "/"}
                kind = "legacy" if self.pages_branch else "workflow"
                return 200, {"html_url": self.pages_url, "build_type": kind, "source": source}
            case "POST", ["pages", "builds"]:
                repository, branch = self.pages_branch
                shutil.rmtree(self.pages_folder)
                git(repository, "clone", "--branch", branch, ".", self.pages_folder)
                return 201, {"status": "queued"}
            case "GET", ["commits", *ref] if "/".join(ref) in self.refs:
                return 200, {"sha": self.refs["/".join(ref)]}
            case "GET", ["commits", *_]:
                return 422, {"message": "No commit found"}
            case "GET", ["releases"]:
                return 200, [
                    self._show(r) for r in self.releases if self.may_write or not r["draft"]
                ]
            case "POST", ["releases"]:
                fields = json.loads(request.body())
                if "target_commitish" in fields and self.has_other_workflows:  # cli/cli#9514
                    return 403, {"message": "Resource not accessible by integration"}
                self.releases.append(fields | {"id": next(self._ids)})
                return 201, self._show(self.releases[-1])
            case "PATCH", ["releases", _]:
                return self._make_public(release, json.loads(request.body()))
            case "DELETE", ["releases", _]:
                self.releases.remove(release)
                self.assets = [asset for asset in self.assets if asset["release"] is not release]
                return 204, b""
            case "DELETE", ["git", "refs", *ref] if self.refs.pop("/".join(ref), None):
                return 204, b""
            case "GET", ["releases", "assets", _]:
                self.downloads.append(asset["name"])
                return 200, asset["data"]
            case "DELETE", ["releases", "assets", _] if asset["release"].get("immutable"):
                return 422, {"message": "Cannot delete asset from an immutable release"}
            case "DELETE", ["releases", "assets", _]:
                self.assets.remove(asset)
                return 204, b""
            case "GET", ["releases", _, "assets"]:
                return 200, self._show(release)["assets"]
            case "POST", ["releases", _, "assets"]:
                return self._receive(request, release, parse_qs(address.query)["name"][0])
            case "POST", ["actions", "workflows", workflow, "dispatches"]:
                self.dispatches.append(json.loads(request.body()) | {"workflow": workflow})
                return 204, b""
        return 404, {"message": "Not Found"}

    def _make_public(self, release, fields):
        if fields["tag_name"] in self.burnt_tags:
            return 422, {"message": "tag_name was used by an immutable release"}
        release.update(fields, public_at=self._clock.now, immutable=self.is_immutable)
        if self.is_immutable:
            self.burnt_tags.add(release["tag_name"])
        if "target_commitish" in release:
            self.refs.setdefault(f"tags/{release['tag_name']}", release["target_commitish"])
        return 200, self._show(release)

    def _receive(self, request, release, name):
        data = request.body()
        if release.get("immutable"):
            return 422, {"message": "Cannot upload assets to an immutable release"}
        if any(asset["name"] == name and asset["release"] is release for asset in self.assets):
            return 422, {"message": "already_exists"}
        asset = {"id": next(self._ids), "name": name, "release": release, "state": "starter"}
        self.assets.append(asset | {"data": b""})
        if self.cut_upload and self.cut_upload(name):
            return 502, {"message": "Bad Gateway"}
        self.assets[-1] |= {"state": "uploaded", "data": data[self.damages_uploads :]}
        return 201, {"id": asset["id"]}

    def _show(self, release):
        tag = "untagged-0" if release["draft"] else release["tag_name"]
        assets = [
            {
                **{key: asset[key] for key in ("id", "name", "state")},
                "browser_download_url": f"{self.url}download/{tag}/{quote(asset['name'])}",
                "digest": f"sha256:{hashlib.sha256(asset['data']).hexdigest()}"
                if self.gives_digests
                else None,
            }
            for asset in self.assets
            if asset["release"] is release
        ]
        uploads = f"{self.url}api/v3/repos/{SLUG}/releases/{release['id']}/assets{{?name,label}}"
        return release | {"assets": assets, "upload_url": uploads}


def _handler_for(github):
    class Handler(BaseHTTPRequestHandler):
        def body(self):
            if "Content-Length" in self.headers:
                return self.rfile.read(int(self.headers["Content-Length"]))
            if self.command == "GET":
                return b""
            assert "assets" not in self.path, "GitHub refuses an upload of unknown length"
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def respond(self):
            self.extra_headers = {}
            status, body = github.answer(self)
            self.send_response(status)
            for name, value in self.extra_headers.items():
                self.send_header(name, str(value))
            if isinstance(body, list):
                address = urlsplit(self.path)
                page = int(parse_qs(address.query).get("page", ["1"])[0])
                if len(body) > page * _PAGE_SIZE:
                    following = f"{github.url}{address.path[1:]}?page={page + 1}"
                    self.send_header("Link", f'<{following}>; rel="next"')
                body = body[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
            if not isinstance(body, bytes):
                self.send_header("Content-Type", "application/json")
                body = json.dumps(body).encode()
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PATCH = do_DELETE = respond

        def log_message(self, *_):
            pass

    return Handler


@pytest.fixture
def github(tmp_path, monkeypatch, isolated, clock):
    if not (shutil.which("gh") and shutil.which("openssl")):
        pytest.skip("gh or openssl is not installed")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    command += ["-addext", "basicConstraints=critical,CA:FALSE"]  # or uv refuses it for a server
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    fake = FakeGithub(clock)
    with running(_handler_for(fake), tls) as fake.url:
        for name in ("GH_TOKEN", "GITHUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "GH_HOST": urlsplit(fake.url).netloc,
            "GH_ENTERPRISE_TOKEN": TOKEN,
            "GH_CONFIG_DIR": tmp_path / "gh",
            "GH_TELEMETRY": "false",
            "GITHUB_REPOSITORY": SLUG,
            "SSL_CERT_FILE": certificate,
            "REQUESTS_CA_BUNDLE": certificate,
        }.items():
            monkeypatch.setenv(name, str(value))
        yield fake


@pytest.fixture
def trusting_both(tmp_path, monkeypatch, request):
    """The fake's certificate, beside those that the builds need for their downloads."""
    usual = Path(ssl.get_default_verify_paths().cafile).read_bytes()
    request.getfixturevalue("github")
    with (tmp_path / "certificate.pem").open("ab") as certificates:
        certificates.write(usual)
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "certificate.pem"))
