"""Follow docs/tutorial.md from the page itself, with wheelmill installed from a built wheel."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from helpers.pages import blocks_of
from helpers.projects import REPOSITORY, replace_in
from helpers.waiting import wait_until
from wheelmill._toolchain.uv import run_uv

pytestmark = pytest.mark.integration
_END = "the command ended with"
_MEASURED = re.compile(r"(\d+ min )?[\d.]+ (kB|s)\b|\d+ hit, \d+ missed")


class Terminal:
    """One shell, so that `cd` and a server in the background last."""

    def __init__(self, shell):
        self._shell = shell

    def type(self, command):
        print(f"{command}\necho {_END} $?", file=self._shell.stdin, flush=True)
        output = ""
        for line in self._shell.stdout:
            before, is_last, status = line.partition(_END)
            output += before
            if is_last:
                return int(status), output
        pytest.fail(f"The shell ended in `{command}`:\n{output}")


@pytest.fixture
def terminal(tmp_path, toolbox):
    run_uv("build", "--wheel", "--out-dir", tmp_path, REPOSITORY, what="Building wheelmill")
    tools, (wheel,) = tmp_path / "tools", tmp_path.glob("wheelmill-*.whl")
    subprocess.run([sys.executable, "-m", "venv", tools], check=True)
    subprocess.run([tools / "bin/pip", "install", "--quiet", wheel], check=True)
    env = os.environ | {"PATH": f"{tools / 'bin'}:/usr/bin:/bin"}
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        ["bash"], cwd=tmp_path, env=env, text=True, start_new_session=True, **pipes
    ) as shell:
        yield Terminal(shell)
        os.killpg(shell.pid, signal.SIGKILL)


def plain(output):
    """Without spacing, the rules of tables, and what differs from run to run."""
    return " ".join(_MEASURED.sub("N", output).replace("─", "").split())


def is_shown(output, shown):
    pattern = ".*".join(re.escape(plain(part)) for part in shown.split("..."))
    return re.fullmatch(pattern, plain(output))


def answers(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def test_each_command_prints_what_the_page_shows(terminal, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    page = tmp_path / "tutorial.md"
    page.write_text((REPOSITORY / "docs/tutorial.md").read_text().replace("8000", str(port)))
    project, statuses = tmp_path / "saxpy", []
    for block in blocks_of(page):
        if block.language != "console":
            file = project / re.search(r"`([^`]+)`:\s*$", block.lead)[1]
            if block.language == "diff":
                sides = (re.findall(f"^[{sign}](.*\n)", block.text, re.M) for sign in "-+")
                replace_in(file, *map("".join, sides))
            else:
                file.write_text(block.text)
        for command, shown in block.commands():
            status, output = terminal.type(command)
            assert is_shown(output, shown), f"$ {command}\n{output}"
            assert status == ("error: " in shown), f"$ {command}\n{output}"
            statuses.append(status)
            if shlex.split(command)[-1] == "&":
                assert wait_until(lambda: answers(port))
    assert statuses.count(1) == 1
    assert any(tmp_path.glob("user/lib/*/site-packages/saxpy/libsaxpy.so"))
