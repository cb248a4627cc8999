"""A machine: this one, or one that is described in words."""

import platform
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.driver import Device, detect_devices, driver_version
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import cuda_in_name
from wheelmill._targets.platform import PLATFORMS, find_platform
from wheelmill._targets.rules import GPU_MODELS, CudaVersion, dotted

NONE = "none"
_SYSTEMS = {"darwin": "macos", "win32": "windows"}
_OTHER_PLATFORMS = ("macos-arm64", "macos-x86_64", "musllinux-x86_64", "musllinux-aarch64")


@dataclass(frozen=True)
class Torch:
    version: Version
    cuda: CudaVersion | None = None
    lacks_cuda: bool = False  # with `cuda` None too, the build is not known

    def __str__(self) -> str:
        if self.cuda:
            return f"{self.version} (CUDA {dotted(self.cuda)})"
        return f"{self.version} (no CUDA)" if self.lacks_cuda else str(self.version)


@dataclass(frozen=True)
class Machine:
    """None stands for absent or not known."""

    devices: tuple[Device, ...]
    driver: Version | None
    platform: str
    glibc: Version | None
    python: Version
    torch: Torch | None


def describe_machine(
    *,
    gpus: str | None = None,
    driver: str | None = None,
    platform: str | None = None,
    glibc: str | None = None,
    python: str | None = None,
    torch: str | None = None,
) -> Machine:
    """What is not given is found here, but another machine does not have our driver or torch."""
    name = _host_platform() if platform is None else _parse_platform(platform)
    is_here = gpus is None and name == _host_platform()
    found_gpus, found_driver = (detect_devices(), driver_version()) if is_here else ((), None)
    found_torch = _installed_torch() if is_here else None
    glibc = glibc or (_host_glibc() if name.startswith("linux") else None)
    driver = driver or found_driver
    return Machine(
        devices=found_gpus if gpus is None else _parse_gpus(gpus),
        driver=_parse(driver, r"\d{3,}(\.\d+)*", "driver", "550.54") if driver else None,
        platform=name,
        glibc=_parse(glibc, r"\d+\.\d+(\.\d+)*", "glibc", "2.28") if glibc else None,
        python=_parse(python or _host_python(), r"3\.\d+(\.\d+)?", "Python", "3.12"),
        torch=found_torch if torch is None else _parse_torch(torch),
    )


def _host_python() -> str:
    return dotted(sys.version_info[:3])


def _host_glibc() -> str | None:
    library, version = platform.libc_ver()
    return version if library == "glibc" else None


def _host_platform() -> str:
    system = _SYSTEMS.get(sys.platform, sys.platform)
    if system == "linux" and not _host_glibc():
        system = "musllinux"
    return f"{system}-{platform.machine().lower()}"


def _installed_torch() -> Torch | None:
    """Read from its files: an import takes seconds, and may be the very thing that fails."""
    try:
        installed = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        return None
    path = Path(str(installed.locate_file("torch/version.py")))
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    match = re.search(r"^cuda\b[^=\n]*= *(?:['\"](\d+)\.(\d+)|None)", text, re.MULTILINE)
    if not match:
        return _parse_torch(installed.version)
    cuda = (int(match[1]), int(match[2])) if match[1] else None
    return Torch(Version(installed.version), cuda, lacks_cuda=not cuda)


def _parse(text: str, pattern: str, what: str, example: str) -> Version:
    if not re.fullmatch(pattern, text.strip(), re.ASCII):
        raise InputError(f"'{text}' is not a {what} version. Write one like {example}.")
    return Version(text)


def _parse_torch(text: str) -> Torch | None:
    if text.lower() == NONE:
        return None
    try:
        version = Version(text)
    except InvalidVersion:
        message = f"'{text}' is not a torch version. Write one like 2.10.0+cu128, or {NONE}."
        raise InputError(message) from None
    local = version.local or ""
    return Torch(version, cuda_in_name(local), lacks_cuda=local.startswith(("cpu", "rocm", "xpu")))


def _parse_platform(text: str) -> str:
    if known := find_platform(text):
        return known.name
    if text.lower() in _OTHER_PLATFORMS:
        return text.lower()
    raise InputError(f"Unknown platform '{text}'. {suggest(text, [*PLATFORMS, *_OTHER_PLATFORMS])}")


def _parse_gpus(text: str) -> tuple[Device, ...]:
    """Product names, or compute capabilities in any of their spellings."""
    if text.strip().lower() == NONE:
        return ()
    products = {name: gpu.arch for gpu in GPU_MODELS for name in gpu.names}
    by_key = {_key(name): Device(name, arch) for name, arch in products.items()}
    gpus = []
    for word in re.split(r"[;,]", text.strip(";, ")):
        if _key(word) in by_key:
            gpus.append(by_key[_key(word)])
            continue
        try:
            arches = {target.arch.plain for target in parse_targets(word)}
        except InputError as error:
            is_name = re.match(r"(?i)\s*(?!sm|compute)[a-z]", word)
            hint = f" Or name a product. {suggest(word.strip().upper(), products)}"
            raise InputError(f"{error}{hint if is_name else ''}") from None
        for arch in sorted(arches):
            name = next((name for name, known in products.items() if known == arch), "GPU")
            gpus.append(Device(name, arch))
    return tuple(dict.fromkeys(gpus))


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s-]", "", name.lower())
