"""The float64 reference, and the rule by which every back end is judged against it."""

import math
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tile_attn

# Room for float32 sums taken in another order, where PyTorch happens to be exact.
FLOOR = 1e-5


@dataclass(frozen=True)
class Target:
    """A back end on a device."""

    backend: str
    device: str
    gradients: bool
    dtype: torch.dtype = torch.bfloat16

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device).to(dtype or self.dtype)

    def inputs(self, queries, keys, *, batch=2, heads=4, kv_heads=2, dim=64, dtype=None):
        q = self.randn(batch, queries, heads, dim, dtype=dtype)
        k = self.randn(batch, keys, kv_heads, dim, dtype=dtype)
        return q, k, self.randn(*k.shape, dtype=dtype)

    def attention(self, q, k, v, **options):
        return tile_attn.attention(q, k, v, backend=self.backend, **options)

    def check(self, q, k, v, **options):
        """Judge the output, the log-sum-exp and, where the target has them, the gradients."""
        self.compare(
            lambda *qkv: self.attention(*qkv, return_lse=True, **options),
            lambda attend, *qkv: attend(*qkv, **options),
            (q, k, v),
        )

    def compare(self, ours, through, inputs):
        """Judge `ours(*inputs)`. `through(attend, *inputs)` is the same by way of `attend`."""
        leaves = [t.detach().requires_grad_(self.gradients) for t in inputs]
        precise = [t.detach().double().requires_grad_(self.gradients) for t in inputs]
        self.poison_allocator()
        out, lse = ours(*leaves)
        exact, exact_lse = through(reference, *precise)
        peer, _ = through(pytorch_attention, *leaves)
        assert out.dtype == inputs[0].dtype
        assert out.is_contiguous()
        assert_as_accurate("out", out, peer, exact)
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-5)
        if self.gradients:
            upstream = torch.randn_like(out)
            self.poison_allocator()
            gradients = (
                torch.autograd.grad(out, leaves, upstream),
                torch.autograd.grad(peer, leaves, upstream),
                torch.autograd.grad(exact, precise, upstream.double()),
            )
            for name, *triple in zip(
                ("dq", "dk", "dv", "dsinks")[: len(inputs)], *gradients, strict=True
            ):
                assert_as_accurate(name, *triple)

    def poison_allocator(self):
        """Leave NaN in the memory that the next tensors will get, in both of torch's pools."""
        if self.device == "cuda":
            sizes = [2**n for n in range(8, 25)] * 3
            held = [
                torch.full((size,), math.nan, dtype=torch.half, device="cuda") for size in sizes
            ]
            del held


def assert_as_accurate(name, ours, peer, exact):
    """Allow twice the error of PyTorch's own attention in the same precision."""
    assert ours.shape == exact.shape, name
    if exact.numel() == 0:
        return
    error, peer_error = (ours.double() - exact).abs(), (peer.double() - exact).abs()
    typical, peer_typical = (e.square().mean().sqrt().item() for e in (error, peer_error))
    assert typical <= 2 * peer_typical + FLOOR, f"{name}: root mean square error"
    # The worst element is a matter of luck in rounding, which the peer may have had.
    rounding = torch.finfo(ours.dtype).eps / 2 * exact.abs().max().item()
    worst = max(peer_error.max().item(), rounding)
    assert error.max().item() <= 2 * worst + FLOOR, f"{name}: largest error"


def bias_of(q, k, *, causal=False, window=None, alibi_slopes=None, mask=None):
    """Everything that is added to the scores, in float64."""
    queries, keys = q.shape[1], k.shape[1]
    row = torch.arange(queries, device=q.device)[:, None] + keys - queries
    column = torch.arange(keys, device=q.device)
    bias = torch.zeros(1, 1, queries, keys, dtype=torch.float64, device=q.device)
    left, right = window or (None, None)
    if causal:
        bias = bias.masked_fill(column > row, -math.inf)
    if left is not None:
        bias = bias.masked_fill(column < row - left, -math.inf)
    if right is not None:
        bias = bias.masked_fill(column > row + right, -math.inf)
    if alibi_slopes is not None:
        bias = bias - alibi_slopes[..., None, None].double() * (column - row).abs()
    if mask is not None:
        bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
    return bias


def heads_first(q, k, v):
    group = q.shape[2] // k.shape[2]
    expanded = (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2))
    return [t.transpose(1, 2).clone(memory_format=torch.contiguous_format) for t in expanded]


def with_sinks(columns, sinks):
    """Scores or biases with one more column, which holds each head's sink."""
    batch, _, queries, _ = columns.shape
    sinks = sinks.to(columns.dtype)[:, None, None].expand(batch, -1, queries, 1)
    return torch.cat([columns.expand(-1, sinks.shape[1], -1, -1), sinks], dim=-1)


def with_zero_row(tensor):
    batch, heads, _, columns = tensor.shape
    return torch.cat([tensor, tensor.new_zeros(batch, heads, 1, columns)], dim=2)


def reference(q, k, v, *, scale=None, softcap=None, sinks=None, **masks):
    """Attention by its definition, in the precision of the inputs."""
    bias = bias_of(q, k, **masks).to(q.dtype)
    q, k, v = heads_first(q, k, v)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if sinks is not None:
        scores, bias, v = with_zero_row(scores.mT).mT, with_sinks(bias, sinks), with_zero_row(v)
    blind = (bias == -math.inf).all(-1, keepdim=True)
    scores = scores + bias.masked_fill(blind, 0)
    out = scores.softmax(-1).masked_fill(blind, 0) @ v
    return out.transpose(1, 2), scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def pytorch_attention(q, k, v, *, scale=None, softcap=None, sinks=None, **masks):
    """PyTorch's own attention, wherever it can express the call. It has no log-sum-exp."""
    lse = q.new_zeros(q.shape[0], q.shape[2], q.shape[1])
    if softcap is not None or 0 in (q.numel(), k.numel()) or max(q.shape[0], q.shape[2]) > 65535:
        return reference(q, k, v, scale=scale, softcap=softcap, sinks=sinks, **masks)[0], lse
    bias = bias_of(q, k, **masks).to(q.dtype)
    q, k, v = heads_first(q, k, v)
    if sinks is not None:
        k, v, bias = with_zero_row(k), with_zero_row(v), with_sinks(bias, sinks)
    blind = (bias == -math.inf).all(-1, keepdim=True)
    # cuDNN is left out only because it compiles a kernel for every shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = scaled_dot_product_attention(
            q, k, v, attn_mask=bias.masked_fill(blind, 0), scale=scale
        )
    return out.masked_fill(blind, 0).transpose(1, 2), lse


def assert_near(actual, expected):
    """For results that differ by a few roundings, where a fault would change them wholly."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs).norm() <= 0.01 * theirs.double().norm()


def leaves(inputs):
    return [t.requires_grad_() for t in inputs]


def paginate(k, v, page_size):
    """Scatter a contiguous cache over shuffled pages."""
    batch, capacity = k.shape[:2]
    table = torch.randperm(batch * capacity // page_size, device=k.device)
    # torch 2.9 cannot index fp8 on the CPU.
    plain = (t.view(torch.uint8) if t.element_size() == 1 else t for t in (k, v))
    pages = (t.reshape(-1, page_size, *t.shape[2:])[table.argsort()] for t in plain)
    return *(t.view(k.dtype) if t.dtype == torch.uint8 else t for t in pages), table.view(batch, -1)
