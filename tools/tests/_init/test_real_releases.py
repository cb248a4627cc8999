"""From a tag to an index, through the workflows that `init` writes, with real builds."""

import shutil
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest

from helpers.building import LINK, NVCC, append, scripted_project
from helpers.github import github, trusting_both
from helpers.projects import SAMPLES, commit_all, git, replace_in, wheelmill
from helpers.releases import clock, isolated
from helpers.servers import PASSWORD, USER, Installer, pypiserver
from helpers.workflow import Actions
from wheelmill._index.catalog import read_catalog
from wheelmill._init.automation import RELEASE_WORKFLOW
from wheelmill._project.compile_times import read_times
from wheelmill._toolchain.uv import run_uv

__all__ = ["clock", "github", "isolated", "pypiserver", "trusting_both"]
CELL = "cu128-linux-x86_64"
# The real nox. In a first attempt, a job whose words match KILLED is killed where its build runs
# PAUSE. The machine of a job that matches LOST is gone before it has done anything.
KILLER = """
case "$*" in $LOST) exit 137 ;; esac
case "$GITHUB_RUN_ATTEMPT $*" in "1 "$KILLED) ;; *) exec "$NOX" "$@" ;; esac
touch "$FOLDER/hold"
setsid "$NOX" "$@" & job=$!
until [ -e "$FOLDER/reached" ]; do kill -0 $job && sleep 0.1 || exit 1; done
sleep 3  # an object takes a second to reach dist/.shards
kill -9 -$job; sleep 1; rm "$FOLDER/hold"
wait $job"""
PAUSE = "while test -e {0}/hold; do touch {0}/reached; sleep 0.2; done"


def killer(folder, killed, lost="nothing"):
    nox = Path(sys.executable).with_name("nox")
    return {"nox": f"NOX='{nox}' FOLDER='{folder}' KILLED='{killed}' LOST='{lost}'{KILLER}"}


@pytest.fixture
def installed(our_wheel, tmp_path):
    """The command, in an environment that knows nothing of this checkout."""
    venv = tmp_path / "installed"
    run_uv("venv", "--python", sys.executable, venv, what="Making an environment")
    run_uv("pip", "install", "--python", venv, our_wheel, what="Installing wheelmill")
    return venv / "bin/wheelmill"


def released_in_two_attempts(actions, tag):
    """One of two shards never works. The build job compiles that one's file, and is killed."""
    actions.programs = killer(
        actions.repository.parent, "*build-cu128 -- --all*", lost="*--shard 2/2*"
    )
    build, lost = f"build {CELL}", f"compile {CELL}.shard2of2"
    killed = actions.push(RELEASE_WORKFLOW, tag)
    assert {build, lost, "collect"} <= killed.failures and "publish" not in killed.results
    kept = {path.name for path in killed.artifacts.glob("objects-*/*/*")}
    assert kept == {"1-of-2", "unfinished"}
    again = actions.rerun_failed_jobs(killed)
    assert again.failures == {lost}
    assert "2 of 2 files were ready" in again.logs[build]
    assert not list(again.artifacts.glob("*/.shards"))
    return again


@pytest.mark.integration
@pytest.mark.usefixtures("toolbox", "trusting_both")
def test_a_repository_set_up_by_init_releases_two_versions(
    act, tmp_path, request, installed, pypiserver, serve
):
    github, server, project = request.getfixturevalue("github"), pypiserver(), tmp_path / "tiny"
    github.pages_folder = tmp_path / "pages"
    github.pages_url, github.has_other_workflows = serve(github.pages_folder), True
    shutil.copytree(SAMPLES / "tiny", project, ignore=shutil.ignore_patterns("matrix.yaml"))
    pause = f'COMMAND sh -c "{PAUSE.format(tmp_path)}" VERBATIM'
    append(project / "CMakeLists.txt", f"add_custom_command(TARGET tiny PRE_LINK {pause})\n")
    append(project / "pyproject.toml", f"# {uuid.uuid4()}\n")  # or an earlier wheel would serve
    git(project, "init", "--initial-branch", "trunk")
    commit_all(project)
    subprocess.run([installed, "init", "--gpus", "9.0"], cwd=project, check=True)
    replace_in(project / "matrix.yaml", "repository: pypi", f"repository: {server.url}")
    secrets = {"TWINE_USERNAME": USER, "TWINE_PASSWORD": PASSWORD}
    actions = Actions(act, project, tmp_path / "runs", github, secrets)

    for version in ("1.0.0", "1.1.0"):
        replace_in(project / "pyproject.toml", '"1.0.0"', f'"{version}"')
        if version == "1.1.0":
            replace_in(project / "matrix.yaml", "  - path:", "  - shards: 2\n    path:")
        commit_all(project)
        if version == "1.1.0":
            # Pages has now deployed this commit, and would ignore the tag's own deployment of it.
            yank = actions.dispatch(RELEASE_WORKFLOW, yank="1.0.0", reason="-- it's `old`")
            assert yank.results["check what is served"] == "success"
        git(project, "tag", f"v{version}")
        github.refs[f"tags/v{version}"] = git(project, "rev-parse", "HEAD").strip()
        if version == "1.0.0":
            run = actions.push(RELEASE_WORKFLOW, "v1.0.0")
        else:
            run = released_in_two_attempts(actions, "v1.1.0")
        assert run.results["have the index deployed"] == "success"
        assert actions.runs[-1].results["check what is served"] == "success"

    said = run.said
    assert "::notice::No wheel ran on a GPU" in said
    # Those of a machine that has one have run.
    assert "wheels with GPU code never ran on a GPU" in said or "code ran on a GPU" in said
    yanks = {(str(e.wheel.release), e.yanked) for e in read_catalog(github.pages_url).wheels}
    assert yanks == {("1.0.0", "-- it's `old`"), ("1.1.0", None)}
    pip = Installer("pip", tmp_path / "venv", f"{server.url}simple/")
    assert not (github.pages_folder / "auto").exists()  # one wheel leaves nothing to choose
    for index, label in ((f"{server.url}simple/", ""), (f"{github.pages_url}cu128/", "+cu128")):
        for wanted, version in (("tiny==1.0.0", "1.0.0"), ("tiny", "1.1.0")):
            pip.install(wanted, "--force-reinstall", "--index-url", index)
            assert pip.version_of("tiny") == version + label
            assert pip.evaluate("import tiny; print(tiny.library is not None)") == "True"


FARM = """
packages: [{source: large-1.0.tar.gz, shards: 2}, small-1.0.tar.gz]
cuda: 12.8
gpus: 9.0
tests: {python: 3.12}
release: {version: 1, index: {url: pages, first: 1}}
"""


@pytest.mark.integration
@pytest.mark.usefixtures("toolbox", "trusting_both")
def test_a_farm_goes_from_a_tag_to_an_index_though_its_jobs_are_killed(
    act, tmp_path, request, our_wheel, serve
):
    github, farm = request.getfixturevalue("github"), tmp_path / "farm"
    github.pages_folder = tmp_path / "pages"
    github.pages_url, github.has_other_workflows = serve(github.pages_folder), True
    files = {f"{name}.c": f"int {name}(void) {{ return 1; }}\n" for name in "ab"}
    script = f"gcc -fPIC -c a.c; gcc -fPIC -c b.c; {PAUSE.format(tmp_path)}; {NVCC} -c kernel.cu"
    farm.mkdir()
    for name in ("large", "small"):
        scripted_project(tmp_path / name, f"{script}; {LINK}", files)
        replace_in(tmp_path / name / "setup.py", "scripted", name)
        info = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        (tmp_path / name / "PKG-INFO").write_text(info)
        with tarfile.open(farm / f"{name}-1.0.tar.gz", "w:gz") as sdist:
            sdist.add(tmp_path / name, f"{name}-1.0")
    (farm / "matrix.yaml").write_text(FARM)
    git(farm, "init")
    wheelmill(farm, "init", "--wheelmill", our_wheel)
    commit_all(farm)
    git(farm, "tag", "v1")
    programs = killer(tmp_path, "*--package small*")
    actions = Actions(act, farm, tmp_path / "runs", github, programs=programs)

    killed = actions.push(RELEASE_WORKFLOW, "v1")
    assert killed.failures == {
        f"build {CELL}-small",
        f"test {CELL}-small-on-linux-x86_64",
        "collect",
    }
    assert "3 of 3 files were ready" in killed.logs[f"build {CELL}-large"]
    again = actions.rerun_failed_jobs(killed)
    assert [name for name in again.results if name.startswith(("build", "compile"))] == [
        f"build {CELL}-small"
    ]
    assert "2 hit, " in again.logs[f"build {CELL}-small"]  # a.c and b.c
    assert not again.failures and actions.runs[-1].results["check what is served"] == "success"

    times = read_times(again.artifacts / "compile-times")
    assert sorted(times["large"]) == [*files, "kernel.cu"]
    pip = Installer("pip", tmp_path / "venv", f"{github.pages_url}cu128/")
    flags = ("--python-version=3.12", "--only-binary=:all:", f"--target={tmp_path / 'installed'}")
    said = pip.install("large", "small", *flags)
    assert "Successfully installed large-1.0+cu128 small-1.0+cu128" in said
