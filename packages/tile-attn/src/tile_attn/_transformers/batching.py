"""Serves transformers' continuous batching, whose steps come with offsets and a paged cache."""

import functools
import importlib
from typing import Any

from torch import Tensor

from tile_attn._transformers import models

# Releases that have such names run continuous batching under them, and build no masks for them.
PAGED_NAME = f"paged|{models.NAME}"


def uses_paged_names() -> bool:
    return "paged|sdpa" in importlib.import_module("transformers").AttentionInterface()


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"tile_attn cannot keep the requests of a batch apart, since {reason}: use generate"
    )


@functools.cache
def admit() -> None:
    """transformers would refuse our name, or switch to flash-attn, and has no hook for that."""
    manager = importlib.import_module("transformers.generation").ContinuousBatchingManager
    switch_theirs = getattr(manager, "switch_to_cb_friendly_attn", None)
    if switch_theirs is None:
        return

    @functools.wraps(switch_theirs)
    def switch(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if model.config._attn_implementation != models.NAME:
            switch_theirs(self, model, *arguments, **options)
            return
        reason = models.other_mixing(model, model.config.get_text_config())
        if reason is not None:
            raise refusal(reason)
        if uses_paged_names():
            model.set_attn_implementation(PAGED_NAME)
            self._original_attn_impl = models.NAME

    manager.switch_to_cb_friendly_attn = switch


def read_cache(
    layer: Any, key: Tensor, value: Tensor, offsets: Any, arguments: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, int | None]:
    """The keys and values of a step's requests, their offsets, and the layer's window.

    This takes what it understands out of `arguments`.
    """
    read_index, write_index = arguments.pop("read_index"), arguments.pop("write_index")
    cache = arguments.pop("cache", None)
    if cache is not None:  # In later releases the layer has done this.
        both = cache.update(key, value, layer.layer_idx, read_index, write_index)
        key, value = (tokens.transpose(0, 1)[None] for tokens in both)
    elif isinstance(offsets, dict):
        raise refusal("a layer has not read the paged cache")

    # Some layers leave their window to the mask, and here there is none.
    window = getattr(layer.config, "sliding_window", None)
    kinds = getattr(layer.config, "layer_types", None)
    if kinds is not None and kinds[layer.layer_idx] == "chunked_attention":
        raise refusal("a layer attends in chunks")
    if kinds is not None and kinds[layer.layer_idx] != "sliding_attention":
        window = None
    if isinstance(offsets, dict):
        offsets = offsets["full_attention" if window is None else "sliding_attention"]
    return key, value, offsets, window
