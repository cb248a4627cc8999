"""Wheels of other tools join a release."""

import shutil

import pytest

from helpers.releases import DEFAULT, MAC, PURE, SDIST, metadata
from helpers.wheelcraft import LINUX, make_wheel
from wheelmill._index.catalog import read_catalog

RELEASE = "{index: site, extra-wheels: wheelhouse/*.whl}"


def failed(report):
    return {check["name"] for check in report["checks"] if check["outcome"] == "failed"}


def listed(project):
    return {entry.file for entry in read_catalog(project.folder / "site").wheels}


@pytest.mark.parametrize(
    ("pattern", "folder"),
    [
        ("wheelhouse/**/*", "wheelhouse/mac"),
        ("dist/*.whl", "dist"),
        ("dist/**/*.whl", "dist/mac"),
        ("*macosx*.whl", "dist"),
    ],
)
def test_an_extra_wheel_is_listed_attested_and_not_needed_again(project, publish, pattern, folder):
    project.prepare(f"{{index: site, extra-wheels: '{pattern}'}}")
    assert failed(publish("--json")[1]) == {"extra wheels"}
    extra = project.add_extra(folder=folder)
    extra.with_name(f"{extra.name}.publish.attestation").write_text("{}")
    code, report = publish("--json")
    assert (code, report["extra_wheels"]) == (0, [extra.name])
    assert f"  {extra.name}\n" in (project.dist / ".subjects.sha256").read_text()
    assert publish("--upload")[0] == 0
    assert extra.name in listed(project)

    shutil.rmtree(project.folder / folder)
    assert publish("--upload")[0] == 0


def _spoil(members):
    members["demo/__init__.py"] = b"# Changed after RECORD was written"


@pytest.mark.parametrize(
    "make",
    [
        lambda project: project.add_extra("0.9"),
        lambda project: project.add_extra(tag=LINUX),
        lambda project: project.add_extra("1.0+cu128", tag="py3-none-linux_x86_64"),
        lambda project: project.add_extra("1.0+auto"),
        lambda project: project.add_extra(edit=_spoil),
        lambda project: project.add_extra(files={"demo-1.0.dist-info/METADATA": metadata("1.1")}),
        lambda project: make_wheel(project.folder / "wheelhouse", {}, name="other", tag=MAC),
    ],
    ids=["version", "planned", "as planned", "auto", "gate", "metadata", "package"],
)
def test_an_unfit_extra_wheel_stops_the_release(project, publish, make):
    make(project.prepare(RELEASE))
    code, report = publish("--upload", "--json")
    assert (code, failed(report)) == (1, {"extra wheels"})
    assert not (project.folder / "site").exists()


def test_the_packages_waivers_hold_for_an_extra_wheel(project, publish):
    project.prepare(RELEASE).add_extra(edit=_spoil)
    with (project.folder / "pyproject.toml").open("a") as pyproject:
        pyproject.write('waivers = [{code = "record/mismatch", reason = "Signed later"}]\n')
    assert publish()[0] == 0


def test_a_wheel_in_dist_that_no_pattern_names_is_a_stray(project, publish):
    project.prepare(RELEASE).add_extra()
    project.add_extra("1.0+rocm7", tag=LINUX, folder="dist")
    assert failed(publish("--json")[1]) == {"files"}


def test_the_test_command_passes_over_an_extra_wheel(project, cli):
    project.commit_version("{index: site, extra-wheels: dist/*.whl}", "1.0")
    project.add_extra(folder="dist")
    code, report = cli("test", "--matrix", project.matrix, "--json")
    assert (code, report["results"]) == (0, [])


@pytest.mark.integration
def test_each_destination_gets_those_that_it_takes(project, publish, github, pypi, login):
    project.prepare(f"{{repository: '{pypi.url}', github: public, {RELEASE[1:]}")
    github.refs["tags/v1.0"] = project.commit
    mac, rocm = project.add_extra(), project.add_extra("1.0+rocm7", tag=LINUX)
    bare = project.add_extra(tag="py3-none-linux_riscv64")
    assert publish()[0] == 0
    to_sign = (project.dist / ".repository-files").read_text().splitlines()
    assert to_sign == [str(mac), *(str(project.dist / name) for name in (DEFAULT, PURE, SDIST))]
    code, text = publish("--upload")
    assert code == 0, text
    assert set(pypi.files) == {mac.name, DEFAULT, PURE, SDIST}
    assert {mac.name, rocm.name, bare.name} <= listed(project) & github.files("v1.0").keys()
