"""What has to be pinned for a variant or a test."""

from dataclasses import dataclass
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement

from wheelmill._base.errors import InputError
from wheelmill._base.files import digest
from wheelmill._plan.plan import Plan
from wheelmill._plan.variant import Variant
from wheelmill._project.package import Package
from wheelmill._targets.platform import Platform

# 13 is the newest that CUDA 12.6 accepts; 14 is the oldest cross compiler on conda-forge.
_NATIVE_GCC, _CROSS_GCC = 13, 14
OLDEST_CROSS_CUDA = 13


@dataclass(frozen=True)
class Need:
    kind: Literal["conda", "requirements", "wheel", "headers"]
    name: str
    platform: str  # where the files run: a conda subdir, a wheel's CPU type, or "any"
    specs: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.name} on {self.platform}"


def compilers(
    cuda: str, target: Platform, host: Platform, glibc: str, extras: tuple[str, ...] = ()
) -> Need:
    specs = [
        f"cuda-version={cuda}",
        *("cuda-nvcc", "cuda-cudart-static", "cuda-cuobjdump", "cmake", "ninja", "sccache"),
        f"gxx_{target.conda_subdir}={_NATIVE_GCC if target == host else _CROSS_GCC}",
        f"sysroot_{target.conda_subdir}={glibc}",
    ]
    name = f"cuda-{cuda}-{target.machine}" + (f"-{digest(extras)[:6]}" if extras else "")
    return Need("conda", name, host.conda_subdir, (*specs, *extras))


def cross_runtime(cuda: str, target: Platform) -> Need:
    """NVIDIA's own wheel holds the static runtime for the other CPU, from CUDA 13 on."""
    if int(cuda.split(".")[0]) < OLDEST_CROSS_CUDA:
        raise InputError(
            f"CUDA {cuda} cannot be cross-built for {target.name}: NVIDIA's wheels hold a static "
            f"runtime only from 13.0 on. Build on an {target.machine} machine, or limit the "
            f"platform in the matrix, like `{target.name}: 13.0`."
        )
    return Need(
        "wheel", f"cuda-runtime-{cuda}", target.machine, (f"nvidia-cuda-runtime=={cuda}.*",)
    )


def python(version: str, platform: Platform) -> Need:
    # The build string tells the usual interpreter from the free-threaded one.
    builds = "*_cpython" if int(version.split(".")[1]) < 13 else f"*_cp{version.replace('.', '')}"
    return Need(
        "conda", f"python-{version}", platform.conda_subdir, (f"python {version}.* {builds}",)
    )


def torch_headers(version: str) -> Need:
    # One wheel serves every CPU type: the stable headers are the same in all.
    return Need("headers", f"torch-{version}-headers", "x86_64", (f"torch=={version}",))


def build_requirements(package: Package) -> Need:
    """torch is left out: the matrix chooses it."""
    try:
        specs = tuple(text for text in package.build_requires if Requirement(text).name != "torch")
    except InvalidRequirement as error:
        raise InputError(f"{package.folder / 'pyproject.toml'}: {error}") from None
    return Need("requirements", f"build-requires-{digest(specs)[:6]}", "any", specs)


def of_variant(variant: Variant, host: Platform) -> list[Need]:
    package, target = variant.package, variant.platform
    needs = [build_requirements(package), python(variant.python, host)]
    if variant.cuda and variant.torch and package.torch_headers_only:
        needs.append(torch_headers(variant.torch))
    if variant.cuda and target and host.can_build(target):
        needs.append(compilers(variant.cuda, target, host, variant.glibc, package.toolchain))
        if target != host:
            needs.append(cross_runtime(variant.cuda, target))
    return needs


def of_plan(plan: Plan, host: Platform) -> list[Need]:
    """Everything that `host` needs to build and test the plan's Linux wheels."""
    pairs = plan.matrix.spec.tests
    needs = [python(pair.python, host) for pair in pairs]
    for variant in plan.variants:
        needs += of_variant(variant, host)
        if variant.platform and host.can_build(variant.platform):
            needs += [python(pair.python, variant.platform) for pair in pairs[:1]]
    return list(dict.fromkeys(needs))
