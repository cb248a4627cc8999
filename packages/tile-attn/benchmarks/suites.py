"""What is measured. Each suite returns one table."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, product
from operator import truediv
from typing import NamedTuple

import torch
from steps import GROUPED, LATENT, LATENT_DIM, MIXED, Step, decodes, evened, log_normal
from timing import Work, captured, device_seconds, host_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tile_attn
from tile_attn._cuda import portable_kernels

TOKENS = 16384
HIDDEN = 2048
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA flash": SDPBackend.FLASH_ATTENTION}

attention = partial(tile_attn.attention, backend="cuda")


class Table(NamedTuple):
    title: str
    unit: str
    columns: list[str]
    rows: dict[str, list[float]]
    decimals: int = 0


class Case(NamedTuple):
    dim: int
    causal: bool
    length: int
    dtype: torch.dtype = torch.bfloat16
    group: int = 1

    def __str__(self) -> str:
        parts = [f"dim {self.dim}", "causal" if self.causal else "full", str(self.length)]
        parts += ["fp16"] * (self.dtype == torch.float16)
        parts += [f"{self.group} heads a key head"] * (self.group > 1)
        return ", ".join(parts)

    def inputs(self) -> list[torch.Tensor]:
        heads = HIDDEN // self.dim
        return [
            torch.randn(TOKENS // self.length, self.length, count, self.dim, device="cuda").to(
                self.dtype
            )
            for count in (heads, heads // self.group, heads // self.group)
        ]

    @property
    def teraflop(self) -> float:
        rows = TOKENS // self.length * self.length * (HIDDEN // self.dim)
        return 4e-12 * rows * self.length * self.dim / (2 if self.causal else 1)


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool

    def __str__(self) -> str:
        name = f"{self.batch}x{self.queries}, {self.heads}/{self.kv_heads}, {self.dim}, "
        name += "causal" if self.causal else "full"
        return name + (f", {self.keys} keys" if self.keys != self.queries else "")

    def inputs(self) -> list[torch.Tensor]:
        randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        k, v = (randn(self.batch, self.keys, self.kv_heads, self.dim) for _ in "kv")
        return [randn(self.batch, self.queries, self.heads, self.dim), k, v]

    @property
    def teraflop(self) -> float:
        pairs = self.batch * self.heads * self.queries * self.keys
        return 4e-12 * pairs * self.dim / (2 if self.causal else 1)


GRID = [Case(*cell) for cell in product((64, 128, 256), (False, True), (1024, 4096, 16384))]
OFF_GRID = [
    Case(128, False, 4096, dtype=torch.float16),
    Case(128, True, 4096, dtype=torch.float16),
    Case(128, True, 4096, group=4),
    Case(96, False, 4096),
    Case(96, True, 4096),
    Case(192, True, 4096),
    Case(64, False, 577),
    Case(128, False, 3000),
    Case(128, True, 3000),
]
# Batch, length, query heads, key heads and dim.
FEW_KEY_HEADS = [
    (1, 8192, 8, 1, 128),
    (2, 2048, 12, 2, 128),
    (1, 4096, 4, 1, 256),
    (1, 2048, 32, 8, 128),
    (4, 1024, 16, 2, 64),
]
DECODE_SHAPES = [(1, 32768), (32, 4096), (8, 32768)]
LLAMA = Shape(2, 8192, 8192, 32, 8, 128, True)
QWEN = Shape(3, 3000, 3000, 28, 4, 128, True)
FEW_KEYS = Shape(1, 32760, 512, 12, 12, 128, False)
UNEVEN_BACKWARD = [
    LLAMA,
    QWEN,
    Shape(1, 8192, 8192, 64, 8, 128, True),
    Shape(4, 4096, 4096, 32, 2, 128, True),
    QWEN._replace(causal=False),
    FEW_KEYS,
    Shape(8, 4096, 77, 10, 10, 64, False),
]
WIDE = [
    Shape(4, 4096, 4096, 4, 4, 512, False),
    Shape(16, 1024, 1024, 4, 4, 512, True),
    Shape(1, 8192, 8192, 16, 2, 512, True),
    Shape(4, 4096, 4096, 4, 4, 320, False),
]
WIDE_DECODES = [Shape(32, 1, 4096, 32, 4, 512, False), Shape(256, 1, 1024, 8, 2, 512, False)]
# Batch, length, query heads, key heads, dim, and what is hidden.
DETERMINISTIC = [
    (4, 4096, 16, 16, 128, "causal"),
    (4, 4096, 16, 16, 128, "full"),
    (16, 1024, 16, 16, 128, "causal"),
    (1, 16384, 16, 16, 128, "causal"),
    (4, 4096, 32, 32, 64, "causal"),
    (4, 4096, 32, 32, 64, "full"),
    (4, 4096, 8, 8, 256, "causal"),
    (2, 8192, 32, 8, 128, "causal"),
    (3, 3000, 28, 4, 128, "causal"),
    (3, 3000, 28, 4, 128, "full"),
    (1, 8192, 8, 1, 128, "causal"),
    (1, 2048, 16, 16, 128, "causal"),
    (2, 8192, 32, 8, 128, "window of 1024"),
    (1, 16384, 16, 16, 128, "packed"),
    (4, 2048, 32, 8, 128, "causal as a mask"),
]
PACKED_LENGTHS = [5000, 37, 2900, 811, 1500, 129, 4096, 640, 1271]


def sdpa(peer: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False):
    with sdpa_kernel(PEERS[peer]):
        return scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)),
            is_causal=causal,
            enable_gqa=k.shape[2] != q.shape[2],
        ).transpose(1, 2)


def forward_pass(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> Work:
    return partial(function, *inputs)


def backward_pass(
    function: Callable[..., torch.Tensor],
    inputs: list[torch.Tensor],
    upstream: torch.Tensor | None = None,
) -> Work:
    out = function(*(t.requires_grad_() for t in inputs))
    upstream = torch.randn_like(out) if upstream is None else upstream
    return partial(torch.autograd.grad, out, inputs, upstream, retain_graph=True)


def rates(
    title: str, cases: Iterable[Case | Shape], peers: list[str], backward: bool = False
) -> Table:
    prepare, work_factor = (backward_pass, 2.5) if backward else (forward_pass, 1)
    rows = {}
    for case in cases:
        inputs = case.inputs()
        rivals: list[Work] = [
            prepare(partial(function, causal=case.causal), inputs)
            for function in (attention, *(partial(sdpa, peer) for peer in peers))
        ]
        rows[str(case)] = [
            work_factor * case.teraflop / seconds for seconds in device_seconds(rivals)
        ]
    return Table(title, "TFLOP/s", ["tile-attn", *peers], rows)


def portable(title: str, cases: Iterable[Case], backward: bool = False) -> Table:
    with portable_kernels():
        return rates(title, cases, ["SDPA flash"], backward)


def attention_with(pattern: str, length: int) -> Callable[..., torch.Tensor]:
    if pattern == "packed":
        offsets = torch.tensor([0, *accumulate(PACKED_LENGTHS)], dtype=torch.int32, device="cuda")
        return lambda q, k, v, **options: tile_attn.attention_varlen(
            *(t.squeeze(0) for t in (q, k, v)), offsets, causal=True, backend="cuda", **options
        )
    if pattern == "causal as a mask":
        return partial(attention, mask=torch.ones(length, length, device="cuda").tril().bool())
    options = {"full": {}, "causal": {"causal": True}, "window of 1024": {"window": (1023, 0)}}
    return partial(attention, **options[pattern])


def sparse() -> Table:
    """Windows and packed sequences, counting only the pairs that are not masked."""
    rows = {}
    for dim in (64, 128, 256):
        dense = [Case(dim, True, length) for length in (TOKENS, 4096)]
        dense_calls = [partial(attention, *case.inputs(), causal=True) for case in dense]
        inputs = Case(dim, True, TOKENS).inputs()
        cases = {
            "packed": (
                partial(attention_with("packed", TOKENS), *inputs),
                sum(length**2 / 2 for length in PACKED_LENGTHS),
            ),
            "1024-key window": (
                partial(attention, *inputs, window=(1023, 0)),
                sum(min(row + 1, 1024) for row in range(TOKENS)),
            ),
        }
        for name, (work, pairs) in cases.items():
            teraflops = [4e-12 * pairs * HIDDEN, *(case.teraflop for case in dense)]
            times = device_seconds([work, *dense_calls])
            rows[f"dim {dim}, {name}"] = list(map(truediv, teraflops, times))
    columns = ["Useful", f"Dense causal {TOKENS}", "Dense causal 4096"]
    return Table("Windows and packed sequences", "TFLOP/s", columns, rows)


def decode_case(batch: int, keys: int) -> tuple[list[torch.Tensor], torch.Tensor, float]:
    """The inputs and lengths for one new token, and the terabytes in the cache."""
    q = torch.randn(batch, 1, 32, 128, device="cuda", dtype=torch.bfloat16)
    cache = torch.randn(2, batch, keys, 8, 128, device="cuda", dtype=torch.bfloat16)
    lengths = torch.full((batch,), keys, device="cuda", dtype=torch.int32)
    return [q, *cache], lengths, cache.nbytes / 1e12


def decode() -> Table:
    rows = {}
    for batch, keys in DECODE_SHAPES:
        inputs, lengths, terabytes = decode_case(batch, keys)
        rivals = [partial(tile_attn.decode, *inputs, lengths, backend="cuda")]
        rivals += [partial(sdpa, peer, *inputs) for peer in PEERS]
        rivals.append(partial(torch.empty_like(inputs[1]).copy_, inputs[1]))
        ours, *peers, copy = (terabytes / seconds for seconds in device_seconds(rivals))
        rows[f"{batch} x {keys} keys"] = [ours, max(peers), copy]
    return Table("Decode", "TB/s", ["tile-attn", "Best SDPA", "Copy"], rows, 2)


def paged() -> Table:
    rows = {}
    for batch, keys in DECODE_SHAPES:
        (q, *cache), lengths, terabytes = decode_case(batch, keys)
        pages = [t.view(-1, 16, 8, 128) for t in cache]
        table = torch.randperm(len(pages[0]), device="cuda", dtype=torch.int32).view(batch, -1)
        rivals = [
            partial(tile_attn.decode, q, *pages, lengths, page_table=table, backend="cuda"),
            partial(tile_attn.decode, q, *cache, lengths, backend="cuda"),
        ]
        rows[f"{batch} x {keys} keys"] = [terabytes / time for time in device_seconds(rivals)]
    return Table("Decode from shuffled 16-token pages", "TB/s", ["Paged", "Contiguous"], rows, 2)


def few_queries() -> Table:
    rows = {}
    for batch, keys in DECODE_SHAPES:
        inputs, _, terabytes = decode_case(batch, keys)
        rivals = [partial(attention, *inputs), *(partial(sdpa, peer, *inputs) for peer in PEERS)]
        ours, *peers = (terabytes / seconds for seconds in device_seconds(rivals))
        rows[f"{batch} x {keys} keys"] = [ours, max(peers)]
    return Table("One query through attention", "TB/s", ["tile-attn", "Best SDPA"], rows, 2)


def few_key_heads() -> Table:
    rows = {}
    for batch, length, heads, kv_heads, dim in FEW_KEY_HEADS:
        q = torch.randn(batch, length, heads, dim, device="cuda", dtype=torch.bfloat16)
        inputs = [q, *(torch.randn_like(q[:, :, :kv_heads].contiguous()) for _ in "kv")]
        functions = (attention, *(partial(sdpa, peer) for peer in PEERS))
        rivals = [backward_pass(partial(each, causal=True), inputs) for each in functions]
        teraflop = 2.5 * 4e-12 * q.numel() * length / 2
        name = f"{batch} x {length}, {heads}/{kv_heads} heads, dim {dim}"
        rows[name] = [teraflop / seconds for seconds in device_seconds(rivals)]
    return Table("Backward, causal, with few key heads", "TFLOP/s", ["tile-attn", *PEERS], rows)


def wide() -> Table:
    """SDPA has one kernel for these, which wants a key head for each query head."""

    def peer(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            heads_first = (t.transpose(1, 2) for t in (q, k, v))
            return scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)

    def by_mma(work: Work) -> object:
        with portable_kernels():
            return work()

    rows = {}
    for kind, prepare, shapes in (
        ("Forward", forward_pass, WIDE),
        ("Backward", backward_pass, WIDE),
        ("Decode", forward_pass, WIDE_DECODES),
    ):
        for shape in shapes:
            q, k, v = inputs = shape.inputs()
            if shape.queries == 1:  # The heads of a group count as queries.
                theirs = [q.view(shape.batch, shape.kv_heads, -1, shape.dim).transpose(1, 2), k, v]
            else:
                group = shape.heads // shape.kv_heads
                theirs = [q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)]
            ours = prepare(partial(attention, causal=shape.causal), inputs)
            rivals = [prepare(partial(peer, causal=shape.causal), theirs), ours]
            times = device_seconds([*rivals, partial(by_mma, ours)])
            rows[f"{kind}, {shape}"] = [1e3 * time for time in times]
    return Table("Head dims above 256", "ms", ["SDPA", "tile-attn", "mma.sync kernel"], rows, 3)


def deterministic() -> Table:
    randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    rows = {}
    for batch, length, heads, kv_heads, dim, pattern in DETERMINISTIC:
        inputs = [randn(batch, length, count, dim) for count in (heads, kv_heads, kv_heads)]
        function = attention_with(pattern, length)
        rivals = [
            backward_pass(partial(function, deterministic=on), inputs) for on in (True, False)
        ]
        name = f"{batch}x{length}, {heads}/{kv_heads}, {dim}, {pattern}"
        rows[name] = [1e3 * seconds for seconds in device_seconds(rivals)]
    return Table("Deterministic backward", "ms", ["Deterministic", "Default"], rows, 3)


def serving() -> Table:
    """A server's lengths, beside as many keys in equal rows, also with a table that just fits."""
    cases = [
        ("64 rows of 4096", [4096] * 64, GROUPED),
        ("63 rows of 1000 and one of 32000", [1000] * 63 + [32000], GROUPED),
        ("64 log-normal rows", log_normal(64, 2000), GROUPED),
        ("256 log-normal rows", log_normal(256, 2000), GROUPED),
        *LATENT,
    ]
    rows = {}
    for name, lengths, shape in cases:
        given, even = decodes(lengths), evened(decodes(lengths))
        steps = Step.of(given, shape), Step.of(even, shape), Step.of(even, shape, width=even[0][1])
        times = device_seconds([step.dense() for step in steps])
        rows["{}, {}/{}, {}".format(name, *shape)] = [1e3 * time for time in times]
    columns = ["As given", "Even", "Even, tight table"]
    return Table("Decode, as a server calls it", "ms", columns, rows, 3)


def mixed() -> Table:
    """One call, beside the same with even decodes, and a call for decodes and one for prefills."""

    def in_turn(calls: list[Work]) -> list[object]:
        return [call() for call in calls]

    rows = {}
    for name, (few, many) in MIXED.items():
        apart = [Step.of(part).dense() for part in (few, many) if part]
        calls = [Step.of(rest + many).mixed() for rest in (few, evened(few))]
        rivals = [captured(call) for call in (*calls, partial(in_turn, apart))]
        rows[name] = [1e3 * time for time in device_seconds(rivals)]
    return Table("Decodes and prefills in one batch", "ms", ["One call", "Even", "Apart"], rows, 3)


def invariant() -> Table:
    latent = (128, 1, LATENT_DIM)
    cases = [
        ("64 rows of 4096", [4096] * 64, GROUPED),
        ("63 rows of 1000 and one of 32000", [1000] * 63 + [32000], GROUPED),
        ("64 log-normal rows", log_normal(64, 2000), GROUPED),
        ("256 log-normal rows", log_normal(256, 2000), GROUPED),
        ("1 row of 2048", [2048], GROUPED),
        ("1 row of 32768", [32768], GROUPED),
        ("128 rows of 4096", [4096] * 128, latent),
        ("64 log-normal rows", log_normal(64, 2000), latent),
    ]

    def times(call: Callable[..., object]) -> list[float]:
        rivals = [captured(partial(call, deterministic=on)) for on in (True, False)]
        return [1e3 * time for time in device_seconds(rivals)]

    rows = {
        "{}, {}/{}, {}".format(name, *shape): times(Step.of(decodes(lengths), shape).dense())
        for name, lengths, shape in cases
    }
    for name, (few, many) in list(MIXED.items())[:3]:
        rows[name] = times(Step.of(few + many).mixed())
    return Table("Decode that is alike in any batch", "ms", ["Deterministic", "Default"], rows, 3)


def fp8() -> Table:
    even = decodes([4096] * 64)
    cases = [
        ("64 rows of 4096", even, GROUPED),
        ("64 rows of 4096", even, (64, 8, 64)),
        ("64 rows of 4096", even, (16, 8, 256)),
        ("64 log-normal rows", decodes(log_normal(64, 2000)), GROUPED),
        ("1 row of 32768", decodes([32768]), GROUPED),
        ("64 rows of 4096 with 8 new tokens", decodes([4096] * 64, 8), GROUPED),
        ("4 rows of 8192 with 512 new tokens", decodes([8192] * 4, 512), GROUPED),
    ]
    rows = {}
    for name, lengths, shape in cases:
        step = Step.of(lengths, shape)
        rivals = [captured(each.dense()) for each in (step, step.in_fp8())]
        rows["{}, {}/{}, {}".format(name, *shape)] = [1e3 * time for time in device_seconds(rivals)]
    return Table("Decode from an fp8 cache", "ms", ["bf16", "fp8"], rows, 3)


def host() -> Table:
    q, k, v = torch.randn(3, 1, 16, 2, 64, device="cuda", dtype=torch.bfloat16)
    rivals = [
        partial(tile_attn.attention, q, k, v),
        partial(scaled_dot_product_attention, *(t.transpose(1, 2) for t in (q, k, v))),
    ]
    rows = {"16 tokens, 2 heads": [1e6 * host_seconds(work) for work in rivals]}

    randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def ours(*inputs: torch.Tensor) -> torch.Tensor:
        return tile_attn.attention(*inputs[:3], mask=inputs[3] if len(inputs) > 3 else None)

    def training(
        function: Callable[..., torch.Tensor], shape: tuple[int, ...], *bias: torch.Tensor
    ) -> Work:
        inputs, upstream = [*(randn(shape) for _ in "qkv"), *bias], randn(shape).detach()
        return lambda: torch.autograd.grad(function(*inputs), inputs, upstream)

    for name, bias in (("no bias", []), ("learned bias", [randn(1, 16, 384, 384)])):
        rivals = [
            training(ours, (8, 384, 16, 64), *bias),
            training(scaled_dot_product_attention, (8, 16, 384, 64), *bias),
        ]
        turns = [1e6 * host_seconds(work, calls=20, runs=3) for work in rivals * 15]
        medians = [statistics.median(turns[first::2]) for first in (0, 1)]
        rows[f"8x384, 16, 64, {name}, forward and backward"] = medians
    return Table("Host time of a small call", "Microseconds", ["tile-attn", "SDPA"], rows, 1)


def memory() -> Table:
    """What a causal forward and backward pass allocate, results included: 4 heads of dim 128."""
    rivals = {
        "tile-attn": attention,
        "cuDNN": partial(sdpa, "cuDNN"),
        "Triton back end": partial(attention, backend="triton"),
        "PyTorch back end": partial(attention, backend="torch"),
    }
    rows = {}
    for length in (8192, 32768):
        inputs = list(torch.randn(3, 1, length, 4, 128, device="cuda", dtype=torch.bfloat16))
        figures = rows[f"{length} tokens"] = []
        for function in rivals.values():
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            backward_pass(partial(function, causal=True), inputs)()
            figures.append((torch.cuda.max_memory_allocated() - before) / 1e6)
    return Table("Peak memory of training", "MB", list(rivals), rows)


SUITES = {
    "forward": partial(rates, "Forward", GRID, list(PEERS)),
    "backward": partial(rates, "Backward", GRID, list(PEERS), backward=True),
    "off-grid": partial(rates, "Forward, off the grid", OFF_GRID, list(PEERS)),
    "off-grid-backward": partial(
        rates, "Backward, off the grid", OFF_GRID, list(PEERS), backward=True
    ),
    "few-key-heads": few_key_heads,
    "uneven-backward": partial(
        rates,
        "Backward, with grouped heads or few keys",
        UNEVEN_BACKWARD,
        list(PEERS),
        backward=True,
    ),
    "deterministic": deterministic,
    "portable": partial(portable, "Forward, mma.sync kernel", GRID),
    "off-grid-portable": partial(portable, "Forward, mma.sync kernel, off the grid", OFF_GRID),
    "portable-backward": partial(portable, "Backward, mma.sync kernel", GRID, backward=True),
    "sparse": sparse,
    "decode": decode,
    "paged": paged,
    "serving": serving,
    "mixed": mixed,
    "invariant": invariant,
    "fp8": fp8,
    "wide": wide,
    "few-queries": few_queries,
    "host": host,
    "memory": memory,
}
