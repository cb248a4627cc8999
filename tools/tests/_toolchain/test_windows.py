"""The Windows toolchain, from a small channel and index that are laid out as the real ones are."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers.building import append
from helpers.channels import add_package
from helpers.indexes import add_torch, add_wheel
from helpers.projects import REPOSITORY, commit_all, git
from helpers.verdicts import refused
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._build.project import open_matrix
from wheelmill._plan.variant import CompiledVariant
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import LINUX_AARCH64, LINUX_X86_64, MACOS_ARM64, WINDOWS, Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import needs
from wheelmill._toolchain.envs import create_venv
from wheelmill._toolchain.lockfile import LOCK_FILE, read_lock
from wheelmill._toolchain.torch_index import torch_of

MACHINES = (LINUX_X86_64, LINUX_AARCH64, WINDOWS, MACOS_ARM64)
# Each package's files under Library/, and what it depends on, from conda-forge's recipes.
CUDA_12 = {
    "cuda-nvcc-impl": (
        ["bin/nvcc.exe", "bin/nvcc.profile", "nvvm/bin/cicc.exe"],
        ["cuda-cudart-dev", "vc"],
    ),
    "cuda-cudart-dev": (["include/cuda.h", "lib/cudart.lib", "bin/cudart64_12.dll"], ["cuda-cccl"]),
    "cuda-cudart-static": (["lib/cudart_static.lib"], []),
    "cuda-cccl": (["include/targets/x64/cub/cub.cuh", "lib/x64/cmake/cub/cub-config.cmake"], []),
    "cuda-cuobjdump": (["bin/cuobjdump.exe"], []),
    "libnpp-dev": (["include/npp.h", "lib/nppc.lib"], []),
}
# Each part's wheel, and its files under nvidia/cu13/.
CUDA_13 = {
    "nvcc": ("nvidia-cuda-nvcc", ["bin/nvcc.exe", "bin/nvcc.profile"]),
    "cudart": ("nvidia-cuda-runtime", ["lib/x64/cudart_static.lib", "include/cuda.h"]),
    "cccl": ("nvidia-cuda-cccl", [".metadata/provenance.txt", "include/cccl/cub/cub.cuh"]),
    "npp": ("nvidia-npp", ["include/npp.h", "bin/x86_64/notes.txt"]),
    "cublas": ("nvidia-cublas", ["include/cublas_v2.h"]),
}
FOR_WINDOWS = "py3-none-win_amd64"


def fill_channel(channel):
    for machine in MACHINES:
        subdir = machine.conda_subdir
        system = {"linux": "__glibc", "windows": "__win", "macos": "__osx"}[machine.system]
        program = "python.exe" if machine.is_windows else "bin/python"
        add_package(channel, subdir, "python", "3.12.0", [program], [system], "0_cpython")
    for subdir in ("linux-64", "linux-aarch64"):
        for name in ("cmake", "ninja", "sccache", "numactl", *needs.toolkit_specs(Cuda(13, 0))[1:]):
            add_package(channel, subdir, name, "1")
        for target in ("linux-64", "linux-aarch64"):
            add_package(channel, subdir, f"sysroot_{target}", "2.28")
            for gcc in ("13", "14"):
                add_package(channel, subdir, f"gxx_{target}", gcc)
    for cuda in ("12.8", "13.0"):
        add_package(channel, "noarch", "cuda-version", cuda)
        files, depends = [f"Library/include/cudnn{cuda[:2]}.h"], [f"cuda-version {cuda[:2]}.*"]
        add_package(channel, "win-64", "cudnn", f"9.{cuda}", files, depends)
    for name, (files, depends) in CUDA_12.items():
        paths = [f"Library/{file}" for file in files]
        add_package(channel, "win-64", name, "12.8", paths, [*depends, "cuda-version 12.8.*"])
    add_package(channel, "win-64", "vc", "14", ["Library/bin/vcruntime140.dll"])
    add_package(channel, "win-64", "zlib", "1", ["Library/include/zlib.h"])
    add_package(channel, "win-64", "sccache", "1", ["bin/sccache.exe"])


def fill_index(index):
    add_wheel(index, "backend", "1")
    add_wheel(index, "sccache", "9")
    add_wheel(index, "cmake", "4", {"cmake/data/bin/cmake.exe": "real"}, tag=FOR_WINDOWS)
    add_wheel(index, "ninja", "1", {"ninja-1.data/scripts/ninja.exe": "real"}, tag=FOR_WINDOWS)
    for name, files in CUDA_13.values():
        members = {f"nvidia/cu13/{file}": file for file in files}
        add_wheel(index, name, "13.0", members, tag=FOR_WINDOWS)
    add_wheel(index, "nvidia-cuda-runtime", "13.0", tag="py3-none-manylinux2014_aarch64")
    marker = "sys_platform == 'win32' and platform_machine == 'AMD64'"
    parts = [f"{name}; {marker} and extra == '{part}'" for part, (name, _) in CUDA_13.items()]
    add_wheel(index, "cuda-toolkit", "13.0.0", requires=parts)


@pytest.fixture
def place(tmp_path, serve, monkeypatch):
    channel, index, folder = tmp_path / "channel", tmp_path / "simple", tmp_path / "project"
    fill_channel(channel)
    fill_index(index)
    folder.mkdir()
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n'
        '[project]\nname = "a"\nversion = "1"\n'
    )
    monkeypatch.delenv("UV_OFFLINE")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", serve(index))
    monkeypatch.setenv("WHEELMILL_CHANNEL", channel.as_uri())
    monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(folder)

    def matrix(cuda, entry="", platforms="windows-amd64", more=""):
        text = f"packages: [{{path: ., {entry}}}]\ncuda: {cuda}\ngpus: 9.0\nplatforms: {platforms}"
        (folder / "matrix.yaml").write_text(f"{text}\n{more}")

    def opened():
        project = open_matrix(folder / "matrix.yaml", Reporter())
        variant = next(v for v in project.plan().variants if isinstance(v, CompiledVariant))
        return project.toolbox, variant

    def tools(**options):
        toolbox, variant = opened()
        return toolbox.windows_tools(variant, **options)

    return SimpleNamespace(
        **{"channel": channel, "index": index, "lock": folder / LOCK_FILE, "folder": folder},
        **{"matrix": matrix, "opened": opened, "tools": tools, "requests": serve.requests},
        be=lambda host: monkeypatch.setattr(Platform, "host", lambda: host),
    )


def files_in(folder):
    paths = list(folder.rglob("[!.]*"))
    assert not any(path.is_symlink() for path in paths)
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def test_conda_forges_toolkit_is_laid_out_as_nvidias_installer_does(place, cli):
    place.matrix("12.8", "toolchain: [libnpp-dev, zlib, cudnn]")
    for name in ("libnpp-dev", "zlib", "cudnn"):
        add_package(place.channel, "linux-64", name, "1")
    assert cli("lock")[0] == 0
    tools = place.tools()
    assert files_in(tools.toolkit) == {
        *("bin/nvcc.exe", "bin/nvcc.profile", "bin/cuobjdump.exe", "bin/cudart64_12.dll"),
        *("include/cuda.h", "include/npp.h", "include/cub/cub.cuh", "nvvm/bin/cicc.exe"),
        *("lib/x64/cudart.lib", "lib/x64/cudart_static.lib", "lib/x64/nppc.lib"),
        "lib/cmake/cub/cub-config.cmake",
    }
    assert files_in(tools.extras) == {"include/zlib.h", "include/cudnn12.h"}
    (programs,) = tools.programs
    assert {path.name: path.read_text() for path in programs.iterdir()} == {
        "cmake.exe": "real",
        "ninja.exe": "real",
    }
    assert tools.sccache.read_text() == "bin/sccache.exe"
    assert tools.arches == BUILD_TOOLKITS[Cuda(12, 8)].arches


def test_cuda_13_comes_from_nvidias_wheels(place):
    place.matrix("13.0", "toolchain: [libnpp-dev, cudnn, cuda-culibos-static]")
    tools = place.tools()
    assert files_in(tools.toolkit) == {
        *("bin/nvcc.exe", "bin/nvcc.profile", "bin/x64/notes.txt", "lib/x64/cudart_static.lib"),
        *("include/cuda.h", "include/npp.h", "include/cccl/cub/cub.cuh"),
    }
    assert files_in(tools.extras) == {"include/cudnn13.h"}


@pytest.mark.parametrize(("headers_only", "has_cublas"), [("false", True), ("true", False)])
def test_a_whole_torch_brings_the_libraries_that_its_headers_include(
    place, headers_only, has_cublas
):
    entry = f"torch-abi: stable, torch-headers-only: {headers_only}"
    place.matrix("13.0", entry, more="torch: {build: 2.10.0}")
    assert (place.tools().toolkit / "include/cublas_v2.h").exists() == has_cublas


def test_an_installed_toolkit_spares_the_download(place, cli):
    place.matrix("13.0")
    assert cli("lock")[0] == 0
    place.requests.clear()
    tools = place.tools(with_toolkit=False)
    assert tools.toolkit is None
    assert tools.arches == BUILD_TOOLKITS[Cuda(13, 0)].arches
    assert place.requests
    assert not [path for path in place.requests if "nvidia" in path or "cuda" in path]


def test_the_cpu_wheel_gets_nothing_of_nvidias(place):
    place.matrix("cpu", "toolchain: [libnpp-dev, zlib, cudnn]")
    tools = place.tools()
    assert (tools.toolkit, tools.arches) == (None, frozenset())
    assert files_in(tools.extras) == {"include/zlib.h"}


def test_a_changed_wheel_is_not_installed(place, cli):
    place.matrix("13.0")
    assert cli("lock")[0] == 0
    files = {"nvidia/cu13/bin/nvcc.exe": "other"}
    add_wheel(place.index, "nvidia-cuda-nvcc", "13.0", files, tag=FOR_WINDOWS)
    shutil.rmtree(place.index.with_name("uv"))
    with pytest.raises(StepError, match="Hash mismatch"):
        place.tools()


def test_wheels_in_another_layout_are_refused(place):
    place.matrix("13.0")
    files = {"nvidia/nvcc/nvcc.exe": ""}
    add_wheel(place.index, "nvidia-cuda-nvcc", "13.0", files, tag=FOR_WINDOWS)
    with pytest.raises(StepError, match=r"there is no bin/nvcc\.exe"):
        place.tools()


def test_what_only_linux_has_is_left_out_and_a_misspelling_is_not(place, cli):
    place.matrix("13.0", "toolchain: [numactl, sysroot_linux-64]")
    status, said = cli("lock")
    assert status == 0
    assert "has numactl for Linux but not for Windows" in said
    assert place.tools().extras is None
    place.be(WINDOWS)
    place.matrix("13.0", "toolchain: [numactl, zlibb]")
    refusal = cli("lock", "--json")[1]
    assert (refusal["code"], "zlibb" in refusal["error"]) == ("no-toolchain", True)


def test_sccache_is_the_channels_or_none(place, cli, monkeypatch):
    # A copy, as Windows lets no one write to an index that the solver has mapped.
    poorer = shutil.copytree(place.channel, place.channel.with_name("poorer"))
    index = poorer / "win-64/repodata.json"
    index.write_text(index.read_text().replace("sccache", "other"))
    monkeypatch.setenv("WHEELMILL_CHANNEL", poorer.as_uri())
    place.matrix("13.0")
    status, said = cli("lock")
    assert (status, "has no sccache on win-64" in said) == (0, True)
    monkeypatch.setenv("WHEELMILL_CHANNEL", place.channel.as_uri())
    toolbox, variant = place.opened()
    assert toolbox.windows_tools(variant).sccache is None
    pinned = (pin for need in needs.of_variant(variant, WINDOWS) for pin in toolbox.pins.of(need))
    assert "sccache" not in {pin.name for pin in pinned}
    assert cli("lock", "--json")[1]["changes"]["sccache on win-64"] == "updated"
    assert place.tools().sccache


@pytest.mark.parametrize("host", [LINUX_X86_64, WINDOWS], ids=str)
@pytest.mark.parametrize("cuda", ["12.6", "13.2"])
def test_a_lock_does_without_a_toolkit_that_cannot_be_had(place, cli, host, cuda):
    place.be(host)
    place.matrix(cuda)
    status, said = cli("lock")
    assert (status, f"There is no Windows compiler for CUDA {cuda}" in said) == (0, True)
    assert place.tools(with_toolkit=False).programs


def test_every_machine_writes_the_same_lock_for_all(place, cli):
    place.matrix("[cpu, 12.8, 13.0]", platforms="[x86_64, aarch64, windows-amd64, macos-arm64]")
    texts = set()
    for host in MACHINES:
        place.be(host)
        place.lock.unlink(missing_ok=True)
        status, said = cli("lock")
        assert (status, "not pinned" in said) == (0, False), said
        texts.add(place.lock.read_bytes())
    assert len(texts) == 1
    toolbox, _ = place.opened()
    assert {"cuda-12.8-amd64 on win-64", "cuda-13.0-amd64 on win-64"} < set(read_lock(place.lock))
    for machine in MACHINES:
        assert f"python-3.12 on {machine.conda_subdir}" in read_lock(place.lock)
    assert toolbox.python("3.12", WINDOWS).read_text() == "python.exe"


@pytest.mark.parametrize("host", MACHINES, ids=str)
def test_arm_is_pinned_afresh_though_its_wheels_are_cross_built(place, cli, host):
    place.be(host)
    entry, native = "python-tag: py3-none", "cuda-13.0-aarch64 on linux-aarch64"
    place.matrix("13.0", entry, "x86_64")
    assert cli("lock")[0] == 0
    place.matrix("13.0", entry, "[x86_64, aarch64]")
    assert native not in cli("lock", "--json")[1]["changes"]
    assert cli("lock", "--upgrade", "--json")[1]["changes"][native] == "added"
    assert cli("lock", "--json")[1]["changes"][native] == "kept"
    place.lock.unlink()
    assert native in cli("lock", "--json")[1]["changes"]


def test_a_lock_from_before_windows_was_pinned_still_serves_it(place, cli):
    place.matrix("13.0", platforms="x86_64")
    assert cli("lock")[0] == 0
    place.matrix("13.0")
    toolbox, variant = place.opened()
    assert toolbox.windows_tools(variant).toolkit
    assert toolbox.python("3.12", WINDOWS).exists()
    assert cli("lock")[0] == 0
    place.matrix("12.8")
    with refused("stale-lock", "does not pin cuda-12.8-amd64 on win-64"):
        place.tools()


@pytest.mark.parametrize("host", [WINDOWS, MACOS_ARM64], ids=str)
def test_init_runs_off_linux(place, cli, host):
    place.be(host)
    add_package(place.channel, "linux-64", "python", "3.11.0", build="0_cpython")
    append(place.folder / "pyproject.toml", 'requires-python = "==3.11.*"\n')
    shutil.copy(REPOSITORY / "tools/tests/samples/plain/kernel.cu", place.folder)
    git(place.folder, "init")
    commit_all(place.folder)
    origin = "git+https://example.invalid/wheelmill@v1"
    status, said = cli("init", "--cuda", "13.0", "--wheelmill", origin)
    assert status == 0, said
    assert "cuda-13.0-x86_64 on linux-64" in read_lock(place.lock)


@pytest.mark.parametrize(
    ("host", "headers_only", "version"),
    [
        (WINDOWS, "false", "2.10.0+cu130"),
        (WINDOWS, "true", "2.10.0+cu130"),
        (LINUX_AARCH64, "false", "2.10.0+cu130"),
        (LINUX_AARCH64, "true", "2.10.0"),
        (LINUX_X86_64, "false", "2.10.0"),
    ],
    ids=str,
)
def test_the_stable_abi_links_with_a_cuda_build_of_torch(
    place, tmp_path, monkeypatch, host, headers_only, version
):
    place.be(host)
    entry = f"torch-abi: stable, torch-headers-only: {headers_only}"
    place.matrix("13.0", entry, str(host), "torch: {build: 2.10.0}")
    tag = f"py3-none-{host.wheel_tag('2.28')}"
    add_torch(place.index, "2.10.0", "12.8" if host == LINUX_X86_64 else None, tag=tag)
    monkeypatch.setenv("WHEELMILL_TORCH_INDEX", f"{tmp_path.as_uri()}/whl/{{folder}}")
    toolbox, variant = place.opened()
    if "+" in version:
        with refused("no-such-torch", "with CUDA: that of the usual index is built for the CPU"):
            torch_of(variant, toolbox)
    add_torch(tmp_path / "whl/cu130", "2.10.0+cu130", "13.0", tag=tag)
    assert torch_of(variant, toolbox).version == version


def test_a_layers_path_is_written_so_that_any_locale_reads_it(tmp_path):
    (layer := tmp_path / "Zo\u00eb \u5c71").mkdir()
    venv = create_venv(tmp_path / "env", Path(sys.executable), [layer], tmp_path / "log")
    added = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("site.addsitedir", added.append)
        exec((venv.site_packages / "wheelmill-layers.pth").read_text("cp1252"))
    assert added == [str(layer)]
