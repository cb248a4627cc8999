"""Hold what a wheel and its torch need against what a machine has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from wheelmill._advice.machine import Machine, Remark, Torch
from wheelmill._profile.coverage import GpuSupport
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import GPU_MODELS, Arch, Target, best_code, format_targets, runs_on
from wheelmill._targets.hosting import PYTORCH_INDEX, fill_address
from wheelmill._targets.platform import LINUX_AARCH64, LINUX_X86_64, Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS, driver_for_cubins, is_driver_known
from wheelmill._targets.versions import is_nightly, takes

_TORCH_2_8 = Version("2.8")


@dataclass(frozen=True)
class PypiTorch:
    """The releases on PyPI that are built for one major version of CUDA."""

    since: Version
    below: Version | None
    cuda: Cuda  # of the latest of them that is known

    @property
    def pin(self) -> str | None:
        """What keeps an installer from taking a later one."""
        return f"torch<{self.below}" if self.below else None

    def versions_for(self, gpus: Iterable[Arch]) -> SpecifierSet:
        """Within CUDA 12, torch 2.8 dropped the GPUs before 7.0 and added those from 10.0 on."""
        majors = [gpu.major for gpu in gpus] if self.cuda.major == 12 else []
        since = _TORCH_2_8 if any(major >= 10 for major in majors) else self.since
        below = _TORCH_2_8 if any(major < 7 for major in majors) else self.below
        return SpecifierSet(f">={since}" + (f",<{below}" if below else ""))

    def suits(self, profile: Profile) -> bool:
        releases = self.versions_for(())
        if profile.linked_cuda and self.cuda.major not in profile.linked_cuda:
            return False
        is_for_nightly = is_nightly(profile.torch[0].pin or "")
        if is_for_nightly or pinned_major(profile) not in (None, self.cuda.major):
            return False
        return not profile.torch[0].versions.is_disjoint(releases.to_range())


# Newest first, as installers try them. Only on x86-64 were those before CUDA 13 built for a GPU.
PYPI_TORCHES = (
    PypiTorch(Version("2.11"), None, Cuda(13, 2)),
    PypiTorch(Version("2.1"), Version("2.11"), Cuda(12, 8)),
    PypiTorch(Version("1.13"), Version("2.1"), Cuda(11, 7)),
)


def is_on_pypi(torch: str, cuda_major: int, platform: Platform) -> bool:
    """Whether PyPI's build of that torch is one for that major version of CUDA."""
    lines = {LINUX_X86_64: PYPI_TORCHES, LINUX_AARCH64: PYPI_TORCHES[:1]}.get(platform, ())
    line = next((line for line in lines if line.since <= Version(torch)), None)
    return bool(line and line.cuda.major == cuda_major and not is_nightly(torch))


def pinned_major(profile: Profile) -> int | None:
    """The CUDA major version that torch must have, for a wheel on its unstable ABI."""
    is_pinned = profile.torch_abi == "unstable" and profile.needs_torch
    if not is_pinned or not profile.torch[0].is_one_series:
        return None
    return profile.cuda.major if profile.cuda and not profile.brought_cuda else None


def torch_to_install_first(profile: Profile) -> str | None:
    """A sentence, where the build of torch that a wheel pins is none that PyPI has."""
    if not (major := pinned_major(profile)):
        return None
    pin = profile.torch[0].pin or min(profile.torch[0].named).base_version
    if any(is_on_pypi(pin, major, platform) for platform in profile.platforms or [LINUX_X86_64]):
        return None
    return (
        f"PyPI has no torch {pin} for CUDA {major} on this platform, so install one first, from "
        f"an index such as {fill_address(PYTORCH_INDEX, pin, profile.cuda)}. "
        f"If that has none, the build for any other CUDA {major} serves."
    )


def brings_torch(profile: Profile, machine: Machine) -> bool:
    """Installing the wheel would install a torch with CUDA, for a driver that is known."""
    has_gpu = machine.platform.is_linux and machine.devices and machine.driver
    return bool(profile.needs_torch and has_gpu and not machine.torch)


def pypi_torch_for(profile: Profile, machine: Machine) -> PypiTorch | None:
    """The newest that suits both the wheel and the machine."""
    for line in PYPI_TORCHES if machine.platform == LINUX_X86_64 else PYPI_TORCHES[:1]:
        torch = Torch(line.since, line.cuda, lacks_cuda=False)
        if line.suits(profile) and not diagnose_torch(replace(machine, torch=torch)):
            return line
    return None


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
        wanted = _cuda_instead_of(torch.cuda, gpu.arch) if torch.cuda else None
        # Its own list of GPUs is certain. Its toolkit's only says what it could have had.
        if best_code(torch.code, gpu.arch) if torch.code else not wanted:
            continue
        held = f": it is built for {format_targets(torch.code, ', ')}" if torch.code else ""
        message = (
            f"torch {torch} has no machine code for the {gpu.name} ({gpu.arch}){held}. "
            f"Install a torch for {wanted or 'that GPU'}."
        )
        remarks.append(Remark("torch", "fails", message))
    return remarks


def diagnose_cpu_wheel(machine: Machine) -> list[Remark]:
    if not machine.devices:
        return []
    return [Remark("gpu", "warning", "It is the build for the CPU, so it leaves the GPU unused.")]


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


def diagnose(profile: Profile, machine: Machine) -> list[Remark]:
    if profile.platforms and not any(map(machine.platform.runs_wheels_for, profile.platforms)):
        message = f"It is for {' or '.join(map(str, profile.platforms))}, not {machine.platform}."
        return [Remark("platform", "fails", message)]
    aspects = (diagnose_gpus, _glibc, _python, _torch)
    return [remark for aspect in aspects for remark in aspect(profile, machine)]


def diagnose_gpus(profile: Profile, machine: Machine) -> Iterator[Remark]:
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
