from http.server import BaseHTTPRequestHandler

from helpers.servers import running
from wheelmill._base import http


class EchoLogin(BaseHTTPRequestHandler):
    def do_GET(self):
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
