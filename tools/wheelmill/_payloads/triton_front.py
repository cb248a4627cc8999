"""Launch Triton kernels from the machine code in this package's wheel, or else by Triton's JIT.

`wheelmill triton` wrote this file. Commit it: without such code, as in an editable install, it
simply uses the JIT. The variable PRECOMPILED_TRITON changes what it does:

    log     say on stderr how each kernel is launched, and why
    only    raise an error in place of using the JIT
    off     always use the JIT
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_KERNELS = f"{__package__}._precompiled_kernels"


class precompiled:
    """A kernel that is launched as Triton's are: `kernel[grid](*arguments)`.

    Give it the kernel, as its outermost decorator. Or give it the name "package.module:kernel",
    and that module, with Triton, is imported only if it is needed.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._is_named = kernel, isinstance(kernel, str)
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        self.name: str = kernel if self._is_named else f"{kernel.__module__}:{kernel.__qualname__}"
        self.last_launch: str | None = None  # "precompiled", or "JIT, since ..."
        self._logged: set[str] = set()

    @property
    def jit(self) -> Any:
        """The kernel as Triton made it."""
        return _find(self._kernel) if self._is_named else self._kernel

    def __getitem__(self, grid: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.jit[grid]
        return functools.partial(self._launch, grid)

    def prepare(self, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> Prepared:
        """A launch to make many times. Each tensor is a `Blank`, in `args` or in a tuple there."""
        return Prepared(self, grid, args, kwargs)

    def why_unavailable(self, device: int) -> str | None:
        """None if there is code of this kernel for that GPU. It may still not suit every call."""
        reason: str | None = self._why_off(_mode()) or self._launcher.why_unavailable(device)
        return reason

    def try_launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> str | None:
        """Launch the precompiled code, or else return the reason why not."""
        mode = _mode()
        reason: str | None = self._why_off(mode) or self._launcher.launch(grid, args, kwargs)
        if reason is None:
            self._report("precompiled", mode)
        return reason

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        reason = self.try_launch(grid, *args, **kwargs)
        if reason is None:
            return
        if _mode() == "only":
            raise RuntimeError(f"{self.name} needs Triton's JIT, since {reason}.")
        self._report(f"JIT, since {reason}", _mode())
        try:
            kernel = self.jit
        except ImportError as error:
            raise ImportError(f"{self.name} needs Triton's JIT, since {reason}: {error}") from error
        kernel[grid](*args, **kwargs)

    def _why_off(self, mode: str) -> str | None:
        if mode == "off":
            return "PRECOMPILED_TRITON is off"
        return None if self._launcher else "this installation holds no precompiled kernels"

    def _report(self, how: str, mode: str) -> None:
        self.last_launch = how
        if mode == "log" and how not in self._logged:
            self._logged.add(how)
            print(f"{self.name}: {how}", file=sys.stderr)

    @functools.cached_property
    def _launcher(self) -> Any:
        try:
            kernels = importlib.import_module(_KERNELS)
        except ModuleNotFoundError as error:
            if error.name != _KERNELS:
                raise
            return None
        return kernels.Launcher(self.name, lambda: self.jit)


class Blank:
    """Stands for the tensor that each call of a prepared launch gives under this name."""

    def __init__(self, name: str) -> None:
        self.name = name


class Prepared:
    """Call it with the tensors by name. It reads and checks its other arguments only once."""

    def __init__(
        self, kernel: precompiled, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._kernel, self._grid, self._args, self._kwargs = kernel, grid, args, kwargs
        self._names = list(_blanks_in(args))
        self._repeat: Callable[[list[torch.Tensor]], bool] | None = None

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        kernel, given = self._kernel, [tensors[name] for name in self._names]
        may_repeat = not torch.compiler.is_dynamo_compiling() and (mode := _mode()) != "off"
        if may_repeat and self._repeat and self._repeat(given):
            kernel._report("precompiled", mode)
            return
        args = _filled(self._args, tensors)
        kernel[self._grid](*args, **self._kwargs)
        if may_repeat and kernel.last_launch == "precompiled":
            self._repeat = kernel._launcher.repeater(self._grid, args, self._kwargs, given)


def _blanks_in(values: tuple[Any, ...]) -> Iterator[str]:
    for value in values:
        if type(value) is Blank:
            yield value.name
        elif isinstance(value, tuple):
            yield from _blanks_in(value)


def _filled(values: tuple[Any, ...], tensors: Mapping[str, torch.Tensor]) -> tuple[Any, ...]:
    parts = list(values)
    for index, value in enumerate(values):
        if type(value) is Blank:
            parts[index] = tensors[value.name]
        elif isinstance(value, tuple):
            parts[index] = _filled(value, tensors)
    return type(values)(*parts) if hasattr(values, "_fields") else tuple(parts)


def _mode() -> str:
    mode = os.environ.get("PRECOMPILED_TRITON", "").strip().lower()
    if mode not in ("", "log", "only", "off"):
        raise ValueError(f"PRECOMPILED_TRITON is {mode!r}. Set it to log, only or off.")
    return mode


def _find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


# torch.compile then calls it, and does not try to trace an import.
_find._dynamo_marked_constant = True  # type: ignore[attr-defined]
