"""Only what the destinations lack is planned, built and sent."""

import shutil
import socket
from datetime import UTC, datetime, timedelta

import pytest

from helpers.projects import git, replace_in
from helpers.releases import DEFAULT, PURE, SDIST, SM80, SM90
from helpers.wheelcraft import LINUX
from wheelmill._index.catalog import read_catalog

TWO_CUDAS = "[12.8, 12.9]"
ADDED = {f"demo-1.0+cu129{group}-{LINUX}.whl" for group in (".sm80", ".sm90", "")}


@pytest.fixture
def plan(cli, project):
    return lambda *words: cli("plan", "--missing", "--matrix", project.matrix, *words)


def files_of(overview):
    return {variant["wheel"] for variant in overview["variants"]} | set(overview["sdists"])


def failed(report):
    return {check["name"] for check in report["checks"] if check["outcome"] == "failed"}


def test_a_first_release_lacks_everything_and_a_finished_one_nothing(project, plan, publish, cli):
    project.prepare()
    assert plan("--json") == cli("plan", "--matrix", project.matrix, "--json")
    assert publish("--upload")[0] == 0
    shutil.rmtree(project.dist)

    code, overview = plan("--json")
    assert (code, *(overview[key] for key in ("variants", "sdists", "cells", "tests"))) == (
        0,
        *([[]] * 4),
    )
    assert publish("--upload")[0] == 0
    for words in (("build", "--all", "--missing"), ("test", "--for-release")):
        assert cli(*words, "--matrix", project.matrix)[0] == 0
    assert "Nothing is missing" in plan()[1]
    assert not list(project.dist.iterdir())


def test_wheels_join_an_earlier_version_and_none_is_fetched(
    project, plan, publish, serve, tmp_path, monkeypatch
):
    site, served = project.folder / "site", tmp_path / "served"
    release = f"{{index: {{url: '{serve(served)}', first: 1.0}}, gpu-evidence: []}}"
    project.prepare(release)
    assert publish("--upload")[0] == 0
    shutil.copytree(site, served)
    before = read_catalog(site).files
    git(project.folder, "tag", "first-release", "v1.0")
    project.commit_version(release, "1.1", cuda=TWO_CUDAS)
    monkeypatch.setenv("GITHUB_REF", "refs/heads/main")

    overview = plan("--ref", "first-release", "--json")[1]
    assert files_of(overview) == ADDED
    assert [(cell["cuda"], cell["session"]) for cell in overview["cells"]] == [
        ("12.9", "build-cu129")
    ]
    assert {test["cell"] for test in overview["tests"]} == {overview["cells"][0]["name"]}

    project.build_missing("first-release")
    (project.dist / min(ADDED)).rename(aside := tmp_path / "aside")
    assert failed(publish("--ref", "first-release", "--json")[1]) == {"files"}
    aside.rename(project.dist / min(ADDED))
    code, text = publish("--ref", "first-release", "--upload")
    assert code == 0, text
    after = read_catalog(site)
    assert all(entry in after.files for entry in before)
    assert {entry.file for entry in after.wheels if entry not in before} == ADDED
    assert not [path for path in serve.requests if path.endswith(".whl")]


def test_an_addition_loses_nothing_that_its_published_wheels_serve(project, publish):
    for version in ("0.9", "1.0"):
        project.prepare(version=version)
        assert publish("--upload")[0] == 0
    project.commit_version("{index: site}", "1.0", "{sm80: 8.0, sm90: 9.0, sm89: 8.9}")
    assert project.build_missing("v1.0") == [SM80.replace("sm80", "sm89")]
    code, report = publish("--ref", "v1.0", "--json")
    (losses,) = (check for check in report["checks"] if check["name"] == "losses")
    assert (code, losses["messages"]) == (0, ["Compared with demo 0.9."])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("sm90: 9.0", "sm90: 9.0, sm75: 7.5", "has no code for 7.5"),
        ("default: {cuda: 12.8}", "default: {cuda: 12.9}", "is for CUDA 12.8 and not 12.9"),
    ],
)
def test_a_published_file_that_is_another_thing_is_named(project, plan, publish, old, new, said):
    project.prepare()
    assert publish("--upload")[0] == 0
    assert "not the planned wheel" not in plan()[1]
    project.commit_version("{index: site}", "1.0", cuda=TWO_CUDAS)
    replace_in(project.matrix, old, new)
    code, text = plan()
    assert code == 0
    assert f"{DEFAULT} is published, but it is not the planned wheel: it {said}" in text
    assert "Add --ref v1.0" in text


@pytest.mark.parametrize("key", ["repository: '{}'", "index: {{url: '{}'}}"])
def test_a_destination_that_cannot_be_read_is_an_error(project, plan, key):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}/"
        project.commit_version(f"{{{key.format(url)}}}", "1.0")
        code, report = plan("--json")
    assert (code, report["code"]) == (1, "failed")


def test_a_stray_file_stops_a_release_before_its_build(project, cli):
    project.prepare()
    project.wheels.make(project.dist, "1.0+cu128.custom.sm80", "8.0")
    code, report = cli("build", "--all", "--for-release", "--matrix", project.matrix, "--json")
    assert (code, report["code"]) == (2, "wrong-file")


def test_names_as_other_tools_spell_them_count(project, plan, pypi):
    project.commit_version(f"{{repository: '{pypi.url}'}}", "1.0")
    for name in ("Demo-1.0.0.tar.gz", "Demo-1.0-py2.py3-none-any.whl"):
        pypi.add(name, b"")
    pypi.add(DEFAULT.replace("2_28", "2_34"), b"")
    assert files_of(plan("--json")[1]) == {DEFAULT}
    pypi.add(DEFAULT.replace("manylinux_2_28", "manylinux2014"), b"")
    assert not files_of(plan("--json")[1])


@pytest.fixture
def everywhere(project, github, pypi, serve, login, tmp_path):
    github.pages_url = serve(tmp_path / "deployed")
    return f"{{repository: '{pypi.url}', github: public, index: {{url: pages, files: github}}}}"


@pytest.mark.integration
def test_a_cut_release_is_completed_from_its_published_copies(
    project, github, pypi, publish, everywhere
):
    project.prepare(everywhere)
    github.refs["tags/v1.0"] = project.commit
    pypi.refused = lambda name: name != DEFAULT
    assert publish("--upload")[0] == 1
    drafted, pypi.refused = github.files("v1.0"), lambda name: False

    github.may_write = False  # as in a build job, which sees no draft
    assert DEFAULT not in project.build_missing()
    github.may_write = True
    project.rebuild(SM90, summary="Other bytes")
    assert "github contents" in failed(publish("--upload", "--json")[1])

    shutil.rmtree(project.dist)
    code, text = publish("--upload")
    assert code == 0, text
    assert github.files("v1.0") == drafted
    assert {name: file["data"] for name, file in pypi.files.items()} == {
        name: drafted[name] for name in (DEFAULT, PURE, SDIST)
    }
    listed = {entry.file for entry in read_catalog(project.folder / "site").files}
    assert listed == {name for name in drafted if name.endswith(".whl")}


@pytest.mark.integration
def test_a_release_from_before_wheelmill_gains_wheels(project, github, pypi, publish, everywhere):
    project.commit_version("{}", "1.0")
    git(project.folder, "tag", "release-1")
    github.refs["tags/release-1"] = project.commit
    old = [
        project.wheels.make(project.folder.parent / "old", "1.0+cu128" + label, gpus, tag=tag)
        for label, gpus, tag in [(".sm80", "8.0", "py3-none-linux_x86_64"), (".sm90", "9.0", LINUX)]
    ]
    github.add_release("release-1", {p.name: p.read_bytes() for p in old} | {SDIST: b"one"})
    pypi.add(SDIST, b"another", datetime.now(UTC) - timedelta(days=400))
    project.commit_version(everywhere, "2.0")

    new = project.build_missing("release-1")
    assert set(new) == {SM90.replace(".sm90", ""), DEFAULT, PURE}
    assert not github.downloads
    code, text = publish("--ref", "release-1", "--upload")
    assert code == 0, text
    assert (len(github.releases), list(pypi.files)) == (1, [SDIST])
    assert {*new, SM90} == {entry.file for entry in read_catalog(project.folder / "site").wheels}
    assert not project.build_missing("release-1")


@pytest.mark.integration
def test_what_github_hides_or_has_closed_stops_the_plan(project, github, plan, everywhere):
    project.commit_version(everywhere, "1.0")
    github.may_read_pages = False
    code, text = plan()
    assert (code, "pages: read" in text) == (1, True)
    github.pages_url = None
    assert len(files_of(plan("--json")[1])) == 6
    github.add_release("v1.0", {SDIST: b"one"})
    github.releases[0]["immutable"] = True
    code, text = plan()
    assert (code, "is immutable" in text) == (1, True)
