"""Answers which back end a call would take."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tile_attn import _backends, _checks
from tile_attn._attention import attention, attention_varlen
from tile_attn._call import Options
from tile_attn._decode import decode


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _backends.Choice:
    """Say which back end a call would take, without running it.

    The call is to `decode` if the options hold `lengths`, to `attention_varlen` if they hold
    `q_offsets`, and otherwise to `attention`.

    Returns:
        `backend`, its name, and `refusals`, which maps each faster back end to its reason.
    """
    function: Callable[..., object] = attention
    if "lengths" in options:
        function = decode
    elif "q_offsets" in options:
        function = attention_varlen
    bound = inspect.signature(function).bind(q, k, v, **options)
    bound.apply_defaults()
    given = bound.arguments
    shared = Options(**{name: given[name] for name in Options._fields if name in given})

    if function is attention_varlen:
        call = _checks.packed_call(q, k, v, given["q_offsets"], given["k_offsets"], shared)
    elif function is decode:
        rest = (given[name] for name in ("q_offsets", "k_scale", "v_scale"))
        call = _checks.cache_call(q, k, v, given["lengths"], given["page_table"], shared, *rest)
    else:
        call = _checks.dense_call(q, k, v, shared)
    return _backends.Choice(*_backends.choose(call, given["backend"]))
