import json
import shutil

import pytest

from helpers.verdicts import refused
from wheelmill._wheel.evidence import (
    EVIDENCE_FOLDER,
    Evidence,
    load_evidence,
    outcome_at,
    save_evidence,
)

HASH = "a" * 64


def outcome(dist, level, sha256=HASH):
    return outcome_at(load_evidence(dist, sha256), level)


def test_levels_and_files_are_kept_apart(tmp_path):
    save_evidence(tmp_path, Evidence("x.whl", HASH, "imported", "passed"))
    save_evidence(tmp_path, Evidence("x.whl", HASH, "gpu", "skipped"))
    assert [outcome(tmp_path, level) for level in ("inspected", "imported", "gpu")] == [
        None,
        "passed",
        "skipped",
    ]
    assert outcome(tmp_path, "imported", "b" * 64) is None


def test_a_failure_stands_until_the_same_environment_passes(tmp_path):
    save_evidence(tmp_path, Evidence("x.whl", HASH, "imported", "failed", {"torch": "2.9.0"}))
    save_evidence(tmp_path, Evidence("x.whl", HASH, "imported", "passed", {"torch": "2.16.0"}))
    assert outcome(tmp_path, "imported") == "failed"
    save_evidence(tmp_path, Evidence("x.whl", HASH, "imported", "passed", {"torch": "2.9.0"}))
    assert outcome(tmp_path, "imported") == "passed"


def test_machines_merge_by_copying_and_a_skip_erases_nothing(tmp_path):
    save_evidence(tmp_path / "gpu", Evidence("x.whl", HASH, "gpu", "passed"))
    save_evidence(tmp_path / "cpu", Evidence("x.whl", HASH, "gpu", "skipped"))
    shutil.copytree(tmp_path / "cpu", tmp_path / "gpu", dirs_exist_ok=True)
    assert outcome(tmp_path / "gpu", "gpu") == "passed"


def test_a_damaged_result_is_named(tmp_path):
    (tmp_path / EVIDENCE_FOLDER).mkdir()
    (tmp_path / EVIDENCE_FOLDER / f"{HASH}.gpu.0.json").write_text("{")
    with refused("damaged-file"):
        load_evidence(tmp_path, HASH)


@pytest.mark.parametrize(
    "change",
    [
        *({"environment": 3}, {"environment": {"gpu": []}}, {"detail": None}, {"level": "x"}),
        *({"time": "noon"}, {"time": "2026-01-01"}, {"steps": "smoke"}),
    ],
)
def test_a_wrongly_typed_result_is_named(tmp_path, change):
    save_evidence(tmp_path, Evidence("x.whl", HASH, "gpu", "passed"))
    (path,) = (tmp_path / EVIDENCE_FOLDER).iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with refused("damaged-file", rf"is damaged \({next(iter(change))}.*Delete it"):
        load_evidence(tmp_path, HASH)


def trial(outcome, steps, environment=None, **fields):
    environment = {"python": "3.10"} if environment is None else environment
    fields = {"system": "linux-x86_64", "steps": tuple(steps.split())} | fields
    return Evidence("x.whl", HASH, "imported", outcome, environment, **fields)


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize(
    ("failure", "later", "is_cleared"),
    [
        ({}, {}, True),
        ({}, {"steps": "install imports smoke suite"}, True),
        ({}, {"steps": "install libraries imports"}, False),
        ({"steps": "install gpu-visible imports"}, {}, False),
        ({}, {"left_out": ("x.rare",)}, False),
        ({"left_out": ("x.rare",)}, {"left_out": ("x.rare",)}, True),
        ({"steps": "install"}, {"left_out": ("x.rare",)}, True),
        ({"system": "macos-arm64"}, {}, False),
        ({}, {"environment": {"python": "3.10", "emulator": "qemu"}}, False),
        ({}, {"environment": {"python": "3.10", "torch": "2.9.0"}}, True),
        ({"environment": {"torch": "2.9.0"}}, {"environment": {"torch": "2.9.0+cu128"}}, True),
        ({"environment": {"torch": "2.9.0+cu126"}}, {"environment": {"torch": "2.9.0"}}, False),
        ({}, {"outcome": "skipped"}, False),
    ],
)
def test_only_a_test_that_did_as_much_clears_a_failure(
    tmp_path, failure, later, is_cleared, is_copied
):
    usual = {"steps": "install imports smoke"}
    save_evidence(tmp_path / "here", trial(**{"outcome": "failed"} | usual | failure))
    folder = tmp_path / ("elsewhere" if is_copied else "here")
    save_evidence(folder, trial(**{"outcome": "passed"} | usual | later))
    if is_copied:
        shutil.copytree(folder, tmp_path / "here", dirs_exist_ok=True)
    assert outcome(tmp_path / "here", "imported") == ("passed" if is_cleared else "failed")


def test_a_stale_copy_neither_clears_nor_hides_a_later_failure(tmp_path):
    here, stale = tmp_path / "here", tmp_path / "stale"
    save_evidence(here, trial("failed", "install"))
    shutil.copytree(here, stale)
    save_evidence(here, trial("passed", "install imports"))
    shutil.copytree(stale, here, dirs_exist_ok=True)
    assert outcome(here, "imported") == "passed"
    shutil.copytree(here, stale, dirs_exist_ok=True)
    save_evidence(here, trial("failed", "install"))
    shutil.copytree(stale, here, dirs_exist_ok=True)
    assert outcome(here, "imported") == "failed"


@pytest.mark.parametrize("environment", [{}, {"python": "3.10"}])
def test_a_smoke_failure_of_the_first_release_needs_the_smoke_script(tmp_path, environment):
    old = {"schema": 1, "file": "x.whl", "sha256": HASH, "level": "imported", "outcome": "failed"}
    old |= {"environment": environment, "detail": "The smoke script failed (exit 1)"}
    (tmp_path / EVIDENCE_FOLDER).mkdir()
    path = tmp_path / EVIDENCE_FOLDER / f"{HASH}.imported.0.json"
    path.write_text(json.dumps(old | {"time": "2020-01-01T00:00:00+00:00"}))
    save_evidence(tmp_path, trial("passed", "install libraries imports"))
    assert outcome(tmp_path, "imported") == "failed"
    save_evidence(tmp_path, trial("passed", "install imports smoke"))
    assert outcome(tmp_path, "imported") == "passed"
