"""Nightlies have a folder of their own in the site, and only the last few stay."""

import shutil

import pytest

from helpers.sites import listed, snapshot
from helpers.wheelcraft import make_wheel
from wheelmill._index.catalog import Catalog, read_catalog
from wheelmill._project.release_section import CATALOG_FILE

MATRIX = """
packages: [.]
cuda: 12.8
gpus: 9.0
release:
  index: {layout: "whl/{label}", find-links: all.html}
  nightly: {keep: 2, folder: dev}
"""


def version(day, label="cu128"):
    return f"1.1.dev202601{day:02}000000+{label}.g0123abc"


@pytest.fixture
def add(index, tmp_path):
    (tmp_path / "matrix.yaml").write_text(MATRIX)

    def run(text, *words):
        dist = make_wheel(tmp_path / text, {}, version=text).parent
        return index(dist, "--matrix", tmp_path / "matrix.yaml", *words)

    return run


def test_they_stay_off_the_release_pages_and_expire_with_their_files(add, index, tmp_path):
    add("1.0+cu128")
    stale = shutil.copytree(add(version(1, "cu126")), tmp_path / "stale")
    add(version(2))
    site = add(version(3))
    kept = [version(2), version(3)]
    assert listed(site / "all.html") == listed(site / "whl/cu128/demo/index.html") == ["1.0+cu128"]
    assert listed(site / "dev/all.html") == listed(site / "dev/whl/cu128/demo/index.html") == kept
    assert not [path for path in snapshot(site) if "cu126" in path]
    assert "1.1.dev" not in (site / "index.html").read_text("utf-8").partition('id="memo"')[0]
    before = snapshot(site)
    assert snapshot(index("--previous", stale)) == before
    assert snapshot(index("--previous", site, output="stale")) == before


def test_a_fresh_folder_carries_both_parts_and_so_does_a_rebuild(add, index, serve, tmp_path):
    words = ()
    for text in (version(1), version(2), version(3), "1.0+cu128"):
        served = tmp_path / f"served-{text}"
        shutil.move(add(text, *words), served)
        words = ("--previous", serve(served))
    assert len(list(served.rglob("*.whl"))) == 3
    before = snapshot(served)
    (served / CATALOG_FILE).unlink()
    assert snapshot(index("--rebuild", *words)) == before


def test_doctor_reads_either_part(add, cli, serve):
    add("1.0+cu128")
    url = serve(site := add(version(1)))
    for place, index in ((url, "whl"), (f"{url}dev/", "dev/whl"), (site / "dev", "dev/whl")):
        machine = ("--gpus", "none", "--platform", "linux-x86_64")
        _, report = cli("doctor", "--index", place, *machine, "--json")
        offer = report["packages"][0]["recommended"]
        assert offer["pip"].endswith(f"/{index}/cu128/")
        assert ("1.1.dev" in offer["wheel"]) == ("dev" in index)


def test_those_that_a_site_lists_among_its_releases_stay_there(add, index, tmp_path):
    site = index(make_wheel(tmp_path / "first", {}, version=version(1)).parent)
    shutil.move(site / "nightly/cu128", site)
    earlier = Catalog(wheels=read_catalog(site).part("nightly").wheels)
    (site / CATALOG_FILE).write_text(earlier.to_json())
    for page in list(site.rglob("*.html")):
        page.unlink()
    for day in (2, 3, 4):
        add(version(day))
    assert listed(site / "cu128/demo/index.html") == [version(1)]
