"""A site keeps every release and every decision, whatever happens to the runs that write it."""

import json
import os
import shutil
import subprocess
import sys
import threading
from datetime import UTC, datetime

import pytest
from filelock import FileLock

from helpers.sites import snapshot
from helpers.wheelcraft import make_wheel
from wheelmill._index import site as site_module
from wheelmill._index.catalog import Catalog, merged, read_catalog
from wheelmill._project.release_section import CATALOG_FILE
from wheelmill._release import indexing

# Ends the process, with no clean-up, just before the rename that the first word counts.
KILLED_RUN = """
import os, sys
from wheelmill._cli import main
left, replace = int(sys.argv[1]), os.replace
def dying(*paths):
    global left
    if not (left := left - 1):
        os._exit(9)
    replace(*paths)
os.replace = dying
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def dist(tmp_path):
    def make(version):
        for label in ("cu128", "cu130"):
            make_wheel(tmp_path / version, {}, version=f"{version}+{label}")
        return tmp_path / version

    return make


@pytest.fixture
def site(cli, dist, tmp_path):
    """Has 1.0, and 1.1 with one wheel yanked."""
    site = tmp_path / "site"
    cli("index", dist("1.0"), "--output", site, "--url", "https://example.invalid/whl")
    cli("index", dist("1.1"), "--output", site, "--yank", "1.1+cu130", "--reason", "Déjà <vu>")
    return site


def releases(site):
    return sorted(map(str, read_catalog(site).releases("demo")))


def yanks(site):
    entries = read_catalog(site).wheels
    return {str(e.wheel.version): e.yanked for e in entries if e.yanked is not None}


def test_a_run_keeps_what_another_wrote_since_it_began(cli, dist, site, monkeypatch):
    def after_another_run(*arguments, **options):
        monkeypatch.undo()
        cli("index", dist("1.3"), "--output", site, "--unyank", "1.1")
        return site_module.locked(*arguments, **options)

    monkeypatch.setattr(indexing, "locked", after_another_run)
    assert cli("index", dist("1.2"), "--output", site)[0] == 0
    assert (releases(site), yanks(site)) == (["1.0", "1.1", "1.2", "1.3"], {})
    assert (site / "cu128/demo/index.html").read_text().count("<a ") == 4


def test_a_run_waits_while_another_writes(dist, site):
    run = threading.Thread(target=indexing.index, args=[dist("1.2")], kwargs={"output": site})
    with FileLock(site / site_module._LOCK_FILE):
        before = snapshot(site)
        run.start()
        run.join(0.5)
        assert run.is_alive()
        assert snapshot(site) == before
    run.join()
    assert releases(site) == ["1.0", "1.1", "1.2"]


@pytest.mark.integration
def test_runs_that_start_together_all_count(dist, tmp_path):
    versions, site = ["1.0", "1.1", "1.2", "1.3"], tmp_path / "site"
    command = [sys.executable, "-m", "wheelmill", "index", "--output", site]
    runs = [subprocess.Popen([*command, folder]) for folder in list(map(dist, versions))]
    assert [run.wait() for run in runs] == [0] * 4
    assert releases(site) == versions


@pytest.mark.integration
def test_the_next_run_completes_one_that_was_killed_at_any_write(cli, dist, site, tmp_path):
    new, whole = dist("1.2"), shutil.copytree(site, tmp_path / "whole")
    cli("index", new, "--output", whole)
    for writes in range(1, 100):
        run = tmp_path / f"killed{writes}"  # with the site, and the run's temporary files
        copy, env = shutil.copytree(site, run / "site"), os.environ | {"TMPDIR": str(run)}
        command = [sys.executable, "-c", KILLED_RUN, str(writes), "index", new, "--output", copy]
        if subprocess.run(command, env=env, check=False).returncode == 0:
            break
        assert list(run.rglob("*.partial"))
        assert all((copy / e.folder / e.file).is_file() for e in read_catalog(copy).files)
        assert cli("index", new, "--output", copy)[0] == 0
        assert snapshot(copy) == snapshot(whole)
    assert 10 < writes < 99


@pytest.mark.parametrize("stale_is_output", [True, False])
def test_the_later_decision_stands(cli, site, tmp_path, stale_is_output):
    stale = shutil.copytree(site, tmp_path / "stale")
    cli("index", "--output", site, "--unyank", "1.1", "--yank", "1.0+cu128")
    output, previous = (stale, site) if stale_is_output else (site, stale)
    cli("index", "--output", output, "--previous", previous)
    assert yanks(output) == {"1.0+cu128": ""}
    # Taken with no sight of the unyank, but after it.
    cli("index", "--output", previous, "--yank", "1.1+cu130", "--reason", "Again")
    cli("index", "--output", output, "--previous", previous)
    assert yanks(output)["1.1+cu130"] == "Again"


@pytest.mark.parametrize("decided", [None, datetime(2999, 1, 1, tzinfo=UTC)])
def test_an_unyank_outranks_a_yank_with_no_time_or_from_a_fast_clock(site, decided):
    entries = read_catalog(site).wheels
    old = Catalog(wheels=tuple(e.model_copy(update={"yank_decided": decided}) for e in entries))
    new = old.yanking("1.1", None)
    assert merged(old, new) == merged(new, old) == new


@pytest.mark.parametrize("reason", ["d\udce9j\udce0", "\x1b[2Jfine"])
def test_a_reason_that_is_not_text_is_refused_before_any_write(cli, dist, site, reason):
    before = snapshot(site)
    code, text = cli("index", dist("1.2"), "--output", site, "--yank", "1.0", "--reason", reason)
    assert (code, "not plain text" in text) == (2, True)
    assert snapshot(site) == before


def test_a_catalog_that_took_such_a_reason_works_again(cli, site):
    catalog = json.loads((site / CATALOG_FILE).read_text())
    catalog["wheels"][0]["yanked"] = "d\udce9j"
    (site / CATALOG_FILE).write_text(json.dumps(catalog))
    assert cli("index", "--output", site)[0] == 0
    assert yanks(site)["1.0+cu128"] == "d\N{REPLACEMENT CHARACTER}j"


@pytest.mark.parametrize("damage", [None, '{"schema": 1, "whe'])
@pytest.mark.parametrize("source", ["itself", "folder", "served"])
def test_a_rebuild_gives_the_same_site(cli, site, serve, tmp_path, damage, source):
    before = snapshot(site)
    (site / CATALOG_FILE).write_text(damage) if damage else (site / CATALOG_FILE).unlink()
    output = site if source == "itself" else tmp_path / "new"
    previous = {"folder": ["--previous", site], "served": ["--previous", serve(site)]}
    words = ("index", "--output", output, *previous.get(source, ()))
    code, text = cli(*words)
    assert (code, "--rebuild" in text) == (2, True)
    assert cli(*words, "--rebuild")[0] == 0
    assert snapshot(output) == before


def test_a_rebuild_keeps_links_to_files_elsewhere(cli, dist, serve, tmp_path):
    site = tmp_path / "site"
    for folder in map(dist, ("1.0", "1.1")):
        cli("index", folder, "--output", site, "--files-url", serve(folder), "--yank", "1.0")
    before = snapshot(site)
    (site / CATALOG_FILE).unlink()
    assert cli("index", "--output", site, "--rebuild")[0] == 0
    assert snapshot(site) == before


def test_a_rebuild_takes_what_the_site_lost_from_the_released_files(cli, site, tmp_path):
    before = snapshot(site)
    (site / CATALOG_FILE).unlink()
    next(site.glob("cu130/demo/demo-1.1*.whl")).write_text("cut")
    code, text = cli("index", "--output", site, "--rebuild")
    assert (code, "no copy with its hash" in text) == (1, True)
    assert cli("index", tmp_path / "1.1", "--output", site, "--rebuild")[0] == 0
    assert snapshot(site) == before


def test_a_rebuild_says_what_it_cannot_know(cli, site):
    (site / CATALOG_FILE).unlink()
    (site / "cu130/demo/index.html").unlink()
    code, text = cli("index", "--output", site, "--rebuild")
    assert (code, "if it was yanked, that is lost" in text) == (0, True)
    assert len(read_catalog(site).wheels) == 4

    (site / CATALOG_FILE).unlink()
    shutil.rmtree(site / "cu130")
    code, text = cli("index", "--output", site, "--rebuild")
    assert (code, "names cu130/demo/" in text) == (1, True)


def test_a_rebuild_replaces_no_newer_catalog_and_takes_no_empty_site(cli, site, serve, tmp_path):
    code, text = cli("index", "--output", site, "--rebuild", "--previous", serve(tmp_path / "no"))
    assert (code, "shows no release" in text) == (2, True)
    (site / CATALOG_FILE).write_text('{"schema": 3}')
    code, text = cli("index", "--output", site, "--rebuild")
    assert (code, "newer wheelmill" in text) == (2, True)
