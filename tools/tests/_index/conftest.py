import shutil
from urllib.parse import urlencode

import pytest


@pytest.fixture
def index(cli, tmp_path):
    """Run `wheelmill index`, which must succeed. Gives the folder, and keeps what it said."""

    def run(*words, output="site"):
        code, text = cli("index", *words, "--output", tmp_path / output)
        assert code == 0, text
        run.text = text
        return tmp_path / output

    return run


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def visit(browser, serve):
    """Serve a site, and open it with that choice in its address. `page.site` has no choice."""

    def open_page(site, choice=None, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.site = site if isinstance(site, str) else serve(site)
        page.goto(page.site + (f"#{urlencode(choice)}" if choice else ""))
        return page

    contexts, errors = [], []
    yield open_page
    for context in contexts:
        context.close()
    assert not errors
