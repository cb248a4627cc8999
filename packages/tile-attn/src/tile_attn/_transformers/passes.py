"""Decides at the start of a model's pass, from its inputs, whether the batch is packed.

The documents then go into the masks, which the layers get as arguments. So a layer that is run
again for a backward pass, at any time and on any thread, needs nothing from here.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tile_attn._call import without_repeats
from tile_attn._transformers import models, packing
from tile_attn._transformers.packing import Documents


class Pass(NamedTuple):
    """A call of a model's `forward`. Between calls the fields have their defaults."""

    model: nn.Module | None = None
    documents: Documents | None = None
    is_causal: bool | None = None  # The caller's, which reaches every layer.
    is_paged: bool = False  # Whether it is a step of continuous batching.
    # Those of code outside transformers, which may pack them in another way for its parts.
    inputs: dict[str, Any] | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.held = [Pass()]  # The compiler can change a list, but not a thread's attributes.


_thread = _Thread()


def current() -> Pass:
    return _thread.held[0]


def watch(model_class: type) -> None:
    """Wrap a class's `forward`. A hook would miss those who call it directly, as PEFT does."""
    owner: Any = next(each for each in model_class.__mro__ if "forward" in vars(each))
    forward = vars(owner)["forward"]
    if owner is not nn.Module and inspect.isfunction(forward) and not _is_watched(forward):
        owner.forward = _watched(forward)


def watch_bound(model: nn.Module) -> None:
    """accelerate binds a `forward` to the model itself, and may have done so before our wrap."""
    for module in model.modules():
        forward: Any = getattr(type(module), "forward", None)  # A scripted class has none.
        if not _is_watched(forward):
            continue
        for name, value in list(vars(module).items()):
            if inspect.ismethod(value):
                inmost = inspect.unwrap(value.__func__, stop=_is_watched)
                if inmost is inspect.unwrap(forward):
                    vars(module)[name] = MethodType(_watched(value.__func__), value.__self__)


def _is_watched(forward: Any) -> bool:
    return hasattr(forward, "watched_by_tile_attn")


def _watched(forward: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    is_theirs = (forward.__module__ or "").startswith("transformers.")

    @functools.wraps(forward)
    def run_pass(self: Any, /, *arguments: Any, **options: Any) -> Any:
        if not _uses_us(self.config):
            return forward(self, *arguments, **options)
        outer = current()
        is_part = outer.model is not None and _is_part(self, outer.model)
        if is_part and outer.inputs is None:
            return forward(self, *arguments, **options)

        inputs = {**dict(zip(names, arguments, strict=False)), **options}
        if is_part and not _has_new_marks(self, inputs, outer):
            return forward(self, *arguments, **options)
        decides = is_theirs or _may_be_packed(inputs)  # Other code may pack for its parts.
        found, is_paged = None, "read_index" in inputs
        if decides and not is_paged:
            found = _find_documents(self, inputs)
            if takes_any and packing.has_offsets(inputs):
                # Models hand the offsets on to every layer, even to those that read images.
                options["offsets_were_read"] = True
        if torch.is_grad_enabled():
            if "attention_mask" in options:
                options["attention_mask"] = _copied(options["attention_mask"])
            elif "attention_mask" in inputs:
                at = names.index("attention_mask")
                arguments = (*arguments[:at], _copied(arguments[at]), *arguments[at + 1 :])
        _thread.held[0] = Pass(
            self if decides else None,
            found,
            inputs.get("is_causal"),
            is_paged,
            None if is_theirs else inputs,
        )
        try:
            result = forward(self, *arguments, **options)
        finally:
            _thread.held[0] = outer
        if found is not None and not found.masks:
            found.refuse("the model does not use the masks that transformers builds")
        if is_part and found is not None and outer.documents is not None:
            outer.documents.masks.extend(found.masks)
        return result

    vars(run_pass)["watched_by_tile_attn"] = True
    return run_pass


def _copied(mask: Any) -> Any:
    """Our backward pass reads a 4D mask, and eager's does not. The caller may refill it."""
    if type(mask) is dict:
        return {kind: _copied(each) for kind, each in mask.items()}
    if type(mask) is not Tensor or mask.ndim != 4 or torch.compiler.is_compiling():
        return mask
    return mask.clone() if mask.requires_grad else without_repeats(mask).clone().expand_as(mask)


def _uses_us(config: Any) -> bool:
    if getattr(config, "_attn_implementation", None) == models.NAME:
        return True
    return any(_uses_us(getattr(config, name, None)) for name in getattr(config, "sub_configs", ()))


def _is_part(model: nn.Module, whole: nn.Module) -> bool:
    """The parts that are models lie near the top, so the search goes level by level."""
    level = [whole]
    while level:
        for module in level:
            if module is model:
                return True
        level = [child for module in level for child in module.children()]
    return False


def _has_new_marks(part: Any, inputs: dict[str, Any], whole: Any) -> bool:
    """Whether a part is told of documents that the decision for the whole does not cover."""
    if not _may_be_packed(inputs):
        return False
    if whole.documents is not None and whole.documents.config is not part.config.get_text_config():
        return True
    return any(
        inputs.get(name) is not None and inputs[name] is not whole.inputs.get(name)
        for name in packing.MARKS
    )


def _may_be_packed(inputs: dict[str, Any]) -> bool:
    marked = any(inputs.get(name) is not None for name in packing.MARKS)
    return marked and packing.shape_of_tokens(inputs) is not None


def _find_documents(model: Any, inputs: dict[str, Any]) -> Documents | None:
    config = model.config
    if packing.has_offsets(inputs) and not _may_be_packed(inputs):
        if inputs.get("offsets_were_read"):
            return None
        raise ValueError("tile_attn takes cu_seq_lens_q only beside input_ids or inputs_embeds")

    restarts = packing.find_restarts(inputs)
    if inputs.get("encoder_hidden_states") is not None or config.is_encoder_decoder:
        for each in (restarts, packing.find_restarts(inputs, "decoder_")):
            if each is not None:
                Documents(each, config).refuse(
                    "cross-attention does not know which belong together"
                )
        return None
    if restarts is None:
        return None

    found = Documents(restarts, config.get_text_config())
    if found.config._attn_implementation != models.NAME:
        return None
    reason = models.other_mixing(model, found.config)
    if reason is not None:
        found.refuse(reason)
        return None
    return found
