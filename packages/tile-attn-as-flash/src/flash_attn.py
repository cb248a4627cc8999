"""Not flash-attn: this file of tile-attn-as-flash loads the package that `flash_attn` stands for.

It is a module and not a package, so it shares no file with a real flash-attn.
"""

from tile_attn_as_flash import _finding

_finding.load()
