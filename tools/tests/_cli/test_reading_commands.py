"""inspect and verify, as users run them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.wheelcraft import LIBRARY
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix

REPOSITORY = Path(__file__).parents[3]
HOPPER_ONLY = """
[[tool.wheelmill.gpu-exceptions]]
source = "shift*.cu"
gpus = "9.0a"
reason = "uses wgmma"
"""


@pytest.fixture
def mixed(wheel, compiler):
    objects = compiler.cuda("scale", "8.0+PTX;9.0a"), compiler.cuda("shift", "9.0a", named=True)
    files = {LIBRARY: compiler.library(*objects), "demo/host.so": compiler.calling("statx")}
    return wheel(files, requires=["torch>=2.9"])


@pytest.fixture
def config(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/pyproject.toml").write_text(HOPPER_ONLY)
    return tmp_path / "project/pyproject.toml"


def grid(output):
    return {row["gpu"]: (row["support"], row["driver"]) for row in output["gpus"]}


def test_inspect_as_json(cli, mixed):
    code, output = cli("inspect", mixed, "--json")
    (library,) = output["libraries"]
    assert (code, output["schema"], library["path"]) == (0, 1, LIBRARY)
    assert [(each["kind"], each["arch"], each["count"]) for each in library["images"]] == [
        ("cubin", "sm_80", 1),
        ("cubin", "sm_90a", 2),
        ("ptx", "sm_80", 1),
    ]
    assert 0 < library["bytes"]["cubin sm_80"] < library["bytes"]["cubin sm_90a"] < library["size"]
    assert [host["path"] for host in output["host_libraries"]] == ["demo/host.so"]
    needs = output["needs"]
    assert (needs["glibc"], needs["python"], needs["torch"]) == ("2.28", ">=3.10", ">=2.9")


def test_the_grid_honours_exceptions(cli, mixed, config):
    plain = grid(cli("inspect", mixed, "--json")[1])
    assert [plain[gpu][0] for gpu in ("7.5", "8.0", "9.0")] == ["none", "native", "native"]
    declared = grid(cli("inspect", mixed, "--config", config, "--json")[1])
    assert [declared[gpu] for gpu in ("7.5", "8.9", "8.7", "12.1")] == [
        ("none", None),
        ("native", 525),
        ("ptx", 570),
        ("ptx", 575),
    ]


def test_inspect_for_people(cli, mixed):
    rows = [" ".join(line.split()) for line in cli("inspect", mixed)[1].splitlines()]
    assert "9.0 H100, H200, GH200 native 525" in rows
    assert "glibc: 2.28 or later" in rows
    assert any(row.startswith("cubin sm_90a 2") for row in rows)


def test_verify_as_json(cli, mixed, config):
    code, output = cli("verify", mixed, "--gpus", "8.0+PTX;9.0", "--json")
    (finding,) = output["findings"]
    assert (code, output["ok"]) == (1, False)
    assert finding.keys() == {"code", "check", "severity", "path", "message", "wheel"}
    for flag in (("--config", config), ("--source", config.parent)):
        code, output = cli("verify", mixed, "--gpus", "8.0+PTX;9.0", *flag, "--json")
        assert (code, output["ok"], output["findings"]) == (0, True, [])


def test_each_flag_reaches_its_check(cli, mixed):
    flags = ("--cuda", "12.6", "--driver", "470.82", "--max-size", "1 kB")
    found = cli("verify", mixed, *flags, "--json")[1]["findings"]
    errors = {finding["check"] for finding in found if finding["severity"] == "error"}
    assert errors == {"cuda-label", "driver-floor", "size"}


def test_one_bad_wheel_in_a_folder_fails_the_run(cli, wheel, compiler, mixed):
    shutil.copy(wheel(compiler.library(needs=["libcuda.so.1"]), version="0.9"), mixed.parent)
    code, text = cli("verify", mixed.parent)
    assert code == 1
    assert text.index("FAILED: 1 error") < text.index("ok: 0 errors")


def test_checks_that_a_bare_library_cannot_have_are_skipped_not_passed(cli, compiler):
    library = compiler.library(compiler.cuda("scale", "8.0"))
    code, output = cli("verify", library, "--gpus", "8.0", "--cuda", "12.8", "--json")
    skipped = {skip["check"] for skip in output["skipped"]}
    assert code == 0
    assert skipped == {
        *("platform-tag", "loading", "python-abi", "metadata", "record", "python-source", "size")
    }
    assert "Checks passed: 10." in cli("verify", library, "--gpus", "8.0", "--cuda", "12.8")[1]


def test_the_promise_comes_from_the_matrix(cli, wheel, compiler):
    matrix = REPOSITORY / "matrix.yaml"
    planned = next(
        v for v in make_plan(load_matrix(matrix)).variants if str(v.label) == "cu128.sm90"
    )
    path = wheel(compiler.library(compiler.cuda("scale", "8.0")))
    assert cli("verify", path, "--matrix", matrix)[0] == 2
    nightly = planned.wheel.replace("+cu128.sm90", ".dev1+cu128.sm90.g1a2b3c4")
    output = cli("verify", path.rename(path.with_name(nightly)), "--matrix", matrix, "--json")[1]
    assert any("the promise (9.0) does not name" in f["message"] for f in output["findings"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--gpus", "9"), "Did you mean '9.0'"),
        (("--gpus", ""), "empty"),
        (("--cuda", "latest"), "like 12.8"),
        (("--driver", "new"), "like 535"),
        (("--max-size", "5"), "like 25 MB"),
        (("--source", "absent"), "not a folder"),
        (("--config", "absent.toml"), "No such file"),
        (("--config", __file__), "not valid TOML"),
    ],
)
def test_bad_flags_exit_2(cli, wheel, flags, words):
    code, text = cli("verify", wheel(), *flags)
    assert code == 2
    assert words in text


def test_github_output(cli, wheel, compiler, config, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    config.write_text('[tool.wheelmill]\ntorch-abi = "stable"')
    (config.parent / "a,b.cpp").write_text("\n#include <ATen/ATen.h>")
    odd = compiler.library(rpath="/100%/<img>\n::error::injected\x1b[2J")
    code, text = cli("verify", wheel(odd), "--source", config.parent, "--github")
    rpath, source = (line for line in text.splitlines() if line.lstrip().startswith("::"))
    assert code == 1
    assert rpath.startswith("::error title=rpath/outside in demo-1.0-")
    assert "/100%25/<img>\\n" in rpath
    assert ",file=project/a%2Cb.cpp,line=2::" in source
    assert "\x1b" not in text
    summary = (tmp_path / "summary.md").read_text()
    assert "<td>rpath</td><td><b>failed</b></td>" in summary
    assert "&lt;img&gt;" in summary


def test_verify_loads_nothing_heavy(mixed):
    script = "import sys; from wheelmill._cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "verify", mixed]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "elftools" in loaded
    assert {"torch", "rattler", "pydantic", "auditwheel", "requests", "rich"}.isdisjoint(loaded)
