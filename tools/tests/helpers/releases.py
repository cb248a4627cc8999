"""A project with a finished dist/, made in a moment from libraries that were really compiled."""

import io
import shutil
import tarfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

import wheelmill
from helpers.projects import git
from helpers.wheelcraft import LIBRARY, LINUX, make_wheel
from wheelmill._base import http
from wheelmill._base.calls import Reporter
from wheelmill._base.files import sha256_file
from wheelmill._build.project import open_matrix
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.gpus import format_targets
from wheelmill._wheel.evidence import Evidence, save_evidence
from wheelmill._wheel.record import BuildRecord

ALL_GPUS = "8.0;9.0+PTX"
SM80 = f"demo-1.0+cu128.sm80-{LINUX}.whl"
SM90 = f"demo-1.0+cu128.sm90-{LINUX}.whl"
DEFAULT = f"demo-1.0-{LINUX}.whl"
GROUPS = "{sm80: 8.0, sm90: 9.0}"
MAC = "py3-none-macosx_14_0_arm64"
PURE = "demo-1.0-py3-none-any.whl"
SDIST = "demo-1.0.tar.gz"
_PYPROJECT = """
[project]
name = "demo"
version = "{version}"
[tool.wheelmill]
python-tag = "py3-none"
pure-env = {{}}
"""
_MATRIX = """
packages: [.]
cuda: {cuda}
gpus: {gpus}
default: {{cuda: 12.8}}
release: {release}
"""
_INHERITED = (
    "GITHUB_REF",
    "GITHUB_REPOSITORY",
    "GITHUB_OUTPUT",
    "GH_HOST",
    "TWINE_USERNAME",
    "TWINE_PASSWORD",
)


def metadata(
    version,
    requires=(),
    summary="A demo",
    description="Words.",
    python=">=3.10",
    format="2.1",
    headers=(),
):
    head = [
        *(
            f"Metadata-Version: {format}",
            "Name: demo",
            f"Version: {version}",
            f"Summary: {summary}",
        ),
        *(f"Requires-Python: {python}", "Description-Content-Type: text/plain"),
        *(f"Requires-Dist: {requirement}" for requirement in requires),
        *headers,
    ]
    return "\n".join([*head, "", description])


def record_as_tested(path, levels=("inspected", "imported")):
    for level in levels:
        save_evidence(path.parent, Evidence(path.name, sha256_file(path), level, "passed"))


class Wheels:
    """Makes wheels of the package `demo`."""

    def __init__(self, compiler):
        self._compiler = compiler

    def make(
        self, folder, version, gpus, *, tag=LINUX, record=None, extra=None, flags=(), **fields
    ):
        files = {f"demo-{version}.dist-info/METADATA": metadata(version, **fields), **(extra or {})}
        if gpus:
            files[LIBRARY] = self._compiler.library(self._compiler.cuda("scale", gpus, *flags))
        tag = tag if gpus else "py3-none-any"
        return make_wheel(folder, files, version=version, tag=tag, record=record)

    def release(self, folder, version, **fields):
        for label, gpus in {".sm80": "8.0", ".sm90": "9.0", "": ALL_GPUS}.items():
            self.make(folder, f"{version}+cu128{label}", gpus, **fields)
        self.make(folder, version, None, **fields)
        return folder


class Project:
    def __init__(self, folder, wheels):
        self.folder, self.dist, self.wheels = folder, folder / "dist", wheels
        self.matrix = folder / "matrix.yaml"
        folder.mkdir()
        (folder / ".gitignore").write_text("/dist/\n/site/\n/wheelhouse/\n")
        self._time = 1_800_000_000
        git(folder, "init")

    def prepare(self, release="{index: site}", version="1.0", gpus=GROUPS, nightly=False):
        """Commit and tag a version, and leave in dist/ what a build and a test would."""
        self.commit_version(release, version, gpus)
        if not nightly:
            git(self.folder, "tag", "--force", f"v{version}")
        self.plan = make_plan(load_matrix(self.matrix), nightly=nightly)
        return self.build([*(variant.wheel for variant in self.plan.variants), *self.plan.sdists])

    def commit_version(self, release, version, gpus=GROUPS, cuda="12.8"):
        """Each commit is a minute after the last, since a nightly's number is its commit's time."""
        (self.folder / "pyproject.toml").write_text(_PYPROJECT.format(version=version))
        self.matrix.write_text(_MATRIX.format(gpus=gpus, release=release, cuda=cuda))
        self._time += 60
        git(self.folder, "add", "--all")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GIT_COMMITTER_DATE", f"{self._time} +0000")
            git(self.folder, "commit", "--allow-empty", "--message", "Sample")
        self.commit = git(self.folder, "rev-parse", "HEAD").strip()

    def build_missing(self, ref=None, nightly=False):
        """As on a fresh runner. Gives the names of what `plan --missing` lists."""
        missing = wheelmill.Project.open(self.matrix, ref=ref).plan(missing=True, nightly=nightly)
        self.plan = open_matrix(self.matrix, Reporter(), ref=ref).plan(nightly=nightly)
        self.commit = git(self.folder, "rev-parse", ref or "HEAD").strip()
        self.build(names := [*(variant.wheel for variant in missing.variants), *missing.sdists])
        return names

    def build(self, names):
        shutil.rmtree(self.dist, ignore_errors=True)
        for name in names:
            if name.endswith(".whl"):
                self.rebuild(name)
            else:
                self.make_sdist(self.plan.variants[0].version)
        return self

    def add_extra(self, version="1.0", tag=MAC, folder="wheelhouse", **options):
        """A wheel as another tool would make it, with no record."""
        files = {
            f"demo-{version}.dist-info/METADATA": metadata(version),
            **options.pop("files", {}),
        }
        return make_wheel(self.folder / folder, files, version=version, tag=tag, **options)

    def rebuild(self, name, *, tested=True, record=None, **options):
        variant = next(variant for variant in self.plan.variants if variant.wheel == name)
        sound = BuildRecord(variant.label, variant.label.cuda, variant.targets, commit=self.commit)
        options |= {"record": replace(sound, **record or {}), "tag": variant.tag}
        gpus = format_targets(variant.targets)
        path = self.wheels.make(self.dist, variant.full_version, gpus, **options)
        if tested:
            record_as_tested(path)
        return path

    def make_sdist(self, version, extra=None):
        path = self.dist / f"demo-{version}.tar.gz"
        self.dist.mkdir(exist_ok=True)
        with tarfile.open(path, "w:gz") as archive:
            members = {"PKG-INFO": metadata(version), "pyproject.toml": "", **(extra or {})}
            for name, text in members.items():
                member = tarfile.TarInfo(f"demo-{version}/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        origin = {"commit": self.commit, "dirty": "false"}
        save_evidence(self.dist, Evidence(path.name, sha256_file(path), "built", "passed", origin))


@pytest.fixture(scope="session")
def wheels(compiler):
    return Wheels(compiler)


@pytest.fixture
def isolated(monkeypatch):
    """No login, repository or tag of the developer or of the CI run reaches a test."""
    for name in _INHERITED:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.null.Keyring")


@pytest.fixture
def clock(monkeypatch):
    """Waiting for a server takes no time, and moves `now`, which the fake servers go by."""
    time = SimpleNamespace(now=0, on_pause=lambda: None)

    def pause(seconds):
        time.now += seconds
        time.on_pause()

    monkeypatch.setattr(http, "pause", pause)
    return time


@pytest.fixture
def project(tmp_path, wheels, isolated):
    return Project(tmp_path / "demo", wheels)
