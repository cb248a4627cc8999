from http.server import BaseHTTPRequestHandler
from urllib.parse import quote, unquote

import pytest

from helpers.servers import running
from wheelmill._base import http


class EchoLogin(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/to?"):
            self.send_response(302)
            self.send_header("Location", unquote(self.path.removeprefix("/to?")))
            self.end_headers()
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers.get("Authorization", "anonymous").encode())

    def log_message(self, *_):
        pass


def test_only_a_login_that_is_handed_in_is_sent(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with running(EchoLogin) as url:
        assert http.read_page(url) == b"anonymous"
        with http.request("GET", url, login=("a", "\N{EURO SIGN}")) as response:
            assert response.text == "Basic YTrigqw="
        assert http.read_page(f"{url}to?/") == b"anonymous"
        with http.request("GET", f"{url}to?/", login=("a", "b")) as response:
            assert response.text == "Basic YTpi"
        with (
            running(EchoLogin) as other,
            http.request("GET", f"{url}to?{other}", login=("a", "b")) as response,
        ):
            assert response.text == "anonymous"


def test_a_malformed_redirect_gets_a_message():
    with running(EchoLogin) as url, pytest.raises(http.UnreachableError, match="Invalid IPv6"):
        http.read_page(f"{url}to?{quote('http://[bad/x')}")
