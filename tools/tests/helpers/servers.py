"""Servers on loopback, and real installers that are pointed at nothing else."""

import base64
import hashlib
import os
import shlex
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from uv import find_uv_bin

USER, PASSWORD = "maintainer", "correct-horse-battery"


@contextmanager
def running(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


class Guarded(SimpleHTTPRequestHandler):
    """Serves a folder to USER alone."""

    def send_head(self):
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        if self.headers.get("Authorization") == f"Basic {login}":
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    """Serve a folder as a static host does. `serve.requests` has each path that was asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            start.requests.append(self.path)

    def start(folder):
        return stack.enter_context(running(partial(Handler, directory=folder)))

    start.requests = []
    with ExitStack() as stack:
        yield start


@pytest.fixture
def pypiserver(tmp_path, serve):
    """Start a real index server. It sends unknown projects on to a server with nothing on it."""

    def start(guarded="update"):
        folder, logins = tmp_path / "repository", tmp_path / "htpasswd"
        folder.mkdir()
        hashed = base64.b64encode(hashlib.sha1(PASSWORD.encode()).digest()).decode()
        logins.write_text(f"{USER}:{{SHA}}{hashed}\n")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "pypiserver", "run", "-i", "127.0.0.1", "-p", str(port)]
        command += ["-P", logins, "-a", guarded, "--hash-algo", "sha256"]
        command += ["--fallback-url", serve(tmp_path / "nothing"), folder]
        log = stack.enter_context((tmp_path / "pypiserver.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(process.kill)
        _wait_for(port, process)
        return SimpleNamespace(url=f"http://127.0.0.1:{port}/", folder=folder)

    with ExitStack() as stack:
        yield start


def _wait_for(port, process):
    for _ in range(600):
        assert process.poll() is None, "pypiserver did not start: see pypiserver.log"
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    pytest.fail("pypiserver did not answer")


class Installer:
    """A new environment, where `default_index` takes the place of PyPI."""

    def __init__(self, tool, folder, default_index):
        self.tool, self._python = tool, folder / "bin/python"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_"))}
        self._env = inherited | {
            **dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), default_index),
            **dict.fromkeys(("PIP_NO_CACHE_DIR", "UV_NO_CACHE", "UV_NO_CONFIG"), "1"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "VIRTUAL_ENV": str(folder),
        }
        self._run(sys.executable, "-m", "venv", *["--without-pip"] * (tool == "uv"), folder)

    def paste(self, command, expect=0):
        """Run a command as it was printed."""
        tool, *words = shlex.split(command)
        assert tool == self.tool
        program = [find_uv_bin()] if tool == "uv" else [self._python, "-m", "pip"]
        return self._run(*program, *words, expect=expect)

    def install(self, *words, expect=0):
        start = "uv pip" if self.tool == "uv" else "pip"
        return self.paste(f"{start} install {shlex.join(words)}", expect)

    def evaluate(self, code):
        return self._run(self._python, "-I", "-c", code).strip()

    def version_of(self, name):
        return self.evaluate(f"import importlib.metadata as m; print(m.version({name!r}))")

    def _run(self, *command, expect=0):
        env = dict(self._env)
        if "--index-url" in command:  # in uv, the variable would outrank that flag
            del env["UV_DEFAULT_INDEX"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert bool(done.returncode) == bool(expect), done.stdout + done.stderr
        return done.stdout + done.stderr
