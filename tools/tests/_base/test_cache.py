import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.projects import wheelmill, wheelmill_json
from wheelmill._base.cache import Cache
from wheelmill._base.reporter import Reporter


def fill_with(size):
    return lambda folder: (folder / "data").write_bytes(b"x" * size)


def test_an_entry_is_filled_once_though_many_ask_at_once(tmp_path):
    calls = []

    def fill(folder):
        calls.append(folder)
        time.sleep(0.1)

    with ThreadPoolExecutor(4) as pool:
        folders = set(
            pool.map(lambda _: Cache(tmp_path, Reporter()).entry("envs", "a", fill), "1234")
        )
    assert list(folders) == calls


def test_an_interrupted_entry_is_removed(tmp_path):
    def fill(folder):
        fill_with(1)(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cache(tmp_path, Reporter()).entry("envs", "a", fill)
    assert not (tmp_path / "envs/a").exists()


def test_what_a_killed_process_left_is_filled_afresh(tmp_path):
    (tmp_path / "envs/a").mkdir(parents=True)
    (tmp_path / "envs/a/half").touch()
    folder = Cache(tmp_path, Reporter()).entry("envs", "a", fill_with(1))
    assert [path.name for path in folder.glob("[!.]*")] == ["data"]


def test_show_and_prune(tmp_path):
    cache, env = Cache(tmp_path / "cache", Reporter()), {"WHEELMILL_CACHE_DIR": tmp_path / "cache"}
    old = cache.entry("envs", "old", fill_with(100))
    cache.entry("envs", "new", fill_with(20))
    cache.entry("wheels", "new", fill_with(3))
    for path in old.iterdir():
        os.utime(path, (0, 0))
    assert wheelmill_json(tmp_path, "cache", **env)["areas"]["envs"] == 120
    with cache.in_use():
        assert "is using" in wheelmill(tmp_path, "cache", "prune", expect=1, **env).stderr
    assert wheelmill_json(tmp_path, "cache", "prune", "--older-than", 7, **env)["freed"] == 100
    assert wheelmill_json(tmp_path, "cache", "prune", "envs", **env)["freed"] == 20
    assert cache.sizes()["wheels"] == 3
    assert "mean 'envs'" in wheelmill(tmp_path, "cache", "prune", "env", expect=2, **env).stderr
