"""What each release offered and stored still works.

released/ has a folder for each, named for its commit, with files that it wrote.
"""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from helpers import surface
from helpers.projects import REPOSITORY, commit_all, git, replace_in, wheelmill, wheelmill_json
from helpers.wheelcraft import make_wheel
from wheelmill._base.files import sha256_file
from wheelmill._toolchain.uv import run_uv
from wheelmill._wheel.evidence import EVIDENCE_FOLDER, load_evidence, save_evidence
from wheelmill._wheel.record import BuildRecord
from wheelmill._wheel.triton_manifest import (
    KERNELS_FOLDER,
    MANIFEST_FILE,
    manifest_text,
    read_manifest,
)

RELEASED = REPOSITORY / "tools/tests/released"
CATALOG = "wheelmill-index.json"


@pytest.fixture(params=sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


def stored(path):
    return json.loads(path.read_bytes())


def assert_holds(new, old):
    """An object may have gained keys. Nothing else may differ."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item)
    else:
        assert new == old


@pytest.fixture
def repository(release, tmp_path):
    return shutil.copytree(release / "repository", tmp_path / "repository")


def test_every_command_and_flag_is_still_there(release, tmp_path):
    flags = surface.flags_by_command(tmp_path)
    for command, released in stored(release / "surface.json")["flags"].items():
        assert set(released) <= set(flags[command]), command


def test_every_json_key_is_still_there_with_its_type(sample_project, scratch_cache):
    keys = surface.keys_by_step(sample_project(), WHEELMILL_CACHE_DIR=scratch_cache)
    for release in RELEASED.iterdir():
        for step, released in stored(release / "surface.json")["json"].items():
            assert set(released) <= set(keys[step]), (release.name, step)


def test_every_session_is_still_there():
    command = [sys.executable, "-m", "nox", "--script-mode=none", "--list"]
    listed = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    assert set(re.findall(r"(?m)^[-*] (\S+) ->", listed)) >= {
        *("lint", "tests", "integration", "plan", "test-wheels", "release"),
        *("build-cu126", "build-cu128", "build-cu130", "build-pypi"),
    }


def test_the_matrix_gives_the_same_plan(release, repository):
    assert_holds(
        wheelmill_json(repository, "plan", WHEELMILL_GPUS=""), stored(release / "plan.json")
    )


def test_the_lock_is_kept_whole_with_no_solve(release, repository, tmp_path):
    env = {"WHEELMILL_CHANNEL": (tmp_path / "absent").as_uri(), "WHEELMILL_CACHE_DIR": tmp_path}
    changes = wheelmill_json(repository, "lock", **env)["changes"]
    assert list(changes.values()) == ["kept"] * len(changes) != []
    lock = "wheelmill.lock"
    assert (repository / lock).read_text() == (release / "repository" / lock).read_text()


def test_the_record_reads_back_whole(release):
    record = BuildRecord.from_json((release / "wheelmill.json").read_bytes())
    assert_holds(json.loads(record.to_json()), stored(release / "wheelmill.json"))


def test_evidence_reads_back_whole_under_the_same_names(release, tmp_path):
    shutil.copytree(release / "evidence", tmp_path / "old" / EVIDENCE_FOLDER)
    names = [path.name for path in (release / "evidence").iterdir()]
    for sha256 in {name.partition(".")[0] for name in names}:
        for result in load_evidence(tmp_path / "old", sha256):
            save_evidence(tmp_path / "new", result)
    assert len(names) == 4
    for name in names:
        written = json.loads((tmp_path / "new" / EVIDENCE_FOLDER / name).read_bytes())
        assert_holds(written, stored(release / f"evidence/{name}"))


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob(f"*/{MANIFEST_FILE}")), ids=lambda p: p.parent.name
)
def test_the_manifest_of_triton_kernels_reads_back_whole(path):
    old = stored(path)
    folder = read_manifest(f"sprout/{KERNELS_FOLDER}/sm_90a/{MANIFEST_FILE}", path.read_bytes())
    assert [(cubin.kernel, cubin.sha256) for cubin in folder.cubins] == [
        (name, cubin["sha256"])
        for name, kernel in old["kernels"].items()
        for cubin in kernel["cubins"]
    ]
    assert (len(folder.cubins), folder.triton) == (10, old["triton"])
    assert manifest_text(old["triton"], old["kernels"]) == path.read_text()


def test_the_catalog_is_extended_and_advises(release, tmp_path):
    old = stored(release / CATALOG)
    # Built wheels are not committed, so the catalog says that they lie elsewhere.
    for entry in old["wheels"]:
        entry["url"] = f"https://example.invalid/{entry['file']}"
    (auto := tmp_path / "site/auto/tiny").mkdir(parents=True)
    wheel = make_wheel(tmp_path / "dist", {})
    # Those of auto/ lie nowhere but in the site, so another wheel stands for each.
    for entry in old.get("auto", ()):
        entry["sha256"] = sha256_file(shutil.copy(wheel, auto / entry["file"]))
    (tmp_path / "site" / CATALOG).write_text(json.dumps(old))
    wheelmill(tmp_path, "index", "dist", "--output", "site")

    new = json.loads((tmp_path / "site" / CATALOG).read_bytes())
    # One wheel leaves nothing to choose, so only a site that has auto/ gets a copy of it.
    for files in {"wheels", "auto"} & set(old):
        assert new[files].pop(0)["file"].startswith("demo-")
    assert_holds(new, old)
    machine = (*surface.HOPPER, "--platform", "linux-x86_64")
    (advice,) = wheelmill_json(tmp_path, "doctor", "--index", "site", "tiny", *machine)["packages"]
    offers = [advice[role]["variant"] for role in ("recommended", "smallest")]
    assert offers == ["cu128", "cu128-sm90"]


@pytest.fixture
def released_wheelmill(release, tmp_path):
    """Runs the released code itself, installed from this repository's history."""
    archive = subprocess.run(["git", "archive", release.name], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {release.name}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tmp_path / "source", filter="data")
    python = tmp_path / "env/bin/python"
    run_uv("venv", "--python", sys.executable, tmp_path / "env", what="Making an environment")
    run_uv("pip", "install", "--python", python, tmp_path / "source", what="Installing")

    def run(folder, *words, **env):
        command = [python, "-m", "wheelmill", *words]
        subprocess.run(command, cwd=folder, env=os.environ | env, check=True)

    return run


@pytest.mark.integration
def test_a_released_site_and_lock_carry_the_next_release(
    released_wheelmill, sample_project, scratch_cache
):
    project, env = sample_project(), {"WHEELMILL_CACHE_DIR": str(scratch_cache)}
    replace_in(project / "matrix.yaml", "tests:", "release: {index: site}\ntests:")
    steps = (("build", "--all"), ("test",), ("publish", "--upload"))
    released_wheelmill(project, "lock", **env)
    commit_all(project)
    git(project, "tag", "v1.0.0")
    for words in steps:
        released_wheelmill(project, *words, **env)
    old_catalog = json.loads((project / "site" / CATALOG).read_bytes())
    old_files = {path: path.read_bytes() for path in project.glob("site/*/tiny/*.whl*")}
    old_lock = (project / "wheelmill.lock").read_text()
    assert wheelmill_json(project, "publish", **env)["ok"], "the old wheels and evidence count"

    shutil.rmtree(project / "dist")
    replace_in(project / "pyproject.toml", '"1.0.0"', '"1.1.0"')
    replace_in(project / "matrix.yaml", "- python: 3.10", "- python: 3.10\n  - python: 3.13")
    changes = wheelmill_json(project, "lock", **env)["changes"]
    assert sorted(changes.values()) == ["added", *["kept"] * (len(changes) - 1)]
    assert (project / "wheelmill.lock").read_text().startswith(old_lock)
    commit_all(project)
    git(project, "tag", "v1.1.0")
    said = [wheelmill(project, *words, **env).stdout for words in steps]

    assert "Compared with tiny 1.0.0." in said[-1]
    entries = json.loads((project / "site" / CATALOG).read_bytes())["wheels"]
    assert len(entries) == 10
    assert_holds(entries[:5], old_catalog["wheels"])
    assert len(old_files) == 2 * (5 + len(old_catalog.get("auto", ())))
    assert {path: path.read_bytes() for path in old_files} == old_files
