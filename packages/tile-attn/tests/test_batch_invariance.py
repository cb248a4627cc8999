"""With `deterministic=True`, `decode` gives a row the same bits in any batch."""

from itertools import accumulate, pairwise

import pytest
import torch
from attention_reference import paginate

import tile_attn

PAGE_SIZE = 16
LATENT = {"heads": 16, "kv_heads": 1, "dim": 576, "latent": 512}


class Server:
    """Requests, each with its new tokens and its keys, that can be batched in any way."""

    def __init__(self, target, rows, *, latent=None, fp8=False, options=(), **shape):
        self.target, self.rows, self.options = target, rows, dict(options)
        longest = max(keys for _, keys in rows)
        q, k, v = target.inputs(1, longest + -longest % PAGE_SIZE, batch=len(rows), **shape)
        self.queries = [target.randn(tokens, *q.shape[2:], dtype=q.dtype) for tokens, _ in rows]
        if fp8:
            k, v = (cache.to(torch.float8_e4m3fn) for cache in (k, v))
            scale = torch.tensor(0.7, device=target.device)
            self.options |= {"k_scale": scale, "v_scale": scale}
        self.k, v, self.table = paginate(k, v, PAGE_SIZE)
        self.v = self.k[..., :latent] if latent else v

    def step(self, requests, *, mixed=False, tight=False):
        """Each request's output and log-sum-exp. A tight table just holds the longest."""
        counts, lengths = zip(*(self.rows[request] for request in requests), strict=True)
        offsets = list(accumulate(counts, initial=0))
        table = self.table[requests]
        queries = [self.queries[request] for request in requests]
        out, lse = tile_attn.decode(
            torch.cat(queries) if mixed else torch.stack(queries),
            *(self.k, self.v, torch.tensor(lengths, device=table.device)),
            page_table=table[:, : max(lengths) // PAGE_SIZE + 1] if tight else table,
            q_offsets=torch.tensor(offsets, device=table.device) if mixed else None,
            deterministic=True,
            return_lse=True,
            backend=self.target.backend,
            **self.options,
        )
        if mixed:
            return [(out[start:end], lse[:, start:end]) for start, end in pairwise(offsets)]
        return list(zip(out, lse, strict=True))

    def assert_invariant(self, batches, *, mixed=False, tight=True):
        alone = [self.step([row], mixed=mixed, tight=tight)[0] for row in range(len(self.rows))]
        for batch in batches:
            for row, results in zip(batch, self.step(batch, mixed=mixed), strict=True):
                assert all(map(torch.equal, results, alone[row])), (self.rows[row], len(batch))


SHAPES = {
    "dim 64": {},
    "dim 128": {"heads": 32, "kv_heads": 8, "dim": 128},
    "dim 256": {"heads": 2, "dim": 256, "dtype": torch.float16},
    "dim 512": {"heads": 16, "dim": 512},
    "odd group": {"heads": 7, "kv_heads": 1},
    "tall": {"heads": 40, "kv_heads": 1, "dim": 128},
    "fp8": {"dim": 128, "fp8": True},
    "tall fp8": {"heads": 40, "kv_heads": 1, "fp8": True},
    "latent": LATENT,
    "latent window": LATENT | {"options": {"window": (1500, 0)}},
    "window": {"options": {"window": (1500, 0)}},
    "softcap": {"options": {"softcap": 5.0, "causal": False}},
}
LENGTHS = [0, 15, 300, 1025, 2500, 4096, 40000]
EVERY = list(range(len(LENGTHS)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("tokens", [1, 4, 70])
def test_rows_of_equally_many_tokens(kernel, shape, tokens):
    server = Server(kernel, [(tokens, keys) for keys in LENGTHS], **SHAPES[shape])
    server.assert_invariant([EVERY, [5, 5, 5], [6, 2], EVERY[::-1] * 10, EVERY[:5] * 60])


@pytest.mark.parametrize("shape", SHAPES)
def test_mixed_batches(kernel, shape):
    rows = [(1, 40000), (1, 700), (2, 2500), (8, 1025), (9, 4096), (70, 70), (300, 3000)]
    server = Server(kernel, rows, **SHAPES[shape])
    server.assert_invariant([EVERY, [0, 1] * 20, [3, 2, 1], [6, 1], EVERY[::-1] * 10], mixed=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_decode_is_the_same_with_and_without_offsets(kernel, shape):
    server = Server(kernel, [*((1, keys) for keys in LENGTHS), (200, 900)], **SHAPES[shape])
    mixed = server.step([*EVERY, len(EVERY)], mixed=True)
    for results, others in zip(server.step(EVERY), mixed[:-1], strict=True):
        assert all(map(torch.equal, results, others))


@pytest.mark.parametrize("mixed", [False, True])
def test_every_back_end_with_one_width_of_table(decoder, mixed):
    if mixed and decoder.backend == "triton":
        pytest.skip("Triton takes no mixed batch")
    server = Server(decoder, [(2, 0), (2, 33), (2, 150)])
    server.assert_invariant([[0, 1, 2], [2, 1] * 2], mixed=mixed, tight=False)
