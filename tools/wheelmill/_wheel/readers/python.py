"""Parse a Python file, without running it, for its syntax and its unconditional imports."""

import ast
import gc
import re
import warnings

from wheelmill._wheel.facts import Import, PythonFile, installed_path
from wheelmill._wheel.readers.bounded import printable

# A syntax tree takes about a hundred times the memory of its text.
MAX_PYTHON_FILE_SIZE = 1_500_000
# Type parameters, aliases and freer f-strings (3.12); t-strings, bare except lists (3.14).
_NEWER_SYNTAX = re.compile(
    r"""\b(def|class) \w+\[|^\s*(type \w+|lazy |except\*? [\w.]+,)|\br?[ft]r?["']""", re.IGNORECASE
)


def read_python(path: str, text: bytes) -> PythonFile:
    # A syntax tree has no cycles, and the collector would walk it over and over as it grows.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _read(path, text)
    finally:
        if was_collecting:
            gc.enable()


def _read(path: str, text: bytes) -> PythonFile:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError as error:
        where = f" on line {error.lineno}" if error.lineno else ""
        description = printable(f"{type(error).__name__}{where}: {error.msg}")
        looks_newer = "f-string" in error.msg or _NEWER_SYNTAX.search(error.text or "")
        return PythonFile(path, (), description, type(error) is SyntaxError and bool(looks_newer))
    except ValueError as error:
        return PythonFile(path, syntax_error=printable(f"SyntaxError: {error}"))
    except (RecursionError, MemoryError):
        return PythonFile(path, is_read=False)
    package = installed_path(path).split("/")[:-1]
    imports: list[Import] = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            imports += (Import(alias.name, (), node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            parts = package[: len(package) - node.level + 1] if node.level else []
            module = ".".join([*parts, node.module] if node.module else parts)
            imports.append(Import(module, tuple(alias.name for alias in node.names), node.lineno))
    return PythonFile(path, tuple(imports))
