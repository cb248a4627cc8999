"""The machine that doctor speaks of: this one, or the one that flags describe."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from wheelmill._advice.machine import Machine, Torch
from wheelmill._base.calls import text_of
from wheelmill._base.errors import InputError
from wheelmill._doctor.environment import Environment
from wheelmill._targets.driver import Device, detect_devices, driver_version
from wheelmill._targets.gpus import MODEL_OF, gpu_words, parse_targets, product_name
from wheelmill._targets.platform import BUILD_PLATFORMS, Platform, host_glibc, parse_platform
from wheelmill._targets.versions import is_free_threaded

NONE = "none"
_PLATFORMS = (
    *BUILD_PLATFORMS,
    *(Platform("musllinux", machine) for machine in ("x86_64", "aarch64")),
)


class ListedGpu(NamedTuple):
    name: str
    capability: str


class ListedMachine(NamedTuple):
    gpus: tuple[ListedGpu, ...]
    platform: str
    driver: str | None
    glibc: str | None
    python: str | None
    torch: str | None
    is_free_threaded: bool


def list_machine(machine: Machine) -> ListedMachine:
    gpus = tuple(ListedGpu(gpu.name, str(gpu.arch)) for gpu in machine.devices)
    versions = {key: text_of(getattr(machine, key)) for key in ListedMachine._fields[2:-1]}
    return ListedMachine(
        gpus, str(machine.platform), **versions, is_free_threaded=machine.is_free_threaded
    )


def describe_machine(
    gpus: str | None = None,
    driver: str | None = None,
    platform: str | None = None,
    glibc: str | None = None,
    python: str | None = None,
    torch: str | None = None,
    *,
    environment: Environment | None = None,
    keeps_torch: bool = False,
) -> Machine:
    """What is not given is found here, but another machine does not have our driver or torch.

    `keeps_torch` is for an environment that is to run with other GPUs, as a cluster's does.
    """
    environment = environment or Environment(Path(sys.executable))
    system = Platform.host() if platform is None else parse_platform(platform, _PLATFORMS)
    is_here = gpus is None and system == Platform.host()
    found_devices, found_driver = (detect_devices(), driver_version()) if is_here else ((), None)
    found_torch = environment.torch if is_here or keeps_torch else None
    glibc = glibc or (host_glibc() if system.is_linux else None)
    driver = driver or found_driver
    running = environment.version.base_version + "t" * environment.is_free_threaded
    python = (python or running).strip()
    return Machine(
        devices=found_devices if gpus is None else _parse_devices(gpus),
        driver=_parse(driver, r"\d{3,}(\.\d+)*", "driver", "550.54") if driver else None,
        platform=system,
        glibc=_parse(glibc, r"\d+\.\d+(\.\d+)*", "glibc", "2.28") if glibc else None,
        python=_parse(python.removesuffix("t"), r"3\.\d+(\.\d+)?", "Python", "3.12 or 3.14t"),
        is_free_threaded=is_free_threaded(python),
        torch=found_torch if torch is None else _parse_torch(torch),
    )


def _parse(text: str, pattern: str, what: str, example: str) -> Version:
    if not re.fullmatch(pattern, text.strip(), re.ASCII):
        message = f"'{text}' is not a {what} version. Write one like {example}."
        raise InputError("bad-version", message)
    return Version(text)


def _parse_torch(text: str) -> Torch | None:
    if text.lower() == NONE:
        return None
    try:
        return Torch.named(Version(text))
    except InvalidVersion:
        message = f"'{text}' is not a torch version. Write one like 2.10.0+cu128, or {NONE}."
        raise InputError("bad-version", message) from None


def _parse_devices(text: str) -> tuple[Device, ...]:
    if text.strip().lower() == NONE:
        return ()
    devices = []
    for word in gpu_words(text) or [text]:
        arch = parse_targets(word)[0].arch.plain
        usual_name = MODEL_OF[arch].names[0] if arch in MODEL_OF else "GPU"
        devices.append(Device(product_name(word) or usual_name, arch))
    return tuple(dict.fromkeys(devices))
