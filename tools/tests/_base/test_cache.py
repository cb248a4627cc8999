import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.projects import wheelmill, wheelmill_json
from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import empty_folder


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


def test_read_only_files_do_not_stand_in_the_way(tmp_path, monkeypatch):
    def unlink_as_windows(path, *, dir_fd=None, unlink=os.unlink):
        if not os.stat(path, dir_fd=dir_fd).st_mode & 0o200:
            raise PermissionError(13, "Access is denied", path)
        unlink(path, dir_fd=dir_fd)

    def fill(folder):
        (folder / "objects").mkdir()
        (folder / "objects/a").touch(0o444)

    monkeypatch.setattr(os, "unlink", unlink_as_windows)
    cache = Cache(tmp_path, Reporter())
    for _ in range(2):
        folder = cache.entry("sdists", "a", fill, is_current=lambda _: False)
    fill(left := empty_folder(cache.area("work") / "scratch-of-a-killed-build"))
    fill(used := (scratch := cache.scratch()).folder)
    del scratch
    cache.prune(["sdists"], time.time() + 9)
    assert not any(path.exists() for path in (folder, left, used))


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
    new = cache.entry("envs", "new", fill_with(20))
    kept = cache.entry("wheels", "new", fill_with(3))
    size = {
        entry: sum(path.stat().st_size for path in entry.iterdir()) for entry in (old, new, kept)
    }
    for path in old.iterdir():
        os.utime(path, (0, 0))
    assert wheelmill_json(tmp_path, "cache", **env)["areas"]["envs"] == size[old] + size[new]
    with cache.in_use():
        assert "is using" in wheelmill(tmp_path, "cache", "prune", expect=1, **env).stderr
    pruned = wheelmill_json(tmp_path, "cache", "prune", "--older-than", 7, **env)
    assert pruned["freed"] == size[old]
    assert wheelmill_json(tmp_path, "cache", "prune", "envs", **env)["freed"] == size[new]
    assert cache.sizes()["wheels"] == size[kept]
    assert "mean 'envs'" in wheelmill(tmp_path, "cache", "prune", "env", expect=2, **env).stderr


@pytest.mark.parametrize(
    ("area", "damage"),
    [
        ("wheels", lambda path: path.write_text("wrong")),
        ("wheels", lambda path: path.unlink()),
        ("toolchains", lambda path: path.write_text("cut")),
        ("toolchains", lambda path: path.with_name(".wheelmill-complete").write_text('{"fi')),
    ],
)
def test_a_damaged_entry_is_made_again_and_an_added_file_is_no_damage(tmp_path, area, damage):
    fills = []

    def entry():
        def fill(folder):
            fills.append((folder / "file").write_text("whole"))

        return Cache(tmp_path, Reporter()).entry(area, "a", fill)

    (entry() / "added").touch()
    damage(entry() / "file")
    assert len(fills) == 1
    assert ((entry() / "file").read_text(), len(fills)) == ("whole", 2)


@pytest.mark.parametrize("store", ["downloads/packages/nvcc", "elsewhere"])
def test_damage_that_an_installers_own_cache_shares_is_never_sealed_in(tmp_path, store):
    download = tmp_path / store / "file"

    def fill(folder):
        if not download.exists():
            download.parent.mkdir(parents=True)
            download.write_text("whole")
        (folder / "file").hardlink_to(download)

    (Cache(tmp_path, Reporter()).entry("toolchains", "a", fill) / "file").write_text("cut")
    if store == "elsewhere":
        for _ in range(2):
            with pytest.raises(StepError, match="uv cache clean"):
                Cache(tmp_path, Reporter()).entry("toolchains", "a", fill)
        shutil.rmtree(download.parent)
    entry = Cache(tmp_path, Reporter()).entry("toolchains", "a", fill)
    assert (entry / "file").read_text() == "whole"
