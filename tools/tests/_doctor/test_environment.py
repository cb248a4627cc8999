"""doctor on real environments: each fault is named, and each printed command mends it."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.environments import LOAD, Sandbox
from helpers.importing import defining
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.needs import Need
from wheelmill._toolchain.pins import Pins

SWALLOWED = "try:\n    {}except OSError:\n    pass\n"
MISLEADING = "ok = False\ntry:\n    {}    ok = True\nexcept OSError:\n    pass\nassert ok"
STATIC = ("-lcudart_static", "-lrt", "-ldl")
RUNTIME = "libcudart.so.11.0"


@pytest.fixture
def box(tmp_path, compiler, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Sandbox(tmp_path, compiler, cli, monkeypatch)


@pytest.fixture
def with_torch(box):
    box.install(box.publish_torch("2.10.0"))
    return box


def kernels(compiler, gpus="9.0"):
    return compiler.library(compiler.cuda("scale", gpus), flags=STATIC)


def loading(library, before=""):
    return {"__init__.py": before + LOAD.format("_C.so", 0), "_C.so": library}


def mended(box, culprit, words, module, *flags, which=0):
    (fault,) = box.faults(*flags)
    assert (fault["culprit"], words in fault["message"]) == (culprit, True), fault
    box.mend(fault, which)
    assert not box.error_of(f"import {module}")
    assert not box.faults(*flags)


def test_the_culprit_comes_first_and_the_sound_are_spared(with_torch):
    box = with_torch
    box.install(
        box.publish_extension("audio", "1.0", "2.10.0"),
        box.publish_extension("vision", "1.0", "2.8.0"),
        box.publish("plain", "1.0", {"__init__.py": "raise SystemExit('never imported')"}),
    )
    code, text = box.doctor()
    assert code == 1
    assert text.startswith("vision 1.0 does not import: it is built for torch 2.8.0")
    assert "audio 1.0     will run." in text
    assert "plain" not in text
    assert "go back" not in text  # that would break the other
    assert box.doctor("audio")[0] == 0


@pytest.mark.parametrize("code", ["{}", SWALLOWED, MISLEADING])
def test_a_torch_replaced_under_an_extension(with_torch, code):
    box = with_torch
    box.install(box.publish_extension("vision", "1.0", "2.8.0", code))
    for version, torch in (("1.2", "2.10.0"), ("1.3", "2.11.0")):
        box.publish_extension("vision", version, torch, code)
        box.publish_torch(torch)
    mended(box, "vision", "built for torch 2.8.0", "vision")


def test_pip_goes_back_to_the_torch_that_it_is_for(tmp_path, compiler, cli, monkeypatch):
    box = Sandbox(tmp_path, compiler, cli, monkeypatch, with_pip=True)
    box.publish_torch("2.8.0")
    box.install(box.publish_torch("2.10.0"), box.publish_extension("vision", "1.0", "2.8.0"))
    mended(box, "vision", "built for torch 2.8.0", "vision", which=1)


def test_a_library_that_is_loaded_later_is_held_to_torch(with_torch):
    box = with_torch
    box.install(box.publish_extension("ops", "1.0", "2.8.0", "def run():\n    {}", requires=[]))
    box.publish_extension("ops", "1.2", "2.11.0", requires=[])
    assert box.faults()[0]["mends"][0]["commands"] == []
    box.publish_extension("ops", "1.1", "2.10.0", requires=[])
    mended(box, "ops", "when its compiled code is first used", "ops")


def test_a_package_that_falls_back_to_a_sound_library_is_sound(with_torch, compiler):
    box = with_torch
    text = SWALLOWED.format(LOAD.format("lib13.so", 0).replace("\n", "; ", 1))
    files = {"__init__.py": text + LOAD.format("lib12.so", 0)}
    files |= {"lib13.so": compiler.library(needs=[RUNTIME]), "lib12.so": compiler.library()}
    box.install(box.publish("either", "1.0", files))
    assert box.doctor()[0] == 0


def test_a_library_for_an_extra_may_fail(box, compiler):
    files = loading(
        kernels(compiler), SWALLOWED.format(LOAD.format("x.so", 0).replace("\n", ";", 1))
    )
    box.install(
        box.publish("ops", "1.0", files | {"x.so": compiler.library(needs=["libcudss.so.0"])})
    )
    assert box.doctor()[0] == 0


def test_those_that_fail_through_another_are_not_blamed(with_torch, compiler):
    box = with_torch
    library = kernels(compiler)
    box.install(
        box.publish("server", "1.0", loading(library, "import vision\n")),
        box.publish_extension("vision", "1.0", "2.8.0"),
    )
    for words in ((), ("server",)):
        (fault,) = box.faults(*words)
        assert (fault["culprit"], fault["also_stops"]) == ("vision", ["server"])


def test_files_overwritten_by_the_build_for_the_cpu(box, compiler):
    for_gpu = loading(kernels(compiler))
    wheels = [
        box.publish("runtime-gpu", "1.0", for_gpu, "runtime"),
        box.publish("runtime", "1.0", loading(compiler.library())),
    ]
    box.install(*wheels)
    mended(box, "runtime_gpu", "runtime 1.0 has overwritten 1 file", "runtime")
    assert (box.site / "runtime/_C.so").read_bytes() == for_gpu["_C.so"].read_bytes()


def nvidias(box, name, function, library="libnccl.so.2", version="2.0"):
    files = {f"lib/{library}": defining(box.compiler, library, function)}
    return box.publish(name, version, files, "nvidia/nccl")


@pytest.fixture
def with_nccl(box, compiler):
    """A package that needs a function which only the later NCCL has."""
    rpath = "-Wl,--enable-new-dtags,-rpath,$ORIGIN/../nvidia/nccl/lib"
    library = compiler.calling("ncclNew", needs=["libnccl.so.2"], flags=(rpath,))
    user = box.publish("trainer", "1.0", loading(library), requires=["nvidia-nccl-cu12==2.0"])
    box.install(nvidias(box, "nvidia-nccl-cu12", "ncclNew"), user)
    assert box.doctor()[0] == 0
    return box


def test_a_library_overwritten_by_that_of_another_cuda(with_nccl):
    with_nccl.install(nvidias(with_nccl, "nvidia-nccl-cu11", "ncclAncient"))
    mended(with_nccl, "nvidia_nccl_cu12", "nvidia_nccl_cu11 2.0 has overwritten", "trainer")


def test_a_library_of_another_version_than_is_asked_for(with_nccl):
    with_nccl.install(nvidias(with_nccl, "nvidia-nccl-cu12", "ncclAncient", version="1.0"))
    mended(with_nccl, "trainer", "needs nvidia-nccl-cu12==2.0, and this environment", "trainer")


@pytest.mark.parametrize(
    ("path", "size", "culprit", "words"),
    [
        ("nvidia/nccl/lib/libnccl.so.2", None, "nvidia_nccl_cu12", "has lost"),
        ("trainer/__init__.py", None, "trainer", "has lost"),
        ("trainer/_C.so", 40, "trainer", "was cut"),
        ("trainer/_C.so", 5000, "trainer", "was cut"),
    ],
)
def test_a_file_that_is_lost_or_cut(with_nccl, path, size, culprit, words):
    file = with_nccl.site / path
    file.write_bytes(file.read_bytes()[:size]) if size else file.unlink()
    mended(with_nccl, culprit, words, "trainer")


@pytest.mark.parametrize(
    ("function", "words"), [("ncclAncient", "Without that, it loads"), ("ncclNew", "in place of")]
)
def test_a_library_from_the_library_path(with_nccl, tmp_path, monkeypatch, function, words):
    (old := tmp_path / "old cuda").mkdir()
    shutil.copy(defining(with_nccl.compiler, "libnccl.so.2", function), old / "libnccl.so.2")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{old}:{tmp_path}/link:/last")
    (tmp_path / "link").symlink_to(old)
    mended(with_nccl, "LD_LIBRARY_PATH", words, "trainer")
    assert os.environ["LD_LIBRARY_PATH"] == f"{tmp_path}:/last"


def test_a_package_for_another_cuda_than_torch(with_torch, compiler):
    box = with_torch
    files = {f"lib/{RUNTIME}": defining(compiler, RUNTIME, "cudaMalloc")}
    box.publish("nvidia-cuda-runtime-cu11", "11.8", files, "nvidia/cuda_runtime")
    box.install(box.publish("solver", "1.0", loading(compiler.library(needs=[RUNTIME]))))
    mended(box, "solver", f"built for CUDA 11 and needs {RUNTIME}", "solver")


def test_a_torch_without_cuda(box, compiler):
    box.install(box.publish_torch("2.10.0+cpu", cuda="None"))
    next(box.index.glob("torch*")).unlink()
    library = compiler.library(needs=["libc10_cuda.so", "libcudart.so.12"])
    box.install(box.publish("ops", "1.0", loading(library, "import torch\n")))
    (fault,) = box.faults()
    assert fault["culprit"] == "torch"
    box.publish_torch("2.10.0")
    box.mend(fault)
    assert (box.site / "torch-2.10.0.dist-info").is_dir()


@pytest.mark.parametrize("requires", [["einops"], []])
def test_a_module_that_is_not_installed(box, compiler, requires):
    library = kernels(compiler)
    box.install(box.publish("ops", "1.0", loading(library, "import einops\n"), requires=requires))
    box.publish("einops", "1.0", {})
    mended(box, "ops", "einops, which is not installed", "ops")


def test_what_is_added_leaves_torch_alone(with_torch, compiler):
    box = with_torch
    files = loading(kernels(compiler), "import vision\n")
    box.install(box.publish("det", "1.0", files, requires=["vision"]))
    box.publish_torch("2.11.0")
    (
        box.publish_extension("vision", "1.0", "2.10.0"),
        box.publish_extension("vision", "2.0", "2.11.0"),
    )
    mended(box, "det", "vision, which is not installed", "det")
    assert (box.site / "torch-2.10.0.dist-info").is_dir()


@pytest.mark.parametrize(
    ("torch", "cuda", "gpu", "driver", "wanted"),
    [
        ("2.10.0", "12.8", "GTX 1080", "550", "2.7.0"),
        ("2.7.0", "12.6", "RTX 5090", "570", "2.10.0"),
        ("2.10.0+cu130", "13.0", "A100", "570", "2.10.0"),
        ("2.11.0", "13.0", "A100", "570", "2.10.0"),
    ],
)
def test_a_torch_that_does_not_suit_the_machine(box, torch, cuda, gpu, driver, wanted):
    wheel = box.publish_torch(torch, cuda=repr(cuda))
    box.install(wheel)
    (box.site / "torch/lib/libtorch_python.so").write_text("\0sm_70 sm_80 sm_90\0")
    wheel.unlink()
    for version in ("2.7.0", "2.10.0", "2.11.0"):
        box.publish_torch(version)
    (fault,) = box.faults("--gpus", gpu, "--driver", driver)
    box.mend(fault)
    assert (box.site / f"torch-{wanted}.dist-info").is_dir()


def test_the_owner_of_a_library_is_blamed_and_a_printed_warning_is_not(with_torch, compiler):
    box = with_torch
    noise = "print('Failed to load: undefined symbol: _ZN3c103OldEv')\n"
    box.install(
        box.publish_extension("attn", "1.0", "2.8.0", "def load():\n    {}"),
        box.publish("det", "1.0", loading(kernels(compiler), f"{noise}import einops\n")),
        box.publish("server", "1.0", loading(kernels(compiler), "import attn; attn.load()\n")),
    )
    attn, det = sorted(box.faults(), key=lambda fault: fault["culprit"])
    assert (attn["culprit"], attn["also_stops"]) == ("attn", ["server"])
    assert "it imports einops" in det["message"]


def test_modules_in_a_folder_that_a_pth_file_adds(box, compiler):
    files = {
        "site/dsl/__init__.py": "import dsl.gpu",
        "site/dsl/gpu.py": "assert __name__ == 'dsl.gpu'",
    }
    files |= {"site/dsl/_C.so": kernels(compiler), "__init__.py": "import dsl"}
    box.install(box.publish("tools", "1.0", files))
    (box.site / "tools.pth").write_text("tools/site\n")
    assert [box.doctor(*words)[0] for words in ((), ["dsl.gpu"])] == [0, 0]


def test_a_torch_for_numpy_1_that_only_warns(box):
    box.install(box.publish_torch("2.2.0"), box.publish("numpy", "2.0", {}))
    (box.site / "torch/__init__.py").write_text(
        "import glob, os\nif glob.glob(os.path.dirname(__file__) + '/../numpy-2*'):\n"
        "    print('A module that was compiled using NumPy 1.x cannot be run')"
    )
    box.publish("numpy", "1.26", {})
    assert box.faults("RuntimeError: Numpy is not available")[0]["culprit"] == "torch"
    mended(box, "torch", "built for NumPy 1", "torch")


def test_a_module_for_another_python(box, compiler):
    files = {"_C.cpython-38-x86_64-linux-gnu.so": kernels(compiler)}
    box.install(box.publish("ops", "1.0", files))
    assert "its ops._C is built for Python 3.8" in box.faults()[0]["message"]


def test_a_package_that_wants_torch_first_is_still_held_to_the_gpu(with_torch, compiler):
    library = compiler.library(compiler.cuda("scale", "8.0"), flags=STATIC, needs=["libc10.so"])
    with_torch.install(with_torch.publish("ops", "1.0", loading(library)))
    first, second = with_torch.faults("no kernel image", "--gpus", "H100", "--driver", "580")
    assert ("not for the H100" in first["message"], second["status"]) == (True, "warning")


def test_a_copy_on_pythons_path(with_nccl, tmp_path, monkeypatch):
    (tmp_path / "checkout/trainer").mkdir(parents=True)
    (tmp_path / "checkout/trainer/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "checkout"))
    mended(with_nccl, "trainer", "is not used", "trainer")
    monkeypatch.chdir(tmp_path / "checkout")
    assert "takes ./trainer" in with_nccl.doctor("trainer")[1]


def test_the_wheel_that_lacks_code_for_the_gpu(box, compiler):
    def publish(name, version, gpus):
        return box.publish(name, version, loading(kernels(compiler, gpus)))

    box.install(publish("new", "1.0", "9.0"), publish("old", "1.0", "8.0"))
    publish("old", "2.0", "9.0"), publish("old", "3.0", "10.0")
    hopper = ("--gpus", "H100", "--driver", "580")
    assert box.doctor()[0] == 0
    # The launch that failed is reported by whichever package calls CUDA next.
    error = f'File "{box.site}/new/__init__.py"\nRuntimeError: no kernel image is available'
    assert box.faults(error, *hopper)[0]["culprit"] == "old"
    assert box.faults("no", "kernel", "image", *hopper)[0]["culprit"] == "old"
    mended(box, "old", "not for the H100", "old", *hopper)


def test_each_way_to_name_it(with_torch, tmp_path, monkeypatch):
    box = with_torch
    box.install(box.publish_extension("my-vision", "1.0", "2.8.0", module="vision"))
    error = box.error_of("import vision")
    (tmp_path / "log.txt").write_text(error)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(error.encode())))
    elsewhere = error.replace(str(box.site), "/home/ann/lib/site-packages").replace("\n", "\r\n")
    names = (
        "My_Vision",
        "vision",
        "vision.ops",
        "_C.so",
        box.site / "vision/_C.so",
        "log.txt",
        "-",
    )
    for name in (*names, error, elsewhere, next(box.site.glob("my_vision*"))):
        code, text = box.doctor(name)
        assert (code, text.startswith("my_vision 1.0 does not import")) == (1, True), name
    (tmp_path / "my-vision").mkdir()
    assert [box.doctor(name)[0] for name in ("my-vision", box.prefix)] == [1, 1]
    box.install(box.publish_extension("my-vision", "1.1", "2.10.0", module="vision"))
    assert box.doctor("log.txt")[1].startswith("doctor did not meet this error here")
    code, text = box.doctor("visoin")
    assert (code, "Did you mean 'vision'?" in text) == (2, True)


def test_a_library_of_no_package_is_never_said_to_run(with_torch, compiler, tmp_path):
    for torch, verdict in (("2.8.0", "will not run"), ("2.10.0", "not known")):
        shutil.unpack_archive(with_torch.publish_extension("x", torch, torch), tmp_path, "zip")
        assert verdict in with_torch.doctor("x/_C.so")[1].splitlines()[0]


def test_an_error_that_the_environment_does_not_give(with_torch):
    code, text = with_torch.doctor("ImportError: /x/y.so: undefined symbol: _ZN3c105ErrorC2Ev")
    assert (code, "did not meet this error here. It means that a package" in text) == (1, True)
    assert "does not know its cause" in with_torch.doctor("ValueError: too many values")[1]
    assert "compiled code crashed" in with_torch.doctor("Segmentation fault (core dumped)")[1]
    assert "einops is not installed" in with_torch.doctor("No module named 'einops'")[1]


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("import os; os.abort()", 1, "crashed with SIGABRT"),
        ("import os; os._exit(0)", 1, "ended with exit status 0"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", 1, "that this CPU lacks"),
        ("raise ValueError('\\x1b[2J')", 1, "ValueError: \\x1b[2J"),
        ("print('Compiled without GPU support')", 0, "unknown  Its import printed: Compiled"),
        ("input()", 1, "EOFError"),
        ("import time; time.sleep(60)", 0, "stopped after 3 s"),
        ("import subprocess; subprocess.Popen(['sleep', '600'])", 0, "It imports"),
    ],
)
def test_an_import_that_misbehaves(box, monkeypatch, code, status, words):
    if "time.sleep" in code:
        monkeypatch.setattr("wheelmill._doctor.importing.SECONDS_TO_IMPORT", 3)
        monkeypatch.setattr("wheelmill._doctor.examination.SECONDS_TO_IMPORT", 3)
    box.install(box.publish("wild", "1.0", {"__init__.py": code}))
    result = box.doctor("wild")
    assert (result[0], words in result[1]) == (status, True), result[1]


def test_no_code_runs_for_a_wheel_file_or_with_no_import(with_torch, tmp_path):
    box, mark = with_torch, tmp_path / "ran"
    wheel = box.publish_extension("vision", "1.0", "2.8.0", f"open({str(mark)!r}, 'w')\n{{}}")
    box.install(wheel)
    assert [box.doctor(*words)[0] for words in ([wheel], ["--no-import"])] == [1, 1]
    assert not mark.exists()
    box.doctor()
    assert mark.exists()


def test_an_editable_install(with_torch, tmp_path):
    box = with_torch
    shutil.unpack_archive(box.publish_extension("ops", "1.0", "2.8.0"), tmp_path / "src", "zip")
    info = shutil.move(tmp_path / "src/ops-1.0.dist-info", box.site)
    (box.site / "ops.pth").write_text(str(tmp_path / "src"))
    (box.site / info / "RECORD").write_text("ops.pth,,\n")
    origin = f'{{"url": "{(tmp_path / "src").as_uri()}", "dir_info": {{"editable": true}}}}'
    (box.site / info / "direct_url.json").write_text(origin)
    (tmp_path / "src/build/temp.linux").mkdir(parents=True)
    clear, build = box.faults()[0]["mends"][0]["commands"]
    assert clear == f"rm -r {tmp_path}/src/build/temp.linux"
    assert build.endswith(f"--no-build-isolation -e {tmp_path}/src")


def test_which_environment_is_examined(with_nccl, tmp_path, monkeypatch):
    box = with_nccl

    def examined(*words):
        return box.doctor(*words, "--json")[1].get("environment")

    is_own = Path(sys.prefix).__eq__
    monkeypatch.setattr("wheelmill._doctor.environment._is_a_tools", is_own)
    monkeypatch.delenv("VIRTUAL_ENV")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    for place in (box.prefix, box.python, box.site):
        assert examined("--env", place) == str(box.prefix)
    assert examined(box.site / "trainer/_C.so") == str(box.prefix)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{box.python.parent}")
        assert examined() == str(box.prefix)
    (tmp_path / ".venv").symlink_to(box.prefix)
    assert examined() == str(tmp_path / ".venv")
    assert [box.doctor("--env", place)[0] for place in (box.index, shutil.which("true"))] == [2, 2]


def test_a_variable_that_hides_the_gpu(with_nccl, compiler, tmp_path, monkeypatch):
    code = """#include <stdlib.h>
    extern "C" {
    int cuInit() { return getenv("CUDA_VISIBLE_DEVICES") ? 100 : 0; }
    int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
    int cuDeviceGetCount(int* count) { *count = 1; return 0; }
    int cuDeviceGet() { return 0; }
    int cuDeviceGetName() { return 0; }
    int cuDeviceGetAttribute(int* to, int which) { *to = which == 75 ? 9 : 0; return 0; }
    }"""
    shutil.copy(compiler.library(code=code), tmp_path / "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    mended(with_nccl, "CUDA_VISIBLE_DEVICES", "CUDA sees no GPU", "trainer")


@pytest.mark.integration
def test_the_oldest_python(box, toolbox):
    shutil.rmtree(box.prefix)
    need = Need("conda", "python-3.9", Platform.host().conda_subdir, ("python=3.9",))
    pins = Pins(None, toolbox.cache, toolbox.settings.channel)
    subprocess.run(
        [
            pins.prefixes.install(need, pins.of(need)) / "bin/python",
            "-m",
            "venv",
            "--without-pip",
            box.prefix,
        ],
        check=True,
    )
    box.install(box.publish_torch("2.10.0"), box.publish_extension("vision", "1.0", "2.8.0"))
    box.publish_extension("vision", "1.2", "2.10.0")
    assert box.doctor("--json")[1]["machine"]["python"].startswith("3.9.")
    mended(box, "vision", "built for torch 2.8.0", "vision")
