import hashlib
import json
import shutil

import pytest

from helpers.releases import SM80, SM90
from helpers.wheelcraft import make_wheel
from wheelmill._base.files import sha256_file
from wheelmill._project.release_section import CATALOG_FILE
from wheelmill._release.simple import read_links
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import Label
from wheelmill._wheel.evidence import Evidence, save_evidence
from wheelmill._wheel.record import BuildRecord


@pytest.fixture
def site(cli, wheels, tmp_path):
    dist = wheels.release(tmp_path / "dist", "1.0")
    assert cli("index", dist, "--output", tmp_path / "site")[0] == 0
    return tmp_path / "site"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def page(site, variant="cu128-sm90"):
    return (site / variant / "demo/index.html").read_text()


def test_each_variant_is_an_index_of_its_own(site, serve, tmp_path):
    assert {p.name for p in site.iterdir() if p.is_dir()} == {
        *("cu128", "cu128-sm80", "cu128-sm90", "pure", "auto")
    }
    assert 'href="demo/"' in (site / "cu128-sm90/index.html").read_text()
    links = read_links(f"{serve(site / 'cu128-sm90')}demo/", None)
    assert {name: link.digests["sha256"] for name, link in links.items()} == {
        SM90: sha256_file(tmp_path / "dist" / SM90)
    }
    metadata = (site / "cu128-sm90/demo" / f"{SM90}.metadata").read_bytes()
    assert b"Version: 1.0+cu128.sm90" in metadata
    assert f'data-core-metadata="sha256={hashlib.sha256(metadata).hexdigest()}"' in page(site)
    assert 'data-requires-python="&gt;=3.10"' in page(site)


@pytest.mark.parametrize(
    ("version", "variant"),
    [
        ("1.0", "default"),
        ("1.0.dev1+cu128.sm90.g0123abc", "cu128-sm90"),
        ("1.0+cu128.sm90.torch2.10", "cu128-sm90-torch2.10"),
        ("1.0+cu12torch2.8cxx11abiTRUE", "cu12torch2.8cxx11abitrue"),
    ],
)
def test_variant_names(cli, tmp_path, version, variant):
    make_wheel(tmp_path / "dist", {}, version=version)
    _, report = cli("index", tmp_path / "dist", "--output", tmp_path / "site", "--json")
    assert [index["variant"] for index in report["indexes"]] == [variant]


def test_a_rerun_changes_nothing_and_other_bytes_are_refused(cli, wheels, site, tmp_path):
    before = snapshot(site)
    assert cli("index", tmp_path / "dist", "--output", site)[0] == 0
    wheels.make(tmp_path / "dist", "1.0+cu128.sm90", "9.0", summary="Another build")
    wheels.make(tmp_path / "dist", "0.9+cu128.sm90", "9.0")
    code, text = cli("index", tmp_path / "dist", "--output", site)
    assert (code, f"already lists {SM90} with other bytes" in text) == (1, True)
    assert snapshot(site) == before


@pytest.mark.parametrize("is_served", [True, False])
def test_a_new_folder_keeps_the_previous_site(cli, wheels, site, serve, tmp_path, is_served):
    cli("index", "--output", site, "--yank", SM80)
    dist, new = wheels.release(tmp_path / "next", "1.1"), tmp_path / "new"
    previous = serve(site) if is_served else site
    assert cli("index", dist, "--output", new, "--previous", previous)[0] == 0
    assert len(list(new.rglob("*.whl"))) == len(list(new.rglob("*.metadata"))) == 16
    assert page(new, "cu128-sm80").count("data-yanked") == 1

    (site / "cu128-sm90/demo" / SM90).write_text("damaged")
    code, text = cli("index", dist, "--output", tmp_path / "third", "--previous", previous)
    assert (code, "no copy with its hash" in text) == (1, True)
    assert not (tmp_path / "third/index.html").exists()


def _escaping(text):
    return text.replace(f'"{SM90}"', f'"../../{SM90}"')


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "<html>Not found</html>", "is damaged"),
        (lambda text: '{"schema": 1}', "is damaged"),
        (_escaping, "not the name of a wheel"),
        (lambda text: json.dumps({"schema": 3}), "newer wheelmill"),
        (None, f"no {CATALOG_FILE}"),
    ],
)
def test_an_unreadable_previous_index_stops_it(cli, site, serve, tmp_path, damage, complaint):
    catalog = site / CATALOG_FILE
    catalog.write_text(damage(catalog.read_text())) if damage else catalog.unlink()
    before = snapshot(site)
    for words in ([site], [tmp_path / "new", "--previous", serve(site)]):
        code, text = cli("index", tmp_path / "dist", "--output", *words)
        assert (code, complaint in text) == (2, True)
    assert snapshot(site) == before
    assert not (tmp_path / "new").exists()


def test_a_yank_outlives_later_runs_until_it_is_taken_back(cli, site, tmp_path):
    cli("index", "--output", site, "--yank", "1.0+cu128.sm90", "--reason", '"<b>wrong</b>"')
    cli("index", tmp_path / "dist", "--output", site)
    assert 'data-yanked="&#34;&lt;b&gt;wrong&lt;/b&gt;&#34;"' in page(site)
    assert "data-yanked" not in page(site, "cu128")
    assert "<b>wrong" not in (site / "index.html").read_text()
    assert cli("index", "--output", site, "--yank", "1.0")[0] == 0
    assert "every release is yanked" in (site / "index.html").read_text()
    cli("index", "--output", site, "--unyank", "1.0")
    assert "data-yanked" not in page(site)
    assert cli("index", "--output", site, "--yank", "1.1")[0] == 2


def test_local_and_failed_wheels_are_left_out(cli, wheels, tmp_path):
    dist = tmp_path / "dist"
    record = BuildRecord(Label("cu128.custom"), Cuda(12, 8), (), publishable=False)
    wheels.make(dist, "1.0+cu128.custom", "9.0", record=record)
    failed = wheels.make(dist, "1.0+cu128", "9.0")
    save_evidence(dist, Evidence(failed.name, sha256_file(failed), "imported", "failed"))
    code, text = cli("index", dist, "--output", tmp_path / "site")
    assert code == 2
    assert "built for local use only" in text
    assert "it failed a test" in text


def test_links_elsewhere_are_made_only_to_public_files(cli, wheels, serve, tmp_path):
    dist, elsewhere, site = tmp_path / "dist", tmp_path / "elsewhere", tmp_path / "site"
    wheels.make(dist, "1.0+cu128.sm90", "9.0")
    words = ("index", dist, "--output", site, "--files-url", url := serve(elsewhere))
    code, text = cli(*words)
    assert (code, "HTTP 404" in text, site.exists()) == (1, True, False)
    shutil.copytree(dist, elsewhere)
    code, text = cli(*words)
    assert (code, ".metadata is missing" in text) == (0, True)
    assert f'href="{url}demo-1.0%2Bcu128.sm90' in page(site)
    assert "metadata" not in page(site)
    assert not list(site.rglob("*.whl"))


def test_a_yank_in_a_farm_takes_one_package(cli, tmp_path):
    for name, version in (("one", "1.0"), ("two_b", "1.0"), ("two_b", "2.0")):
        make_wheel(tmp_path / "dist", {}, name=name, version=version)
    index = ("index", "--output", tmp_path / "site", "--no-auto")
    cli(*index, tmp_path / "dist")

    def yanked(*words):
        (listed,) = cli(*index, *words, "--json")[1]["indexes"]
        return [file.partition("-py3")[0] for file in listed["yanked"]]

    code, text = cli(*index, "--yank", "1.0")
    assert (code, "one==1.0, two-b==1.0" in text, yanked()) == (2, True, [])
    assert "Did you mean 'one'" in cli(*index, "--yank", "onne==1.0")[1]
    assert "no version or file 'one==2.0'" in cli(*index, "--yank", "one==2.0")[1]
    assert yanked("--yank", "Two_B==1.0") == ["two_b-1.0"]
    assert yanked("--yank", "2.0", "--unyank", "two-b==1.0") == ["two_b-2.0"]
