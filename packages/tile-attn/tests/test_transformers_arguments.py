"""What transformers hands to attention is honoured or refused: packed batches above all."""

import pytest
import torch
from attention_reference import assert_near, reference

import tile_attn
from tile_attn import _backends
from tile_attn._transformers import attend, packing

transformers = pytest.importorskip("transformers")

import model_sweep as sweep  # noqa: E402

LENGTHS = [11, 1, 5, 9]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """The calls that reach a back end."""
    seen, run = [], _backends.run
    monkeypatch.setattr(_backends, "run", lambda call, name: seen.append(call) or run(call, name))
    return seen


def pair(model, device="cpu", **changes):
    """A small model on tile-attn, and the same on eager attention."""
    config, eager = sweep.shrink(model, **changes)
    return sweep.twin(config, eager).to(device), eager.to(device)


def flattened(device, **options):
    """Some documents, and the batch that transformers' collator packs them into."""
    documents = [torch.randint(4, 30, (length,)) for length in LENGTHS]
    collate = transformers.DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": document.tolist()} for document in documents])
    batch = {name: t.to(device) if torch.is_tensor(t) else t for name, t in batch.items()}
    return [document.to(device) for document in documents], batch


def one_by_one(model, documents):
    return torch.cat([model(document[None]).logits for document in documents], dim=1)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", ["causal:llama", "causal:gpt_oss"], ids=["full", "windowed"])
@pytest.mark.parametrize("use_cache", [False, True], ids=["no cache", "cache"])
@pytest.mark.parametrize("given", ["positions", "offsets", "numbers", "all"])
def test_packed_documents_do_not_see_each_other(device, model, use_cache, given):
    ours, eager = pair(model, device)
    documents, batch = flattened(
        device,
        return_flash_attn_kwargs=given in ("offsets", "all"),
        return_position_ids=given in ("positions", "all"),
        return_seq_idx=given in ("numbers", "all"),
    )
    actual, expected = ours(**batch, use_cache=use_cache).logits, one_by_one(eager, documents)
    assert_same_logits(actual, expected)
    for logits in (actual, expected):
        logits.square().mean().backward()
    assert_near(*([weight.grad for weight in each.parameters()] for each in (ours, eager)))


def test_packed_rows_need_no_mask_and_are_read_once(device, calls, monkeypatch):
    ours, eager = pair("causal:llama", device)
    tokens = torch.randint(4, 30, (2, 6), device=device)
    positions = torch.tensor([[0, 1, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]], device=device)
    readings, restarts = [], packing.find_restarts
    monkeypatch.setattr(packing, "find_restarts", lambda ids: readings.append(ids) or restarts(ids))
    actual = ours(tokens, position_ids=positions).logits.flatten(0, 1)
    assert_same_logits(actual, one_by_one(eager, tokens.flatten().split([2, 4, 6]))[0])
    assert [(call.mask, call.q_offsets.tolist()) for call in calls] == [(None, [0, 2, 6, 12])] * 2
    assert len(readings) == 1

    positions[0] = positions[1]
    assert_same_logits(ours(tokens, position_ids=positions).logits, eager(tokens).logits)


SHARED_TAIL = torch.ones(6, 6).tril().bool()
SHARED_TAIL[2:4, :2] = False


@pytest.mark.parametrize(
    ("positions", "mask"),
    [
        ([0, 1, 7, 8, 9, 20], None),
        ([0, 1, 2, 3, 2, 3], None),
        ([0, 0, 1, 2, 3, 4], torch.tensor([[1, 0, 1, 1, 1, 1]])),
        ([0, 1, 0, 1, 2, 3], torch.zeros(1, 1, 6, 6).masked_fill(~SHARED_TAIL, -torch.inf)),
    ],
    ids=["gaps", "a branch", "padding", "a mask of the caller's"],
)
def test_other_positions_part_nothing(positions, mask):
    tokens, positions = torch.randint(4, 30, (1, 6)), torch.tensor([positions])
    models = pair("causal:llama")
    assert_same_logits(*(model(tokens, mask, position_ids=positions).logits for model in models))


@pytest.mark.parametrize("model", ["causal:llama", "masked:bert"])
@pytest.mark.parametrize("flag", ["the layers'", "the caller's"])
def test_a_flag_that_contradicts_the_mask_is_ignored(model, flag):
    models, tokens = pair(model), torch.randint(4, 30, (2, 6))
    inputs = {"is_causal": model == "masked:bert"} if flag == "the caller's" else {}
    for module in models[0].modules():
        if hasattr(module, "is_causal") and not inputs:
            module.is_causal = not module.is_causal
    assert_same_logits(*(each(tokens, **inputs).logits for each in models))


@pytest.mark.parametrize("model", ["causal:gpt_oss", "seq2seq:t5"], ids=["sinks", "bias"])
def test_gradients_of_sinks_and_of_a_position_bias(device, model):
    tokens = torch.randint(4, 30, (2, 12), device=device)
    models = pair(model, device, decoder_start_token_id=0)
    for each in models:
        each(tokens, labels=tokens).loss.backward()
    assert_near(*([weight.grad for weight in each.parameters()] for each in models))


def test_sinks_run_on_the_cuda_kernels(any_target, calls):
    any_target("wgmma")
    ours, _ = pair("causal:gpt_oss", "cuda", sliding_window=128)
    tokens = torch.randint(4, 30, (2, 12), device="cuda")
    ours.bfloat16()(tokens, labels=tokens).loss.backward()
    assert all(call.sinks is not None for call in calls)
    assert [_backends.choose(call, None)[0] for call in calls] == ["cuda", "cuda"]


def call_directly(**arguments):
    """Return what the registered function gives, and its inputs in tile-attn's layout."""
    inputs = torch.randn(3, 2, 7, 4, 8)
    function = transformers.AttentionInterface()[tile_attn.register_transformers()]
    return function(torch.nn.Module(), *inputs.transpose(2, 3), None, **arguments)[0], inputs


def test_a_window_without_a_mask():
    out, inputs = call_directly(sliding_window=3)
    torch.testing.assert_close(out, reference(*inputs, window=(2, 0))[0])


def test_offsets_that_a_layer_hands_over_itself():
    offsets = torch.tensor([0, 3, 7, 14])
    out, inputs = call_directly(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    documents = torch.tensor([[0] * 3 + [1] * 4, [0] * 7])
    mask = documents[:, None, :, None] == documents[:, None, None, :]
    torch.testing.assert_close(out, reference(*inputs, causal=True, mask=mask)[0])


def test_chosen_keys():
    indices = torch.tensor([[0, row // 2, -1] for row in range(7)]).expand(2, 7, 3)
    out, inputs = call_directly(indices=indices)
    mask = (indices[0, :, :, None] == torch.arange(7)).any(1)
    torch.testing.assert_close(out, reference(*inputs, mask=mask)[0])


@pytest.mark.parametrize(
    "argument",
    [
        {"block_indices": torch.zeros(2, 7, 1).long()},
        {"indices": torch.zeros(2, 4, 7, 1).long()},
        {"head_mask": torch.ones(4)},
        {"cache": object()},
        {"temperature": 2.0},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_an_argument_that_is_not_understood_is_refused(argument):
    with pytest.raises(NotImplementedError, match=next(iter(argument))):
        call_directly(**argument)


def test_an_argument_can_be_declared_harmless(monkeypatch):
    monkeypatch.setattr(attend, "IGNORED", set(attend.IGNORED))
    tile_attn.register_transformers(ignore=["sample_ids"])
    out, inputs = call_directly(sample_ids=torch.ones(2), absent=None)
    torch.testing.assert_close(out, reference(*inputs, causal=True)[0])


def test_asking_for_the_weights_warns():
    with pytest.warns(UserWarning, match="no attention weights"):
        call_directly(output_attentions=True)


@pytest.mark.parametrize(("model", "accepted"), [("causal:llama", True), ("causal:bloom", False)])
def test_a_subclass_is_judged_as_its_parent(model, accepted):
    config, eager = sweep.shrink(model)
    subclass = type("Tuned", (type(eager),), {"__module__": __name__})
    name = tile_attn.register_transformers()
    if accepted:
        assert sweep.build(subclass, config, name).config._attn_implementation == name
    else:
        with pytest.raises(
            ValueError, match=r"Tuned does not support .* computes attention itself"
        ):
            sweep.build(subclass, config, name)


def test_a_model_that_evades_the_check_still_gets_masks_that_it_can_read():
    _, model = sweep.shrink("causal:bloom")
    expected = sweep.run(model, "causal", padded=True)
    model.config._attn_implementation = tile_attn.register_transformers()
    assert_same_logits(sweep.run(model, "causal", padded=True), expected)
