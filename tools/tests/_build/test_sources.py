"""Other people's sources: fetched, pinned, patched and released as a farm."""

import hashlib
import json
import shutil
import tarfile
import uuid

import pytest

from helpers.building import PAIR, append, build, code_by_source
from helpers.projects import SAMPLES, commit_all, git, replace_in, wheelmill, wheelmill_json
from wheelmill._wheel.read import read_facts

pytestmark = pytest.mark.toolchain
PATCH = (
    "--- a/plain/__init__.py\n+++ b/plain/__init__.py\n@@ -1 +1,2 @@\n"
    ' """Its library is for ctypes."""\n+IS_PATCHED = True\n'
)


@pytest.fixture
def publish(tmp_path, serve):
    """Put the plain sample on an index of its own. Returns uv's setting for that."""
    address = serve(tmp_path)

    def publish(name, version, files=()):
        folder = shutil.copytree(SAMPLES / "plain", tmp_path / f"{name}-{version}")
        replace_in(folder / "setup.py", 'name="plain"', f'name="{name}"')
        replace_in(folder / "setup.py", '"1.0"', f'"{version}"')
        (folder / "PKG-INFO").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        for path, text in dict(files).items():
            (folder / path).write_text(text)
        page = tmp_path / "simple" / name
        page.mkdir(parents=True)
        with tarfile.open(sdist := page / f"{folder.name}.tar.gz", "w:gz") as tar:
            tar.add(folder, folder.name)
        sha256 = hashlib.sha256(sdist.read_bytes()).hexdigest()
        (page / "index.html").write_text(f'<a href="{sdist.name}#sha256={sha256}">{sdist.name}</a>')
        return {"UV_INDEX": f"{address}simple"}

    return publish


def unique(name):
    """What was solved for a name stays in the cache."""
    return f"{name}{uuid.uuid4().hex[:8]}"


def test_a_git_address_with_a_tag_a_subfolder_and_a_submodule(tmp_path):
    vendored, upstream = tmp_path / "vendored", tmp_path / "upstream"
    vendored.mkdir()
    (vendored / "factor.h").write_text("#pragma once\n")
    git(vendored, "init")
    commit_all(vendored)
    shutil.copytree(SAMPLES / "plain", upstream / "python")
    append(upstream / "python/kernel.cu", '#include "../vendored/factor.h"\n#include "given.h"\n')
    append(upstream / "python/setup.py", 'assert Path("../vendored").is_dir()\n')
    git(upstream, "init")
    git(upstream, "-c", "protocol.file.allow=always", "submodule", "add", vendored)
    commit_all(upstream)
    git(upstream, "tag", "v1")
    tagged = git(upstream, "rev-parse", "HEAD").strip()
    append(upstream / "python/kernel.cu", "#error later\n")
    commit_all(upstream)
    (tmp_path / "given.h").touch()
    allow = {"GIT_ALLOW_PROTOCOL": "file"}
    address = f"git+{upstream.as_uri()}@v1#subdirectory=python"
    built = build(tmp_path, "--extra-source", "given.h=given.h", source=address, **allow)
    record = built.facts.record
    assert (record.upstream.source, record.upstream.commit, record.commit) == (
        address,
        tagged,
        None,
    )
    assert record.recipe.extra_sources.keys() == {"given.h"}
    wrong = build(tmp_path, source=address.replace("@v1", "@v2"), expect=2, **allow)
    assert "no branch, tag or commit 'v2'" in wrong.said


@pytest.mark.integration
def test_a_farm_goes_from_matrix_to_index_and_grows(publish, tmp_path):
    first, second = unique("first"), unique("second")
    publish(first, "1.0", {"plain/extra.py": "import not_installed"})
    index = publish(second, "2.5")
    farm = tmp_path / "farm"
    farm.mkdir()
    (farm / "mark.patch").write_text(PATCH)
    (farm / ".gitignore").write_text("dist\nsite\n")
    (farm / "matrix.yaml").write_text(
        f"packages:\n- {first}==1.0\n- {{source: {second}==2.5, patches: mark.patch}}\n"
        f"cuda: 12.8\ngpus: 9.0\ntests: {{python: {PAIR.python}}}\n"
        "release: {version: 1, index: site}\n"
    )
    wheelmill(farm, "lock", **index)
    assert "127.0.0.1" not in (farm / "wheelmill.lock").read_text()
    git(farm, "init")
    commit_all(farm)
    git(farm, "tag", "v1")
    wheelmill(farm, "build", "--all", **index)
    assert "plain.extra (ModuleNotFoundError" in wheelmill(farm, "test", **index).stderr
    wheelmill(farm, "test", "--skip-imports", "plain.extra", **index)
    published = wheelmill(farm, "publish", "--upload", **index)
    assert f"Release 1 ({first} 1.0, {second} 2.5) goes to" in published.stdout
    wheels = {path.name.split("-")[0]: read_facts(path) for path in farm.glob("site/**/*.whl")}
    assert wheels.keys() == {first, second}
    assert code_by_source(wheels[first]) == {"kernel.cu": "9.0"}
    assert wheels[second].record.upstream.source == f"{second}==2.5"
    assert wheels[second].record.recipe.patches.keys() == {"mark.patch"}
    sizes = [wheels[name].files["plain/__init__.py"].size for name in (first, second)]
    assert sizes[1] - sizes[0] == len("IS_PATCHED = True\n")

    # A later commit changes no wheel whose recipe is the same, and the others are held to theirs.
    replace_in(farm / "matrix.yaml", "version: 1", "version: 2")
    commit_all(farm)
    statuses = {wheel["status"] for wheel in wheelmill_json(farm, "build", **index)["wheels"]}
    assert statuses == {"up to date"}
    replace_in(farm / "mark.patch", "True", "False")
    commit_all(farm)
    refusal = json.dumps(wheelmill_json(farm, "publish", expect=1, **index))
    assert refusal.count("was built with other patches") == 1


def test_a_patch_that_does_not_fit_is_an_error(sample_project):
    project = sample_project("plain")
    (project / "a.patch").write_text(PATCH.replace("ctypes", "cffi"))
    assert "Applying a.patch failed" in build(project, "--patch", "a.patch", expect=2).said


def test_an_import_that_the_wheel_does_not_require_is_named(sample_project):
    project = sample_project("plain")
    append(project / "plain/__init__.py", "__import__('iniconfig')\n")
    build(project)
    assert "--set dependencies=iniconfig" in wheelmill(project, "test", expect=1).stderr


def test_a_warning_about_a_module_is_not_taken_for_the_cause(sample_project):
    project, warning = sample_project("plain"), "No module named 'numpy'"  # as torch gives it
    append(project / "plain/__init__.py", f"__import__('warnings').warn({warning!r})\n1 / 0\n")
    build(project)
    said = wheelmill(project, "test", expect=1).stderr
    assert warning in said
    assert "dependencies=numpy" not in said


@pytest.mark.integration
def test_a_dependency_is_compiled_only_when_asked(publish, sample_project):
    name = unique("needed")
    script = f"from setuptools import setup\nsetup(name='{name}', version='1.0', py_modules=[])"
    index = publish(name, "1.0", {"setup.py": script})
    project = sample_project("plain")
    build(project, "--set", f"dependencies={name}")
    assert f"--from-source {name}" in wheelmill(project, "test", expect=1, **index).stderr
    wheelmill(project, "test", "--from-source", name, **index)
