"""Releases to a folder, and dry runs towards loopback: nothing here can leave the machine."""

import json
import shutil
import socket
from dataclasses import replace

import pytest

from helpers.projects import commit_all, git, replace_in
from helpers.releases import DEFAULT, SDIST, SM80, SM90
from wheelmill._base.calls import Reporter
from wheelmill._base.files import sha256_file
from wheelmill._index import auto
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._release.contents import (
    check_tag,
    commit_problems,
    evidence_problems,
    file_problems,
    read_release,
)
from wheelmill._release.destinations import open_destinations
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import Label
from wheelmill._wheel.evidence import Evidence, save_evidence


def read(project):
    return read_release(project.plan, project.dist)


def problems(project):
    release, demands = read(project), project.plan.matrix.spec.release.gpu_evidence
    found = [*file_problems(release, release.planned), *commit_problems(release)]
    return "\n".join([*found, *evidence_problems(release, demands)])


def add_result(dist, name, level, outcome, **environment):
    result = Evidence(name, sha256_file(dist / name), level, outcome, environment, "a detail")
    save_evidence(dist, result)


def outcomes(report):
    return {check["name"]: check["outcome"] for check in report["checks"]}


def test_a_dry_run_writes_nothing_and_an_upload_writes_what_it_said(project, publish):
    project.prepare()
    code, report = publish("--json")
    assert (code, report["uploaded"]) == (0, False)
    assert set(outcomes(report).values()) == {"passed"}
    assert not (project.folder / "site").exists()

    assert publish("--upload")[0] == 0
    said = {file["file"]: file["sha256"] for file in report["destinations"][0]["files"]}
    assert said == {p.name: sha256_file(p) for p in (project.folder / "site").rglob("*.whl")}
    assert (len(said), sum("+auto" in name for name in said)) == (9, 4)


def test_every_fault_is_reported_at_once(project, publish):
    project.prepare()
    (project.dist / SM90).unlink()
    project.rebuild(SM80, tested=False, record={"dirty": True}, description="")
    code, report = publish("--upload", "--json")
    failed = {name for name, outcome in outcomes(report).items() if outcome == "failed"}
    assert (code, failed) == (1, {"files", "commit", "evidence", "twine check"})
    assert not (project.folder / "site").exists()


def test_what_a_dry_run_skips_stops_an_upload(project, publish):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}/"
        project.prepare(f"{{repository: '{url}', github: public}}")
        git(project.folder, "tag", "--delete", "v1.0")
        dry, real = publish("--json"), publish("--json", "--upload")
    assert (dry[0], real[0]) == (0, 1)
    for name in ("tag", "github contents", "repository contents", "losses"):
        assert (outcomes(dry[1])[name], outcomes(real[1])[name]) == ("skipped", "failed")
    assert "github: {repository: OWNER/NAME}" in json.dumps(dry[1])


def test_a_lost_gpu_needs_accepting(project, publish):
    project.prepare()
    assert publish("--upload")[0] == 0
    project.prepare("{index: site, accept-loss: sm_80}", "1.1", "{sm90: 9.0}")
    code, text = publish("--upload", "--accept-loss", "8.6")
    assert code == 1
    assert "demo 1.0 had GPU 8.9 (RTX 4090) on linux-x86_64" in text
    assert "GPU 8.0" not in text
    code, text = publish("--upload", "--accept-loss", "8.6", "--accept-loss", "89")
    assert (code, "Accepted: GPU 8.0 (A100)" in text) == (0, True)
    page = (project.folder / "site/cu128-sm90/demo/index.html").read_text()
    assert page.count("<a ") == 2


def test_a_served_index_that_is_gone_stops_the_release(project, publish, serve, tmp_path):
    project.prepare(f"{{index: {{url: '{serve(tmp_path / 'served')}'}}}}")
    code, text = publish("--upload")
    assert (code, "add --new-index" in text) == (1, True)
    assert publish("--upload", "--new-index")[0] == 0


def test_a_matrix_with_no_destination_says_so(project, publish):
    project.prepare("{}")
    code, text = publish()
    assert (code, "matrix.yaml:6: This release has no destination" in text) == (2, True)


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ({}, ""),
        ({"publishable": False}, "built for local use only"),
        ({"targets": parse_targets("8.6")}, "built as cu128.sm80 for 8.6, but the plan has"),
        ({"commit": "f" * 40}, "is from commit ffffffffff, but the tag v1.0 is at"),
        ({"commit": None}, "no known commit"),
        ({"dirty": True}, "uncommitted changes"),
    ],
)
def test_build_records(project, record, complaint):
    project.prepare().rebuild(SM80, record=record)
    found = problems(project)
    assert complaint in found
    assert bool(found) == bool(complaint)


def test_only_planned_files_and_their_attestations_may_be_there(project):
    project.prepare()
    for name in (f"{SDIST}.publish.attestation", "demo-0.9.tar.gz"):
        (project.dist / name).write_text("{}")
    assert problems(project).startswith("demo-0.9.tar.gz is not in the plan for 1.0")
    assert "attestation" not in problems(project)


def test_a_damaged_wheel_is_a_finding_among_the_others(project):
    project.prepare()
    (project.dist / SM80).write_bytes((project.dist / SM80).read_bytes()[:-100])
    assert "not a complete zip file" in problems(project)
    assert f"{SM80} changed after its test" in problems(project)


def test_a_moved_tag_disowns_the_sdist_too(project):
    project.prepare()
    replace_in(project.matrix, "packages", "# Changed\npackages")
    commit_all(project.folder)
    assert not problems(project)
    git(project.folder, "tag", "--force", "--annotate", "--message", "One", "v1.0")
    assert f"{SDIST} is from commit {project.commit[:10]}" in problems(project)


def test_a_run_for_another_tag_fails(project, monkeypatch):
    project.prepare()
    monkeypatch.setenv("GITHUB_REF", "refs/tags/v2.0")
    assert check_tag(read(project)).outcome == "failed"


def test_a_skipped_smoke_test_is_no_pass(project):
    project.prepare().rebuild(SM80, tested=False, summary="Rebuilt")
    assert f"{SM80} changed after its test" in problems(project)
    add_result(project.dist, SM80, "inspected", "passed")
    assert f"{SM80} has no result of its smoke test" in problems(project)
    add_result(project.dist, SM80, "imported", "skipped")
    assert f"{SM80} skipped its smoke test: a detail" in problems(project)
    add_result(project.dist, SM80, "imported", "passed")
    assert not problems(project)
    add_result(project.dist, SM80, "gpu", "failed", gpu="A100")
    assert f"{SM80} failed its GPU tests (gpu A100)" in problems(project)


def test_gpu_evidence_merges_from_another_machine(project, tmp_path):
    project.prepare("{index: site, gpu-evidence: 9.0}")
    lacking = [line.split()[0] for line in problems(project).splitlines()]
    assert set(lacking) == {SM90, SM90.replace(".sm90", ""), DEFAULT}
    elsewhere = shutil.copytree(project.dist, tmp_path / "elsewhere")
    for name in lacking:
        add_result(project.dist, name, "gpu", "passed", capability="8.0")
        add_result(elsewhere, name, "gpu", "passed", capability="9.0")
    assert problems(project).count("has not passed on GPU 9.0") == 3
    shutil.copytree(elsewhere / ".evidence", project.dist / ".evidence", dirs_exist_ok=True)
    assert not problems(project)


def test_a_demand_that_no_wheel_concerns_is_an_error(project):
    project.prepare("{index: site, gpu-evidence: [{gpu: 9.0, platform: aarch64}]}")
    assert "no such wheel has code for it" in problems(project)


def test_the_rules_of_pypi_and_github(project, tmp_path):
    project.prepare("{repository: {url: pypi, files: all}, github: public}")
    project.rebuild(DEFAULT, requires=["helper @ git+https://example.invalid/helper"])
    release = read(project)
    sizes = {SDIST: 100 * 2**20 + 1, SM80: 2**31}
    files = tuple(replace(a, size=sizes.get(a.name, a.size)) for a in release.files)
    release = replace(release, files=files)
    places = open_destinations(project.plan.matrix, release, tmp_path, Reporter())
    on_pypi = "\n".join(places.repository.broken_rules())
    assert f"{SDIST} is 104.9 MB, over the repository's limit" in on_pypi
    assert on_pypi.count("has a local version") == 3
    assert f"{DEFAULT} requires helper by its address" in on_pypi
    assert [rule.split()[0] for rule in places.github.broken_rules()] == [SM80]


def test_a_wheel_must_be_imported_on_each_torch_that_it_is_for(project):
    record = {"toolchain": {"torch": "2.9.0"}, "later_torches": ("2.9.1",)}
    project.prepare().rebuild(SM80, record=record | {"label": Label("cu128.sm80.torch2.9")})

    def untried():
        return [p for p in evidence_problems(read(project), ()) if "never imported" in p]

    add_result(project.dist, SM80, "imported", "passed", torch="2.9.0+cu128")
    assert ["torch 2.9.1," in problem for problem in untried()] == [True]
    add_result(project.dist, SM80, "imported", "passed", torch="2.9.1")
    assert not untried()


def test_a_dry_run_lists_what_to_attest_and_the_upload_keeps_to_it(project, publish):
    project.prepare()
    subjects, site = project.dist / ".subjects.sha256", project.folder / "site"
    assert publish()[0] == 0
    project.rebuild(SM80, summary="Rebuilt")
    code, report = publish("--upload", "--json")
    assert (code, outcomes(report)["dry run"], site.exists()) == (1, "failed", False)

    assert publish()[0] == 0
    lines = subjects.read_text().splitlines()
    assert publish("--upload")[0] == 0
    assert sorted(lines) == sorted(f"{sha256_file(p)}  {p.name}" for p in site.rglob("*.whl"))
    assert publish()[0] == 0
    assert not subjects.exists()


def test_a_copy_that_fails_the_gate_stops_the_release(project, publish, monkeypatch):
    project.prepare()
    monkeypatch.setattr(auto, "with_fields", lambda content, **fields: content)
    code, report = publish("--json")
    assert (code, outcomes(report)["auto copies"]) == (1, "failed")
    assert not (project.dist / ".subjects.sha256").exists()


def test_a_nightly_passes_the_repository_by(project, tmp_path):
    project.prepare("{repository: pypi, index: site}", nightly=True)
    places = open_destinations(project.plan.matrix, read(project), tmp_path, Reporter())
    assert [place.name for place in places] == ["index"]
    assert not problems(project)


@pytest.mark.parametrize(
    ("before", "after", "word"),
    [
        ({"requires": ["torch>=2.9"]}, {"requires": ["torch>=2.10"]}, "torch-2.9"),
        ({}, {"python": ">=3.11"}, "python-3.10"),
        ({}, {"flags": ("-Xfatbin=-compress-all", "--compress-mode=size")}, "driver-525"),
    ],
)
def test_publish_sees_the_raised_floors_that_diff_sees(project, publish, cli, before, after, word):
    project.prepare().rebuild(SM90, **before)
    assert publish("--upload")[0] == 0
    project.prepare(version="1.1")
    new = project.rebuild(SM90.replace("1.0", "1.1"), **after)
    assert cli("diff", project.folder / "site/cu128-sm90/demo" / SM90, new)[0] == 1
    code, text = publish("--upload")
    assert (code, f"--accept-loss {word}," in text) == (1, True)
    assert publish("--upload", "--accept-loss", word)[0] == 0


def test_the_dry_run_counts_the_wheels_that_never_ran_on_a_gpu(project, publish):
    project.prepare()
    add_result(project.dist, SM90, "gpu", "passed", capability="9.0")
    add_result(project.dist, SM80, "gpu", "skipped")
    assert "3 of 4 wheels with GPU code never ran on a GPU." in publish()[1]
    untried = publish("--json")[1]["never_ran_on_a_gpu"]
    assert set(untried) == {SM80, DEFAULT, SM90.replace(".sm90", "")}


def test_an_import_does_not_stand_in_for_a_declared_smoke_script(project):
    project.prepare()
    with (project.folder / "pyproject.toml").open("a") as pyproject:
        pyproject.write('test.smoke = "matrix.yaml"\n')
    project.plan = make_plan(load_matrix(project.matrix))
    assert f"{SM80} was imported, but the package's smoke script never ran" in problems(project)
    sha256 = sha256_file(project.dist / SM80)
    save_evidence(project.dist, Evidence(SM80, sha256, "imported", "passed", steps=("smoke",)))
    assert SM80 not in problems(project)
