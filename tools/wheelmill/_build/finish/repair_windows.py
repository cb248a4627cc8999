"""Have delvewheel put into a Windows wheel the DLLs that neither Windows nor a dependency has."""

import os
import sys
from pathlib import Path

from wheelmill._base.environment import SYSTEM, inherited_env
from wheelmill._base.errors import StepError, listing
from wheelmill._base.files import EPOCH
from wheelmill._base.process import run
from wheelmill._build.compile.backend import Backend, Compiled
from wheelmill._build.finish.dependencies import outside_libraries
from wheelmill._build.finish.repair import check_device_code_kept
from wheelmill._plan.variant import CompiledVariant
from wheelmill._targets.libraries import DRIVER_DLLS, is_toolkit, is_torch
from wheelmill._wheel.facts import Facts, installed_path
from wheelmill._wheel.read import read_facts

# torch loads the system's, and C++ objects pass between the two.
_CXX_RUNTIME = "msvcp140*.dll"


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
    check_device_code_kept(before.fatbin_hashes, read_facts(repaired).fatbin_hashes)
    if nvidias_left := sorted(filter(is_toolkit, needed & outside)):
        text = f"Left out {listing(nvidias_left)}, to be loaded from a dependency."
        backend.journal.adjusted("nvidia-libraries", text)
    return repaired


def _namespaces(facts: Facts) -> list[str]:
    """delvewheel would give each an __init__.py, and so hide other distributions' parts of it."""
    paths = [installed_path(path) for path in facts.files]
    code = [path.split("/") for path in paths if path.endswith((".py", ".pyd"))]
    packages = {tuple(parts[:-1]) for parts in code if parts[-1].startswith("__init__.")}
    found = set()
    for *folders, _ in code:
        for depth in range(1, len(folders) + 1):
            if tuple(folders[:depth]) in packages or not folders[depth - 1].isidentifier():
                break
            found.add(".".join(folders[:depth]))
    return sorted(found)
