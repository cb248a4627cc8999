"""What has to be pinned for a variant or a test."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from wheelmill._base.files import digest
from wheelmill._plan.pairs import pairs_for_variant
from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import CompiledSetup, CompiledVariant, Variant
from wheelmill._project.address import GitAddress, Published
from wheelmill._project.package import Package
from wheelmill._project.pyproject import Declarations
from wheelmill._targets.cuda import CPU, Cuda, cuda_label
from wheelmill._targets.libraries import is_nvidias_conda_package, is_toolkits_conda_package
from wheelmill._targets.platform import LINUX_X86_64, WINDOWS, Platform
from wheelmill._targets.toolkits import gcc_for, triton_for
from wheelmill._targets.versions import is_free_threaded, is_nightly
from wheelmill._wheel.requirements import without_torch

# torch's CUDA headers include theirs. On Linux they come with torch's own dependencies.
_FOR_TORCHS_HEADERS = (
    *("libcublas-dev", "libcufft-dev", "libcurand-dev", "libcusolver-dev", "libcusparse-dev"),
    *("cuda-nvrtc-dev", "cuda-nvtx-dev"),
)
# Compilers and system libraries for Linux, and parts of the toolkit that only Linux has.
_FOR_LINUX = re.compile(
    r".*_linux-\w+|.*-(conda|cos\d)-(x86_64|aarch64)|cuda-culibos-static|cuda-driver-dev"
)


@dataclass(frozen=True)
class Need:
    kind: Literal["conda", "requirements", "programs", "wheel", "headers", "sdist", "git"]
    name: str
    platform: str  # where the files run: a conda subdir, a wheel's CPU type, or "any"
    specs: tuple[str, ...]
    may_be_empty: ClassVar[bool] = False  # a build goes on if the channel has nothing for it

    @property
    def key(self) -> str:
        return f"{self.name} on {self.platform}"


@dataclass(frozen=True)
class CompilersNeed(Need):
    """A toolkit among its specs may be met by NVIDIA's wheels, where the channel lacks it."""

    cuda: Cuda | None  # None for the CPU wheel's, which have no toolkit
    host: Platform
    target: Platform
    extras: tuple[str, ...] = ()  # the last of its specs, which the project asked for

    @property
    def base(self) -> "CompilersNeed":
        """The compilers alone, which all projects share."""
        if not self.extras:
            return self
        specs = self.specs[: -len(self.extras)]
        return replace(self, name=self.name.rpartition("-")[0], specs=specs, extras=())


def package_in(spec: str) -> str:
    return re.split(r"[\s=<>!~\[]", spec.rpartition("::")[2].strip())[0].lower()


def toolkit_specs(cuda: Cuda) -> tuple[str, ...]:
    return (f"cuda-version={cuda}", "cuda-nvcc", "cuda-cudart-static", "cuda-cuobjdump")


def compilers(
    cuda: Cuda | None,
    target: Platform,
    host: Platform,
    glibc: str,
    declared: Declarations | None = None,
) -> CompilersNeed:
    extras, gcc = (declared.toolchain, declared.gcc) if declared else ((), None)
    if not cuda:
        extras = tuple(spec for spec in extras if not is_nvidias_conda_package(package_in(spec)))
    elif cuda.major < 13:  # the runtime's package holds it, so one list serves every toolkit
        extras = tuple(spec for spec in extras if spec != "cuda-culibos-static")
    name = f"cuda-{cuda}" if cuda else CPU
    name += f"-{target.machine}" + (f"-gcc{gcc}" if gcc else "")
    name += f"-{digest(extras)[:6]}" if extras else ""
    gcc = gcc or gcc_for(cuda, is_cross=target != host)
    specs = [
        *(toolkit_specs(cuda) if cuda else ()),
        *("cmake", "ninja", "sccache"),
        f"gxx_{target.conda_subdir}={gcc}",
        f"sysroot_{target.conda_subdir}={glibc}",
    ]
    place = (cuda, host, target)
    return CompilersNeed("conda", name, host.conda_subdir, (*specs, *extras), *place, extras)


@dataclass(frozen=True)
class WindowsPackagesNeed(Need):
    cuda: Cuda | None
    extras: tuple[str, ...]  # those of its specs that the project asked for
    may_be_empty = True


@dataclass(frozen=True)
class WindowsToolkitNeed(WindowsPackagesNeed):
    """Its specs begin with the version and the compiler. NVIDIA's wheels meet them if they can."""

    may_be_empty = False


@dataclass(frozen=True)
class SccacheNeed(Need):
    may_be_empty = True


WINDOWS_PROGRAMS = Need("programs", "cmake-and-ninja", WINDOWS.conda_subdir, ("cmake", "ninja"))
# The Python index has a package of that name too, which is not its makers'.
WINDOWS_SCCACHE = SccacheNeed("conda", "sccache", WINDOWS.conda_subdir, ("sccache",))


def windows_toolkit(setup: CompiledSetup) -> WindowsToolkitNeed | None:
    """All that an installed toolkit has too. None for the CPU wheel."""
    if not (cuda := setup.cuda):
        return None
    package = setup.package
    extras = tuple(s for s in _asked_on_windows(setup) if is_toolkits_conda_package(package_in(s)))
    if cuda.major < 13:  # the compiler's package holds it
        extras = tuple(spec for spec in extras if spec != "libnvptxcompiler-dev")
    takes_torch = package.torch_abi != "none" and not package.declared.torch_headers_only
    more = tuple(dict.fromkeys((*(_FOR_TORCHS_HEADERS if takes_torch else ()), *extras)))
    name = f"cuda-{cuda}-{WINDOWS.machine}" + (f"-{digest(more)[:6]}" if more else "")
    # Not cuda-nvcc, which brings scripts that choose a Visual Studio.
    own = (f"cuda-version={cuda}", "cuda-nvcc-impl", "cuda-cudart-static", "cuda-cuobjdump")
    return WindowsToolkitNeed("conda", name, WINDOWS.conda_subdir, (*own, *more), cuda, extras)


def windows_extras(setup: CompiledSetup) -> WindowsPackagesNeed | None:
    """The rest of the project's `toolchain`."""
    is_elsewhere = is_toolkits_conda_package if setup.cuda else is_nvidias_conda_package
    specs = tuple(spec for spec in _asked_on_windows(setup) if not is_elsewhere(package_in(spec)))
    cuda = setup.cuda and Cuda(setup.cuda.major)
    name = f"extras-{digest(specs, str(cuda))[:6]}"
    need = WindowsPackagesNeed("conda", name, WINDOWS.conda_subdir, specs, cuda, specs)
    return need if specs else None


def _asked_on_windows(setup: CompiledSetup) -> list[str]:
    asked = setup.package.declared.toolchain
    return [spec for spec in asked if not _FOR_LINUX.fullmatch(package_in(spec))]


def cross_runtime(cuda: Cuda, target: Platform) -> Need:
    """NVIDIA's own wheel holds the static runtime for the other CPU."""
    spec = f"nvidia-cuda-runtime=={cuda}.*"
    return Need("wheel", f"cuda-runtime-{cuda}", str(target.cpu), (spec,))


def has_pinned_python(platform: Platform) -> bool:
    """conda-forge has none for the others, such as Alpine and Windows on Arm."""
    return platform.is_linux or platform.is_macos or platform == WINDOWS


def python(version: str, platform: Platform) -> Need:
    # The build string tells the usual interpreter from the free-threaded one.
    number = version.removesuffix("t")
    builds = "*_cpython" if int(number.split(".")[1]) < 13 else f"*_cp{version.replace('.', '')}"
    spec = f"python {number}.* {builds}"
    return Need("conda", f"python-{version}", platform.conda_subdir, (spec,))


@dataclass(frozen=True)
class NightlyHeadersNeed(Need):
    """The usual index has no nightly."""

    version: str
    cuda: Cuda | None
    index: str | None  # the matrix's, with its placeholders


def torch_headers(setup: CompiledSetup) -> Need:
    # One wheel serves every CPU type: the stable headers are the same in all.
    version, specs = str(setup.torch), (f"torch=={setup.torch}",)
    if not is_nightly(version):
        return Need("headers", f"torch-{version}-headers", "x86_64", specs)
    name = f"torch-{version}-{cuda_label(setup.cuda)}-headers"
    origin = (setup.cuda, setup.torch_index)
    return NightlyHeadersNeed("headers", name, "x86_64", specs, version, *origin)


def build_requirements(package: Package) -> Need:
    specs = package.build_requires
    return Need("requirements", f"build-requires-{digest(specs)[:6]}", "any", specs)


@dataclass(frozen=True)
class BesideTorchNeed(Need):
    """torch comes from elsewhere, so neither it nor what it brings is pinned."""


def triton(setup: CompiledSetup) -> Need:
    """Triton, and all else that the package's script imports."""
    package, declared = setup.package, setup.package.declared.triton
    assert declared and setup.cuda
    # The Triton that users must have for the JIT need not be the one that compiles here.
    own = (str(each) for each in package.requirements.all if "triton" not in each.name.lower())
    specs = (triton_for(setup.cuda), *without_torch((*own, *declared.requires)))
    return BesideTorchNeed("requirements", f"triton-{digest(specs)[:6]}", "any", specs)


def source(address: Published | GitAddress) -> Need:
    if isinstance(address, Published):
        return Need("sdist", f"source-{address.name}-{address.version}", "any", (str(address),))
    specs = (address.url, address.revision)
    return Need("git", f"source-{digest(specs)[:6]}", "any", specs)


def of_variant(variant: Variant, host: Platform) -> list[Need]:
    package, target = variant.package, variant.platform
    needs = [build_requirements(package), python(variant.python, host)]
    if not isinstance(variant, CompiledVariant):
        return needs
    if variant.has_triton:
        needs.append(triton(variant))
    if package.is_triton_only:
        return needs
    if variant.torch and package.declared.torch_headers_only:
        needs.append(torch_headers(variant))
    if variant.why_not_buildable_on(host):
        return needs
    if host.is_windows:
        own = (windows_toolkit(variant), windows_extras(variant))
        needs += [*filter(None, own), WINDOWS_PROGRAMS, WINDOWS_SCCACHE]
    elif host.is_linux:
        needs.append(compilers(variant.cuda, target, host, variant.glibc, package.declared))
        if variant.cuda and target != host:
            needs.append(cross_runtime(variant.cuda, target))
    return needs


def machines_for(plan: Plan) -> set[Platform]:
    """The machines that a release takes. x86-64 makes the sdists, and all that it can."""
    beyond = (v.platform for v in plan.variants if v.why_not_buildable_on(LINUX_X86_64))
    return {LINUX_X86_64, *beyond}


def spare_machines_for(plan: Plan) -> set[Platform]:
    """Those that could build their own wheels, although x86-64 does it for a release."""
    platforms = {v.platform for v in plan.variants if isinstance(v, CompiledVariant)}
    return platforms - machines_for(plan)


def of_plan(plan: Plan, host: Platform) -> list[Need]:
    """Everything that `host` needs to make the sdists, and to build and test what it can."""
    needs = []
    for variant in plan.variants:
        package = variant.package
        needs += of_variant(variant, host)
        if isinstance(variant, CompiledVariant) and package.sdist_needs_toolkit and host.is_linux:
            needs.append(compilers(variant.cuda, host, host, variant.glibc, package.declared))
        if plan.matrix.spec.tests and not variant.why_not_buildable_on(host):
            platform = variant.platform if isinstance(variant, CompiledVariant) else host
            pairs = pairs_for_variant(plan.matrix.spec, variant, host)
            needs += [python(pair.python, platform) for pair in pairs]
            # uv must run such a Python to install for it, even for another CPU.
            needs += [python(pair.python, host) for pair in pairs if is_free_threaded(pair.python)]
    return list(dict.fromkeys(needs))
