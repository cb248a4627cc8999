"""The real gh, against a fake of GitHub's API."""

import shutil

import pytest

from helpers.github import TOKEN
from helpers.releases import DEFAULT, SM90
from helpers.servers import Installer
from wheelmill._index.catalog import read_catalog

pytestmark = pytest.mark.integration
WITH_INDEX = "{{github: {state}, index: {{url: pages, files: github}}}}"


@pytest.fixture
def prepare(project, github, serve, tmp_path):
    github.pages_url = serve(tmp_path / "deployed")

    def push(state="public", version="1.0", **options):
        project.prepare(WITH_INDEX.format(state=state), version, **options)
        github.refs |= dict.fromkeys((f"tags/v{version}", project.commit), project.commit)

    return push


@pytest.mark.parametrize("gives_digests", [True, False])
def test_a_release_is_public_only_when_whole(project, github, prepare, publish, gives_digests):
    prepare()
    github.gives_digests = gives_digests
    assert publish()[0] == 0
    assert not github.writes

    github.cut_upload = lambda name: name == DEFAULT
    code, text = publish("--upload")
    assert (code, "HTTP 502" in text) == (1, True)
    assert github.releases[0]["draft"]
    assert not (project.folder / "site").exists()

    github.cut_upload = None
    code, text = publish("--upload")
    assert code == 0, text
    assert f"Uploading {SM90} " not in text
    (release,) = github.releases
    assert not release["draft"]
    assert github.writes[-1].startswith("PATCH")
    files = github.files("v1.0")
    assert all(files[path.name] == path.read_bytes() for path in project.dist.glob("demo-*"))
    assert files[f"{SM90}.metadata"].startswith(b"Metadata-Version")


def test_the_index_installs_from_the_release_page(project, github, prepare, publish, tmp_path):
    for version in ("1.0", "1.1"):
        prepare(version=version)
        assert publish("--upload")[0] == 0
        shutil.rmtree(tmp_path / "deployed", ignore_errors=True)
        (project.folder / "site").rename(tmp_path / "deployed")
    assert not list((tmp_path / "deployed").rglob("*.whl"))
    pip = Installer("pip", tmp_path / "venv", f"{github.pages_url}cu128-sm90/")
    for version in ("1.0", "1.1"):
        pip.install(f"demo=={version}")
        assert pip.version_of("demo") == f"{version}+cu128.sm90"


def test_a_draft_holds_the_index_back(project, github, prepare, publish):
    prepare("draft")
    code, text = publish("--upload")
    assert code == 0
    assert "The index is not written" in text
    assert github.releases[0]["draft"]
    assert not (project.folder / "site").exists()

    github.releases[0]["draft"] = False
    github.writes.clear()
    assert publish("--upload")[0] == 0
    assert not github.writes
    assert "/download/v1.0/" in (project.folder / "site/cu128/demo/index.html").read_text()


def test_damage_on_the_way_keeps_the_draft(github, prepare, publish):
    prepare()
    github.damages_uploads = True
    code, text = publish("--upload")
    assert (code, "GitHub does not hold the bytes" in text) == (1, True)
    assert github.releases[0]["draft"]


def test_a_second_release_stops_without_the_deployed_index(project, github, prepare, publish):
    prepare()
    assert publish("--upload")[0] == 0
    (project.folder / "site").rename(project.folder.parent / "never deployed")
    prepare(version="1.1", gpus="{sm90: 9.0}")
    code, text = publish("--upload")
    assert code == 1
    assert "There is no previous index" in text
    assert "demo 1.0 had GPU 8.0" in text
    assert len(github.releases) == 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"private": True}, "is private, so the index cannot link"),
        ({"refs": {}}, "GitHub does not have the tag v1.0. Push it."),
        ({"refs": {"tags/v1.0": "0" * 40}}, "the tag v1.0 is at another commit"),
        ({"pages_url": None}, "GitHub Pages is not set up"),
    ],
)
def test_what_github_shows_can_stop_a_release(github, prepare, publish, change, complaint):
    prepare()
    vars(github).update(change)
    code, text = publish("--upload")
    assert (code, complaint in text) == (1, True)
    assert not github.writes


def test_a_wrong_token_is_named_but_not_shown(prepare, publish, monkeypatch):
    prepare()
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", f"not-{TOKEN}")
    code, text = publish("--upload")
    assert (code, "Bad credentials (HTTP 401). Set GH_TOKEN" in text) == (1, True)
    assert TOKEN not in text


def deploy(project, tmp_path):
    """As from a runner, which keeps nothing."""
    shutil.rmtree(tmp_path / "deployed", ignore_errors=True)
    (project.folder / "site").rename(tmp_path / "deployed")


@pytest.mark.parametrize(("files", "lost"), [("github", "1.1"), ("beside", "0.9")])
def test_a_release_whose_site_was_never_deployed_is_kept(
    project, github, prepare, publish, tmp_path, files, lost
):
    for version in ("1.0", lost, "1.2"):
        project.prepare(f"{{github: public, index: {{url: pages, files: {files}}}}}", version)
        github.refs[f"tags/v{version}"] = project.commit
        code, text = publish("--upload")
        assert code == 0, text
        if version == lost:
            shutil.rmtree(project.folder / "site")
        else:
            deploy(project, tmp_path)
    assert f"The index lacks demo {lost}. It is restored" in text
    releases = read_catalog(github.pages_url).releases("demo")
    assert [len(wheels) for wheels in releases.values()] == [5, 5, 5]
    user = Installer("pip", tmp_path / "venv", f"{github.pages_url}cu128-sm90/")
    user.install(f"demo=={lost}")
    assert user.version_of("demo") == f"{lost}+cu128.sm90"


def test_a_deployment_that_pages_ignores_is_found(project, github, prepare, publish, cli, tmp_path):
    site, github.pages_folder = project.folder / "site", tmp_path / "deployed"
    prepare()
    assert publish("--upload")[0] == 0
    prepare(version="1.1")
    github.deploy_pages(site, project.commit, "branch")
    assert publish("--upload")[0] == 0
    github.deploy_pages(site, project.commit, "tag")
    code, text = cli("confirm", site)
    assert (code, "serves an old index, without demo 1.1" in text) == (1, True)
    github.deploy_pages(site, project.commit, "branch")
    assert cli("confirm", site)[0] == 0


def test_another_site_on_pages_is_not_replaced_unasked(project, github, prepare, publish, tmp_path):
    (tmp_path / "deployed").mkdir()
    (tmp_path / "deployed/index.html").write_text("The manual")
    prepare()
    code, text = publish("--upload")
    assert (code, "serves another site" in text, github.writes) == (1, True, [])
    project.prepare("{github: public, index: {url: pages, first: 1.0}}")
    github.refs["tags/v1.0"] = project.commit
    assert publish()[0] == 0


def test_a_tagged_release_names_no_target_commit(github, prepare, publish):
    prepare()
    github.has_other_workflows = True
    code, text = publish("--upload")
    assert code == 0, text
    assert "target_commitish" not in github.releases[0]


@pytest.mark.parametrize("kind", ["primary", "secondary", "secondary with Retry-After"])
def test_the_rate_limit_is_waited_for(github, prepare, publish, clock, kind):
    prepare()
    github.limited_from, github.limited_until, github.limit_kind = "?name=", 150, kind
    code, text = publish("--upload")
    assert code == 0, text
    assert text.count("rate limit is reached") == (2 if kind == "secondary" else 1)
    assert 150 <= clock.now <= 180


def test_a_long_rate_limit_is_not_blamed_on_the_token(github, prepare, publish, clock):
    prepare()
    github.limited_from, github.limited_until = "?name=", 3000
    code, text = publish("--upload")
    assert (code, "again in 50 min" in text, "GH_TOKEN" in text) == (1, True, False)
    clock.now = 3000
    assert publish("--upload")[0] == 0


def test_files_that_are_served_late_are_waited_for(project, github, prepare, publish):
    prepare()
    github.download_delay = 400
    code, text = publish("--upload")
    assert (code, "does not serve" in text) == (1, True)
    assert not (project.folder / "site").exists()
    code, text = publish("--upload")
    assert code == 0, text
    assert all(entry.metadata_sha256 for entry in read_catalog(project.folder / "site").wheels)
