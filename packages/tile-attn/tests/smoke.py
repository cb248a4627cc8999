"""Checks an installed tile-attn, compiled or pure, on a machine that needs no GPU or driver."""

import sys
from importlib import metadata

import torch

import tile_attn
from tile_attn import _library


def check_library() -> None:
    if _library.LOAD_FAILURE is not None:
        sys.exit(_library.LOAD_FAILURE)
    for op in ("probe", "forward", "backward", "decode"):
        if not hasattr(torch.ops.tile_attn, op):
            sys.exit(f"the library did not register tile_attn::{op}")

    # A library linked with its own unwinder aborts the process here.
    q = torch.zeros(1, 1, 1, 8)
    try:
        torch.ops.tile_attn.forward(q, q, q, None, None, 1.0, -1, -1, False, None, None, None)
    except RuntimeError as error:
        if "q must be a CUDA tensor" not in str(error):
            raise
    else:
        sys.exit("the library accepted a CPU tensor")


def check_cpu_call() -> None:
    q, k, v = torch.randn(3, 2, 9, 4, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(t.transpose(1, 2) for t in (q, k, v)), is_causal=True
    )
    torch.testing.assert_close(tile_attn.attention(q, k, v, causal=True), expected.transpose(1, 2))


def main() -> None:
    # Going by the wheel's tag catches a platform wheel whose library is missing.
    pure = "py3-none-any" in (metadata.distribution("tile-attn").read_text("WHEEL") or "")
    if not pure:
        check_library()
    check_cpu_call()
    kind = "pure Python" if pure else "library loaded"
    print(f"tile-attn {tile_attn.__version__} on torch {torch.__version__}: {kind}")


if __name__ == "__main__":
    main()
