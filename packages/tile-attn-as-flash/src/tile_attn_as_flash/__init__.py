"""Runs code that imports `flash_attn` on tile-attn, unless a real flash-attn is installed."""

# The release of flash-attn whose signatures and results this package has.
FLASH_ATTN_VERSION = "2.8.3"

__all__ = ["FLASH_ATTN_VERSION"]
