"""Build other people's CUDA projects from the package index, test each wheel, and print a table.

The oracle compares each wheel with a plain build. `nox -s published` runs all this, and
`nox -s published -- NAME...` only those projects. It takes hours on two cores. Each project's own
setup.py runs on this machine.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oracle import UNEXPLAINED
from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.gpus import format_targets
from wheelmill._toolchain.settings import load_settings
from wheelmill._wheel.read import read_facts

WHEELMILL = (sys.executable, "-m", "wheelmill")
ORACLE = (sys.executable, str(Path(__file__).with_name("oracle.py")))
AXES = ("--cuda", "12.8", "--torch", "2.10.0", "--python", "3.12")
POLL_SECONDS = 2


@dataclass(frozen=True)
class Project:
    source: str
    flags: str = ""
    is_finished: bool = True  # False: it takes too long, and is stopped after its first kernel
    gpus: str = "9.0"
    plain_env: tuple[str, ...] = ()  # the project's own switches, which wheelmill sets by itself
    why_not_plain: str = ""  # set if it cannot be built plainly on a machine with no GPU

    @property
    def name(self) -> str:
        return self.source.partition("==")[0]

    @property
    def arguments(self) -> list[str]:
        return [self.source, *AXES, "--gpus", self.gpus, *shlex.split(self.flags)]


PROJECTS = (
    Project("causal-conv1d==1.7.0", plain_env=("CAUSAL_CONV1D_FORCE_BUILD=TRUE",)),
    Project("mamba-ssm==2.3.2.post1", plain_env=("MAMBA_FORCE_BUILD=TRUE",)),
    Project("torch-harmonics==0.8.1"),
    Project("torch-cluster==1.6.3"),
    Project(
        "pycuda==2026.1",
        "--set kernels=false --toolchain cuda-profiler-api --toolchain libcurand-dev "
        "--set links-driver='it calls its API' --set dependencies=nvidia-curand-cu12 "
        "--set dependencies=numpy",
    ),
    Project("flash-attn==2.8.3.post2", is_finished=False),
    Project("gsplat==1.5.3", is_finished=False),
    Project("grouped-gemm==0.3.0", is_finished=False),
    Project(
        "llama-cpp-python==0.3.38",
        "--env CMAKE_ARGS=-DGGML_CUDA=ON --toolchain libcublas-dev",
        is_finished=False,
    ),
    Project("torchsort==0.1.9"),
    Project("spatial-correlation-sampler==0.5.0"),
    Project("diso==0.1.4"),
    Project(
        "warp-rnnt==0.7.0",
        "--set 'dependencies=setuptools<81'",
        why_not_plain="its setup.py needs a GPU",
    ),
    Project("chamferdist==1.0.3"),
    Project("custc==0.1.0"),  # CMake
    # Meson. It names its own GPUs, of which 8.9 is the newest. The target leaves out its
    # benchmarks, and a later meson-python would drop the RPATH by which it finds its own library.
    Project(
        "ksgpu==1.0.1",
        "-C compile-args=ksgpu_pybind11.cpython-312-x86_64-linux-gnu.so "
        "--build-requires 'meson-python<0.19'",
        gpus="8.9",
    ),
)


def finish(project: Project, folder: Path) -> tuple[bool, str]:
    build = _json_of(_build_command(project), folder)
    if not build["ok"]:
        return False, "no wheel"
    (wheel,) = build["wheels"]
    if not _json_of([*WHEELMILL, "test", wheel["path"]], folder)["ok"]:
        return False, "a wheel that fails its test"
    record = read_facts(folder / wheel["path"]).record
    assert record
    adjustments = ", ".join(record.adjustments) or "nothing"
    return True, f"a wheel that passes its test; adjusted: {adjustments}"


def start(project: Project, folder: Path) -> tuple[bool, str]:
    work, started = load_settings(folder).cache / "work" / project.name, time.time()
    command = _build_command(project)
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as build:
        while not (gpus := next(_compiled_gpus(work, started), None)) and build.poll() is None:
            time.sleep(POLL_SECONDS)
        build.terminate()
    if not gpus:
        return False, "no kernel was compiled"
    return gpus == project.gpus, f"compiling for {gpus}, and stopped there"


def ask_oracle(project: Project, folder: Path, kept: Path | None) -> tuple[bool, str]:
    """The whole report goes to the standard error."""
    if project.why_not_plain:
        return True, f"not compared, as {project.why_not_plain}"
    command = [*ORACLE, *project.arguments, "--folder", str(kept or folder)]
    command += [f"--plain-env={switch}" for switch in project.plain_env]
    status = subprocess.run(command, cwd=folder, stdout=sys.stderr, check=False).returncode
    verdicts = {0: "no unexplained difference", UNEXPLAINED: "unexplained differences"}
    return status == 0, verdicts.get(status, "a side made no wheel")


def _compiled_gpus(work: Path, since: float) -> Iterator[str]:
    for path in work.rglob("*.o"):
        try:
            if path.stat().st_mtime > since and "CMakeScratch" not in path.parts:
                libraries = read_facts(path).libraries
                images = [image for library in libraries for image in library.images]
                if any(image.kernels for image in images):
                    yield format_targets({image.target for image in images})
        except (InputError, OSError):
            continue  # it is still being written


def _build_command(project: Project) -> list[str]:
    return [*WHEELMILL, "build", *project.arguments]


def _json_of(command: list[str], folder: Path) -> Any:
    done = subprocess.run([*command, "--json"], cwd=folder, stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout)


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these projects")
    parser.add_argument("--folder", type=Path, metavar="DIR", help="keep the plain wheels here")
    args = parser.parse_args(words)
    names, kept = args.names, args.folder and args.folder.resolve()
    known = {project.name: project for project in PROJECTS}
    for name in set(names) - known.keys():
        sys.exit(f"error: '{name}' is not in the table. {suggest(name, known)}")
    print("| Project | Flags | Result | Oracle |\n|---|---|---|---|", flush=True)
    failures = 0
    for project in map(known.__getitem__, names or known):
        with tempfile.TemporaryDirectory() as folder:
            is_ok, result = (finish if project.is_finished else start)(project, Path(folder))
            is_same, verdict = True, "not compared"
            if is_ok and project.is_finished:
                is_same, verdict = ask_oracle(project, Path(folder), kept)
        failures += not (is_ok and is_same)
        flags = f"`{project.flags}`" if project.flags else "none"
        title = project.source.replace("==", " ")
        print(f"| {title} | {flags} | {result} | {verdict} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
