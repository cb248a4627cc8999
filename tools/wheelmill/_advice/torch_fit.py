"""Whether a torch can use a machine's GPUs, and which of PyPI's can."""

from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from wheelmill._advice.machine import Machine, Remark, Torch
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import GPU_MODELS, Arch, Target, best_code, runs_on
from wheelmill._targets.hosting import PYTORCH_INDEX, fill_address
from wheelmill._targets.platform import LINUX_AARCH64, LINUX_X86_64, Platform
from wheelmill._targets.spelling import format_targets
from wheelmill._targets.toolkits import BUILD_TOOLKITS, driver_for_cubins
from wheelmill._targets.versions import is_nightly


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

    def suits(self, profile: Profile) -> bool:
        releases = SpecifierSet(f">={self.since}" + (f",<{self.below}" if self.below else ""))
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
    is_pinned = profile.torch_abi == "unstable" and profile.needs_torch and profile.torch[0].pin
    return profile.cuda.major if is_pinned and profile.cuda and not profile.brought_cuda else None


def torch_to_install_first(profile: Profile) -> str | None:
    """A sentence, where the build of torch that a wheel pins is none that PyPI has."""
    if not (major := pinned_major(profile)) or not (pin := profile.torch[0].pin):
        return None
    if any(is_on_pypi(pin, major, platform) for platform in profile.platforms or [LINUX_X86_64]):
        return None
    return (
        f"PyPI has no torch {pin} for CUDA {major} on this platform, so install one first, from "
        f"an index such as {fill_address(PYTORCH_INDEX, pin, profile.cuda)}."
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
