"""The record that a build leaves in each wheel's .dist-info: what was promised, and from what."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from wheelmill._base.errors import InputError, suggest
from wheelmill._base.stored import StoredFormat
from wheelmill._targets.gpus import Target, format_targets, parse_targets

RECORD_FILE = "wheelmill.json"
_FORMAT = StoredFormat(1, "Rebuild the wheel.")
_EXCEPTION_SELECTORS = ("library", "source", "kernel")
_OPTIONAL_EXCEPTION_KEYS = (*_EXCEPTION_SELECTORS, "cuda")
_EXCEPTION_KEYS = (*_OPTIONAL_EXCEPTION_KEYS, "gpus", "reason")
_CUDA = re.compile(r"[0-9]{1,2}(\.[0-9]{1,2})?")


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
    cuda: str | None = None

    @classmethod
    def from_table(cls, table: object) -> "GpuException":
        """Read one `[[tool.wheelmill.gpu-exceptions]]` table, or its copy in a record."""
        if not isinstance(table, Mapping):
            raise InputError("A GPU exception must be a table with gpus and a reason.")
        for key, value in table.items():
            if key not in _EXCEPTION_KEYS:
                hint = suggest(key, _EXCEPTION_KEYS)
                raise InputError(f"Unknown key '{key}' in a GPU exception. {hint}")
            if not isinstance(value, str) or not value.strip():
                raise InputError(f"'{key}' in a GPU exception must be text, in quotes.")
        if table.keys().isdisjoint(_EXCEPTION_SELECTORS) or not {"gpus", "reason"} <= table.keys():
            raise InputError(
                "A GPU exception needs gpus, a reason, and a library, a source or a kernel."
            )
        if "cuda" in table and not ("library" in table and _CUDA.fullmatch(table["cuda"])):
            raise InputError("'cuda' in a GPU exception needs a library and a value like \"12.8\".")
        optional = {key: table[key] for key in _OPTIONAL_EXCEPTION_KEYS if key in table}
        return cls(parse_targets(table["gpus"]), table["reason"], **optional)

    def to_table(self) -> dict[str, str]:
        optional = {key: value for key in _OPTIONAL_EXCEPTION_KEYS if (value := getattr(self, key))}
        return {**optional, "gpus": format_targets(self.targets), "reason": self.reason}


@dataclass(frozen=True)
class BuildRecord:
    label: str  # the plan's label, such as cu128.sm90, even where the version has none; or "pure"
    cuda: str | None
    targets: tuple[Target, ...]
    gpu_exceptions: tuple[GpuException, ...] = ()
    publishable: bool = True
    commit: str | None = None
    dirty: bool = False
    toolchain: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        fields = {
            "variant": self.label,
            "cuda": self.cuda,
            "gpus": format_targets(self.targets),
            "gpu_exceptions": [exception.to_table() for exception in self.gpu_exceptions],
            "publishable": self.publishable,
            "commit": self.commit,
            "dirty": self.dirty,
            "toolchain": dict(sorted(self.toolchain.items())),
        }
        return _FORMAT.to_json(fields)

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        return _FORMAT.read(RECORD_FILE, content, cls._from_fields)

    @classmethod
    def _from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            label=str(fields["variant"]),
            cuda=_checked_cuda(fields["cuda"]),
            targets=parse_targets(fields["gpus"]) if fields["gpus"] else (),
            gpu_exceptions=tuple(map(GpuException.from_table, fields["gpu_exceptions"])),
            publishable=bool(fields["publishable"]),
            commit=fields["commit"] and str(fields["commit"]),
            dirty=bool(fields["dirty"]),
            toolchain={name: str(version) for name, version in fields["toolchain"].items()},
        )


def _checked_cuda(cuda: str | None) -> str | None:
    if cuda is not None and not _CUDA.fullmatch(cuda):
        raise ValueError(f"{cuda!r} is not a CUDA version")
    return cuda
