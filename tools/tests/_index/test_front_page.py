"""The front page, in Chromium."""

import shutil

import pytest

from helpers.releases import SM80, SM90, record_as_tested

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
    assert page.is_visible("form") == has_script
    assert len(offered(page)) == (2 if has_script else 4)
    assert all(page.url in command for command in offered(page))
