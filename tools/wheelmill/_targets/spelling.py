"""Lists of GPU targets, as people spell them and as build tools do."""

import re
from collections.abc import Iterable

from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.gpus import GPU_MODELS, Arch, Target

_CAPABILITY = re.compile(
    r"(?P<prefix>sm_?|compute_?)?(?:(?P<major>\d{1,2})\.(?P<minor>\d)|(?P<number>\d{2,3}))"
    r"(?P<suffix>[af])?(?P<mode>-real|-virtual)?",
    re.ASCII,
)
_EXAMPLES = "8.0, 80, sm_80, 9.0a, 100f, 12.0+PTX, 120-real or 120-virtual"
_OLDEST_MAJOR = 3
_PRODUCTS = {name: gpu.arch for gpu in GPU_MODELS for name in (*gpu.names, *gpu.other_names)}
_PRODUCT_BY_KEY = {name.replace(" ", "").upper(): name for name in _PRODUCTS}
# As nvidia-smi prints one, too: NVIDIA A100-SXM4-80GB.
_PRODUCT = (
    rf"(?i)(?:(?:nvidia|geforce|tesla)[ -]*)*({'|'.join(_PRODUCTS).replace(' ', '[ -]?')})"
    r"(?:[ -](?:sxm\d?|pcie|nvl|hbm\de?|\d+gb|ti|super))*"
)


def gpu_words(text: str) -> list[str]:
    """Part a list at `;`, `,` and spaces, but not at those inside a product's name."""
    pattern = rf"{_PRODUCT}(?:\+ptx)?(?![^;,\s])|[^;,\s]+"
    return [match[0] for match in re.finditer(pattern, re.sub(r"\s*\+\s*", "+", text))]


def product_name(word: str) -> str | None:
    match = re.fullmatch(_PRODUCT, word, re.ASCII)
    return _PRODUCT_BY_KEY[re.sub("[ -]", "", match[1].upper())] if match else None


def parse_targets(text: str) -> tuple[Target, ...]:
    """Sorted, and distinct."""
    if not (words := gpu_words(text)):
        raise InputError("bad-gpu", f"The GPU list is empty. Name GPUs like {_EXAMPLES}.")
    return tuple(sorted({target for word in words for target in _parse_word(word)}))


def _parse_word(word: str) -> list[Target]:
    if word.lower().endswith("+ptx"):
        arch = _parse_one(word[: -len("+ptx")]).arch
        return [Target(arch), Target(arch, "ptx")]
    return [_parse_one(word)]


def _parse_one(word: str) -> Target:
    if product := product_name(word):
        return Target(_PRODUCTS[product])
    if word.isascii() and word.isdigit() and 5 <= int(word[:3]) <= 12:
        raise InputError("bad-gpu", f"'{word}' is not a GPU. Did you mean '{word}.0'?")
    match = _CAPABILITY.fullmatch(word.lower())
    if match:
        number = int(match["number"] or match["major"] + match["minor"])
        arch = Arch.from_number(number, match["suffix"] or "")
    if not match or arch.major < _OLDEST_MAJOR:
        message = f"'{word}' is not a GPU. Write a compute capability like {_EXAMPLES}."
        if re.match(r"(?i)(?!sm|compute)[a-z]", word):
            message += (
                f" Or name a product that wheelmill knows. {suggest(word.upper(), _PRODUCTS)}"
            )
        raise InputError("bad-gpu", message)
    is_compute = (match["prefix"] or "").startswith("compute")
    if is_compute and match["mode"] == "-real":
        raise InputError(
            "bad-gpu",
            f"'{word}' asks for PTX (compute_) and for machine code (-real). "
            f"Write {arch} for machine code, or {arch}+PTX for both.",
        )
    return Target(arch, "ptx" if is_compute or match["mode"] == "-virtual" else "cubin")


def format_targets(targets: Iterable[Target], separator: str = ";") -> str:
    """The spelling for people and stored files. `parse_targets` reads it back unchanged."""
    return separator.join(
        f"{arch.code}-virtual" if kinds == {"ptx"} else _torch_word(arch, kinds)
        for arch, kinds in _kinds_by_arch(targets).items()
    )


def for_torch(targets: Iterable[Target]) -> str:
    """TORCH_CUDA_ARCH_LIST. It has no way to ask for PTX alone, so that brings a cubin too."""
    return ";".join(_torch_word(arch, kinds) for arch, kinds in _kinds_by_arch(targets).items())


def for_cmake(targets: Iterable[Target]) -> str:
    """CUDAARCHS and CMAKE_CUDA_ARCHITECTURES."""
    return ";".join(
        f"{target.arch.code}-{'virtual' if target.kind == 'ptx' else 'real'}" for target in targets
    )


def for_nvcc(targets: Iterable[Target]) -> list[str]:
    return [f"-gencode=arch=compute_{t.arch.code},code={nvcc_code(t)}" for t in targets]


def nvcc_code(target: Target) -> str:
    return f"{'compute' if target.kind == 'ptx' else 'sm'}_{target.arch.code}"


def _kinds_by_arch(targets: Iterable[Target]) -> dict[Arch, set[str]]:
    kinds: dict[Arch, set[str]] = {}
    for target in sorted(targets):
        kinds.setdefault(target.arch, set()).add(target.kind)
    return kinds


def _torch_word(arch: Arch, kinds: set[str]) -> str:
    return f"{arch}+PTX" if "ptx" in kinds else str(arch)
