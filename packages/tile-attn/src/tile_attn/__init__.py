"""Fast, memory-efficient attention for PyTorch."""

from tile_attn._attention import attention, attention_varlen
from tile_attn._decode import decode
from tile_attn._explain import explain
from tile_attn._faults import synchronize
from tile_attn._library import VERSION as __version__
from tile_attn._merge import merge
from tile_attn._transformers import register_transformers

__all__ = [
    "__version__",
    "attention",
    "attention_varlen",
    "decode",
    "explain",
    "merge",
    "register_transformers",
    "synchronize",
]
