"""transformers' padding, windows and documents reach attention without a dense mask."""

import pytest
import torch
from attention_reference import assert_near

import tile_attn
from tile_attn import _backends
from tile_attn._transformers.masks import StructuredMask

transformers = pytest.importorskip("transformers")

import model_sweep as sweep  # noqa: E402
from transformers import masking_utils as theirs  # noqa: E402

PADDING = torch.arange(12) >= torch.tensor([[0], [5]])
DOCUMENTS = torch.tensor([[0] * 3 + [1] * 9, [0] * 12])
POSITIONS = torch.tensor([[*range(3), *range(9)], [*range(12)]])
WINDOW = theirs.sliding_window_causal_mask_function(4)
PACKED = theirs.packed_sequence_mask_function(DOCUMENTS)


def both_masks(**changes):
    build = transformers.AttentionMaskInterface()[tile_attn.register_transformers()]
    sizes = {"batch_size": 2, "q_length": 12, "kv_length": 12, "q_offset": 0, "kv_offset": 0}
    config, _ = sweep.shrink("causal:llama")
    options = sizes | {"config": config, "allow_is_causal_skip": False} | changes
    return build(**options), theirs.sdpa_mask(**options)


@pytest.mark.parametrize(
    "function",
    [
        theirs.causal_mask_function,
        theirs.bidirectional_mask_function,
        WINDOW,
        theirs.sliding_window_bidirectional_mask_function(3),
    ],
    ids=["causal", "full", "window", "both sides"],
)
@pytest.mark.parametrize(
    "sizes",
    [{}, {"q_length": 3, "q_offset": 9, "kv_length": 8, "kv_offset": 4}],
    ids=["no cache", "cache"],
)
def test_a_structured_mask_reads_as_the_dense_one(function, sizes):
    ours, dense = both_masks(mask_function=function, attention_mask=PADDING, **sizes)
    assert isinstance(ours, StructuredMask)
    assert torch.equal(ours, dense)


def test_so_does_a_packed_one():
    ours, dense = both_masks(mask_function=theirs.and_masks(WINDOW, PACKED))
    assert ours.offsets.tolist() == [0, 3, 12, 24]
    assert torch.equal(ours, dense)


@pytest.mark.parametrize(
    ("inner", "positions", "kind"),
    [
        (WINDOW, POSITIONS, StructuredMask),
        (WINDOW, POSITIONS + 7, StructuredMask),
        (WINDOW, POSITIONS * 2, torch.Tensor),
        (theirs.and_masks(WINDOW, PACKED), POSITIONS, torch.Tensor),
    ],
    ids=["from zero", "from seven", "with gaps", "documents by position"],
)
def test_sides_that_are_counted_in_positions(inner, positions, kind):
    if not hasattr(theirs, "remap_positions_for_packed_sequence"):
        pytest.skip("this transformers counts in indices only")
    remapped = theirs.remap_positions_for_packed_sequence(inner, positions)
    ours, dense = both_masks(mask_function=theirs.and_masks(remapped, PACKED))
    assert type(ours) is kind
    assert torch.equal(ours, dense)


@pytest.mark.parametrize(
    "changes",
    [
        {"mask_function": theirs.or_masks(WINDOW, PACKED)},
        {"mask_function": theirs.chunked_causal_mask_function(4, torch.zeros(2).long())},
        {"mask_function": theirs.and_masks(WINDOW, PACKED), "attention_mask": PADDING},
        {"mask_function": WINDOW, "q_length": 5},
        {"mask_function": WINDOW, "q_offset": torch.tensor(0)},
    ],
    ids=["union", "chunks", "packed and padded", "spare slots", "offset in a tensor"],
)
def test_other_masks_stay_dense(changes):
    ours, dense = both_masks(**changes)
    assert type(ours) is torch.Tensor
    assert torch.equal(ours, dense)


def test_a_mask_that_a_model_changes_counts_as_changed():
    ours, dense = both_masks(mask_function=WINDOW)
    ours[..., 0] = True
    dense = dense.index_fill(3, torch.tensor(0), True)
    attend = transformers.AttentionInterface()[tile_attn.register_transformers()]
    arguments = (torch.nn.Module(), *torch.randn(3, 2, 2, 12, 8))
    assert torch.equal(attend(*arguments, ours)[0], attend(*arguments, dense)[0])


INPUTS = {
    "plain": {},
    "padded": {"attention_mask": PADDING.flip(1)},
    "packed": {"position_ids": POSITIONS},
}


def assert_trains_alike(ours, eager, layout, device="cpu"):
    tokens = torch.randint(4, 30, (2, 12), device=device)
    inputs = {name: tensor.to(device) for name, tensor in INPUTS[layout].items()}
    real = PADDING.flip(1).to(device)
    logits = [model(tokens, use_cache=False, **inputs).logits[real] for model in (ours, eager)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    for each in logits:
        each.square().mean().backward()
    assert_near(*([weight.grad for weight in model.parameters()] for model in (ours, eager)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("model", ["causal:llama", "causal:gemma2"], ids=["full", "windowed"])
@pytest.mark.parametrize("layout", INPUTS)
def test_no_dense_mask_is_built(request, monkeypatch, device, model, layout):
    if device == "cuda":
        request.getfixturevalue("gpu")
    calls, run = [], _backends.run
    monkeypatch.setattr(_backends, "run", lambda call, name: calls.append(call) or run(call, name))
    monkeypatch.delattr(StructuredMask, "dense")
    config, eager = sweep.shrink(model)
    assert_trains_alike(sweep.twin(config, eager).to(device), eager.to(device), layout, device)
    shapes = {None if call.mask is None else call.mask.shape for call in calls}
    assert shapes == {(2, 1, 1, 12) if layout == "padded" else None}


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("wrapping", ["compiled", "checkpointed", "reentrant"])
def test_layers_that_are_wrapped_one_by_one(layout, wrapping):
    config, eager = sweep.shrink("causal:llama", num_hidden_layers=1)
    ours = sweep.twin(config, eager).train()
    if wrapping == "compiled":
        torch.compiler.reset()
        ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    else:
        ours.gradient_checkpointing_enable({"use_reentrant": wrapping == "reentrant"})
    assert_trains_alike(ours, eager, layout)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("use", ["moved", "read"])
def test_a_mask_that_a_later_checkpointed_layer_uses(layout, use):
    config, eager = sweep.shrink("causal:llama")
    ours = sweep.twin(config, eager).train()
    ours.gradient_checkpointing_enable({"use_reentrant": False})

    def before_layer(_, inputs, options):
        mask = options["attention_mask"]
        # The first is what a model that is spread over several devices does.
        mask = mask.to("cpu", copy=True) if use == "moved" else mask & mask
        assert isinstance(mask, StructuredMask) == (use == "moved")
        return inputs, options | {"attention_mask": mask}

    ours.model.layers[1].register_forward_pre_hook(before_layer, with_kwargs=True)
    assert_trains_alike(ours, eager, layout)
