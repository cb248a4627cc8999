"""Launch the cubin whose guards match, or say why there is none."""

from __future__ import annotations

import itertools
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from . import context, driver, guards, wrappers
from .cubins import Cubin, entries_for
from .guards import MissError
from .signature import Signature

_SHOWN_MISMATCHES = 3
_ADDRESS = struct.Struct("Q")
Repeat = Callable[[Sequence[Tensor]], bool]


class Launcher:
    """`_precompiled.py` in the package's source calls this, so no public method may change."""

    def __init__(self, name: str, load_kernel: Callable[[], Any]) -> None:
        self._name, self._load_kernel = name, load_kernel
        self._on_device: dict[int, Any] = {}  # what has a `run`, or the reason for nothing

    def why_unavailable(self, device: int) -> str | None:
        runner = self._runner(device)
        return runner if isinstance(runner, str) else None

    def launch(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        try:
            runner = self._runner(driver.current_device())
            if isinstance(runner, _Runner):
                runner.launch(grid, args, kwargs)
            elif isinstance(runner, str):
                return runner
            else:
                runner.run(*args, grid=grid, warmup=False, **kwargs)
        except MissError as miss:
            return str(miss)
        return None

    def repeater(
        self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor]
    ) -> Repeat | None:
        """What makes this launch with others in place of its `tensors`, and says if it could."""
        runner = self._runner(driver.current_device())
        if not isinstance(runner, _Runner) or callable(grid):  # these may look at the tensors
            return None
        return runner.repeater(grid, args, kwargs, tensors)

    def _runner(self, device: int) -> Any:
        if device not in self._on_device:
            try:
                self._on_device[device] = self._prepare(device)
            except MissError as miss:
                self._on_device[device] = str(miss)
        return self._on_device[device]

    def _prepare(self, device: int) -> Any:
        entries = entries_for(self._name, device)
        nearest, kernel = entries[0][1], None
        if nearest["must_import"] or self._name.partition(":")[0] in sys.modules:
            try:
                kernel = self._load_kernel()
            except ImportError as error:
                raise MissError(f"{nearest['must_import']}, and importing says: {error}") from None
        core = None if kernel is None else wrappers.innermost(kernel)
        if change := next(context.changes(nearest["context"], core), None):
            raise MissError(change)
        cubins = [
            Cubin(folder, fields, device)
            for folder, entry in entries
            if entry["context"] == nearest["context"]
            for fields in entry["cubins"]
        ]
        runner = _Runner(Signature(nearest["signature"]), nearest["context"], cubins, device)
        return (
            runner if kernel is None else wrappers.rewrapped(kernel, runner, wrappers.time_on_gpu)
        )


class _Match:
    """A cubin, and which of a launch's numbers it takes."""

    def __init__(self, cubin: Cubin, formats: Sequence[str]) -> None:
        # Triton's trailing pointers to scratch memory are null, since no such kernel is shipped.
        layout = struct.Struct("".join(formats) + "Q" * cubin.scratch_pointers)
        self.function, self._formats = cubin.function(layout.size), formats
        self._pack, self._scratch = layout.pack, [0] * cubin.scratch_pointers

    def launch(self, grid: Sequence[int], numbers: Sequence[Any]) -> None:
        (x, y, z), parameters = _three_axes(grid), self.parameters(numbers)
        if x and y and z:
            self.function.launch(x, y, z, parameters)

    def parameters(self, numbers: Sequence[Any]) -> bytes:
        try:
            return self._pack(*itertools.compress(numbers, self._formats), *self._scratch)
        except (struct.error, OverflowError) as error:
            raise MissError(f"a number does not fit its parameter: {error}") from None

    def offset(self, place: int) -> int:
        """Where among the parameters the number at that place lies."""
        return struct.calcsize("".join(self._formats[:place]) + "0" + self._formats[place])


def _three_axes(grid: Sequence[int]) -> tuple[int, int, int]:
    x, y, z = (*grid, 1, 1)[:3]
    if not (0 <= x < 2**31 and 0 <= y < 2**16 and 0 <= z < 2**16):
        raise MissError(f"no GPU takes the grid {(x, y, z)}")
    return x, y, z


class _Runner:
    """It stands where Triton's JIT function would."""

    def __init__(
        self, signature: Signature, found: Mapping[str, Any], cubins: Sequence[Cubin], device: int
    ) -> None:
        self._signature, self._cubins, self._device = signature, cubins, device
        self._constants = found["constants"]
        self._answers: dict[tuple[Any, ...], _Match | str] = {}

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        self.launch(grid, args, kwargs)

    def launch(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        named = self._signature.bind(args, kwargs)
        traits, numbers = self._signature.read(named)
        if (answer := self._answers.get(traits)) is None:
            answer = self._answers[traits] = self._choose(named)
        if isinstance(answer, str):
            raise MissError(answer)
        if self._constants and (change := self._changed_global()):
            raise MissError(change)
        answer.launch(grid(named) if callable(grid) else grid, numbers)

    def repeater(
        self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor]
    ) -> Repeat | None:
        named = self._signature.bind(args, kwargs)
        traits, numbers = self._signature.read(named)
        match = self._answers.get(traits)
        passed = list(guards.passable_in(named[name] for name in self._signature.passed))
        places = [place for place, value in enumerate(passed) if isinstance(value, Tensor)]
        are_all = [id(passed[place]) for place in places] == list(map(id, tensors))
        if not isinstance(match, _Match) or not are_all:
            return None
        # All but the addresses is checked and packed once, here.
        (x, y, z), packed = _three_axes(grid), match.parameters(numbers)
        device, multiple, put = self._device, guards.MULTIPLE, _ADDRESS.pack_into
        slots = [
            (match.offset(place), tensor.dtype, tensor.data_ptr() % multiple)
            for place, tensor in zip(places, tensors, strict=True)
        ]

        def repeat(others: Sequence[Tensor]) -> bool:
            if driver.current_device() != device:
                return False
            if self._constants and self._changed_global():
                return False
            parameters = bytearray(packed)
            for (offset, dtype, remainder), tensor in zip(slots, others, strict=True):
                address = tensor.data_ptr()
                if tensor.dtype is not dtype or tensor.get_device() != device:
                    return False
                if address % multiple != remainder:
                    return False
                put(parameters, offset, address)
            if x and y and z:
                match.function.launch(x, y, z, bytes(parameters))
            return True

        return repeat

    def _changed_global(self) -> str | None:
        return next(context.changed_globals(self._constants), None)

    def _choose(self, named: Mapping[str, Any]) -> _Match | str:
        for name, value in named.items():
            tensors = (part for part in guards.passable_in([value]) if isinstance(part, Tensor))
            if any(tensor.get_device() != self._device for tensor in tensors):
                return f"{name} is not on the current GPU, cuda:{self._device}"
        judged = [(cubin.mismatches(named), cubin) for cubin in self._cubins]
        faults, best = min(judged, key=lambda pair: (len(pair[0]), -pair[1].assumptions))
        if faults:
            shown = "; ".join(faults[:_SHOWN_MISMATCHES])
            return f"no precompiled launch matches (for the nearest, {shown})"
        each = (guards.formats(best.guards[name], named[name]) for name in self._signature.passed)
        try:
            return _Match(best, list(itertools.chain.from_iterable(each)))
        except MissError as miss:
            return str(miss)
