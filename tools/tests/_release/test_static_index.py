"""An index that a matrix describes: beside docs, in place of an older one, and in a fresh clone."""

import shutil
from urllib.parse import quote

import pytest

from helpers.releases import SM90
from helpers.sites import link, listed, old_wheel, snapshot, write_page
from wheelmill._index.catalog import read_catalog
from wheelmill._release import static_index


@pytest.fixture
def docs(tmp_path):
    """A served site with docs, and an older index in whl/."""
    write_page(tmp_path / "www/index.html", "The docs")
    write_page(tmp_path / "www/whl/index.html", link("cu128/"))
    write_page(tmp_path / "www/whl/cu128/index.html", link("demo/"))
    folder = tmp_path / "www/whl/cu128/demo"
    write_page(folder / "index.html", old_wheel(folder, "0.9+cu128"))
    return tmp_path / "www"


def test_a_release_joins_an_older_index_and_a_fresh_checkout_yanks(
    project, publish, cli, docs, serve, tmp_path, monkeypatch
):
    url, site = serve(docs), project.folder / "site"
    project.prepare(f"{{index: {{url: '{url}', under: whl}}}}")
    assert publish("--upload")[0] == 1
    project.prepare(f"{{index: {{url: '{url}', under: whl, take-over: '{url}whl'}}}}")
    monkeypatch.setenv("GITHUB_OUTPUT", str(outputs := tmp_path / "outputs"))
    code, text = publish("--upload")
    assert code == 0, text
    assert "Not compared with demo 0.9" in text
    assert outputs.read_text().splitlines()[-1] == "under=whl"
    assert listed(site / "cu128/demo/index.html") == ["0.9+cu128", "1.0+cu128"]

    # As on a branch that holds the served site.
    monkeypatch.chdir(project.folder)
    code, report = cli("index", "--root", docs, "--previous", site, "--json")
    assert (code, report["under"], report["site"]) == (0, "whl", str(docs / "whl"))
    assert snapshot(docs / "whl") == snapshot(site)
    assert sorted(path.name for path in docs.iterdir()) == ["index.html", "whl"]

    shutil.rmtree(site)
    assert cli("index", "--yank", "demo==0.9")[0] == 0
    assert listed(site / "cu128/demo/index.html") == ["0.9+cu128*", "1.0+cu128"]
    assert set(snapshot(site)) == set(snapshot(docs / "whl"))
    serve.requests.clear()
    assert cli("index", "--output", "site", "--yank", "demo==1.0")[0] == 0
    assert not [path for path in serve.requests if ".whl" in path]
    assert cli("index", project.dist, "--output", tmp_path / "apart")[0] == 0
    assert read_catalog(tmp_path / "apart").url is None


@pytest.mark.parametrize("key", ["take-over: 'URL'", "auto: true"])
def test_a_page_to_which_nothing_links_is_not_replaced(project, publish, docs, serve, key):
    write_page(docs / "whl/cu128-sm90/demo/index.html", link("https://example.invalid/a-1.tar.gz"))
    url = f"{serve(docs)}whl/"
    project.prepare(f"{{index: {{url: 'URL', {key}}}}}".replace("URL", url))
    code, text = publish("--upload", "--new-index")
    assert (code, f"{url}cu128-sm90/demo/" in text) == (1, True)


@pytest.mark.parametrize(("fragment", "code"), [("", 0), (f"#sha256={'0' * 64}", 1)])
def test_a_name_on_an_old_page_is_published(project, publish, tmp_path, fragment, code):
    page = tmp_path / "old/cu128-sm90/demo/index.html"
    write_page(page, link(f"https://example.invalid/{quote(SM90)}{fragment}"))
    project.prepare(f"{{index: {{take-over: '{tmp_path}/old', auto: false}}}}")
    assert publish("--upload")[0] == code
    assert not list(project.folder.glob(f"site/*/demo/{SM90}"))


@pytest.mark.integration
def test_on_pages_only_the_index_s_own_folder_counts(
    project, github, publish, cli, docs, serve, monkeypatch
):
    github.pages_url = serve(docs)
    for keys, code in (("under: whl", 1), ("under: wheels", 0)):
        project.prepare(f"{{github: public, index: {{url: pages, files: github, {keys}}}}}")
        github.refs |= dict.fromkeys(("tags/v1.0", project.commit), project.commit)
        assert publish("--upload")[0] == code
    shutil.move(project.folder / "site", docs / "wheels")
    monkeypatch.chdir(project.folder)
    code, report = cli("index", "--yank", "demo==1.0", "--json")
    assert (code, report["is_for_pages"]) == (0, True)
    assert report["auto"]["url"] == f"{github.pages_url}wheels/auto/"
    assert not list(project.folder.glob("site/**/*.whl"))


def test_docs_are_not_replaced_along_with_an_index_that_they_link_to(
    project, github, publish, docs, serve
):
    write_page(docs / "index.html", link("whl/"), link("guide.html"))
    github.pages_url = serve(docs)
    project.prepare(f"{{index: {{url: pages, take-over: '{github.pages_url}', auto: false}}}}")
    assert publish()[0] == 0
    write_page(docs / "guide.html", '<link rel="stylesheet" href="theme.css">')
    code, text = publish()
    assert (code, "also serves guide.html" in text) == (1, True)


def test_files_that_were_taken_over_count_toward_the_size_on_pages(
    project, github, publish, docs, serve, monkeypatch
):
    github.pages_url = serve(docs)
    keys = f"url: pages, under: whl, take-over: '{github.pages_url}whl', auto: false"
    project.prepare(f"{{index: {{{keys}}}}}")
    size = sum(wheel.stat().st_size for wheel in project.dist.glob("*.whl"))
    monkeypatch.setattr(static_index, "_PAGES_SITE_LIMIT", size + 10)
    code, text = publish()
    assert (code, "GitHub Pages stops at" in text) == (1, True)


def test_a_repository_may_be_named_like_the_index_s_folder(project, cli, serve, tmp_path):
    url = f"{serve(tmp_path / 'www')}whl/"
    project.prepare("{index: {url: pages, under: whl, auto: false}}")
    words = ("--matrix", project.matrix, "--root", tmp_path / "root", "--url", url)
    assert cli("index", project.dist, *words)[0] == 0
    assert read_catalog(tmp_path / "root/whl").url == f"{url}whl/"


def test_a_nightly_that_the_index_would_not_list_stops_the_release(project, publish):
    release = "{index: {auto: false}, nightly: {keep: 1}}"
    for version, code in (("2.0", 0), ("1.0", 1)):
        project.prepare(release, version, "{sm90: 9.0}", nightly=True)
        assert publish("--upload", "--nightly")[0] == code
