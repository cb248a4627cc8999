"""Have torch tell a build script that the wheel's GPUs are here."""

import os
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from .shared import ASKED, ASKS_FOR_A_GPU, Config, report


def report_our_gpus(torch: ModuleType, config: Config) -> None:
    if "torch-gpus" in config["off"]:
        return
    capabilities = [divmod(int(gpu), 10) for gpu in config["gpus"]]

    def capability(device: Any = None) -> tuple[int, int]:
        index = device if isinstance(device, int) else torch.device(device or "cuda").index
        return capabilities[index or 0]

    def name(device: Any = None) -> str:
        return "NVIDIA GPU {}.{}".format(*capability(device))

    def properties(device: Any = None) -> SimpleNamespace:
        major, minor = capability(device)
        return SimpleNamespace(major=major, minor=minor, name=name(device))

    answers: dict[str, Callable[..., object]] = {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "current_device": lambda: 0,
        "get_arch_list": lambda: [f"sm_{gpu}" for gpu in sorted(config["gpus"], key=int)],
        "get_device_capability": capability,
        "get_device_name": name,
        "get_device_properties": properties,
    }
    for function, answer in answers.items():
        truth, is_of_one = getattr(torch.cuda, function), function.startswith("get_device")
        setattr(torch.cuda, function, _for_scripts(truth, answer, is_of_one, config))


def _for_scripts(
    truth: Callable[..., object], answer: Callable[..., object], is_of_one: bool, config: Config
) -> Callable[..., object]:
    def ask(*arguments: object, **options: object) -> object:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] not in ("torch", "triton"):
            report(config, "torch-gpus", "torch reported the wheel's GPUs to the build script.")
            if is_of_one and len(config["gpus"]) > 1:
                _note_question(config)
        # The rest of torch would go on to use the GPU.
        elif caller != "torch.utils.cpp_extension":
            return truth(*arguments, **options)
        return answer(*arguments, **options)

    return ask


def _note_question(config: Config) -> None:
    """A script that chooses for one GPU may leave out what the wheel's others need."""
    report(config, ASKED, "")
    if not config["may_ask"]:
        print(ASKS_FOR_A_GPU, file=sys.stderr, flush=True)
        os._exit(1)  # past any `except` of the script's
