"""Give an nvcc call the wheel's GPUs, whatever it asked for."""

import re
from fnmatch import fnmatchcase

from .shared import KEPT, Config

Events = list[tuple[str, str]]
_GPU_FLAG = re.compile(r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)=?")
# These write one architecture's code as a file of its own, or no code at all.
NO_FATBIN_FLAGS = {"-ptx", "--ptx", "-cubin", "--cubin", "-optix-ir", "--optix-ir", "-ltoir"}
NO_FATBIN_FLAGS |= {"-E", "--preprocess", "-M", "-MM"}


def with_our_gpus(
    arguments: list[str], source: str | None, config: Config, events: Events
) -> list[str]:
    others, asked = _split(arguments)
    has_source = any(word.endswith(".cu") or word == "cu" for word in others)
    if not (asked or has_source) or not NO_FATBIN_FLAGS.isdisjoint(others):
        return arguments
    if any(code.startswith("lto_") for code in asked):
        return arguments
    codes = _choose(asked, source, config, events)
    if set(codes) == asked:
        return arguments
    said = ", ".join(sorted(asked, key=lambda code: (_number(code).zfill(4), code))) or "no GPU"
    events.append(("gpu-list", f"Compiled for {', '.join(codes)}, where it asked for {said}."))
    flags = (f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes)
    return [*others, *flags]


def _split(arguments: list[str]) -> tuple[list[str], set[str]]:
    """The arguments that say nothing of GPUs, and the codes that the rest ask for."""
    others: list[str] = []
    codes: list[str] = []
    arches: list[str] = []
    words = iter(arguments)
    for word in words:
        flag, is_joined, value = word.partition("=")
        if not _GPU_FLAG.fullmatch(flag):
            others.append(word)
            continue
        value = value if is_joined else next(words, "")
        if "arch" in flag:
            arches.append(value)
        else:
            codes += re.findall(r"(?:sm|compute|lto)_\w+", re.sub(r"arch=\w+", "", value))
    # Alone, -arch=sm_90 stands for that machine code and its PTX.
    if not codes:
        codes = [*arches, *(arch.replace("sm_", "compute_") for arch in arches)]
    return others, set(codes)


def _choose(asked: set[str], source: str | None, config: Config, events: Events) -> list[str]:
    gpus = {_number(code) for code in asked}
    for exception in config["exceptions"]:
        pattern = exception["source"]
        if pattern and not (source and fnmatchcase(f"/{source}", pattern)):
            continue
        if asked and gpus <= set(exception["gpus"]):
            return sorted(asked)
        if pattern:
            fitting = [code for code in exception["codes"] if _number(code) in config["gpus"]]
            ours = [code for code in config["codes"] if _number(code) in exception["gpus"]]
            has_suffix = any(code.endswith(("a", "f")) for code in fitting)
            return (fitting if has_suffix else ours) or exception["codes"][:1]
    special = sorted({code.partition("_")[2] for code in asked} & config["reach"].keys())
    codes = [_with_suffix(code, special, config) for code in config["codes"]]
    if not special or not source or any(code[-1] not in "af" for code in asked):
        return codes
    # All that it asked for has a suffix, so the file uses what other GPUs lack.
    kept = [code for code in codes if _is_reached(code, special, config)] or [f"sm_{special[0]}"]
    if kept != codes:
        events.append((KEPT, f"{source} {';'.join(kept)}"))
    return kept


def _with_suffix(code: str, special: list[str], config: Config) -> str:
    """Where the project wants 90a, plain 90 may not compile. Both run on the same GPU."""
    if code.startswith("sm_") and code[-1].isdigit():
        for arch in special:
            if _number(code) in config["reach"][arch]:
                return code + arch[-1]
    return code


def _is_reached(code: str, special: list[str], config: Config) -> bool:
    return code[-1] in "af" and any(_number(code) in config["reach"][arch] for arch in special)


def _number(code: str) -> str:
    return code.partition("_")[2].rstrip("af")
