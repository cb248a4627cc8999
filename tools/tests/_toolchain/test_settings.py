import os
import re

import pytest

from helpers.projects import REPOSITORY
from helpers.verdicts import refused
from wheelmill._base.errors import InputError
from wheelmill._targets.gpus import parse_targets
from wheelmill._toolchain.settings import load_settings


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WHEELMILL_", "SCCACHE_")):
            monkeypatch.delenv(name)


def test_the_example_changes_nothing_until_its_lines_are_uncommented(tmp_path):
    defaults = load_settings(tmp_path)
    example = (REPOSITORY / ".env.example").read_text()
    (tmp_path / ".env").write_text(example)
    assert load_settings(tmp_path) == defaults
    (tmp_path / ".env").write_text(re.sub(r"(?m)^# (?=[A-Z_]+=)", "", example))
    changed = vars(load_settings(tmp_path))
    assert [name for name, value in vars(defaults).items() if changed[name] == value] == []


def test_the_environment_wins_and_paths_start_at_the_file(tmp_path, monkeypatch):
    text = 'WHEELMILL_GPUS="8.0;9.0"\r\nWHEELMILL_JOBS=3\r\nWHEELMILL_CACHE_DIR=here\r\n'
    (tmp_path / ".env").write_bytes(text.encode("utf-8-sig"))
    monkeypatch.setenv("WHEELMILL_JOBS", "5")
    settings = load_settings(tmp_path)
    assert (settings.targets, settings.jobs) == (parse_targets("80 90"), 5)
    assert settings.cache == tmp_path / "here"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("WHEELMILL_JOBS=0", "whole number"),
        ("WHEELMILL_GPUS=9", "Did you mean '9.0'"),
        ("WHEELMILL_SCCACHE=maybe", "on or off"),
        pytest.param(
            "WHEELMILL_CACHE_DIR=~no-such-user",
            "full path",
            marks=pytest.mark.posix("Windows makes up a home for any name"),
        ),
        ("wheelmill_job=2", "Did you mean 'WHEELMILL_JOBS'"),
        ("WHEELMILL_GPU=9.0", "Did you mean 'WHEELMILL_GPUS'"),
    ],
)
def test_a_wrong_setting_names_the_file(tmp_path, line, complaint):
    (tmp_path / ".env").write_text(line)
    with pytest.raises(InputError, match=rf"\.env.*{complaint}"):
        load_settings(tmp_path)


def test_case_does_not_matter_and_a_blank_variable_unsets(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("wheelmill_gpus=H100\nsccache_dir=store\nWHEELMILL_JOBS\n")
    settings = load_settings(tmp_path)
    assert settings.targets == parse_targets("9.0")
    assert settings.sccache_env["SCCACHE_DIR"] == str(tmp_path / "store")
    monkeypatch.setenv("WHEELMILL_GPUS", "")
    assert load_settings(tmp_path).targets is None


@pytest.mark.parametrize("line", ['WHEELMILL_GPUS="8.0', "WHEELMILL_JOBS: 4", "SCCACHE_DIR /x"])
def test_a_setting_that_cannot_be_parsed_is_refused(tmp_path, line):
    (tmp_path / ".env").write_text(f"A=1\n\n{line}\n")
    with refused("bad-syntax", r"\.env:3 "):
        load_settings(tmp_path)


def test_another_programs_line_is_passed_over_in_silence(tmp_path, caplog, monkeypatch):
    monkeypatch.delenv("WHEELMILL_JOBS", raising=False)
    (tmp_path / ".env").write_text("source other.sh\nWHEELMILL_JOBS=3\n")
    assert (load_settings(tmp_path).jobs, caplog.text) == (3, "")
