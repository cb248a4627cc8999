"""Hold what a wheel needs against what a machine has."""

from collections.abc import Iterator

from packaging.version import Version

from wheelmill._advice.machine import Machine, Remark
from wheelmill._advice.torch_fit import (
    brings_torch,
    pinned_major,
    pypi_torch_for,
    torch_to_install_first,
)
from wheelmill._profile.coverage import GpuSupport
from wheelmill._profile.profile import Profile
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import best_code
from wheelmill._targets.spelling import format_targets
from wheelmill._targets.toolkits import is_driver_known
from wheelmill._targets.versions import takes


def diagnose(profile: Profile, machine: Machine) -> list[Remark]:
    if profile.platforms and not any(map(machine.platform.runs_wheels_for, profile.platforms)):
        message = f"It is for {' or '.join(map(str, profile.platforms))}, not {machine.platform}."
        return [Remark("platform", "fails", message)]
    aspects = (_gpus, _glibc, _python, _torch)
    return [remark for aspect in aspects for remark in aspect(profile, machine)]


def _gpus(profile: Profile, machine: Machine) -> Iterator[Remark]:
    devices = dict.fromkeys(machine.devices)
    if profile.compiles_at_run_time:
        message = (
            "It can compile kernels as it runs, so its files do not tell which GPUs and drivers "
            "it supports."
        )
        yield Remark("gpu", "unknown", message)
        # What it ships ready-made is only a part, so a limit on that does not stop it.
        served = (gpu for gpu in devices if profile.support(gpu.arch).level != "none")
        for remark in (remark for gpu in served for remark in _gpu(profile, gpu, machine)):
            if remark.status in ("partly", "fails"):
                message = f"{remark.message} That holds only for its loose cubins and PTX."
                yield Remark(remark.topic, "warning", message)
    elif not profile.code:
        yield Remark("gpu", "ok", "It holds no GPU code, so it asks nothing of a GPU.")
    elif not devices:
        yield Remark("gpu", "fails", "There is no NVIDIA GPU with a working driver for its code.")
    else:
        for remark in (remark for gpu in devices for remark in _gpu(profile, gpu, machine)):
            if profile.falls_back_to_jit and remark.status in ("partly", "fails"):
                message = f"{remark.message} Triton's JIT must stand in, which needs a C compiler."
                yield Remark(remark.topic, "warning", message)
            else:
                yield remark


def _gpu(profile: Profile, gpu: Device, machine: Machine) -> Iterator[Remark]:
    support, name = profile.support(gpu.arch), f"{gpu.name} ({gpu.arch})"
    held = format_targets(profile.code, ", ")
    aside = ""
    if count := support.for_other_gpus:
        aside = f" {count} of its source files {'is' if count == 1 else 'are'} for other GPUs only."
    match support.level:
        case "none":
            why = _why_no_code(profile, gpu)
            yield Remark("gpu", "fails", f"Its code is for {held}, not for the {name}: {why}.")
            return
        case "partly":
            message = f"Only some of its kernels have code for the {name}. Calling another fails."
            yield Remark("gpu", "partly", message)
        case "ptx":
            what = "some of its kernels" if support.has_some_cubins else "it"
            message = f"The {name} runs {what} by PTX, which the driver compiles on first use."
            yield Remark("gpu", "warning", message + aside)
        case "native":
            yield Remark("gpu", "ok", f"It has machine code for the {name}.{aside}")
    remarks, cuda = list(_driver(support, name, machine.driver)), profile.cuda
    if cuda and not is_driver_known(cuda, "ptx" if support.level == "ptx" else "cubin"):
        message = (
            f"On the {name} it needs the driver that came with CUDA {cuda}, which this wheelmill "
            f"does not know. It is {support.driver} or later."
        )
        remarks = [remark for remark in remarks if remark.status in ("fails", "warning")]
        remarks.append(Remark("driver", "unknown", message))
    yield from remarks


def _driver(support: GpuSupport, name: str, found: Version | None) -> Iterator[Remark]:
    purpose = " to compile its PTX" if support.level == "ptx" else ""
    floor, for_some = support.driver, support.driver_for_some
    if floor and for_some and found and for_some <= found.major < floor:
        message = (
            f"On the {name} some of its kernels need driver {floor} or later, and this is {found}. "
            "Calling those fails, and the rest run."
        )
        yield Remark("driver", "warning", message)
    elif floor:
        need = f"On the {name} it needs driver {floor} or later{purpose}"
        if for_some:
            need = f"On the {name} it needs driver {for_some} or later ({floor} for all kernels)"
        yield _floor("driver", need, Version(str(floor)), found)


def _why_no_code(profile: Profile, gpu: Device) -> str:
    earlier = [target for target in profile.code if target.arch.plain <= gpu.arch]
    if best_code(profile.code, gpu.arch):
        return "none of its own kernels has code that loads there"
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
    tags, suffix = profile.tags, "t" if machine.is_free_threaded else ""
    if tags and not takes(f"{machine.python.major}.{machine.python.minor}{suffix}", tags):
        names = " or ".join(sorted({f"{tag.interpreter}-{tag.abi}" for tag in tags}))
        yield Remark("python", "fails", f"It is for {names}, not Python {machine.python_name}.")
    elif profile.python and machine.python not in profile.python:
        message = f"It needs Python {profile.python}, and this is {machine.python}."
        yield Remark("python", "fails", message)
    elif tags:
        yield Remark("python", "ok", f"It suits Python {machine.python_name}.")


def _torch(profile: Profile, machine: Machine) -> Iterator[Remark]:
    if not profile.torch:
        return
    torch, allowed = machine.torch, profile.torch[0].specifier
    is_allowed = torch and allowed.contains(torch.version, prereleases=True)
    if profile.torch_is_optional:
        if torch and not is_allowed:
            message = f"An extra of it needs torch{allowed}, and this is {torch.version}."
            yield Remark("torch", "warning", message)
        return
    need = f"It needs torch{allowed}"
    if not torch:
        message = f"{need}. None was found or given with --torch.{_which_torch(profile, machine)}"
        yield Remark("torch", "unknown", message)
    elif not is_allowed:
        message = f"{need}, and this is {torch.version}. Installing it would replace that torch."
        yield Remark("torch", "fails", message)
    elif torch.cuda and profile.linked_cuda and torch.cuda.major not in profile.linked_cuda:
        majors = " or ".join(map(str, profile.linked_cuda))
        message = f"It links the libraries of CUDA {majors}, which torch {torch} does not bring."
        yield Remark("torch", "fails", message)
    elif torch.cuda and (major := pinned_major(profile)) and torch.cuda.major != major:
        message = f"It is built against torch for CUDA {major}, and this is {torch}."
        yield Remark("torch", "fails", message)
    else:
        yield Remark("torch", "ok", f"{need}.")


def _which_torch(profile: Profile, machine: Machine) -> str:
    if advice := torch_to_install_first(profile):
        return f" {advice}"
    if not brings_torch(profile, machine):
        return ""
    line = pypi_torch_for(profile, machine)
    if not line:
        return " None on PyPI suits both it and this GPU and driver."
    return f" The latest on PyPI will not do here: take {line.pin}." if line.pin else ""
