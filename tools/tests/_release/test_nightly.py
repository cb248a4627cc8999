"""Nightlies on GitHub: a place of their own, from which old ones go."""

import re
import shutil

import pytest

from helpers.projects import git
from wheelmill._index.catalog import read_catalog
from wheelmill._release import nightly
from wheelmill._release.model import release_of

ONE_GROUP = "{sm90: 9.0}"


@pytest.fixture
def night(project, github, publish, serve, tmp_path):
    """Publish a new commit's nightly, and give its version."""
    github.pages_url = serve(deployed := tmp_path / "deployed")

    def run(index=", index: {url: pages, files: github, auto: false}", deploys=True):
        release = f"{{github: public, nightly: {{keep: 2}}{index}}}"
        project.prepare(release, gpus=ONE_GROUP, nightly=True)
        github.refs[project.commit] = project.commit
        code, text = publish("--upload", "--nightly")
        assert code == 0, text
        if index and deploys:
            shutil.rmtree(deployed, ignore_errors=True)
            shutil.copytree(project.folder / "site", deployed)
        shutil.rmtree(project.folder / "site", ignore_errors=True)
        return project.plan.variants[0].version

    return run


def versions(github):
    names = (asset["name"].removesuffix(".metadata") for asset in github.assets)
    return sorted({str(release_of(name)[1]) for name in names})


@pytest.mark.integration
def test_an_old_nightly_goes_once_no_index_links_to_it(project, github, night, publish):
    made = [night(), night(), night(deploys=False), night()]
    assert versions(github) == made, "the served index still linked to the first two"
    made.append(night())
    served = read_catalog(github.pages_url).files
    assert {entry.file for entry in served} <= github.files("nightly").keys()
    assert made[0] not in versions(github)
    (release,) = github.releases
    assert (release["prerelease"], release["make_latest"]) == (True, "false")

    assert not project.build_missing(nightly=True)
    assert publish("--upload", "--nightly")[0] == 0
    assert versions(github) == made[-2:]


@pytest.mark.integration
@pytest.mark.parametrize("hindrance", ["immutable", "full"])
def test_a_closed_release_gets_a_successor_and_goes_with_its_tag(
    github, night, hindrance, monkeypatch
):
    if hindrance == "immutable":
        github.is_immutable, github.burnt_tags = True, {"nightly"}
    else:
        monkeypatch.setattr(nightly, "MAX_ASSETS", 6)
    made = [night(index="") for _ in range(3)]
    assert versions(github) == made[-2:]
    tags = {f"tags/{release['tag_name']}" for release in github.releases}
    assert len(tags) == 2
    assert tags == {ref for ref in github.refs if ref.startswith("tags/")}
    assert all(re.fullmatch(r"tags/nightly-[a-z]+", tag) for tag in tags)


def test_a_nightly_neither_loses_nor_counts_as_the_previous_release(project, publish):
    project.prepare(nightly=True)
    assert publish("--upload", "--nightly")[0] == 0
    project.prepare(gpus=ONE_GROUP)
    assert publish("--upload")[0] == 0
    project.prepare(gpus="{sm80: 8.0}", nightly=True)
    assert publish("--nightly")[0] == 0


def test_a_nightly_below_an_untagged_release_is_refused(project, publish):
    project.prepare()
    assert publish("--upload")[0] == 0
    git(project.folder, "tag", "--delete", "v1.0")
    project.prepare(nightly=True)
    code, report = publish("--nightly", "--json")
    failed = [check["name"] for check in report["checks"] if check["outcome"] == "failed"]
    assert (code, failed) == (1, ["version"])
