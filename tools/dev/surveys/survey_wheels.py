"""Run `verify` and `doctor` on popular published wheels, and hold them to a real import.

`nox -s survey` runs it, and `nox -s survey -- NAME...` only those wheels of survey_wheels.txt. It
needs Linux on x86-64 and 30 GB of disk, and no GPU. Each wheel's own code runs on this machine.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from packaging import tags
from packaging.utils import parse_wheel_filename

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError, WheelmillError, suggest
from wheelmill._base.files import atomic_path, sha256_file, write_text
from wheelmill._base.http import download
from wheelmill._base.process import capture, spawn
from wheelmill._toolchain.lockfile import LOCK_FILE, check_hash
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.uv import resolve, run_uv

REPOSITORY = Path(__file__).parents[3]
PYTHON = "3.12"
TAGS = (*tags.cpython_tags((3, 12), ["cp312"]), *tags.compatible_tags((3, 12), "cp312"))
MACHINE = ("--gpus", "H100", "--driver", "580", "--python", PYTHON)
ONLY_WHEELS = ("--only-binary", ":all:")
# Wheels that take any torch share the one that vllm pins, since each takes 7 GB.
CONSTRAINTS = "torch<=2.14.0\n"
IMPORT_SECONDS = 600
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TI_SKIP_VERSION_CHECK": "ON",
    "VLLM_NO_USAGE_STATS": "1",
}
NO_DRIVER = re.compile(
    r"(libcuda|libnvidia-ml)\.so[.\d]*: cannot open|no NVIDIA driver|No CUDA GPUs are available"
    r"|cudaError(InsufficientDriver|NoDevice)|CUDA_ERROR_NO_DEVICE"
)
IMPORTS, FAILS, NEEDS_GPU, NOT_TRIED = "imports", "fails", "needs a GPU", "not tried"
OF_IMPORTING = {"loading", "python-source"}
VERDICTS = {"fails": "will not run", "partly": "runs in part", "unknown": "unknown"}


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    module: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class Import:
    module: str
    result: str
    output: str  # kept after a success too: some packages only print that a library did not load


@dataclass
class Row:
    wheel: Wheel
    real: Import
    errors: list[tuple[str, str]] = field(default_factory=list)  # check and message
    unknowns: list[tuple[str, str]] = field(default_factory=list)
    crashes: list[str] = field(default_factory=list)
    verify: str = "no verdict"
    doctor: str = "no verdict"
    doctor_failures: list[str] = field(default_factory=list)


def read_list() -> dict[str, Wheel]:
    lines = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
    rows = [line.replace("==", " ").split() for line in lines if line and line[0] != "#"]
    return {row[0]: Wheel(*row) for row in rows}


def fetch(wheel: Wheel, folder: Path, python: Path) -> Path:
    for path in sorted(folder.glob("*.whl")):
        name, version, _, _ = parse_wheel_filename(path.name)
        if (name, str(version)) == (wheel.name, wheel.version):
            return path
    options = ("--no-deps", *ONLY_WHEELS, "--python", str(python))
    (package,) = resolve([f"{wheel.name}=={wheel.version}"], *options)
    files: dict[str, Any] = {file["url"].rpartition("/")[2]: file for file in package["wheels"]}
    # Several may fit. Installers take the one with the most specific tag.
    best = next(name for tag in TAGS for name in files if tag in parse_wheel_filename(name)[3])
    with atomic_path(folder / best) as partial:
        download(files[best]["url"], partial)
        check_hash(best, sha256_file(partial), files[best]["hashes"]["sha256"])
    return folder / best


def try_import(module: str, path: Path, python: Path) -> Import:
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        programs, constraints, log = home / "env/bin", home / "constraints.txt", home / "log"
        write_text(constraints, CONSTRAINTS)
        run_uv("venv", "--no-project", "--python", python, programs.parent, what="uv venv")
        options = ("--quiet", *ONLY_WHEELS, "--python", programs / "python", "-c", constraints)
        try:
            run_uv("pip", "install", *options, path, what="Installing it")
        except StepError as error:
            return Import(module, NOT_TRIED, str(error))
        env = {"HOME": name, "TMPDIR": name, "PATH": f"{programs}:/usr/bin:/bin", **OFFLINE}
        command = (programs / "python", "-I", "-u", "-c", f"import {module}")
        with (
            log.open("wb") as file,
            spawn(command, what="The import", env=env, cwd=home, stdout=file) as process,
        ):
            try:
                status = process.wait(IMPORT_SECONDS)
            except subprocess.TimeoutExpired:
                return Import(module, FAILS, f"It did not end in {IMPORT_SECONDS} s.")
        output = log.read_text(encoding="utf-8", errors="replace").strip()
    output = re.sub(rf"{re.escape(name)}/(env/lib/[^/]+/site-packages/)?", "", output)
    if not status:
        return Import(module, IMPORTS, output)
    # An earlier warning about the driver does not excuse another error.
    cause = _last_exception(output)
    result = NEEDS_GPU if NO_DRIVER.search(cause) else FAILS
    return Import(module, result, output if status == 1 else f"{output}\nExit status {status}.")


def _last_exception(output: str) -> str:
    """What follows the frames of the last traceback."""
    last = output.rpartition("Traceback (most recent call last):\n")[2]
    return re.sub(r"\A( .*\n)+", "", last)


def stored_import(module: str, path: Path, python: Path) -> Import:
    store = path.with_name("imports.json")
    known = json.loads(store.read_text(encoding="utf-8")) if store.exists() else {}
    found = Import(**known[path.name]) if path.name in known else None
    # "Not tried" may have been the network's fault.
    if not found or found.module != module or found.result == NOT_TRIED:
        found = try_import(module, path, python)
        write_text(store, json.dumps(known | {path.name: asdict(found)}, indent=2) + "\n")
    return found


def judge(row: Row, path: Path) -> None:
    if report := _ask(row, "verify", path):
        findings = report["findings"]
        row.errors, row.unknowns, warnings = (
            [(f["check"], f["message"]) for f in findings if f["severity"] == severity]
            for severity in ("error", "unknown", "warning")
        )
        errors = _counted([check for check, _ in row.errors]) or "no error"
        row.verify = f"{errors}; not known: {len(row.unknowns)}; warnings: {len(warnings)}"
    if report := _ask(row, "doctor", path, *MACHINE):
        remarks = report["wheels"][0]["remarks"]
        statuses = {remark["status"] for remark in remarks}
        row.doctor = next((words for s, words in VERDICTS.items() if s in statuses), "will run")
        row.doctor_failures = [r["message"] for r in remarks if r["status"] in ("fails", "partly")]


def _ask(row: Row, command: str, *arguments: str | Path) -> Any:
    """The command's report. A crash exits 1 as a verdict does, but leaves no report."""
    done = capture([sys.executable, "-m", "wheelmill", command, *arguments, "--json"])
    try:
        report = json.loads(done.stdout)
    except ValueError:
        report = None
    if report and "error" not in report and done.returncode in (0, 1):
        return report
    words = done.stderr.decode(errors="replace").strip()
    row.crashes.append(f"{command} exited {done.returncode}: {words}")
    return None


def _counted(words: list[str]) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common())


def print_messages(row: Row) -> None:
    messages = [f"verify, {check}: {message}" for check, message in row.errors]
    messages += [f"verify, {check}, not known: {message}" for check, message in row.unknowns]
    messages += [f"doctor: {message}" for message in row.doctor_failures] + row.crashes
    if row.real.result != IMPORTS:
        messages.insert(0, f"import {row.real.module}: {row.real.output}")
    if messages:
        print(f"\n### {row.wheel}\n")
    for message in messages:
        print("- " + message.replace("\n", "\n  "))


def print_summary(rows: list[Row]) -> bool:
    working = [row for row in rows if row.real.result == IMPORTS]
    false_alarms = [row for row in working if dict(row.errors).keys() & OF_IMPORTING]
    doubted = [row for row in working if row.unknowns]
    crashed = [row for row in rows if row.crashes]
    missed = [row for row in rows if row.real.result == FAILS and not (row.errors or row.unknowns)]
    print(f"\n### Counts\n\n- Wheels: {len(rows)}")
    print(f"- The import: {_counted([row.real.result for row in rows])}")
    print(f"- doctor: {_counted([row.doctor for row in rows])}")
    for title, found in {
        "With an error from verify": [row for row in rows if row.errors],
        "Fail to import, and pass verify": missed,
        "Import, but have an error that says otherwise": false_alarms,
        "Import, and are not known": doubted,
        "verify or doctor gave no verdict": crashed,
    }.items():
        names = ", ".join(str(row.wheel) for row in found)
        print(f"- {title}: {len(found)}" + (f" ({names})" if found else ""))
    return not (missed or false_alarms or crashed) and 10 * len(doubted) <= len(working)


def survey(wheels: list[Wheel], folder: Path, imports_only: bool) -> bool:
    python = Toolbox(load_settings(REPOSITORY), REPOSITORY / LOCK_FILE, Reporter()).python(PYTHON)
    paths = [fetch(wheel, folder, python) for wheel in wheels]
    print("| Wheel | Import | verify | doctor |\n|---|---|---|---|", flush=True)
    rows = []
    for wheel, path in zip(wheels, paths, strict=True):
        row = Row(wheel, stored_import(wheel.module, path, python))
        if not imports_only:
            judge(row, path)
        print(f"| {wheel} | {row.real.result} | {row.verify} | {row.doctor} |", flush=True)
        rows.append(row)
    for row in rows:
        print_messages(row)
    return imports_only or print_summary(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these wheels")
    parser.add_argument("--folder", metavar="DIR", help="keep the wheels and import results here")
    parser.add_argument("--imports-only", action="store_true", help="run neither verify nor doctor")
    args, known = parser.parse_args(), read_list()
    for name in set(args.names) - known.keys():
        parser.error(f"'{name}' is not in the list. {suggest(name, known)}")
    wheels = [known[name] for name in args.names or known]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(args.folder or temporary).resolve()
        try:
            return 0 if survey(wheels, folder, args.imports_only) else 1
        except WheelmillError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.exit(main())
