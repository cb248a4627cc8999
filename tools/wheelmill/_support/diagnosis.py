"""Hold what a wheel needs against what a machine has."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from packaging.tags import compatible_tags, cpython_tags
from packaging.version import Version

from wheelmill._support.machine import Machine
from wheelmill._support.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import GPU_MODELS, Arch, Target, runs_on
from wheelmill._targets.spelling import format_targets
from wheelmill._targets.toolkits import BUILD_TOOLKITS, driver_for_cubins

Status = Literal["ok", "warning", "unknown", "partly", "fails"]


@dataclass(frozen=True)
class Remark:
    topic: str
    status: Status
    message: str


def failures(remarks: list[Remark]) -> list[str]:
    return [remark.message for remark in remarks if remark.status in ("partly", "fails")]


def diagnose(profile: Profile, machine: Machine) -> list[Remark]:
    if profile.platforms and not any(map(machine.platform.runs_wheels_for, profile.platforms)):
        message = f"It is for {' or '.join(map(str, profile.platforms))}, not {machine.platform}."
        return [Remark("platform", "fails", message)]
    aspects = (_gpus, _glibc, _python, _torch)
    return [remark for aspect in aspects for remark in aspect(profile, machine)]


def diagnose_torch(machine: Machine) -> list[Remark]:
    """What keeps this torch off the GPU, whichever wheel is chosen."""
    torch, driver = machine.torch, machine.driver
    if not torch or not machine.devices:
        return []
    if torch.lacks_cuda:
        message = f"torch {torch} cannot use the GPU. Install a CUDA build of torch."
        return [Remark("torch", "fails", message)]
    if torch.cuda and driver and driver.major < (needed := driver_for_cubins(torch.cuda)):
        message = (
            f"torch {torch} needs driver {needed}, and this is {driver}. "
            "Update the driver, or install a torch for an older CUDA."
        )
        return [Remark("torch", "fails", message)]
    remarks = []
    for gpu in dict.fromkeys(machine.devices):
        if torch.cuda and (wanted := _cuda_instead_of(torch.cuda, gpu.arch)):
            message = (
                f"torch {torch} has no machine code for the {gpu.name} ({gpu.arch}). "
                f"Install a torch for {wanted}."
            )
            remarks.append(Remark("torch", "fails", message))
    return remarks


def _cuda_instead_of(cuda: Cuda, gpu: Arch) -> str | None:
    """None unless that toolkit is known to make no machine code that the GPU runs."""
    relatives = (model for model in GPU_MODELS if runs_on(Target(model.arch), gpu))
    first = min((model.first_cuda for model in relatives), default=cuda)
    if cuda < first and not cuda.agrees_with(first):
        return f"CUDA {first} or later"
    for toolkit in BUILD_TOOLKITS.values():
        if toolkit.cuda <= cuda and gpu < min(toolkit.arches):
            return f"a CUDA before {toolkit.cuda}"
    return None


def _gpus(profile: Profile, machine: Machine) -> Iterator[Remark]:
    if not profile.code:
        yield Remark("gpu", "ok", "It holds no GPU code, so it asks nothing of a GPU.")
    elif not machine.devices:
        yield Remark("gpu", "fails", "There is no NVIDIA GPU with a working driver for its code.")
    else:
        for gpu in dict.fromkeys(machine.devices):
            yield from _gpu(profile, gpu, machine)


def _gpu(profile: Profile, gpu: Device, machine: Machine) -> Iterator[Remark]:
    support, name = profile.support(gpu.arch), f"{gpu.name} ({gpu.arch})"
    held = format_targets(profile.code, ", ")
    match support.level:
        case "none":
            why = _why_no_code(profile, gpu)
            yield Remark("gpu", "fails", f"Its code is for {held}, not for the {name}: {why}.")
            return
        case "partly":
            message = f"Only some of its kernels have code for the {name}. Calling another fails."
            yield Remark("gpu", "partly", message)
        case "ptx":
            message = f"The {name} runs it by PTX, which the driver compiles on first use."
            yield Remark("gpu", "warning", message)
        case "native":
            yield Remark("gpu", "ok", f"It has machine code for the {name}.")
    if support.driver:
        purpose = " to compile its PTX" if support.level == "ptx" else ""
        need = f"On the {name} it needs driver {support.driver} or later{purpose}"
        yield _floor("driver", need, Version(str(support.driver)), machine.driver)


def _why_no_code(profile: Profile, gpu: Device) -> str:
    earlier = [target for target in profile.code if target.arch.plain <= gpu.arch]
    if not earlier:
        return "code never runs on an older GPU"
    if all(target.arch.major != gpu.arch.major for target in earlier):
        return "machine code stays within its generation, and it has no PTX for later ones"
    return "its code for this generation is tied to other members of it"


def _glibc(profile: Profile, machine: Machine) -> Iterator[Remark]:
    if floor := profile.oldest_glibc:
        yield _floor("glibc", f"It needs glibc {floor} or later", floor, machine.glibc)


def _floor(topic: str, need: str, floor: Version, found: Version | None) -> Remark:
    if not found:
        return Remark(topic, "unknown", f"{need}. Give yours with --{topic}.")
    if found < floor:
        return Remark(topic, "fails", f"{need}, and this is {found}.")
    return Remark(topic, "ok", f"{need}.")


def _python(profile: Profile, machine: Machine) -> Iterator[Remark]:
    if not machine.python:
        return
    tags = profile.tags
    version, platforms = machine.python.release[:2], [tag.platform for tag in tags]
    accepted = {
        *cpython_tags(version, platforms=platforms),
        *compatible_tags(version, "cp{}{}".format(*version), platforms),
    }
    if tags and accepted.isdisjoint(tags):
        names = " or ".join(sorted({f"{tag.interpreter}-{tag.abi}" for tag in tags}))
        yield Remark("python", "fails", f"It is for {names}, not Python {machine.python}.")
    elif profile.python and machine.python not in profile.python:
        message = f"It needs Python {profile.python}, and this is {machine.python}."
        yield Remark("python", "fails", message)
    elif tags:
        yield Remark("python", "ok", f"It suits Python {machine.python}.")


def _torch(profile: Profile, machine: Machine) -> Iterator[Remark]:
    if not profile.torch:
        return
    torch, allowed = machine.torch, profile.torch[0].specifier
    need = f"It needs torch{allowed}"
    if not torch:
        yield Remark("torch", "unknown", f"{need}. None was found or given with --torch.")
    elif not allowed.contains(torch.version, prereleases=True):
        message = f"{need}, and this is {torch.version}. Installing it would replace that torch."
        yield Remark("torch", "fails", message)
    elif torch.cuda and profile.linked_cuda and torch.cuda.major not in profile.linked_cuda:
        majors = " or ".join(map(str, profile.linked_cuda))
        message = f"It links the libraries of CUDA {majors}, which torch {torch} does not bring."
        yield Remark("torch", "fails", message)
    else:
        yield Remark("torch", "ok", f"{need}.")
