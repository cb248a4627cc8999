"""Test one wheel in one environment: import it, and run it on a GPU if one fits."""

import fnmatch
import json
import os
import platform
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from wheelmill._advice.machine import Torch
from wheelmill._base.environment import redacted
from wheelmill._base.errors import StepError, listing
from wheelmill._base.files import PAYLOADS, copy_file
from wheelmill._plan.pairs import Pair
from wheelmill._project.package import Package
from wheelmill._project.pyproject import SuiteDeclarations, overlaid
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import best_code
from wheelmill._targets.platform import Platform
from wheelmill._testing.question import question_for
from wheelmill._testing.sandbox import Sandbox
from wheelmill._wheel.evidence import DistFile, Evidence, Level, Outcome
from wheelmill._wheel.requirements import is_provided, requirement_for

_NOT_EMULATED = "it is for another platform; qemu-user can import one that could be cross-built"
_NO_GPU = re.compile(
    r"no NVIDIA driver|No CUDA GPUs|no CUDA-capable|driver version is insufficient|0 active drivers"
    r"|libcuda\.so|libnvidia-ml|NVML|nvcuda\.dll|not compiled with CUDA"
)
_OF_LOADING = re.compile(
    r"cannot open shared object|undefined symbol|version .* not found|static TLS|ELF|file too short"
    r"|module export function|it crashed|DLL load failed|Library not loaded|[Ss]ymbol not found"
)


@dataclass
class Trial:
    """It is skipped, until it has run."""

    wheel: DistFile
    package: Package | None  # without it, no smoke script or test suite is known
    pair: Pair | None  # None: the running interpreter, with whatever torch it has
    asked: SuiteDeclarations = field(default_factory=SuiteDeclarations)  # on the command line

    def __post_init__(self) -> None:
        declared = self.package.declared.test if self.package else SuiteDeclarations()
        self._declared = overlaid(declared, self.asked)
        self._environment = _environment_of(self.pair)
        self._steps: list[str] = []
        self._left_out: list[str] = []
        self.remarks: list[str] = []  # on an import that passed
        self.lacks_its_torch = False  # it had none of the wheel's CUDA
        self.skip(_NOT_EMULATED)

    def skip(self, reason: str) -> None:
        self.imported = self._result("imported", "skipped", reason)
        self.gpu = self._result("gpu", "skipped", reason)

    def run(self, sandbox: Sandbox, devices: Sequence[Device], cpu_suite: bool) -> None:
        self.pair = sandbox.base.pair
        self._environment = _environment_of(self.pair)
        if cpu_suite:
            self._environment["suite"] = "cpu"
        if sandbox.base.emulator:
            self._environment["emulator"] = Path(sandbox.base.emulator[0]).name
        targets = self.wheel.record.targets
        fitting = [n for n, device in enumerate(devices) if best_code(targets, device.arch)]
        env = {"CUDA_VISIBLE_DEVICES": _visible(fitting)} if fitting else {}
        try:
            answer, detail = self._import(sandbox, env)
            if cpu_suite:
                counts, _ = self._run_suite(sandbox, {"CUDA_VISIBLE_DEVICES": ""})
                detail += f"; on the CPU, {counts}"
            if not self.pair:
                self._environment |= {k: answer[k] for k in ("python", "torch") if answer[k]}
            self.imported = self._judge_import(answer, detail, bool(env))
            excuse = self._why_no_gpu_run(devices, bool(fitting), answer)
        except StepError as error:
            self.imported = self._result("imported", "failed", str(error))
            excuse = "the import failed"
        if fitting:
            device = devices[fitting[0]]
            self._environment |= {"gpu": device.name, "capability": str(device.arch)}
        self._steps, self._left_out = [], []
        self.gpu = self._result("gpu", "skipped", excuse) if excuse else self._on_gpu(sandbox, env)

    def __str__(self) -> str:
        return f"{self.wheel.name} with {self.pair or 'the current interpreter'}"

    def _result(self, level: Level, outcome: Outcome, detail: str) -> Evidence:
        return Evidence(
            self.wheel.name,
            self.wheel.sha256,
            level,
            outcome,
            dict(self._environment),
            redacted(detail),
            steps=tuple(self._steps),
            left_out=tuple(self._left_out),
            system=str(Platform.host()),
        )

    def _import(self, sandbox: Sandbox, env: dict[str, str]) -> tuple[dict[str, Any], str]:
        wheel, declared = self.wheel, self._declared
        sandbox.allow_compiling(declared.from_source)
        sandbox.pass_on(declared.passed_env())
        self._steps.append("install")
        installed_torch = sandbox.install_wheel()
        torch = wheel.distribution.requirements.needs_torch or "torch" in wheel.record.toolchain
        if torch and installed_torch and not self.pair:
            self._environment["torch"] = str(installed_torch.version)
        if installed_torch and (torch or self.pair):
            self._compare_cuda(installed_torch)
        modules = [name for name in sorted(wheel.facts.modules) if not name.endswith("__main__")]
        self._left_out = [
            name
            for name in modules
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in declared.skip_imports)
        ]
        modules = [name for name in modules if name not in self._left_out]
        question = question_for(wheel, modules, bool(declared.smoke))
        libraries = [*question.libraries, *question.later]
        if env:
            self._steps.append("gpu-visible")
        if libraries:
            self._steps.append("libraries")
        self._steps.append("imports")
        request, answer = sandbox.folder / "request.json", sandbox.folder / "answer.json"
        place = {"site": sandbox.site, "answer": answer, "torch": torch, "gpu": bool(env)}
        request.write_text(json.dumps(place | asdict(question), default=str), encoding="utf-8")
        probe = _script(sandbox, "import_probe.py")
        try:
            sandbox.run(probe, request, what="Importing the modules", env=env)
        except StepError as error:
            raise StepError(f"{error}{self._undeclared_hint(str(error))}") from None
        found = json.loads(answer.read_bytes())
        self._judge_lacking(found["lacking"], found["python"])
        # Only now, so that a test dependency cannot hide a missing run-time one.
        if declared.requires:
            sandbox.install(declared.requires, "Installing the test dependencies")
        count = question.module_count - len(found["lacking"])
        detail = f"{count} modules, {len(libraries)} libraries; no smoke script is declared"
        if declared.smoke:
            self._steps.append("smoke")
            sandbox.run(self._copy(declared.smoke, sandbox), what="The smoke script", env=env)
            detail = f"{count} modules and the smoke script"
        return found, "; ".join([detail, *self.remarks])

    def _judge_lacking(self, lacking: Mapping[str, str], python: str) -> None:
        """A submodule may need what the wheel requires only on other systems, or as an extra.

        `lacking` has, by each submodule, the module that it did not find.
        """
        wheel, host = self.wheel, Platform.host()
        place = host if host.runs_wheels_for(wheel.platform) else wheel.platform
        optional = wheel.distribution.requirements.left_out_on(place, python.rpartition(".")[0])
        excused = {
            name: absent
            for name, absent in lacking.items()
            if name not in wheel.facts.main_modules and absent not in wheel.facts.modules
            if is_provided(absent, optional)
        }
        if faults := [
            f"import {name}: ModuleNotFoundError: No module named '{absent}'"
            for name, absent in lacking.items()
            if name not in excused
        ]:
            said = "\n".join(["Importing the modules failed:", *faults])
            raise StepError(f"{said}{self._undeclared_hint(said)}")
        if excused:
            self._left_out += excused
            self.remarks.append(
                f"it left out {listing(excused, 3)}, for want of "
                f"{listing(sorted(set(excused.values())))}, which the wheel does not require here"
            )

    def _compare_cuda(self, torch: Torch) -> None:
        cuda = self.wheel.record.cuda
        if cuda and not (torch.cuda and torch.cuda.major == cuda.major):
            self.lacks_its_torch = True
            self.remarks.append(f"torch {torch} is not for the wheel's CUDA {cuda.major}")

    def _judge_import(self, answer: Any, detail: str, has_gpu: bool) -> Evidence:
        if causes := answer["not_imported"]:
            self._judge_modules(causes, has_gpu)
        if unloaded := {path: cause for path, cause in answer["later"].items() if cause}:
            shown = listing((f"{path} ({cause})" for path, cause in unloaded.items()), 3)
            # A package may choose one of several, so only the failure of all is a fault for sure.
            is_all = len(unloaded) == len(answer["later"])
            if is_all and all(self._is_broken(cause, has_gpu) for cause in unloaded.values()):
                raise StepError(f"The package imports, but then it cannot load {shown}.")
            self.remarks.append(redacted(f"{shown} did not load"))
        if causes:
            reason = f"{len(causes)} of upstream's modules need a GPU or another package"
            if not self.wheel.facts.record:
                reason = f"{len(causes)} of its other modules did not import here"
            return self._result("imported", "skipped", f"{reason}; the rest imported")
        if unloaded:
            reason = f"the package imports, but {len(unloaded)} of its libraries did not load here"
            return self._result("imported", "skipped", reason)
        return self._result("imported", "passed", detail)

    def _judge_modules(self, causes: Mapping[str, str], has_gpu: bool) -> None:
        """`causes` are those of upstream's modules that did not import."""
        broken = [name for name in causes if self._is_broken(causes[name], has_gpu)]
        shown = listing((f"{name} ({causes[name]})" for name in broken or causes), 3)
        flag = f"--skip-imports {shlex.quote(','.join(causes))}"
        if broken:
            raise StepError(
                f"{len(broken)} of upstream's Python modules did not import: {shown}.\n"
                f"hint: If they fail in upstream's own build too, leave them out with {flag}, "
                "or with test.skip-imports."
            )
        self.remarks.append(redacted(f"{shown} did not import. To pass without them, use {flag}"))

    def _is_broken(self, cause: str, has_gpu: bool) -> bool:
        """Not if it needs a package that the wheel does not require, or a GPU where none fits."""
        if absent := re.fullmatch(r"ModuleNotFoundError: No module named '(\w+)'", cause):
            return absent[1] in self.wheel.facts.modules
        if not has_gpu and _NO_GPU.search(cause):
            return False
        # Nobody has told us what else a stranger's modules need.
        return bool(self.wheel.facts.record or _OF_LOADING.search(cause))

    def _undeclared_hint(self, error: str) -> str:
        found = re.search(r"ModuleNotFoundError: No module named '(\w+)'", error)
        if not found or found[1] in self.wheel.facts.modules:
            return ""
        setting = shlex.quote(f"dependencies={requirement_for(found[1])}")
        rebuild = f", or build with --set {setting}" if self.wheel.facts.record else "."
        return (
            f"\nhint: The wheel imports {found[1]}, but does not require it. Add it to the "
            f"project's dependencies{rebuild}"
        )

    def _why_no_gpu_run(self, devices: Sequence[Device], fits: bool, answer: Any) -> str | None:
        if self.wheel.record.label.is_for_cpu:
            return "the wheel is for the CPU"
        if not self.wheel.record.targets:
            return "the wheel has no device code"
        if not Platform.host().runs_wheels_for(self.wheel.platform):
            return "the wheel is for another CPU"
        if not self.wheel.facts.record:
            return "no tests are known for a wheel that another tool built"
        if not devices:
            return "no GPU here"
        if not fits:
            return f"no code for this machine's {devices[0].name} ({devices[0].arch})"
        if not self._declared.gpu_tests:
            return "the package declares no gpu-tests"
        if answer["torch_sees_gpu"] is False:
            return f"torch {answer['torch']} cannot use this machine's GPU or driver"
        return None

    def _on_gpu(self, sandbox: Sandbox, env: dict[str, str]) -> Evidence:
        try:
            counts, used_gpu = self._run_suite(sandbox, env)
        except StepError as error:
            return self._result("gpu", "failed", str(error))
        if used_gpu:
            return self._result("gpu", "passed", counts)
        return self._result("gpu", "skipped", f"no passing test used the GPU ({counts})")

    def _run_suite(self, sandbox: Sandbox, env: dict[str, str]) -> tuple[str, bool]:
        """How many tests passed and were skipped, and whether the passing ones used a GPU."""
        if not self._declared.gpu_tests:
            raise StepError("No tests are declared. Set gpu-tests under [tool.wheelmill.test].")
        self._steps.append("suite")
        sandbox.install(["pytest"], "Installing pytest")
        tests, answer = self._copy(self._declared.gpu_tests, sandbox), sandbox.folder / "suite.json"
        sandbox.run(_script(sandbox, "run_suite.py"), tests, answer, what="The test suite", env=env)
        summary = json.loads(answer.read_bytes())
        counts = ", ".join(f"{count} {outcome}" for outcome, count in summary["outcomes"].items())
        return counts, summary["used_gpu"] and "passed" in summary["outcomes"]

    def _copy(self, name: str, sandbox: Sandbox) -> Path:
        """Copy a script or folder away from the source tree, which must not shadow the wheel."""
        assert self.package, "only a package declares any"
        source, copy = self.package.folder / name, sandbox.folder / "project" / name
        if not source.exists():
            raise StepError(f"{source} does not exist. Correct [tool.wheelmill.test].")
        if source.is_file() and source.parent == self.package.folder:
            copy_file(source, copy)
        else:
            folders = (source, copy) if source.is_dir() else (source.parent, copy.parent)
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(*folders, ignore=ignore, dirs_exist_ok=True)
        return copy


def _environment_of(pair: Pair | None) -> dict[str, str]:
    if not pair:
        return {"python": platform.python_version()}
    return {key: value for key, value in vars(pair).items() if value}


def _visible(ordinals: list[int]) -> str:
    already = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(already.split(",")[i] if already else str(i) for i in ordinals)


def _script(sandbox: Sandbox, name: str) -> Path:
    """A copy, so that wheelmill's own modules are not on the script's path."""
    return Path(shutil.copy(PAYLOADS / name, sandbox.folder / f"wheelmill_{name}"))
