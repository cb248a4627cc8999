"""Bad input raises an error that names the argument, and the choice of back end is explained."""

import inspect
import warnings

import numpy as np
import pytest
import torch

import tile_attn
from tile_attn import _backends, _binding, _library
from tile_attn._call import Options
from tile_attn._triton import support

GOOD = torch.zeros(2, 5, 4, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor"),
        ({"k": GOOD[0]}, ValueError, r"k must have the shape \[batch, length, heads, dim\]"),
        ({"q": GOOD.int()}, TypeError, "q must be float16"),
        ({"v": GOOD.half()}, TypeError, "v is torch.float16 but q is torch.float32"),
        ({"k": GOOD.to("meta")}, ValueError, "k is on meta but q is on cpu"),
        ({"q": GOOD[:1]}, ValueError, "k must have the batch size of q"),
        ({"q": GOOD[..., :4]}, ValueError, "q and k must share a head dim"),
        ({"v": GOOD[:, :3]}, ValueError, "v must match k"),
        ({"q": GOOD[:, :, :3]}, ValueError, "4 heads of k must divide the 3 heads of q"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"window": 4}, TypeError, "window must be a pair"),
        ({"window": (-2, 0)}, ValueError, "window must hold counts"),
        ({"window": (1.5, 0)}, ValueError, "window must hold counts"),
        ({"softcap": 0.0}, ValueError, "softcap must be a positive number"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p must be"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes must have the shape \[4\]"),
        ({"alibi_slopes": [1.0]}, TypeError, "alibi_slopes must be a floating-point tensor"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "multiply q by it"),
        ({"sinks": torch.ones(2, 4)}, ValueError, r"sinks must have the shape \[4\]"),
        ({"sinks": torch.ones(4).long()}, TypeError, "sinks must be a floating-point tensor"),
        ({"sinks": torch.ones(4, device="meta")}, ValueError, "sinks is on meta"),
        ({"mask": torch.ones(5, 4)}, ValueError, "mask must broadcast"),
        ({"mask": torch.ones(5, 5).long()}, TypeError, "mask must be a boolean tensor"),
        ({"backend": "flash"}, ValueError, "backend must be None"),
        ({"backend": "cuda"}, RuntimeError, "the tensors are on cpu"),
        ({"backend": "triton"}, RuntimeError, "backend='triton' cannot serve this call"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        tile_attn.attention(**{"q": GOOD, "k": GOOD, "v": GOOD, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": GOOD}, ValueError, r"q must have the shape \[tokens, heads, dim\]"),
        ({"q": GOOD[0, :3]}, ValueError, "k_offsets is needed"),
        ({"q_offsets": [0, 5]}, TypeError, "q_offsets must be a tensor"),
        ({"q_offsets": torch.zeros(2)}, TypeError, "q_offsets must be int32 or int64"),
        ({"q_offsets": torch.tensor([0, 4, 2])}, ValueError, "q_offsets must not decrease"),
        ({"k_offsets": torch.tensor([0, 6])}, ValueError, "k_offsets .* between 0 and 5"),
        ({"k_offsets": torch.tensor([0, 2, 5])}, ValueError, "one more entry"),
    ],
)
def test_bad_packed_arguments(change, error, message):
    good = {"q": GOOD[0], "k": GOOD[0], "v": GOOD[0], "q_offsets": torch.tensor([0, 5])}
    with pytest.raises(error, match=message):
        tile_attn.attention_varlen(**{**good, **change})


@pytest.mark.parametrize(("real", "whole"), [(np.float32, np.int64), (torch.tensor, torch.tensor)])
def test_scalars_of_numpy_and_torch(every, real, whole):
    q, k, v = every.inputs(9, 12, batch=1)
    out = every.attention(q, k, v, scale=real(0.25), window=(whole(5), 0), dropout_p=real(0.0))
    assert torch.equal(out, every.attention(q, k, v, scale=0.25, window=(5, 0)))


@pytest.mark.parametrize("function", ["attention", "attention_varlen", "decode"])
def test_each_option_changes_the_result_or_is_refused(every, function):
    q, k, v = every.inputs(6, 6, batch=1)
    bounds = torch.tensor([0, 6], device=every.device)
    inputs = {
        "attention": (q, k, v),
        "attention_varlen": (q[0], k[0], v[0], bounds),
        "decode": (q, k, v, bounds[1:]),
    }[function]
    attend = getattr(tile_attn, function)
    parameters = inspect.signature(attend).parameters
    changes = {
        "causal": not parameters["causal"].default,
        "scale": 0.5,
        "window": (1, 0),
        "softcap": 0.5,
        "alibi_slopes": torch.ones(4, device=every.device),
        "sinks": torch.ones(4, device=every.device),
        "mask": torch.eye(6, device=every.device),
        "dropout_p": 0.5,
    }
    assert {*changes, "deterministic", "return_lse"} == set(Options._fields)
    keywords = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    of_a_cache = {"page_table", "q_offsets", "k_scale", "v_scale"}
    assert keywords - set(Options._fields) <= {"backend", *of_a_cache}

    plain = attend(*inputs, backend=every.backend)
    for name in sorted(keywords & set(changes)):
        options = {name: changes[name], "backend": every.backend}
        if every.backend == "cuda" and name == "mask":
            with pytest.raises(RuntimeError, match=name):
                attend(*inputs, **options)
        else:
            assert (attend(*inputs, **options) - plain).abs().max() > 0.05, name


def test_explain_on_the_cpu():
    choice = tile_attn.explain(GOOD, GOOD, GOOD, causal=True, return_lse=True)
    assert choice.backend == "torch"
    assert "on cpu" in choice.refusals["cuda"]
    assert tile_attn.explain(*[GOOD[0]] * 3, q_offsets=torch.tensor([0, 5])) == choice
    assert tile_attn.explain(GOOD, GOOD, GOOD, lengths=torch.tensor([1, 5])) == choice
    with pytest.raises(TypeError, match=r"^got an unexpected keyword argument 'casual'"):
        tile_attn.explain(GOOD, GOOD, GOOD, casual=True)


@pytest.mark.parametrize(
    ("capability", "advice"),
    [
        ((7, 5), "older than any kernel"),
        ((8, 7), "CUDAARCHS=87"),
        ((8, 9), "sm80 variant"),
        ((9, 0), "sm90 variant"),
        ((10, 3), "sm100 variant"),
        ((12, 1), "sm120 variant"),
        ((13, 0), "all-GPU variant"),
    ],
)
def test_advice_names_the_variant(capability, advice):
    assert advice in _library.install_advice(capability)


def test_kernels_are_the_default(kernel):
    assert tile_attn.explain(*kernel.inputs(5, 5)) == ("cuda", {})


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"dtype": torch.float32}, {}, "not torch.float32"),
        ({}, {"scale": 0.0}, "positive scale"),
        ({}, {"softcap": 1e35}, "smaller softcap"),
    ],
)
def test_what_the_kernels_leave_to_triton(kernel, shape, options, reason):
    inputs = kernel.inputs(5, 5, **shape)
    with pytest.raises(RuntimeError, match=reason):
        tile_attn.attention(*inputs, backend="cuda", **options)
    choice = tile_attn.explain(*inputs, **options)
    assert choice.backend == ("torch" if support.failure(0) else "triton")
    assert reason in choice.refusals["cuda"]


def test_falling_back_to_pytorch_on_a_gpu_warns_once(kernel, monkeypatch):
    monkeypatch.setattr(_backends, "_warned", set())
    inputs = kernel.inputs(5, 5, dim=520)
    with pytest.warns(UserWarning, match="torch back end: .*at most 512"):
        tile_attn.attention(*inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tile_attn.attention(*inputs)


def test_install_without_kernels_names_the_variant(gpu, monkeypatch):
    monkeypatch.setattr(_library, "LOAD_FAILURE", "no kernels")
    monkeypatch.setattr(_library, "_probed", {})
    monkeypatch.setattr(_backends, "_warned", set())
    q = GOOD.cuda().double()
    with pytest.warns(UserWarning, match="no kernels; .*compute capability"):
        assert tile_attn.attention(q, q, q).shape == q.shape


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda t: t.float(), "q must be float16 or bfloat16"),
        (1, lambda t: t.cpu(), "k must be on the same GPU"),
        (1, lambda t: t[0], "k must have the shape"),
        (2, lambda t: t[:, 1:], "v must have the shape of k"),
        (0, lambda t: t[:1], "batch size"),
        (0, lambda t: t[:, :, 1:], "heads of k must divide"),
    ],
)
def test_the_op_checks_its_own_arguments(kernel, index, spoil, message):
    inputs = list(kernel.inputs(5, 5))
    inputs[index] = spoil(inputs[index])
    with pytest.raises(RuntimeError, match=message):
        torch.ops.tile_attn.forward(*inputs, None, None, 1.0, -1, -1, False, None, None, None)


@pytest.mark.skipif(_library.LOAD_FAILURE is not None, reason="needs the compiled library")
@pytest.mark.parametrize("name", ["forward", "backward", "decode"])
def test_each_named_argument_reaches_its_place_in_the_operator(name, monkeypatch):
    monkeypatch.setattr(_binding, f"_{name}", lambda *arguments: list(arguments))
    function = getattr(_binding, name)
    passed = function(**{each: each for each in inspect.signature(function).parameters})
    schema = getattr(torch.ops.tile_attn, name).default._schema
    assert passed == [argument.name for argument in schema.arguments]
