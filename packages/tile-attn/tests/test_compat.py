"""`compat.scaled_dot_product_attention` behaves as PyTorch's own."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention

from tile_attn import compat


@pytest.mark.parametrize(
    ("q_axes", "k_axes", "options"),
    [
        ((), (), {}),
        ((3,), (3,), {"scale": 0.2}),
        ((2, 4), (2, 4), {}),
        ((2, 4), (1, 1), {}),
        ((2, 4), (2, 2), {"enable_gqa": True}),
        ((3, 2, 4), (1, 2, 4), {}),
    ],
)
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (5, 9), (9, 5)])
@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_sdpa(q_axes, k_axes, options, queries, keys, masking):
    q, (k, v) = torch.randn(*q_axes, queries, 8), torch.randn(2, *k_axes, keys, 8)
    mask = torch.randn(*q_axes[-2:], 1, keys) if masking == "mask" else None
    arguments = (q, k, v, mask, 0.0, masking == "causal")
    torch.testing.assert_close(
        compat.scaled_dot_product_attention(*arguments, **options),
        scaled_dot_product_attention(*arguments, **options),
    )


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_sdpa_with_a_causal_bias(bias):
    arguments = (torch.randn(2, 2, 5, 8), *torch.randn(2, 2, 2, 9, 8), bias(5, 9))
    torch.testing.assert_close(
        compat.scaled_dot_product_attention(*arguments), scaled_dot_product_attention(*arguments)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.zeros(2, 8, 3, 8)}, "enable_gqa"),
        ({"query": None}, "query must be a dense tensor"),
        ({"key": torch.zeros(3, 4, 3, 8)}, "key must broadcast"),
        ({"attn_mask": torch.zeros(5, 1, 1, 3, 3)}, "attn_mask must broadcast"),
    ],
)
def test_sdpa_names_a_bad_argument(change, message):
    good = dict.fromkeys(("query", "key", "value"), torch.zeros(2, 4, 3, 8))
    with pytest.raises((TypeError, ValueError), match=message):
        compat.scaled_dot_product_attention(**{**good, **change})
