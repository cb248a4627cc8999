"""A project's own labels, folders and find-links pages."""

import json
import shutil

import pytest

from helpers.indexes import add_torch
from helpers.pages import blocks_of
from helpers.projects import REPOSITORY
from helpers.releases import record_as_tested
from helpers.servers import Installer
from helpers.sites import MAC, listed, snapshot, spelled
from helpers.variants import offers, sources
from helpers.wheelcraft import LIBRARY, make_wheel
from wheelmill._base.files import sha256_file
from wheelmill._project.release_section import CATALOG_FILE
from wheelmill._wheel.evidence import Evidence, save_evidence

BY_TORCH = "torch-{torch}+{cuda.label}.html"


@pytest.fixture
def dist(tmp_path):
    dist = tmp_path / "dist"
    spelled(dist, "1.0+pt29cu128", "12.8", ["2.9.0", "2.9.1"])
    spelled(dist, "1.0+pt29cu128.sm90", "12.8", ["2.9.0", "2.9.1"], "sm90")
    spelled(dist, "1.0+pt29cpu", "cpu", ["2.9.0", "2.9.1"])
    spelled(dist, "1.0+pt210cu130", "13.0", ["2.10.0"])
    make_wheel(dist, {}, tag="py3-none-any")
    return dist


def schema(site):
    return json.loads((site / CATALOG_FILE).read_text("utf-8"))["schema"]


def test_a_page_has_the_wheels_of_its_torch_and_cuda_and_no_others(index, dist):
    site = index(dist, "--find-links", BY_TORCH, "--no-auto")
    assert {page.name: listed(page) for page in site.glob("torch-*")} == {
        **{f"torch-2.9.{patch}+cu128.html": ["1.0+pt29cu128"] for patch in (0, 1)},
        **{f"torch-2.9.{patch}+cu128-sm90.html": ["1.0+pt29cu128.sm90"] for patch in (0, 1)},
        **{f"torch-2.9.{patch}+cpu.html": ["1.0+pt29cpu"] for patch in (0, 1)},
        "torch-2.10.0+cu130.html": ["1.0+pt210cu130"],
    }
    assert len(list(site.rglob("*.whl"))) == 5
    assert "must pin" not in index.text


def test_a_wheel_that_lacks_an_axis_keeps_a_folder_of_its_own(index, dist):
    make_wheel(dist, {}, version="1.0+rocm6.4")
    make_wheel(dist, {}, tag=MAC)
    site = index(dist, "--layout", "whl/{cuda.label}", "--no-auto")
    assert {p.parent.parent.name: listed(p) for p in site.glob("whl/*/demo/index.html")} == {
        "cu128": ["1.0+pt29cu128"],
        "cu128-sm90": ["1.0+pt29cu128.sm90"],
        "cu130": ["1.0+pt210cu130"],
        "cpu": ["1.0", "1.0+pt29cpu"],
        "pure": ["1.0"],
        "rocm6.4": ["1.0+rocm6.4"],
    }


def test_another_tools_wheel_is_placed_by_its_torch_and_never_by_a_guess(index, dist):
    make_wheel(dist, {}, tag=MAC)
    make_wheel(dist, {}, version="1.0+pt210cpu", tag=MAC)
    make_wheel(dist, {}, tag="py3-none-win_amd64", requires=["torch==2.9.*"])
    site = index(dist, "--find-links", BY_TORCH)
    assert listed(site / "torch-2.10.0+cpu.html") == ["1.0+pt210cpu"]
    assert listed(site / "torch-2.9.1+cpu.html") == ["1.0", "1.0+pt29cpu"]
    assert f"No find-links page lists demo-1.0-{MAC}.whl" in index.text


def test_a_wheel_for_many_torches_joins_the_page_of_each_also_later(index, dist, tmp_path):
    wide = spelled(tmp_path / "wide", "2.0+cu130", "13.0", name="wide", requires=["torch>=2.9.1"])
    tested = Evidence(wide.name, sha256_file(wide), "imported", "passed", {"torch": "2.11.0+cpu"})
    save_evidence(wide.parent, tested)
    site = index(wide.parent, "--find-links", BY_TORCH)
    assert [page.name for page in site.glob("torch-*")] == ["torch-2.11.0+cu130.html"]
    index(dist)
    pages = {page.name for page in site.glob("torch-*") if "2.0+cu130" in listed(page)}
    assert pages == {f"torch-{torch}+cu130.html" for torch in ("2.9.1", "2.10.0", "2.11.0")}


def test_cuda_versions_share_a_place_only_where_users_pin(cli, index, dist, tmp_path):
    code, report = cli("index", dist, "--output", tmp_path / "no", "--layout", "{torch}", "--json")
    assert (code, report["code"], (tmp_path / "no").exists()) == (2, "conflict", False)
    site = index(dist, "--find-links", "index.html", "--no-auto")
    assert len(listed(site / "index.html")) == 5
    assert "users must pin" in index.text
    assert 'id="machine"' in (site / "wheelmill.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("flag", "template", "code"),
    [
        ("--layout", "../{label}", "bad-value"),
        ("--layout", "/srv/{label}", "bad-value"),
        ("--layout", "{label}.html", "bad-value"),
        ("--layout", "auto/{label}", "conflict"),
        ("--layout", "{gpu}", "unknown-name"),
        ("--find-links", "a\\..\\b.html", "bad-value"),
        ("--find-links", "wheelmill.html", "conflict"),
        ("--find-links", "wheelmill-index.json", "conflict"),
    ],
)
def test_a_template_stays_in_the_site_and_off_its_files(cli, dist, tmp_path, flag, template, code):
    _, report = cli("index", dist, "--output", tmp_path / "site", flag, template, "--json")
    assert (report["code"], (tmp_path / "site").exists()) == (code, False)


def test_a_page_that_somebody_else_wrote_is_not_replaced(cli, index, dist):
    (theirs := index(dist) / "links.html").write_text("Ours")
    _, report = cli("index", "--output", theirs.parent, "--find-links", "links.html", "--json")
    assert (report["code"], theirs.read_text("utf-8")) == ("would-overwrite", "Ours")


def test_no_address_moves_when_the_template_changes_or_is_left_out(index, dist, tmp_path):
    first = snapshot(site := index(dist, "--layout", "a/{label}", "--find-links", BY_TORCH))
    assert snapshot(index(dist)) == first
    assert "no new release" not in index.text
    later = spelled(tmp_path / "later", "1.1+pt29cpu", "cpu", ["2.9.0"]).parent
    index(later, "--layout", "b/{label}", "--find-links", "{cuda.label}/")
    assert "no new release" in index.text
    index("--yank", "1.0")
    assert set(first) < set(snapshot(site))
    assert listed(site / "a/pt29cpu/demo/index.html") == ["1.0+pt29cpu*"]
    assert listed(site / "torch-2.9.0+cpu.html") == ["1.0+pt29cpu*"]
    assert listed(site / "b/pt29cpu/demo/index.html") == ["1.0+pt29cpu*", "1.1+pt29cpu"]
    assert len(list(site.rglob("*+pt29cpu*.whl"))) == 2


def test_a_wheel_that_joins_a_yanked_version_is_pointed_out(index, dist, tmp_path):
    index(dist, "--yank", "1.0")
    index(dist)
    assert "are yanked" not in index.text
    index(spelled(tmp_path / "added", "1.0+pt210cpu", "cpu", ["2.10.0"]).parent)
    assert "yank demo==1.0 again" in index.text


def test_the_schema_rises_only_with_what_an_older_reader_would_drop(index, dist, tmp_path):
    plain = make_wheel(tmp_path / "plain", {}, version="1.0+cu128").parent
    assert schema(index(plain)) == 1
    assert schema(index(plain, "--find-links", "all.html")) == 2
    assert schema(index(dist, output="spelled")) == 2


@pytest.mark.parametrize("layout", ["whl/{torch.series}/{cuda.label}", "."])
def test_a_rebuild_and_confirm_follow_the_layout(cli, index, dist, serve, tmp_path, layout):
    url = serve(tmp_path / "site")
    index(dist, "--layout", layout, "--find-links", BY_TORCH, "--url", url)
    before = snapshot(site := index("--yank", "1.0+pt29cpu"))
    assert cli("confirm", site, "--wait", "0")[0] == 0
    (site / CATALOG_FILE).unlink()
    assert snapshot(new := index("--rebuild", "--previous", url, output="new")) == before
    assert snapshot(index("--rebuild")) == before
    (site / "torch-2.9.1+cpu.html").unlink()
    assert cli("confirm", new, "--wait", "0")[0] == 1


def test_a_wheel_whose_name_and_metadata_differ_is_left_out(index, dist):
    wheel = make_wheel(dist, {}, version="2.0")
    wheel.rename(dist / wheel.name.replace("2.0", "2.0+cu128"))
    assert not list(index(dist).rglob("demo-2.0*"))
    assert "its name and its METADATA differ" in index.text


@pytest.fixture
def compiled(compiler, tmp_path):
    """A release with GPU code, and a label that only its records explain."""
    folder = tmp_path / "compiled"
    for label, gpus, group in (("x128", "8.0;9.0", "all"), ("x128.hopper", "9.0", "hopper")):
        files = {LIBRARY: compiler.library(compiler.cuda("scale", gpus))}
        record_as_tested(spelled(folder, f"1.0+{label}", "12.8", group=group, files=files))
    spelled(folder, "1.0+host", "cpu")
    make_wheel(folder, {}, version="1.0+rocm6.4")
    make_wheel(folder, {}, tag="py3-none-any")
    return folder


def advice(cli, site, gpus):
    machine = ("--gpus", gpus, "--driver", "580", "--platform", "linux-x86_64")
    code, report = cli("doctor", "--index", site, *machine, "--json")
    return code, report["packages"][0]["recommended"]


def test_auto_reads_a_label_through_the_record(index, compiled):
    site = index(compiled)
    assert list(offers(site)) == ["cu128.hopper"]
    assert sorted(sources(site).values()) == ["1.0", "1.0+x128", "1.0+x128.hopper"]


def test_the_cpu_wheel_is_for_machines_with_no_gpu(cli, index, compiled, serve, tmp_path):
    url = serve(index(compiled, "--layout", "whl/{cuda.label}"))
    code, offer = advice(cli, url, "none")
    assert (code, offer["holds"]) == (0, "for the CPU")
    assert offer["pip"] == f'pip install "demo==1.0+host" --extra-index-url {url}whl/cpu/'
    assert advice(cli, url, "9.0")[1]["variant"] == "x128"
    assert advice(cli, url, "7.5")[0] == 1

    (tmp_path / "alone").mkdir()
    wheel = shutil.copy(next(compiled.glob("*host*")), tmp_path / "alone")
    assert advice(cli, index(tmp_path / "alone", output="only"), "9.0")[0] == 1
    assert "leaves the GPU unused" in cli("doctor", wheel, "--gpus", "9.0")[1]


def test_a_cuda_wheel_with_no_kernels_is_preferred_on_a_gpu(cli, index, tmp_path):
    for cuda, label in (("12.8", "cu12"), ("cpu", "cpu")):
        spelled(tmp_path / "dist", f"1.0+{label}", cuda)
    site = index(tmp_path / "dist")
    assert [advice(cli, site, gpus)[1]["variant"] for gpus in ("9.0", "none")] == ["cu12", "cpu"]


@pytest.mark.integration
@pytest.mark.parametrize("is_flat", [False, True])
def test_the_guide_s_uv_project_gets_its_wheel(index, serve, tmp_path, is_flat):
    for cuda, label in (("12.8", "pt210cu128"), ("13.0", "pt210cu130")):
        spelled(tmp_path / "dist", f"0.2.0+{label}", cuda, ["2.10.0"], name="tile_attn")
    site = index(tmp_path / "dist", "--layout", "{cuda.label}", "--find-links", BY_TORCH)
    guide = blocks_of(REPOSITORY / "docs/guides/installing.md")
    text, flat = (block.text for block in guide if block.language == "toml")
    if is_flat:
        text = text[: text.index("[[tool")] + flat + text[text.index("[tool.uv.sources") :]
    (app := tmp_path / "app").mkdir()
    (app / "pyproject.toml").write_text(text.replace("SITE/", serve(site)))
    add_torch(tmp_path / "public", "2.10.0", "12.8")
    user = Installer("uv", app / ".venv", serve(tmp_path / "public"))
    user.paste(f"uv sync --project {app}")
    assert user.version_of("tile-attn") == "0.2.0+pt210cu128"
