"""What a compile read besides the arguments: source files, globals and Triton's variables."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .guards import describe

# Each of these changes what a kernel computes or reports, and not only how fast.
VARIABLES = (
    *("TRITON_INTERPRET", "TRITON_DEBUG", "TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION"),
    *("TRITON_KERNEL_OVERRIDE", "TRITON_INSTRUMENTATION_MODE"),
)


def variable(name: str) -> str:
    return os.environ.get(name, "")


def source_hash(module: str) -> str | None:
    """It does not import the module."""
    spec = importlib.util.find_spec(module)
    if not spec or not spec.origin or not Path(spec.origin).is_file():
        return None
    return hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest()


def changes(context: Mapping[str, Any], kernel: Any) -> Iterator[str]:
    """`kernel` is None if its module is not imported. The source then settles all the rest."""
    for name, text in context["variables"].items():
        if variable(name) != text:
            yield f"{name} is {variable(name) or 'not set'}, unlike in the build"
    for module, sha256 in context["sources"].items():
        if source_hash(module) != sha256:
            yield f"the source of {module} has changed since the build"
    if kernel is not None and describe(kernel) != context["kernel"]:
        yield f"the kernel is {describe(kernel)}, not {context['kernel']}"
    yield from changed_globals(context["functions"])
    yield from changed_globals(context["constants"])


def changed_globals(described: Mapping[str, str]) -> Iterator[str]:
    for place, text in described.items():
        module, _, name = place.partition(":")
        if module in sys.modules:
            found = describe(vars(sys.modules[module]).get(name, object()))
            if found != text:
                yield f"{place} is {found or 'something else'}, not {text}"
