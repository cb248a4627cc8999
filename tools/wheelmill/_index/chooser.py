"""The answer to every choice that the front page offers. Its script only looks them up."""

from collections.abc import Mapping, Sequence
from itertools import product

from wheelmill._index.advice import Advice, advise
from wheelmill._index.entry import Entry
from wheelmill._support.machine import Machine
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import FUTURE_GPU, MODEL_OF
from wheelmill._targets.platform import ANY_PLATFORM, Platform


def torch_choice(entry: Entry) -> str | None:
    """Set where users have to choose the wheel by their torch."""
    torch = entry.profile.torch
    if entry.profile.needs_torch and torch[0].is_one_series:
        return str(torch[0].specifier).removeprefix("==")
    return None


def answers(
    entries: Sequence[Entry],
    cudas: Sequence[Cuda | None],
    platforms: Sequence[Platform],
    torches: Sequence[str | None],
) -> dict[str, object]:
    """By the values of the form's package, GPU, CUDA, platform and torch, joined with spaces."""
    table: dict[str, object] = {}
    packages = dict.fromkeys(entry.wheel.name for entry in entries)
    for package, torch in product(packages, torches or [None]):
        wheels = [
            e for e in entries if e.wheel.name == package and torch_choice(e) in (torch, None)
        ]
        for gpu, platform in product([*MODEL_OF, FUTURE_GPU, None], [*platforms, ANY_PLATFORM]):
            machine = Machine(platform, (Device("GPU", gpu),) if gpu else ())
            advices = {
                cuda: advise([e for e in wheels if e.profile.cuda in (cuda, None)], machine)
                for cuda in cudas or [None]
            }
            for cuda in advices:
                key = " ".join(str(part or "") for part in (package, gpu, cuda, platform, torch))
                table[key] = _answer(advices, cuda, has_gpu=bool(gpu))
    return table


def _answer(advices: Mapping[Cuda | None, Advice], cuda: Cuda | None, has_gpu: bool) -> object:
    first, smallest = advices[cuda].recommended, advices[cuda].smallest
    able = [
        c for c, each in advices.items() if each.recommended and each.has_code(each.recommended)
    ]
    verdict, offers = "", [(first, "Without compiled GPU code")]
    if cuda in able:
        offers = [
            (first, "Recommended: runs on the most GPUs"),
            (smallest, "Smallest for this GPU"),
        ]
    elif able:
        instead = " or ".join(map(str, able))
        verdict = f"No CUDA {cuda} wheel runs on this GPU and platform. Choose CUDA {instead}."
    elif has_gpu and all(e.profile.compiles_at_run_time for e in advices[cuda].entries) and first:
        verdict = "It compiles its kernels as it runs, so its files do not tell which GPUs work."
    elif has_gpu:
        verdict = "No wheel has code for this GPU and platform."
    elif not first:
        verdict = "No wheel runs on this platform without an NVIDIA GPU."
    return {"verdict": verdict, "offers": [(entry.file, role) for entry, role in offers if entry]}
