"""Whole Windows builds under wine. Only MSVC is a stand-in: see helpers/visual_studio.py."""

import json
import re
import shutil
import sys
import zipfile
from types import SimpleNamespace

import pytest

from helpers.building import append, code_by_source
from helpers.channels import channel_on_loopback
from helpers.compiling import run
from helpers.projects import SAMPLES, commit_all, git, replace_in, wheelmill
from helpers.visual_studio import install_studio
from wheelmill._base.files import remove_folder
from wheelmill._wheel.read import read_facts
from wine import PYTHON, install_for_windows, windows_path

WHOLE, SM80, SM90 = "8.0;9.0+PTX", "8.0", "9.0"


@pytest.fixture(scope="module")
def machine(wine, toolbox, tmp_path_factory):
    """Its cache starts empty, so the first build installs all that the lock pins."""
    top = tmp_path_factory.mktemp("pc")
    studio = install_studio(top / "vs", wine)

    def command(folder, *words, expect=0, **env):
        own = {"WHEELMILL_CACHE_DIR": windows_path(top / "mill"), "WHEELMILL_CHANNEL": channel}
        done = studio.wheelmill(*words, cwd=folder, env=own | env)
        assert done.returncode == expect, done.stdout
        return done.stdout

    def build(folder, *flags, **env):
        studio.take_calls()
        said = command(folder, "build", "--json", *flags, **env)
        rows = json.JSONDecoder().raw_decode(said[re.search(r"(?m)^\{", said).start() :])[0]
        wheels = {
            row["gpus"]: SimpleNamespace(**row, facts=read_facts(folder / "dist" / row["wheel"]))
            for row in rows["wheels"]
        }
        return SimpleNamespace(said=said, wheels=wheels, calls=studio.take_calls())

    def evaluate(wheel, code, *others):
        """In Windows' Python, with that wheel unpacked."""
        site = tmp_path_factory.mktemp("site")
        shutil.unpack_archive(wheel, site, "zip")
        path = ";".join(map(windows_path, (site, *others)))
        done = wine.run("python", "-c", code, env={"PYTHONPATH": path})
        assert done.returncode == 0, done.stdout
        return done.stdout.splitlines()[-1]

    with channel_on_loopback(toolbox.settings.channel) as channel:
        yield SimpleNamespace(run=command, build=build, evaluate=evaluate, cache=top / "mill")
    remove_folder(top)


def project_in(folder, sample, edit=lambda _: None):
    """It is locked on Linux."""
    shutil.copytree(SAMPLES / sample, folder, dirs_exist_ok=True)
    (folder / ".gitignore").write_text("/dist/\n")
    edit(folder)
    git(folder, "init")
    wheelmill(folder, "lock")
    commit_all(folder)
    return folder


def gpus_compiled_for(calls):
    """nvcc has cl preprocess once for each."""
    return {gpu for call in calls for gpu in re.findall(r"-D__CUDA_ARCH__=(\d+)0\b", call)}


def assert_sliced(built, source):
    assert {gpus: code_by_source(each.facts) for gpus, each in built.wheels.items()} == {
        gpus: {source: gpus} for gpus in (WHOLE, SM80, SM90)
    }
    sliced = [built.wheels[gpus].sliced for gpus in (WHOLE, SM80, SM90)]
    assert sliced == [False, True, True], built.said


def test_a_setuptools_project(machine, tmp_path):
    folder = project_in(tmp_path, "win_setuptools")
    built = machine.build(folder, NVCC_APPEND_FLAGS="-DOF_THE_CALLER")
    assert "Install cuda-13.0-amd64 on win-64" in built.said
    assert gpus_compiled_for(built.calls) == {"80", "90"}, "the script asks for 75"
    assert not any("OF_THE_CALLER" in call for call in built.calls)
    assert_sliced(built, "csrc/twice.cu")
    assert "nvidia-cuda-nvcc" in built.wheels[SM80].facts.record.toolchain
    wheel = folder / "dist" / built.wheels[SM80].wheel
    assert machine.evaluate(wheel, "import win_setuptools as w; print(w.answer)") == "42"
    assert "passed" in machine.run(folder, "test")

    again = machine.build(folder, "--variant", "all").wheels[WHOLE]
    assert again.cache_hits and not again.cache_misses


def test_a_cmake_project(machine, tmp_path):
    folder = project_in(tmp_path, "win_cmake")
    built = machine.build(folder)
    assert gpus_compiled_for(c for c in built.calls if "scale.cu" in c) == {"80", "90"}
    assert_sliced(built, "csrc/scale.cu")
    wheel = folder / "dist" / built.wheels[SM90].wheel
    with zipfile.ZipFile(wheel) as archive:
        assert any(re.fullmatch(r"win_cmake\.libs/zlib.*\.dll", n) for n in archive.namelist())
        assert not any(b"pytest" in archive.read(n) for n in archive.namelist() if "-info/" in n)
    code = "from win_cmake import library as l; print(l.factor(), l.zlib()[:2])"
    assert machine.evaluate(wheel, code) == "2 b'1.'"

    replace_in(folder / "include/factor.h", "2", "3")
    edited = machine.build(folder, "--variant", "all").wheels[WHOLE]
    assert edited.cache_hits and edited.cache_misses
    assert machine.evaluate(folder / "dist" / edited.wheel, code) == "3 b'1.'"


def test_a_script_that_is_written_for_visual_studio(machine, tmp_path):
    """It bundles NVRTC too, is loaded with `winmode`, and has macros that sccache would misread."""

    def edit(folder):
        replace_in(folder / "matrix.yaml", "[zlib]", "[zlib, cuda-nvrtc-dev]")
        (folder / "pyproject.toml").unlink()
        (folder / "setup.py").write_text(_FOR_VISUAL_STUDIO)
        append(folder / "CMakeLists.txt", _WITH_NVRTC)
        append(folder / "csrc/scale.cu", _USES_NVRTC)
        replace_in(folder / "src/win_cmake/__init__.py", '.dll")))', '.dll")), winmode=0)')
        (folder / "src/include").mkdir()
        (folder / "src/include/scale.h").write_text("void launch(float*);\n")

    folder = project_in(tmp_path, "win_cmake", edit)
    append(folder / "setup.py", "# Not committed, so its sdist is not tried.\n")
    wheel = machine.build(folder, "--variant", "all").wheels[WHOLE]
    assert [path for path in wheel.facts.files if path.startswith("include/")] == [
        "include/scale.h"
    ]
    code = "from win_cmake import library as l; print(l.kind(), l.is_fast(), l.compiles())"
    assert machine.evaluate(folder / "dist" / wheel.wheel, code) == "7 1 1"


_FOR_VISUAL_STUDIO = """
import shutil
from subprocess import check_call
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    def run(self):
        check_call(["cmake", "-B", "out", "-G", "Visual Studio 17 2022", "-A", "x64"])
        check_call(["cmake", "--build", "out", "--config", "MinSizeRel", "--", "/m"])
        check_call(["cmake", "--install", "out", "--prefix", self.build_lib])
        shutil.copytree("src/include", f"{self.build_lib}/include")

setup(
    name="win-cmake",
    version="1.0",
    packages=["win_cmake"],
    package_dir={"": "src"},
    ext_modules=[Extension("unused", [])],
    cmdclass={"build_ext": Build},
)
"""
_WITH_NVRTC = """
target_link_libraries(scale PRIVATE CUDA::nvrtc)
target_compile_definitions(scale PRIVATE COMMIT="abc" FAST=1 VERSION="1.0")
target_compile_definitions(scale PRIVATE KIND=$<IF:$<CONFIG:MinSizeRel>,7,0>)
"""
_USES_NVRTC = """
#include <nvrtc.h>
extern "C" {
__declspec(dllexport) int kind() { return KIND; }
#ifdef FAST
__declspec(dllexport) int is_fast() { return 1; }
#endif
__declspec(dllexport) int compiles() {
    nvrtcProgram program;
    nvrtcCreateProgram(&program, "__global__ void k() {}", "k.cu", 0, nullptr, nullptr);
    return nvrtcCompileProgram(program, 0, nullptr) == NVRTC_SUCCESS;
}
}
"""


def test_host_code_that_depends_on_the_gpus_is_not_sliced(machine, tmp_path):
    def edit(folder):
        counted = "constexpr int gpus[] = {__CUDA_ARCH_LIST__}; return sizeof gpus / sizeof(int);"
        replace_in(folder / "csrc/twice.cu", "return 2 * value;", counted)

    folder = project_in(tmp_path, "win_setuptools", edit)
    append(folder / "setup.py", "# Not committed, so its sdist is not tried.\n")
    wheel = machine.build(folder, "--variant", "sm80").wheels[SM80]
    assert not wheel.sliced
    code = "import win_setuptools as w; print(w.answer)"
    assert machine.evaluate(folder / "dist" / wheel.wheel, code) == "1"


def test_an_installed_toolkit_serves_and_no_header_outside_is_missed(machine, tmp_path):
    """The locked toolkit, under another name, stands for one that NVIDIA's installer made."""
    outside = tmp_path / "outside.h"
    outside.write_text("#define FACTOR 5\n")

    def edit(folder):
        source = folder / "csrc/twice.cu"
        replace_in(source, "2 * value;", "FACTOR * value;")
        source.write_text(f'#include "Z:{outside}"\n{source.read_text()}')

    folder = project_in(tmp_path / "project", "win_setuptools", edit)
    append(folder / "setup.py", "# Not committed, so its sdist is not tried.\n")
    code = "import win_setuptools as w; print(w.answer)"
    wheel = machine.build(folder, "--variant", "all").wheels[WHOLE]
    assert machine.evaluate(folder / "dist" / wheel.wheel, code) == "105"

    outside.write_text("#define FACTOR 6\n")
    wheel = machine.build(folder, "--variant", "all").wheels[WHOLE]
    assert machine.evaluate(folder / "dist" / wheel.wheel, code) == "126"

    locked = min(machine.cache.glob("toolchains/cuda-13.0-amd64-*"), key=lambda p: len(p.name))
    (installed := tmp_path / "NVIDIA GPU Computing Toolkit").symlink_to(locked)
    built = machine.build(folder, "--variant", "all", CUDA_PATH=windows_path(installed))
    assert "and not the lock's" in built.said
    assert "nvidia-cuda-nvcc" not in built.wheels[WHOLE].facts.record.toolchain


def test_the_cpu_wheel_sees_no_toolkit(machine, tmp_path):
    def edit(folder):
        (folder / "matrix.yaml").write_text("packages: [.]\ncuda: cpu\nplatforms: windows\n")
        (folder / "CMakeLists.txt").write_text(_FOR_THE_CPU)
        (folder / "csrc/cpu.cpp").write_text('extern "C" __declspec(dllexport) void zlib() {}')

    folder = project_in(tmp_path / "project", "win_cmake", edit)
    append(folder / "pyproject.toml", "# Not committed, so its sdist is not tried.\n")
    (toolkit := tmp_path / "CUDA/bin").mkdir(parents=True)
    (toolkit / "nvcc.exe").touch()
    env = {"CUDA_PATH": windows_path(toolkit.parent), "WINEPATH": windows_path(toolkit)}
    (wheel,) = machine.build(folder, **env).wheels.values()
    assert machine.evaluate(folder / "dist" / wheel.wheel, "import win_cmake; print(1)") == "1"


_FOR_THE_CPU = """
cmake_minimum_required(VERSION 3.26)
project(win_cmake LANGUAGES CXX)
find_program(NVCC nvcc)
if(NVCC OR DEFINED ENV{CUDA_PATH})
  message(FATAL_ERROR "It sees CUDA.")
endif()
add_library(scale MODULE csrc/cpu.cpp)
install(TARGETS scale DESTINATION win_cmake)
"""
_WITH_TORCH = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

sources, flags = ["csrc/module.c", "csrc/twice.cu"], {"cxx": [], "nvcc": ["-arch=sm_75"]}
options = {"extra_compile_args": flags, "libraries": ["python3"]}  # Python.h would link that
extension = CUDAExtension("win_setuptools._C", sources, **options)
setup(
    name="win-setuptools",
    version="1.0",
    packages=["win_setuptools"],
    install_requires=["torch"],
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
)
"""
_USES_TORCH = """
namespace c10::utils { __declspec(dllimport) bool has_env(const char*) noexcept; }
extern "C" __declspec(dllexport) bool is_set(const char* name) { return c10::utils::has_env(name); }
"""


def index_with_cuda_torch(folder):
    """The Python index has Windows' torch for the CPU only. This one says that it has CUDA."""
    site, stem = folder / "site", "torch-2.10.0+cu130"
    install_for_windows(site, "--no-deps", "torch==2.10.0")
    info = (site / "torch-2.10.0.dist-info").rename(site / f"{stem}.dist-info")
    for path, old, new in (
        (info / "METADATA", r"(?m)^Version: .*", "Version: 2.10.0+cu130"),
        (site / "torch/version.py", r"(?m)^cuda\b.*", "cuda = '13.0'"),
        (site / "torch/utils/cpp_extension.py", r"torch\.cuda\._is_compiled\(\)", "True"),
    ):
        text = path.read_text("utf-8")
        path.unlink()  # it is a link into uv's cache
        path.write_text(re.sub(old, new, text).replace("2.10.0+cpu", "2.10.0+cu130"), "utf-8")
    for name in ("c10_cuda", "torch_cuda"):
        (site / f"torch/lib/{name}.lib").write_text("!<arch>\n")
    (page := folder / "index/torch").mkdir(parents=True)
    name = f"{stem}-cp312-cp312-win_amd64.whl"
    with zipfile.ZipFile(page / name, "w") as wheel:
        for path in (*site.glob("torch*/**/*"), *site.glob("functorch/**/*")):
            if path.is_file():
                wheel.write(path, path.relative_to(site))
    (page / "index.html").write_text(f'<a href="{name}">{name}</a>')
    return page.parent


def test_an_extension_of_torchs(machine, tmp_path):
    def edit(folder):
        (folder / "setup.py").write_text(_WITH_TORCH)
        append(folder / "csrc/twice.cu", _USES_TORCH)
        # wine lacks a function with which torch's OpenMP would look at the CPUs.
        entry = "python: 3.12, torch: 2.10.0, env: {KMP_AFFINITY: disabled}"
        replace_in(folder / "matrix.yaml", "python: 3.12", entry)
        replace_in(folder / "win_setuptools/__init__.py", "from ._C", "import torch\nfrom ._C")

    folder = project_in(tmp_path / "project", "win_setuptools", edit)
    append(folder / "setup.py", "# Not committed, so its sdist is not tried.\n")
    index = f"file:///Z:{index_with_cuda_torch(tmp_path)}"
    # uv's usual cache would keep this torch, and take it for the real one.
    own_cache = windows_path(tmp_path / "uv")
    built = machine.build(folder, WHEELMILL_TORCH_INDEX=index, UV_CACHE_DIR=own_cache)
    assert gpus_compiled_for(built.calls) == {"80", "90"}
    assert_sliced(built, "csrc/twice.cu")
    assert built.wheels[WHOLE].cache_misses > 2, "sccache follows nvcc's steps"
    (library,) = built.wheels[SM80].facts.libraries
    assert "c10.dll" in library.needed, "it is torch's to bring"
    (torch,) = machine.cache.glob("envs/torch-2.10.0-cu130-*")
    code = "import win_setuptools as w; print(w.answer)"
    assert machine.evaluate(folder / "dist" / built.wheels[SM80].wheel, code, torch) == "42"
    remove_folder(tmp_path)


def test_a_published_wheel_is_sliced_and_loads(machine, tmp_path):
    target = (f"--python-version={PYTHON}", "--platform=win_amd64", "--only-binary=:all:")
    wanted = ("ctranslate2==4.9.5", "--no-deps", "--dest", tmp_path)
    run(sys.executable, "-m", "pip", "download", *wanted, *target)
    (whole,) = tmp_path.glob("*.whl")
    machine.run(tmp_path, "slice", whole.name, "--gpus", "8.6", "--output", "sliced")
    (sliced,) = tmp_path.glob("sliced/*.whl")
    held = {str(i.target.arch) for each in read_facts(sliced).libraries for i in each.images}
    assert held == {"8.6"}
    assert sliced.stat().st_size < whole.stat().st_size
    install_for_windows(tmp_path / "site", "numpy", "pyyaml", "setuptools")
    code = "import ctranslate2 as c; print('float32' in c.get_supported_compute_types('cpu'))"
    assert machine.evaluate(sliced, code, tmp_path / "site") == "True"
