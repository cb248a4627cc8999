"""Find what a kernel's compile reads besides its arguments, for the launcher to check again."""

import dis
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..triton_runtime import context
from ..triton_runtime.guards import describe, is_tritons
from .refusal import RefusalError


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
