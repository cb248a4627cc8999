import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers.projects import REPOSITORY, SAMPLES, commit_all, git, wheelmill, wheelmill_json
from helpers.wheelcraft import make_wheel
from helpers.workflow import Actions, read_workflow
from wheelmill._base.files import sha256_file
from wheelmill._init.automation import RELEASE_WORKFLOW, WORKFLOW
from wheelmill._init.first_files import write_new
from wheelmill._project.matrix import schema_text
from wheelmill._toolchain.uv import run_uv
from wheelmill._wheel.evidence import load_evidence, outcome_at

pytestmark = pytest.mark.usefixtures("toolbox")

ELSEWHERE = ("--wheelmill", "git+https://example.invalid/wheelmill@v1")
FROM_HERE = ("--wheelmill", REPOSITORY)


def repository_with(sample, root, inside="."):
    shutil.copytree(SAMPLES / sample, root / inside, ignore=shutil.ignore_patterns("matrix.yaml"))
    git(root, "init", "--initial-branch", "trunk")
    commit_all(root)
    return root


@pytest.fixture
def project(tmp_path):
    return repository_with("tiny", tmp_path / "my project")


@pytest.fixture
def locked(project):
    """Spares the test a solve."""
    shutil.copy(REPOSITORY / "wheelmill.lock", project)
    return project


def contents(folder):
    paths = (path for path in folder.rglob("*") if ".git" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_workflows_are_ours_but_for_the_projects_branch(locked):
    said = wheelmill(locked, "init", *ELSEWHERE).stdout
    assert "trusted publisher: this repository, the workflow release-wheels.yml" in said
    assert "choose GitHub Actions as the source" in said
    ours = read_workflow(REPOSITORY / ".github/workflows/release.yml")
    ours["jobs"]["build"]["uses"] = f"./{WORKFLOW}"
    assert read_workflow(locked / RELEASE_WORKFLOW) == ours
    ours = read_workflow(REPOSITORY / ".github/workflows/build.yml")
    ours["on"]["push"] = {"branches": ["trunk"], "tags": ["**", "!v*", "!nightly*"]}
    assert read_workflow(locked / WORKFLOW) == ours
    assert f'"wheelmill @ {ELSEWHERE[1]}"' in (locked / "noxfile.py").read_text()
    first_line = (locked / "matrix.yaml").read_text().splitlines()[0]
    assert (locked / first_line.partition("$schema=")[2]).read_text() == schema_text()


def test_nothing_is_replaced_and_what_is_left_to_do_is_said(locked):
    (locked / "noxfile.py").write_text("import nox\n")
    (locked / ".gitignore").write_text("__pycache__/\n.env\n.nox\n")
    before = contents(locked)
    said = wheelmill(locked, "init").stderr
    assert before.items() < contents(locked).items()
    assert "noxfile.py has none of wheelmill's sessions" in said
    assert "Add dist/ to .gitignore" in said
    assert "Run `wheelmill lock`" in said

    before = contents(locked)
    assert wheelmill_json(locked, "init")["written"] == []
    assert "drop --cuda" in wheelmill(locked, "init", "--cuda", "13.0", expect=2).stderr
    assert contents(locked) == before


def test_a_kept_matrix_and_workflow_shape_the_release_workflow(locked):
    matrix = (SAMPLES / "tiny/matrix.yaml").read_text()
    (locked / "matrix.yaml").write_text(matrix + "release: {tag: 'tiny-{version}'}\n")
    (locked / WORKFLOW).parent.mkdir(parents=True)
    (locked / WORKFLOW).write_text("on: push\n")
    said = wheelmill(locked, "init", *ELSEWHERE).stderr
    called = read_workflow(locked / RELEASE_WORKFLOW)["jobs"]["build"]["uses"]
    assert "plan" in read_workflow(locked / called)["jobs"]
    assert (locked / WORKFLOW).read_text() == "on: push\n"
    assert "The matrix names no place to release to" in said
    assert read_workflow(locked / RELEASE_WORKFLOW)["on"]["push"] == {"tags": ["tiny-*"]}


@pytest.mark.parametrize("has_gitignore", [False, True])
def test_the_site_is_ignored_after_init(locked, tmp_path, cli, has_gitignore):
    if has_gitignore:
        (locked / ".gitignore").write_text("*.o")
    said = wheelmill(locked, "init", *ELSEWHERE).stderr
    assert ("Add /site/ to .gitignore" in said) == has_gitignore
    commit_all(locked)
    make_wheel(tmp_path / "dist", {})
    assert cli("index", tmp_path / "dist", "--output", locked / "site")[0] == 0
    assert not git(locked, "status", "--porcelain")


def test_a_site_folder_of_the_projects_own_is_left_alone(locked):
    (locked / "site").mkdir()
    (locked / "site/manual.html").touch()
    commit_all(locked)
    wheelmill(locked, "init", *ELSEWHERE)
    assert "folder: wheel-index" in (locked / "matrix.yaml").read_text()
    assert (locked / ".gitignore").read_text().endswith("__pycache__/\n/wheel-index/\n")


def test_local_origin_is_flagged(locked):
    assert "which only this machine has" in wheelmill(locked, "init", *FROM_HERE).stderr


def test_package_in_a_subfolder_is_set_up_from_the_top(tmp_path):
    root = repository_with("tiny", tmp_path / "top", "libs/tiny")
    shutil.copy(REPOSITORY / "wheelmill.lock", root)
    assert wheelmill_json(root / "libs/tiny", "init", *ELSEWHERE)["root"] == str(root)
    assert wheelmill_json(root, "plan")["sdists"] == ["tiny-1.0.0.tar.gz"]


def test_failed_solve_writes_nothing(project, tmp_path):
    before, channel = contents(project), (tmp_path / "no-channel").as_uri()
    result = wheelmill(project, "init", *ELSEWHERE, expect=1, WHEELMILL_CHANNEL=channel)
    assert "no-channel" in result.stderr
    assert contents(project) == before


@pytest.mark.integration
def test_a_workflow_that_publishes_is_kept_named_and_followed(project, tmp_path):
    theirs = project / ".github/workflows/publish.yml"
    theirs.parent.mkdir(parents=True)
    theirs.write_text(
        "on: {push: {tags: ['tiny-*']}}\n"
        "jobs:\n  wheels:\n    strategy: {matrix: {cuda: [cpu, cu126]}}\n"
        "    steps: [{run: pip wheel . && twine upload *.whl}]\n"
    )
    before, channel = contents(project), (tmp_path / "no-channel").as_uri()
    result = wheelmill(project, "init", *ELSEWHERE, WHEELMILL_CHANNEL=channel)
    assert before.items() < contents(project).items()
    assert "publish.yml publishes to PyPI on a tag like tiny-1.0.0" in result.stderr
    assert "wheelmill.lock is not written" in result.stderr
    assert "wheelmill.lock" not in result.stdout
    assert "nox -s build-cu126" in result.stdout
    assert read_workflow(project / RELEASE_WORKFLOW)["on"]["push"] == {"tags": ["tiny-*"]}
    wheels = [variant["wheel"] for variant in wheelmill_json(project, "plan")["variants"]]
    assert {"tiny-1.0.0+cpu", "tiny-1.0.0+cu126"} < {name.split("-py3")[0] for name in wheels}

    shutil.copy(REPOSITORY / "wheelmill.lock", project)
    again = wheelmill(project, "init").stderr
    assert again.count("publishes to") == 1  # ours is no rival of itself


def test_failed_write_takes_back_the_earlier_ones(tmp_path):
    (tmp_path / "taken").write_text("a file")
    with pytest.raises(OSError, match="taken"):
        write_new(tmp_path, {"new/folder/first": "", "taken/second": ""})
    assert contents(tmp_path) == {tmp_path / "taken": b"a file"}


@pytest.mark.parametrize("folder", ["missing", "."])
def test_folder_without_a_project_is_refused(tmp_path, folder):
    assert "project's folder" in wheelmill(tmp_path, "init", folder, *ELSEWHERE, expect=2).stderr
    assert not contents(tmp_path)


@pytest.mark.integration
def test_wheels_from_our_sdist_and_our_checkout_hold_the_workflows(our_wheel, tmp_path):
    run_uv("build", "--wheel", "--out-dir", tmp_path, REPOSITORY, what="Building wheelmill")
    for wheel in (our_wheel, tmp_path / our_wheel.name):
        for name in ("workflows/build.yml", "workflows/release.yml", "actionlint.yaml"):
            packed = zipfile.Path(wheel, f"wheelmill/_init/github/{name}")
            assert packed.read_bytes() == (REPOSITORY / ".github" / name).read_bytes()


@pytest.mark.integration
def test_generated_workflow_passes_the_linters(locked):
    wheelmill(locked, "init", *ELSEWHERE)
    zizmor = Path(sys.executable).with_name("zizmor")
    subprocess.run([zizmor, "--offline", "--strict-collection", "."], cwd=locked, check=True)
    actionlint = [sys.executable, REPOSITORY / "tools/dev/run_actionlint.py"]
    subprocess.run(actionlint, cwd=locked, check=True)


def assert_built_and_tested(dist):
    wheels = list(dist.glob("*.whl"))
    assert wheels
    for wheel in wheels:
        results = load_evidence(dist, sha256_file(wheel))
        assert outcome_at(results, "inspected") == outcome_at(results, "imported") == "passed"


@pytest.mark.integration
def test_generated_workflow_builds_and_tests_the_whole_plan(act, project, tmp_path):
    wheelmill(project, "init", *FROM_HERE)
    commit_all(project)
    run = Actions(act, project, tmp_path / "github").push(WORKFLOW)
    assert "failure" not in run.results.values()
    dist, ran = run.artifacts / "dist", run.results

    plan = wheelmill_json(project, "plan")
    planned = {variant["wheel"] for variant in plan["variants"]} | {*plan["sdists"], ".evidence"}
    assert {path.name for path in dist.iterdir()} == planned
    assert len([job for job in ran if job.startswith("test")]) == 2
    assert_built_and_tested(dist)


@pytest.mark.integration
def test_torch_extension_builds_and_tests_itself_through_nox(tmp_path):
    project = repository_with("legacy", tmp_path / "legacy")
    wheelmill(project, "init", "--gpus", "9.0", *FROM_HERE)
    commit_all(project)
    nox = [sys.executable, "-m", "nox", "-s"]
    subprocess.run([*nox, "build-pypi", "--", "--variant", "pure"], cwd=project, check=True)
    assert [path.suffix for path in project.glob("dist/[!.]*")] == [".gz"]
    subprocess.run([*nox, "build-cu128", "--", "--torch", "2.10.0"], cwd=project, check=True)
    subprocess.run([*nox, "test-wheels"], cwd=project, check=True)

    assert list(project.glob("dist/*+cu128.torch2.10-*.whl"))
    assert_built_and_tested(project / "dist")
    assert not git(project, "status", "--porcelain")
