"""Ordinary accidents around a real build. None may give a wheel that says what is not so."""

import shutil
import tarfile
import zipfile

import pytest

from helpers.building import append
from helpers.meddling import meddled
from helpers.projects import commit_all, git, replace_in, wheelmill, wheelmill_json
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import Label
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.record import BuildRecord

PURE = ("build", "--variant", "pure")
WHEEL = "dist/tiny-1.0.0-py3-none-any.whl"
MODULE = "src/tiny/__init__.py"


@pytest.fixture
def project(sample_project, scratch_cache):
    folder = sample_project()
    (folder / ".env").write_text(f"WHEELMILL_CACHE_DIR={scratch_cache}\n")
    append(folder / MODULE, f"# {folder.name}\n")
    commit_all(folder)
    return folder


def member(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(name)


def test_a_switch_of_branch_changes_neither_this_wheel_nor_a_clones(project, tmp_path):
    commit, text = git(project, "rev-parse", "HEAD").strip(), (project / MODULE).read_bytes()
    clone = tmp_path / "clone"
    git(tmp_path, "clone", project, clone)
    shutil.copy(project / ".env", clone)
    result = meddled(project, *PURE, at="the toolchain installs", do=["git", "checkout", "HEAD~"])
    assert (result.returncode, "meddling" in result.said) == (0, True), result.said
    wheelmill(clone, *PURE)
    for wheel in (project / WHEEL, clone / WHEEL):
        record = read_facts(wheel).record
        assert (record.commit, record.dirty) == (commit, False)
        assert member(wheel, "tiny/__init__.py") == text


def test_damaged_entries_are_made_again_and_a_failure_leaves_no_old_wheel(project, scratch_cache):
    (first,) = wheelmill_json(project, "build", "--pypi", "--variant", "pure")["wheels"]
    shutil.rmtree(project / "dist")
    for pattern in ("wheels/*/*any.whl", "sdists/packed-*/*.gz"):
        for path in scratch_cache.glob(pattern):
            path.write_bytes(path.read_bytes()[:100])
    for path in scratch_cache.glob(f"sdists/*/src/{MODULE}"):
        path.unlink()
    (again,) = wheelmill_json(project, "build", "--pypi", "--variant", "pure")["wheels"]
    assert again["sha256"] == first["sha256"]
    with tarfile.open(project / "dist/tiny-1.0.0.tar.gz") as sdist:
        assert f"tiny-1.0.0/{MODULE}" in sdist.getnames()

    append(project / MODULE, "def (\n")
    assert "earlier build was moved to" in wheelmill(project, *PURE, expect=1).stderr
    assert not any(project.glob("dist/**/*.whl"))
    git(project, "checkout", ".")
    assert wheelmill_json(project, *PURE)["wheels"][0]["status"] == "up to date"
    assert not (project / "dist/.outdated").exists()


def test_a_wheel_with_no_matrix_does_not_replace_the_matrixs(project, wheels):
    from_matrix = wheels.make(project / "dist", "1.0.0+cu128", "8.0", record=_all_gpus())
    kept = from_matrix.rename(from_matrix.with_name(from_matrix.name.replace("demo", "tiny")))
    before = kept.read_bytes()
    said = wheelmill(project, "build", ".", "--cuda", "12.8", "--gpus", "9.0", expect=2).stderr
    assert "holds code for 8.0;9.0+PTX, and would be replaced" in said
    assert kept.read_bytes() == before


def _all_gpus():
    return BuildRecord(Label("cu128"), Cuda(12, 8), parse_targets("8.0;9.0+PTX"))


@pytest.mark.integration
def test_the_pure_wheel_first_still_gives_the_whole_sdist(sample_project, scratch_cache):
    project = sample_project("plain")
    (project / ".env").write_text(f"WHEELMILL_CACHE_DIR={scratch_cache}\n")
    replace_in(
        project / "setup.py", '["kernel.cu"])],', '["kernel.cu"])] * ("CUDACXX" in os.environ),'
    )
    replace_in(project / "setup.py", "import subprocess", "import os, subprocess")
    entry = "{path: ., python: 3.10, pure-env: {}}"
    (project / "matrix.yaml").write_text(f"packages: [{entry}]\ncuda: 12.8\ngpus: 9.0\n")
    wheelmill(project, "lock")
    wheelmill(project, "build", "--pypi", "--variant", "pure")
    with tarfile.open(project / "dist/plain-1.0.tar.gz") as sdist:
        assert "plain-1.0/kernel.cu" in sdist.getnames()


@pytest.mark.integration
def test_files_beyond_the_sources_are_part_of_the_key(project, tmp_path):
    header, blob = tmp_path / "outside.h", project / "csrc/blob.txt"
    included = f'#include "{header}"\nextern "C" {{ auto tiny_word = WORD; }}\n'
    included += 'asm(".section .rodata; .globl tiny_blob; tiny_blob:"\n'
    included += '    ".incbin \\"" BLOB "\\"; .text");\n'
    append(project / "csrc/check.cpp", included)
    definition = (
        'target_compile_definitions(tiny PRIVATE BLOB="${CMAKE_SOURCE_DIR}/csrc/blob.txt")\n'
    )
    append(project / "CMakeLists.txt", definition)
    for word, content in (("word-1", "blob-1"), ("word-2", "blob-1"), ("word-2", "blob-2")):
        header.write_text(f'#define WORD "{word}"\n')
        blob.write_text(content)
        (wheel,) = wheelmill_json(project, "build", "--gpus", "9.0")["wheels"]
        library = member(project / wheel["path"], "tiny/libtiny.so")
        assert (word.encode() in library, content.encode() in library) == (True, True)
    (clean,) = wheelmill_json(project, "build", "--gpus", "9.0", "--clean")["wheels"]
    assert (clean["status"], clean["cache_hits"], clean["sha256"]) == ("built", 0, wheel["sha256"])
