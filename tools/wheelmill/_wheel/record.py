"""The record that a build leaves in each wheel's .dist-info: what was promised, and from what."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from wheelmill._base.errors import InputError, suggest
from wheelmill._base.stored import StoredFormat
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Target, format_targets, parse_targets
from wheelmill._targets.label import Label

RECORD_FILE = "wheelmill.json"
# The checks, in the order in which they run, and the kinds of finding that each has. A finding's
# code is CHECK/KIND. Waivers name these, so none may change.
_KINDS = {
    "gpu-coverage": "all-excused empty-code empty-kernel extra-code gap label no-kernels no-ptx "
    "ptx-only stale-exception triton-damaged triton-gap unreadable wrong-header",
    "driver-floor": "raised",
    "driver-link": "needed",
    "vendored-library": "copy",
    "rpath": "outside",
    "exec-stack": "needed",
    "platform-tag": "bare library symbols system",
    "loading": "cpu-level exec-bit init-function misaligned misnamed missing-dll missing-library "
    "numpy placeholder search-path small-pages static-tls too-new undefined",
    "cuda-label": "cpu linked name toolkit",
    "python-abi": "one-version symbols",
    "torch-abi": "cxx11 label source too-new unknown unstable",
    "metadata": "invalid tags",
    "record": "mismatch missing",
    "python-source": "dependency module syntax",
    "size": "over",
    "hygiene": "avx avx512 common-folder copies cxx-runtime debug-code missing-source "
    "plain-dll stale-waiver",
    "variant": "driver gpus invalid unknown-gpu",
    "compile": "failed-call lone-code lost-kernel",
}
FINDING_CODES = tuple(f"{check}/{kind}" for check in _KINDS for kind in _KINDS[check].split())
# A build makes this one from what its compilers did, so no wheel's bytes can repeat it.
COMPILE_CHECK = "compile"
CHECK_NAMES = tuple(check for check in _KINDS if check != COMPILE_CHECK)
WAIVABLE = (*_KINDS, *(code for code in FINDING_CODES if code != "hygiene/stale-waiver"))
_FORMAT = StoredFormat(1, "Rebuild the wheel.")
_EXCEPTION_SELECTORS = ("library", "source", "kernel")
_OPTIONAL_EXCEPTION_KEYS = (*_EXCEPTION_SELECTORS, "cuda")
EXCEPTION_KEYS = (*_OPTIONAL_EXCEPTION_KEYS, "gpus", "reason")
WAIVER_KEYS = ("check", "code", "path", "words", "reason")


@dataclass(frozen=True)
class GpuException:
    """Device code that serves only `targets` on purpose.

    The selectors are glob patterns, and all that are given must match. `cuda` says that a whole
    library is for another CUDA version than the wheel's.
    """

    targets: tuple[Target, ...]
    reason: str
    library: str | None = None
    source: str | None = None
    kernel: str | None = None
    cuda: Cuda | None = None

    @classmethod
    def from_table(cls, table: object) -> "GpuException":
        """Read one `[[tool.wheelmill.gpu-exceptions]]` table, or its copy in a record."""
        table = _texts(table, EXCEPTION_KEYS, "a GPU exception")
        if table.keys().isdisjoint(_EXCEPTION_SELECTORS) or not {"gpus", "reason"} <= table.keys():
            message = "A GPU exception needs gpus, a reason, and a library, a source or a kernel."
            raise InputError("missing-key", message)
        if "cuda" in table and "library" not in table:
            message = "'cuda' in a GPU exception is about a whole library. Name one."
            raise InputError("missing-key", message)
        selectors = {key: table[key] for key in _EXCEPTION_SELECTORS if key in table}
        cuda = Cuda.parse(table["cuda"]) if "cuda" in table else None
        return cls(parse_targets(table["gpus"]), table["reason"], **selectors, cuda=cuda)

    def to_table(self) -> dict[str, str]:
        optional = {k: str(value) for k in _OPTIONAL_EXCEPTION_KEYS if (value := getattr(self, k))}
        return {**optional, "gpus": format_targets(self.targets), "reason": self.reason}


@dataclass(frozen=True)
class Waiver:
    """Findings that the maintainer accepts: those of `check` that match all else that is given."""

    check: str  # the name of a check, or one of its codes
    reason: str
    path: str | None = None  # a glob pattern
    words: str | None = None  # a part of the message

    @classmethod
    def from_table(cls, table: object) -> "Waiver":
        """Read one `[[tool.wheelmill.waivers]]` table, or its copy in a record."""
        texts = _texts(table, WAIVER_KEYS, "a waiver")
        named = [texts.pop(key) for key in ("code", "check") if key in texts]
        if len(named) != 1 or "reason" not in texts:
            message = "A waiver needs a reason, and either a code or a check."
            raise InputError("missing-key", message)
        return cls(named[0], **texts)

    def to_table(self) -> dict[str, str]:
        return {key: value for key, value in asdict(self).items() if value}


def _texts(table: object, keys: Sequence[str], what: str) -> dict[str, str]:
    if not isinstance(table, Mapping):
        message = f"{what[0].upper()}{what[1:]} must be a table, with a reason."
        raise InputError("bad-value", message)
    for key, value in table.items():
        if key not in keys:
            raise InputError("unknown-key", f"Unknown key '{key}' in {what}. {suggest(key, keys)}")
        if not isinstance(value, str) or not value.strip():
            raise InputError("bad-value", f"'{key}' in {what} must be text, in quotes.")
    return dict(table)


@dataclass(frozen=True)
class Upstream:
    """Somebody else's sources, as they were fetched."""

    source: str  # NAME==VERSION, a git address, or an sdist's file name
    sha256: str  # of the sdist, or of the checkout's files
    commit: str | None = None


@dataclass(frozen=True)
class Recipe:
    """What the builder laid over a project. Each value is a hash."""

    settings: str
    patches: Mapping[str, str] = field(default_factory=dict)
    extra_sources: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildRecord:
    label: Label  # in our own spelling, even where the version has another or none; or "pure"
    cuda: Cuda | None
    targets: tuple[Target, ...]
    gpu_exceptions: tuple[GpuException, ...] = ()
    publishable: bool = True
    commit: str | None = None
    dirty: bool = False
    toolchain: Mapping[str, str] = field(default_factory=dict)
    adjustments: Mapping[str, str] = field(default_factory=dict)
    upstream: Upstream | None = None
    recipe: Recipe | None = None
    driver_waiver: str | None = None  # why it may link the driver
    has_kernels: bool = True
    waivers: tuple[Waiver, ...] = ()
    sliced_from: tuple[Target, ...] = ()  # what the wheel that it was cut from was compiled for
    spelled_label: Label | None = None  # the version's, where a matrix spells it otherwise
    later_torches: tuple[str, ...] = ()  # the patch releases that it serves beside its own torch
    cpu_baseline: str | None = None  # the oldest CPUs that it runs on, as the package states them
    cures: tuple[Mapping[str, Any], ...] = ()  # each has a cause, and the settings that it got

    @property
    def pinned_torches(self) -> tuple[str, ...]:
        """Each that it is made for. There is none if it serves the project's whole range."""
        torch = self.toolchain.get("torch")
        is_pinned = self.label.torch and "torch-pin" not in self.adjustments
        return (torch, *self.later_torches) if torch and is_pinned else ()

    def to_json(self) -> str:
        fields = {
            "variant": str(self.label),
            "cuda": self.cuda and str(self.cuda),
            "gpus": format_targets(self.targets),
            "gpu_exceptions": [exception.to_table() for exception in self.gpu_exceptions],
            "publishable": self.publishable,
            "commit": self.commit,
            "dirty": self.dirty,
            "toolchain": dict(sorted(self.toolchain.items())),
        }
        optional = {
            "adjustments": dict(sorted(self.adjustments.items())),
            "upstream": self.upstream and asdict(self.upstream),
            "recipe": self.recipe and asdict(self.recipe),
            "links_driver": self.driver_waiver,
            "no_kernels": not self.has_kernels,
            "waivers": [waiver.to_table() for waiver in self.waivers],
            "sliced_from": format_targets(self.sliced_from),
            "later_torches": self.later_torches,
            "cpu_baseline": self.cpu_baseline,
            "cures": list(self.cures),
        }
        if self.spelled_label is not None:
            fields["label"] = str(self.spelled_label)
        return _FORMAT.to_json(fields | {key: value for key, value in optional.items() if value})

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        return _FORMAT.read(RECORD_FILE, content, cls._from_fields)

    @classmethod
    def _from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            label=Label(str(fields["variant"])),
            cuda=None if fields["cuda"] is None else Cuda.parse(fields["cuda"]),
            targets=parse_targets(fields["gpus"]) if fields["gpus"] else (),
            gpu_exceptions=tuple(map(GpuException.from_table, fields["gpu_exceptions"])),
            publishable=bool(fields["publishable"]),
            commit=fields["commit"] and str(fields["commit"]),
            dirty=bool(fields["dirty"]),
            toolchain={name: str(version) for name, version in fields["toolchain"].items()},
            adjustments={name: str(text) for name, text in fields.get("adjustments", {}).items()},
            upstream=Upstream(**fields["upstream"]) if "upstream" in fields else None,
            recipe=Recipe(**fields["recipe"]) if "recipe" in fields else None,
            driver_waiver=str(fields["links_driver"]) if "links_driver" in fields else None,
            has_kernels=not fields.get("no_kernels"),
            waivers=tuple(map(Waiver.from_table, fields.get("waivers", ()))),
            sliced_from=parse_targets(fields["sliced_from"]) if "sliced_from" in fields else (),
            spelled_label=Label(str(fields["label"])) if "label" in fields else None,
            later_torches=tuple(map(str, fields.get("later_torches", ()))),
            cpu_baseline=str(fields["cpu_baseline"]) if "cpu_baseline" in fields else None,
            cures=tuple(map(dict, fields.get("cures", ()))),
        )
