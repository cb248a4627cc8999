"""A quick look at each Python file: what it mentions, and whether it may not parse."""

import json
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import lz4.block

from wheelmill._base.environment import inherited_env
from wheelmill._base.process import capture
from wheelmill._wheel.facts import PythonFile
from wheelmill._wheel.readers.python_shapes import may_load

Screened = tuple[list[PythonFile], list[str]]  # each file, and the paths of those to parse in full

_LEAST_TEXT_FOR_RUFF = 500_000
_QUOTED_WORD = re.compile(rb"""["']([\w./*+{}-]{1,200})["']""")
_SOURCE_NAME = re.compile(r"(?!_)[\w./+-]*\w\.(?:cu|cuh|cpp)")
_WRITES = (b"write_text", b"write_bytes", b".write(", b'"w"', b"'w'")
_COMPILERS = (b"@triton.jit", b"load_inline(", b"@cuda.jit", b"RawKernel(")


def screen(packed: Mapping[str, bytes]) -> Screened:
    texts = {path: lz4.block.decompress(data) for path, data in packed.items()}
    is_much = sum(map(len, texts.values())) > _LEAST_TEXT_FOR_RUFF
    files = [_skim(path, text) for path, text in texts.items()]
    return files, _suspects(texts) if is_much else list(texts)


def _skim(path: str, text: bytes) -> PythonFile:
    loads = may_load(text)
    is_near_itself = b"__file__" in text or b"resources" in text
    finds_sources = is_near_itself and not any(mark in text for mark in _WRITES)
    quoted = set(_QUOTED_WORD.findall(text)) if loads or finds_sources else ()
    words = frozenset(word.decode() for word in quoted)
    return PythonFile(
        path,
        load_words=words if loads else frozenset(),
        source_names=frozenset(filter(_SOURCE_NAME.fullmatch, words if finds_sources else ())),
        sets_modes=b"chmod" in text,
        compiles_kernels=any(mark in text for mark in _COMPILERS),
        extends_path=path.endswith("/__init__.py") and b"__path__" in text,
    )


def _suspects(texts: Mapping[str, bytes]) -> list[str]:
    """The files that ruff cannot parse. It is five times as fast as Python.

    All of them if it fails, as on very deep nesting. Python's parser has the last word either way.
    """
    command = [sys.executable, "-P", "-m", "ruff", "check", "--isolated", "--no-cache"]
    command += ["--no-respect-gitignore", "--ignore-noqa", "--select=E902", "--exit-zero"]
    command += [f"--target-version=py3{sys.version_info.minor}", "--output-format=json"]
    paths = list(texts)
    # Each core has a process of ours already, and ruff's idle threads spin.
    env = inherited_env(without="RUFF_.*") | {"RAYON_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(paths):
            Path(folder, f"{number}.py").write_bytes(texts[path])
        done = capture([*command, folder], env=env)
    if done.returncode:
        return paths
    return [paths[int(Path(row["filename"]).stem)] for row in json.loads(done.stdout)]
