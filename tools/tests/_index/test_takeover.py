"""Another tool's index becomes ours, and every link on it keeps working."""

import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit

import pytest

from helpers.indexes import add_torch
from helpers.servers import Installer, running
from helpers.sites import link, listed, old_wheel, snapshot, spelled, write_page
from helpers.wheelcraft import LINUX, make_wheel
from wheelmill._index.catalog import read_catalog
from wheelmill._index.old_pages import links_in
from wheelmill._project.release_section import CATALOG_FILE

PAGE = "torch-2.9.0+cu128.html"
BY_TORCH = ("--find-links", "torch-{torch}+{cuda.label}.html")


@pytest.fixture
def host(tmp_path, serve):
    """The old site, another host with files, and a deployment that replaces the former."""
    www, assets = tmp_path / "www/whl", tmp_path / "assets"

    def deploy(site):
        shutil.rmtree(www)
        shutil.move(site, www)

    url = f"{serve(www.parent)}whl/"
    return SimpleNamespace(www=www, url=url, assets=assets, away=serve(assets), deploy=deploy)


@pytest.fixture
def old(host):
    """Pages by torch, with files beside them and elsewhere, that several packages share."""
    wheel = make_wheel(host.www / "torch-2.9.0+cu128", {}, version="0.9+pt29cu128")
    wheel.with_name(f"{wheel.name}.metadata").write_text("Name: demo\n")
    (host.www / "other-3.0.tar.gz").write_text("An sdist")
    attributes = " data-requires-python='&gt;=3.9' data-core-metadata=true"
    write_page(
        host.www / PAGE,
        link(quote(f"torch-2.9.0+cu128/{wheel.name}"), wheel, attributes),
        link("/whl/other-3.0.tar.gz"),
        old_wheel(host.assets, "0.8", host.away).replace(">", ' data-yanked="Slow">', 1),
        link("gone-1.0.tar.gz"),
    )
    write_page(host.www / "index.html", link(quote(PAGE)), link("../docs/"))
    return host


@pytest.fixture
def dist(tmp_path):
    return spelled(tmp_path / "dist", "1.0+pt29cu128", "12.8", ["2.9.0", "2.9.1"]).parent


def links_of(page):
    return [each.attributes for each in links_in(page.read_text())]


@pytest.mark.parametrize("source", ["address", "folder", "itself"])
def test_every_link_and_hosted_file_stays(cli, index, old, dist, serve, tmp_path, source):
    before, links = snapshot(old.www), links_of(old.www / PAGE)
    if source == "itself":
        shutil.copytree(old.www, tmp_path / "site")
    named = {"address": old.url, "folder": old.www, "itself": tmp_path / "site"}[source]
    words = (dist, "--take-over", named, "--url", old.url, *BY_TORCH)
    after = snapshot(site := index(*words))
    assert "gone-1.0.tar.gz, but lacks it" in index.text
    assert links_of(site / PAGE)[:-1] == links
    assert listed(site / PAGE) == ["0.8*", "0.9+pt29cu128", "1.0", "1.0+pt29cu128", "3.0"]
    assert {path for path in before if before[path] != after.get(path)} == {"index.html", PAGE}
    assert quote("torch-2.9.1+cu128.html") in (site / "index.html").read_text()
    assert not any(path.startswith("/demo-0.8") for path in serve.requests), "it lies elsewhere"
    assert snapshot(index(*words)) == after

    old.deploy(site)
    assert cli("confirm", old.www, "--wait", "0")[0] == 0
    assert snapshot(index("--previous", old.url)) == after
    assert snapshot(index(*words, "--previous", old.url)) == after


def test_links_that_the_old_site_gains_before_ours_is_deployed_are_kept(index, old, dist):
    words = (dist, "--take-over", old.url, "--url", old.url)
    index(*words)
    assert f"No template leads to {PAGE}" in index.text
    write_page(old.www / PAGE, old_wheel(old.assets, "0.9.1", old.away))
    assert {"0.8*", "0.9.1"} < set(listed(index(*words) / PAGE))


def test_an_old_file_can_be_yanked_and_the_later_decision_stands(cli, index, old, tmp_path):
    site = index("--take-over", old.url, "--url", old.url)
    stale = shutil.copytree(site, tmp_path / "stale")
    index(
        "--yank", "demo==0.9", "--yank", "other-3.0.tar.gz", "--reason", '"<b>', "--unyank", "0.8"
    )
    assert listed(site / PAGE) == ["0.8", "0.9+pt29cu128*", "1.0", "3.0*"]
    assert links_of(site / PAGE)[0]["data-yanked"] == '"<b>'
    assert links_of(site / PAGE)[0]["data-requires-python"] == ">=3.9"
    old.deploy(shutil.copytree(stale, tmp_path / "deployed"))
    assert cli("confirm", site, "--wait", "0")[0] == 1
    assert snapshot(index("--previous", site, output="stale")) == snapshot(site)


def test_a_rebuild_keeps_the_old_pages(cli, index, old, dist):
    index(dist, "--take-over", old.url, "--url", old.url, *BY_TORCH)
    before = snapshot(site := index("--yank", "demo==0.9"))
    (site / CATALOG_FILE).unlink()
    old.deploy(site)
    _, report = cli("index", "--output", site, "--take-over", old.url, "--json")
    assert report["code"] == "damaged-file"
    after = snapshot(index("--rebuild", "--previous", old.url))
    assert after | {CATALOG_FILE: before[CATALOG_FILE]} == before
    assert "0.9+pt29cu128" in listed(index("--unyank", "demo==0.9") / PAGE)


def test_a_published_name_keeps_its_bytes(cli, index, old, tmp_path):
    site = index("--take-over", old.url, "--url", old.url)
    make_wheel(tmp_path / "same", {"demo/new.py": ""}, version="0.8")
    assert read_catalog(index(tmp_path / "same")).wheels == ()
    assert "is left out" in index.text
    make_wheel(tmp_path / "other", {"demo/new.py": ""}, version="0.9+pt29cu128")
    assert cli("index", tmp_path / "other", "--output", site)[0] == 1


def test_a_hosted_file_with_another_hash_than_its_link_stops_it(cli, old, tmp_path):
    next(old.www.glob("*/*.whl")).write_text("cut")
    assert cli("index", "--output", tmp_path / "site", "--take-over", old.url)[0] == 1
    assert not (tmp_path / "site" / CATALOG_FILE).exists()


def test_links_stay_right_on_another_host(index, old):
    outside = make_wheel(old.www.parent / "files", {}, version="0.7")
    base = '<base href="../files/">'
    write_page(old.www / "based.html", base, link(outside.name), link("../whl/other-3.0.tar.gz"))
    pages = ("--take-over", f"{old.url}based.html", "--take-over", old.url + quote(PAGE))
    site = index(*pages, "--url", "https://example.invalid/new/")
    assert [each["href"] for each in links_of(site / "based.html")] == [
        old.url.replace("whl/", f"files/{outside.name}"),
        "other-3.0.tar.gz",
    ]
    assert (site / "other-3.0.tar.gz").is_file()
    assert not list(site.rglob("demo-0.7*"))


def test_docs_are_not_taken_and_a_place_with_no_index_is_refused(cli, index, old, tmp_path):
    write_page(old.www / "guide/index.html", '<link rel="stylesheet" href="theme.css">')
    assert not (index("--take-over", old.www) / "guide").exists()
    for source in (f"{old.url}guide/", f"{old.url}absent/", tmp_path / "absent"):
        _, report = cli("index", "--output", tmp_path / "no", "--take-over", source, "--json")
        assert report["code"] == "no-index"


def by_label(host):
    """An index for each label, to which nothing links, and a page with every wheel."""
    links = {label: old_wheel(host.assets, f"0.9+{label}", host.away) for label in LABELS}
    for folder in ("", *LABELS):
        write_page(host.www / folder / "index.html", link("demo/"))
        own = [links[folder]] if folder else links.values()
        write_page(host.www / folder / "demo/index.html", *own)
    flags = ("--take-over", host.url, "--layout", "{label}", "--find-links", "{name}/")
    return flags, {
        f"demo --index-url {host.url}pt28cu128": "0.9+pt28cu128",
        f"demo==0.9 --index-url {host.url}pt29cu128": "0.9+pt29cu128",
        f"demo --index-url {host.url}pt29cu128": "1.0+pt29cu128",
        f"demo==1.0+pt29cpu --index-url {host.url}": "1.0+pt29cpu",
    }


def by_torch(host):
    """A page for each patch release, which several packages share, with the files beside it."""
    folder = "torch-2.9.0+cu128/"
    wheels = [("demo", "0.9+pt29cu128"), ("other", "3.0+pt29cu128")]
    links = [old_wheel(host.www / folder, v, quote(folder), name=name) for name, v in wheels]
    for page in (pages := (PAGE, "torch-2.9.1+cu128.html")):
        write_page(host.www / page, *links)
    write_page(host.www / "index.html", *(link(quote(page)) for page in pages))
    return ("--take-over", host.url, *BY_TORCH), {
        f"other demo==0.9 -f {host.url}{PAGE}": "0.9+pt29cu128",
        f"demo -f {host.url}{pages[1]}": "1.0+pt29cu128",
        f"demo -f {host.url}torch-2.9.0+cpu.html": "1.0+pt29cpu",
    }


def flat(host):
    """One page at the site's top, from which users pin a label."""
    links = (old_wheel(host.assets, f"0.9+{label}", host.away) for label in LABELS)
    write_page(host.www / "index.html", *links)
    pins = ("0.9+pt28cu128", "1.0+pt29cu128", "1.0+pt29cpu")
    flags = ("--take-over", host.url, "--find-links", "index.html")
    return flags, {f"demo=={pin} -f {host.url.rstrip('/')}": pin for pin in pins}


def by_backend(host):
    """One file name, with other bytes in each folder, and no page above the folders."""
    flags = ["--layout", "{cuda.label}"]
    for backend in ("cpu", "cu128"):
        files = {"demo/__init__.py": f"backend = '+{backend}'"}
        make_wheel(host.assets / backend, files, version="0.9")
        write_page(host.www / backend / "index.html", link("demo/"))
        href = f"{host.away}{backend}/demo-0.9-{LINUX}.whl"
        write_page(host.www / backend / "demo/index.html", link(href))
        flags += ["--take-over", host.url + backend]
    return flags, {
        f"demo==0.9 --extra-index-url {host.url}cpu": "0.9+cpu",
        f"demo --extra-index-url {host.url}cu128": "1.0+pt29cu128",
        f"demo==0.9 --extra-index-url {host.url}cu128": "0.9+cu128",
    }


LABELS = ("pt28cu128", "pt29cu128")


@pytest.mark.integration
@pytest.mark.parametrize("tool", ["pip", "uv"])
@pytest.mark.parametrize("shape", [by_label, by_torch, flat, by_backend])
def test_the_commands_that_users_have_get_old_and_new_wheels(
    cli, index, host, dist, serve, tmp_path, shape, tool
):
    spelled(dist, "1.0+pt29cpu", "cpu", ["2.9.0", "2.9.1"])
    spelled(dist, "1.0+pt29cu128.sm90", "12.8", ["2.9.0", "2.9.1"], "sm90")
    flags, commands = shape(host)
    site = index(dist, *flags, "--url", host.url, "--no-auto")
    if shape is by_label:  # the flat page is no place for an install with no pin
        assert "users must pin" in index.text
    host.deploy(site)
    _, report = cli("doctor", "--index", host.url, "--gpus", "none", "--torch", "2.9.1", "--json")
    advised = report["packages"][0]["recommended"][tool].partition(" install ")[2]
    add_torch(tmp_path / "public", "2.9.1", "12.8")
    user = Installer(tool, tmp_path / "venv", serve(tmp_path / "public"))
    user.install("torch")
    start = "uv pip" if tool == "uv" else "pip"
    for words, version in (commands | {advised: "1.0+pt29cpu"}).items():
        for installed in tmp_path.glob("venv/lib/*/site-packages/demo*"):
            shutil.rmtree(installed)
        user.paste(f"{start} install {words}")
        backend = user.evaluate("import demo; print(getattr(demo, 'backend', ''))")
        assert user.version_of("demo") + backend == version, words


@pytest.fixture
def quirky(host):
    """Serves the old site with redirects, and with a status of its own for a missing path."""
    rules = SimpleNamespace(moves={}, pages={}, absent=404)

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            for start, target in (rules.moves | rules.pages).items():
                if self.path == start or (self.path.startswith(start) and start in rules.moves):
                    self.send_response(301)
                    self.send_header("Location", target + self.path.removeprefix(start))
                    return self.end_headers()
            return super().send_head()

        def send_error(self, *_):
            super().send_error(rules.absent)

        def log_message(self, *_):
            pass

    with running(partial(Handler, directory=host.www.parent)) as url:
        rules.url = f"{url}whl/"
        yield rules


def files_behind(site, page):
    """What the links of that page lead to within the site."""
    hrefs = (urlsplit(each.href).path for each in links_in((site / page).read_text()) if each.file)
    return [((site / page).parent / unquote(href)).is_file() for href in hrefs]


def test_an_index_below_a_page_with_a_style_sheet_is_found(index, host):
    style = '<link rel="stylesheet" href="theme.css">'
    write_page(host.www / "index.html", link("cu128/"), link("guide/"), old_wheel(host.www, "0.7"))
    write_page(host.www / "cu128/index.html", style, link("demo/"))
    write_page(host.www / "cu128/demo/index.html", old_wheel(host.www / "cu128/demo", "0.9"))
    write_page(host.www / "guide/index.html", style, link("../cu128/demo/"), link("more/"))
    write_page(host.www / "guide/more/index.html", style)
    site = index("--take-over", host.url, "--url", host.url)
    assert list(read_catalog(site).old.pages) == [
        "cu128/demo/index.html",
        "cu128/index.html",
        "index.html",
    ]


@pytest.mark.parametrize("source", ["address", "folder"])
def test_a_link_does_not_tell_a_folder_from_a_file(index, host, source):
    folder = "torch-2.9.0+cu128"
    write_page(host.www / folder / "index.html", old_wheel(host.www / folder, "0.9"))
    write_page(host.www / "cpu.html", old_wheel(host.www, "0.8"))
    (host.www / "SHA256SUMS").write_text("sums")
    write_page(host.www / "all.html", link(folder), link("SHA256SUMS"), link("cpu"))
    named = host.url + "all.html" if source == "address" else host.www / "all.html"
    site = index("--take-over", named, "--url", host.url)
    assert set(snapshot(host.www)) <= set(snapshot(site))


@pytest.mark.parametrize("is_moving", [False, True])
def test_a_file_whose_link_has_a_query_is_copied(index, host, is_moving):
    wheel = make_wheel(host.www, {}, version="0.9")
    write_page(host.www / "index.html", link(f"{wheel.name}?download=1", wheel))
    site = index("--take-over", host.url, "--url", host.away if is_moving else host.url)
    assert files_behind(site, "index.html") == [True]


def test_a_redirected_page_is_read_as_an_installer_reads_it(index, host, quirky):
    write_page(host.www / "index.html", link("latest/"), old_wheel(host.www, "0.7"))
    write_page(host.www / "v2/cu128/index.html", old_wheel(host.www / "v2/cu128", "0.9"))
    quirky.pages["/whl/latest/"] = "/whl/v2/cu128/"
    site = index("--take-over", quirky.url, "--url", quirky.url)
    assert files_behind(site, "latest/index.html") == [True]


@pytest.mark.parametrize("named", ["former", "present"])
def test_a_site_with_two_names_keeps_its_paths_and_files(index, host, quirky, named):
    """As on Pages, where OWNER.github.io leads on to a domain of one's own."""
    quirky.moves["/whl/"] = host.url
    links = [old_wheel(host.www / "cu128", v, f"{quirky.url}cu128/") for v in ("0.8", "0.9")]
    write_page(host.www / "cu128/index.html", *links, old_wheel(host.assets, "0.7", host.away))
    source = quirky.url if named == "former" else host.url
    site = index("--take-over", f"{source}cu128/", "--url", host.url)
    assert set(snapshot(host.www)) <= set(snapshot(site))
    assert listed(site / "cu128/index.html") == ["0.7", "0.8", "0.9"]


def test_a_bucket_that_forbids_what_it_lacks_can_be_left(index, old, quirky):
    quirky.absent = 403
    site = index("--take-over", quirky.url, "--url", old.away)
    assert listed(site / PAGE) == ["0.8*", "0.9+pt29cu128", "1.0", "3.0"]
    assert "gone-1.0.tar.gz, but lacks it" in index.text


def test_a_source_that_is_named_later_lies_beside_the_earlier_ones(index, host):
    flags, _ = by_backend(host)
    index(*flags[:-2])
    site = index("--take-over", f"{host.url}cu128")
    assert listed(site / "demo/index.html") == listed(site / "cu128/demo/index.html") == ["0.9"]


def test_two_sources_cannot_bring_other_bytes_to_one_path(cli, host, tmp_path):
    for folder in (host.www, host.assets):
        wheel = make_wheel(folder, {"demo/where.py": folder.name}, version="0.9")
        write_page(folder / "index.html", link(wheel.name, wheel))
    sources = ("--take-over", host.url, "--take-over", host.away)
    _, report = cli("index", "--output", tmp_path / "site", *sources, "--json")
    assert report.get("code") == "conflict"


def test_confirm_sees_a_cut_old_file_and_a_link_that_is_not_served(cli, index, old, tmp_path):
    words = ("--take-over", old.url, "--url", old.url)
    stale = shutil.copytree(index(*words), tmp_path / "stale")
    write_page(old.www / PAGE, old_wheel(old.assets, "0.9.1", old.away))
    site = index(*words)
    old.deploy(stale)
    assert cli("confirm", site, "--wait", "0")[0] == 1
    old.deploy(shutil.copytree(site, tmp_path / "fresh"))
    assert cli("confirm", site, "--wait", "0")[0] == 0
    next(old.www.glob("*/*.whl")).write_text("cut")
    assert cli("confirm", site, "--wait", "0")[0] == 1


@pytest.mark.parametrize(("layout", "is_said"), [("{label}", True), ("{cuda.label}", False)])
def test_a_template_that_only_looks_like_the_old_one_is_pointed_out(
    index, host, dist, layout, is_said
):
    flags, _ = by_backend(host)
    index(dist, *flags[2:], "--layout", layout)
    assert ("No new wheel joins" in index.text) == is_said


def test_a_copied_file_that_no_page_lists_is_pointed_out(index, old):
    make_wheel(old.www / "cu121/demo", {}, version="0.6")
    index("--take-over", old.www)
    assert f"No page links to cu121/demo/demo-0.6-{LINUX}.whl." in index.text
