"""Each concept has one home. Where a copy must stay, it is held to the original here."""

import ast
from fnmatch import fnmatch

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import wheelmill
from helpers.projects import REPOSITORY
from wheelmill._advice.diagnosis import is_on_pypi
from wheelmill._loader.nvidia_wheels import load_table, supplied_by
from wheelmill._project.document import parse_document
from wheelmill._project.matrix import parse_matrix
from wheelmill._targets.gpus import TEGRA
from wheelmill._targets.libraries import NEVER_COPIED, is_driver, is_toolkit, is_torch, stem
from wheelmill._targets.platform import LINUX_X86_64
from wheelmill._wheel.pack import with_fields
from wheelmill._wheel.requirements import is_provided, requirement_for


@pytest.mark.parametrize("folder", ["testdata", "test_data", "tests", "_tests", "samples"])
def test_samples_say_nothing_of_a_package(wheel, folder):
    path = wheel({f"demo/{folder}/k.cu": "", f"demo/{folder}/bad.py": "("}, version="1.0+cu128")
    found = {finding.code: finding.severity for finding in wheelmill.verify(path).findings}
    assert found == {"gpu-coverage/no-kernels": "error", "python-source/syntax": "warning"}


@pytest.mark.parametrize("text", ["p-1.0.zip", "p-1.0.tar.gz", "p@1.0", "me@a.test:p.git", "p==1"])
def test_a_bare_entry_is_a_source_unless_it_is_a_folder(tmp_path, text):
    def entry():
        content = f"packages: ['{text}']\ncuda: 12.8\ngpus: 9.0".encode()
        return parse_matrix(parse_document(content, tmp_path / "matrix.yaml")).spec.packages[0]

    assert entry().source == text
    (tmp_path / text).mkdir()
    assert entry().path == text


@pytest.mark.parametrize("module", ["git", "PIL", "cv2", "skbuild", "pkg_resources", "bs4", "toml"])
def test_the_gate_accepts_the_dependency_that_a_hint_names(module):
    assert is_provided(module, [Requirement(requirement_for(module)).name])


@pytest.mark.parametrize(
    "name", ["libnvcuvid.so.1", "libnvoptix.so.1", "libnvidia-ml.so.1", "libtorch_cuda.so"]
)
def test_repair_copies_nothing_that_the_gate_would_refuse(name):
    assert is_driver(name) or is_torch(name)
    assert any(fnmatch(name, pattern) for pattern in NEVER_COPIED)


def test_the_libraries_in_nvidias_wheels_are_known_as_nvidias():
    rows = (row for package, row in load_table().items() if package != "torch")
    unknown = {stem(name) for row in rows for name in row.library_names if not is_toolkit(name)}
    assert unknown == {"checkpoint", "opencl"}, "others' libraries have these names too"


def test_the_cuda_of_each_torch_on_pypi_is_that_of_its_runtime():
    releases = [each for each in load_table()["torch"].releases if each >= Version("2.1")]
    for release in releases[::4] + releases[-1:]:
        names = supplied_by([Requirement(f"torch=={release}")])
        (runtime,) = (name for name in names if stem(name) == "cudart")
        assert is_on_pypi(str(release), int(runtime.split(".")[2]), LINUX_X86_64), release


def test_every_command_sees_that_a_wheel_compiles_as_it_runs(wheel, tmp_path):
    path = wheel({"demo/ops.py": "def f(): return load_inline('k', '')"})
    wheelmill.index(path.parent, output=tmp_path / "site")
    machine = {"gpus": "H100", "platform": "linux-x86_64"}
    (judged,) = wheelmill.doctor(path, **machine).wheels
    (listed,) = wheelmill.doctor(index=tmp_path / "site", **machine).packages[0].wheels
    assert wheelmill.inspect(path).compiles_at_run_time
    assert judged.remarks[0] == listed.remarks[0]
    assert judged.remarks[0].status == "unknown"


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("tools/wheelmill/_payloads/triton_runtime/cubins.py", "_TEGRA"),
        ("packages/tile-attn/src/tile_attn/_library.py", "_JETSON"),
    ],
)
def test_code_that_cannot_import_wheelmill_knows_the_same_tegra_parts(file, name):
    assigned = (n for n in ast.parse((REPOSITORY / file).read_text()).body if type(n) is ast.Assign)
    (copy,) = (ast.literal_eval(n.value) for n in assigned if ast.unparse(n.targets[0]) == name)
    assert set(copy) == {(gpu.major, gpu.minor) for gpu in TEGRA if gpu.major >= 8}


def test_fields_are_rewritten_in_the_head_alone():
    old = b"Name: a\r\nversion: 1\r\nLicense: A\r\n Version: 2\r\nBuild: 1\r\n\r\nVersion: 3\r\n"
    new = b"Name: a\nVersion: 4\nLicense: A\n Version: 2\nTag: x\nTag: y\n\nVersion: 3\n"
    assert with_fields(old, Version=["4"], Build=[], Tag=["x", "y"]) == new
