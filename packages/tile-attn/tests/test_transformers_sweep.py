"""Each language model of transformers matches eager attention, or is refused."""

import importlib.util
from collections import Counter

import pytest

transformers = pytest.importorskip("transformers")

import model_sweep as sweep  # noqa: E402

import tile_attn  # noqa: E402

# One for each way in which a model can use attention, or go round it.
SAMPLES = {
    "causal:llama": sweep.MATCHES,
    "causal:gemma2": sweep.MATCHES,  # A cap and a window.
    "causal:gemma4_text": sweep.MATCHES,  # Asks for SDPA by name.
    "causal:gpt_oss": sweep.MATCHES,  # Sinks.
    "causal:deepseek_v32": sweep.MATCHES,  # Chooses the keys of each query.
    "causal:deepseek_v4": sweep.MATCHES,  # Adds to its masks.
    "causal:doge": sweep.MATCHES,  # Makes masks of its own from them.
    "masked:modernbert": sweep.MATCHES,  # A window on both sides.
    "seq2seq:t5": sweep.MATCHES,  # A position bias.
    "seq2seq:pegasus_x": sweep.MATCHES,  # Its decoder does not say that it is causal.
    "causal:bloom": sweep.REFUSED,
    "causal:xglm": sweep.REFUSED,
    "causal:git": sweep.REFUSED,
    "causal:mamba": sweep.REFUSED,
    "masked:mpnet": sweep.REFUSED,
}


@pytest.mark.parametrize("model", SAMPLES)
def test_sample(model):
    if model not in sweep.MODELS:
        pytest.skip(f"transformers {transformers.__version__} has no {model}")
    if "mamba" in model and importlib.util.find_spec("causal_conv1d"):
        pytest.skip("beside causal-conv1d, transformers' own Mamba cannot run on the CPU")
    verdict, detail = sweep.judge(model)
    assert verdict == SAMPLES[model], detail


@pytest.mark.parametrize("lost", ["mask", "window", "sinks"])
def test_the_sweep_notices_a_lost_option(monkeypatch, lost):
    def attention(*inputs, **options):
        return tile_attn.attention(*inputs, **options | {lost: None})

    monkeypatch.setattr("tile_attn._transformers.attend.attention", attention)
    assert sweep.judge("causal:gpt_oss").verdict == sweep.WRONG


@pytest.mark.integration
def test_every_language_model(capsys):
    outcomes = {model: sweep.judge(model) for model in sweep.MODELS}
    counts = {kind: Counter() for kind in sweep.KINDS}
    for model, outcome in outcomes.items():
        counts[model.partition(":")[0]][outcome.verdict] += 1
    with capsys.disabled():
        print(f"\ntransformers {transformers.__version__}: {counts}")

    sound = (sweep.MATCHES, sweep.REFUSED, sweep.NOT_BUILT)
    assert {model: each for model, each in outcomes.items() if each.verdict not in sound} == {}
    assert counts["causal"][sweep.MATCHES] + counts["masked"][sweep.MATCHES] >= 125
    assert sum(each[sweep.NOT_BUILT] for each in counts.values()) < len(outcomes) / 10
