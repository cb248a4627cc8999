"""What a build script learns from nvidia-smi."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from helpers.building import LINK, NVCC, build, code_by_source, scripted_project
from wheelmill._base.calls import Reporter
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.shim_setup import install_nvidia_smi, write_shim
from wheelmill._payloads.compiler_shim.shared import ASKED
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets

CSV = "--format=csv,noheader"
FIRST = f"$(nvidia-smi --query-gpu=compute_cap {CSV} | head -1 | tr -d .)"


@pytest.fixture
def ask(tmp_path):
    (tools := tmp_path / "cuda/bin").mkdir(parents=True)
    setup = SimpleNamespace(python="", targets=parse_targets("8.0;9.0a"))
    backend = SimpleNamespace(toolbox=SimpleNamespace(python=lambda _: sys.executable), setup=setup)
    config = {"work": str(tmp_path), "tools": {}, "off": [], "torch": ""}
    hooks = write_shim(tools, config | {"gpus": ["90", "80"], "may_ask": True}, backend)
    install_nvidia_smi(tools, hooks, Cuda(12, 8), setup, backend)

    def run(command):
        program, *words = command.split()
        done = subprocess.run([tools / program, *words], capture_output=True, text=True)
        (journal := Journal("sample", Reporter())).read(tmp_path)
        return done.returncode, done.stdout, bool(journal.lines[ASKED])

    return run


@pytest.mark.parametrize(
    ("command", "answer", "depends_on_order"),
    [
        (f"nvidia-smi --query-gpu=compute_cap {CSV}", "9.0\n8.0\n", True),
        ("nvidia-smi --query-gpu index,gpu_name --format csv -i 1", "1, NVIDIA A100\n", True),
        ("nvidia-smi --query-gpu=compute_cap --format=csv --id=0", "compute_cap\n9.0\n", True),
        (f"nvidia-smi --query-gpu=count,driver_version {CSV},nounits", "2, 570.999\n", False),
        ("nvidia-smi", "Driver Version: 570.999    CUDA Version: 12.8", True),
        ("nvidia-smi -L", "GPU 0: NVIDIA H100 (UUID: GPU-", True),
        ("nvidia-smi -q", ": NVIDIA A100\n", True),
        ("nvidia-smi --version", "CUDA Version        : 12.8\n", False),
        ("__nvcc_device_query", "90,80", True),
    ],
)
def test_it_tells_the_wheels_gpus(ask, command, answer, depends_on_order):
    status, said, is_asked = ask(command)
    assert (status, is_asked) == (0, depends_on_order)
    assert answer in said


@pytest.mark.parametrize(
    "words",
    [f"--query-gpu=name,memory.total {CSV}", "--query-gpu=name --format=xml", "-q -x", "topo -m"],
)
def test_it_invents_nothing(ask, words):
    assert ask(f"nvidia-smi {words}") == (2, "", False)


def test_it_has_no_further_gpu(ask):
    assert ask("nvidia-smi -L -i 2")[0] == 6


@pytest.mark.toolchain
@pytest.mark.integration
def test_a_script_that_takes_the_first_line_loses_no_gpu(tmp_path):
    script = f"{NVCC} -arch=sm_{FIRST} -c kernel.cu\n{LINK}"
    built = build(scripted_project(tmp_path, script), gpus="8.0;9.0")
    assert code_by_source(built.facts) == {"kernel.cu": "8.0;9.0"}
    assert "nvidia-smi" in built.facts.record.adjustments
    script = f"{NVCC} -DGPU={FIRST} -c kernel.cu\n{LINK}"
    refused = build(scripted_project(tmp_path, script), gpus="8.0;9.0", expect=1)
    assert "in one way for 8.0 and in another for 9.0" in refused.error


@pytest.mark.toolchain
@pytest.mark.integration
def test_nvccs_own_question_is_not_the_scripts(tmp_path):
    script = f"""
        nvcc -arch=native --dryrun -c kernel.cu 2>&1 | grep -q sm_80
        {NVCC} -arch=native -c kernel.cu
        {LINK}
    """
    built = build(scripted_project(tmp_path, script), "--no-adjust=gpu-list", gpus="8.0;9.0")
    assert code_by_source(built.facts) == {"kernel.cu": "8.0;9.0"}
    assert "Rehearse" not in built.said
