"""Puts tile-attn's three hooks into transformers: for attention, for masks, and for loading."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from tile_attn._transformers import attend, masks, models

NAME = "tile_attn"


def register_transformers(*, ignore: Iterable[str] = ()) -> str:
    """Register with transformers, and return the name to pass as `attn_implementation`.

    A model whose attention would not go through tile-attn is refused when it is loaded. So is a
    call that hands attention an argument that tile-attn does not know.

    Args:
        ignore: The names of further arguments that have no bearing on attention.
    """
    if isinstance(ignore, str):
        raise TypeError(f"ignore must be a list of names, such as [{ignore!r}]")
    attend.IGNORED.update(ignore)
    transformers = importlib.import_module("transformers")
    transformers.AttentionInterface.register(NAME, attend.attend)
    # Without a mask function under the same name, padding would be dropped silently.
    transformers.AttentionMaskInterface.register(NAME, masks.builder())
    _check_on_loading(transformers.PreTrainedModel)
    return NAME


@functools.cache
def _check_on_loading(base: Any) -> None:
    """transformers checks only its own implementations against a model, and has no hook for it."""
    check_theirs = base.get_correct_attn_implementation

    @functools.wraps(check_theirs)
    def check(model: Any, *arguments: Any, **options: Any) -> Any:
        implementation = check_theirs(model, *arguments, **options)
        reason = models.refusal(model) if implementation == NAME else None
        if reason is not None:
            raise ValueError(
                f"{type(model).__name__} does not support attn_implementation={NAME!r}: {reason}. "
                "Leave attn_implementation out or, for a model of several parts, pass a dict that "
                "names tile_attn for the other parts."
            )
        return implementation

    base.get_correct_attn_implementation = check
