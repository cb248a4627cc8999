"""Compile one launch, and derive its guards from what Triton specialised it on."""

import base64
import hashlib
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from triton.runtime.errors import OutOfResources

from ..triton_runtime import guards
from ..triton_runtime.signature import Signature
from .context import RefusalError
from .recording import WARP_SIZE, Launch, jit_run

_FORMATS = {
    **{"i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I"},
    **{"u64": "Q", "i1": "?", "u1": "?", "fp16": "e", "fp32": "f", "fp64": "d"},
}
_POINTER = "Q"
_MOST_SCRATCH_POINTERS = 2
# What the launcher does not do, by the field of Triton's metadata that asks for it.
_UNSERVED = {
    "global_scratch_size": "it needs scratch memory, as for tl.make_tensor_descriptor",
    "profile_scratch_size": "it is instrumented for a profiler",
    "tensordesc_meta": "it takes a tensor descriptor",
    "launch_cooperative_grid": "it asks for a cooperative grid",
    "launch_pdl": "it asks for a programmatic dependent launch",
    "clc": "it asks for cluster launch control",
}
_Place = tuple[int, ...]  # a parameter's number, and then positions within tuples


def compile_launch(kernel: Any, signature: Signature, launch: Launch) -> dict[str, Any]:
    """A manifest's fields for it, with the cubin itself under `code`."""
    compiled = jit_run(kernel, *launch.args, grid=(1,), warmup=True, **launch.kwargs)
    metadata, cubin = compiled.metadata, compiled.asm["cubin"]
    for field, reason in _UNSERVED.items():
        if getattr(metadata, field, None):
            raise RefusalError(reason)
    if metadata.num_ctas != 1:
        raise RefusalError("it runs in clusters (num_ctas)")
    _check_limits(compiled)
    named = signature.bind(launch.args, launch.kwargs)
    found = {name: {"constant": _constant(value, name)} for name, value in _fixed(signature, named)}
    for number, name in enumerate(signature.names):
        if name in signature.passed:
            kind = compiled.src.signature[name]
            found[name] = _guard(named[name], kind, (number,), compiled.src.attrs, name)
    passed = (
        code for name in signature.passed for code in guards.formats(found[name], named[name])
    )
    return {
        "entry": metadata.name,
        "sha256": hashlib.sha256(cubin).hexdigest(),
        "threads": WARP_SIZE * metadata.num_warps,
        "shared": metadata.shared,
        "scratch_pointers": _scratch_pointers(compiled.asm["ptx"], list(filter(None, passed))),
        "guards": found,
        "code": base64.b64encode(cubin).decode(),
    }


def _check_limits(compiled: Any) -> None:
    """Triton holds a kernel to the GPU's limits only when it loads it, so have it try."""
    try:
        compiled._init_handles()
    except OutOfResources as error:
        raise RefusalError(
            f"it exceeds that GPU's limit on {error.name} "
            f"(it needs {error.required}, and may have {error.limit})"
        ) from None


def _fixed(signature: Signature, named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in sorted(named.items()) if name not in signature.passed)


def _constant(value: Any, name: str) -> str:
    if (text := guards.describe(value)) is None:
        raise RefusalError(f"{name} is a {type(value).__name__}, which has no guard")
    return text


def _guard(
    value: Any, kind: Any, place: _Place, attributes: Mapping[_Place, Any], name: str
) -> dict[str, Any]:
    """`kind` is the type that Triton gave the value, such as *bf16."""
    guard: dict[str, Any] = {"kind": guards.kind_of(value)}
    if isinstance(value, tuple) and isinstance(kind, tuple):
        guard["parts"] = [
            _guard(part, kind[index], (*place, index), attributes, f"{name}[{index}]")
            for index, part in enumerate(value)
        ]
    elif kind == "constexpr" and not isinstance(value, tuple):
        # `flatten` tells no other number from its neighbours.
        if guards.is_passable(value) and not (type(value) is int and value == 1):
            raise RefusalError(f"this Triton compiles in the value of {name}, which has no guard")
        guard["constant"] = _constant(value, name)
    elif guards.is_passable(value) and (kind in _FORMATS or kind.startswith("*")):
        guard["format"] = _FORMATS.get(kind, _POINTER)
        for attribute in attributes.get(place, ()):
            if list(attribute) != ["tt.divisibility", guards.MULTIPLE]:
                raise RefusalError(f"this Triton assumes {attribute} of {name}, which has no guard")
            guard["multiple"] = guards.MULTIPLE
    else:
        raise RefusalError(f"the launcher cannot pass {name}, a {type(value).__name__} as {kind}")
    return guard


def _scratch_pointers(ptx: str, formats: list[str]) -> int:
    """Their number varies with Triton's version. The rest must be what the guards will pass."""
    entry = re.search(r"\.entry\s+\S+?\s*\((.*?)\)", ptx, re.DOTALL)
    widths = [
        int(bits) // 8 for bits in re.findall(r"\.param\s+\.[a-z](\d+)", entry[1] if entry else "")
    ]
    expected = list(map(struct.calcsize, formats))
    rest = widths[len(expected) :]
    if widths[: len(expected)] != expected or set(rest) - {8} or len(rest) > _MOST_SCRATCH_POINTERS:
        raise RefusalError(
            f"its parameters have the sizes {widths}, and the launch gives {expected}"
        )
    return len(rest)
