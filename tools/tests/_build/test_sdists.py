"""An sdist is made only where one is needed, and a wheel never depends on that step."""

import tarfile
import zipfile

import pytest

from helpers.building import PAIR, append, build, code_by_source
from helpers.projects import commit_all, git, replace_in, wheelmill
from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._project.snapshot import Tree, frozen

toolchain = pytest.mark.toolchain
PKG_INFO = "Metadata-Version: 2.1\nName: plain\nVersion: 1.0\n"
MAKING = "Make the sdist"


def with_computed_version(project):
    replace_in(project / "setup.py", 'version="1.0"', 'version=".".join("17")')
    return project


def add_matrix(project, gpus="9.0"):
    (project / "wheelmill.lock").unlink()
    entry = f"{{path: ., python: {PAIR.python}}}"
    (project / "matrix.yaml").write_text(f"packages: [{entry}]\ncuda: 12.8\ngpus: {gpus}\n")


def with_meson_version(project):
    replace_in(project / "meson.build", "'cuda')", "'cuda', version: '1.7')")
    replace_in(project / "pyproject.toml", 'version = "1.0"', 'dynamic = ["version"]')
    return project


@toolchain
def test_a_project_whose_sdist_step_is_broken_builds(sample_project):
    """Its sources are found as pytorch3d finds them, by their full paths."""
    project = with_computed_version(sample_project("plain"))
    found = "[str(path) for path in Path(__file__).resolve().parent.glob('*.cu')]"
    replace_in(project / "setup.py", '["kernel.cu"]', found)
    replace_in(project / "setup.py", "cmdclass={", 'cmdclass={"sdist": Broken, ')
    broken = "from setuptools.command.sdist import sdist\nclass Broken(sdist):\n    run = None\n"
    replace_in(project / "setup.py", "\nsetup(", f"\n{broken}setup(")
    built = build(project)
    assert built.wheel.startswith("plain-1.7+cu128-")
    assert code_by_source(built.facts) == {"kernel.cu": "9.0"}
    assert MAKING not in built.said and "CPU only" not in built.said


@toolchain
@pytest.mark.integration
def test_an_sdist_that_lacks_the_kernels_is_not_called_cpu_only(sample_project):
    project = sample_project("plain")
    (project / "host.c").write_text("int host;\n")
    (project / "setup.py").write_text(
        "import glob, os\nfrom setuptools import Extension, setup\n"
        "sources = ['host.c', *glob.glob(os.path.abspath('*.cu'))]\n"
        "setup(name='plain', version='1.0', packages=[], ext_modules=[Extension('k', sources)])\n"
    )
    error = build(project, "--no-adjust", "from-tree", expect=1).error
    assert "kernel.cu" in error and "CPU only" not in error


@toolchain
@pytest.mark.integration
def test_a_meson_project_whose_sdist_step_is_broken_builds(sample_project):
    project = with_meson_version(sample_project("mesonic"))
    append(project / "meson.build", "meson.add_dist_script('false')\n")
    assert build(project).wheel.startswith("mesonic-1.7+cu128-")


@toolchain
@pytest.mark.integration
@pytest.mark.parametrize(
    ("sample", "change"), [("plain", with_computed_version), ("mesonic", with_meson_version)]
)
def test_one_sdist_serves_the_plan_and_the_build(sample_project, sample, change):
    project = change(sample_project(sample))
    add_matrix(project, "{a: 8.0, b: 9.0}")
    said = wheelmill(project, "build", "--variant", "all", "--clean").stderr
    assert len({line for line in said.splitlines() if MAKING in line and "..." not in line}) == 1


def as_sdist_with_part_of_git(project, kept):
    """Only the files `kept` stay in its .git."""
    for path in (project / ".git").rglob("*"):
        if path.is_file() and not path.relative_to(project / ".git").as_posix().startswith(kept):
            path.chmod(0o644)
            path.unlink()
    (project / "PKG-INFO").write_text(PKG_INFO)


@pytest.mark.parametrize("kept", [("HEAD",), ("HEAD", "refs", "index", "config")])
@pytest.mark.parametrize("is_in_checkout", [False, True])
def test_an_unpacked_sdist_with_part_of_git_is_no_checkout(
    sample_project, tmp_path, kept, is_in_checkout
):
    project = sample_project("plain", tmp_path / "outer/plain")
    append(project / "setup.py", 'ASKS = ["git", "describe"]\n')
    as_sdist_with_part_of_git(project, kept)
    if is_in_checkout:
        git(project.parent, "init")
        (project.parent / ".gitignore").write_text("plain\n")
        commit_all(project.parent)
    files = frozen(Tree(project), Cache(tmp_path / "cache", Reporter())).snapshot
    assert (files.commit, files.history) == (None, None)
    assert {".git/HEAD", "setup.py"} <= set(files.files)


@toolchain
@pytest.mark.integration
def test_a_build_reads_the_part_of_git_that_its_sdist_holds(sample_project, tmp_path):
    project = sample_project("plain")
    head = (project / ".git/HEAD").read_text()
    as_sdist_with_part_of_git(project, ("HEAD", "refs"))
    copy = "Path('plain/head.py').write_text(repr(Path('.git/HEAD').read_text()))"
    replace_in(project / "setup.py", "\nsetup(", f"\n{copy}\nsetup(")
    with tarfile.open(tmp_path / "plain-1.0.tar.gz", "w:gz") as tar:
        tar.add(project, "plain-1.0")
    with zipfile.ZipFile(tmp_path / build(tmp_path, source="plain-1.0.tar.gz").path) as wheel:
        assert wheel.read("plain/head.py").decode() == repr(head)


@toolchain
@pytest.mark.integration
def test_a_variable_can_name_a_folder_of_the_project(sample_project):
    project = sample_project("plain")
    (project / "vendored").mkdir()
    (project / "vendored/given.h").write_text("#pragma once\n")
    append(project / "kernel.cu", "#include <given.h>\n")
    built = build(project, "--env", "NVCC_APPEND_FLAGS=-I{project}/vendored")
    assert code_by_source(built.facts) == {"kernel.cu": "9.0"}
