"""Tells transformers and diffusers that `flash_attn` can be imported, and which version it acts as.

Both ask the installer's records for a distribution named flash-attn, and those rightly show none.
So their own answers are replaced. Every Python runs this module at its start, through our .pth
file, so it must stay light.
"""

from __future__ import annotations

import sys

from tile_attn_as_flash import FLASH_ATTN_VERSION

TYPE_CHECKING = False  # typing takes longer to import than all of this.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any


def tell_them() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        watcher = _Watcher()
        sys.meta_path.insert(0, watcher)
        watcher.look()


def _tell_transformers(checks: dict[str, Any]) -> None:
    def is_flash_attn_2_available(*arguments: Any, **options: Any) -> bool:
        # transformers refuses flash attention elsewhere, and may choose it by this answer.
        return bool(checks["is_torch_cuda_available"]() or available(*arguments, **options))

    def is_flash_attn_greater_or_equal(library_version: str) -> bool:
        parse = checks["version"].parse
        return bool(parse(FLASH_ATTN_VERSION) >= parse(library_version))

    # Some releases fail on a module that no distribution claims, and Python 3.10 sees no claim.
    checks.get("PACKAGE_DISTRIBUTION_MAPPING", {}).setdefault("flash_attn", ["tile-attn-as-flash"])
    available = checks["is_flash_attn_2_available"]
    for answer in (is_flash_attn_2_available, is_flash_attn_greater_or_equal):
        _replace_everywhere(checks[answer.__name__], answer)


def _tell_diffusers(checks: dict[str, Any]) -> None:
    checks.update(_flash_attn_available=True, _flash_attn_version=FLASH_ATTN_VERSION)


def _replace_everywhere(old: object, new: object) -> None:
    """Modules that are loaded already may have imported the old one, under any name."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)):
            names = object.__getattribute__(module, "__dict__")  # This wakes no lazy module.
            names.update({name: new for name, value in list(names.items()) if value is old})


# For each library, what must be defined in its utils.import_utils before it can be told.
_LIBRARIES: dict[str, tuple[set[str], Callable[[dict[str, Any]], None]]] = {
    "transformers": (
        {
            "is_flash_attn_2_available",
            "is_flash_attn_greater_or_equal",
            "is_torch_cuda_available",
            "version",
        },
        _tell_transformers,
    ),
    "diffusers": ({"_flash_attn_available", "_flash_attn_version"}, _tell_diffusers),
}


class _Watcher:
    """Finds no module. Each import in a library is only its chance to see if that can be told."""

    def __init__(self) -> None:
        self._waiting = dict(_LIBRARIES)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name.partition(".")[0] in self._waiting:
            self.look()

    def look(self) -> None:
        for library, (names, tell) in list(self._waiting.items()):
            checks = getattr(sys.modules.get(f"{library}.utils.import_utils"), "__dict__", {})
            if checks.keys() >= names and self._waiting.pop(library, None):
                from tile_attn_as_flash import _finding

                if not _finding.other_package():
                    tell(checks)
