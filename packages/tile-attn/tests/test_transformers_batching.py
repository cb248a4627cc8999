"""transformers' continuous batching gives each request what `generate` gives it alone."""

import pytest
import torch

import tile_attn
from tile_attn import _backends

transformers = pytest.importorskip("transformers")
pytest.importorskip("psutil", reason="transformers sizes its paged cache with psutil")

import model_sweep as sweep  # noqa: E402

NEW_TOKENS = 6


def generate_batch(model, prompts, **settings):
    """The steps are so small that prompts are cut, and mixed with requests that decode."""
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        pytest.skip("this transformers has no ContinuousBatchingConfig")
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=16, return_logprobs=True, **settings
        ),
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return list(results.values())


def assert_serves_alike(name, device, dtype, monkeypatch, **settings):
    config, eager = sweep.shrink(name)
    ours, eager = sweep.twin(config, eager).to(device, dtype), eager.to(device)
    backends, run = set(), _backends.run

    def note(call, wanted):
        if call.q_offsets is not None:
            backends.add(_backends.choose(call, wanted)[0])
        return run(call, wanted)

    monkeypatch.setattr(_backends, "run", note)
    prompts = [torch.randint(4, 30, (length,)).tolist() for length in (3, 21, 1, 10)]
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    for prompt, result in zip(prompts, generate_batch(ours, prompts, **settings), strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens], device=device)
        scores = eager(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        chosen = scores.gather(1, tokens[0, len(prompt) :, None])[:, 0].tolist()
        assert len(chosen) == NEW_TOKENS
        assert result.logprobs == pytest.approx(chosen, abs=tolerance)
        assert scores.amax(1).tolist() == pytest.approx(chosen, abs=2 * tolerance)
    assert ours.config._attn_implementation == tile_attn.register_transformers()
    return backends


@pytest.mark.parametrize("name", ["causal:llama", "causal:mistral", "causal:gemma2"])
def test_requests_of_several_lengths(target, monkeypatch, name):
    dtype = torch.float32 if target.device == "cpu" else torch.half
    assert assert_serves_alike(name, target.device, dtype, monkeypatch) == {target.backend}


@pytest.mark.parametrize("name", ["causal:llama", "causal:gemma2"])
def test_in_cuda_graphs(kernel, monkeypatch, name):
    backends = assert_serves_alike(name, "cuda", torch.half, monkeypatch, use_cuda_graph=True)
    assert backends == {"cuda"}


def test_a_model_that_would_mix_requests_is_refused():
    with pytest.raises(ValueError, match="cannot keep the requests of a batch apart"):
        generate_batch(sweep.twin(*sweep.shrink("causal:lfm2_moe")), [[4, 5], [6]])
