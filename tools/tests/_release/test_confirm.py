"""`wheelmill confirm` holds what is served to the folder that was deployed."""

import shutil

import pytest

from helpers.wheelcraft import make_wheel

NEW = "pure/demo/demo-1.1-py3-none-any.whl"


@pytest.fixture
def site(tmp_path, serve, cli, clock):
    """1.0 is deployed, and the folder has 1.1 too."""
    folder, url = tmp_path / "site", serve(tmp_path / "served")
    for version in ("1.0", "1.1"):
        if folder.exists():
            deploy(folder)
        make_wheel(tmp_path / version, {}, version=version, tag="py3-none-any")
        assert cli("index", tmp_path / version, "--output", folder, "--url", url)[0] == 0
    return folder


def deploy(site):
    return shutil.copytree(site, site.with_name("served"), dirs_exist_ok=True)


def test_an_old_index_fails_once_the_caches_have_had_their_time(site, cli, clock):
    code, text = cli("confirm", site)
    assert (code, "serves an old index, without demo 1.1" in text) == (1, True)
    assert clock.now > 600


def test_a_deployment_that_shows_late_passes(site, cli, clock):
    clock.on_pause = lambda: clock.now >= 300 and deploy(site)
    code, text = cli("confirm", site)
    assert (code, "serves all 2 wheels" in text) == (0, True)


@pytest.mark.parametrize(
    ("lost", "complaint"),
    [
        ("wheelmill-index.json", "has no wheelmill-index.json"),
        (NEW, "does not serve all of it"),
        ("pure/demo/index.html", "does not list demo-1.0"),
    ],
)
def test_a_part_of_a_deployment_fails(site, cli, lost, complaint):
    (deploy(site) / lost).unlink()
    code, text = cli("confirm", site, "--wait", "0")
    assert (code, complaint in text) == (1, True)


def test_yanks_and_unyanks_must_be_served_and_a_later_site_passes(site, cli):
    earlier = shutil.copytree(site, site.with_name("earlier"))
    deploy(site)
    for flag in ("--yank", "--unyank"):
        assert cli("index", "--output", site, flag, "1.0")[0] == 0
        code, text = cli("confirm", site, "--wait", "0")
        assert (code, "without the last yank or unyank of demo 1.0" in text) == (1, True)
        deploy(site)
        assert cli("confirm", site)[0] == cli("confirm", earlier)[0] == 0


def test_a_folder_with_no_index_or_no_address_is_refused(tmp_path, cli):
    assert cli("confirm", tmp_path / "site")[0] == 2
    make_wheel(tmp_path / "dist", {}, tag="py3-none-any")
    cli("index", tmp_path / "dist", "--output", tmp_path / "site")
    code, text = cli("confirm", tmp_path / "site")
    assert (code, "Give that as --url" in text) == (2, True)
