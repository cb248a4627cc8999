"""wheelmill runs this with no GPU, and puts the Triton kernels that it launches into the wheel."""

import itertools

import torch

import tile_attn
from tile_attn._triton.shipped import DIMS, DTYPES

LENGTH = 32  # No kernel is specialised on a length.

for dtype, dim in itertools.product(DTYPES, DIMS):
    q = torch.zeros(2, LENGTH, 2, dim, dtype=dtype, requires_grad=True)
    bias = torch.zeros(LENGTH, LENGTH, dtype=dtype)
    for mask in (bias.bool(), bias, bias.clone().requires_grad_()):
        tile_attn.attention(q, q, q, mask=mask, backend="triton").sum().backward()
