"""Puts tile-attn's hooks into transformers: for attention, masks, loading, passes and batching."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from tile_attn._transformers import attend, batching, masks, models, passes
from tile_attn._transformers.models import NAME


def register_transformers(*, ignore: Iterable[str] = ()) -> str:
    """Register with transformers, and return the name to pass as `attn_implementation`.

    A model then gives eager attention's result, except that the documents of a packed batch do not
    see each other. A model whose attention would not go through tile-attn is refused when it is
    loaded. So is a packed batch that cannot be parted, and a call that hands attention an argument
    that tile-attn does not know.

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
    if batching.uses_paged_names():
        transformers.AttentionInterface.register(batching.PAGED_NAME, attend.attend)
    batching.admit()
    _check_on_loading(transformers.PreTrainedModel)
    return NAME


@functools.cache
def _check_on_loading(base: Any) -> None:
    """transformers checks only its own implementations against a model, and has no hook for it."""
    check_theirs, restore_theirs = base.get_correct_attn_implementation, base.__setstate__
    # A model can be switched to tile-attn at any time, through its config or that of a part.
    for model_class in models.subclasses(base):
        passes.watch(model_class)

    @functools.wraps(check_theirs)
    def check(model: Any, *arguments: Any, **options: Any) -> Any:
        implementation = check_theirs(model, *arguments, **options)
        passes.watch(type(model))
        if implementation != NAME:
            return implementation
        passes.watch_bound(model)
        reason = models.refusal(model)
        if reason is not None:
            raise ValueError(
                f"{type(model).__name__} does not support attn_implementation={NAME!r}: {reason}. "
                "Leave attn_implementation out or, for a model of several parts, pass a dict that "
                "names tile_attn for the other parts."
            )
        return implementation

    @functools.wraps(restore_theirs)
    def restore(model: Any, state: Any) -> None:
        """Unpickling may import a model's class, and runs no check."""
        passes.watch(type(model))
        restore_theirs(model, state)

    base.get_correct_attn_implementation, base.__setstate__ = check, restore
