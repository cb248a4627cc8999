"""Nightlies' versions, and sources that are taken from a tag."""

import zipfile

import pytest
from packaging.version import Version

from helpers.projects import commit_all, git, replace_in, wheelmill, wheelmill_json
from wheelmill._project.version import nightly_version, released_versions

SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
DYNAMIC = SETUPTOOLS + '[project]\nname = "ops"\ndynamic = ["version"]\n[tool.setuptools.dynamic]\n'
SETUP = "from setuptools import setup\n{}\nsetup(name='ops', version={}, packages=['ops'])\n"
WAYS = {
    "pyproject": {"pyproject.toml": SETUPTOOLS + '[project]\nname = "ops"\nversion = "1.2"\n'},
    "constant": {"setup.py": SETUP.format("V = '1.2'", "V")},
    "attribute": {"pyproject.toml": DYNAMIC + 'version = {attr = "ops.__version__"}\n'},
    "computed": {"setup.py": SETUP.format("", "'.'.join(map(str, (1, 2)))")},
    "scm": {
        "pyproject.toml": DYNAMIC.replace('["setuptools"]', '["setuptools", "setuptools-scm"]')
        + "[tool.setuptools_scm]\n"
    },
}


@pytest.mark.parametrize(
    ("own", "tags", "start"),
    [
        ("1.0", "", "1.0"),
        ("1.1", "v1.0 v0.9 docs 20240101 v1.2.dev3", "1.1"),
        ("1.0", "v1.0", "1.0.1"),
        ("1.0.0.dev0", "1.0.0", "1.0.1"),
        ("1.0", "v1.0 v1.4.2", "1.4.3"),
        ("2.0rc1", "v2.0rc1", "2.0rc2"),
        ("2.0", "v2.0rc1", "2.0rc2"),
        ("2.8.3.post1", "v2.8.3.post1", "2.8.4"),
        ("1.2.3.4", "v1.2.3.4", "1.2.3.5"),
    ],
)
def test_a_nightly_sorts_above_every_release(own, tags, start):
    released = released_versions(tags.split(), "v{version}")
    nightly = nightly_version(Version(own), released, 86400)
    assert nightly == f"{start}.dev19700102000000"
    assert all(Version(nightly) > release for release in released)


def released(folder, files):
    (folder / "ops").mkdir(parents=True)
    for name, text in {"ops/__init__.py": '__version__ = "1.2"\n', **files}.items():
        (folder / name).write_text(text)
    (folder / ".gitignore").write_text("dist\n")
    git(folder, "init")
    commit_all(folder)
    git(folder, "tag", "v1.2")
    (folder / "matrix.yaml").write_text("packages: {path: ., pure: true}\ncuda: cpu\n")
    commit_all(folder)
    return folder


@pytest.mark.integration
@pytest.mark.parametrize("way", WAYS)
def test_a_nightly_from_any_way_of_stating_a_version(tmp_path, way):
    built = wheelmill_json(released(tmp_path, WAYS[way]), "build", "--all", "--nightly")
    (wheel,) = built["wheels"]
    version = wheel["wheel"].split("-")[1]
    assert Version("1.2") < Version(version) and Version(version).is_devrelease
    metadata = zipfile.ZipFile(tmp_path / wheel["path"]).read(f"ops-{version}.dist-info/METADATA")
    assert f"\nVersion: {version}\n" in metadata.decode()
    has_sdist = way not in ("attribute", "computed")
    assert built["sdists"] == [f"dist/ops-{version}.tar.gz"] * has_sdist


@pytest.mark.parametrize("command", ["plan", "build"])
@pytest.mark.parametrize("option", ["--depth=1", "--no-tags"])
def test_a_nightly_needs_the_tags(tmp_path, option, command):
    full = released(tmp_path / "full", WAYS["pyproject"])
    git(tmp_path, "clone", option, full.as_uri(), "shallow")
    refusal = wheelmill_json(tmp_path / "shallow", command, "--nightly", expect=2)
    assert refusal["code"] == "shallow-clone"


@pytest.fixture
def moved_on(tmp_path, scratch_cache, monkeypatch):
    monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(scratch_cache))
    folder = released(tmp_path / "ops", WAYS["pyproject"])
    replace_in(folder / "pyproject.toml", "1.2", "1.3")
    commit_all(folder)
    return folder


@pytest.mark.parametrize("ref", ["v1.2", "refs/tags/v1.2"])
def test_the_plan_of_a_tag_from_before_the_matrix(moved_on, ref):
    assert wheelmill_json(moved_on, "plan", "--ref", ref)["sdists"] == ["ops-1.2.tar.gz"]
    assert wheelmill_json(moved_on, "plan", "--ref", "")["sdists"] == ["ops-1.3.tar.gz"]
    assert not git(moved_on, "status", "--porcelain")


def test_a_ref_that_cannot_be_meant(moved_on):
    unknown = wheelmill_json(moved_on, "plan", "--ref", "1.2", expect=2)
    assert unknown["code"] == "unknown-name" and "'v1.2'" in unknown["error"]
    both = wheelmill_json(moved_on, "plan", "--ref", "v1.2", "--nightly", expect=2)
    assert both["code"] == "bad-usage"


@pytest.mark.toolchain
def test_a_tag_is_built_with_its_submodules_as_they_were(moved_on, tmp_path):
    inner = tmp_path / "inner"
    inner.mkdir()
    git(inner, "init")
    (inner / "old.py").touch()
    commit_all(inner)
    git(moved_on, "-c", "protocol.file.allow=always", "submodule", "add", inner, "ops/inner")
    commit_all(moved_on)
    git(moved_on, "tag", "v1.3")
    tagged = wheelmill_json(moved_on, "build")["wheels"][0]["sha256"]
    git(moved_on / "ops/inner", "mv", "old.py", "new.py")
    commit_all(moved_on / "ops/inner")
    commit_all(moved_on)
    inner.rename(tmp_path / "gone")
    (moved_on / "ops/uncommitted.py").touch()
    wheelmill(moved_on, "build")
    assert wheelmill_json(moved_on, "build", "--ref", "v1.3")["wheels"][0]["sha256"] == tagged
