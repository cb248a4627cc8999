import os
import re
import subprocess
from pathlib import Path

import pytest

from helpers.projects import REPOSITORY, WHEELMILL, wheelmill

WORDS = [("plan",), ("plan", "--json"), ("plan", "--json", "--matrix", "absent"), ("--version",)]


def run(words, **options):
    return subprocess.run(
        [*WHEELMILL, *words], cwd=REPOSITORY, stderr=subprocess.PIPE, text=True, **options
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
@pytest.mark.parametrize("words", WORDS)
def test_a_full_standard_output_gets_a_message(words):
    with Path("/dev/full").open("w") as full:
        result = run(words, stdout=full)
    assert result.returncode == 1
    assert re.fullmatch(
        r"error: .*(output.*No space|No space.*output).*", result.stderr.splitlines()[-1]
    )
    assert "Traceback" not in result.stderr


@pytest.mark.posix("it closes a descriptor between fork and exec")
def test_a_closed_standard_output_gets_a_message():
    result = run(["plan"], preexec_fn=lambda: os.close(1))
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "Standard output is closed" in result.stderr


def test_a_reader_that_left_is_no_news():
    reader, writer = os.pipe()
    os.close(reader)
    result = run(["plan", "--json"], stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_pipe_takes_any_name(tmp_path):
    cache = {"WHEELMILL_CACHE_DIR": tmp_path / "日本"}
    assert "日本" in wheelmill(tmp_path, "cache", **cache).stdout
    assert r"\u65e5" in wheelmill(tmp_path, "cache", **cache, PYTHONIOENCODING="ascii").stdout
