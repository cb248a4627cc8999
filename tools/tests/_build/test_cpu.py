"""The CPU wheel, of projects that look for CUDA and do without it."""

import os
from pathlib import Path

import pytest

from helpers.building import PAIR, append, requirements, scripted_project
from helpers.projects import commit_all, replace_in, wheelmill, wheelmill_json
from wheelmill._build.compile.without_cuda import path_without_cuda
from wheelmill._toolchain.lockfile import LOCK_FILE, read_lock
from wheelmill._wheel.read import read_facts

WITH_CMAKE = """
execute_process(COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.utils.cmake_prefix_path)"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(APPEND CMAKE_PREFIX_PATH ${torch_folder})
find_package(Torch REQUIRED)
target_link_libraries(either PRIVATE ${TORCH_LIBRARIES})
"""
USES_TORCH = """
#include <c10/core/DeviceType.h>
extern "C" int name_size() { return c10::DeviceTypeName(c10::DeviceType::CPU).size(); }
"""


def build_cpu(project, expect=0):
    (project / LOCK_FILE).unlink(missing_ok=True)
    (project / "matrix.yaml").write_text(
        f"packages: {{path: ., python: '{PAIR.python}'}}\ncuda: cpu\n"
        f"torch: {{build: {PAIR.torch}}}\ntests: {{python: '{PAIR.python}'}}\n"
    )
    (wheel,) = wheelmill_json(project, "build", expect=expect)["wheels"]
    return wheel["error"] or read_facts(project / wheel["path"])


@pytest.mark.posix("Windows leaves such a folder out, and makes no links")
def test_a_folder_that_holds_nvcc_keeps_its_other_programs(tmp_path):
    for name in ("first/nvcc", "first/git", "second/git", "second/nvidia-smi", "plain/git"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch(mode=0o755)
    path = path_without_cuda(f"{tmp_path}/first{os.pathsep}{tmp_path}/second", tmp_path / "links")
    assert [link.readlink() for link in Path(path).iterdir()] == [tmp_path / "first/git"]
    assert path_without_cuda(f"{tmp_path}/plain", tmp_path / "links") == f"{tmp_path}/plain"


@pytest.mark.integration
def test_one_project_gives_a_cpu_wheel_and_a_cuda_wheel(sample_project):
    project = sample_project("either")
    names = '{path: ., name: "{name}-cu{cuda.major}", label: "for{cuda.label}"'
    smoke = "for-cuda: {cpu: {test: {smoke: smoke.py}}}"
    replace_in(project / "matrix.yaml", "[.]", f"[{names}, {smoke}}}]")
    (project / "smoke.py").write_text("import either\n")
    wheelmill(project, "lock")
    commit_all(project)
    built = wheelmill_json(project, "build")["wheels"]
    cpu, cuda = (read_facts(project / wheel["path"]) for wheel in built)
    assert cpu.name == "either_cpu-1.0.0+forcpu-py3-none-manylinux_2_28_x86_64.whl"
    assert [bool(facts.fatbin_hashes) for facts in (cpu, cuda)] == [False, True]
    assert not any("cuda" in tool for tool in cpu.record.toolchain)
    results = wheelmill_json(project, "test")["results"]
    by_level = {(each["file"], each["level"]): each for each in results}
    assert by_level[cpu.name, "gpu"]["outcome"] == "skipped"
    assert "smoke" in by_level[cpu.name, "imported"]["steps"]
    assert "smoke" not in by_level[cuda.name, "imported"]["steps"]
    assert wheelmill_json(project, "verify", "dist")["ok"]


@pytest.mark.integration
def test_a_matrix_with_no_cuda_installs_none_and_is_reproducible(sample_project, new_cache):
    project, cache = sample_project("either"), new_cache()
    replace_in(project / "matrix.yaml", "[cpu, 12.8]\ngpus: 9.0", "cpu")
    wheelmill(project, "lock")
    commit_all(project)
    pins = (pin for solution in read_lock(project / LOCK_FILE).values() for pin in solution.pins)
    assert not any("cuda" in pin.name for pin in pins)
    (first,) = wheelmill_json(project, "build")["wheels"]
    assert first["cache_hits"] + first["cache_misses"] > 0
    env = {"WHEELMILL_CACHE_DIR": cache, "WHEELMILL_SCCACHE": "off"}
    (second,) = wheelmill_json(project, "build", "--output", cache / "dist", **env)["wheels"]
    assert second["sha256"] == first["sha256"]
    assert not list(cache.glob("toolchains/cuda*"))


@pytest.mark.integration
def test_a_setup_script_sees_a_torch_with_no_cuda(sample_project):
    project = sample_project("legacy")
    append(
        project / "setup.py",
        "import shutil\nfrom torch.utils.cpp_extension import CUDA_HOME\n"
        "assert not (torch.version.cuda or CUDA_HOME or torch.cuda.device_count())\n"
        "assert not (torch.backends.cuda.is_built() or shutil.which('nvcc'))\n"
        "assert torch.__version__.endswith('+cpu') and torch.__version__ >= (2, 0)\n"
        "assert [name for name in os.environ if 'CUDA' in name] == ['CUDA_VISIBLE_DEVICES']\n",
    )
    facts = build_cpu(project)
    assert facts.label.is_for_cpu
    assert requirements(facts) == [f"torch=={PAIR.torch}"]
    assert wheelmill_json(project, "test")["results"][0]["outcome"] == "passed"


@pytest.mark.integration
def test_cmake_links_a_cuda_torch_without_its_cuda_and_shares_its_openmp(sample_project):
    project = sample_project("either")
    append(project / "CMakeLists.txt", WITH_CMAKE)
    append(project / "csrc/threads.cpp", USES_TORCH)
    replace_in(project / "src/either/__init__.py", "import ctypes", "import ctypes, torch")
    (library,) = build_cpu(project).libraries
    assert {"libc10.so", "libgomp.so.1"} <= set(library.needed)
    assert wheelmill_json(project, "test")["results"][0]["outcome"] == "passed"


@pytest.mark.integration
def test_a_call_into_torchs_cuda_is_refused(sample_project):
    project = sample_project("legacy")
    code = "namespace c10::cuda { signed char device_count() noexcept; }\n"
    append(project / "csrc/ops.cpp", code + "int count() { return c10::cuda::device_count(); }\n")
    assert "[cuda-label/cpu]" in build_cpu(project, expect=1)


@pytest.mark.integration
def test_a_project_that_cannot_do_without_cuda_is_told_its_choices(sample_project, tmp_path):
    for project in (sample_project("tiny"), scripted_project(tmp_path, "nvcc -c kernel.cu")):
        assert "exclude its CPU wheel" in build_cpu(project, expect=1)
