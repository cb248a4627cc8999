"""What real pip and uv make of the pages and of the printed commands."""

import zipfile

import pytest

from helpers.releases import SM90
from helpers.servers import Installer

pytestmark = [pytest.mark.integration, pytest.mark.parametrize("tool", ["pip", "uv"])]


def empty_wheel(folder, name, version):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for file, text in {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"{name}-{version}.dist-info/{file}", text)


def test_commands_pin_the_variant_resolve_the_rest_and_keep_torch(
    cli, wheels, serve, tmp_path, tool
):
    for name, version in (("torch", "2.9.0"), ("torch", "2.99.0"), ("helper", "1"), ("demo", "9")):
        empty_wheel(tmp_path / "public", name, version)
    cli("index", tmp_path / "public", "--output", tmp_path / "default")
    dist = wheels.release(tmp_path / "dist", "1.0", requires=["torch>=2.9", "helper"])
    cli("index", dist, "--output", site := tmp_path / "a site")
    user = Installer(tool, tmp_path / "venv", f"{serve(tmp_path / 'default')}pure/")
    user.install("torch==2.9.0")
    for index, gpus, offer, version in (
        (serve(site), "9.0", "smallest", "1.0+cu128.sm90"),
        (site, "9.0", "recommended", "1.0+cu128"),
        (site, "8.0", "smallest", "1.0+cu128.sm80"),
        (serve(site), "none", "recommended", "1.0"),
    ):
        _, report = cli("doctor", "--index", index, "--gpus", gpus, "--json")
        user.paste(report["packages"][0][offer][tool])
        assert user.version_of("demo") == version
    assert (user.version_of("torch"), user.version_of("helper")) == ("2.9.0", "1")
    assert any(
        path.endswith("sm90-py3-none-manylinux_2_28_x86_64.whl.metadata") for path in serve.requests
    )


def test_a_yanked_release_is_passed_over_unless_pinned(cli, wheels, tmp_path, tool):
    for version in ("1.0", "1.1"):
        cli("index", wheels.release(tmp_path / version, version), "--output", tmp_path / "site")
    cli("index", "--output", tmp_path / "site", "--yank", "1.1", "--reason", "Wrong sums")
    user = Installer(tool, tmp_path / "venv", (tmp_path / "site/cu128-sm90").as_uri())
    user.install("demo")
    assert user.version_of("demo") == "1.0+cu128.sm90"
    assert "Wrong sums" in user.install("demo==1.1+cu128.sm90")


def test_a_swapped_file_is_refused(cli, wheels, serve, tmp_path, tool):
    cli("index", wheels.release(tmp_path / "dist", "1.0"), "--output", site := tmp_path / "site")
    wheels.make(site / "cu128-sm90/demo", "1.0+cu128.sm90", "8.0")
    assert (site / "cu128-sm90/demo" / SM90).exists()
    user = Installer(tool, tmp_path / "venv", f"{serve(site)}cu128-sm90/")
    assert "hash" in user.install("demo", expect=1).lower()
