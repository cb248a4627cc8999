"""Find where C++ and CUDA sources step outside torch's stable ABI."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._wheel.facts import SAMPLE_FOLDER
from wheelmill._wheel.readers.bounded import printable

_SUFFIXES = frozenset({".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inl"})
# Code that does not go into the wheel, or that is somebody else's and only partly used.
_SKIPPED_FOLDER = re.compile(
    rf"{SAMPLE_FOLDER.pattern}|\..*|bench(marks?)?|build|dist|docs?|site-packages|"
    r"extern(al)?|(third|3rd)[-_]?party|vendor"
)
_INCLUDE = r'^[ \t]*#[ \t]*include[ \t]*[<"](?P<header>[^>"\n]+)[>"]'
_COMMENT = r"//(?:\\\r?\n|[^\n])*|/\*[\s\S]*?\*/"
_LITERAL = r"""R"(?P<fence>\w*)\([\s\S]*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_USE = r"(?<![\w])(?<!\w::)(?P<use>(?:at|c10)::\w+)"
_TOKEN = re.compile("|".join((_INCLUDE, _COMMENT, _LITERAL, _USE)), re.MULTILINE)
_TORCH_HEADERS = ("torch/", "ATen/", "c10/")
_STABLE_HEADERS = (
    "torch/csrc/stable/",
    "torch/headeronly/",
    "torch/csrc/inductor/aoti_torch/c/",
    "torch/csrc/inductor/aoti_torch/generated/",
)


@dataclass(frozen=True)
class SourceLine:
    path: str  # relative to the source folder
    line: int
    deed: str  # "includes ATen/ATen.h", "uses at::Tensor"


def find_unstable_torch_lines(folder: Path) -> Iterator[SourceLine]:
    if not folder.is_dir():
        raise InputError(
            "cannot-read", f"The source folder {folder} does not exist. Check the path."
        )
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _SKIPPED_FOLDER.fullmatch(name))
        for path in (Path(parent, name) for name in sorted(files)):
            if path.suffix in _SUFFIXES and path.is_file():
                text = path.read_text(encoding="utf-8-sig", errors="replace")
                yield from _scan(printable(path.relative_to(folder).as_posix()), text)


def _scan(path: str, text: str) -> Iterator[SourceLine]:
    for token in _TOKEN.finditer(text):
        header = token["header"] or ""
        if header.startswith(_TORCH_HEADERS) and not header.startswith(_STABLE_HEADERS):
            deed = f"includes {header}"
        elif token["use"]:
            deed = f"uses {token['use']}"
        else:
            continue
        yield SourceLine(path, text.count("\n", 0, token.start()) + 1, printable(deed))
