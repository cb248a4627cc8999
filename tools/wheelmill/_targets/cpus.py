"""A package's CPU baseline: for each platform, the oldest CPU that its wheel must run on."""

import re
from collections.abc import Iterable

from wheelmill._base.errors import InputError

AVX2_LEVEL, AVX512_LEVEL = 3, 4
# As GCC's -march takes them.
_X86 = re.compile(r"x86[-_]?64(?:[-_]?v([1-4]))?")
_ARM = re.compile(r"(armv[89](?:\.[1-9])?)(?:-?a)?((?:\+[a-z][\w-]*)*)")


def parse_baseline(words: Iterable[str]) -> str:
    """In GCC's spelling, with a space between those of two platforms."""
    names: dict[str, str] = {}
    for word in words:
        if found := _X86.fullmatch(word.lower()):
            kind, name = "x86-64", f"x86-64-v{found[1] or 1}".removesuffix("-v1")
        elif found := _ARM.fullmatch(word.lower()):
            kind, name = "Arm", f"{found[1]}-a{found[2]}"
        else:
            raise InputError(
                "bad-value",
                f"'{word}' is no CPU baseline. Write x86-64, x86-64-v2 (SSE4.2), x86-64-v3 (AVX2) "
                "or x86-64-v4 (AVX-512), and for Arm one like armv8.2-a or armv8.2-a+dotprod.",
            )
        if names.setdefault(kind, name) != name:
            message = f"{names[kind]} and {name} are both baselines for {kind}. Keep the older."
            raise InputError("conflict", message)
    return " ".join(sorted(names.values(), reverse=True))


def x86_level(baseline: str | None) -> int | None:
    """The 3 of x86-64-v3. None where the baseline says nothing of x86-64."""
    found = _X86.search(baseline or "")
    return int(found[1] or 1) if found else None
