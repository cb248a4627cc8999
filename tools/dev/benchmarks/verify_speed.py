"""Time `wheelmill verify` beside the tools that it replaces, and at ten times the size.

    python tools/dev/benchmarks/verify_speed.py WHEEL --cuobjdump PATH

Needs Linux, unzip, and auditwheel and abi3audit in this interpreter's environment. The sides take
turns, so that both meet the same load.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

SCALE = 10
PEERS = ("unzip", "cuobjdump", "auditwheel show", "abi3audit")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure(*commands: Sequence[str | Path], fine: tuple[int, ...] = (0,)) -> Cost:
    started, cpu_seconds, peak = time.perf_counter(), 0.0, 0
    for command in commands:
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            log.seek(0)
            output = log.read().decode(errors="replace")
        # A crash also exits 1, and would make its tool look fast.
        if process.returncode not in fine or "Traceback" in output:
            sys.exit(f"{command} failed:\n{output}")
        cpu_seconds += usage.ru_utime + usage.ru_stime
        peak = max(peak, usage.ru_maxrss * 1024)
    return Cost(time.perf_counter() - started, cpu_seconds, peak)


def verify(wheel: Path) -> Cost:
    return measure([sys.executable, "-m", "wheelmill", "verify", wheel], fine=(0, 1))


def peers(wheel: Path, cuobjdump: Path) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        unzip = measure(["unzip", "-q", wheel, "-d", folder])
        listings = ((cuobjdump, "-lelf", "-lptx", path) for path in Path(folder).rglob("*.so*"))
        listed = measure(*listings, fine=(0, 255))  # 255: a library with no device code
    audited = measure([sys.executable, "-m", "auditwheel", "show", wheel])
    abi3 = measure([sys.executable, "-m", "abi3audit", wheel], fine=(0, 1))
    return dict(zip(PEERS, (unzip, listed, audited, abi3), strict=True))


def enlarge(wheel: Path, folder: Path) -> Path:
    """Add renamed copies of every package file. Their bytes are copied still compressed."""
    large = folder / wheel.name
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(large, "w") as new, wheel.open("rb") as raw:
        record = next(name for name in old.namelist() if name.endswith(".dist-info/RECORD"))
        rows = old.read(record).decode().splitlines()
        prefixes = ["", *(f"copy{number}_" for number in range(1, SCALE))]
        for prefix in prefixes:
            for entry in old.infolist():
                if entry.filename != record and not (prefix and ".dist-info/" in entry.filename):
                    _copy_member(raw, entry, new, prefix)
        copies = [
            prefix + row for prefix in prefixes[1:] for row in rows if ".dist-info/" not in row
        ]
        new.writestr(record, "\n".join(rows + copies))
    return large


def _copy_member(
    raw: IO[bytes], entry: zipfile.ZipInfo, archive: zipfile.ZipFile, prefix: str
) -> None:
    assert archive.fp
    raw.seek(entry.header_offset + 26)
    raw.seek(sum(int.from_bytes(raw.read(2), "little") for _ in range(2)), os.SEEK_CUR)
    renamed = copy.copy(entry)
    renamed.filename, renamed.flag_bits, renamed.extra = prefix + entry.filename, 0, b""
    renamed.header_offset = archive.fp.tell()
    archive.fp.write(renamed.FileHeader())
    # In pieces, as a child's peak memory starts from this process's.
    for done in range(0, entry.compress_size, 1 << 20):
        archive.fp.write(raw.read(min(1 << 20, entry.compress_size - done)))
    archive.filelist.append(renamed)
    archive.start_dir = archive.fp.tell()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--cuobjdump", type=Path, default="cuobjdump")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    costs: dict[str, list[Cost]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        large = enlarge(args.wheel, Path(folder))
        sizes = [f"{path.stat().st_size / 1e6:.0f} MB" for path in (args.wheel, large)]
        small_name, large_name = (f"verify, {size}" for size in sizes)
        for _ in range(args.rounds):
            for name, cost in peers(args.wheel, args.cuobjdump).items():
                costs[name].append(cost)
            costs[small_name].append(verify(args.wheel))
            costs[large_name].append(verify(large))

    wall = {name: statistics.median(run.seconds for run in runs) for name, runs in costs.items()}
    print(f"Median of {args.rounds} rounds, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print(f"{'':<18}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    for name, runs in costs.items():
        cpu = statistics.median(run.cpu_seconds for run in runs)
        peak = max(run.peak_bytes for run in runs) / 1e6
        print(f"{name:<18}{wall[name]:>8.2f}{cpu:>8.2f}{peak:>9.0f}")
    together = sum(wall[name] for name in PEERS)
    print(f"The four tools take {together:.2f} s: {together / wall[small_name]:.1f} times verify.")
    print(f"{SCALE} times the size takes {wall[large_name] / wall[small_name]:.1f} times as long.")


if __name__ == "__main__":
    main()
