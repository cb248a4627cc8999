"""A model gives eager attention's result, except that a packed batch is parted, or refused."""

import contextlib
import copy
import functools
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tile_attn
from tile_attn import _backends
from tile_attn._transformers import packing

transformers = pytest.importorskip("transformers")

import model_sweep as sweep  # noqa: E402

LENGTHS = [11, 1, 3, 9]
TOTAL = sum(LENGTHS)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
BY_OFFSETS = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
CANNOT_PART = "cannot part the documents"

INTERPRETED = () if torch.cuda.is_available() else pytest.mark.integration


@pytest.fixture(params=["cpu", "mma", "wgmma", pytest.param("triton", marks=INTERPRETED)])
def device(request, any_target, monkeypatch):
    """Each back end. Only attention runs in half precision, so that a fault stands out."""
    target, run = any_target(request.param), _backends.run

    def insist(call, _):
        is_additive = call.mask is not None and call.mask.is_floating_point()
        if target.backend != "cuda" or is_additive:
            return run(call, None if target.backend == "cuda" else target.backend)
        out, lse = run(call._replace(q=call.q.half(), k=call.k.half(), v=call.v.half()), "cuda")
        return out.float(), lse

    monkeypatch.setattr(_backends, "run", insist)
    return target.device


shrink = functools.cache(sweep.shrink)


def pair(model, device="cpu", **changes):
    """A small model on tile-attn, and the same on eager attention."""
    if model not in sweep.MODELS:
        pytest.skip(f"transformers {transformers.__version__} has no {model}")
    config, eager = shrink(model, **changes)
    return sweep.twin(config, eager).to(device), copy.deepcopy(eager).to(device)


def some_tokens(device="cpu", rows=1):
    return torch.randint(4, 30, (rows, TOTAL), device=device)


def moved(inputs, device):
    return {name: t.to(device) if torch.is_tensor(t) else t for name, t in inputs.items()}


def one_by_one(model, tokens, lengths=LENGTHS):
    return torch.cat([model(each).logits for each in tokens.split(lengths, dim=1)], dim=1)


def assert_alike(actual, expected):
    assert sweep.relative_error(actual.detach(), expected.detach()) < (
        1e-2 if actual.is_cuda else 1e-4
    )


def gradients(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def back(logits):
    logits.square().sum().backward()


@pytest.mark.parametrize(
    ("positions", "starts"),
    [
        ("0 1 2 0 1", [3]),
        ("0 0 1 0 0 1", [1, 3, 4]),
        ("5 6 7 0 1 2 3 4 5", [3]),
        ("2 3 4 2 3 1 1", [3, 5, 6]),
        ("0 1 7 8 0 1 5", [4]),
        ("0 1 2 0 1 2 3 1 1", [3]),
        ("0 1 2 0 1 -1 -1", [3, 5, 6]),
        ("0 1 2 0 1 _0 _0", [3]),
        ("_9 _0 0 1 _0 0 1 _1", [5]),
        ("_0 _0 0 1 2", []),
        ("0 1 2 _0 _0", []),
        ("0 _0 1 2", []),
        ("0 0 0 0", []),
        ("0 0 1 1 2 2", []),
        ("0 0 0 1 1 1", []),
        ("0 1 2 3 2 3", []),
        ("4 3 2 1 0", []),
        ("3 0 1 4 2", []),
        ("0 0 0 0 2 0 1 / 0 0 1 1 2 0 1 / 0 1 0 1 2 0 1", [5]),
    ],
)
def test_where_documents_start(positions, starts):
    """An underscore marks padding, and a slash the next axis."""
    axes = [axis.split() for axis in positions.split("/")]
    ids = torch.tensor([[[int(word.lstrip("_")) for word in axis]] for axis in axes])
    inputs = {"input_ids": ids[0], "position_ids": ids.squeeze(0)}
    if "_" in positions:
        inputs["attention_mask"] = torch.tensor([["_" not in word for word in axes[0]]])
    restarts = packing.find_restarts(inputs)
    assert ([] if restarts is None else (restarts[0].nonzero()[:, 0] + 1).tolist()) == starts


def test_padding_may_have_any_document_number():
    numbers, real = torch.tensor([[-1, 0, 0, 1, 1, 0]]), torch.tensor([[0, 1, 1, 1, 1, 0]])
    inputs = {"input_ids": numbers, "seq_idx": numbers, "attention_mask": real}
    assert packing.find_restarts(inputs).tolist() == [[False, False, True, False, False]]


def test_the_shortcut_for_usual_positions_finds_the_same_documents():
    for ids in torch.cartesian_prod(*[torch.arange(3)] * 5)[:, None]:
        inputs = {"input_ids": ids, "position_ids": ids}
        short = packing.find_restarts(inputs)
        long = packing.find_restarts(inputs | {"attention_mask": torch.ones_like(ids)})
        assert short is long is None or torch.equal(short, long)


@pytest.mark.parametrize("model", ["causal:llama4_text", "causal:ministral3", "masked:modernbert"])
@pytest.mark.parametrize("given", ["positions", "offsets"])
def test_models_that_keep_their_positions_from_attention(device, model, given):
    ours, eager = pair(model, device)
    tokens = some_tokens(device)
    inputs = {"position_ids": POSITIONS} | (BY_OFFSETS if given == "offsets" else {})
    assert_alike(ours(tokens, **moved(inputs, device)).logits, one_by_one(eager, tokens))


@pytest.mark.parametrize("model", ["causal:llama", "masked:modernbert"])
@pytest.mark.parametrize("given", ["positions", "offsets"])
def test_packed_rows_with_padding(device, model, given):
    ours, eager = pair(model, device)
    tokens = some_tokens(device, rows=2)
    real = torch.arange(TOTAL, device=device).expand(2, -1).clone()
    real = torch.stack([real[0] < 20, real[1] >= 4])
    lengths = [11, 1, 8, 6, 14]
    positions = torch.ones_like(tokens)
    positions[real] = torch.cat([torch.arange(length, device=device) for length in lengths])
    inputs = {"attention_mask": real.long(), "position_ids": positions}
    if given == "offsets":
        inputs |= dict.fromkeys(BY_OFFSETS, torch.tensor([0, *lengths], device=device).cumsum(0))
    expected = one_by_one(eager, tokens[real][None], lengths)
    assert_alike(ours(tokens, **inputs).logits[real][None], expected)


def test_offsets_may_leave_out_a_tail_that_has_position_ids():
    ours, eager = pair("causal:llama")
    tokens, offsets = some_tokens(), dict.fromkeys(BY_OFFSETS, OFFSETS[:-1])
    assert_alike(ours(tokens, position_ids=POSITIONS, **offsets).logits, one_by_one(eager, tokens))


def test_padding_inside_a_document():
    ours, eager = pair("causal:llama")
    tokens, real = some_tokens()[:, :7], torch.tensor([[1, 1, 0, 1, 1, 1, 1]]).bool()
    logits = ours(tokens, real, torch.tensor([[0, 1, 0, 2, 0, 1, 2]])).logits
    assert_alike(logits[real][None], one_by_one(eager, tokens[real][None], [3, 3]))


@pytest.mark.parametrize("model", ["masked:bert", "masked:modernbert"])
def test_constant_positions_in_an_encoder(device, model):
    tokens = some_tokens(device, rows=2)
    inputs = {"attention_mask": torch.ones_like(tokens), "position_ids": torch.zeros_like(tokens)}
    models = pair(model, device)
    assert_alike(*(each(tokens, **inputs).logits for each in models))
    del inputs["attention_mask"]
    assert_alike(*(each(tokens, **inputs).logits for each in models))


@pytest.mark.parametrize("offsets", [{}, BY_OFFSETS], ids=["positions", "offsets"])
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_a_callers_mask_is_obeyed_as_it_is(device, offsets, kind):
    ours, eager = pair("causal:llama", device)
    tokens, seen = some_tokens(device), torch.ones(1, 1, TOTAL, TOTAL, device=device).tril()
    inputs = moved({"position_ids": POSITIONS} | offsets, device)
    actual = ours(tokens, seen.bool() if kind == "boolean" else seen.log(), **inputs).logits
    assert_alike(actual, eager(tokens, seen.log(), **inputs).logits)


def test_a_mask_that_is_wider_than_a_sliding_cache(device):
    ours, _ = pair("causal:mistral", device)
    tokens = some_tokens(device)
    result = ours(tokens, use_cache=True)
    name = "cache" if "cache" in result else "past_key_values"
    mask = torch.zeros(1, 1, 1, TOTAL + 1, device=device)
    with pytest.raises(ValueError, match="a mask for 25 keys in a layer that has 8"):
        ours(tokens[:, :1], mask, **{name: result[name]})


def test_the_offsets_of_the_text_leave_an_image_whole(device):
    ours, eager = pair("vision:qwen2_vl")
    image = sweep.find_image(eager)
    image = image._replace(inputs=moved(image.inputs, device))
    ours, eager, tokens = ours.to(device), eager.to(device), some_tokens(device)
    first = sweep.with_image(tokens[:, :5], image)
    expected = torch.cat([eager(**first).logits, eager(tokens[:, 5:]).logits], dim=1)
    offsets = torch.tensor([0, 5 + image.tokens, TOTAL + image.tokens], device=device)
    inputs = sweep.with_image(tokens, image) | dict.fromkeys(BY_OFFSETS, offsets)
    assert_alike(ours(**inputs).logits, expected)


@pytest.mark.parametrize("axes", [3, 4])
def test_positions_with_several_axes(axes):
    ours, eager = pair("vision:qwen2_vl")
    tokens = some_tokens()
    actual = ours(tokens, position_ids=POSITIONS.expand(axes, 1, -1)).logits
    assert_alike(actual, one_by_one(eager, tokens))


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize("buffer", ["position_ids", "attention_mask", "cu_seq_lens_q"])
def test_a_buffer_that_is_refilled_before_the_backward_pass(device, checkpoints, buffer):
    ours, eager = pair("causal:llama", device)
    if checkpoints:
        ours.train().gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    tokens, index = some_tokens(device), torch.arange(TOTAL, device=device)[None]
    actual, expected, held = [], [], None
    for cut in (5, 17):
        values = {
            "position_ids": torch.where(index < cut, index, index - cut),
            "attention_mask": index >= cut,
            "cu_seq_lens_q": torch.tensor([0, cut, TOTAL], device=device),
        }[buffer]
        held = values if held is None else held.copy_(values)
        inputs = dict.fromkeys(BY_OFFSETS if buffer in BY_OFFSETS else [buffer], held)
        actual.append(ours(tokens, **inputs).logits[:, cut:])
        expected.append(eager(tokens[:, cut:]).logits)
    held.zero_()
    actual, expected = torch.cat(actual, dim=1), torch.cat(expected, dim=1)
    assert_alike(actual, expected)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(back, actual).result()
    back(expected)
    assert_alike(gradients(ours), gradients(eager))


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize("passed", ["by position", "in a dict"])
def test_a_callers_boolean_mask_that_is_refilled(device, checkpoints, passed):
    ours, eager = pair("causal:qwen2", device)
    if checkpoints:
        ours.train().gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    tokens, seen = some_tokens(device, rows=2), torch.ones(1, 1, TOTAL, TOTAL, device=device).tril()
    actual, expected, held = [], [], seen.bool()
    for values in (seen, seen.mT):
        mask = held.copy_(values).expand(2, -1, -1, -1)
        if passed == "by position":
            actual.append(ours(tokens, mask).logits)
        else:
            actual.append(ours(tokens, attention_mask={"full_attention": mask}).logits)
        expected.append(eager(tokens, values.log()).logits)
    held.zero_()
    actual, expected = torch.cat(actual), torch.cat(expected)
    assert_alike(actual, expected)
    back(actual)
    back(expected)
    assert_alike(gradients(ours), gradients(eager))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_repeat_the_dropout_of_a_packed_batch(device, reentrant):
    tokens, found = some_tokens(device), []
    for checkpoints in (False, True):
        model = pair("masked:bert", device)[0].train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        back(model(tokens, position_ids=POSITIONS.to(device)).logits)
        found.append(gradients(model))
    assert_alike(*found)


def test_two_threads_in_one_model():
    ours, eager = pair("causal:llama")
    tokens, barrier = some_tokens(), threading.Barrier(2, timeout=60)
    ours.model.embed_tokens.register_forward_hook(lambda *hooked: (barrier.wait(), hooked[2])[1])
    with ThreadPoolExecutor(2) as threads:
        packed, plain = threads.map(lambda ids: ours(tokens, None, ids).logits, [POSITIONS, None])
    assert_alike(packed, one_by_one(eager, tokens))
    assert_alike(plain, eager(tokens).logits)


@pytest.mark.parametrize("packed", ["outer", "inner"])
def test_a_model_that_runs_within_the_pass_of_another(packed):
    (outer, eager), (inner, _) = pair("causal:llama"), pair("causal:llama")
    tokens, positions, logits = some_tokens(), {packed: POSITIONS}.get, {}
    outer.model.embed_tokens.register_forward_hook(
        lambda *_: logits.update(inner=inner(tokens, None, positions("inner")).logits)
    )
    logits["outer"] = outer(tokens, None, positions("outer")).logits
    assert_alike(logits.pop(packed), one_by_one(eager, tokens))
    assert_alike(*logits.values(), eager(tokens).logits)


def test_a_model_that_is_switched_after_loading_and_called_by_its_forward():
    _, model = pair("masked:modernbert")
    tokens = some_tokens()
    apart, together = one_by_one(model, tokens), model(tokens, position_ids=POSITIONS).logits
    model.set_attn_implementation(tile_attn.register_transformers())
    assert_alike(model.forward(tokens, position_ids=POSITIONS).logits, apart)
    model.set_attn_implementation("eager")
    assert torch.equal(model(tokens, position_ids=POSITIONS).logits, together)


@pytest.fixture
def unwatched(monkeypatch):
    """Two Llamas, as if their classes were imported only now, or tile-attn not yet registered."""
    ours, eager = pair("causal:llama")
    for model_class in (type(ours), type(ours.model)):
        monkeypatch.setattr(model_class, "forward", model_class.forward.__wrapped__)
    return ours, eager


def test_a_model_that_is_unpickled_before_any_is_built(unwatched):
    ours, eager = unwatched
    ours, tokens = pickle.loads(pickle.dumps(ours)), some_tokens()
    assert_alike(ours(tokens, position_ids=POSITIONS).logits, one_by_one(eager, tokens))


@pytest.mark.parametrize("purpose", ["devices", "autocast"])
def test_a_model_whose_forward_was_replaced_before_it_was_switched(unwatched, purpose):
    """These are accelerate's two ways to do that."""
    _, eager = unwatched
    model, tokens = eager.model, some_tokens()
    expected = one_by_one(eager, tokens)
    if purpose == "devices":
        model._old_forward = model.forward
        model.forward = lambda *inputs, **options: model._old_forward(*inputs, **options)
    else:
        cast = torch.autocast("cpu", enabled=False)
        model.forward = types.MethodType(cast(type(model).forward), model)
    model.set_attn_implementation(tile_attn.register_transformers())
    assert_alike(eager.lm_head(model(tokens, position_ids=POSITIONS).last_hidden_state), expected)


def test_a_subclass_that_packs_for_its_parent():
    config, eager = shrink("causal:llama")

    class Packer(type(eager)):
        def forward(self, documents):
            return super().forward(torch.cat(documents, dim=1), position_ids=POSITIONS)

    ours, tokens = sweep.build(Packer, config, tile_attn.register_transformers()), some_tokens()
    ours.load_state_dict(eager.state_dict())
    assert_alike(ours(tokens.split(LENGTHS, dim=1)).logits, one_by_one(eager, tokens))


@pytest.mark.parametrize("given", [TOTAL, 6], ids=["whole", "packed otherwise"])
@pytest.mark.parametrize("marks", [{"position_ids": POSITIONS}, BY_OFFSETS], ids=["ids", "offsets"])
def test_a_subclass_that_packs_its_own_inputs_anew(given, marks):
    config, eager = shrink("causal:llama")

    class Packer(type(eager)):
        def forward(self, input_ids, position_ids):
            return super().forward(input_ids, **marks)

    ours, tokens = sweep.build(Packer, config, tile_attn.register_transformers()), some_tokens()
    ours.load_state_dict(eager.state_dict())
    assert_alike(ours(tokens, torch.arange(TOTAL)[None] % given).logits, one_by_one(eager, tokens))


def test_a_subclass_that_runs_a_whole_row_beside_its_packed_one():
    config, eager = shrink("causal:llama")

    class Both(type(eager)):
        def forward(self, input_ids, position_ids):
            whole = super().forward(input_ids, position_ids=torch.arange(TOTAL)[None])
            return whole.logits, super().forward(input_ids, position_ids=position_ids).logits

    ours, tokens = sweep.build(Both, config, tile_attn.register_transformers()), some_tokens()
    ours.load_state_dict(eager.state_dict())
    whole, packed = ours(tokens, POSITIONS)
    assert_alike(whole, eager(tokens).logits)
    assert_alike(packed, one_by_one(eager, tokens))


def test_a_model_of_ones_own_around_one_with_another_config():
    inner, eager = pair("causal:llama")

    class Wrapper(transformers.LlamaPreTrainedModel):
        def forward(self, input_ids, **options):
            return self.inner(input_ids, **options)

    ours, tokens = Wrapper(copy.deepcopy(inner.config)), some_tokens()
    ours.inner = inner
    assert_alike(ours(tokens, position_ids=POSITIONS).logits, one_by_one(eager, tokens))


@pytest.mark.parametrize("model", ["causal:lfm2_moe", "causal:minimax", "seq2seq:bart"])
def test_models_in_which_documents_would_meet_elsewhere(model):
    ours, eager = pair(model)
    tokens = some_tokens()
    with pytest.raises(ValueError, match=CANNOT_PART):
        ours(tokens, position_ids=POSITIONS)
    assert_alike(ours(tokens).logits, eager(tokens).logits)


class Shifted(torch.nn.Module):
    def forward(self, hidden):
        return hidden.roll(1, 1)


@pytest.mark.parametrize("layer", [Shifted(), torch.nn.Conv1d(TOTAL, TOTAL, 3, padding=1)], ids=str)
def test_a_layer_that_was_added_and_mixes_tokens(layer):
    ours, _ = pair("causal:llama")
    ours.model.layers[1].mlp = layer
    with pytest.raises(ValueError, match=f"{type(layer).__name__} mixes tokens"):
        ours(some_tokens(), **BY_OFFSETS)


@pytest.mark.parametrize("mask", [None, torch.zeros(1, 1, TOTAL, TOTAL)], ids=["none", "its own"])
def test_a_layer_that_drops_the_mask(mask):
    ours, _ = pair("causal:llama")
    ours.model.layers[1].register_forward_pre_hook(
        lambda _, inputs, options: (inputs, options | {"attention_mask": mask}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="a layer attends without the masks"):
        ours(some_tokens(), position_ids=POSITIONS)
    ours(some_tokens())  # The pass that failed has left nothing behind.


@pytest.mark.parametrize(
    "inputs", [{"position_ids": POSITIONS}, BY_OFFSETS], ids=["ids", "offsets"]
)
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_only_an_empty_cache_takes_a_packed_batch(inputs, kind):
    ours, eager = pair("causal:llama")
    tokens = some_tokens()
    name = "cache" if "cache" in ours(tokens, use_cache=True) else "past_key_values"
    cache = transformers.DynamicCache(config=ours.config)
    if kind == "static":
        cache = transformers.StaticCache(ours.config, max_cache_len=64)
    with torch.no_grad():
        assert_alike(ours(tokens, **inputs, **{name: cache}).logits, one_by_one(eager, tokens))
        with pytest.raises(ValueError, match="the cache already holds tokens"):
            ours(tokens, **inputs, **{name: cache})


@pytest.mark.parametrize("offsets", [[0, 5, 30], [0, 9, 5, 24], [3, 24], [0], [0, 5, 21]], ids=str)
def test_offsets_that_do_not_fit_the_tokens(offsets):
    ours, _ = pair("causal:llama")
    with pytest.raises(ValueError, match="cu_seq_lens_q to rise from 0 to the number of tokens"):
        ours(some_tokens(), **dict.fromkeys(BY_OFFSETS, torch.tensor(offsets)))


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("causal:llama", {"use_cache": True}),
        pytest.param("masked:modernbert", BY_OFFSETS, marks=pytest.mark.integration),
    ],
    ids=["positions", "offsets"],
)
def test_one_compiled_graph_serves_packed_and_plain_batches(model, inputs):
    ours, eager = pair(model, num_hidden_layers=2)
    torch.compiler.reset()
    compiled, tokens = torch.compile(ours, fullgraph=True, backend="eager"), some_tokens()
    assert_alike(
        compiled(tokens, position_ids=POSITIONS, **inputs).logits, one_by_one(eager, tokens)
    )
    if inputs is BY_OFFSETS:
        inputs = dict.fromkeys(BY_OFFSETS, OFFSETS.sign() * TOTAL)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = compiled(tokens, position_ids=torch.arange(TOTAL)[None], **inputs).logits
    assert_alike(actual, eager(tokens).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "tracer", ["counter", pytest.param("compiler", marks=pytest.mark.integration)]
)
def test_a_traced_pass_of_several_tokens_sees_its_cache(cache, tracer):
    ours, eager = pair("causal:gemma2")
    tokens = some_tokens()
    options = {"prefill_chunk_size": 12, "cache_implementation": cache, "disable_compile": True}
    if tracer == "compiler":
        torch.compiler.reset()
        ours.compile(backend="eager")
    with FlopCounterMode(display=False) if tracer == "counter" else contextlib.nullcontext():
        result = ours.generate(
            tokens, max_new_tokens=1, output_logits=True, return_dict_in_generate=True, **options
        )
    assert_alike(result.logits[0], eager(tokens).logits[:, -1])


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_that_cannot_part_raises_when_it_meets_documents(backend):
    ours, eager = pair("causal:lfm2_moe", num_dense_layers=2)
    torch.compiler.reset()
    compiled, tokens = torch.compile(ours, fullgraph=True, backend=backend), some_tokens()
    with torch.no_grad():
        logits = compiled(tokens, None, torch.arange(TOTAL)[None], use_cache=False).logits
        assert_alike(logits, eager(tokens).logits)
        with pytest.raises(RuntimeError, match=CANNOT_PART):
            compiled(tokens, None, POSITIONS, use_cache=False)


@pytest.mark.integration
@pytest.mark.parametrize("compiled", ["model", "model with breaks", "inner model", "layers"])
def test_compiling_with_checkpoints(compiled):
    ours, eager = pair("causal:ministral3")
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    if compiled == "model with breaks":
        ours.model.embed_tokens.register_forward_hook(torch.compiler.disable(lambda *_: None))
    torch.compiler.reset()
    parts = {"inner model": [ours.model], "layers": ours.model.layers}.get(compiled, [ours])
    for part in parts:
        part.compile(backend="aot_eager")
    tokens = some_tokens()
    actual = ours(tokens, use_cache=False, **BY_OFFSETS).logits
    ours(tokens, use_cache=False)
    expected = one_by_one(eager, tokens)
    assert_alike(actual, expected)
    back(actual)
    back(expected)
    assert_alike(gradients(ours), gradients(eager))


@torch.no_grad()
def test_a_cuda_graph_follows_its_buffer_of_positions(gpu):
    ours, eager = pair("causal:llama", "cuda")
    tokens, positions = some_tokens("cuda"), torch.arange(TOTAL, device="cuda")[None]
    ours(tokens, torch.ones_like(tokens).triu(1), positions)  # Kernels that take a mask load here.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = ours(tokens, position_ids=positions, use_cache=True).logits
    positions.copy_(POSITIONS)
    graph.replay()
    assert_alike(logits, one_by_one(eager, tokens))


def generate_left_padded(model, length, device):
    tokens = torch.randint(4, 30, (4, length), device=device)
    real = torch.arange(length, device=device) >= torch.arange(4, device=device)[:, None] * 5
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=real.long(), **options)


def test_left_padded_generation_builds_no_square_mask(device, monkeypatch):
    shapes, run = set(), _backends.run
    monkeypatch.setattr(
        _backends, "run", lambda call, name: shapes.add(call.mask.shape) or run(call, name)
    )
    generate_left_padded(pair("causal:llama", device)[0], 20, device)
    assert {shape[2] for shape in shapes} == {1}


def test_left_padded_generation_takes_memory_linear_in_the_length(kernel):
    model, length = pair("causal:llama", "cuda")[0].bfloat16(), 32768
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    generate_left_padded(model, length, "cuda")
    assert torch.cuda.max_memory_allocated() - before < length**2  # One row's boolean mask.
