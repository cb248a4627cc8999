"""Which back end serves a call, and why."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tile_attn import _cuda, _dropout, _faults, _library, _torch
from tile_attn._call import Call, Results
from tile_attn._triton import backend as _triton


class Backend(NamedTuple):
    refusal: Callable[[Call], str | None]
    run: Callable[[Call], Results]


# The first that does not refuse serves the call.
BACKENDS = {
    "cuda": Backend(_cuda.refusal, _cuda.run),
    "triton": Backend(_triton.refusal, _triton.run),
    "torch": Backend(_torch.refusal, _torch.run),
}


class Choice(NamedTuple):
    """The back end that a call takes, and why each faster one refused it."""

    backend: str
    refusals: dict[str, str]


_warned: set[str] = set()


def choose(call: Call, wanted: str | None) -> tuple[str, dict[str, str]]:
    if wanted is None:
        refusals = {}
        for name, backend in BACKENDS.items():
            reason = backend.refusal(call)
            if reason is None:
                break
            refusals[name] = reason
        return name, refusals

    if wanted not in BACKENDS:
        raise ValueError(f"backend must be None, 'cuda', 'triton' or 'torch', not {wanted!r}")
    reason = BACKENDS[wanted].refusal(call)
    if reason is not None:
        raise RuntimeError(f"backend={wanted!r} cannot serve this call: {reason}")
    return wanted, {}


def run(call: Call, wanted: str | None) -> Results:
    if type(call.q) is not Tensor and hasattr(call.q, "device_mesh"):
        from tile_attn import _dtensor  # Slow to import, and absent from some builds of torch.

        return _dtensor.run(call, lambda local: run(local, wanted))
    if not torch.compiler.is_compiling():
        _faults.raise_reported()
    name, refusals = choose(call, wanted)
    if refusals and call.q.is_cuda:
        # Triton is the intended home of the rarer options, but not of a wrong install.
        if _library.support(call.q.get_device())[0] is not None:
            _warn_once(name, refusals["cuda"])
        elif name == "torch":
            _warn_once(name, f"{refusals['cuda']}, and {refusals['triton']}")
    if call.dropout_p is not None and call.seed is None:
        call = call._replace(seed=_dropout.draw_seed(call.q))
    return BACKENDS[name].run(call)


@_library.constant_when_compiled
def _warn_once(backend: str, reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"tile_attn is using its slower {backend} back end: {reason}. "
            f"Pass backend={backend!r} to accept that silently.",
            stacklevel=4,
        )
