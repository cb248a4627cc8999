"""A farm's release never makes or sends again what an earlier one published."""

import shutil
import tarfile

import pytest

from helpers.projects import SAMPLES, commit_all, git, replace_in

pytestmark = pytest.mark.integration
MATRIX = """
packages: [{packages}]
cuda: 12.8
gpus: 9.0
tests: {{python: 3.12}}
release: {{version: {version}, github: public, index: {{files: github}}}}
"""


def test_a_second_release_has_only_the_new_package(github, cli, tmp_path):
    (farm := tmp_path / "farm").mkdir()
    for name in ("first", "second"):
        source = shutil.copytree(SAMPLES / "plain", tmp_path / f"{name}-1.0")
        replace_in(source / "setup.py", 'name="plain"', f'name="{name}"')
        (source / "PKG-INFO").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        with tarfile.open(farm / f"{source.name}.tar.gz", "w:gz") as sdist:
            sdist.add(source, source.name)
    (farm / ".gitignore").write_text("dist\nsite\n")
    git(farm, "init")
    matrix = farm / "matrix.yaml"

    def release(version, packages):
        matrix.write_text(MATRIX.format(version=version, packages=packages))
        shutil.rmtree(farm / "dist", ignore_errors=True)
        commit_all(farm)
        git(farm, "tag", f"v{version}")
        github.refs[f"tags/v{version}"] = git(farm, "rev-parse", "HEAD").strip()
        for words in ("build --all --for-release", "test --for-release", "publish --upload"):
            code, text = cli(*words.split(), "--matrix", matrix)
            assert code == 0, text
        return {name.partition("-")[0] for name in github.files(f"v{version}")}

    assert release(1, "first-1.0.tar.gz") == {"first"}
    github.downloads.clear()
    assert release(2, "first-1.0.tar.gz, second-1.0.tar.gz") == {"second"}
    assert [wheel.name[:6] for wheel in farm.glob("dist/*.whl")] == ["second"]
    assert not [name for name in github.downloads if name.startswith("first")]

    replace_in(matrix, "[first-1.0.tar.gz", "[{source: first-1.0.tar.gz, env: {A: b}}")
    code, report = cli("plan", "--for-release", "--matrix", matrix, "--json")
    assert (code, report["code"]) == (2, "conflict")
