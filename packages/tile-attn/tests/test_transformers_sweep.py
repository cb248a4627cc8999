"""Each language or vision-language model of transformers matches eager attention, or is refused."""

import importlib.util
from collections import Counter, defaultdict

import pytest

transformers = pytest.importorskip("transformers")

import model_sweep as sweep  # noqa: E402

import tile_attn  # noqa: E402

# The verdicts on plain batches and on packed ones.
RIGHT = [sweep.MATCHES, sweep.MATCHES]
NOT_PACKED = [sweep.MATCHES, sweep.REFUSED]
REFUSED = [sweep.REFUSED, sweep.REFUSED]

# One for each way in which a model can use attention, or go round it.
SAMPLES = {
    "causal:llama": RIGHT,
    "causal:gemma2": RIGHT,  # A cap and a window.
    "causal:gemma4_text": RIGHT,  # Asks for SDPA by name.
    "causal:gpt_oss": RIGHT,  # Sinks.
    "causal:deepseek_v32": NOT_PACKED,  # Chooses the keys of each query.
    "causal:deepseek_v4": NOT_PACKED,  # Adds to its masks.
    "causal:doge": RIGHT,  # Makes masks of its own from them.
    "masked:modernbert": RIGHT,  # A window on both sides.
    "seq2seq:t5": NOT_PACKED,  # A position bias.
    "seq2seq:pegasus_x": NOT_PACKED,  # Its decoder does not say that it is causal.
    "vision:paligemma": RIGHT,  # Its layers say that they are not causal, but its masks are.
    "causal:bloom": REFUSED,
    "causal:xglm": REFUSED,
    "causal:git": REFUSED,
    "causal:mamba": REFUSED,
    "masked:mpnet": REFUSED,
}


@pytest.mark.parametrize("model", SAMPLES)
def test_sample(model):
    if model not in sweep.MODELS:
        pytest.skip(f"transformers {transformers.__version__} has no {model}")
    if "mamba" in model and importlib.util.find_spec("causal_conv1d"):
        pytest.skip("beside causal-conv1d, transformers' own Mamba cannot run on the CPU")
    outcomes = sweep.judge(model)
    assert [outcome.verdict for outcome in outcomes] == SAMPLES[model], outcomes


@pytest.mark.parametrize("lost", ["mask", "window", "sinks"])
def test_the_sweep_notices_a_lost_option(monkeypatch, lost):
    def attention(*inputs, **options):
        return tile_attn.attention(*inputs, **options | {lost: None})

    monkeypatch.setattr("tile_attn._transformers.attend.attention", attention)
    assert sweep.judge("causal:gpt_oss")[0].verdict == sweep.WRONG


def test_the_sweep_notices_documents_that_meet(monkeypatch):
    monkeypatch.setattr("tile_attn._transformers.packing.find_restarts", lambda *_: None)
    assert sweep.judge("causal:llama")[1].verdict == sweep.WRONG


@pytest.mark.integration
def test_every_model(capsys):
    counts, faults = defaultdict(Counter), {}
    for model in sweep.MODELS:
        for layout, outcome in zip(sweep.LAYOUTS, sweep.judge(model), strict=True):
            counts[model.startswith("vision"), layout][outcome.verdict] += 1
            if outcome.verdict not in (sweep.MATCHES, sweep.REFUSED, sweep.NOT_BUILT):
                faults[model, layout] = outcome
    with capsys.disabled():
        print(f"\ntransformers {transformers.__version__}, by images and layout: {dict(counts)}")

    assert faults == {}
    assert counts[False, "plain"][sweep.MATCHES] >= 125
    assert counts[False, "packed"][sweep.MATCHES] >= 100
    assert counts[False, "plain"][sweep.NOT_BUILT] < counts[False, "plain"].total() / 10
    assert counts[True, "packed"][sweep.MATCHES] >= 20
