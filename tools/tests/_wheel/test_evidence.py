import json
import shutil

import pytest

from wheelmill._base.errors import InputError
from wheelmill._wheel.evidence import EVIDENCE_FOLDER, Result, load_results, outcome_at, save_result

HASH = "a" * 64


def outcome(dist, level, sha256=HASH):
    return outcome_at(load_results(dist, sha256), level)


def test_levels_and_files_are_kept_apart(tmp_path):
    save_result(tmp_path, Result("x.whl", HASH, "imported", "passed"))
    save_result(tmp_path, Result("x.whl", HASH, "gpu", "skipped"))
    assert [outcome(tmp_path, level) for level in ("inspected", "imported", "gpu")] == [
        None,
        "passed",
        "skipped",
    ]
    assert outcome(tmp_path, "imported", "b" * 64) is None


def test_a_failure_stands_until_the_same_environment_passes(tmp_path):
    save_result(tmp_path, Result("x.whl", HASH, "imported", "failed", {"torch": "2.9.0"}))
    save_result(tmp_path, Result("x.whl", HASH, "imported", "passed", {"torch": "2.16.0"}))
    assert outcome(tmp_path, "imported") == "failed"
    save_result(tmp_path, Result("x.whl", HASH, "imported", "passed", {"torch": "2.9.0"}))
    assert outcome(tmp_path, "imported") == "passed"


def test_machines_merge_by_copying_and_a_skip_erases_nothing(tmp_path):
    save_result(tmp_path / "gpu", Result("x.whl", HASH, "gpu", "passed"))
    save_result(tmp_path / "cpu", Result("x.whl", HASH, "gpu", "skipped"))
    shutil.copytree(tmp_path / "cpu", tmp_path / "gpu", dirs_exist_ok=True)
    assert outcome(tmp_path / "gpu", "gpu") == "passed"


def test_a_damaged_result_is_named(tmp_path):
    (tmp_path / EVIDENCE_FOLDER).mkdir()
    (tmp_path / EVIDENCE_FOLDER / f"{HASH}.gpu.0.json").write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        load_results(tmp_path, HASH)


@pytest.mark.parametrize(
    "change", [{"environment": 3}, {"environment": {"gpu": []}}, {"detail": None}, {"level": "x"}]
)
def test_a_wrongly_typed_result_is_named(tmp_path, change):
    save_result(tmp_path, Result("x.whl", HASH, "gpu", "passed"))
    (path,) = (tmp_path / EVIDENCE_FOLDER).iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=rf"is damaged \({next(iter(change))}.*Delete it"):
        load_results(tmp_path, HASH)
