"""Give an nvcc call the wheel's GPUs, whatever it asked for."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from .arguments import Call, NotUnderstoodError, option
from .shared import KEPT, LONE_CODE, WIDENED, Config, DeclaredException

Events = list[tuple[str, str]]
GPU_OPTIONS = ("gencode", "arch", "code")
_CODE = re.compile(r"(sm|compute|lto)_(\d+)([af]?)")
_NO_ONE_GPU = ("native", "all", "all-major")


class Imposed(NamedTuple):
    call: Call
    label: str | None  # the source's name in its fatbin


def asked_codes(call: Call) -> dict[str, str]:
    """Each code that it asks for, like sm_90a, with the value of a -gencode that makes it."""
    pairs = []
    for text in call.values("gencode"):
        keys = re.sub(r'["\[\]\s]', "", text).strip(",")
        found = re.fullmatch(r"arch=(\w+),code=([\w,]+)|code=([\w,]+),arch=(\w+)", keys)
        if not found:
            raise NotUnderstoodError(f"-gencode {text} is not like arch=compute_90,code=sm_90")
        pairs += [(found[1] or found[4], code) for code in re.findall(r"\w+", found[2] or found[3])]
    arch = (call.last("arch") or "native").strip('"')
    codes = re.findall(r'[^",\[\]\s]+', ",".join(call.values("code")))
    if arch not in _NO_ONE_GPU:
        kind, number, suffix = _parts(arch)
        virtual = f"compute_{number}{suffix}"
        # Alone, -arch=sm_90 stands for that machine code and its PTX.
        pairs += [
            (virtual, code) for code in codes or ([arch] if kind == "lto" else [arch, virtual])
        ]
        if not codes and (kind, suffix) == ("sm", "a"):
            pairs.append((f"compute_{number}", f"compute_{number}"))
    # A suffix on the virtual architecture alone holds for the code too.
    return {
        code + ("" if _parts(code)[2] else _parts(virtual)[2]): f"arch={virtual},code={code}"
        for virtual, code in pairs
    }


def with_our_gpus(call: Call, source: str | None, config: Config, events: Events) -> Imposed:
    if call.phase in ("text", "code"):
        return Imposed(_for_one_gpu(call, source, config, events), source)
    if not (call.has_cuda or call.has(*GPU_OPTIONS) or call.phase in ("link", "device-link")):
        return Imposed(call, source)
    asked, is_compile = asked_codes(call), call.phase in ("object", "fatbin")
    codes, is_kept = _choose(set(asked), source, config)
    label = source
    if is_kept and source:
        # The same file may be compiled again for other GPUs, and the exception is for this one.
        label = f"{source}%20for%20{'_'.join(dict.fromkeys(map(_arch, codes)))}"
        events.append((KEPT, f"{label} {';'.join(codes)}"))
    if source and asked and not set(map(_number, codes)) <= set(map(_number, asked)):
        events.append((WIDENED, str(label)))
    if call.has("dlto", "lto") and call.has_cuda and call.has("gencode"):
        return Imposed(call, label)  # nvcc refuses that, in words of its own
    if is_compile:
        codes = _with_link_time_code(codes, set(asked), call)
    if set(codes) == set(asked) and call.last("arch") not in _NO_ONE_GPU:
        return Imposed(call, label)
    if asked or call.has_cuda:
        said = ", ".join(sorted(asked, key=lambda code: (int(_number(code)), code)))
        text = f"Compiled for {', '.join(codes)}, where it asked for {said or 'no certain GPU'}."
        events.append(("gpu-list", text))
    flags = [option("gencode", asked.get(c) or f"arch=compute_{_arch(c)},code={c}") for c in codes]
    others = call.without(*GPU_OPTIONS, *(("dlto", "lto") if is_compile else ()))
    if others.has("dlto", "lto") and call.has_cuda:
        flags = [option("arch", _only_gpu(codes, "compiles and links with -dlto"))]
    return Imposed(call.having([*others.options, *flags]), label)


def _for_one_gpu(call: Call, source: str | None, config: Config, events: Events) -> Call:
    """A GPU that the project names for such a file stays, as it may make a file for each."""
    is_unnamed = call.has("cubin") and not call.has(*GPU_OPTIONS)
    if call.last("arch") == "native" or is_unnamed:
        code = (
            f"compute_{min(map(_arch, config['codes']), key=lambda arch: int(arch.rstrip('af')))}"
        )
        if call.has("cubin"):
            code = _only_gpu(config["codes"], "makes a cubin for the GPU in the machine")
        events.append(("gpu-list", f"Compiled for {code}, where it asked for this machine's GPU."))
        call = call.having([*call.without("arch").options, option("arch", code)])
    if call.has("cubin", "ptx") and source and not _exception_for(source, config):
        kind = "sm_" if call.has("cubin") else "compute_"
        events += ((LONE_CODE, f"{source} {c}") for c in asked_codes(call) if c.startswith(kind))
    return call


def _only_gpu(codes: list[str], deed: str) -> str:
    arches = list(dict.fromkeys(map(_arch, codes)))
    if len(arches) > 1:
        raise NotUnderstoodError(
            f"it {deed}, which nvcc does for one GPU at a time, and the wheel is for "
            f"{', '.join(arches)}. Build a wheel for each GPU"
        )
    return f"sm_{arches[0]}"


def _with_link_time_code(codes: list[str], asked: set[str], call: Call) -> list[str]:
    """-dlto stands for the code that is optimised at the link, with PTX for a link without it."""
    kinds = {_parts(code)[0] for code in asked}
    if call.has("dlto", "lto"):
        kinds = {"lto", "compute"}
    if "lto" not in kinds:
        return codes
    arches = [_arch(code) for code in codes if not code.startswith("compute_")]
    made = [f"{kind}_{arch}" for arch in arches for kind in sorted(kinds)]
    return list(dict.fromkeys([*made, *(code for code in codes if code.startswith("compute_"))]))


def _exception_for(source: str, config: Config) -> DeclaredException | None:
    named = (each for each in config["exceptions"] if each["source"])
    return next((each for each in named if fnmatchcase(f"/{source}", str(each["source"]))), None)


def _choose(asked: set[str], source: str | None, config: Config) -> tuple[list[str], bool]:
    """The codes, and whether they serve only some of the wheel's GPUs, with no exception yet."""
    gpus, own = set(map(_number, asked)), _exception_for(source, config) if source else None
    for exception in config["exceptions"]:
        if exception["source"] and exception is not own:
            continue
        if asked and gpus <= set(exception["gpus"]):
            return sorted(asked), False
        if exception is own:
            fitting = [code for code in exception["codes"] if _number(code) in config["gpus"]]
            ours = [code for code in config["codes"] if _number(code) in exception["gpus"]]
            has_suffix = any(code.endswith(("a", "f")) for code in fitting)
            return (fitting if has_suffix else ours) or exception["codes"][:1], False
    special = sorted(set(map(_arch, asked)) & config["reach"].keys())
    codes = [_with_suffix(code, special, config) for code in config["codes"]]
    # The plain PTX that comes with -arch=sm_90a serves later GPUs, and no earlier one.
    later = [
        int(_number(c)) for c in asked if c.startswith("compute_") and f"{_arch(c)}a" in special
    ]
    if not special or sum(code[-1] not in "af" for code in asked) > len(later):
        return codes, False
    # All that it asked for has a suffix, so the file uses what other GPUs lack.
    kept = [
        code
        for code in codes
        if _is_reached(code, special, config) or any(int(_number(code)) >= gpu for gpu in later)
    ]
    return kept or [f"sm_{special[0]}"], kept != codes


def _with_suffix(code: str, special: list[str], config: Config) -> str:
    """Where the project wants 90a, plain 90 may not compile. Both run on the same GPU."""
    if code.startswith("sm_") and code[-1].isdigit():
        for arch in special:
            if _number(code) in config["reach"][arch]:
                return code + arch[-1]
    return code


def _is_reached(code: str, special: list[str], config: Config) -> bool:
    return code[-1] in "af" and any(_number(code) in config["reach"][arch] for arch in special)


def _parts(code: str) -> tuple[str, ...]:
    if not (found := _CODE.fullmatch(code)):
        raise NotUnderstoodError(f"'{code}' is no GPU target, like sm_90 or compute_90")
    return found.groups()


def _number(code: str) -> str:
    return _parts(code)[1]


def _arch(code: str) -> str:
    return code.partition("_")[2]
