"""Which torch a wheel is tested beside. Small wheels on loopback stand for the real ones."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from helpers.indexes import add_torch, add_wheel
from helpers.wheelcraft import make_wheel
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import Label
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.record import BuildRecord

RECORD = BuildRecord(Label("cu128"), Cuda(12, 8), ())
TORCHES = {"2.9.0": "12.8", "2.10.0": "12.8", "2.11.0": "13.0", "2.12.0": "13.0"}


def add_pair(index, version, cuda, label=""):
    """A torch, and a torchvision that imports only beside that very build."""
    about = f"__version__ = {version + label!r}\ncuda = {cuda!r}\n"
    add_wheel(
        index,
        "torch",
        version + label,
        {"torch/__init__.py": "from .version import __version__", "torch/version.py": about},
        ["filelock"],
    )
    check = {"torchvision.py": f"import torch\nassert torch.__version__ == {version + label!r}\n"}
    add_wheel(index, "torchvision", f"0{version[1:]}{label}", check, [f"torch=={version}"])


@pytest.fixture
def tested(tmp_path, serve, monkeypatch, cli):
    for version, cuda in TORCHES.items():
        add_pair(tmp_path / "site/usual", version, cuda)
    add_pair(tmp_path / "site/whl/cu130", "2.9.0", "13.0", "+cu130")
    add_wheel(tmp_path / "site/usual", "filelock", "2", {"filelock.py": "version = 2"})
    add_wheel(tmp_path / "site/usual", "filelock", "1", {"filelock.py": "version = 1"})
    add_torch(tmp_path / "site/whl/cu128", "1.0.0+cu128", "12.8")
    url = serve(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UV_OFFLINE")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{url}usual")
    monkeypatch.setenv("WHEELMILL_TORCH_INDEX", f"{url}whl/{{folder}}")
    monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Toolbox, "python", lambda *_: Path(sys.executable))

    def test(requires, code="import torchvision", record=RECORD, named=None, flags=()):
        files = {"demo/__init__.py": code}
        make_wheel(tmp_path / "dist", files, tag="py3-none-any", requires=requires, record=record)
        if named:
            (tmp_path / "pyproject.toml").write_text('[project]\nname = "demo"\nversion = "1.0"')
            tests = f"tests: {{python: '{RUNNING_PYTHON}', torch: {named}}}"
            (tmp_path / "matrix.yaml").write_text(f"packages: .\ncuda: 12.8\ngpus: 9.0\n{tests}")
        _, report = cli("test", "--json", *flags)
        print(report)  # shown if the test fails
        imports = (result for result in report["results"] if result["level"] == "imported")
        return [(result["environment"].get("torch"), result["outcome"]) for result in imports]

    return test


@pytest.mark.parametrize(
    ("requires", "torch"),
    [
        (["torch>=2.4", "torchvision"], "2.10.0"),
        (["torch<2.10", "torchvision"], "2.9.0"),
        (["torch", "torchvision==0.9.0"], "2.9.0"),
        (["torchvision"], "2.10.0"),
    ],
)
def test_the_newest_torch_of_the_wheels_cuda_that_all_allow_is_taken(tested, requires, torch):
    assert tested(requires) == [(torch, "passed")]


def test_a_pinned_torch_gets_the_torchvision_that_fits_it(tested):
    record = replace(RECORD, label=Label("cu128.torch2.9"), toolchain={"torch": "2.9.0"})
    assert tested(["torch==2.9.0", "torchvision"], record=record) == [("2.9.0", "passed")]


def test_a_wheel_is_imported_on_each_patch_release_that_it_serves(tested, tmp_path):
    add_pair(tmp_path / "site/usual", "2.9.1", "12.8")
    record = replace(RECORD, label=Label("cu128.torch2.9"), toolchain={"torch": "2.9.0"})
    record = replace(record, later_torches=("2.9.1",))
    requires, code = ["torch==2.9.*"], "import torch\nassert torch.__version__ == '2.9.0'"
    assert tested(requires, code, record) == [("2.9.0", "passed"), ("2.9.1", "failed")]
    assert tested(requires, "", record, flags=("--torch", "2.9.1")) == [("2.9.1", "passed")]


@pytest.mark.parametrize(
    ("label", "toolchain", "requires"),
    [("cpu.torch2.10", {"torch": "2.10.0"}, "torch==2.10.0"), ("cpu", {}, "torch<2.11")],
)
def test_the_cpu_wheel_is_tested_beside_a_cpu_build(tested, tmp_path, label, toolchain, requires):
    add_pair(tmp_path / "site/whl/cpu", "2.10.0", None, "+cpu")
    record = BuildRecord(Label(label), None, (), toolchain=toolchain)
    code = "import torch\nassert torch.__version__ == '2.10.0+cpu'"
    assert tested([requires], code, record) == [("2.10.0", "passed")]


def test_a_torch_of_its_own_index_gets_the_torchvision_of_that_index(tested):
    record = replace(RECORD, label=Label("cu130"), cuda=Cuda(13, 0))
    assert tested(["torch<2.11", "torchvision"], record=record) == [("2.9.0", "passed")]


def test_a_dependency_may_differ_from_the_one_that_came_with_torch(tested):
    code = "import filelock, importlib.metadata as m\nassert filelock.version == 1\n"
    code += "assert len(m.files('torch')) > 3"
    assert tested(["torch", "filelock<2"], code) == [("2.10.0", "passed")]


def test_dependencies_that_refuse_the_named_torch_fail(tested):
    assert tested(["torch", "torchvision==0.9.0"], "", named="2.10.0") == [("2.10.0", "failed")]


def test_with_no_torch_of_its_cuda_nothing_passes(tested):
    assert tested(["torch>=2.11"], "") == [(None, "skipped")]


@pytest.mark.parametrize(
    ("toolchain", "outcome"), [({}, "skipped"), ({"torch": "2.10.0"}, "passed")]
)
def test_only_the_stable_abi_is_tried_beside_another_cuda_and_never_alone(
    tested, toolchain, outcome
):
    results = tested(["torch"], "", replace(RECORD, toolchain=toolchain), named="2.12.0")
    assert results == [("2.12.0", outcome), ("2.10.0", "passed")]


def test_the_stable_abi_is_tried_beside_a_cuda_build_where_the_usual_has_none(tested, tmp_path):
    add_pair(tmp_path / "site/usual", "2.8.0", None)
    record = replace(RECORD, toolchain={"torch": "2.10.0"})
    code = "import torch.version\nassert torch.version.cuda"
    assert tested(["torch"], code, record, named="2.8.0")[0] == ("2.8.0", "skipped")
    add_pair(tmp_path / "site/whl/cu128", "2.8.0", "12.8", "+cu128")
    assert tested(["torch"], code, record, named="2.8.0") == [("2.8.0", "passed")]
