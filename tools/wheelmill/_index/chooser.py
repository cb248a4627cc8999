"""The answer to every choice that the front page offers. Its script only looks them up."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from packaging.version import Version

from wheelmill._advice.machine import Machine
from wheelmill._index.advice import Advice, advise, advise_auto, describe_picks
from wheelmill._index.entry import AutoEntry, Entry
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import FUTURE_GPU, MODEL_OF, Arch
from wheelmill._targets.label import Label
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.versions import PYTHONS, cpython_tag, pythons_in, takes

GPUS = (*MODEL_OF, FUTURE_GPU, None)


@dataclass(frozen=True)
class Choices:
    """What the form asks about one package. A lone None stands for a question that it skips."""

    torch: Sequence[str | None]
    python: Sequence[str | None]
    platform: Sequence[Platform]
    cuda: Sequence[Cuda | None]

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> Self:
        """`entries` are in the order in which their platforms are offered."""
        torches = {torch for entry in entries for torch in torch_choices(entry)}
        cudas = {entry.profile.cuda for entry in entries if entry.profile.cuda}
        platforms = (p for e in entries for p in e.wheel.platforms if p != ANY_PLATFORM)
        return cls(
            torch=[*sorted(torches, key=_torch_order, reverse=True)] or [None],
            python=[*_pythons_to_ask(entries)] or [None],
            platform=[*dict.fromkeys(platforms), ANY_PLATFORM],
            cuda=[*sorted(cudas)] or [None],
        )


def torch_choices(entry: Entry) -> list[str]:
    """There are some where users have to choose the wheel by their torch."""
    torch = entry.profile.torch
    if not entry.profile.needs_torch or not torch[0].is_one_series:
        return []
    series = ".".join(map(str, min(torch[0].named).release[:2]))
    is_whole = all(torch[0].specifier.contains(f"{series}.{patch}") for patch in (0, 99))
    return [*entry.own_torches] if entry.own_torches and not is_whole else [f"{series}.*"]


def serves_torch(entry: Entry, choice: str | None) -> bool:
    own = torch_choices(entry)
    series = ".".join((choice or "").split(".")[:2]) + ".*"
    return not own or choice in own or (series in own and "dev" not in (choice or ""))


def _torch_order(choice: str) -> tuple[bool, Version]:
    """The page opens with the highest, which should be a release and not a nightly."""
    version = Version(choice.removesuffix(".*"))
    return (not version.is_prerelease, version)


def _pythons_to_ask(entries: Iterable[Entry]) -> list[str]:
    """Each Python at which the wheels on offer change, newest first. None if they never do."""
    built = [entry.profile for entry in entries if not entry.is_pure]
    abis = {tag.abi for profile in built for tag in profile.tags}
    free_threaded = {f"{p}t" for p in PYTHONS if cpython_tag(f"{p}t").split("-")[1] in abis}
    allowed = {tuple(pythons_in(profile.pythons)) for profile in built}
    if len(allowed) < 2 and not free_threaded:
        return []
    # A wheel for every later Python is named by its first alone.
    named = {p for pythons in allowed for p in (pythons[:1] if PYTHONS[-1] in pythons else pythons)}
    places = [PYTHONS.index(python) for python in named]
    usual = reversed(PYTHONS[min(places) : max(places) + 1] if places else ())
    return [p for python in usual for p in (python, f"{python}t") if p in {python, *free_threaded}]


def pythons_served(entry: Entry, choices: Choices) -> list[str]:
    """Those of the form's Pythons in which an installer takes the wheel."""
    allowed = pythons_in(entry.profile.pythons)
    return [
        python
        for python in filter(None, choices.python)
        if python.removesuffix("t") in allowed and takes(python, entry.wheel.tags)
    ]


def answers(
    entries: Sequence[Entry], copies: Sequence[AutoEntry], choices: Choices
) -> dict[str, object]:
    """`places` runs through torch, Python, platform, GPU and CUDA, the last changing fastest."""
    distinct: dict[str, int] = {}
    places = []
    pythons = {entry.file: pythons_served(entry, choices) for entry in entries}
    for torch, python, platform in product(choices.torch, choices.python, choices.platform):
        wheels = [
            entry
            for entry in entries
            if serves_torch(entry, torch)
            and (not python or python in pythons[entry.file])
            and any(map(platform.runs_wheels_for, entry.wheel.platforms))
        ]
        lack = "" if any(not e.is_pure for e in wheels) else _lack(entries, platform, torch, python)
        for gpu in GPUS:
            for answer in _for_gpu(wheels, copies, platform, gpu, choices.cuda):
                text = json.dumps(answer | {"verdict": lack or answer["verdict"]})
                places.append(distinct.setdefault(text, len(distinct)))
    return {"places": places, "answers": list(map(json.loads, distinct))}


def _lack(
    entries: Sequence[Entry], platform: Platform, torch: str | None, python: str | None
) -> str:
    """Where the platform has wheels, but not for this torch and Python."""
    if not entries:
        return "Every release is yanked."
    if not any(platform in entry.wheel.platforms and not entry.is_pure for entry in entries):
        return ""
    wanted = " with ".join(
        filter(None, (torch and f"torch {torch}", python and f"Python {python}"))
    )
    return f"No wheel with GPU code is built for {wanted} on this platform."


def _for_gpu(
    wheels: Sequence[Entry],
    copies: Sequence[AutoEntry],
    platform: Platform,
    gpu: Arch | None,
    cudas: Sequence[Cuda | None],
) -> Iterable[dict[str, object]]:
    machine = Machine(platform, (Device("GPU", gpu),) if gpu else ())
    whole = advise(wheels, machine)
    advices = {
        cuda: whole.among([e for e in wheels if e.profile.cuda in (cuda, None)]) for cuda in cudas
    }
    for cuda in cudas:
        yield _answer(advices, cuda, has_gpu=bool(gpu)) | _auto_answer(whole, copies, cuda)


def _answer(
    advices: Mapping[Cuda | None, Advice], cuda: Cuda | None, has_gpu: bool
) -> dict[str, object]:
    first, smallest = advices[cuda].recommended, advices[cuda].smallest
    able = [
        c for c, each in advices.items() if each.recommended and each.has_code(each.recommended)
    ]
    verdict, offers = "", [(first, "Without compiled GPU code")]
    if first and first.is_for_cpu:
        offers = [(first, "For the CPU: it uses no GPU")]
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


def _auto_answer(
    whole: Advice, copies: Sequence[AutoEntry], cuda: Cuda | None
) -> dict[str, object]:
    """The version that the one command pins, and what it gives this machine."""
    files = {entry.file for entry in whole.entries}
    copies = [copy for copy in copies if copy.source in files and _suits(copy.wheel.label, cuda)]
    if not copies:
        return {}
    pinned = max(copies, key=lambda copy: (not copy.is_pure, copy.wheel.version))
    # Its wheels are of any CUDA version, unless its own version names one.
    version = pinned.wheel.version
    advice = whole.among([entry for entry in whole.entries if entry.auto_version == version])
    auto = advise_auto(copies, advice)
    if not whole.machine.devices and not auto.pip:
        outcome = "With no GPU, the commands above take the all-GPU wheel, as an image needs."
        if not any(copy.wheel.version == version and not copy.properties for copy in copies):
            outcome = "With no GPU, the command above finds no wheel."
    elif not auto.uv or not advice.ok:
        outcome = "The commands above get no code for this GPU."
    elif auto.pip and [pick.copy for pick in auto.uv] == [auto.pip.copy]:
        outcome = f"Here both commands above take {describe_picks(auto.uv)}."
    else:
        pip = f"pip takes {describe_picks([auto.pip])}" if auto.pip else "With pip, use one below"
        outcome = f"Here the uv command above takes {describe_picks(auto.uv)}. {pip}."
    return {"auto": f"{pinned.wheel.name}=={version}", "outcome": outcome}


def _suits(label: Label, cuda: Cuda | None) -> bool:
    return not label.cuda or not cuda or label.cuda.agrees_with(cuda)
