"""Whether a kernel's source settles all that it reads, so that it need not be imported to check."""

import ast
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..triton_runtime import wrappers
from .surroundings import is_own_function

# An expression that names nothing else has the same value on every machine.
_FIXED_MODULES = frozenset(("tl", "math"))


def why_must_import(name: str, kernel: Any, context: Mapping[str, Any]) -> str | None:
    if wrappers.is_wrapper(kernel):
        return "its autotune or heuristics need Triton"
    for place in (name, *context["functions"], *context["constants"]):
        module, _, attribute = place.partition(":")
        is_foreign = module.partition(".")[0] != name.replace(":", ".").partition(".")[0]
        if is_foreign or not _is_fixed(module, attribute):
            return f"only importing {module} can tell what {attribute} is"
    return None


def _is_fixed(module: str, name: str) -> bool:
    statement = _only_binding(module, name)
    if isinstance(statement, ast.FunctionDef):
        return all(_is_fixed_value(module, default) for default in statement.args.defaults)
    if isinstance(statement, ast.ImportFrom):
        return _is_direct(statement, vars(sys.modules[module])[name])
    return isinstance(statement, ast.Import) or _is_fixed_constant(module, name)


def _is_direct(statement: ast.ImportFrom, value: Any) -> bool:
    """Imported from where it is defined, and not through a module that may choose."""
    source = statement.module or ""
    if source.partition(".")[0] == "triton":
        return True
    if is_own_function(value) and _is_fixed(value.fn.__module__, value.fn.__name__):
        defined = f".{value.fn.__module__}.{value.fn.__name__}"
    elif isinstance(value, types.ModuleType):
        defined = f".{value.__name__}"
    else:
        return False
    start = f".{source}" if source else ""
    return any(defined.endswith(f"{start}.{alias.name}") for alias in statement.names)


def _is_fixed_constant(module: str, name: str) -> bool:
    statement = _only_binding(module, name)
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or not statement.value:
        return False
    return _is_fixed_value(module, statement.value)


def _is_fixed_value(module: str, expression: ast.expr) -> bool:
    names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
    asks_gpu = any(getattr(node, "attr", "") == "target_info" for node in ast.walk(expression))
    return not asks_gpu and all(_is_fixed_constant(module, n) for n in names - _FIXED_MODULES)


def _only_binding(module: str, name: str) -> ast.stmt | None:
    """The top-level statement that binds the name, if nothing else can."""
    tree = _tree_of(module)
    if any(isinstance(node, ast.Global) and name in node.names for node in ast.walk(tree)):
        return None
    found = [top for top in tree.body for node in _outside_functions(top) if _binds(node, name)]
    return found[0] if len(found) == 1 else None


@functools.cache
def _tree_of(module: str) -> ast.Module:
    return ast.parse(Path(str(sys.modules[module].__file__)).read_bytes())


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _outside_functions(child)


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.alias):
        return (node.asname or node.name.partition(".")[0]) in (name, "*")
    if isinstance(node, ast.Name):
        return node.id == name and not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name
