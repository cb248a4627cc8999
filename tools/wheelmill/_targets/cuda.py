"""A CUDA version."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import total_ordering
from typing import Self

from wheelmill._base.errors import InputError

# What a matrix lists beside its CUDA versions for a wheel that is compiled with none.
CPU = "cpu"
_DOTTED = re.compile(r"(?:cu(?:da)?[ -]?|v)?(\d{1,2})(?:\.(\d{1,2})(?:\.\d+)?)?", re.ASCII)
_AS_IN_A_LABEL = re.compile(r"cu(?:da)?(\d{2})(\d)", re.ASCII)


@total_ordering
@dataclass(frozen=True)
class Cuda:
    major: int
    minor: int | None = None  # None where a name such as cu12 gives the major version alone

    @classmethod
    def parse(cls, text: str) -> Self:
        """`12.8`, `12.8.1` and `cu128` are the same: a patch release is the lock's to choose."""
        word = text.strip().lower()
        if match := _DOTTED.fullmatch(word) or _AS_IN_A_LABEL.fullmatch(word):
            return cls(*(int(number) for number in match.groups() if number))
        raise InputError("bad-cuda", f"'{text}' is not a CUDA version. Write one like 12.8.")

    @property
    def label(self) -> str:
        return f"cu{self}".replace(".", "")

    def agrees_with(self, other: "Cuda") -> bool:
        return self == other or (self.major == other.major and None in (self.minor, other.minor))

    def __lt__(self, other: "Cuda") -> bool:
        return self._numbers() < other._numbers()

    def __str__(self) -> str:
        return ".".join(map(str, self._numbers()))

    def _numbers(self) -> tuple[int, ...]:
        return (self.major,) if self.minor is None else (self.major, self.minor)


def parse_cuda_or_cpu(text: str, parse: Callable[[str], Cuda] = Cuda.parse) -> Cuda | None:
    return None if text.strip().lower() == CPU else parse(text)


def cuda_label(cuda: Cuda | None) -> str:
    return cuda.label if cuda else CPU


def cuda_text(cuda: Cuda | None) -> str:
    return str(cuda or CPU)
