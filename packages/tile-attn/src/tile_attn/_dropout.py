"""Which weights dropout keeps. That depends on the seed and the weight's position alone.

All back ends keep the same ones, so a pass that is recomputed on another drops what the first did.
csrc/common/transform.cuh and _triton/kernels.py hold the kernels' copies of `kept`.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tile_attn import _library, _ops

_OUTCOMES = 2**15  # Of the random bits that each weight gets.
_WORD = 2**32 - 1
_MULTIPLIER = 0xD256D193
_ROUND_KEY = 0x9E3779B9


def threshold(dropout_p: float) -> int:
    """A weight is kept if its random bits are at least this."""
    return min(math.floor(dropout_p * _OUTCOMES + 0.5), _OUTCOMES - 1)


def gain(dropout_p: float) -> float:
    """The factor on what is kept, which leaves the mean weight as it was."""
    return _OUTCOMES / (_OUTCOMES - threshold(dropout_p))


def draw_seed(q: Tensor) -> Tensor:
    """Draw on q's device, so that the seed follows torch's, also when a graph replays.

    The draw stays apart from the op that uses the seed, which returns it for the backward pass. If
    that op drew, then keeping its results under selective checkpointing would skip the draw in the
    second pass, and each later dropout of the model would get other random numbers.
    """
    if torch.compiler.is_dynamo_compiling() and recomputes_draws():
        # Only inside a checkpoint is the generator set back. No two `empty` count as the same.
        seed: Tensor = checkpoint(_draw_op, torch.empty(0, device=q.device), use_reentrant=False)
        return seed
    return _draw(q)


@_library.constant_when_compiled
def recomputes_draws() -> bool:
    """Whether the compiler may save memory by drawing again in the backward pass."""
    from torch._functorch import config
    from torch.fx.traceback import get_current_meta

    in_region = any("memory_budget" in str(key) for key in get_current_meta().get("custom", ()))
    return config.activation_memory_budget < 1 or config.aggressive_recomputation or in_region


def _draw(beside: Tensor) -> Tensor:
    return torch.randint(2**62, (1,), device=beside.device)


def kept(
    seed: Tensor, dropout_p: float, corner: tuple[int, int, int], sizes: tuple[int, ...]
) -> Tensor:
    """A boolean block of the pattern, whose `sizes` are [sequences, heads, queries, keys].

    `corner` is its first sequence, query and key. Positions count within a sequence.
    """
    pattern: Tensor = _kept_op(seed, dropout_p, corner, sizes)
    return pattern


def _kept(seed: Tensor, dropout_p: float, corner: list[int], sizes: list[int]) -> Tensor:
    def count(first: int, size: int) -> Tensor:
        return torch.arange(first, first + size, device=seed.device)

    def leaders(first: int, size: int) -> Tensor:
        """The first eight of each run of 16 positions that the block meets."""
        runs = count(first // 16, (first % 16 + size + 15) // 16)
        return (16 * runs[:, None] + count(0, 8)).flatten()

    def interleave(early: Tensor, late: Tensor, axis: int) -> Tensor:
        eights = [torch.unflatten(t, axis, (t.shape[axis] // 8, 8)) for t in (early, late)]
        return torch.stack(eights, axis + 1).flatten(axis, axis + 2)

    def keeps(bits: Tensor) -> Tensor:
        return bits & (_OUTCOMES - 1) >= threshold(dropout_p)

    (sequence, query, key), (sequences, heads, queries, keys) = corner, sizes
    x, y = _scramble(seed + count(sequence, sequences)[:, None], (seed >> 32) + count(0, heads))
    # One draw serves queries q and q + 8, a word each, with keys k and k + 8, half a word each.
    words = _scramble(
        x[:, :, None, None] + leaders(query, queries)[:, None],
        y[:, :, None, None] + leaders(key, keys),
    )
    early, late = (interleave(keeps(word), keeps(word >> 16), 3) for word in words)
    block = interleave(early, late, 2).narrow(2, query % 16, queries).narrow(3, key % 16, keys)
    return block.clone(memory_format=torch.contiguous_format)


def _scramble(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Seven rounds of Philox 2x32 with a fixed key, on the low words of int64."""
    x, y = x & _WORD, y & _WORD
    for turn in range(1, 8):
        product = x * (_MULTIPLIER - 2**32)  # The true product, less x * 2^32, fits an int64.
        x, y = ((product >> 32) + x) ^ y ^ (turn * _ROUND_KEY & _WORD), product & _WORD
    return x, y


_draw_op = _ops.define_small(
    "draw_seed(Tensor beside) -> Tensor", _draw, _draw, torch.Tag.nondeterministic_seeded
)
_kept_op = _ops.define_small(
    "kept(Tensor seed, float dropout_p, SymInt[] corner, SymInt[] sizes) -> Tensor",
    _kept,
    lambda seed, dropout_p, corner, sizes: seed.new_empty(sizes, dtype=torch.bool),
)
