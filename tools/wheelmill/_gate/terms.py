"""What a wheel is held to, and what checks yield."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from wheelmill._base.files import AnyPath
from wheelmill._loader.entries import Reach
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, Target
from wheelmill._targets.toolkits import gpus_named
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.record import FINDING_CODES, GpuException, Waiver

# What is "unknown" may be an error, and only a real import can tell. It has not passed.
Severity = Literal["error", "unknown", "warning"]
if TYPE_CHECKING:  # the plan imports pydantic, which `verify` is too short for
    from wheelmill._plan.variant import Variant
    from wheelmill._project.pyproject import Declarations


@dataclass(frozen=True)
class Finding:
    """The message says what is wrong, where, what the user would see, and the fix."""

    code: str  # CHECK/KIND
    severity: Severity
    path: str  # a member, a file in the source folder, or the wheel's own name
    message: str
    source_line: int | None = None  # set only when `path` is in the source folder
    stops_import: bool = False  # on every machine, whatever its driver, glibc, Python and torch
    is_on_import_path: bool = False  # importing the package loads or runs the file at `path`
    needs_python: SpecifierSet | None = None  # the file loads in these Pythons alone
    needs_glibc: Version | None = None  # the file loads from this one on
    needs_libraries: tuple[str, ...] = ()  # the file loads on a system that has these
    needs_torch: bool = False  # the import stops where the user has not installed one
    cause: str | None = None  # findings with the same are shown once; by default, the same words
    other_paths: tuple[str, ...] = ()  # of those that it stands for
    wheel: str = ""
    reason: str | None = None  # why it is waived
    summary: str = field(default="", compare=False)  # its first sentence, before any softening

    def __post_init__(self) -> None:
        assert self.code in FINDING_CODES, self.code
        if not self.summary:
            object.__setattr__(self, "summary", re.split(r"(?<=\.)\s", self.message)[0])

    @property
    def check(self) -> str:
        return self.code.partition("/")[0]

    @property
    def worded_severity(self) -> str:
        return "not known" if self.severity == "unknown" else self.severity

    def __str__(self) -> str:
        place = "" if self.path in self.message else f"{self.path}: "
        return f"[{self.code}] {place}{self.message}"

    def to_json(self) -> dict[str, object]:
        keys = ["code", "check", "severity", "wheel", "path", "message"]
        keys += (key for key in ("other_paths", "source_line", "reason") if getattr(self, key))
        return {key: getattr(self, key) for key in keys}


@dataclass(frozen=True)
class Skipped:
    """A check, or a part of one, that could not be made. It has not passed."""

    check: str
    reason: str
    wheel: str = ""


Outcomes = Iterator[Finding | Skipped]


def error_if(is_certain: object) -> Severity:
    return "error" if is_certain else "warning"


def error_or_unknown(is_certain: object) -> Severity:
    return "error" if is_certain else "unknown"


def softened(finding: Finding, reach: Reach) -> Finding:
    """For a fault in a file that the import is not sure to load. Only evidence makes a warning."""
    severity: Severity = "warning"
    if reach >= Reach.UNKNOWN:
        severity, start = "unknown", "Importing the package may load this file."
    elif reach == Reach.OPTIONAL:
        start = "Only a warning, as the package catches the failure and goes on:"
    else:
        start = "Only a warning, as importing the package does not load it:"
    return replace(finding, severity=severity, message=f"{start} {finding.message}")


@dataclass(frozen=True)
class Promise:
    """None stands where nothing is promised."""

    targets: tuple[Target, ...] | None = None  # () for a pure wheel, and the CPU wheel
    cuda: Cuda | None = None
    is_for_cpu: bool = False  # it is compiled, and must need no CUDA
    gpu_exceptions: tuple[GpuException, ...] = ()
    size_budget: int | None = None
    source: Path | None = None
    stable_abi: bool | None = None
    driver: int | None = None  # the oldest branch that must work
    driver_waiver: str | None = None  # why it may link the driver
    has_kernels: bool | None = None
    cpu_baseline: str | None = None
    waivers: tuple[Waiver, ...] = ()
    is_build: bool = False
    compile_findings: tuple[Finding, ...] = ()  # what the build saw its compilers do
    compiled_sources: Set[str] = frozenset()  # all of `source` that they read, where that is known
    is_full_list: bool = True  # False where `targets` come from a label such as sm80

    @classmethod
    def declared_by(cls, declared: "Declarations") -> Self:
        """What a [tool.wheelmill] table promises."""
        return cls(
            gpu_exceptions=declared.gpu_exceptions,
            stable_abi=declared.torch_abi and declared.torch_abi == "stable",
            driver_waiver=declared.links_driver,
            has_kernels=None if declared.kernels else False,
            cpu_baseline=declared.cpu_baseline,
            waivers=declared.waivers,
        )

    @classmethod
    def in_file(cls, config: AnyPath | None) -> Self:
        if config is None:
            return cls()
        from wheelmill._project.pyproject import Config, read_toml

        return cls.declared_by(read_toml(Path(config), Config).declared)

    @classmethod
    def of(cls, variant: "Variant") -> Self:
        return replace(
            cls.declared_by(variant.package.declared),
            targets=variant.targets,
            cuda=variant.label.cuda,
            is_for_cpu=variant.label.is_for_cpu,
            size_budget=variant.size_budget,
            source=variant.package.folder,
            stable_abi=variant.package.stable_abi,
            has_kernels=variant.package.declared.kernels,
        )

    @property
    def gpus(self) -> tuple[Arch, ...]:
        return gpus_named(self.targets or ())

    def filled_from(self, other: "Promise") -> Self:
        gaps = {name: getattr(other, name) for name, value in vars(self).items() if value is None}
        exceptions = tuple(dict.fromkeys((*self.gpu_exceptions, *other.gpu_exceptions)))
        waivers = tuple(dict.fromkeys((*self.waivers, *other.waivers)))
        return replace(self, **gaps, gpu_exceptions=exceptions, waivers=waivers)

    def completed_by(self, facts: Facts) -> Self:
        """What the caller knows comes first, then the wheel's record, then its label."""
        promise, label = self, facts.label
        if record := facts.record:
            recorded = Promise(
                targets=record.targets,
                cuda=record.cuda,
                gpu_exceptions=record.gpu_exceptions,
                driver_waiver=record.driver_waiver,
                has_kernels=record.has_kernels,
                cpu_baseline=record.cpu_baseline,
                waivers=record.waivers,
            )
            promise = self.filled_from(recorded)
        is_for_cpu = self.is_for_cpu or label.is_for_cpu or bool(record and record.label.is_for_cpu)
        promise = replace(promise, is_full_list=promise.targets is not None, is_for_cpu=is_for_cpu)
        return promise.filled_from(Promise(label.targets or None, label.cuda))
