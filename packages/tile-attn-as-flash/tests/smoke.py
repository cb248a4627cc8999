"""Checks an installed tile-attn-as-flash, on a machine that needs no GPU."""

import sys
from importlib import metadata

import torch


def main() -> None:
    if not any("tile_attn_as_flash" in type(finder).__module__ for finder in sys.meta_path):
        sys.exit("tile-attn-as-flash did not start by itself")
    import flash_attn

    q, k, v = torch.randn(3, 2, 9, 4, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(t.transpose(1, 2) for t in (q, k, v)), is_causal=True
    )
    out = flash_attn.flash_attn_func(q, k, v, causal=True)
    torch.testing.assert_close(out, expected.transpose(1, 2))
    print(f"{flash_attn.__provider__} on tile-attn {metadata.version('tile-attn')}")


if __name__ == "__main__":
    main()
