"""The release workflow: ours, and the same one in a repository that `init` has set up."""

import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import workflow
from helpers.expressions import expand
from helpers.github import github
from helpers.projects import REPOSITORY, SAMPLES, commit_all, git, replace_in
from helpers.releases import clock, isolated
from helpers.servers import PASSWORD, USER, Installer, pypiserver
from helpers.workflow import Actions, read_workflow
from wheelmill._index.catalog import read_catalog
from wheelmill._init.automation import RELEASE_WORKFLOW
from wheelmill._toolchain.uv import run_uv

__all__ = ["clock", "github", "isolated", "pypiserver"]
OURS = ".github/workflows/release.yml"
CELL = '[{"name": "one", "system": "linux-x86_64"}]'
OUTPUTS = {"steps.plan.outputs.cells": CELL, "steps.plan.outputs.tests": CELL}


@pytest.fixture
def actions(tmp_path):
    """Our workflows, in a repository with nothing else."""
    shutil.copytree(REPOSITORY / ".github", tmp_path / "repository/.github")
    git(tmp_path / "repository", "init")
    commit_all(tmp_path / "repository")
    for tag in ("v1", "v2", "v3"):
        git(tmp_path / "repository", "tag", tag)
    return Actions(tmp_path / "repository", tmp_path / "runs")


@pytest.mark.parametrize(
    ("gpu_runner", "failing", "last"),
    [
        ("", None, ["collect", "publish", "index"]),
        ("h100", None, ["gpu", "collect", "publish", "index"]),
        ("h100", "test on a GPU", ["gpu", "collect"]),
        ("", "sdist and pure wheel", ["collect"]),
        ("", "publish", ["collect", "publish"]),
    ],
)
def test_a_skipped_gpu_job_stops_no_release_and_a_failed_job_does(
    actions, monkeypatch, gpu_runner, failing, last
):
    run_steps = workflow.Machine.run

    def pretend(machine, job):
        machine.context |= OUTPUTS | {"steps.publish.outputs.pages": "true"}
        steps = [step for step in job["steps"] if step.get("run", "").startswith("echo")]
        return run_steps(machine, job | {"steps": steps}) and job["name"] != failing

    monkeypatch.setattr(workflow.Machine, "run", pretend)
    actions.variables["GPU_RUNNER"] = gpu_runner
    run = actions.push(OURS, "v1")
    assert run.ran == ["plan", "source", "build one", "test one", *last]
    assert ("failure" in run.results.values()) == bool(failing)


def test_three_tags_at_once_wait_in_one_queue_and_none_is_cancelled(actions):
    concurrency = read_workflow(REPOSITORY / OURS)["concurrency"]
    pushes = [actions.context(OURS, "push", tag) for tag in ("v1", "v2", "v3")]
    (group,) = {expand(concurrency["group"], context) for context in pushes}
    # GitHub keeps one waiting run without this, and refuses it beside cancel-in-progress.
    assert (concurrency["queue"], concurrency.get("cancel-in-progress")) == ("max", None)
    assert expand(concurrency["group"], actions.context(OURS, "workflow_dispatch")) != group
    build = read_workflow(REPOSITORY / ".github/workflows/build.yml")["concurrency"]
    assert len({group, *(expand(build["group"], context) for context in pushes)}) == 4


@pytest.fixture
def trusting_both(tmp_path, monkeypatch, request):
    """The stand-in's certificate, beside those that the builds need for their downloads."""
    usual = Path(ssl.get_default_verify_paths().cafile).read_bytes()
    request.getfixturevalue("github")
    with (tmp_path / "certificate.pem").open("ab") as certificates:
        certificates.write(usual)
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "certificate.pem"))


@pytest.fixture
def installed(our_wheel, tmp_path):
    """The command, in an environment that knows nothing of this checkout."""
    venv = tmp_path / "installed"
    run_uv("venv", "--python", sys.executable, venv, what="Making an environment")
    run_uv("pip", "install", "--python", venv, our_wheel, what="Installing wheelmill")
    return venv / "bin/wheelmill"


@pytest.mark.integration
@pytest.mark.usefixtures("toolbox", "trusting_both")
def test_a_repository_set_up_by_init_releases_two_versions(
    tmp_path, request, installed, pypiserver, serve, capfd
):
    if not (shutil.which("jq") and shutil.which("curl")):
        pytest.skip("jq or curl is not installed")
    github, server, project = request.getfixturevalue("github"), pypiserver(), tmp_path / "tiny"
    github.pages_folder = tmp_path / "pages"
    github.pages_url, github.has_other_workflows = serve(github.pages_folder), True
    shutil.copytree(SAMPLES / "tiny", project, ignore=shutil.ignore_patterns("matrix.yaml"))
    git(project, "init", "--initial-branch", "trunk")
    commit_all(project)
    subprocess.run([installed, "init", "--gpus", "9.0"], cwd=project, check=True)
    replace_in(project / "matrix.yaml", "repository: pypi", f"repository: {server.url}")
    secrets = {"TWINE_USERNAME": USER, "TWINE_PASSWORD": PASSWORD}
    actions = Actions(project, tmp_path / "runs", github, secrets)

    for version in ("1.0.0", "1.1.0"):
        replace_in(project / "pyproject.toml", '"1.0.0"', f'"{version}"')
        commit_all(project)
        if version == "1.1.0":
            # Pages has now deployed this commit, and would ignore the tag's own deployment of it.
            yank = actions.dispatch(RELEASE_WORKFLOW, yank="1.0.0", reason="-- it's `old`")
            assert yank.results["deploy"] == "success"
        git(project, "tag", f"v{version}")
        github.refs[f"tags/v{version}"] = git(project, "rev-parse", "HEAD").strip()
        run = actions.push(RELEASE_WORKFLOW, f"v{version}")
        assert [run.results[job] for job in ("build", "publish", "index")] == ["success"] * 3
        assert actions.runs[-1].results["deploy"] == "success"
        assert list(run.folder.glob("publish/workspace/.nox/**/site-packages/wheelmill/_init"))

    said = capfd.readouterr().out
    assert "::notice::No wheel ran on a GPU" in said
    # Those of a machine that has one have run.
    assert "wheels with GPU code never ran on a GPU" in said or "code ran on a GPU" in said
    yanks = {(str(e.wheel.release), e.yanked) for e in read_catalog(github.pages_url).wheels}
    assert yanks == {("1.0.0", "-- it's `old`"), ("1.1.0", None)}
    pip = Installer("pip", tmp_path / "venv", f"{server.url}simple/")
    on_pages = ((f"{github.pages_url}{name}/", f"+{name}") for name in ("cu128", "auto"))
    for index, label in ((f"{server.url}simple/", ""), *on_pages):
        for wanted, version in (("tiny==1.0.0", "1.0.0"), ("tiny", "1.1.0")):
            pip.install(wanted, "--force-reinstall", "--index-url", index)
            assert pip.version_of("tiny") == version + label
            assert pip.evaluate("import tiny; print(tiny.library is not None)") == "True"
