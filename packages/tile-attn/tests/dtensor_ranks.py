"""Run by test_dtensor.py: four ranks on the CPU compare sharded calls with whole ones."""

import os
import sys

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import tile_attn

RANKS = 4
BATCH, HEADS, LENGTH = Shard(0), Shard(2), Shard(1)
WHOLE = [Replicate(), Replicate()]


def compare(mesh, attend, *pairs):
    """Each pair is a tensor and its placements, or None to pass it as a plain tensor."""
    whole = [tensor.double().requires_grad_() for tensor, _ in pairs]
    parts = [
        (t.clone() if placements is None else distribute_tensor(t, mesh, placements))
        .detach()
        .requires_grad_()
        for t, (_, placements) in zip((t.detach() for t in whole), pairs, strict=True)
    ]
    expected, results = attend(*whole), [t.full_tensor() for t in attend(*parts)]
    torch.testing.assert_close(results, list(expected))
    for outputs in (expected, results):
        sum(t.square().sum() for t in outputs).backward()
    for part, tensor, (_, placements) in zip(parts, whole, pairs, strict=True):
        gradient = part.grad if placements is None else part.grad.full_tensor()
        torch.testing.assert_close(gradient, tensor.grad)


def dense(q, k, v, sinks, slopes, mask):
    options = {"sinks": sinks, "alibi_slopes": slopes, "mask": mask}
    return tile_attn.attention(q, k, v, causal=True, return_lse=True, **options)


def packed(q, k, v):
    return tile_attn.attention_varlen(q, k, v, torch.tensor([0, 2, 6]), return_lse=True)


def paged(q, k, v):
    lengths, table = torch.tensor([5, 2, 6]), torch.tensor([[4, 1], [0, 2], [5, 3]])
    return tile_attn.decode(q, k, v, lengths, page_table=table, return_lse=True)


def mixed(q, k, v):
    lengths, offsets = torch.tensor([5, 2, 6]), torch.tensor([0, 1, 2, 6])
    return tile_attn.decode(q, k, v, lengths, q_offsets=offsets, return_lse=True)


def fp8(q, k_scale, v_scale):
    cache = torch.linspace(-3, 3, 144).sin().view(3, 6, 2, 4).to(torch.float8_e4m3fn)
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    return tile_attn.decode(q, cache, cache, torch.tensor([5, 2, 6]), return_lse=True, **scales)


def run_rank(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (2, 2))
    for heads, kv_heads, of_q, of_kv in [
        (4, 2, [BATCH, HEADS], [BATCH, HEADS]),
        (4, 1, [BATCH, HEADS], [BATCH, Replicate()]),
        (12, 3, [HEADS, HEADS], WHOLE),
        (3, 3, [HEADS, LENGTH], [LENGTH, BATCH]),
    ]:
        compare(
            mesh,
            dense,
            (torch.randn(3, 6, heads, 4), of_q),
            *((torch.randn(3, 8, kv_heads, 4), of_kv) for _ in "kv"),
            (torch.randn(heads), WHOLE),
            (torch.rand(heads), None),
            (torch.randn(3, 1, 6, 8), None),
        )
    compare(mesh, packed, *((torch.randn(6, 4, 4), [Shard(0), Shard(1)]) for _ in "qkv"))
    caches = ((torch.randn(6, 3, 2, 4), [Replicate(), HEADS]) for _ in "kv")
    compare(mesh, paged, (torch.randn(3, 1, 4, 4), [BATCH, HEADS]), *caches)
    caches = ((torch.randn(3, 6, 2, 4), [BATCH, HEADS]) for _ in "kv")
    compare(mesh, mixed, (torch.randn(6, 4, 4), [Shard(0), Shard(1)]), *caches)
    q, scales = torch.randn(3, 1, 4, 4), torch.rand(2, 2)
    sharded = fp8(distribute_tensor(q, mesh, [HEADS, HEADS]), *scales)
    torch.testing.assert_close([t.full_tensor() for t in sharded], list(fp8(q, *scales)))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    print(f"rank {rank} agrees", flush=True)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, start_method="fork")
