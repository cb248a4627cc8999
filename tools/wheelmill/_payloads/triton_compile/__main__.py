"""Run the script for one GPU, and compile what it launches. It takes a JSON file of orders."""

import gzip
import hashlib
import json
import multiprocessing
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from ..triton_runtime import wrappers
from ..triton_runtime.guards import MissError, describe
from ..triton_runtime.signature import Signature
from .context import RefusalError, context_of, is_own_function, signature_of, why_must_import
from .recording import Call, Launch, pretend, record
from .specialising import compile_launch


@dataclass(frozen=True)
class _Job:
    kernel: Any
    signature: Signature
    launch: Launch
    stored: Path


# Kernels and tensors cannot be sent to a worker, so it inherits them.
_jobs: dict[str, _Job] = {}


def main(orders: Mapping[str, Any]) -> dict[str, Any]:
    pretend(**orders["gpu"])
    recording = record(orders["script"], orders["kernels_module"])
    kernels, calls = {}, []
    for name in dict.fromkeys(call.name for call in recording.calls):
        own = [call for call in recording.calls if call.name == name]
        try:
            kernels[name] = _describe_kernel(own)
            calls += [_plan(call, kernels[name], orders) for call in own]
        except (RefusalError, MissError) as error:
            return {"refused": {"kernel": name, "place": own[0].place, "reason": str(error)}}
    return {
        "triton": triton.__version__,
        "kernels": kernels,
        "calls": calls,
        "compiled": dict(_results(orders)),
        "unmarked": sorted(recording.unmarked),
    }


def _describe_kernel(calls: list[Call]) -> dict[str, Any]:
    core = wrappers.innermost(calls[0].kernel)
    if any(wrappers.innermost(call.kernel).fn is not core.fn for call in calls):
        raise RefusalError("two different kernels have that name")
    launches = (launch for call in calls for launch in call.launches)
    values = (value for each in launches for value in (*each.args, *each.kwargs.values()))
    found = context_of(core, list(dict.fromkeys(_functions_among(values))))
    return {
        "signature": signature_of(core),
        "context": found,
        "must_import": why_must_import(calls[0].name, calls[0].kernel, found),
    }


def _functions_among(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _functions_among(value)
        elif isinstance(value, triton.language.constexpr):
            yield from _functions_among([value.value])
        elif is_own_function(value):
            yield value


def _plan(call: Call, described: Mapping[str, Any], orders: Mapping[str, Any]) -> dict[str, Any]:
    core, signature = wrappers.innermost(call.kernel), Signature(described["signature"])
    wanted, launches = orders["configs"].get(call.name), {}
    for launch in call.launches:
        named = signature.bind(launch.args, launch.kwargs)
        chosen_by = [index for index, each in enumerate(wanted or ()) if _has(named, each)]
        if wanted is None or chosen_by:
            traits = repr(signature.read(dict(sorted(named.items())))[0])
            key = _hash(call.name, described["context"], traits)
            stored = Path(orders["store"], _hash(key, orders["gpu"], orders["tools"]))
            _jobs[key], launches[key] = _Job(core, signature, launch, stored), chosen_by
    return {"kernel": call.name, "place": call.place, "launches": launches}


def _has(named: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    return all(key in named and describe(named[key]) == describe(config[key]) for key in config)


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _results(orders: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    missing = []
    for key in sorted(_jobs.keys() - orders["served"]):
        if not orders["is_clean"] and (stored := _read(_jobs[key].stored)):
            yield key, stored
        else:
            missing.append(key)
    with ProcessPoolExecutor(orders["jobs"], multiprocessing.get_context("fork")) as pool:
        results = zip(missing, pool.map(_compile, missing), strict=True)
        for done, (key, result) in enumerate(results):
            print(f"[{done + 1}/{len(missing)}] {_jobs[key].kernel.fn.__name__}", flush=True)
            yield key, result


def _read(stored: Path) -> Any:
    """gzip's checksum finds damage."""
    try:
        result = json.loads(gzip.decompress(stored.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error):
        return None
    stored.touch()
    return result


def _compile(key: str) -> dict[str, Any]:
    job = _jobs[key]
    try:
        result = compile_launch(job.kernel, job.signature, job.launch)
    except RefusalError as error:
        result = {"failure": str(error)}
    except Exception as error:  # Triton raises many kinds, and some may not happen again
        return {"failure": f"Triton cannot compile it: {_with_causes(error)}"}
    partial = job.stored.with_suffix(f".{os.getpid()}")
    partial.write_bytes(gzip.compress(json.dumps(result).encode()))
    partial.replace(job.stored)
    return result


def _with_causes(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    return f"{text}\n{_with_causes(error.__cause__)}" if error.__cause__ else text


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_bytes())
    Path(given["answer"]).write_text(json.dumps(main(given)), encoding="utf-8")
