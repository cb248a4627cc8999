"""The index `auto`: which copies it holds, and to whom each is offered."""

import shutil
import zipfile

import pytest

from helpers.releases import SM90
from helpers.sites import snapshot
from helpers.variants import (
    ARM,
    EVERY_GPU,
    copy_name,
    grouped_release,
    offers,
    sources,
    torch_wheel,
)
from helpers.verdicts import assert_sound
from helpers.wheelcraft import LIBRARY, make_wheel
from wheelmill._base.files import sha256_file
from wheelmill._index.catalog import read_catalog
from wheelmill._project.release_section import CATALOG_FILE
from wheelmill._release.simple import read_links
from wheelmill._wheel.evidence import Evidence, save_evidence

PLAIN, PURE = copy_name(), copy_name(tag="py3-none-any")
OUTRANKED = {PLAIN: "1.0+cu126", copy_name(version="1.0+auto-1"): "1.0+cu128"}


@pytest.fixture
def dist(wheels, tmp_path):
    wheels.make(tmp_path / "dist", "1.0", None)
    return grouped_release(wheels, tmp_path / "dist")


def yanked(site, serve):
    links = read_links(f"{serve(site)}auto/demo/", None)
    return {name for name, link in links.items() if link.is_yanked}


def test_groups_become_variants_and_the_all_gpu_wheel_the_plain_one(index, dist):
    site = index(dist)
    assert offers(site) == {
        "cu128.sm80": ("80_real 86_real", "12.0"),
        "cu128.sm90": ("90_real", "12.0"),
        "cu128.sm120": ("120_real", "12.8"),
    }
    made_from = sources(site)
    assert (made_from[PLAIN], made_from[PURE], len(made_from)) == ("1.0+cu128", "1.0", 5)
    for copy in read_catalog(site).auto:
        assert_sound(site / "auto/demo" / copy.file)
    with zipfile.ZipFile(site / "auto/demo" / copy_name("cu128.sm90")) as copy:
        assert copy.read(LIBRARY) == zipfile.ZipFile(dist / SM90).read(LIBRARY)


def test_the_copies_are_deterministic_and_change_no_other_index(index, dist):
    first, second = snapshot(index(dist)), snapshot(index(dist, output="second"))
    assert first == second == snapshot(index(dist))
    without = snapshot(index(dist, "--no-auto", output="without"))
    changed = {path for path in first if first[path] != without.get(path)}
    assert {path for path in changed if "auto/" not in path} == {"index.html", CATALOG_FILE}
    assert not any("auto/" in path for path in without)


@pytest.mark.parametrize(
    ("gpus", "flags", "offer"),
    [
        ("9.0a", (), ("90_real", "12.0")),
        ("10.0", (), ("100_real", "12.8")),
        ("10.0a", (), None),  # 100_real would reach 10.3
        ("8.6", (), ("86_real", "12.0")),
        ("9.0+PTX", (), ("90_real", "12.0")),
        ("9.0", ("--compress-mode=size", "-Xfatbin=-compress-all"), ("90_real", "12.4")),
    ],
)
def test_a_variant_is_offered_by_its_bytes_and_not_its_name(
    index, wheels, tmp_path, gpus, flags, offer
):
    wheels.make(tmp_path / "dist", "1.0+cu128.sm90", "9.0")
    wheels.make(tmp_path / "dist", "1.0+cu128.some", gpus, flags=flags)
    assert offers(index(tmp_path / "dist")).get("cu128.some") == offer
    assert ("does not offer" in index.text) == (offer is None)


def test_a_gpu_that_only_some_kernels_serve_is_not_offered(index, compiler, tmp_path):
    library = compiler.library(compiler.cuda("scale", "8.0;9.0"), compiler.cuda("shift", "9.0"))
    make_wheel(tmp_path / "dist", {LIBRARY: library}, version="1.0+cu128.some")
    assert offers(index(tmp_path / "dist")) == {"cu128.some": ("90_real", "12.0")}


def test_on_arm_no_variant_reaches_a_tegra_part(index, wheels, tmp_path):
    wheels.make(tmp_path / "dist", "1.0+cu128.sm80", "8.0;8.6")
    wheels.make(tmp_path / "dist", "1.0+cu128.sm80", "8.0;8.6", tag=ARM)
    assert offers(index(tmp_path / "dist")) == {
        "cu128.sm80": ("80_real 86_real", "12.0"),
        "cu128.sm80.aarch64": ("89_real", "12.0"),
    }


def test_an_all_gpu_wheel_is_a_variant_too_where_it_adds_a_gpu(index, wheels, tmp_path):
    compressed = ("--compress-mode=size", "-Xfatbin=-compress-all")
    wheels.make(tmp_path / "dist", "1.0+cu126", "9.0")
    wheels.make(tmp_path / "dist", "1.0+cu128", "9.0;12.0", flags=compressed)
    wheels.make(tmp_path / "dist", "1.0+cu129", "9.0", flags=compressed)
    site = index(tmp_path / "dist")
    assert sources(site) == {PLAIN: "1.0+cu126", copy_name("cu128_all"): "1.0+cu128"}


def test_with_no_all_gpu_wheel_pip_is_not_left_with_the_pure_one(index, dist):
    next(dist.glob("*+cu128-*")).unlink()
    assert {PLAIN, PURE}.isdisjoint(sources(index(dist)))
    assert "auto/ has no plain wheel" in index.text


def test_there_are_copies_only_once_an_installer_can_choose(index, wheels, tmp_path):
    for label, gpus in (("", None), ("+cu126", "9.0"), ("+cu128", "9.0")):
        wheels.make(tmp_path / "first", f"0.8{label}", gpus)
    assert not (index(tmp_path / "first") / "auto").exists()
    index(wheels.make(tmp_path / "groups", "0.9+cu128.sm90", "9.0").parent)
    site = index(wheels.make(tmp_path / "later", "1.0+cu128", "9.0").parent)
    assert sorted(sources(site).values()) == ["0.9+cu128.sm90", "1.0+cu128"]


def test_a_better_plain_wheel_outranks_the_first_under_a_new_name(index, wheels, tmp_path):
    wheels.make(tmp_path / "first", "1.0+cu126.sm90", "9.0")
    first = snapshot(index(wheels.make(tmp_path / "first", "1.0+cu126", "9.0").parent))
    site = index(wheels.make(tmp_path / "later", "1.0+cu128", EVERY_GPU).parent)
    assert sources(site).items() > OUTRANKED.items()
    assert snapshot(site)[f"auto/demo/{PLAIN}"] == first[f"auto/demo/{PLAIN}"]


def test_sites_that_gave_one_name_to_two_copies_still_merge(index, wheels, tmp_path):
    shutil.copytree(wheels.make(tmp_path / "a", "1.0+cu126.sm90", "9.0").parent, tmp_path / "b")
    served = index(wheels.make(tmp_path / "a", "1.0+cu126", "9.0").parent, output="served")
    later = wheels.make(tmp_path / "b", "1.0+cu128", EVERY_GPU).parent
    index(later)
    site = index(later, "--previous", served)
    assert sources(site).items() > OUTRANKED.items()
    assert sha256_file(site / "auto/demo" / PLAIN) == sha256_file(served / "auto/demo" / PLAIN)


def test_what_no_installer_can_choose_by_stays_in_the_version(index, compiler, tmp_path):
    for torch, cuda in (("2.9", 12), ("2.10", 12), ("2.10", 13)):
        library = compiler.library(compiler.cuda("scale", "9.0"), needs=(f"libcudart.so.{cuda}",))
        version, requires = f"1.0+cu{cuda}0.sm90.torch{torch}", [f"torch=={torch}.0"]
        make_wheel(tmp_path / "dist", {LIBRARY: library}, version=version, requires=requires)
    site = index(tmp_path / "dist")
    assert offers(site, "1.0+auto.cu12.torch2.9") == {"cu120.sm90": ("90_real", "12.0")}
    assert offers(site, "1.0+auto.cu12.torch2.10") == {"cu120.sm90": ("90_real", "12.0")}
    assert offers(site, "1.0+auto.cu13.torch2.10") == {"cu130.sm90": ("90_real", "13.0")}


def test_uv_is_not_left_to_choose_between_builds_of_torch(index, compiler, tmp_path):
    for cuda, torch in (("cu128", "2.17.0"), ("cu130", "2.17.0"), ("cu130", "2.17.0.dev20261220")):
        torch_wheel(compiler, tmp_path / "dist", f"{cuda}.sm90", "9.0", torch)
    site = index(tmp_path / "dist")
    assert list(offers(site, "1.0+auto.cu12.torch2.17")) == ["cu128.sm90"]
    assert list(offers(site, "1.0+auto.cu13.torch2.17")) == ["cu130.sm90"]
    assert list(offers(site, "1.0+auto.cu13.torch2.17.dev20261220")) == ["cu130.sm90"]


def test_a_nightly_keeps_its_commit(index, wheels, tmp_path):
    wheels.make(tmp_path / "dist", "1.1.dev5+cu128.sm90.g0123abc", "9.0")
    assert list(offers(index(tmp_path / "dist"), "1.1.dev5+auto.g0123abc")) == ["cu128.sm90"]


def test_a_yank_reaches_the_copies(index, dist, serve):
    index(dist)
    site = index("--yank", "1.0+cu128.sm90")
    assert yanked(site, serve) == {copy_name("cu128.sm90")}
    assert "cu128.sm90" not in offers(site)
    index("--unyank", "1.0", "--yank", "1.0+cu128")
    assert (yanked(site, serve), len(offers(site))) == (set(), 3)
    assert yanked(index("--yank", "1.0+cu128"), serve) == {PLAIN, PURE}
    assert len(yanked(index("--yank", "1.0"), serve)) == 5
    index("--unyank", "1.0")
    assert len(yanked(index("--yank", "1.0+auto"), serve)) == 5
    assert "data-yanked" not in (site / "cu128/demo/index.html").read_text()


def test_a_yank_on_a_site_without_copies_reaches_them_in_a_merge(index, dist, serve):
    other = index(dist, "--no-auto", "--yank", "1.0+cu128.sm90", output="other")
    index(dist)
    assert yanked(index("--previous", other), serve) == {copy_name("cu128.sm90")}


def test_a_rebuild_restores_the_copies(index, dist, serve):
    index(dist)
    before = snapshot(site := index("--yank", "1.0+cu128"))
    (site / CATALOG_FILE).unlink()
    assert snapshot(index("--rebuild", "--previous", serve(site), output="new")) == before


def test_a_wheel_that_failed_has_no_copy(index, dist, tmp_path):
    shutil.copy(index(dist, output="earlier") / "auto/demo" / copy_name("cu128.sm90"), dist)
    save_evidence(dist, Evidence(SM90, sha256_file(dist / SM90), "inspected", "failed"))
    assert "1.0+cu128.sm90" not in sources(index(dist)).values()
    assert f"it is a copy of {SM90}" in index.text


def test_other_peoples_variants_and_our_own_version_are_not_listed(cli, index, dist, tmp_path):
    shutil.copy(dist / SM90, dist / SM90.replace(".whl", "-theirs.whl"))
    assert len(read_catalog(index(dist)).wheels) == 5
    assert "it is a wheel variant already" in index.text
    make_wheel(dist, {}, version="1.0+auto")
    code, text = cli("index", dist, "--output", tmp_path / "site")
    assert (code, "kept for the copies" in text) == (2, True)


def test_copies_are_linked_once_they_are_uploaded(index, dist, serve, tmp_path):
    url = serve(elsewhere := shutil.copytree(dist, tmp_path / "elsewhere"))
    site = index(dist, "--files-url", url, "--auto-files", tmp_path / "copies")
    assert (sources(site), "Upload the files in" in index.text) == ({}, True)
    shutil.copytree(tmp_path / "copies", elsewhere, dirs_exist_ok=True)
    copies = read_catalog(index(dist, "--files-url", url)).auto
    assert len(copies) == 5
    assert all(copy.url.startswith(url) and copy.metadata_sha256 for copy in copies)
    assert len(offers(site)) == 3
    assert not list(site.rglob("*.whl"))


@pytest.mark.parametrize(
    ("gpus", "by_uv"),
    [("9.0", copy_name("cu128.sm90")), ("7.5", PLAIN), ("8.0,9.0", None), ("7.0", None)],
)
def test_doctor_advises_the_one_command_only_where_it_serves(cli, index, dist, gpus, by_uv):
    words = ("doctor", "--index", index(dist), "--gpus", gpus, "--driver", "570")
    auto = cli(*words, "--json")[1]["packages"][0]["auto"] or {}
    assert auto.get("uv", {}).get("wheels") == (by_uv and [by_uv])
    assert auto.get("pip", {}).get("wheels") == (None if gpus == "7.0" else [PLAIN])
    assert ("wheel-variants" in cli(*words)[1]) == bool(by_uv)
