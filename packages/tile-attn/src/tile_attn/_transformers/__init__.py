"""tile-attn as an attention implementation of Hugging Face transformers."""

from tile_attn._transformers.register import register_transformers

__all__ = ["register_transformers"]
