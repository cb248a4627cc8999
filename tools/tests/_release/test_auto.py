"""A release fills the index `auto` too."""

import shutil

import pytest

from helpers.servers import Installer
from helpers.variants import copy_name, offers, sources
from wheelmill._index.catalog import read_catalog


@pytest.mark.parametrize("is_on", [True, False])
def test_the_copies_lie_beside_the_pages(project, publish, is_on):
    project.prepare(f"{{index: {{auto: {str(is_on).lower()}}}}}")
    assert publish("--upload")[0] == 0
    site = project.folder / "site"
    assert {path.name for path in site.glob("auto/demo/*.whl")} == set(sources(site))
    assert len(sources(site)) == 4 * is_on


@pytest.mark.integration
def test_the_copies_are_uploaded_linked_and_restored(
    project, github, publish, serve, tmp_path, monkeypatch
):
    github.pages_url, site = serve(deployed := tmp_path / "deployed"), project.folder / "site"
    for version in ("1.0", "1.1", "1.2"):
        project.prepare("{github: public, index: {url: pages, files: github}}", version)
        github.refs |= dict.fromkeys((f"tags/v{version}", project.commit), project.commit)
        code, text = publish("--upload")
        assert code == 0, text
        if version != "1.1":  # whose site is never deployed
            shutil.copytree(site, deployed, dirs_exist_ok=True)
        shutil.rmtree(site)
    assert publish("--upload")[0] == 0, "a second run makes the same bytes"
    assert not list(deployed.rglob("*.whl"))
    assert len(read_catalog(deployed).auto) == 12
    assert list(offers(deployed, "1.1+auto")) == ["cu128.sm80", "cu128.sm90"]
    assert f"{copy_name('cu128.sm90')}.metadata" in github.files("v1.0")

    monkeypatch.setenv("NV_VARIANT_PROVIDER_FORCE_SM_ARCH", "9.0")
    monkeypatch.setenv("NV_VARIANT_PROVIDER_FORCE_CUDA_DRIVER_VERSION", "12.8")
    uv = Installer("uv", tmp_path / "venv", f"{github.pages_url}auto/")
    uv.install("demo", "--preview-features", "wheel-variants")
    (installed,) = (tmp_path / "venv").glob("lib/*/site-packages/demo-1.2+auto.*/variant.json")
    assert "cu128.sm90" in installed.read_text()
