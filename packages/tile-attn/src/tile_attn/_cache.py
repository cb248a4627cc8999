"""Key-value caches, for the code that cannot read one in place."""

from typing import Any

import torch
from torch import Tensor

from tile_attn._call import CACHE, SCALES, UNLIMITED, Call
from tile_attn._faults import Fault, report


def locate(
    cache: Tensor, page_table: Tensor | None, rows: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """The indices into a cache's first two axes of the given slots of the given rows."""
    if page_table is None:
        return rows, slots
    page_size = max(cache.shape[1], 1)
    return page_table[rows, slots // page_size], slots % page_size


def capacity(cache: Tensor, page_table: Tensor | None) -> int:
    """The slots of each row."""
    return cache.shape[1] * (1 if page_table is None else page_table.shape[1])


def one_row(call: Call, row: int) -> Call:
    """Leave a call only the cache of one row."""
    names = CACHE if call.page_table is not None else (*CACHE, "k", "v")
    tensors = {name: getattr(call, name) for name in names}
    return call._replace(**{name: t[row, None] for name, t in tensors.items() if t is not None})


def as_dense(call: Call) -> Call:
    """Express a call on a cache as a dense one with a mask, without reading lengths on the host.

    Each row's keys are copied so that they end at the last column. The diagonal is then the same
    in every row, and all other options keep their meaning.
    """
    if call.lengths is None:
        return call
    batch, queries = call.q.shape[:2]
    device = call.q.device
    room = capacity(call.k, call.page_table)
    visible = room if call.left == UNLIMITED else min(room, call.left + queries)
    ends = call.lengths.clamp(0, room)
    wrong = ends != call.lengths
    if call.starts is not None:
        wrong = wrong | ((call.starts < 0) & (ends > 0))
    ends = report(ends, wrong, Fault.LENGTHS)[:, None]
    slots = ends - visible + torch.arange(visible, device=device)
    used = slots >= (0 if call.starts is None else call.starts.clamp(min=0)[:, None])

    # Columns with no key read the row's last slot again. In an empty row even that may hold NaN,
    # which a zero weight would not cancel.
    slots = torch.where(used, slots, (ends - 1).clamp(min=0))
    pages, slots = locate(
        call.k, call.page_table, torch.arange(batch, device=device)[:, None], slots
    )
    if call.page_table is not None:
        real = pages.clamp(0, call.k.shape[0] - 1)
        pages = report(real, used & (real != pages), Fault.PAGES)

    k, v = _read(call.k, call.k_scale, pages, slots), _read(call.v, call.v_scale, pages, slots)
    k, v = (rows.masked_fill(~used[..., None, None], 0) for rows in (k, v))
    unused: dict[str, Any] = dict.fromkeys((*CACHE, *SCALES))
    return call._replace(k=k, v=v, mask=used[:, None, None], **unused)


def _read(cache: Tensor, scale: Tensor | None, pages: Tensor, slots: Tensor) -> Tensor:
    if scale is None:
        return cache[pages, slots]
    # As bytes, since torch 2.9 cannot index fp8 on the CPU.
    return cache.view(torch.uint8)[pages, slots].view(cache.dtype).float() * scale[:, None]
