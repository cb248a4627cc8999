"""How each attention library outside torch runs each kind of work.

A method yields every way in which its library could well run the work, and none if it can't.
What a server would plan once for all the layers of a step is planned here, before the timing.
"""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Iterable
from functools import cached_property, partial
from types import ModuleType
from typing import NamedTuple

import torch
from steps import LATENT_DIM, LATENT_V_DIM, Step
from suites import backward_pass
from timing import Work
from torch import Tensor

Ways = Iterable[Work]


class Peer:
    name: str
    module: str
    distribution: str

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    @property
    def version(self) -> str:
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return ""

    @cached_property
    def api(self) -> ModuleType:
        return importlib.import_module(self.module)

    def forward(self, inputs: list[Tensor], causal: bool) -> Ways:
        return ()

    def backward(self, inputs: list[Tensor], upstream: Tensor, **options: bool) -> Ways:
        return ()

    def decode(self, step: Step) -> Ways:
        return ()

    def fp8_decode(self, step: Step) -> Ways:
        """The cache is in fp8 with scales of 1, and the queries are not."""
        return ()

    def mixed(self, step: Step) -> Ways:
        return ()

    def latent(self, step: Step) -> Ways:
        return ()


def most_new_tokens(step: Step) -> int:
    return int(step.q_offsets.diff().max())


def table_tokens(step: Step) -> int:
    return step.page_table.shape[1] * step.k.shape[1]


class FlashAttention(Peer):
    def attend(self, *inputs: Tensor, **options: bool) -> Tensor:
        return self.api.flash_attn_func(*inputs, **options)

    def forward(self, inputs: list[Tensor], causal: bool) -> Ways:
        yield partial(self.attend, *inputs, causal=causal)

    def backward(self, inputs: list[Tensor], upstream: Tensor, **options: bool) -> Ways:
        yield backward_pass(partial(self.attend, **options), inputs, upstream)


class FlashAttention3(FlashAttention):
    name, module, distribution = "FlashAttention-3", "flash_attn_interface", "flash-attn-3"

    def decode(self, step: Step) -> Ways:
        return self._paged(step, step.dense_q, step.k)

    def mixed(self, step: Step) -> Ways:
        return self._paged(step, step.q, step.k, offsets=step.q_offsets)

    def latent(self, step: Step) -> Ways:
        """It takes apart the dims that keys share with values, and the rest."""
        shared, rest = step.dense_q.tensor_split([LATENT_V_DIM], dim=-1)
        return self._paged(step, rest, step.k[..., LATENT_V_DIM:], qv=shared)

    def _paged(
        self, step: Step, q: Tensor, k: Tensor, offsets: Tensor | None = None, **extra: Tensor
    ) -> Ways:
        rows = {
            "cache_seqlens": step.lengths,
            "cu_seqlens_q": offsets,
            "max_seqlen_q": most_new_tokens(step),
            "causal": True,
        }
        attend = partial(
            self.api.flash_attn_with_kvcache, q, k, step.v, page_table=step.page_table, **rows
        )
        yield partial(attend, **extra)
        # Its own bound on the splits (0) is low when a step has a prefill.
        for splits in (0, 32):
            plan = self.api.get_scheduler_metadata(
                batch_size=len(step.lengths),
                max_seqlen_k=table_tokens(step),
                num_heads_q=q.shape[-2],
                num_heads_kv=k.shape[2],
                headdim=k.shape[3],
                headdim_v=step.v.shape[3],
                page_size=k.shape[1],
                num_splits=splits,
                **rows,
            )
            yield partial(attend, scheduler_metadata=plan, num_splits=splits, **extra)


class FlashAttention4(FlashAttention):
    name, module, distribution = "FlashAttention-4", "flash_attn.cute", "flash-attn-4"

    @property
    def installed(self) -> bool:
        return bool(self.version)  # FlashAttention-2 owns the same top-level package.

    def attend(self, *inputs: Tensor, **options: bool) -> Tensor:
        return self.api.flash_attn_func(*inputs, **options)[0]

    def decode(self, step: Step) -> Ways:
        return self._paged(step, step.dense_q)

    def mixed(self, step: Step) -> Ways:
        return self._paged(step, step.q, cu_seqlens_q=step.q_offsets, causal=True)

    def _paged(self, step: Step, q: Tensor, **options: object) -> Ways:
        options |= {"seqused_k": step.lengths, "page_table": step.page_table}
        options |= {"max_seqlen_q": most_new_tokens(step), "max_seqlen_k": table_tokens(step)}
        yield lambda: self.api.flash_attn_varlen_func(q, step.k, step.v, **options)[0]


class PageList(NamedTuple):
    """A page table without its unused entries."""

    offsets: Tensor
    pages: Tensor
    in_last_page: Tensor

    @classmethod
    def of(cls, step: Step) -> "PageList":
        size = step.k.shape[1]
        starts = torch.arange(0, table_tokens(step), size, device=step.lengths.device)
        used = starts < step.lengths[:, None]
        offsets = torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0)).int()
        return cls(offsets, step.page_table[used], (step.lengths - 1) % size + 1)


class FlashInfer(Peer):
    name, module, distribution = "FlashInfer", "flashinfer", "flashinfer-python"

    def forward(self, inputs: list[Tensor], causal: bool) -> Ways:
        q, k, _ = inputs
        rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        wrapper = self.api.BatchPrefillWithRaggedKVCacheWrapper(self._scratch(q), backend="fa3")
        offsets, heads = (rows * q.shape[1], rows * k.shape[1]), (q.shape[2], *k.shape[2:])
        wrapper.plan(*offsets, *heads, causal=causal, **self._types(q, k))
        yield partial(wrapper.run, *(each.flatten(0, 1) for each in inputs))

    def decode(self, step: Step) -> Ways:
        yield self._one_token(step)
        yield self._balanced(step)

    def fp8_decode(self, step: Step) -> Ways:
        yield self._one_token(step)

    def mixed(self, step: Step) -> Ways:
        q, k, v = step.q, step.k, step.v
        wrapper = self.api.BatchPrefillWithPagedKVCacheWrapper(self._scratch(q), backend="fa3")
        sizes = (q.shape[1], *k.shape[2:], k.shape[1])
        wrapper.plan(step.q_offsets, *PageList.of(step), *sizes, causal=True, **self._types(q, k))
        yield partial(wrapper.run, q, (k, v))
        if most_new_tokens(step) == 1:
            yield self._one_token(step)
        yield self._balanced(step)

    def latent(self, step: Step) -> Ways:
        mla, (offsets, pages, _) = self.api.mla, PageList.of(step)
        wrapper = mla.BatchMLAPagedAttentionWrapper(self._scratch(step.q), backend="fa3")
        wrapper.plan(
            metadata=mla.MLAPlanMetadata.csr(step.q_offsets, offsets, pages, step.lengths),
            num_heads=step.q.shape[1],
            head_dim_ckv=LATENT_V_DIM,
            head_dim_kpe=LATENT_DIM - LATENT_V_DIM,
            page_size=step.k.shape[1],
            causal=False,
            sm_scale=LATENT_DIM**-0.5,
            **self._types(step.q, step.k),
        )
        yield partial(wrapper.run, query=step.q, kv_cache=step.k.squeeze(2))

    def _one_token(self, step: Step) -> Work:
        q, k, v = step.q, step.k, step.v
        wrapper = self.api.BatchDecodeWithPagedKVCacheWrapper(
            self._scratch(q), use_tensor_cores=True
        )
        wrapper.plan(*PageList.of(step), q.shape[1], *k.shape[2:], k.shape[1], **self._types(q, k))
        return partial(wrapper.run, q, (k, v))

    def _balanced(self, step: Step) -> Work:
        """Its kernel that shares uneven rows out evenly."""
        q, k, v = step.q, step.k, step.v
        (offsets, pages, _), (_, page_size, kv_heads, dim) = PageList.of(step), k.shape
        wrapper = self.api.BatchAttention(device=q.device)
        rows = (step.q_offsets, offsets, pages, step.lengths)
        sizes = (q.shape[1], kv_heads, dim, dim, page_size)
        wrapper.plan(*rows, *sizes, causal=True, **self._types(q, k))
        return lambda: wrapper.run(q, (k, v))[0]

    @staticmethod
    def _scratch(q: Tensor) -> Tensor:
        return q.new_zeros(256 * 2**20, dtype=torch.uint8)

    @staticmethod
    def _types(q: Tensor, k: Tensor) -> dict[str, torch.dtype]:
        return {"q_data_type": q.dtype, "kv_data_type": k.dtype}


class FlashMLA(Peer):
    name, module, distribution = "FlashMLA", "flash_mla", "flash-mla"

    def latent(self, step: Step) -> Ways:
        plan, _ = self.api.get_mla_metadata()
        inputs = (step.dense_q, step.k, step.page_table, step.lengths, LATENT_V_DIM, plan)
        attend = partial(self.api.flash_mla_with_kvcache, *inputs)
        attend()  # The first call fills the plan in.
        yield lambda: attend()[0]


PEERS: dict[str, Peer] = {
    "fa3": FlashAttention3(),
    "fa4": FlashAttention4(),
    "flashinfer": FlashInfer(),
    "flashmla": FlashMLA(),
}
