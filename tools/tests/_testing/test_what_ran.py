"""The evidence says what ran. The wheels are packed by hand, so nothing is built."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from helpers.compiling import run
from helpers.importing import HERE, LOAD, OPS
from helpers.wheelcraft import LIBRARY, make_wheel
from wheelmill._base.calls import Reporter
from wheelmill._base.files import sha256_file
from wheelmill._plan.pairs import Pair
from wheelmill._project.pyproject import SuiteDeclarations
from wheelmill._targets.label import Label
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._testing import run as testing
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.evidence import DistFile, load_evidence
from wheelmill._wheel.record import BuildRecord, Upstream

PURE = "py3-none-any"
RECORD = BuildRecord(Label(""), None, ())
FAILS_WHEN_TOLD = (
    "import os\nassert not os.getenv('NCCL_DEMO_BROKEN')\n"  # a name that tests inherit
)
PYPROJECT = """
[project]
name = "demo"
version = "1.0"
[tool.wheelmill.test]
smoke = "smoke.py"
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trying(cli, monkeypatch):
    def test(wheel, *words, is_broken=False):
        monkeypatch.setenv("NCCL_DEMO_BROKEN", "1" if is_broken else "")
        code, text = cli("test", wheel, "--current-torch", *words)
        assert code == is_broken, text
        return text, DistFile.read(wheel).outcome_at("imported")

    return test


def test_a_test_with_no_matrix_leaves_a_failed_smoke_test_standing(tmp_path, trying):
    wheel = make_wheel(tmp_path / "demo/dist", {}, tag=PURE, record=RECORD)
    (tmp_path / "demo/pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "demo/smoke.py").write_text(FAILS_WHEN_TOLD)
    (tmp_path / "demo/matrix.yaml").write_text("packages: .\ncuda: 12.8\ngpus: 9.0\n")
    assert trying(wheel, "--matrix", "demo/matrix.yaml", is_broken=True)[1] == "failed"
    text, outcome = trying(wheel)
    assert (outcome, "this one left out the smoke script" in text) == ("failed", True)
    text, outcome = trying(wheel, "--matrix", "demo/matrix.yaml")
    assert (outcome, "warning" in text) == ("passed", False)


def test_a_failed_import_with_the_current_torch_is_cleared_by_a_whole_pass(tmp_path, trying):
    wheel = make_wheel(tmp_path, {"demo/rare.py": FAILS_WHEN_TOLD}, tag=PURE, record=RECORD)
    assert trying(wheel, is_broken=True)[1] == "failed"
    text, outcome = trying(wheel, "--skip-imports", "demo.rare")
    assert (outcome, "left out importing demo.rare" in text) == ("failed", True)
    assert trying(wheel)[1] == "passed"


@pytest.mark.parametrize("switch", ["TRITON_INTERPRET", "NUMBA_ENABLE_CUDASIM"])
def test_the_shell_cannot_put_a_simulator_in_the_gpus_place(tmp_path, monkeypatch, trying, switch):
    monkeypatch.setenv(switch, "1")
    files = {"demo/kernels.py": FAILS_WHEN_TOLD.replace("NCCL_DEMO_BROKEN", switch)}
    assert trying(make_wheel(tmp_path, files, tag=PURE, record=RECORD))[1] == "passed"


def test_a_package_sees_listed_variables_and_those_that_it_names(tmp_path, monkeypatch, cli):
    listed, named = ["LD_LIBRARY_PATH", "HF_HUB_OFFLINE"], ["DEMO_DATA", "GH_HOST"]
    others = ["TWINE_PASSWORD", "GH_TOKEN", "AWS_SECRET_ACCESS_KEY", "UV_INDEX_A_PASSWORD", "ODD"]
    for name in (*listed, *named, *others):
        monkeypatch.setenv(name, f"value-of-{name.lower()}")
    wheel = make_wheel(tmp_path / "dist", {}, tag=PURE, record=RECORD)
    (tmp_path / "pyproject.toml").write_text(f'{PYPROJECT}pass-env = ["DEMO_DATA", "GH_*"]')
    (tmp_path / "matrix.yaml").write_text("packages: .\ncuda: 12.8\ngpus: 9.0\n")
    (tmp_path / "smoke.py").write_text(
        "import os\n"
        "seen = [name for name, text in os.environ.items() if text.startswith('value-of-')]\n"
        f"open({str(tmp_path / 'seen')!r}, 'w').write(' '.join(seen))\n"
        "raise OSError('no data in ' + os.environ['DEMO_DATA'])\n"
    )
    code, text = cli("test", wheel, "--current-torch")
    assert set((tmp_path / "seen").read_text().split()) == {*listed, *named}
    assert (code, "no data in $DEMO_DATA" in text) == (1, True)
    log = Path(text.partition("Full log: ")[2].splitlines()[0])
    kept = [path.read_text() for path in (log, *tmp_path.glob("dist/.evidence/*.json"))]
    assert "value-of-demo" not in "".join([text, *kept])


@pytest.mark.parametrize(
    ("module", "code", "outcome"),
    [
        ("raise RuntimeError('operator does not exist')", 1, "failed"),
        ("import demo.absent", 1, "failed"),
        ("import some_extra", 0, "skipped"),
        ("raise RuntimeError('Found no NVIDIA driver on your system')", 0, "skipped"),
    ],
)
def test_a_module_of_upstream_that_does_not_import_is_no_pass(tmp_path, cli, module, code, outcome):
    record = replace(RECORD, upstream=Upstream("demo==1.0", sha256_file(Path(__file__))))
    wheel = make_wheel(tmp_path, {"demo/part.py": module}, tag=PURE, record=record)
    status, report = cli("test", wheel, "--current-torch", "--json")
    assert (status, report["results"][0]["outcome"]) == (code, outcome)
    assert "--skip-imports demo.part" in cli("test", wheel, "--current-torch")[1]
    _, report = cli("test", wheel, "--current-torch", "--skip-imports", "demo.part", "--json")
    assert report["results"][0]["outcome"] == "passed"


def test_a_helper_program_is_not_loaded_as_a_library(tmp_path, compiler, trying):
    source, files = tmp_path / "main.c", {LIBRARY: compiler.library()}
    source.write_text("int main() { return 0; }")
    for name, flag in {"pie": "-pie", "fixed": "-no-pie", "main.o": "-c"}.items():
        run(compiler.toolchain.cc, "-fPIE", flag, source, "-o", tmp_path / name)
        files[f"demo/bin/{name}"] = tmp_path / name
    files["demo-1.0.data/platlib/demo/libmoved.so"] = compiler.library()
    wheel = make_wheel(tmp_path / "dist", files, record=RECORD)
    assert trying(wheel)[1] == "passed"
    (imported,) = (r for r in DistFile.read(wheel).results if r.level == "imported")
    assert imported.detail.startswith("1 modules, 2 libraries")


@pytest.mark.parametrize(
    ("tag", "outcome", "python"),
    [(PURE, "passed", RUNNING_PYTHON), ("cp329-none-any", "skipped", "3.29")],
)
def test_with_no_pinned_python_the_evidence_names_the_one_that_ran(
    tmp_path, monkeypatch, tag, outcome, python
):
    monkeypatch.setattr(Platform, "host", lambda: Platform("musllinux", "x86_64"))
    toolbox = Toolbox(load_settings(tmp_path), None, Reporter())
    assert toolbox.python("3.29") == Path(sys.executable)
    wheel = make_wheel(tmp_path / "dist", {}, tag=tag, record=RECORD)
    tester = testing.Tester(toolbox, None, False, SuiteDeclarations())
    tester.trial(DistFile.read(wheel), Pair("3.29"))
    results = load_evidence(wheel.parent, sha256_file(wheel))
    (imported,) = (result for result in results if result.level == "imported")
    assert (imported.outcome, imported.environment) == (outcome, {"python": python})


@pytest.mark.parametrize(
    ("code", "status", "outcome"),
    [
        ("", 0, "passed"),
        (f"try:\n {LOAD}except OSError:\n pass", 0, "passed"),
        (LOAD, 1, "failed"),
        (f"def later():\n {LOAD}", 1, "failed"),
        (f"def later():\n {LOAD} ctypes.CDLL(HERE + '/libsound.so')", 0, "skipped"),
    ],
    ids=range(5),
)
def test_anyones_wheel_is_held_to_what_it_may_load(cli, wheel, compiler, code, status, outcome):
    libraries = {OPS: compiler.calling("scale_rows"), "demo/libsound.so": compiler.library()}
    others = {"demo/setup_helper.py": "raise SystemExit", "demo/tests/broken.py": HERE + LOAD}
    path = wheel({"demo/__init__.py": HERE + code, **libraries, **others})
    assert cli("test", path, "--current-torch")[0] == status
    assert DistFile.read(path).outcome_at("imported") == outcome
