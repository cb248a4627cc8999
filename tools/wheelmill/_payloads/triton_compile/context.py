"""Find what a kernel's compile reads besides its arguments, for the launcher to check again."""

import ast
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..triton_runtime import context, wrappers
from ..triton_runtime.guards import describe, is_tritons

# An expression that names nothing else has the same value on every machine.
_FIXED_MODULES = frozenset(("tl", "math"))


class RefusalError(Exception):
    """Its text follows "since"."""


def signature_of(kernel: Any) -> dict[str, Any]:
    parameters = inspect.signature(kernel.fn).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        raise RefusalError("it takes *args")
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    plain = (type(None), bool, int, float, str)
    return {
        "names": [each.name for each in parameters],
        "constexprs": [each.name for each in kernel.params if each.is_constexpr],
        "defaults": {name: value for name, value in defaults.items() if type(value) in plain},
        "other_defaults": [name for name, value in defaults.items() if type(value) not in plain],
    }


def context_of(kernel: Any, given: list[Any]) -> dict[str, Any]:
    """`given` holds the functions that launches pass to it as arguments."""
    if "<locals>" in kernel.fn.__qualname__ or kernel.fn.__module__ == "__main__":
        raise RefusalError("it is not defined at the top of one of the package's modules")
    if kernel.pre_run_hooks:
        raise RefusalError("it has hooks from add_pre_run_hook, which only the JIT calls")
    if not (identity := describe(kernel)):
        raise RefusalError("a default of its parameters cannot be compared at run time")
    functions: dict[str, str] = {}
    constants: dict[str, str] = {}
    modules = {function.fn.__module__ for function in (kernel, *given)}
    for module, name, value in _globals_read([kernel, *given]):
        if not (text := describe(value)):
            raise RefusalError(f"it reads {module}.{name}, which cannot be compared at run time")
        if is_own_function(value):
            modules.add(value.fn.__module__)
        is_code = hasattr(value, "fn") or isinstance(value, types.ModuleType | types.FunctionType)
        (functions if is_code else constants)[f"{module}:{name}"] = text
        modules.add(module)
    return {
        "kernel": identity,
        "variables": {name: context.variable(name) for name in context.VARIABLES},
        "sources": {module: context.source_hash(module) for module in sorted(modules)},
        "functions": functions,
        "constants": constants,
    }


def is_own_function(value: Any) -> bool:
    """A JIT function that is not part of Triton."""
    is_jit = is_tritons(type(value)) and isinstance(vars(value).get("fn"), types.FunctionType)
    return is_jit and not is_tritons(value.fn)


def _globals_read(kernels: list[Any]) -> Iterator[tuple[str, str, Any]]:
    """Those of these functions, and of all that they call."""
    for kernel in kernels:  # which grows
        codes = list(_codes_in(kernel.fn.__code__))
        steps = (step for code in codes for step in dis.get_instructions(code))
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        attributes = {name for code in codes for name in code.co_names}
        scopes = [(kernel.fn.__globals__, loaded)]
        for scope, names in scopes:  # which grows too
            for name in sorted(names & scope.keys()):
                value = scope[name]
                yield scope["__name__"], name, value
                if is_own_function(value) and value not in kernels:
                    kernels.append(value)
                is_own_module = isinstance(value, types.ModuleType) and not _is_library(value)
                if is_own_module and all(vars(value) is not seen for seen, _ in scopes):
                    scopes.append((vars(value), attributes))


def _is_library(module: types.ModuleType) -> bool:
    return is_tritons(module) or module.__name__.partition(".")[0] in sys.stdlib_module_names


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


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
