"""The Triton-only sample, from its first file to an index."""

import hashlib
import json
import shutil
import zipfile

import pytest

from helpers.projects import commit_all, replace_in, wheelmill, wheelmill_json
from wheelmill._wheel.pack import repack

pytestmark = pytest.mark.integration
KERNELS = "sprout/_precompiled_kernels"


def wheel_of(project, label):
    return next(project.glob(f"dist/sprout-1.0.0+{label}-*.whl"))


def members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if KERNELS in name}


@pytest.fixture(scope="module")
def project(sample_project):
    folder = sample_project("sprout")
    wheelmill(folder, "triton", "src/sprout")
    wheelmill(folder, "lock")
    commit_all(folder)
    wheelmill(folder, "build")
    return folder


def test_each_group_gets_its_own_cubins_and_no_toolkit_is_pinned(project):
    assert "cuda-nvcc" not in (project / "wheelmill.lock").read_text()
    whole = members(wheel_of(project, "cu128"))
    for group, gone in (("sm80", "sm_90a"), ("sm90", "sm_80")):
        kept = {name: content for name, content in whole.items() if f"/{gone}/" not in name}
        assert members(wheel_of(project, f"cu128.{group}")) == kept != whole
    shown = wheelmill_json(project, "inspect", wheel_of(project, "cu128.sm80"))
    assert {(row["kernel"], row["arch"], row["launches"]) for row in shown["triton"]} == {
        ("sprout.plain:scale_add_kernel", "sm_80", 8),
        ("sprout.tuned:matmul_kernel", "sm_80", 2),
    }
    assert {row["gpu"] for row in shown["gpus"] if row["support"] == "native"} == {
        "8.0",
        "8.6",
        "8.9",
    }


def test_a_clean_build_elsewhere_has_the_same_bytes(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy", ignore=shutil.ignore_patterns("dist"))
    wheelmill(copy, "build", "--clean", "--variant", "sm90")
    assert wheel_of(copy, "cu128.sm90").read_bytes() == wheel_of(project, "cu128.sm90").read_bytes()


def test_it_is_tested_sliced_and_indexed(project, tmp_path):
    wheelmill(project, "test", "--variant", "sm90")
    cut = wheelmill_json(tmp_path, "slice", wheel_of(project, "cu128"), "--gpus", "9.0")
    assert members(tmp_path / cut["path"]) == members(wheel_of(project, "cu128.sm90"))
    wheelmill(project, "index", "dist", "--output", site := tmp_path / "site")
    assert any(site.glob("cu128-sm90/sprout/*.whl")) and any(site.glob("auto/sprout/*sm90.whl"))


def test_the_gate_holds_them_to_the_gpus_and_the_driver(project):
    sm90 = wheel_of(project, "cu128.sm90")
    said = wheelmill(project.parent, "verify", sm90, "--gpus", "8.0;9.0", expect=1).stdout
    assert "scale_add_kernel has no cubin that runs on 8.0" in " ".join(said.split())
    said = wheelmill(project.parent, "verify", sm90, "--driver", "470", expect=1).stdout
    assert "scale_add_kernel needs driver 525" in " ".join(said.split())


@pytest.mark.parametrize(
    "complaint", ["is missing", "has another hash", "is for sm_80", "has changed since"]
)
def test_the_gate_finds_what_is_not_as_listed(project, tmp_path, complaint):
    whole = wheel_of(project, "cu128")
    held, manifest = members(whole), f"{KERNELS}/sm_90a/triton-kernels.json"
    listed = json.loads(held[manifest])
    cubin = listed["kernels"]["sprout.plain:scale_add_kernel"]["cubins"][0]
    name = f"{KERNELS}/sm_90a/{cubin['file']}"
    (other := tmp_path / "other").write_bytes(next(held[n] for n in held if "sm_80/scale" in n))
    cubin["sha256"] = hashlib.sha256(other.read_bytes()).hexdigest()
    (vouching := tmp_path / "vouching").write_text(json.dumps(listed))
    (edited := tmp_path / "edited").write_text("pass\n")
    changes = {
        "is missing": {name: None},
        "has another hash": {name: other},
        "is for sm_80": {name: other, manifest: vouching},
        "has changed since": {"sprout/plain.py": edited},
    }
    repack(whole, tmp_path / whole.name, "sprout-1.0.0+cu128", {}, changes[complaint])
    said = wheelmill(tmp_path, "verify", whole.name, expect=1).stdout
    assert complaint in " ".join(said.split())


def test_a_failing_script_shows_its_error_and_a_hint(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy", ignore=shutil.ignore_patterns("dist"))
    replace_in(copy / "precompile.py", "import torch", "import torch, einops")
    said = wheelmill(copy, "build", "--variant", "all", expect=1).stderr
    assert "No module named 'einops'" in said and "Add what the script imports" in said
