"""The container's first hook, run on the host. A script stands in for sccache."""

import json
import os

import pytest

from wheelmill._payloads import container_hook


@pytest.mark.posix("a shell script stands in for the program")
def test_only_the_server_gets_the_stores_login(tmp_path, monkeypatch):
    project, work, program = tmp_path / "project", tmp_path / "work", tmp_path / "sccache"
    project.mkdir()
    (project / container_hook.STORE_SETTINGS).write_text(
        json.dumps({"SCCACHE_REDIS_PASSWORD": "s3same"})
    )
    program.write_text(f'#!/bin/sh\nprintf "$SCCACHE_REDIS_PASSWORD" > {tmp_path}/seen\n')
    program.chmod(0o755)
    monkeypatch.setattr(container_hook, "_PROJECT", project)
    monkeypatch.setenv(container_hook.WORK, str(work))
    monkeypatch.setenv(container_hook.SCCACHE, str(program))
    container_hook.enter()
    assert (tmp_path / "seen").read_text() == "s3same"
    assert (list(work.iterdir()), os.getenv("SCCACHE_REDIS_PASSWORD")) == ([], None)
