"""The cubins of one kernel that one device can run."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import driver
from .guards import MissError, assumptions, mismatches

MANIFEST = "triton-kernels.json"
HOME = Path(__file__).parent
# NVIDIA promises no binary compatibility to or from the Tegra parts.
_TEGRA = ((8, 7), (8, 8), (10, 1), (11, 0))
Entry = Mapping[str, Any]  # a kernel, as a manifest has it


def runs_on(folder_name: str, gpu: tuple[int, int]) -> bool:
    if not (found := re.fullmatch(r"sm_(\d+)(\d)([af]?)", folder_name)):
        return False
    made_for = int(found[1]), int(found[2])
    if found[3] == "a" or made_for in _TEGRA or gpu in _TEGRA:
        return made_for == gpu
    return made_for[0] == gpu[0] and made_for <= gpu


@functools.cache
def _kernels_in(folder: Path) -> Any:
    try:
        return json.loads((folder / MANIFEST).read_bytes())["kernels"]
    except (OSError, ValueError) as error:
        raise MissError(f"{folder / MANIFEST} cannot be read: {error}") from None


def entries_for(name: str, device: int) -> list[tuple[Path, Entry]]:
    """With their folders, the nearest to the device first."""
    gpu = driver.capability(device)
    folders = sorted((path for path in HOME.iterdir() if runs_on(path.name, gpu)), reverse=True)
    if not folders:
        raise MissError(f"this wheel has no precompiled kernels for a GPU of {gpu[0]}.{gpu[1]}")
    found = [(path, _kernels_in(path)[name]) for path in folders if name in _kernels_in(path)]
    if not found:
        raise MissError(f"the build did not launch it for a GPU of {gpu[0]}.{gpu[1]}")
    return found


class Cubin:
    def __init__(self, folder: Path, fields: Mapping[str, Any], device: int) -> None:
        self._folder, self._fields, self._device = folder, fields, device
        self._function: driver.Function | None = None
        self.guards: Mapping[str, Any] = fields["guards"]
        self.scratch_pointers: int = fields["scratch_pointers"]
        self.assumptions = sum(map(assumptions, self.guards.values()))

    def mismatches(self, named: Mapping[str, Any]) -> list[str]:
        found = [f"{name} is given" for name in named if name not in self.guards]
        for name, guard in self.guards.items():
            found += mismatches(guard, named[name], name) if name in named else [f"no {name}"]
        if not found and self._fields["shared"] > driver.shared_memory(self._device):
            found.append("this GPU has too little shared memory")
        return found

    def function(self, parameters_size: int) -> driver.Function:
        if self._function:
            return self._function
        fields, path = self._fields, self._folder / self._fields["file"]
        code = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(code).hexdigest() != fields["sha256"]:
            raise MissError(f"{path} is damaged or gone")
        sizes = fields["threads"], fields["shared"], parameters_size
        self._function = driver.Function(self._device, code, fields["entry"], *sizes)
        return self._function
