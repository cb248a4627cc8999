"""Not flash-attn: this is tile-attn-as-flash, which has its interface and runs on tile-attn."""

from tile_attn_as_flash import FLASH_ATTN_VERSION, _libraries

from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

# Programs choose their arguments by this, and some split it into numbers, so it has no label.
__version__ = FLASH_ATTN_VERSION
__provider__ = "tile-attn-as-flash"

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_libraries.tell_them()  # For where neither the .pth file nor torch has.
