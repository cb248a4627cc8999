"""What does a whole release cost, against its one all-GPU wheel?

    python tools/dev/benchmarks/compile_once.py [--cuda 12.8] [--matrix matrix.yaml]
    python tools/dev/benchmarks/compile_once.py --project [NAME==VERSION] [--python 3.12 3.13 3.14]

The first times a matrix's wheels. The second times a published project for several Pythons, in the
matrix's GPU groups, and runs its setup.py on this machine. Both start with nothing compiled, and
with every toolchain, Python and torch installed, since a download's time says nothing of a build.

In both, the release goes on from its first wheel, so it pays for starting wheelmill twice. Two cold
builds of the same wheel can differ by more than all the other wheels cost.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

REPOSITORY = Path(__file__).resolve().parents[3]


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float  # of all processes, which other work on the machine changes less

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.wall + other.wall, self.cpu + other.cpu)

    def __str__(self) -> str:
        return f"{self.wall:7.1f} s wall {self.cpu:7.1f} s CPU"

    def against(self, other: "Cost") -> str:
        return f"{self}  {self.wall / other.wall:.2f}x wall {self.cpu / other.cpu:.2f}x CPU"


@dataclass(frozen=True)
class Mill:
    """The wheelmill of `checkout`, with its caches in `folder`."""

    checkout: Path
    folder: Path

    def run(self, *arguments: str | Path, **more_env: str) -> str:
        env = {name: text for name, text in os.environ.items() if not name.startswith("SCCACHE_")}
        env["WHEELMILL_CACHE_DIR"] = str(self.folder / "cache")
        env["PYTHONPATH"] = str(self.checkout / "tools")
        command = [sys.executable, "-m", "wheelmill", *arguments]
        return subprocess.check_output(command, env=env | more_env, text=True)

    def build(self, *arguments: str | Path, **more_env: str) -> Cost:
        wall, cpu = time.perf_counter(), _cpu_seconds()
        self.run("build", "--output", self.folder / "dist", *arguments, **more_env)
        return Cost(time.perf_counter() - wall, _cpu_seconds() - cpu)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _gigabytes(*folders: Path) -> str:
    """A file with several links counts once."""
    total = subprocess.check_output(["du", "-scB1", *folders], text=True).split()[-2]
    return f"{int(total) / 1e9:.1f} GB"


def time_matrix(mill: Mill, args: argparse.Namespace) -> None:
    options = ("--matrix", args.matrix, "--cuda", args.cuda)
    mill.build(*options, "--gpus", "8.0")  # the shortest way to install all that a build needs
    mill.run("cache", "prune", "sdists", "wheels", "sccache", "triton")
    shutil.rmtree(mill.folder / "dist")
    alone = mill.build(*options, "--variant", "all")
    print(f"all-GPU wheel alone     {alone}", flush=True)
    release = alone + mill.build(*options)
    count = len(list(mill.folder.glob("dist/*.whl")))
    print(f"{count:2} wheels               {release.against(alone)}")


def time_project(mill: Mill, args: argparse.Namespace) -> None:
    groups = YAML(typ="safe").load(args.matrix)["gpus"]
    caches = (mill.folder / "cache", mill.folder / "uv")

    env, file = {"UV_CACHE_DIR": str(caches[1])}, mill.folder / "matrix.yaml"

    def options_for(pythons: list[str]) -> tuple[str | Path, ...]:
        package = {"source": args.project, "python": pythons}
        matrix = {"schema": 1, "packages": [package], "cuda": args.cuda, "gpus": groups}
        YAML().dump(matrix | {"torch": {"build": args.torch}}, file)
        return "--matrix", file

    print(f"{args.project}, torch {args.torch}, Python {', '.join(args.python)}")
    for python in args.python:
        # Opening a build's shell installs all that the build needs.
        mill.run("shell", *options_for([python]), SHELL="true", **env)
    alone = mill.build(*options_for(args.python[:1]), "--variant", "all", **env)
    print(f"all-GPU wheel alone  {alone}", flush=True)
    release = alone + mill.build(*options_for(args.python), **env)
    count = len(list(mill.folder.glob("dist/*.whl")))
    print(f"{count:2} wheels            {release.against(alone)}  caches {_gigabytes(*caches)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cuda", default="12.8")
    parser.add_argument("--matrix", type=Path, default=REPOSITORY / "matrix.yaml")
    parser.add_argument("--project", nargs="?", const="torchsort==0.1.9", metavar="NAME==VERSION")
    parser.add_argument("--python", nargs="+", default=["3.12", "3.13", "3.14"])
    parser.add_argument("--torch", default="2.10.0")
    parser.add_argument(
        "--checkout", type=Path, default=REPOSITORY, help="time the wheelmill of another checkout"
    )
    args = parser.parse_args()
    if not (args.checkout / "tools/wheelmill").is_dir():
        parser.error(f"{args.checkout} has no tools/wheelmill. Give the root of a checkout.")
    print(f"CUDA {args.cuda}, {len(os.sched_getaffinity(0))} cores", flush=True)
    with tempfile.TemporaryDirectory(prefix="compile-once-") as folder:
        mill = Mill(args.checkout.resolve(), Path(folder))
        try:
            (time_project if args.project else time_matrix)(mill, args)
        except subprocess.CalledProcessError as error:
            sys.exit(f"error: wheelmill failed, so nothing is timed.\n{error.output}")


if __name__ == "__main__":
    main()
