"""Whole models give the same results with tile-attn as with SDPA."""

import pytest
import torch

import tile_attn

pytestmark = pytest.mark.integration

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def small_llama(transformers, implementation):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    return model.to(DEVICE)


def test_pretrained_model_with_a_left_padded_batch(transformers):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"could not fetch {PRETRAINED}: {error}")
    prompts = ["Paris is", "The three primary colours, as every child learns at school, are"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    real = batch.attention_mask.bool()
    assert not real.all()

    def run(implementation):
        model.to(DEVICE).set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        with torch.no_grad():
            logits = model(**batch).logits[real]
        return logits, model.generate(**batch, max_new_tokens=12, do_sample=False)

    (logits, text), (sdpa_logits, sdpa_text) = run(tile_attn.register_transformers()), run("sdpa")
    torch.testing.assert_close(logits, sdpa_logits, atol=1e-3, rtol=1e-3)
    assert torch.equal(text, sdpa_text)


def test_pretrained_t5_with_its_position_bias(transformers):
    name = "google-t5/t5-small"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        models = [
            transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation=each)
            for each in (tile_attn.register_transformers(), "eager")
        ]
    except OSError as error:
        pytest.skip(f"could not fetch {name}: {error}")
    prompts = [
        "translate English to German: Hello.",
        "translate English to French: It is late now.",
    ]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    ours, theirs = (model.to(DEVICE).generate(**batch, max_new_tokens=12) for model in models)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 5])
def test_generation_with_each_cache(transformers, cache, padding):
    tokens = torch.randint(3, 64, (2, 12), device=DEVICE)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0

    def logits(implementation):
        return small_llama(transformers, implementation).generate(
            tokens,
            attention_mask=mask,
            max_new_tokens=4,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )["logits"]

    ours, theirs = logits(tile_attn.register_transformers()), logits("sdpa")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_training_follows_the_same_loss_curve(transformers, gpu):
    # Each sequence repeats itself, which only attention can exploit.
    batches = torch.randint(64, (50, 16, 8), device=DEVICE).repeat(1, 1, 25)

    def losses(implementation):
        model = small_llama(transformers, implementation)
        optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
        curve = []
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(batch, labels=batch).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            curve.append(loss.detach())
        return torch.stack(curve)

    ours, theirs = losses(tile_attn.register_transformers()), losses("sdpa")
    assert ours[-1] < 0.8 * ours[0]
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0.01)
