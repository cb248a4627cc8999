"""Programs that never name this package. Each has a new process, as imports come in order."""

import importlib.util
from importlib import metadata

import pytest

PRELUDE = """
import torch
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)

def assert_near(ours, theirs):
    assert (ours.double() - theirs.double()).norm() <= 0.01 * theirs.double().norm()

def assert_ran_here(run):
    from unittest import mock
    from tile_attn import _backends
    with mock.patch.object(_backends, "run", wraps=_backends.run) as spy:
        result = run()
    assert spy.called
    return result
"""

TRANSFORMERS = """
from transformers.utils import import_utils
if device == "cpu":  # transformers insists on a GPU, which tile-attn does not need.
    import_utils.is_torch_cuda_available = lambda: True
from transformers import AutoModelForCausalLM, MistralConfig

def model(implementation):
    config = MistralConfig(
        vocab_size=50, hidden_size=64, intermediate_size=32, num_hidden_layers=2, sliding_window=6,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, pad_token_id=0,
    )
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=dtype)
    return made.to(device)

ours, eager = model("flash_attention_2"), model("eager")
ids = torch.randint(3, 50, (2, 12), device=device)
ids[1, :5] = 0
mask = ids != 0

def train(model):
    logits = model(ids, attention_mask=mask).logits[mask]
    logits.float().square().mean().backward()
    return logits, model.model.layers[0].self_attn.k_proj.weight.grad

for pair in zip(assert_ran_here(lambda: train(ours)), train(eager)):
    assert_near(*pair)
options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True, do_sample=False)
for pair in zip(*(m.generate(ids, attention_mask=mask, **options).logits for m in (ours, eager))):
    assert_near(*pair)

documents = [ids[:1, :9], ids[:1, 9:10], ids[1:, 5:]]
positions = torch.cat([torch.arange(each.shape[1], device=device) for each in documents])[None]
packed = ours(torch.cat(documents, 1), position_ids=positions).logits
assert_near(packed, torch.cat([eager(each).logits for each in documents], 1))
"""

DIFFUSERS = """
from diffusers import FluxTransformer2DModel

model = FluxTransformer2DModel(
    in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
    joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8),
).to(device, dtype)
shapes = dict(
    hidden_states=(2, 40, 4), encoder_hidden_states=(2, 5, 8), pooled_projections=(2, 8),
    timestep=(2,), img_ids=(40, 3), txt_ids=(5, 3),
)
inputs = {name: torch.rand(shape, device=device, dtype=dtype) for name, shape in shapes.items()}

def train():
    out = model(**inputs).sample
    return out, *torch.autograd.grad(out.float().square().sum(), model.x_embedder.weight)

# The default, cuDNN on Hopper, gives wrong gradients for this model in torch 2.11.
model.set_attention_backend("_native_math")
expected = train()
for backend in ("flash", "flash_varlen"):
    model.set_attention_backend(backend)
    for pair in zip(assert_ran_here(train), expected):
        assert_near(*pair)
"""


def require(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    if not list(metadata.distributions(name="tile-attn-as-flash")):
        pytest.skip("needs this package to be installed, with its entry point")


@pytest.mark.integration
def test_transformers_answers_by_a_name_that_was_imported_before_torch(python):
    require("transformers")
    code = "from transformers.utils import is_flash_attn_greater_or_equal as reaches; import torch"
    assert python("-c", f"{code}; print(reaches('2.8.3'), reaches('2.10'))") == "True False"


@pytest.mark.integration
@pytest.mark.parametrize("start", ["import transformers", ""], ids=["before-torch", "after-torch"])
def test_transformers_trains_and_generates(python, start):
    require("transformers")
    python("-c", "\n".join([start, PRELUDE, TRANSFORMERS]))


@pytest.mark.integration
@pytest.mark.parametrize("start", ["import diffusers", ""], ids=["before-torch", "after-torch"])
def test_diffusers_trains(python, start):
    require("diffusers")
    python("-c", "\n".join([start, PRELUDE, DIFFUSERS]))
