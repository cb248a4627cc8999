"""Weigh and time the front page of a farm of 3,000 wheels.

    python tools/dev/benchmarks/front_page.py --packages 10

Needs playwright and Chromium. The wheels are entries of a catalog, and are said to lie elsewhere.
"""

import argparse
import gzip
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from wheelmill._index.catalog import Catalog
from wheelmill._index.entry import Entry
from wheelmill._profile.coverage import GpuSupport
from wheelmill._profile.profile import Profile
from wheelmill._project.release_section import CATALOG_FILE, PAGE
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import FUTURE_GPU, best_code, parse_targets
from wheelmill._targets.label import WheelName
from wheelmill._targets.toolkits import KNOWN_GPUS, driver_for_cubins, driver_for_ptx
from wheelmill._wheel.requirements import TorchRange

RELEASES = 10
TORCHES = ("2.7", "2.8", "2.9", "2.10", "2.11")
CUDAS = (Cuda(12, 6), Cuda(12, 8), Cuda(13, 0))
PYTHONS = ("cp310", "cp311", "cp312", "cp313", "cp314")
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_28_aarch64")
GROUPS = {"": "8.0;8.6;9.0+PTX", ".sm90": "9.0"}
MACHINE = "package=ops0&driver=570&platform=linux-x86_64&python=3.12&torch=2.10.0&cuda=12.8"
ROUNDS = 5


def catalog_of_a_farm(packages: int) -> Catalog:
    """Ten releases of 300 wheels, dealt out among the packages."""
    entries: list[Entry] = []
    for number, torch, cuda, group in product(range(RELEASES), TORCHES, CUDAS, GROUPS):
        code, supports = parse_targets(GROUPS[group]), {}
        for gpu in sorted({*KNOWN_GPUS, FUTURE_GPU}):
            if not (best := best_code(code, gpu)):
                supports[gpu] = GpuSupport("none")
            elif best.kind == "ptx":
                supports[gpu] = GpuSupport("ptx", driver_for_ptx(cuda))
            else:
                supports[gpu] = GpuSupport("native", driver_for_cubins(cuda))
        stem = f"ops{number % packages}-1.{number}+{cuda.label}{group}.torch{torch}"
        for python, platform in product(PYTHONS, PLATFORMS):
            file = f"{stem}-{python}-{python}-{platform}.whl"
            profile = Profile(
                WheelName.parse(file).tags,
                code,
                supports,
                cuda,
                links_driver=False,
                glibc=Version("2.28"),
                python=SpecifierSet(">=3.10"),
                torch=(TorchRange(SpecifierSet(f"=={torch}.0")),),
                torch_abi="unstable",
            )
            url = f"https://example.org/download/v1.{number}/{file.replace('+', '%2B')}"
            size = 5_000_000 * len(code) + 7919 * len(entries)
            entries.append(Entry(file=file, sha256="0" * 64, size=size, profile=profile, url=url))
    return Catalog(url="https://example.org/whl/", wheels=()).adding(entries)


def seconds_to_index(site: Path) -> float:
    """CPU time, since that suffers least from other work on the machine."""
    before = os.times()
    words = ["index", "--output", str(site), "--unyank", "ops0==1.0"]
    command = [sys.executable, "-m", "wheelmill", *words]
    subprocess.run(command, cwd=site.parent, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def milliseconds_to_answer(page_file: Path, gpu: str) -> float:
    """From the start of the navigation until the script has answered and the page has loaded."""
    from playwright.sync_api import sync_playwright

    times = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(ROUNDS):
            page = browser.new_page()
            page.goto(f"{page_file.as_uri()}#{MACHINE}&gpu={gpu}")
            times.append(page.evaluate("performance.getEntriesByType('navigation')[0].domComplete"))
            page.close()
    return float(statistics.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=int, default=1, choices=range(1, RELEASES + 1))
    catalog = catalog_of_a_farm(parser.parse_args().packages)
    with tempfile.TemporaryDirectory() as scratch:
        (site := Path(scratch, "site")).mkdir()
        (site / CATALOG_FILE).write_text(catalog.to_json())
        print(f"wheelmill index: {seconds_to_index(site):.1f} s of CPU")
        text = (site / PAGE).read_bytes()
        print(f"front page: {len(text):,} bytes, or {len(gzip.compress(text)):,} with gzip")
        for gpu, outcome in (("H100", "a command"), ("T4", "nothing fits")):
            print(f"{outcome}: {milliseconds_to_answer(site / PAGE, gpu):.0f} ms")


if __name__ == "__main__":
    main()
