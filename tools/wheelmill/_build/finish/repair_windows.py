"""Have delvewheel put into a Windows wheel the DLLs that neither Windows nor a dependency has."""

import os
import re
import sys
import zipfile
from pathlib import Path

from wheelmill._base.environment import SYSTEM, inherited_env
from wheelmill._base.errors import StepError, listing
from wheelmill._base.files import EPOCH
from wheelmill._base.process import run
from wheelmill._build.compile.backend import Backend, Compiled
from wheelmill._build.finish.dependencies import outside_libraries
from wheelmill._build.finish.repair import check_device_code_kept, parts_of_bundled, with_more
from wheelmill._plan.variant import CompiledVariant
from wheelmill._targets.libraries import DRIVER_DLLS, is_toolkit, is_torch
from wheelmill._wheel.facts import OWN_SEARCH, Facts, installed_path
from wheelmill._wheel.read import read_facts

# torch loads the system's, and C++ objects pass between the two.
_CXX_RUNTIME = "msvcp140*.dll"
_STARTS_PACKAGE = re.compile(r"__init__\.(py|.*pyd)")
_ADDS_FOLDER = re.compile(
    rb"(?s)(# start delvewheel patch.*?)(\r?\n +)(os\.add_dll_directory\(libs_dir\))"
)
_ADDS_TO_PATH = rb"\1\2\3\2os.environ['PATH'] = libs_dir + os.pathsep + os.environ.get('PATH', '')"


def repair_for_windows(
    compiled: Compiled, before: Facts, variant: CompiledVariant, backend: Backend
) -> Path:
    """`compiled.torch` is set only if the wheel will require just that torch."""
    output, site = backend.work / "repaired", backend.venv_for("wheel").site_packages
    needed = {name for library in before.libraries for name in library.needed}
    outside = {name.lower() for name in outside_libraries(before, variant, compiled.torch, site)}
    torchs = set(filter(is_torch, needed))
    left_out = [*DRIVER_DLLS, *sorted(outside | torchs), *([_CXX_RUNTIME] if torchs else [])]
    folders = compiled.library_folders
    # NVIDIA's libraries open one another by name.
    nvidias = [dll.name for each in folders for dll in each.glob("*.dll") if is_toolkit(dll.name)]
    lists = {"exclude": left_out, "no-mangle": nvidias, "namespace-pkg": _namespaces(before)}
    command: list[str | Path] = [sys.executable, "-P", "-m", "delvewheel", "repair", "-w", output]
    # Its diagnostics would put this machine's paths into the wheel.
    command += ["--ignore-existing", "--analyze-existing", "--no-diagnostic"]
    command += [f"--{flag}={os.pathsep.join(names)}" for flag, names in lists.items() if names]
    # It takes DLLs from PATH, where the caller's would let any program's copy in.
    path = backend.with_package_env({"PATH": os.pathsep.join(map(str, folders))})["PATH"]
    env = inherited_env(only=SYSTEM) | {"PATH": path, "SOURCE_DATE_EPOCH": str(EPOCH)}
    try:
        run([*command, compiled.wheel], what="Repair", log=backend.log, env=env)
    except StepError as error:
        if "Unable to find library" in str(error):
            hint = "Add the package that has it to `toolchain`, or its folder to PATH under `env`."
            error.args = (f"{error}\nhint: {hint}",)
        raise
    (repaired,) = output.glob("*.whl")
    after = read_facts(repaired)
    parts = parts_of_bundled(before, after, folders)
    if more := parts | _patched_for_path(repaired, bool(parts), backend.work / "patched"):
        repaired = with_more(repaired, more)
        after = read_facts(repaired)
    check_device_code_kept(before.fatbin_hashes, after.fatbin_hashes)
    if nvidias_left := sorted(filter(is_toolkit, needed & outside)):
        text = f"Left out {listing(nvidias_left)}, to be loaded from a dependency."
        backend.journal.adjusted("nvidia-libraries", text)
    return repaired


def _patched_for_path(wheel: Path, has_parts: bool, folder: Path) -> dict[str, Path]:
    """A load by NVIDIA's libraries, or with ctypes' `winmode`, ignores the folder that is added."""
    with zipfile.ZipFile(wheel) as archive:
        code = {name: archive.read(name) for name in archive.namelist() if name.endswith(".py")}
    if not has_parts and not any(OWN_SEARCH.encode() in text for text in code.values()):
        return {}
    folder.mkdir(exist_ok=True)
    patched = {}
    for number, (name, text) in enumerate(code.items()):
        if (new := _ADDS_FOLDER.sub(_ADDS_TO_PATH, text, count=1)) != text:
            patched[name] = folder / str(number)
            patched[name].write_bytes(new)
    return patched


def _namespaces(facts: Facts) -> list[str]:
    """delvewheel would give each an __init__.py, and so hide other distributions' parts of it."""
    paths = [installed_path(path).split("/") for path in facts.files]
    packages = {tuple(parts[:-1]) for parts in paths if _STARTS_PACKAGE.fullmatch(parts[-1])}
    found = set()
    for *folders, _ in paths:
        for depth in range(1, len(folders) + 1):
            # Its option has no spelling for a name with a dot, and no import finds one.
            if tuple(folders[:depth]) in packages or "." in folders[depth - 1]:
                break
            found.add(".".join(folders[:depth]))
    return sorted(found)
