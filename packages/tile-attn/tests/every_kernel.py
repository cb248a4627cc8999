"""Runs each CUDA kernel of one family on small inputs, for compute-sanitizer to watch.

python every_kernel.py mma|wgmma [GROUP ...]

The suite judges the results. Under racecheck it would take hours.
"""

import argparse
import contextlib
from functools import partial

import torch
from attention_reference import paginate

import tile_attn
from tile_attn import _cuda

attention = partial(tile_attn.attention, backend="cuda")
randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def train(attend, queries, keys, dim, v_dim=None, heads=2, kv_heads=1, **options):
    q = randn(1, queries, heads, dim, requires_grad=True)
    k = randn(1, keys, kv_heads, dim, requires_grad=True)
    v = randn(1, keys, kv_heads, v_dim or dim, requires_grad=True)
    out = attend(q, k, v, **options)
    out.backward(torch.randn_like(out))


def decode(tokens, heads, dim, keys=320, v_dim=None, **options):
    k, v, table = paginate(randn(3, keys, 1, dim), randn(3, keys, 1, dim), 16)
    lengths = torch.tensor([keys - 9, 70, 0], device="cuda")
    v = v if v_dim is None else k[..., :v_dim]
    if "k_scale" in options:
        k, v = (cache.to(torch.float8_e4m3fn) for cache in (k, v))
    q = randn(3, tokens, heads, dim)
    tile_attn.decode(q, k, v, lengths, page_table=table, backend="cuda", **options)


def mixed(page_size):
    k, v, table = paginate(randn(3, 320, 1, 64), randn(3, 320, 1, 64), page_size)
    lengths, offsets = (torch.tensor(x, device="cuda") for x in ([311, 150, 9], [0, 2, 142, 142]))
    q = randn(145, 4, 64)
    tile_attn.decode(q, k, v, lengths, page_table=table, q_offsets=offsets, backend="cuda")


def plain():
    for dim, v_dim in ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)):
        train(attention, 180, 180, dim, v_dim, causal=True)
    train(attention, 49, 49, 32)
    train(attention, 130, 130, 40, 128)  # One group has no columns of q's gradient.
    train(attention, 400, 150, 64, deterministic=True, sinks=randn(2))
    train(attention, 130, 130, 64, heads=32)  # Several blocks share out the one key head.
    train(attention, 4100, 70, 64, heads=1, deterministic=True)  # And here its queries.
    # More tiles than multiprocessors, so that a persistent block takes several.
    train(attention, 70, 70, 64, heads=150, kv_heads=150)


def transformed():
    position = torch.arange(200, device="cuda")
    documents = position[:, None] // 140 == position // 140
    for dim in (64, 128, 256):
        train(attention, 200, 200, dim, mask=documents, dropout_p=0.1, deterministic=dim == 64)
    train(attention, 130, 200, 64, softcap=5.0, alibi_slopes=randn(2).abs(), window=(60, 0))

    def packed(q, k, v):
        offsets = torch.tensor([0, 30, 30, 170], device="cuda")
        return tile_attn.attention_varlen(q[0], k[0], v[0], offsets, softcap=5.0, backend="cuda")

    train(packed, 180, 180, 64)


def decoding():
    padding = torch.arange(400, device="cuda") % 300 > 20
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.ones(1, device="cuda"))
    for dim in (64, 128, 256):
        decode(1, 4, dim)
        decode(5, 8, dim, softcap=5.0)
        decode(1, 4, dim, **scales)
        decode(5, 8, dim, **scales)
        attention(randn(1, 1, 4, dim), *randn(2, 1, 400, 2, dim), mask=padding)
    decode(1, 4, 64, keys=1600, deterministic=True)
    decode(1, 20, 576, v_dim=512)
    decode(200, 20, 576, v_dim=512)  # Tiles enough that rows are not split.
    decode(1, 256, 576, keys=1600, v_dim=512)  # Columns enough that each thread merges more.
    decode(1, 20, 576, v_dim=512, softcap=5.0)
    decode(64, 32, 64, keys=160)
    mixed(16)
    mixed(5)


def wide():
    train(attention, 150, 100, 512, causal=True)
    mask = torch.rand(70, 90, device="cuda") > 0.5
    train(attention, 70, 90, 328, 264, mask=mask, dropout_p=0.1, deterministic=True)
    decode(1, 4, 512)
    decode(5, 8, 328, softcap=5.0)


GROUPS = {group.__name__: group for group in (plain, transformed, decoding, wide)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=("mma", "wgmma"))
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {', '.join(GROUPS)}")
    arguments = parser.parse_args()
    with _cuda.portable_kernels() if arguments.family == "mma" else contextlib.nullcontext():
        for name in arguments.groups:
            GROUPS[name]()
            torch.cuda.synchronize()
            print(f"ran {name}", flush=True)
