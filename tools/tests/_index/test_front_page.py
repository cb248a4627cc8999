"""The front page, in Chromium."""

import shutil

import pytest

from helpers.releases import SM80, SM90, record_as_tested
from helpers.sites import spelled
from helpers.variants import torch_wheel
from helpers.wheelcraft import LIBRARY

pytestmark = pytest.mark.integration
MARKUP = """<img src=x onerror="document.title='ran'"></script>'"""
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def visit(browser, cli, wheels, serve, tmp_path):
    dist = wheels.release(tmp_path / "dist", "1.0", summary=MARKUP, requires=["torch>=2.9"])
    record_as_tested(dist / SM80)
    record_as_tested(dist / SM90, ("inspected", "imported", "gpu"))

    def open_page(*, knows_address=False, **options):
        url = serve(tmp_path / "site")
        cli("index", dist, "--output", tmp_path / "site", *["--url", url] * knows_address)
        page = browser.new_context(**options).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return page

    errors = []
    yield open_page
    assert not errors


def offered(page):
    return page.locator("article:visible [data-tool=pip] code").all_inner_texts()


def test_the_chooser_agrees_with_doctor(visit, cli):
    page = visit()
    for gpu in ("8.0", "8.9", "9.0", "12.0", ""):
        page.select_option("[name=gpu]", gpu)
        _, report = cli("doctor", "--index", page.url, "--gpus", gpu or "none", "--json")
        offers = (report["packages"][0][role]["pip"] for role in ("recommended", "smallest"))
        assert set(offered(page)) == set(offers)
    page.select_option("[name=gpu]", "7.5")
    assert page.inner_text("#verdict") == "No wheel has code for this GPU and platform."
    assert "py3-none-any" in offered(page)[0]


def test_a_row_leads_to_a_command_that_can_be_copied(visit):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    site = page.url
    page.click("tbody >> text=cu128-sm90")
    page.wait_for_selector("text=Picked from the table")
    page.click("article:visible [data-tool=uv] button")
    page.wait_for_selector("text=Copied")
    expected = f'uv pip install "demo==1.0+cu128.sm90" --index {site}cu128-sm90/'
    assert page.evaluate("navigator.clipboard.readText()") == expected


def test_the_grid_tells_how_far_each_wheel_was_tested(visit):
    page = visit()
    rows = {row.split()[0]: row for row in page.locator("tbody tr").all_inner_texts()}
    assert rows["cu128-sm90"].endswith("Run on a GPU")
    assert rows["cu128-sm80"].endswith("Imported")
    assert rows["cu128"].endswith("No record")
    assert all(word in rows["cu128"] for word in ("PTX", "525", "kB"))


def test_no_width_hides_a_column_or_splits_a_short_word(visit):
    page = visit()
    line = page.locator("article:visible [data-tool=pip] span", has_text="pip").first
    for width in (320, 600, 800, 1000, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        for cell in page.locator("td.tested").all():
            assert cell.evaluate("cell => cell.getBoundingClientRect().right") <= width
        flag = page.locator("article:visible span", has_text="--extra-index-url").first
        assert flag.bounding_box()["height"] == line.bounding_box()["height"]


def test_a_command_that_is_selected_by_hand_stays_one_line(visit):
    page = visit(viewport=PHONE, permissions=["clipboard-read", "clipboard-write"])
    page.click("article.first [data-tool=pip] code")
    page.keyboard.press("Control+C")
    expected = f'pip install "demo==1.0+cu128" --extra-index-url {page.url}cu128/'
    assert page.evaluate("navigator.clipboard.readText()") == expected


@pytest.mark.parametrize("has_script", [True, False])
def test_it_is_one_page_that_fits_a_phone(visit, serve, has_script):
    page = visit(knows_address=True, viewport=PHONE, java_script_enabled=has_script)
    assert serve.requests == ["/"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.inner_text("header p") == MARKUP
    assert page.title() == "Install demo"
    assert page.is_visible("#chooser") == has_script
    assert page.is_visible(".auto")
    assert len(offered(page)) == (2 if has_script else 4)
    assert all(page.url in command for command in offered(page))


@pytest.fixture
def farm(visit, compiler, tmp_path):
    """Beside `demo`, a package with wheels for each torch and Python."""
    for torch, python in (
        ("2.10.0", "cp312-cp312"),
        ("2.10.0", "cp314-cp314"),
        ("2.11.0", "cp314-cp314"),
        ("2.11.0", "cp314-cp314t"),
        ("2.17.0.dev20261220", "cp314-cp314"),
    ):
        for label, gpus in (("cu128", "8.0;9.0"), ("cu128.sm90", "9.0")):
            torch_wheel(compiler, tmp_path / "dist", label, gpus, torch, python, name="ops")
    torch_wheel(compiler, tmp_path / "dist", "cu130", "9.0", "2.11.0", "cp314-cp314", name="ops")
    return visit


def test_a_farm_leads_with_the_command_for_the_package_torch_and_python(farm):
    page = farm(viewport=PHONE)
    first = page.locator(".command:visible code").first
    assert first.inner_text().startswith('uv pip install "demo==1.0+auto" ')
    assert not page.is_visible("[name=torch]")

    page.click("nav >> text=ops")
    page.wait_for_selector("[name=torch]")
    assert '"ops==1.0+auto.cu13.torch2.11"' in first.inner_text(), "the latest release on PyPI"
    page.select_option("[name=torch]", "2.10.0")
    page.select_option("[name=python]", "3.12")
    assert first.inner_text() == (
        f'uv pip install "ops==1.0+auto.cu12.torch2.10" --index {page.url.split("#")[0]}auto/ '
        "--preview-features wheel-variants"
    )
    rows = page.locator("tbody tr:visible").all_inner_texts()
    assert [row.split()[0] for row in rows] == ["cu128-torch2.10", "cu128-sm90-torch2.10"]
    assert all("cp312" in row for row in rows)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    page.select_option("[name=python]", "3.14t")
    assert not page.locator(".command:visible").count()
    assert "torch 2.10.0 with Python 3.14t" in page.inner_text("#verdict")

    page.select_option("[name=torch]", "2.11.0")
    page.select_option("[name=cuda]", "12.8")
    note = page.inner_text(".auto:visible")
    assert "PyPI has no torch 2.11.0 for CUDA 12" in note
    assert note.endswith("/cu128.")
    assert all("cp314t" in row for row in page.locator("tbody tr:visible").all_inner_texts())
    assert "cp314t" in page.locator("article.first:visible").get_attribute("id")


def test_patch_releases_the_cpu_wheel_and_find_links_pages(
    browser, index, compiler, serve, tmp_path
):
    dist, files = tmp_path / "dist", {LIBRARY: compiler.library(compiler.cuda("scale", "9.0"))}
    spelled(dist, "1.0+pt29cu128", "12.8", ["2.9.0", "2.9.1"], files=files)
    spelled(dist, "1.0+pt29cpu", "cpu", ["2.9.1"])
    spelled(dist, "1.0+pt210cu128", "12.8", ["2.10.0"], files=files, requires=["torch==2.10.*"])
    url = serve(index(dist, "--find-links", "torch-{torch}+{cuda.label}.html"))
    (page := browser.new_page()).goto(url)
    assert page.locator("[name=torch] option").all_inner_texts() == ["2.10.*", "2.9.1", "2.9.0"]
    page.select_option("[name=torch]", "2.9.1")
    assert page.locator("tbody tr:visible").count() == 2
    for gpu, label in (("9.0", "cu128"), ("", "cpu"), ("7.5", "cpu")):
        page.select_option("[name=gpu]", gpu)
        pin, links = f'"demo==1.0+pt29{label}"', f"{url}torch-2.9.1%2B{label}.html"
        assert offered(page) == [f"pip install {pin} --find-links {links}"]
        assert bool(page.inner_text("#verdict")) == (gpu == "7.5")
