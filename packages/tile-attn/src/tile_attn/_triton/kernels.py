# mypy: ignore-errors
"""The Triton kernels. All results but a mask's gradient have one writer, and are deterministic.

A program owns BLOCK rows, and takes STEP rows of the other axis at a time. A `view` is a tensor
followed by its strides. An option that is None is compiled out. A `mask` is its view, a bound on
its keys, and the view of its spans: for each BLOCK of queries, the first and the end of the keys
that the mask lets them see.
"""

import triton
import triton.language as tl

# Lengths change from call to call, and must not cause a new compile.
_kernel = triton.jit(
    do_not_specialize=["heads", "group", "slots", "queries", "keys", "left", "right"]
)


@triton.jit
def _dot(a, b):
    """A product with float32 accuracy for float32 inputs. `a` is rounded to the type of `b`."""
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3" if b.dtype == tl.float32 else None)


@triton.jit
def _tile(view, batch, span, rows, head, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """The pointers to some rows of a sequence, and which of them are real."""
    columns = tl.arange(0, WIDTH)
    origin = view[0] + batch.to(tl.int64) * view[1] + head.to(tl.int64) * view[3]
    offsets = (span[0] + rows).to(tl.int64)[:, None] * view[2]
    offsets += columns.to(tl.int64)[None, :] * view[4]
    return origin + offsets, (rows < span[1])[:, None] & (columns < DIM)[None, :]


@triton.jit
def _load(view, batch, span, rows, head, DIM: tl.constexpr, WIDTH: tl.constexpr):
    pointers, real = _tile(view, batch, span, rows, head, DIM, WIDTH)
    return tl.load(pointers, mask=real, other=0.0)


@triton.jit
def _store(view, batch, span, rows, head, values, DIM: tl.constexpr, WIDTH: tl.constexpr):
    pointers, real = _tile(view, batch, span, rows, head, DIM, WIDTH)
    tl.store(pointers, values.to(view[0].dtype.element_ty), mask=real)


@triton.jit
def _locate(packing, heads, slots, queries, keys, BLOCK: tl.constexpr, OVER_KEYS: tl.constexpr):
    """This program's batch, sequence, head and first row, and its (start, length) spans."""
    index = tl.program_id(0)
    slot, head, batch = index % slots, index // slots % heads, index // slots // heads
    if packing is None:
        sequence, first_slot = batch, 0
        q_span, k_span = (0, queries), (0, keys)
    else:
        sequence = tl.load(packing[0] + slot)
        q_start, k_start = tl.load(packing[1] + sequence), tl.load(packing[2] + sequence)
        first_slot = (k_start if OVER_KEYS else q_start) // BLOCK + sequence
        present = slot >= first_slot
        q_span = (q_start, tl.where(present, tl.load(packing[1] + sequence + 1) - q_start, 0))
        k_span = (k_start, tl.where(present, tl.load(packing[2] + sequence + 1) - k_start, 0))
    return batch, sequence, head, tl.maximum(slot - first_slot, 0) * BLOCK, q_span, k_span


@triton.jit
def _visible(row, rows, columns, before, after, within, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """The part of the range `within` that a block of rows can see through the window."""
    diagonal = row + columns - rows
    end = tl.where(row < rows, tl.minimum(diagonal + BLOCK + after, within[1]), 0)
    return tl.maximum(diagonal - before, within[0]) // STEP * STEP, end


@triton.jit
def _spans_of(mask, batch, head):
    return mask[6] + batch.to(tl.int64) * mask[7] + head.to(tl.int64) * mask[8]


@triton.jit
def _unmasked_keys(mask, batch, head, row, keys, BLOCK: tl.constexpr):
    if mask is None:
        first, end = 0, keys
    else:
        span = _spans_of(mask, batch, head) + row // BLOCK * 2
        first, end = tl.load(span), tl.load(span + 1)
    return first, end


@triton.jit
def _unmasked_queries(mask, batch, head, column, queries, BLOCK: tl.constexpr):
    """The range of the queries whose spans meet a block of keys."""
    if mask is None:
        first, end = 0, queries
    else:
        spans = _spans_of(mask, batch, head)
        first, end = queries, queries * 0
        for row in range(0, queries, 128 * BLOCK):
            rows = row + tl.arange(0, 128) * BLOCK
            low = tl.load(spans + rows // BLOCK * 2, mask=rows < queries, other=0)
            high = tl.load(spans + rows // BLOCK * 2 + 1, mask=rows < queries, other=0)
            meets = (low < column + BLOCK) & (high > column)
            first = tl.minimum(first, tl.min(tl.where(meets, rows, queries)))
            end = tl.maximum(end, tl.max(tl.where(meets, rows + BLOCK, 0)))
        end = tl.minimum(end, queries)
    return first, end


@triton.jit
def _mask_tile(view, rows, columns, sequence, head, queries):
    """16 divides the bound on the keys, which allows wide loads."""
    origin = view[0] + sequence.to(tl.int64) * view[1] + head.to(tl.int64) * view[2]
    pointers = origin + rows.to(tl.int64) * view[3] + columns.to(tl.int64) * view[4]
    return pointers, (rows < queries) & (columns < view[5])


@triton.jit
def _in_window(rows, columns, limits):
    """Each row's bounds are found once, which leaves two comparisons for each score."""
    queries, keys, left, right = limits
    diagonal = rows + keys - queries
    last = tl.where(rows < queries, tl.minimum(diagonal + right, keys - 1), -1)
    return (columns >= diagonal - left) & (columns <= last)


@triton.jit
def _survey(mask, rows, column, batch, head, limits, STEP: tl.constexpr):
    """For each row, its best among some keys: 2 is seen, 1 is faint, and 0 is hidden.

    A faint key, as under float32's lowest number, counts only in a row that sees no other.
    """
    columns = tl.maximum(column, 0) // STEP * STEP + tl.arange(0, STEP)[None, :]
    pointers, real = _mask_tile(mask, rows[:, None], columns, batch, head, limits[0])
    values = tl.load(pointers, mask=real, other=0)
    if values.dtype.is_floating():
        values = values.to(tl.float32)
        grades = tl.where(values == float("-inf"), 0, tl.where(values < -1e38, 1, 2))
    else:
        grades = tl.where(values != 0, 2, 0)
    return tl.max(tl.where(_in_window(rows[:, None], columns, limits), grades, 0), 1)


@triton.jit
def _scores(products, rows, columns, sequence, head, limits, mask, slopes, softcap, scale):
    """Final scores and the derivative of the cap. `rows` and `columns` broadcast to the tile."""
    queries, keys = limits[0], limits[1]
    scores = products * scale
    derivative = 1.0
    if softcap is not None:
        x = scores / softcap
        # The exponential form loses the small values that a large cap produces.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        tanh = tl.where(tl.abs(x) < 0.2, series, 1 - 2 / (tl.exp(tl.minimum(2 * x, 80.0)) + 1))
        scores = tanh * softcap
        derivative = 1 - tanh * tanh

    distance = columns - (rows + keys - queries)
    if slopes is not None:
        slope = tl.load(slopes[0] + sequence * slopes[1] + head * slopes[2]).to(tl.float32)
        scores -= slope * tl.abs(distance)
    if mask is not None:
        pointers, real = _mask_tile(mask, rows, columns, sequence, head, queries)
        values = tl.load(pointers, mask=real, other=0)
        if values.dtype.is_floating():
            scores += values.to(tl.float32)
        else:
            scores = tl.where(values != 0, scores, float("-inf"))
    return tl.where(_in_window(rows, columns, limits), scores, float("-inf")), derivative


@triton.jit
def _exp(x):
    """Unlike tl.exp, this spends nothing on results too small to be normal numbers."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _scramble(x, y):
    x, y = x.to(tl.uint32), y.to(tl.uint32)
    multiplier = tl.full([], 0xD256D193, tl.uint64)
    for turn in tl.static_range(1, 8):
        key = tl.full([], turn * 0x9E3779B9 % 2**32, tl.uint32)
        product = x.to(tl.uint64) * multiplier
        x, y = (product >> 32).to(tl.uint32) ^ y ^ key, product.to(tl.uint32)
    return x, y


@triton.jit
def _drop(values, dropout, rows, columns, sequence, head):
    """Drops what `_dropout.kept` does. `dropout` is the seed, the threshold and the gain."""
    if dropout is not None:
        seed = tl.load(dropout[0])
        of_rows, of_columns = _scramble(seed + sequence, (seed >> 32) + head)
        x, y = tl.broadcast(
            of_rows.to(tl.int64) + (rows & ~8), of_columns.to(tl.int64) + (columns & ~8)
        )
        early, late = _scramble(x, y)
        word = tl.where((rows & 8) != 0, late, early)
        bits = tl.where((columns & 8) != 0, word >> 16, word) & 0x7FFF
        values = tl.where(bits.to(tl.float32) >= dropout[1], values * dropout[2], 0.0)
    return values


@triton.jit
def _row_index(batch, head, heads, queries, q_span, rows):
    return (batch.to(tl.int64) * heads + head) * queries + q_span[0] + rows


@triton.jit
def _statistics(statistics, index, q_span, rows):
    """Each row's highest score, and the logarithm of its sum of weights."""
    peak = tl.load(statistics + 2 * index, mask=rows < q_span[1], other=0.0)
    log_total = tl.load(statistics + 2 * index + 1, mask=rows < q_span[1], other=0.0)
    return peak, log_total


# fmt: off
@_kernel
def find_spans(
    mask, heads, slots, queries, keys, left, right, BLOCK: tl.constexpr, STEP: tl.constexpr,
):
    """Scans inwards from both ends, so that a mask which hides nothing is hardly read."""
    batch, _sequence, head, row, _q_span, _k_span = _locate(
        None, heads, slots, queries, keys, BLOCK, False)
    limits = (queries, keys, left, right)
    rows = row + tl.arange(0, BLOCK)
    first, end = _visible(row, queries, keys, left, right, (0, keys), BLOCK, STEP)

    best = tl.where(rows < queries, 0, 2)
    low, column = end, first
    while (column < end) & (tl.min(best) < 2):
        grades = _survey(mask, rows, column, batch, head, limits, STEP)
        best = tl.maximum(best, grades)
        low = tl.where(tl.max(grades) == 2, tl.minimum(low, column), low)
        column += STEP

    if tl.max((best == 1).to(tl.int32)) == 0:
        first, last = low, tl.cdiv(end, STEP) * STEP - STEP
        while (last > first) & (tl.max(_survey(mask, rows, last, batch, head, limits, STEP)) < 2):
            last -= STEP
        end = tl.minimum(end, last + STEP)
    span = _spans_of(mask, batch, head) + row // BLOCK * 2
    tl.store(span, tl.where(first < end, first, 0))
    tl.store(span + 1, tl.where(first < end, end, 0))


@_kernel
def forward(
    q, k, v, out, lse, statistics, sinks,
    packing, mask, slopes, softcap, dropout, scale, heads, group, slots, queries, keys, left, right,
    DIM: tl.constexpr, V_DIM: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):
    batch, sequence, head, row, q_span, k_span = _locate(
        packing, heads, slots, queries, keys, BLOCK, False)
    limits = (q_span[1], k_span[1], left, right)
    rows = row + tl.arange(0, BLOCK)
    q_tile = _load(q, batch, q_span, rows, head, DIM, WIDTH)

    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    if sinks is not None:
        peak = total + tl.load(sinks + head)
        total = tl.where(peak == float("-inf"), 0.0, 1.0)
    sums = tl.zeros([BLOCK, V_WIDTH], tl.float32)
    unmasked = _unmasked_keys(mask, batch, head, row, k_span[1], BLOCK)
    first, end = _visible(row, q_span[1], k_span[1], left, right, unmasked, BLOCK, STEP)
    for column in range(first, end, STEP):
        columns = column + tl.arange(0, STEP)
        k_tile = _load(k, batch, k_span, columns, head // group, DIM, WIDTH)
        v_tile = _load(v, batch, k_span, columns, head // group, V_DIM, V_WIDTH)
        scores, _derivative = _scores(
            _dot(q_tile, tl.trans(k_tile)), rows[:, None], columns[None, :], sequence, head, limits,
            mask, slopes, softcap, scale)
        highest = tl.maximum(peak, tl.max(scores, 1))
        finite = tl.where(highest == float("-inf"), 0.0, highest)
        weights = _exp(scores - finite[:, None])
        correction = _exp(peak - finite)
        total = total * correction + tl.sum(weights, 1)
        weights = _drop(weights, dropout, rows[:, None], columns[None, :], sequence, head)
        sums = sums * correction[:, None] + _dot(weights, v_tile)
        peak = highest

    total = tl.where(total == 0, 1.0, total)
    _store(out, batch, q_span, rows, head, sums / total[:, None], V_DIM, V_WIDTH)
    index = _row_index(batch, head, heads, queries, q_span, rows)
    tl.store(lse + index, peak + tl.log(total), mask=rows < q_span[1])
    # Beside a huge peak, as under a mask of -1e9, that sum drops what the gradients need.
    finite = tl.where(peak == float("-inf"), 0.0, peak)
    tl.store(statistics + 2 * index, finite, mask=rows < q_span[1])
    tl.store(statistics + 2 * index + 1, tl.log(total), mask=rows < q_span[1])


@_kernel
def query_gradient(
    q, k, v, out_grad, statistics, delta, out, lse_grad, has_lse_grad, row_dots, q_grad, mask_grad,
    packing, mask, slopes, softcap, dropout, scale, heads, group, slots, queries, keys, left, right,
    DIM: tl.constexpr, V_DIM: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):
    batch, sequence, head, row, q_span, k_span = _locate(
        packing, heads, slots, queries, keys, BLOCK, False)
    limits = (q_span[1], k_span[1], left, right)
    rows = row + tl.arange(0, BLOCK)
    q_tile = _load(q, batch, q_span, rows, head, DIM, WIDTH)
    upstream = _load(out_grad, batch, q_span, rows, head, V_DIM, V_WIDTH)
    index = _row_index(batch, head, heads, queries, q_span, rows)
    peak, log_total = _statistics(statistics, index, q_span, rows)

    # The weighted mean of the gradients of each row's weights, which key_gradients needs too.
    out_tile = _load(out, batch, q_span, rows, head, V_DIM, V_WIDTH)
    row_delta = tl.sum(out_tile.to(tl.float32) * upstream.to(tl.float32), 1)
    if row_dots is not None:
        tl.store(row_dots + index, row_delta, mask=rows < q_span[1])
    row_delta -= tl.load(lse_grad + index, mask=(rows < q_span[1]) & (has_lse_grad > 0), other=0.0)
    tl.store(delta + index, row_delta, mask=rows < q_span[1])

    sums = tl.zeros([BLOCK, WIDTH], tl.float32)
    unmasked = _unmasked_keys(mask, batch, head, row, k_span[1], BLOCK)
    first, end = _visible(row, q_span[1], k_span[1], left, right, unmasked, BLOCK, STEP)
    for column in range(first, end, STEP):
        columns = column + tl.arange(0, STEP)
        k_tile = _load(k, batch, k_span, columns, head // group, DIM, WIDTH)
        v_tile = _load(v, batch, k_span, columns, head // group, V_DIM, V_WIDTH)
        scores, derivative = _scores(
            _dot(q_tile, tl.trans(k_tile)), rows[:, None], columns[None, :], sequence, head, limits,
            mask, slopes, softcap, scale)
        weight_grad = _drop(
            _dot(upstream, tl.trans(v_tile)), dropout, rows[:, None], columns[None, :], sequence,
            head)
        weights = _exp(scores - peak[:, None] - log_total[:, None])
        score_grad = weights * (weight_grad - row_delta[:, None])
        if mask_grad is not None:
            pointers, real = _mask_tile(
                mask_grad, rows[:, None], columns[None, :], sequence, head, queries)
            tl.atomic_add(pointers, score_grad, mask=real, sem="relaxed")
        sums += _dot(score_grad * derivative, k_tile)
    _store(q_grad, batch, q_span, rows, head, sums * scale, DIM, WIDTH)


@_kernel
def key_gradients(
    q, k, v, out_grad, statistics, delta, k_grad, v_grad,
    packing, mask, slopes, softcap, dropout, scale, heads, group, slots, queries, keys, left, right,
    DIM: tl.constexpr, V_DIM: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):
    """Tiles here are transposed: keys by queries."""
    batch, sequence, kv_head, column, q_span, k_span = _locate(
        packing, heads // group, slots, queries, keys, BLOCK, True)
    limits = (q_span[1], k_span[1], left, right)
    columns = column + tl.arange(0, BLOCK)
    k_tile = _load(k, batch, k_span, columns, kv_head, DIM, WIDTH)
    v_tile = _load(v, batch, k_span, columns, kv_head, V_DIM, V_WIDTH)

    k_sums = tl.zeros([BLOCK, WIDTH], tl.float32)
    v_sums = tl.zeros([BLOCK, V_WIDTH], tl.float32)
    for member in range(group):
        head = kv_head * group + member
        unmasked = _unmasked_queries(mask, batch, head, column, q_span[1], BLOCK)
        first, end = _visible(column, k_span[1], q_span[1], right, left, unmasked, BLOCK, STEP)
        for row in range(first, end, STEP):
            rows = row + tl.arange(0, STEP)
            q_tile = _load(q, batch, q_span, rows, head, DIM, WIDTH)
            upstream = _load(out_grad, batch, q_span, rows, head, V_DIM, V_WIDTH)
            index = _row_index(batch, head, heads, queries, q_span, rows)
            peak, log_total = _statistics(statistics, index, q_span, rows)
            row_delta = tl.load(delta + index, mask=rows < q_span[1], other=0.0)
            if k_tile.dtype == tl.float32:
                # Its three partial products must add up in the forward kernel's order: in a huge
                # score, one bit of difference would overflow the weight.
                products = tl.trans(_dot(q_tile, tl.trans(k_tile)))
            else:
                products = _dot(k_tile, tl.trans(q_tile))
            scores, derivative = _scores(
                products, rows[None, :], columns[:, None], sequence, head, limits, mask, slopes,
                softcap, scale)
            weights = _exp(scores - peak[None, :] - log_total[None, :])
            kept = _drop(
                tl.full([BLOCK, STEP], 1.0, tl.float32), dropout, rows[None, :], columns[:, None],
                sequence, head)
            v_sums += _dot(weights * kept, upstream)
            score_grad = weights * (_dot(v_tile, tl.trans(upstream)) * kept - row_delta[None, :])
            k_sums += _dot(score_grad * derivative, q_tile)
    _store(k_grad, batch, k_span, columns, kv_head, k_sums * scale, DIM, WIDTH)
    _store(v_grad, batch, k_span, columns, kv_head, v_sums, V_DIM, V_WIDTH)
# fmt: on
