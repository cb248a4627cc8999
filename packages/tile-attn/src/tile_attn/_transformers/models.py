"""What a model's code says of its attention. No model is known by name."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from tile_attn import _library

NAME = "tile_attn"

_ASKS_FOR_SDPA = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa["']""")

# The kinds of layer in which tokens meet only where the mask lets them.
_MASKED_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
# What torch has for mixing the tokens of a row, as modules and as functions.
_MIXING_MODULES = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention),
    *(nn.AvgPool1d, nn.MaxPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d),
)
_MIXING_FUNCTIONS = frozenset(
    ("conv1d", "avg_pool1d", "max_pool1d", "roll", "fft", "scaled_dot_product_attention")
)

_lean_masks: dict[type, bool] = {}
_mixes: dict[type, bool] = {}


def refusal(model: Any) -> str | None:
    """Say why a model's attention would not go through tile-attn, or return None."""
    names = _names_in_code(type(model))
    if any(name.endswith("_ATTENTION_CLASSES") for name in names):
        return "it picks its attention from a table of its own"
    if _uses_interface(type(model)):
        return None
    if any(_is_attention_layer(name, value) for name, value in names.items()):
        return "it computes attention itself, and not through transformers' AttentionInterface"
    # Each part of a larger model is checked by itself, and one with no attention may be needed.
    if model.config.sub_configs or model._supports_sdpa:
        return None
    return "it has no layer that uses transformers' AttentionInterface"


def other_mixing(model: Any, config: Any) -> str | None:
    """Say how the layers of a config mix tokens beside attention, or return None."""
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _MASKED_LAYERS:
            return f"the model's {kind} layers mix tokens in a way of their own"
    if getattr(model, "_is_stateful", False):
        return "the model carries a state from token to token"
    for module in _modules_of(model, config):
        if _mixes_tokens(type(module)):
            return f"the model's {type(module).__name__} mixes tokens outside attention"
    return None


def layers_deny(model: nn.Module, config: Any, causal: bool) -> bool:
    """Whether the layers' `is_causal` cannot stand in for a mask. Eager attention ignores it."""
    denied = False
    for module in _modules_of(model, config):
        if "is_causal" in module.__dict__:
            if module.is_causal == causal:
                return False
            denied = True
    return denied


def _modules_of(module: Any, config: Any, inside: bool = False) -> Iterator[Any]:
    """Those of the models with that config. A text's leave out towers and their projectors."""
    if hasattr(type(module), "config_class"):
        inside = module.config is config
    if inside:
        yield module
    for child in module._modules.values():
        if child is not None:
            yield from _modules_of(child, config, inside)


@_library.constant_when_compiled
def _mixes_tokens(module_class: type) -> bool:
    if module_class not in _mixes:
        methods = [each for base in module_class.__mro__ for each in vars(base).values()]
        functions = map(inspect.unwrap, filter(inspect.isfunction, methods))
        codes = [each.__code__ for each in functions if inspect.isfunction(each)]
        calls_one = any(_MIXING_FUNCTIONS.intersection(code.co_names) for code in codes)
        _mixes[module_class] = calls_one or issubclass(module_class, _MIXING_MODULES)
    return _mixes[module_class]


@_library.constant_when_compiled
def takes_lean_masks(config_class: type) -> bool:
    """Whether the models of a config take boolean masks, and none where `is_causal` says it all.

    The others add to their masks or read them in layers of their own. They get eager's masks.
    """
    if config_class not in _lean_masks:
        base = importlib.import_module("transformers").PreTrainedModel
        owners = [model for model in subclasses(base) if model.config_class is config_class]
        _lean_masks[config_class] = bool(owners) and all(map(_vouches_for_lean_masks, owners))
    return _lean_masks[config_class]


def _vouches_for_lean_masks(model: Any) -> bool:
    # Flash attention gets no causal mask either, and SDPA gets boolean ones. A model with sinks or
    # a cap cannot declare SDPA, but may declare that it passes any mask on untouched.
    passes_masks_on = model._supports_flex_attn and model._supports_attention_backend
    declared = model._supports_flash_attn and (model._supports_sdpa or passes_masks_on)
    return bool(declared) and _uses_interface(model) and not _singles_out_sdpa(model)


def _singles_out_sdpa(model: type) -> bool:
    """Code that asks for SDPA by name takes any other name to come with eager's masks."""
    try:
        return any(_ASKS_FOR_SDPA.search(inspect.getsource(file)) for file in _files(model))
    except (OSError, TypeError):
        return True


def _uses_interface(model: type) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_in_code(model)


def _names_in_code(model: type) -> dict[str, object]:
    return {name: value for file in _files(model) for name, value in vars(file).items()}


def _files(model: type) -> list[ModuleType]:
    """Those that define a model and the models that it derives from."""
    base = importlib.import_module("transformers").PreTrainedModel
    ancestors = [each for each in model.__mro__ if issubclass(each, base) and each is not base]
    names = dict.fromkeys(ancestor.__module__ for ancestor in ancestors)
    # A script that derives from one of transformers' models may import anything beside it.
    theirs = [name for name in names if name.startswith("transformers.")]
    return [sys.modules[name] for name in theirs or names if name in sys.modules]


def _is_attention_layer(name: str, value: object) -> bool:
    return "Attention" in name and isinstance(value, type) and issubclass(value, nn.Module)


def subclasses(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from subclasses(child)
