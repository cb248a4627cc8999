"""Compares tile-attn with eager attention in transformers' models of text and images, shrunk.

python model_sweep.py [KIND:TYPE ...] prints each model's outcomes, plain and packed, with counts.
"""

import contextlib
import copy
import inspect
import re
import sys
from collections import Counter, defaultdict
from functools import partial
from itertools import accumulate, product
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import tile_attn
from tile_attn import _backends

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
MODELS = [f"{kind}:{name}" for kind, names in KINDS.items() for name in names]

LAYOUTS = ("plain", "packed")

MATCHES, REFUSED, NOT_BUILT = "matches", "refused", "not built"
BYPASSES, WRONG, CRASHES = "never calls tile-attn", "wrong", "crashes"

LENGTH = 24
DOCUMENTS = (11, 1, 3, 9)
MOST_PARAMETERS = 60_000_000
TOLERANCE = 1e-3  # Of the largest logit.

# What each setting shrinks to, under all the names that models have for it. Windows and sparse
# choices are shorter than the input, so that they take effect.
SMALL = {
    64: """hidden_size d_model n_embd n_embed dim emb_dim embedding_size embed_dim hidden_dim
        word_embed_proj_dim true_hidden_size intra_bottleneck_size pooler_hidden_size lru_width
        mamba_d_ssm attention_hidden_size hidden_size_global out_hidden_size projection_dim
        encoder_hidden_size text_hidden_size vision_hidden_size projector_hidden_size
        projection_hidden_size image_token_embed_dim""",
    32: """intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size dim_ff mlp_dim
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size""",
    16: """head_dim d_kv d_head dim_head v_head_dim kv_channels kv_lora_rank q_lora_rank o_lora_rank
        qk_head_dim global_head_dim swa_head_dim index_head_dim attention_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size
        hidden_size_per_layer_input""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window sliding_window_size index_topk
        attention_chunk_size local_attention attention_window_size mamba_chunk_size chunk_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads swa_num_attention_heads index_n_heads num_experts n_routed_experts
        num_local_experts moe_num_experts zero_expert_num linear_num_key_heads linear_num_heads
        linear_num_value_heads mm_tokens_per_image num_query_tokens""",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token
        moe_topk moe_k top_k_experts o_groups""",
    1: "n_group n_groups num_expert_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
LAYERS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"),
    *("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"),
)
VOCABULARY = 256
IMAGE_TOKEN = VOCABULARY - 2

# What some models need beside that, as their defaults are incomplete or tied to their sizes.
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
HYBRID = ["linear_attention", "full_attention"]
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
ZAMBA = {
    "hidden_size": 64,
    "attention_hidden_size": 128,
    "attention_head_dim": 32,
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
}
SPECIAL = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "gemma4": {"vision_config": {}},
    "janus_vqgan": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16},
    "llama4_vision_model": {
        "intermediate_size": 256,
        **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 64),
    },
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
    "mllama_vision_model": {
        "num_global_layers": 1,
        "max_num_tiles": 1,
        "supported_aspect_ratios": [[1, 1]],
        "intermediate_layers_indices": [0],
        "vision_output_dim": 128,
    },
    "bamba": MAMBA | {"hidden_size": 64, "attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False, "num_hidden_layers": 2},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 2, 4],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "d_model": 64,
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": HYBRID},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "mamba2": {"hidden_size": 64, "num_heads": 8, "head_dim": 16},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 1},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 2]},
}

# Where these differ from eager attention, SDPA is the judge.
EAGER_SEES_THE_FUTURE = {
    "causal:moshi",  # Some releases build no causal mask unless there is a padding mask.
    "causal:recurrent_gemma",  # Left padding sees every key, and recurrent layers carry that on.
}


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def small_settings(config, layers, share_keys):
    """The settings of a default config, shrunk. `layers` may be None to keep the depth."""
    defaults = config.to_dict()
    sizes = {name: size for size, names in SMALL.items() for name in names.split()}
    if not share_keys:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    if "qk_rope_head_dim" in defaults:
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    if layers is not None:
        sizes |= dict.fromkeys(LAYERS, layers)
    depth = next((defaults[name] for name in LAYERS if name in defaults), None)

    settings = {}
    for name, value in defaults.items():
        if name in config.sub_configs and value is not None:
            part = getattr(config, name)
            settings[name] = {"model_type": part.model_type} | small_settings(
                part, layers, share_keys
            )
        elif name in sizes and type(value) is int:
            settings[name] = (
                min(sizes[name], value) if value > 0 and "head" not in name else sizes[name]
            )
        elif (
            name in ("num_key_value_heads", "head_dim", "n_routed_experts", "num_experts_per_tok")
            and value is None
        ):
            settings[name] = sizes[name]
        elif name == "image_size" and type(value) is type(defaults.get("patch_size")) is int:
            settings[name] = 4 * defaults["patch_size"]
        elif name == "image_grid_pinpoints":
            settings[name] = [[4 * config.vision_config.patch_size] * 2]
        elif name in ("image_token_id", "image_token_index"):
            settings[name] = IMAGE_TOKEN
        elif name == "rope_parameters" and len((value or {}).get("mrope_section", ())) == 3:
            settings[name] = value | {"mrope_section": [3, 3, 2]}
        elif "vocab_size" in name and type(value) is int:
            settings[name] = min(value, VOCABULARY)
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            settings[name] = value if value < 4 else VOCABULARY - 1
        elif isinstance(value, list) and layers is not None and len(value) == depth:
            # One of each kind of layer, where the kinds are few enough.
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = (kinds * layers)[:layers]
    for name, value in SPECIAL.get(config.model_type, {}).items():
        is_part = name in config.sub_configs and name in settings
        settings[name] = settings[name] | value if is_part else value
    return settings


def build(model_class, config, implementation):
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    return model_class._from_config(config, attn_implementation=implementation).float().eval()


def shrink(model, **changes):
    """The model's class and a small config, and the eager model. Tries a few ways to shrink it."""
    kind, name = model.split(":")
    model_class = getattr(transformers, KINDS[kind][name])
    default = model_class.config_class(**copy.deepcopy(SPECIAL.get(name, {})))
    failures = []
    for layers, share_keys in [(2, True), (2, False), (None, True), (None, False)]:
        try:
            settings = small_settings(default, layers, share_keys) | changes
            if kind == "causal" and hasattr(default, "is_decoder"):
                settings["is_decoder"] = True
            config = model_class.config_class(**settings)
            with torch.device("meta"):
                parameters = build(model_class, config, "eager").num_parameters()
            if parameters > MOST_PARAMETERS:
                raise MemoryError(f"{parameters} parameters are left")
            eager = build(model_class, config, "eager")
            sharpen(eager)
            if kind == "vision":
                shrink_axes(eager)
                logits = run_with_image(eager, find_image(eager))
            else:
                logits = run(eager, kind, padded=False)
            if not logits.isfinite().all():
                raise ArithmeticError("eager attention gives NaN")
            return config, eager
        except Exception as error:
            failures.append(error)
    raise LookupError(describe(failures[0]))


def sharpen(model):
    """Fresh weights are so small that attention hardly shows in the logits."""
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and parameter.is_floating_point():
            torch.nn.init.normal_(parameter, std=max(parameter.shape[-2:]) ** -0.5)
        elif "sink" in name or name.endswith("_gate"):
            torch.nn.init.normal_(parameter, mean=2.0)


def shrink_axes(model):
    """The sections of a rotary embedding with several axes must fill the smaller heads."""
    for module in model.modules():
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            pairs, axes = len(module.inv_freq), len(module.mrope_section)
            module.mrope_section = [pairs // axes] * (axes - 1)
            module.mrope_section.append(pairs - sum(module.mrope_section))


def twin(config, eager, implementation=None):
    """The same model on tile-attn, or on another implementation."""
    ours = build(type(eager), config, implementation or tile_attn.register_transformers())
    ours.load_state_dict(eager.state_dict())
    shrink_axes(ours)
    return ours


def batch(padded):
    """Tokens and their mask. Of the padded rows, one is padded on each side."""
    torch.manual_seed(1)
    tokens = torch.randint(4, 30, (3, LENGTH))
    real = torch.ones_like(tokens)
    if padded:
        real[0, :5] = real[1, -7:] = 0
    return tokens, real


@torch.no_grad()
def run(model, kind, padded):
    """The logits of the real tokens."""
    tokens, real = batch(padded)
    inputs = {"input_ids": tokens, "attention_mask": real} if padded else {"input_ids": tokens}
    if kind == "seq2seq" and model.config.is_encoder_decoder:
        return model(**inputs, decoder_input_ids=tokens[:, :13]).logits
    return model(**inputs).logits[:, :LENGTH][real.bool()]


@torch.no_grad()
def last_logits(model):
    return model(batch(padded=False)[0][:, :6], logits_to_keep=3).logits


def generated(model, cache):
    """The prompt is shorter than any window, so that masks are left out where they can be."""
    tokens, real = batch(padded=False)
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    steps = model.generate(
        tokens[:, :6],
        attention_mask=real[:, :6],
        min_new_tokens=4,
        max_new_tokens=4,
        do_sample=False,
        cache_implementation=cache,
        **options,
    )
    return torch.stack(steps.logits)


class Image(NamedTuple):
    inputs: dict
    tokens: int  # How many stand for it in the text.
    marks: list  # The inputs that tell the model which those are.


def image_layouts(config, parameters):
    """One image, in each of the forms that processors give."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    vision = getattr(vision, "vision_config", vision)
    patch = getattr(vision, "patch_size", 14)
    patch = patch if isinstance(patch, int) else patch[0]
    side = getattr(vision, "image_size", None) or 4 * patch
    side = side if isinstance(side, int) else side[0]
    frames = getattr(vision, "temporal_patch_size", 1)
    frames = getattr(vision, "patch_temporal", frames)
    shapes = [
        *((1, *tiles, 3, side, side) for tiles in ([], [1], [2], [1, 1])),
        *((*rows, 3 * frames * patch**2) for rows in ([16], [1, 16], [1, 36])),
        (16, 3, patch, patch),
    ]
    beside = {
        "image_grid_thw": [[1, 4, 4]],
        "image_sizes": [[side, side]],
        "spatial_shapes": [[4, 4]],
        "image_merge_sizes": [2],
        "image_position_ids": [list(product(range(6), repeat=2))],
        "aspect_ratio_ids": [[1]],
        "aspect_ratio_mask": [[[1]]],
        "qformer_input_ids": [[5, 6, 7]],
    }
    taken = {name: torch.tensor(beside[name]) for name in beside if name in parameters}
    torch.manual_seed(2)
    images = [{"pixel_values": torch.randn(shape)} for shape in shapes]
    return [image | taken for image in images] + images  # LLaVA takes sizes for some towers only.


def find_image(eager):
    """An image that changes the logits. An error may say how many tokens it needs."""
    failures = []
    parameters = inspect.signature(eager.forward).parameters
    marks = [name for name in parameters if name.endswith("token_type_ids")]
    for inputs in image_layouts(eager.config, parameters):
        counts = [4]
        for count in counts:
            image = Image(inputs, count, marks)
            other = image._replace(inputs=inputs | {"pixel_values": -inputs["pixel_values"]})
            try:
                if relative_error(*(run_with_image(eager, each) for each in (image, other))) > 1e-2:
                    return image
                failures.append(ArithmeticError("the image changes nothing"))
            except Exception as error:
                failures.append(error)
                if count == 4 and "token" in str(error):
                    numbers = [int(number) for number in re.findall(r"\d+", str(error))]
                    guesses = {*numbers, *(number // 64 for number in numbers), 16} - {4}
                    counts += sorted(guess for guess in guesses if 0 < guess <= 600)
    raise LookupError(" / ".join(dict.fromkeys(describe(error)[:90] for error in failures)))


def with_image(tokens, image):
    """The inputs for a row of tokens, with an image after the first three."""
    if image is None:
        return {"input_ids": tokens}
    stand_ins = torch.full((1, image.tokens), IMAGE_TOKEN, device=tokens.device)
    tokens = torch.cat([tokens[:, :3], stand_ins, tokens[:, 3:]], dim=1)
    marks = dict.fromkeys(image.marks, (tokens == IMAGE_TOKEN).long())
    return {"input_ids": tokens} | image.inputs | marks


@torch.no_grad()
def run_with_image(model, image, padding=0):
    tokens = batch(padded=False)[0][:1]
    inputs = with_image(tokens, image)
    if padding:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][:, :padding] = 0
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:, :13]
    return model(**inputs).logits[:, padding:]


def generated_with_image(model, image):
    inputs = with_image(batch(padded=False)[0][:1, :6], image)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return torch.stack(
        model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, **options).logits
    )


@torch.no_grad()
def run_packed(model, image, marking, first_token=0, only=None):
    """The logits of each document of a packed row, of which `only` one may be left unmasked.

    The image, if any, is in the first.
    """
    tokens = batch(padded=False)[0][:1]
    tokens[0, 0] += first_token
    inputs = with_image(tokens, image)
    lengths = [DOCUMENTS[0] + (image.tokens if image else 0), *DOCUMENTS[1:]]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    inputs["position_ids"] = positions
    if marking == "offsets":
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    elif marking == "no cache":
        inputs["use_cache"] = False
    elif marking == "padded tail":
        inputs["attention_mask"] = torch.ones_like(positions)
        inputs["attention_mask"][:, -2:] = positions[:, -2:] = 0
    if only is not None:
        labels = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
        inputs["attention_mask"] = inputs.get("attention_mask", 1) * (labels == only).long()
    return model(**inputs).logits[:, : sum(lengths)].split(lengths, dim=1)


@torch.no_grad()
def run_apart(model, image, kept):
    """Each document by itself, with the position ids that it has in the packed row."""
    tokens = batch(padded=False)[0][:1, :kept]
    logits = []
    for index, document in enumerate(tokens.tensor_split(list(accumulate(DOCUMENTS[:-1])), dim=1)):
        inputs = with_image(document, None if index else image)
        length = inputs["input_ids"].shape[1]
        logits.append(model(**inputs, position_ids=torch.arange(length)[None]).logits[:, :length])
    return torch.cat(logits, dim=1)


def packing_error(ours, eager, image, marking):
    """How far a packed row is from its documents' own results."""
    documents = run_packed(ours, image, marking)
    padding = 2 if marking == "padded tail" else 0
    actual = torch.cat(documents, dim=1)
    actual = actual[:, : actual.shape[1] - padding]
    with contextlib.suppress(Exception):  # Some models cannot run without an image.
        error = relative_error(actual, run_apart(eager, image, LENGTH - padding))
        if error < TOLERANCE:
            return error

    # Some models count positions from the start of the row, whatever ids they get. Then the judge
    # is the row in which all else is padding, and a change to one document must reach no other.
    alone = [run_packed(eager, image, marking, only=each)[each] for each in range(len(DOCUMENTS))]
    expected = torch.cat(alone, dim=1)[:, : actual.shape[1]]
    changed = run_packed(ours, image, marking, first_token=1)
    leak = relative_error(torch.cat(changed[1:], dim=1), torch.cat(documents[1:], dim=1))
    error = relative_error(actual, expected)
    if error > TOLERANCE:  # Where eager attention parts the row in a way of its own, that counts.
        expected = torch.cat(run_packed(eager, image, marking), dim=1)[:, : actual.shape[1]]
        error = relative_error(actual, expected)
    return max(error, 10 * leak)


def trials(kind, eager, image):
    """Each way to run a model, and eager's result. Not every model can run in every way."""
    if image is not None:
        needed = {"plain": partial(run_with_image, image=image)}
        optional = {
            "padded": partial(run_with_image, image=image, padding=2),
            "generation": partial(generated_with_image, image=image),
        }
    else:
        needed = {
            "plain": partial(run, kind=kind, padded=False),
            "padded": partial(run, kind=kind, padded=True),
        }
        optional = {
            "last logits": last_logits,
            "generation": partial(generated, cache=None),
            "static cache": partial(generated, cache="static"),
        }
    found = {name: (trial, trial(eager)) for name, trial in needed.items()}
    for name, trial in optional.items() if kind != "masked" else ():
        with contextlib.suppress(Exception):
            found[name] = (trial, trial(eager))
    return found


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def relative_error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


def failure(error):
    refused = isinstance(error, (ValueError, NotImplementedError)) and "tile_attn" in str(error)
    return Outcome(REFUSED if refused else CRASHES, describe(error))


def judge(model):
    """The outcomes with plain batches and with packed ones."""
    kind = model.partition(":")[0]
    try:
        config, eager = shrink(model)
        image = find_image(eager) if kind == "vision" else None
        expected = trials(kind, eager, image)
    except Exception as error:
        return (Outcome(NOT_BUILT, describe(error)),) * 2
    try:
        ours = twin(config, eager)
    except Exception as error:
        return (failure(error),) * 2
    return judge_plain(model, config, ours, eager, expected), judge_packed(ours, eager, image)


def judge_packed(ours, eager, image):
    """A model counts as refused if any way of packing is, and no other is wrong."""
    errors, refusal = {}, None
    for marking in ("positions", "no cache", "offsets", "padded tail"):
        try:
            errors[marking] = packing_error(ours, eager, image, marking)
        except Exception as error:
            refusal = failure(error)
            if refusal.verdict == CRASHES:
                try:
                    run_packed(eager, image, marking)
                except Exception:
                    refusal = Outcome(REFUSED, f"by eager attention too: {refusal.detail}")
                else:
                    return refusal
    detail = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    if not all(error < TOLERANCE for error in errors.values()):
        return Outcome(WRONG, detail)
    return refusal or Outcome(MATCHES, detail)


def judge_plain(model, config, ours, eager, expected):
    with mock.patch.object(_backends, "run", wraps=_backends.run) as backend:
        try:
            actual = {name: trial(ours) for name, (trial, _) in expected.items()}
        except Exception as error:
            return failure(error)

    errors = {name: relative_error(actual[name], expected[name][1]) for name in actual}
    detail = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    for name, (trial, _) in expected.items():
        if model in EAGER_SEES_THE_FUTURE and not errors[name] < TOLERANCE:
            errors[name] = relative_error(actual[name], trial(twin(config, eager, "sdpa")))
            detail += f", {name} against SDPA {errors[name]:.0e}"
    if not all(error < TOLERANCE for error in errors.values()):
        return Outcome(WRONG, detail)
    return Outcome(MATCHES if backend.called else BYPASSES, detail)


def main():
    transformers.logging.set_verbosity_error()
    counts = defaultdict(Counter)
    for model in sys.argv[1:] or MODELS:
        for layout, (verdict, detail) in zip(LAYOUTS, judge(model), strict=True):
            counts[f"{model.partition(':')[0]}, {layout}"][verdict] += 1
            print(f"{model:36} {layout:6} {verdict:10} {detail}", flush=True)
    for group, verdicts in counts.items():
        print(f"{group}: {dict(verdicts)}")


if __name__ == "__main__":
    main()
