"""Projects that have users already move their releases over, and every old command still works.

The three samples are shaped like the releases of gsplat, pytorch_scatter and NATTEN.
"""

import itertools
import shutil
from urllib.parse import quote

import pytest

from helpers.github import github, trusting_both
from helpers.projects import SAMPLES, commit_all, git, replace_in, wheelmill, wheelmill_json
from helpers.releases import clock, isolated
from helpers.servers import PASSWORD, USER, Installer, pypiserver
from helpers.wheelcraft import make_wheel
from helpers.workflow import Actions
from wheelmill._init.automation import RELEASE_WORKFLOW
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import RUNNING_PYTHON, cpython_tag
from wheelmill._wheel.read import read_facts

__all__ = ["clock", "github", "isolated", "pypiserver", "trusting_both"]
pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("isolated")]
OLD_TAG = f"{cpython_tag(RUNNING_PYTHON)}-linux_{Platform.host().machine}"


class Move:
    """A project, its site and its package repository, as they were before wheelmill."""

    def __init__(self, tmp_path, serve, repository, toolbox):
        self.project, self.site = tmp_path / "project", tmp_path / "served"
        self.url, self.repository = serve(self.site).rstrip("/"), repository
        self._venvs = (tmp_path / f"venv{number}" for number in itertools.count())
        self._torches = toolbox.cache.area("envs")

    def start(self, shape):
        for sample in ("legacy", f"moving/{shape}"):
            shutil.copytree(SAMPLES / sample, self.project, dirs_exist_ok=True)
        words = {"PYTHON": RUNNING_PYTHON, "SITE": self.url, "REPOSITORY": self.repository.url}
        for word, value in words.items():
            replace_in(self.project / "matrix.yaml", word, value)
        (self.project / ".gitignore").write_text("/dist/\n/site/\n/wheelhouse/\n")
        git(self.project, "init", "--initial-branch", "main")
        commit_all(self.project)

    def old_wheel(self, folder, name, version, tag=OLD_TAG):
        files = {"legacy_ops/__init__.py": "explain = 'old'\n"}
        return make_wheel(folder, files, name=name, version=version, tag=tag).name

    def old_page(self, path, *links):
        (self.site / path).parent.mkdir(parents=True, exist_ok=True)
        anchors = (f'<a href="{quote(a, safe="/:")}">{a.rpartition("/")[2]}</a>\n' for a in links)
        (self.site / path).write_text(f"<!DOCTYPE html>\n<html><body>{''.join(anchors)}</body>")

    def release(self, *flags):
        """And deploy it, in place of all that its folder held."""
        wheelmill(self.project, "build", "--all", *flags)
        wheelmill(self.project, "test")
        login = {"TWINE_USERNAME": USER, "TWINE_PASSWORD": PASSWORD}
        return wheelmill_json(self.project, "publish", "--upload", **login)

    def deploy(self, folder):
        shutil.rmtree(folder)
        shutil.move(self.project / "site", folder)

    def check(self, words, version, torch, does):
        """A user with that torch runs the command, with pip and with uv."""
        (installed,) = self._torches.glob(f"torch-{torch}-py{RUNNING_PYTHON}-*/")
        for tool in ("pip", "uv"):
            installer = Installer(tool, venv := next(self._venvs), f"{self.repository.url}simple/")
            (packages,) = venv.glob("lib/*/site-packages")
            for path in installed.iterdir():
                if path.suffix == ".dist-info":  # uv passes over a link to one
                    shutil.copytree(path, packages / path.name, dirs_exist_ok=True)
                elif not (packages / path.name).exists():
                    (packages / path.name).symlink_to(path)
            installer.install(*words.replace("SITE", self.url).split())
            assert installer.version_of(words.split()[0].partition("==")[0]) == version
            code = "from legacy_ops import explain as e; print(e(1) if callable(e) else e)"
            assert installer.evaluate(code).splitlines()[0] == does
            assert installer.version_of("torch") == torch


@pytest.fixture
def move(tmp_path, serve, pypiserver, toolbox):
    return Move(tmp_path, serve, pypiserver(), toolbox)


def test_pages_for_each_torch_and_cuda(move):
    move.start("find-links")
    for page, label in (("2.9.0+cu128", "pt29cu128"), ("2.9.0+cpu", "pt29cpu"), ("2.4.0+cpu", "")):
        folder = move.site / f"whl/torch-{page}"
        names = [
            move.old_wheel(folder, name, f"0.2+{label}".rstrip("+"))
            for name in ("gather", "sibling")
        ]
        move.old_page(f"whl/torch-{page}.html", *(f"{folder.name}/{name}" for name in names))
    move.old_page("whl/index.html", *(page.name for page in move.site.glob("whl/*.html")))
    for_mac = move.old_wheel(
        move.project / "wheelhouse", "gather", "0.3", "py3-none-macosx_11_0_arm64"
    )
    git(move.project, "tag", "0.3")
    move.release()
    move.deploy(move.site / "whl")

    for torch, cuda in itertools.product(("2.9.0", "2.9.1"), ("cpu", "cu128")):
        page = f"-f SITE/whl/torch-{torch}+{cuda}.html"
        move.check(f"gather {page}", f"0.3+pt29{cuda}", torch, "fine")
    for name in ("gather", "sibling"):
        page = "-f SITE/whl/torch-2.9.0+cu128.html"
        move.check(f"{name}==0.2 {page}", "0.2+pt29cu128", "2.9.0", "old")
    move.check("gather==0.2 -f SITE/whl/torch-2.4.0+cpu.html", "0.2", "2.9.0", "old")
    sent = {path.name for path in move.repository.folder.iterdir()}
    assert sent == {"gather-0.3.tar.gz", for_mac}
    assert list(move.site.rglob(for_mac))


@pytest.mark.usefixtures("trusting_both")
def test_one_page_of_whole_versions(move, github, serve, tmp_path):
    move.start("flat-page")
    elsewhere = serve(tmp_path / "downloads")
    labels = ("torch270cu126", "torch2100cu128")
    names = [move.old_wheel(tmp_path / "downloads", "window", f"0.2+{label}") for label in labels]
    move.old_page("index.html", *(elsewhere + name for name in names))
    git(move.project, "tag", "v0.3")
    github.refs["tags/v0.3"] = git(move.project, "rev-parse", "HEAD").strip()
    move.release()
    # The site itself is asked for the first, in case that host is another name of it.
    assert {path for path in serve.requests if path.endswith(".whl")} <= {f"/{quote(names[0])}"}
    assert not list(move.project.glob("site/**/window-0.2*"))
    move.deploy(move.site)

    for label in labels:
        move.check(f"window==0.2+{label} -f SITE", f"0.2+{label}", "2.10.0", "old")
    for cuda, gpus in (("cu126", ["8.0", "9.0"]), ("cu128", ["9.0", "12.0"])):
        version = f"0.3+torch2100{cuda}"
        move.check(f"window=={version} -f SITE", version, "2.10.0", "fine")
        (wheel,) = move.project.glob(f"dist/*{cuda}*.whl")
        facts = read_facts(wheel)
        assert [str(target.arch) for target in facts.record.targets] == gpus
        assert list(map(str, facts.torch_ranges)) == ["torch==2.10.*"]
        assert wheelmill_json(tmp_path, "verify", wheel)["ok"]


@pytest.mark.usefixtures("trusting_both")
def test_an_index_beside_the_docs_through_the_workflow(move, github, act, our_wheel, tmp_path):
    move.start("beside-docs")
    project, site = move.project, move.site
    old = move.old_wheel(site / "files", "splat", "0.2+pt210cu128")
    for page in ("whl/splat", "whl/pt210cu128/splat"):
        move.old_page(f"{page}/index.html", f"{move.url}/files/{old}")
    move.old_page("whl/index.html", "splat/")
    move.old_page("whl/pt210cu128/index.html", "splat/")
    (site / "index.html").write_text("The docs.")
    git(site, "init", "--initial-branch", "gh-pages")
    commit_all(site)
    git(project, "fetch", site, "gh-pages:gh-pages")
    github.pages_url, github.pages_folder, github.pages_branch = (
        f"{move.url}/",
        site,
        (project, "gh-pages"),
    )
    wheelmill(project, "init", "--wheelmill", our_wheel)
    commit_all(project)
    git(project, "tag", "v0.3")
    github.refs["tags/v0.3"] = git(project, "rev-parse", "HEAD").strip()
    secrets = {"TWINE_USERNAME": USER, "TWINE_PASSWORD": PASSWORD}
    actions = Actions(act, project, tmp_path / "runs", github, secrets)
    assert actions.push(RELEASE_WORKFLOW, "v0.3").results["have the index deployed"] == "success"

    git(project, "commit", "--allow-empty", "--message", "Go on")
    head = git(project, "rev-parse", "HEAD").strip()
    github.refs[head] = head
    nightly = actions.start(RELEASE_WORKFLOW, "schedule")
    assert nightly.results["have the index deployed"] == "success"
    (built,) = nightly.artifacts.glob("dist/*cu128*.whl")
    again = actions.dispatch(RELEASE_WORKFLOW, tag="v0.3").results
    assert [*again] == [
        "plan",
        "collect",
        "publish",
        *[*again][3:],
    ] and "failure" not in again.values()

    assert (site / "index.html").read_text() == "The docs."
    for words, version, does in (
        ("splat --index-url SITE/whl/pt210cu128", "0.3+pt210cu128", "fine"),
        ("splat==0.2 --index-url SITE/whl/pt210cu128", "0.2+pt210cu128", "old"),
        ("splat==0.3+pt210cu128 --index-url SITE/whl", "0.3+pt210cu128", "fine"),
        ("splat==0.2+pt210cu128 --index-url SITE/whl", "0.2+pt210cu128", "old"),
        ("splat", "0.3", "None"),
        ("splat --pre --index-url SITE/whl/nightly/pt210cu128", built.name.split("-")[1], "fine"),
    ):
        move.check(words, version, "2.10.0", does)
    assert built.name.startswith("splat-0.3.1.dev")
