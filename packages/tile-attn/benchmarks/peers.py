"""One attention problem, and the ways in which torch can compute it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

# Takes q, k and v as [batch, length, heads, dim], and returns the output in that layout.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    window: int | None = None  # The keys that a query sees, its own included.
    lengths: Tensor | None = None  # [batch]: the keys before the padding.
    documents: Tensor | None = None  # [length]: the document of each token.
    dropout_p: float = 0.0
    softcap: float | None = None
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None  # [heads, queries, keys]

    @property
    def diagonal(self) -> int:
        return self.k.shape[1] - self.q.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def is_irregular(self) -> bool:
        return self.lengths is not None or self.documents is not None

    @property
    def hides_keys(self) -> bool:
        return self.causal or self.is_irregular

    def sees(self, row: Tensor, query: Tensor, key: Tensor, diagonal: int) -> Tensor:
        seen = key <= query + diagonal if self.causal else key >= 0
        if self.window is not None:
            seen = seen & (key > query + diagonal - self.window)
        if self.lengths is not None:
            seen = seen & (key < self.lengths[row])
        if self.documents is not None:
            seen = seen & (self.documents[query] == self.documents[key])
        return seen

    def dense_mask(self) -> Tensor:
        """As [batch, 1, queries, keys], with a size of one where nothing changes."""
        sizes = (*self.q.shape[:2], self.k.shape[1])
        row, query, key = (torch.arange(size, device="cuda") for size in sizes)
        mask = self.sees(row[:, None, None, None], query[:, None], key, self.diagonal)
        return mask.view(*[1] * (4 - mask.ndim), *mask.shape)


def _heads_first(attend: Attend, fold: int) -> Attend:
    """`fold` query heads become rows of one head, so that their keys are read once."""

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, queries, heads, dim = q.shape
        rows = q.transpose(1, 2).reshape(batch, heads // fold, fold * queries, dim)
        out = attend(rows, k.transpose(1, 2), v.transpose(1, 2))
        return out.reshape(batch, heads, queries, -1).transpose(1, 2)

    return call


def _sdpa(name: str, problem: Problem, fold: int) -> Attend | None:
    if problem.softcap is not None or problem.sinks is not None:
        return None
    # This one takes no grouped heads, and gigabytes of copies would crowd out the other workloads.
    if name == "efficient" and problem.k.nbytes * problem.group // fold > 2**32:
        return None
    plain = not (problem.is_irregular or problem.window or problem.diagonal)
    flagged = problem.causal and plain and problem.slopes is None
    mask = problem.dense_mask() if problem.hides_keys and not flagged else None
    if problem.slopes is not None:
        position = torch.arange(problem.q.shape[1], device="cuda")
        bias = -problem.slopes[:, None, None] * (position - position[:, None]).abs()
        mask = bias.masked_fill(~mask, -math.inf).to(problem.q.dtype)
    if mask is not None and mask.shape[2] > 1:
        mask = mask.repeat(1, 1, fold, 1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        group = q.shape[1] // k.shape[1]
        if name == "efficient" and group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        with sdpa_kernel(SDPA_BACKENDS[name]):
            return scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=mask if problem.bias is None else problem.bias[None],
                dropout_p=problem.dropout_p,
                is_causal=flagged,
                enable_gqa=k.shape[1] != q.shape[1],
            )

    return _heads_first(attend, fold)


def _flash(problem: Problem, fold: int) -> Attend | None:
    """SDPA hides this back end's window and its bottom-right diagonal, so those go to its op."""
    adjusted = (problem.softcap, problem.slopes, problem.sinks) != (None, None, None)
    banded = problem.causal and (problem.window or problem.diagonal)
    if fold > 1 or adjusted or problem.is_irregular or not banded:
        return _sdpa("flash", problem, fold)
    window = {}
    if problem.window:
        window = {"window_size_left": problem.window - 1, "window_size_right": 0}
    return lambda q, k, v: torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False, **window
    )[0]


def _flex(problem: Problem, fold: int) -> Attend | None:
    # It folds the heads of a few queries by itself, and takes minutes to refuse very wide ones.
    if problem.dropout_p or fold > 1 or problem.q.shape[3] > 256:
        return None
    batch, queries = problem.q.shape[:2]
    diagonal = problem.diagonal
    blocks = None
    if problem.hides_keys:
        blocks = create_block_mask(
            lambda row, _, query, key: problem.sees(row, query, key, diagonal),
            *(batch, None, queries, problem.k.shape[1]),
        )

    def adjust(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if problem.softcap is not None:
            score = problem.softcap * torch.tanh(score / problem.softcap)
        if problem.slopes is not None:
            score = score - problem.slopes[head] * (query - key)
        if problem.bias is not None:
            score = score + problem.bias[head, query, key]
        return score

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if problem.sinks is None:
            return flex_attention(q, k, v, adjust, blocks, enable_gqa=True)
        out, lse = flex_attention(q, k, v, adjust, blocks, enable_gqa=True, return_lse=True)
        return (out * torch.sigmoid(lse - problem.sinks[:, None])[..., None]).to(out.dtype)

    return _heads_first(torch.compile(attend, dynamic=False), fold)


def _two_products(problem: Problem, fold: int) -> Attend | None:
    if fold == 1 or problem.hides_keys:
        return None
    scale = problem.q.shape[3] ** -0.5
    return _heads_first(lambda q, k, v: (q * scale @ k.mT).softmax(-1) @ v, fold)


PEERS = {
    "cuDNN": partial(_sdpa, "cuDNN"),
    "flash": _flash,
    "efficient": partial(_sdpa, "efficient"),
    "Flex": _flex,
    "two bmm": _two_products,
}
