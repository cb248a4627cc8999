"""Modules that need what a system lacks, and the probe where it cannot fork."""

import json
import subprocess
import sys

import pytest

from helpers.wheelcraft import make_wheel
from wheelmill._base.files import PAYLOADS
from wheelmill._targets.label import Label
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.record import BuildRecord

ELSEWHERE = "absent-kit; sys_platform == 'aix'"
NEEDS_IT = "import absent_kit"
KERNELS = {"demo/kernels.py": NEEDS_IT}


@pytest.mark.parametrize(
    ("files", "requires", "outcome"),
    [
        (KERNELS, [ELSEWHERE], "passed"),
        (KERNELS, ["absent-kit; extra == 'gpu'"], "passed"),
        (KERNELS, [], "failed"),
        (KERNELS, ["another-kit; extra == 'gpu'"], "failed"),
        (KERNELS, ["absent-kit; extra == 'test'"], "failed"),
        ({"demo/__init__.py": NEEDS_IT}, [ELSEWHERE], "failed"),
        ({**KERNELS, "demo/rare.py": "raise OSError"}, [ELSEWHERE], "failed"),
        ({"demo/kernels.py": "import demo.absent_kit"}, [ELSEWHERE], "failed"),
    ],
    ids=range(8),
)
def test_a_submodule_may_need_what_is_optional_here(
    cli, tmp_path, monkeypatch, files, requires, outcome
):
    monkeypatch.chdir(tmp_path)
    record = BuildRecord(Label(""), None, ())
    wheel = make_wheel(tmp_path, files, tag="py3-none-any", requires=requires, record=record)
    code, said = cli("test", wheel, "--current-torch")
    (imported,) = (each for each in DistFile.read(wheel).results if each.level == "imported")
    assert (imported.outcome, code) == (outcome, outcome == "failed")
    if outcome == "passed":
        assert imported.left_out == ("demo.kernels",)
        assert "left out demo.kernels, for want of absent_kit" in said
    elif files == KERNELS:
        assert "imports absent_kit, but does not require it" in said


@pytest.mark.parametrize("system", dict.fromkeys((sys.platform, "darwin")))
def test_each_system_tries_the_modules_that_may_end_the_process(tmp_path, system):
    modules = {"ends": "import os; os._exit(3)", "fails": "raise OSError('no GPU')", "sound": ""}
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(text)
    request = {"site": tmp_path, "answer": tmp_path / "answer", "optional": list(modules)}
    request |= dict.fromkeys(("first", "libraries", "modules", "later", "helpers", "preloads"), ())
    (tmp_path / "request").write_text(json.dumps(request | {"torch": False}, default=str))
    probe = (PAYLOADS / "import_probe.py").read_text().replace("sys.platform", repr(system))
    (tmp_path / "probe.py").write_text(probe)
    subprocess.run([sys.executable, tmp_path / "probe.py", tmp_path / "request"], check=True)
    assert json.loads((tmp_path / "answer").read_text())["not_imported"] == {
        "ends": "it ended the process",
        "fails": "OSError: no GPU",
    }
