"""Resolve and install Python packages with uv, from the index that uv is configured for."""

import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from uv import find_uv_bin

from wheelmill._base.addresses import basic_login, hide_logins, split_login
from wheelmill._base.environment import (
    COMPILERS,
    FOR_UV,
    INDEX_LOGINS,
    INDEXES,
    KEYRING_LOGINS,
    inherited_env,
)
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest
from wheelmill._base.process import run
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.hosting import PYTORCH_INDEX, fill_address
from wheelmill._targets.platform import Platform
from wheelmill._targets.toolkits import other_minors
from wheelmill._targets.versions import OLDEST_PYTHON, is_free_threaded
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.needs import BesideTorchNeed, Need, NightlyHeadersNeed

# Any supported version would do: the files that we take from a wheel do not depend on it.
_PYTHON_OF_FETCHED_WHEELS = "3.12"

_SYSTEMS = {"linux": "manylinux_2_28", "windows": "pc-windows-msvc"}
_WHEELS_ONLY = "--only-binary=:all:"
_WANTS_TO_BUILD = re.compile(r"Wheels are required|no usable wheels|[Bb]uilding .* is disabled")
FindPython = Callable[[str], Path]
_USUAL_INDEX_VARIABLES = "UV_(DEFAULT_INDEX|INDEX|(EXTRA_)?INDEX_URL|FIND_LINKS)|PIP_INDEX_URL"


@dataclass(frozen=True)
class RemoteFile:
    version: str
    url: str
    sha256: str  # empty where the index gives none, as for some nightlies


class NotOnIndexError(StepError):
    """The index answered, and has nothing that fits."""


def run_uv(
    *arguments: str | Path,
    what: str,
    log: Path | None = None,
    env: Mapping[str, str] | None = None,
    may_build: bool = True,
) -> str:
    """`env` is added to what uv inherits.

    uv hands its whole environment to the setup.py of any sdist that it builds. So while it holds
    a login, it builds nothing. With `may_build` false, the caller knows that it will not.
    """
    env = inherited_env(only=f"{FOR_UV}|{INDEX_LOGINS}|{COMPILERS}") | dict(env or {})
    env["UV_PYTHON_DOWNLOADS"] = "never"
    if "PIP_INDEX_URL" in env and "UV_INDEX_URL" not in env:
        env.setdefault("UV_DEFAULT_INDEX", env["PIP_INDEX_URL"])
    keyring = inherited_env(only=KEYRING_LOGINS) if "UV_KEYRING_PROVIDER" in env else {}
    command = [find_uv_bin(), "--no-progress", *arguments]
    names_a_build = any(str(word).startswith("--no-binary") for word in arguments)
    takes_wheels_only = _WHEELS_ONLY in arguments and not names_a_build
    is_harmless = not may_build or arguments[0] != "pip" or takes_wheels_only
    if is_harmless or not (keyring or _holds_a_login(env)):
        return run(command, what=what, log=log, env=env | keyring)
    if not names_a_build:
        try:
            return run([*command, _WHEELS_ONLY], what=what, log=log, env=env | keyring)
        except StepError as error:
            if not _WANTS_TO_BUILD.search(" ".join(str(error).split())):
                raise
    return _run_without_logins(command, what, log, env)


def _holds_a_login(env: Mapping[str, str]) -> bool:
    return any(
        re.fullmatch(INDEX_LOGINS, name)
        or (re.fullmatch(INDEXES, name) and hide_logins(text) != text)
        for name, text in env.items()
    )


def _run_without_logins(
    command: Sequence[str | Path], what: str, log: Path | None, env: Mapping[str, str]
) -> str:
    from wheelmill._base.relay import without_logins

    with without_logins(env) as harmless:
        try:
            return run(command, what=what, log=log, env=harmless)
        except StepError as error:
            if not re.search(r"\b40[13]\s+[A-Z]", str(error)):
                raise
            raise StepError(
                f"{error}\nhint: A dependency must be built from its sdist, so uv was given no "
                "login. wheelmill can add the login itself, if the index's address is in the "
                "environment too, as in UV_INDEX=NAME=ADDRESS."
            ) from None


def platform_options(platform: Platform, python: str) -> list[str]:
    """Any system but Linux and Windows is the running one, whose version uv finds by itself.

    Told of a Mac, it would assume macOS 13, for which later torches have no wheels.
    """
    system = _SYSTEMS.get(platform.system)
    named = ["--python-platform", f"{platform.cpu}-{system}"] if system else []
    return [*named, "--python-version", python]


def target_options(
    python: str, platform: Platform, find_python: FindPython | None = None
) -> list[str]:
    """uv's options for installing into a folder, for any platform.

    No option says free-threaded, so for that uv must be shown such an interpreter.
    """
    number, interpreter = python.removesuffix("t"), sys.executable
    if is_free_threaded(python):
        assert find_python
        interpreter = str(find_python(python))
    return ["--python", interpreter, *platform_options(platform, number)]


def solve_wheels(requirements: Sequence[str], platform: Platform) -> tuple[Pin, ...]:
    """For wheels that hold programs, and so serve any Python."""
    return pins_of(resolve(requirements, _WHEELS_ONLY, *target_options(OLDEST_PYTHON, platform)))


def install_pinned(pins: Iterable[Pin], platform: Platform, folder: Path, what: str) -> None:
    """Unpack the wheels that `solve_wheels` gave."""
    (locked := folder / "locked.txt").write_text(requirements_text(pins), encoding="utf-8")
    options = ("--target", str(folder), *target_options(OLDEST_PYTHON, platform))
    exactly = ("--require-hashes", "--no-deps", "-r", str(locked))
    run_uv("pip", "install", *options, *exactly, what=f"Installing {what}")


def solve_requirements(need: Need) -> tuple[Pin, ...]:
    options = ["--universal", "--python-version", OLDEST_PYTHON]
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(need, BesideTorchNeed):
            (excluded := Path(folder, "excluded.txt")).write_text("torch", encoding="utf-8")
            options += ["--excludes", excluded.as_uri()]
        return pins_of(resolve(need.specs, *options))


def pins_of(packages: Iterable[dict[str, Any]]) -> tuple[Pin, ...]:
    pins = []
    for package in packages:
        files = package.get("wheels") or [package.get("sdist", {})]
        hashes = [file["hashes"]["sha256"] for file in files if "sha256" in file.get("hashes", {})]
        if not hashes:
            raise StepError(f"{package['name']} has no hash to pin. Require it from an index.")
        marker = package.get("marker", "")
        pins.append(Pin(package["name"], package["version"], " ".join(hashes), marker=marker))
    return tuple(pins)


def requirements_text(pins: Iterable[Pin]) -> str:
    lines = []
    for pin in pins:
        marker = f" ; {pin.marker}" if pin.marker else ""
        hashes = "".join(f" --hash=sha256:{value}" for value in pin.sha256.split())
        lines.append(f"{pin.name}=={pin.version}{marker}{hashes}\n")
    return "".join(lines)


def find_sdist(requirement: str) -> RemoteFile:
    """Without dependencies to follow, uv needs no metadata, and so runs none of its code."""
    python = ("--python-version", _PYTHON_OF_FETCHED_WHEELS)
    try:
        (package,) = resolve([requirement], "--no-deps", "--universal", *python, may_build=False)
    except StepError as error:
        raise StepError(f"{error}\nCheck the name and the version.") from None
    sdist = package.get("sdist", {})
    if "url" not in sdist or "sha256" not in sdist.get("hashes", {}):
        message = f"The index has no sdist of {requirement}. Give its git address instead."
        raise InputError("no-sdist", message)
    return RemoteFile(package["version"], sdist["url"], sdist["hashes"]["sha256"])


def resolve(
    requirements: Sequence[str],
    *options: str,
    env: Mapping[str, str] | None = None,
    may_build: bool = True,
) -> list[dict[str, Any]]:
    # Or uv would search PATH for an interpreter of the version that it solves for.
    if "--python" not in options:
        options = (*options, "--python", sys.executable)
    with tempfile.TemporaryDirectory() as folder:
        wanted, resolved = Path(folder, "wanted.in"), Path(folder, "pylock.toml")
        wanted.write_text("\n".join(requirements), encoding="utf-8")
        what = f"Resolving {', '.join(requirements)}"
        try:
            command = ("pip", "compile", "-q", str(wanted), "-o", str(resolved), *options)
            run_uv(*command, what=what, env=env, may_build=may_build)
        except StepError as error:
            # Offline, uv says the same of whatever its cache lacks.
            said = " ".join(str(error).split())
            if "No solution found" in said and "network was disabled" not in said:
                raise NotOnIndexError(str(error)) from None
            raise
        return list(tomllib.loads(resolved.read_text(encoding="utf-8")).get("packages", []))


@dataclass(frozen=True)
class Index:
    address: str | None = None  # without its login. None: the usual one, which uv is set up for
    login: tuple[str, str] | None = field(default=None, repr=False, compare=False)
    find_python: FindPython | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of_torch(cls, version: str, cuda: Cuda | None, template: str | None) -> Self:
        """PyTorch's own for that build, unless `template` gives another."""
        address, login = split_login(fill_address(template or PYTORCH_INDEX, version, cuda))
        return cls(address, basic_login(login) if login else None)

    @property
    def options(self) -> list[str]:
        """uv's. As `--index` too, which outranks every index that the user has set up."""
        if not self.address:
            return []
        return ["--index", f"torch={self.address}", "--default-index", self.address]

    @property
    def env(self) -> dict[str, str]:
        """uv's, since its command line goes into logs."""
        names = ("UV_INDEX_TORCH_USERNAME", "UV_INDEX_TORCH_PASSWORD")
        strategy = {"UV_INDEX_STRATEGY": "first-index"} if self.address else {}
        return strategy | (dict(zip(names, self.login, strict=True)) if self.login else {})

    @property
    def key(self) -> str:
        """Empty for the usual index, unless a variable moves that."""
        moved = sorted(inherited_env(only=_USUAL_INDEX_VARIABLES).values())
        addresses = [self.address] if self.address else [split_login(text)[0] for text in moved]
        return digest(addresses)[:8] if addresses else ""

    def find(self, requirement: str, python: str, platform: Platform) -> list[dict[str, Any]]:
        """What uv would install for it, less dependencies. Raises `uv.NotOnIndexError`."""
        options = ["--no-deps", _WHEELS_ONLY, *target_options(python, platform, self.find_python)]
        if not inherited_env(only="UV_OFFLINE"):
            options.append("--refresh-package=torch")  # or a new nightly may not be seen
        return resolve([requirement], *options, *self.options, env=self.env)

    def install_alone(
        self, wanted: Sequence[str], python: str, platform: Platform, to: Path, log: Path | None
    ) -> None:
        options = ["--no-deps", _WHEELS_ONLY, "--target", str(to)]
        options += target_options(python, platform, self.find_python)
        what = f"Installing {', '.join(wanted)} for Python {python} from {self}"
        command = ("pip", "install", *options, *self.options, *wanted)
        run_uv(*command, what=what, log=log, env=self.env)

    def find_wheels(self, requirement: str, machine: str) -> list[RemoteFile]:
        """To be fetched without uv, so an address on the index's own server gets its login."""
        platform = Platform("linux", machine)
        options = (*platform_options(platform, _PYTHON_OF_FETCHED_WHEELS), *self.options)
        (package,) = resolve([requirement], "--no-deps", _WHEELS_ONLY, *options, env=self.env)
        wheels = [
            RemoteFile(package["version"], wheel["url"], wheel.get("hashes", {}).get("sha256", ""))
            for wheel in package["wheels"]
            if "url" in wheel
        ]
        if not wheels:
            raise StepError(f"The index gives no address for {requirement}. Use another.")
        if not (self.address and self.login):
            return wheels
        scheme, server, *_ = urlsplit(self.address)
        login = ":".join(quote(part, safe="") for part in self.login)
        start = re.compile(f"^{scheme}://(?={re.escape(server)}/)")
        return [replace(w, url=start.sub(f"{scheme}://{login}@", w.url)) for w in wheels]

    def __str__(self) -> str:
        return self.address or "the usual index"


def wheels_for(need: Need, requirement: str, torch_mirror: str | None) -> list[RemoteFile]:
    if not isinstance(need, NightlyHeadersNeed):
        return Index().find_wheels(requirement, need.platform)

    def find(cuda: Cuda | None) -> list[RemoteFile]:
        index = Index.of_torch(need.version, cuda, torch_mirror or need.index)
        return index.find_wheels(requirement, need.platform)

    try:
        return find(need.cuda)
    except NotOnIndexError:
        for cuda in other_minors(need.cuda) if need.cuda else ():
            with suppress(NotOnIndexError):
                return find(cuda)
        raise
