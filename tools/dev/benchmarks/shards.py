"""How long does a sharded build take, against a whole one?

    python tools/dev/benchmarks/shards.py [--shards 4] -- SOURCE --cuda 13.0 --gpus 9.0 ...

What follows `--` goes to `wheelmill build`, and so runs that project's setup.py on this machine.
The builds run in turn, each with nothing compiled in the cache, as they would on machines of their
own. The toolchain and torch are installed first, since a download's time says nothing of a build.

The files are divided twice: by the times that the whole build measured, and then by their sizes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from compile_once import REPOSITORY, Cost, Mill
from wheelmill._base.files import sha256_file
from wheelmill._build.compile.portion import SHARDS_FOLDER
from wheelmill._project.compile_times import TIMES_FILE


def cold_build(mill: Mill, *arguments: str) -> Cost:
    mill.run("cache", "prune", "sdists", "wheels", "sccache", "triton", "work")
    return mill.build(*arguments)


def hashes_in(dist: Path) -> dict[str, str]:
    return {wheel.name: sha256_file(wheel) for wheel in dist.glob("*.whl")}


def compare(mill: Mill, total: int, arguments: list[str]) -> bool:
    """Whether the wheels were the same each time."""
    dist, is_same = mill.folder / "dist", True
    mill.run("shell", *arguments, SHELL="true")  # it installs all that the build needs
    whole = cold_build(mill, *arguments, "--time-limit", "100h")
    print(f"whole build        {whole}", flush=True)
    wheels = hashes_in(dist)
    shutil.copy(dist / SHARDS_FOLDER / TIMES_FILE, TIMES_FILE)
    for rule in ("measured times", "sizes"):
        print(f"divided by {rule}")
        shutil.rmtree(dist)
        shards = []
        for number in range(1, total + 1):
            shards.append(cold_build(mill, *arguments, "--shard", f"{number}/{total}"))
            print(f"  shard {number:<10} {shards[-1]}", flush=True)
        last = cold_build(mill, *arguments)
        print(f"  last build       {last}")
        print(f"  slowest and last {(max(shards, key=lambda c: c.wall) + last).against(whole)}")
        print(f"  the same bytes   {hashes_in(dist) == wheels}", flush=True)
        is_same &= hashes_in(dist) == wheels
        Path(TIMES_FILE).unlink(missing_ok=True)
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("arguments", nargs="+", help="for wheelmill build, with absolute paths")
    args = parser.parse_args()
    print(f"{' '.join(args.arguments)}, {len(os.sched_getaffinity(0))} cores", flush=True)
    with tempfile.TemporaryDirectory(prefix="shards-") as folder, chdir(folder):
        try:
            is_same = compare(Mill(REPOSITORY, Path(folder)), args.shards, args.arguments)
        except subprocess.CalledProcessError as error:
            sys.exit(f"error: wheelmill failed, so nothing is timed.\n{error.output}")
    sys.exit(0 if is_same else "error: The sharded build gave another wheel.")


if __name__ == "__main__":
    main()
