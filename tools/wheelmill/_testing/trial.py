"""Test one wheel in one environment: import it, and run it on a GPU if one fits."""

import fnmatch
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wheelmill._base.errors import StepError
from wheelmill._base.reporter import Progress
from wheelmill._plan.pairs import Pair
from wheelmill._project.declarations import SuiteDeclarations
from wheelmill._project.package import Package
from wheelmill._targets.driver import Device
from wheelmill._targets.platform import Platform
from wheelmill._targets.rules import best_code
from wheelmill._testing.sandbox import Base, Sandbox
from wheelmill._wheel.dist import DistFile
from wheelmill._wheel.evidence import Level, Outcome, Result


@dataclass(frozen=True)
class Trial:
    wheel: DistFile
    pair: Pair | None
    imported: Result
    gpu: Result


def skip_trial(wheel: DistFile, pair: Pair | None, why: str) -> Trial:
    environment = _environment(pair)
    imported = _result(wheel, "imported", "skipped", environment, why)
    return Trial(wheel, pair, imported, _result(wheel, "gpu", "skipped", environment, why))


def run_trial(
    wheel: DistFile,
    package: Package | None,
    base: Base,
    devices: Sequence[Device],
    log: Path,
    progress: Progress,
    cpu_suite: bool = False,
) -> Trial:
    """Without its `package`, no smoke script or test suite of the wheel is known."""
    environment = _environment(base.pair)
    if cpu_suite:
        environment["suite"] = "cpu"
    if base.emulator:
        environment["emulator"] = Path(base.emulator[0]).name
    fitting = [i for i, gpu in enumerate(devices) if best_code(wheel.record.targets, gpu.arch)]
    env = {"CUDA_VISIBLE_DEVICES": _visible(fitting)} if fitting else {}

    def trial(imported: tuple[Outcome, str], gpu: tuple[Outcome, str]) -> Trial:
        device = {}
        if fitting:
            device = {"gpu": devices[fitting[0]].name, "capability": str(devices[fitting[0]].arch)}
        return Trial(
            wheel,
            base.pair,
            _result(wheel, "imported", imported[0], environment, imported[1]),
            _result(wheel, "gpu", gpu[0], environment | device, gpu[1]),
        )

    with tempfile.TemporaryDirectory(prefix="wheelmill-test-") as folder:
        try:
            sandbox = Sandbox(Path(folder), base, wheel, log)
            sandbox.install_wheel()
            progress("importing")
            answer, imported = _import(sandbox, wheel, package, env)
            if cpu_suite:
                progress("running the tests on the CPU")
                counts, _ = _run_suite(sandbox, package, {"CUDA_VISIBLE_DEVICES": ""})
                imported += f"; on the CPU, {counts}"
        except StepError as error:
            return trial(("failed", str(error)), ("skipped", "the import failed"))
        if not base.pair:
            environment |= {key: answer[key] for key in ("python", "torch") if answer[key]}
        if why := _why_no_gpu_run(wheel, package, devices, bool(fitting), answer):
            return trial(("passed", imported), ("skipped", why))
        progress("running on the GPU")
        try:
            counts, used_gpu = _run_suite(sandbox, package, env)
        except StepError as error:
            return trial(("passed", imported), ("failed", str(error)))
    if used_gpu:
        return trial(("passed", imported), ("passed", counts))
    return trial(("passed", imported), ("skipped", f"no passing test used the GPU ({counts})"))


def _result(
    wheel: DistFile, level: Level, outcome: Outcome, environment: dict[str, str], detail: str
) -> Result:
    return Result(wheel.name, wheel.sha256, level, outcome, environment, detail)


def _environment(pair: Pair | None) -> dict[str, str]:
    return {name: value for name, value in vars(pair).items() if value} if pair else {}


def _visible(ordinals: list[int]) -> str:
    already = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(already.split(",")[i] if already else str(i) for i in ordinals)


def _import(
    sandbox: Sandbox, wheel: DistFile, package: Package | None, env: dict[str, str]
) -> tuple[dict[str, Any], str]:
    declared = package.test if package else SuiteDeclarations()
    modules = [
        name
        for name in sorted(wheel.facts.modules)
        if not name.endswith("__main__")
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in declared.skip_imports)
    ]
    # A smoke script loads libraries the package's own way. Without one, each is opened directly.
    libraries = [] if declared.smoke else [library.path for library in wheel.facts.libraries]
    request, answer = sandbox.folder / "request.json", sandbox.folder / "answer.json"
    fields = {"site": sandbox.site, "answer": answer, "modules": modules, "libraries": libraries}
    uses_torch = wheel.distribution.requirements.needs_torch or "torch" in wheel.record.toolchain
    question = {**fields, "torch": uses_torch, "gpu": bool(env)}
    request.write_text(json.dumps(question, default=str), encoding="utf-8")
    sandbox.run(_script(sandbox, "probe.py"), request, what="Importing every module", env=env)
    # Only now, so that a test dependency cannot hide a missing run-time one.
    if declared.requires:
        sandbox.install(declared.requires, "Installing the test dependencies")
    detail = f"{len(modules)} modules, {len(libraries)} libraries; no smoke script is declared"
    if package and declared.smoke:
        sandbox.run(_copy(package, declared.smoke, sandbox), what="The smoke script", env=env)
        detail = f"{len(modules)} modules and the smoke script"
    return json.loads(answer.read_bytes()), detail


def _why_no_gpu_run(
    wheel: DistFile,
    package: Package | None,
    devices: Sequence[Device],
    fits: bool,
    answer: dict[str, Any],
) -> str | None:
    if not wheel.record.targets:
        return "the wheel has no device code"
    if not Platform.host().runs_wheels_for(wheel.platform):
        return "the wheel is for another CPU"
    if not devices:
        return "no GPU here"
    if not fits:
        return f"no code for this machine's {devices[0].name} ({devices[0].arch})"
    if not package or not package.test.gpu_tests:
        return "the package declares no gpu-tests"
    if answer["torch_sees_gpu"] is False:
        return f"torch {answer['torch']} cannot use this machine's GPU or driver"
    return None


def _run_suite(sandbox: Sandbox, package: Package | None, env: dict[str, str]) -> tuple[str, bool]:
    """How many tests passed and were skipped, and whether the passing ones used a GPU."""
    if not package or not package.test.gpu_tests:
        raise StepError("The package declares no tests. Set gpu-tests under [tool.wheelmill.test].")
    sandbox.install(["pytest"], "Installing pytest")
    tests, answer = _copy(package, package.test.gpu_tests, sandbox), sandbox.folder / "suite.json"
    sandbox.run(_script(sandbox, "gpu_suite.py"), tests, answer, what="The test suite", env=env)
    summary = json.loads(answer.read_bytes())
    counts = ", ".join(f"{count} {outcome}" for outcome, count in summary["outcomes"].items())
    return counts, summary["used_gpu"] and "passed" in summary["outcomes"]


def _script(sandbox: Sandbox, name: str) -> Path:
    """A copy, so that wheelmill's own modules are not on the script's path."""
    return Path(shutil.copy(Path(__file__).with_name(name), sandbox.folder / f"wheelmill_{name}"))


def _copy(package: Package, name: str, sandbox: Sandbox) -> Path:
    """Copy a script or folder away from the source tree, which must not shadow the wheel."""
    source, copy = package.folder / name, sandbox.folder / "project" / name
    if not source.exists():
        raise StepError(
            f"{source} does not exist. Correct [tool.wheelmill.test] in pyproject.toml."
        )
    folder = source if source.is_dir() else source.parent
    if folder == package.folder and source.is_file():
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(source, copy)
    else:
        destination = copy if source.is_dir() else copy.parent
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(folder, destination, ignore=ignore, dirs_exist_ok=True)
    return copy
