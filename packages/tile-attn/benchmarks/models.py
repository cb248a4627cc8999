"""Times transformers models of real widths and few layers, with tile-attn and with SDPA.

python models.py [CASE ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers
from timing import Work, setup

import tile_attn

VOCABULARY = 8192
NEW_TOKENS = 32
LEAST_SECONDS = 0.1
ROUNDS = 9  # The host's time varies more than the GPU's.

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
    "max_position_embeddings": 16384,
}
GEMMA = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "num_hidden_layers": 6,
    "sliding_window": 1024,
}

Case = tuple[transformers.PreTrainedModel, Work]


def build(kind: str, **sizes: int) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes)
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    with torch.device("cuda"):
        return auto.from_config(config, dtype=torch.bfloat16)


def training(kind: str, sizes: dict[str, int], batch: int, length: int, layout: str = "") -> Case:
    model = build(kind, **sizes).train()
    tokens = torch.randint(VOCABULARY, (batch, length), device="cuda")
    position = torch.arange(length, device="cuda")
    inputs = {} if kind == "bert" else {"use_cache": False}
    if layout == "padded":  # Rows are from a quarter full to full.
        ends = torch.linspace(length // 4, length, batch, device="cuda")
        inputs["attention_mask"] = position < ends[:, None]
    elif layout == "packed":
        inputs["position_ids"] = (position % (length // 8 + 50))[None]

    def step() -> None:
        model(tokens, labels=tokens, **inputs).loss.backward()
        model.zero_grad()

    return model, step


def generation(batch: int, prompt: int, **cache: object) -> Case:
    model = build("llama", **LLAMA | {"num_hidden_layers": 4}).eval()
    tokens = torch.randint(VOCABULARY, (batch, prompt), device="cuda")
    return model, partial(
        model.generate,
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
        disable_compile=True,
        **cache,
    )


def generation_with_a_static_cache() -> Case:
    model, generate = generation(4, 1024)
    cache = transformers.StaticCache(model.config, max_cache_len=16384)

    def work() -> None:
        generate(past_key_values=cache)
        cache.reset()

    return model, work


CASES: dict[str, tuple[str, Callable[[], Case]]] = {
    "llama": ("Llama training, 4x2048", partial(training, "llama", LLAMA, 4, 2048)),
    "padded": ("The same, padded", partial(training, "llama", LLAMA, 4, 2048, "padded")),
    "packed": (
        "Llama training, eight documents packed in 8192",
        partial(training, "llama", LLAMA, 1, 8192, "packed"),
    ),
    "mistral": (
        "Mistral training, 16384, window 4096",
        partial(training, "mistral", LLAMA | {"sliding_window": 4096}, 1, 16384),
    ),
    "gemma": ("Gemma 3 training, 8192", partial(training, "gemma3_text", GEMMA, 1, 8192)),
    "bert": (
        "BERT training, 64x512, padded",
        partial(training, "bert", {"num_hidden_layers": 6}, 64, 512, "padded"),
    ),
    "dynamic": ("Llama generation, 4x1024, dynamic cache", partial(generation, 4, 1024)),
    "static": ("The same, static cache of 16384", generation_with_a_static_cache),
}


def wall_seconds(work: Work) -> float:
    """The mean time of a call, the host's included."""
    calls, start = 0, time.perf_counter()
    while calls == 0 or time.perf_counter() - start < LEAST_SECONDS:
        work()
        torch.cuda.synchronize()
        calls += 1
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().cases or CASES
    if unknown := set(names) - set(CASES):
        parser.error(f"no case {', '.join(sorted(unknown))}: choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of torch")

    print(f"{setup()}, transformers {transformers.__version__}\n")
    print('| Model | tile-attn, ms | `"sdpa"`, ms | Speed |\n|---|--:|--:|--:|')
    for name in names:
        title, make = CASES[name]
        model, work = make()
        samples = {tile_attn.register_transformers(): [], "sdpa": []}
        for _ in range(1 + ROUNDS):  # The first round warms up.
            for implementation, times in samples.items():
                model.set_attn_implementation(implementation)
                times.append(wall_seconds(work))
        ours, theirs = (1e3 * statistics.median(times[1:]) for times in samples.values())
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
