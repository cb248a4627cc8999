"""Set up wine and a Windows Python in wheelmill's cache, and run a command there.

    python tools/dev/wine.py python -m wheelmill --version

That Python has wheelmill's dependencies and those of its quick tests. It imports wheelmill from
the checkout that this file is in. `wheelmill` and `git` are on its PATH: see wine_git/.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._base.environment import INDEXES, NETWORK, inherited_env
from wheelmill._base.files import digest, sha256_file, write_text
from wheelmill._base.process import run
from wheelmill._build.compile.shim_setup import as_windows_program
from wheelmill._toolchain import conda
from wheelmill._toolchain.needs import Need
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.uv import run_uv

REPOSITORY = Path(__file__).resolve().parents[2]
PYTHON = "3.12"
# Debian 12's wine 8 cannot load uv or pydantic. Debian 13's runs on either, with its own glibc.
_SUITE = "trixie"
_DEBS = ("wine64", "libwine", "libz-mingw-w64", "libunwind8", "libc6", "liblzma5", "libgcc-s1")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
# Microsoft's runtime must take the place of wine's all together.
_OVERRIDES = (
    "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=;"
    "ucrtbase,msvcp140,vcruntime140,vcruntime140_1,msvcp140_atomic_wait,concrt140=n,b"
)


def windows_path(path: Path) -> str:
    return "Z:" + str(path.absolute()).replace("/", "\\")


@dataclass(frozen=True)
class Wine:
    root: Path  # Debian's files
    prefix: Path  # the Windows machine
    python: Path  # a conda prefix, with python.exe at its top
    programs: Path  # git.exe and wheelmill.exe

    def env(self) -> dict[str, str]:
        """Windows' programs see all of these. WINEPATH goes before their PATH."""
        folders = (self.python, self.python / "Scripts", self.python / "Library/bin", self.programs)
        return inherited_env(only=f"{NETWORK}|{INDEXES}|HOME") | {
            "LC_ALL": "C.UTF-8",
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": _OVERRIDES,
            "WINEPATH": ";".join(map(windows_path, folders)),
            "KMP_AFFINITY": "disabled",
        }

    def command(self, words: Sequence[str | Path]) -> list[str]:
        spelled = (windows_path(word) if isinstance(word, Path) else word for word in words)
        return [str(self.root / "usr/lib/wine/wine64"), *spelled]

    def run(
        self, *words: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> "subprocess.CompletedProcess[str]":
        """All that it prints is in `stdout`. A pipe would stay open in wine's own services."""
        with tempfile.TemporaryFile() as output:
            status = subprocess.call(
                self.command(words),
                cwd=cwd,
                env=self.env() | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            output.seek(0)
            text = output.read().decode(errors="replace").replace("\r\n", "\n")
        return subprocess.CompletedProcess(words, status, text)


def install_for_windows(folder: Path, *requirements: str) -> None:
    """From Linux, since under wine it takes 30 times as long."""
    target = ("--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON)
    options = ("--python", sys.executable, "--target", folder, "--only-binary=:all:", *target)
    run_uv("pip", "install", *options, *requirements, what="Installing for Windows")


def set_up() -> Wine:
    settings = load_settings(REPOSITORY)
    cache = Cache(settings.cache, Reporter())
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))
    wanted = [*project["project"]["dependencies"], *project["dependency-groups"]["quick"]]

    def from_conda(spec: str, platform: str, folder: Path) -> None:
        need, downloads = Need("conda", spec, platform, (spec,)), cache.area("downloads")
        pins = conda.solve(need, settings.channel, downloads)
        conda.install(pins, folder, platform, settings.channel, downloads)

    def make_programs(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as mingw:
            from_conda("gcc_impl_win-64", "linux-64", Path(mingw))
            gcc = Path(mingw, "bin/x86_64-w64-mingw32-gcc")
            run([gcc, "-municode", "-s", *defines, bridge, "-o", folder / "git.exe"], what="gcc")
        script = "from wheelmill._cli import main\nraise SystemExit(main())"
        program = as_windows_program(script, windows_path(python / "python.exe"), flags="")
        (folder / "wheelmill.exe").write_bytes(program)

    def install_python(folder: Path) -> None:
        from_conda(f"python {PYTHON}.* *_cpython", "win-64", folder)
        install_for_windows(site := folder / "Lib/site-packages", *wanted)
        options = ("--python", sys.executable, "--target", site, "--no-deps", "--editable")
        run_uv("pip", "install", *options, REPOSITORY, what="Installing wheelmill")
        (paths,) = site.glob("*wheelmill*.pth")
        write_text(paths, windows_path(REPOSITORY / "tools"))
        (folder / "Scripts").mkdir(exist_ok=True)
        for program in folder.glob("Lib/site-packages/bin/*.exe"):
            program.replace(folder / "Scripts" / program.name)

    root = cache.entry("toolchains", f"wine-{digest(_SUITE, _DEBS)}", _install_wine)
    name = f"wine-python-{digest(REPOSITORY, PYTHON, wanted)}"
    python = cache.entry("envs", name, install_python)
    bridge = REPOSITORY / "tools/dev/wine_git/bridge.c"
    paths = {"PYTHON": os.path.realpath(sys.executable), "SCRIPT": bridge.with_suffix(".py")}
    defines = [f'-D{macro}="{path}"' for macro, path in paths.items()]
    key = digest(python, defines, sha256_file(bridge))
    programs = cache.entry("envs", f"wine-programs-{key}", make_programs)
    # No entry, since Windows writes to it.
    wine = Wine(root, cache.area("work") / root.name, python, programs)
    with cache.exclusive(root.name):
        if not (wine.prefix / "system.reg").exists():
            wine.prefix.mkdir(parents=True, exist_ok=True)
            wine.run("wineboot", "--init").check_returncode()
            run([root / "usr/lib/wine/wineserver", "--wait"], what="Starting wine", env=wine.env())
    return wine


def _install_wine(root: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for package in _download(Path(scratch)):
            run(["dpkg-deb", "--extract", package, root], what=f"Unpacking {package.name}")
    libraries, patchelf = root / _LIBRARIES, Path(sysconfig.get_path("scripts"), "patchelf")
    for name in ("wine64", "wineserver64"):
        program = root / "usr/lib/wine" / name
        loader = libraries / "ld-linux-x86-64.so.2"
        run([patchelf, "--set-interpreter", loader, program], what="Patching wine")
        run([patchelf, "--force-rpath", "--set-rpath", libraries, program], what="Patching wine")
    # Debian's script of that name looks in the system's folders.
    (root / "usr/lib/wine/wineserver64").replace(root / "usr/lib/wine/wineserver")
    (root / "usr/share/wine/wine").symlink_to(".")
    # wine takes a DLL for its own by these words in its DOS header.
    zlib = bytearray((root / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
    zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
    (libraries / "wine/x86_64-windows/zlib1.dll").write_bytes(zlib)


def _download(folder: Path) -> list[Path]:
    """From this machine's mirror of Debian, and with no change to apt's own state."""
    listed = run(["apt-get", "update", "--print-uris"], what="Asking apt for its mirror")
    if not (mirror := re.search(r"'(\S+/debian)/dists/", listed)):
        sys.exit("wine is set up from Debian's packages, and apt has no mirror of those.")
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    write_text(folder / "sources.list", f"deb [signed-by={keys}] {mirror[1]} {_SUITE} main\n")
    write_text(folder / "status", "")
    (folder / "lists/partial").mkdir(parents=True)
    state = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": os.devnull,
        "Dir::State::Lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
    }
    apt = ["apt-get", *(f"-o{name}={value}" for name, value in state.items())]
    run([*apt, "update"], what="Reading Debian's index")
    run([*apt, "download", *_DEBS], what="Downloading wine", cwd=folder)
    return sorted(folder.glob("*.deb"))


if __name__ == "__main__":
    wine = set_up()
    given = inherited_env(only="WHEELMILL_.*|WINEPREFIX|WINEDEBUG")
    sys.exit(subprocess.call(wine.command(sys.argv[1:]), env=wine.env() | given))
