"""The inputs of one step of a server: shuffled pages, ragged rows and a wide page table."""

import math
import random
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from timing import Work
from torch import Tensor

import tile_attn

TABLE_TOKENS = 32768  # A server's page table has room for its longest request in every row.
LATENT_DIM, LATENT_V_DIM = 576, 512

Row = tuple[int, int]  # New tokens, and keys.
Heads = tuple[int, int, int]  # Query heads, key heads, and dim.
GROUPED: Heads = (32, 8, 128)


def log_normal(rows: int, median: int) -> list[int]:
    draw = partial(random.Random(0).lognormvariate, math.log(median), 1)
    return [min(math.ceil(draw()), TABLE_TOKENS) for _ in range(rows)]


def decodes(lengths: list[int], tokens: int = 1) -> list[Row]:
    return [(tokens, length) for length in lengths]


def evened(rows: list[Row]) -> list[Row]:
    """As many keys, in rows of one length."""
    mean = sum(keys for _, keys in rows) // len(rows)
    return [(tokens, mean) for tokens, _ in rows]


# Decodes from a latent cache: what the rows are called, their lengths, and the heads.
LATENT: list[tuple[str, list[int], Heads]] = [
    ("32 rows of 4096", [4096] * 32, (128, 1, LATENT_DIM)),
    ("128 rows of 4096", [4096] * 128, (128, 1, LATENT_DIM)),
    ("128 rows of 4096", [4096] * 128, (16, 1, LATENT_DIM)),
    ("64 log-normal rows", log_normal(64, 2000), (128, 1, LATENT_DIM)),
]

# The decodes and the prefills of each step.
MIXED: dict[str, tuple[list[Row], list[Row]]] = {
    "64 decodes of 4096, and a prompt of 512": (decodes([4096] * 64), [(512, 512)]),
    "64 log-normal decodes, and a prompt of 2048": (decodes(log_normal(64, 2000)), [(2048, 2048)]),
    "64 log-normal decodes, and the last 512 of 8192": (
        decodes(log_normal(64, 2000)),
        [(512, 8192)],
    ),
    "16 log-normal decodes, and four prompts of 1000": (
        decodes(log_normal(16, 2000)),
        [(1000, 1000)] * 4,
    ),
    "256 log-normal decodes, and the last 128 of 4096": (
        decodes(log_normal(256, 2000)),
        [(128, 4096)],
    ),
    "64 log-normal rows of 4 tokens, and a prompt of 1024": (
        decodes(log_normal(64, 2000), 4),
        [(1024, 1024)],
    ),
    "64 log-normal decodes alone": (decodes(log_normal(64, 2000)), []),
}


class Step(NamedTuple):
    q: Tensor  # [new tokens, heads, dim]
    k: Tensor
    v: Tensor
    lengths: Tensor
    page_table: Tensor
    q_offsets: Tensor

    @classmethod
    def of(cls, rows: list[Row], heads: Heads = GROUPED, width: int = TABLE_TOKENS) -> "Step":
        """A step whose table is `width` tokens wide."""
        q_heads, kv_heads, dim = heads
        randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        integers = partial(torch.tensor, device="cuda", dtype=torch.int32)
        page_size = 64 if dim == LATENT_DIM else 16
        offsets = [0, *accumulate(tokens for tokens, _ in rows)]
        lengths = integers([keys for _, keys in rows])
        used = torch.arange(0, width, page_size, device="cuda") < lengths[:, None]
        pages = torch.randperm(int(used.sum()), device="cuda", dtype=torch.int32)
        table = torch.zeros_like(used, dtype=torch.int32).masked_scatter(used, pages)
        q, k = randn(offsets[-1], q_heads, dim), randn(len(pages), page_size, kv_heads, dim)
        v = k[..., :LATENT_V_DIM] if dim == LATENT_DIM else torch.randn_like(k)
        return cls(q, k, v, lengths, table, integers(offsets))

    @property
    def dense_q(self) -> Tensor:
        """For rows that have equally many new tokens."""
        return self.q.unflatten(0, (len(self.lengths), -1))

    def dense(self) -> Work:
        return self._decode(self.dense_q)

    def mixed(self) -> Work:
        return self._decode(self.q, q_offsets=self.q_offsets)

    def _decode(self, q: Tensor, **options: Tensor) -> Work:
        if self.k.dtype == torch.float8_e4m3fn:
            options |= dict.fromkeys(("k_scale", "v_scale"), torch.ones((), device="cuda"))
        inputs = (q, self.k, self.v, self.lengths)
        return partial(
            tile_attn.decode, *inputs, page_table=self.page_table, backend="cuda", **options
        )

    def in_fp8(self) -> "Step":
        return self._replace(k=self.k.to(torch.float8_e4m3fn), v=self.v.to(torch.float8_e4m3fn))
