"""driver-link, vendored-library, rpath and exec-stack: what the dynamic loader will do."""

from wheelmill._base.errors import listing
from wheelmill._gate.terms import Finding, Outcomes, Promise, error_if
from wheelmill._loader.unresolved import is_driver_function
from wheelmill._targets.libraries import is_driver, is_relative_rpath, is_torch
from wheelmill._wheel.facts import Facts


def check_driver_link(facts: Facts, promise: Promise) -> Outcomes:
    for library in facts.libraries:
        if is_driver(library.name):
            continue
        linked = [name for name in library.needed if is_driver(name)]
        calls = sorted(filter(is_driver_function, library.imports - facts.exports))
        if linked:
            fault = f"links the driver's {listing(linked)}"
            symptom = f"because {linked[0]} is not found"
        elif calls and library.format == "elf":
            fault, symptom = f"calls the driver's {listing(calls)}", f"on the symbol {calls[0]}"
        else:
            continue
        message = (
            f"{library.path} {fault}. On a machine with no NVIDIA driver, such as CI or an image "
            f"build, loading it fails {symptom}. "
        )
        # A waiver cannot supply a library that was never linked.
        is_waived = bool(linked and promise.driver_waiver)
        if is_waived:
            message += f"The package declares this: {promise.driver_waiver}"
        else:
            message += (
                "Drop -lcuda, and get driver functions at run time with cudaGetDriverEntryPoint "
                'or dlopen. Or link it, and say why with links-driver = "REASON" under '
                "[tool.wheelmill]."
            )
        severity = error_if(library.role == "shared" and not is_waived)
        yield Finding("driver-link/needed", severity, library.path, message)


def check_vendored_library(facts: Facts, promise: Promise) -> Outcomes:
    is_torch_itself = "torch" in facts.modules
    for library in facts.libraries if facts.kind != "library" else ():
        if library.role != "shared" or library.is_extension_module:
            continue
        names = (library.name, library.soname or library.name)
        if any(map(is_driver, names)):
            what = (
                "the NVIDIA driver's library, which must match the user's kernel module. Users "
                "see CUDA fail to start, with error 803 or 'driver/library version mismatch'"
            )
        elif any(map(is_torch, names)) and not is_torch_itself:
            what = (
                "a torch library. Beside the user's torch, operators register twice or in the "
                "wrong copy, and the process aborts or cannot find them"
            )
        else:
            continue
        message = (
            f"{library.path} is a copy of {what}. Leave it out, as with `auditwheel repair "
            "--exclude NAME`."
        )
        # A stub in a folder of that name is there for linking, and the loader does not find it.
        yield Finding(
            "vendored-library/copy", error_if("/stubs/" not in library.path), library.path, message
        )


def check_rpath(facts: Facts, promise: Promise) -> Outcomes:
    for library in facts.libraries:
        outside = [folder for folder in library.rpaths if not is_relative_rpath(folder)]
        if outside:
            folders = listing(dict.fromkeys(folder or "the working folder" for folder in outside))
            message = (
                f"The RPATH of {library.path} holds {folders}. On a user's machine the loader "
                "takes whatever it finds there, or nothing, so results depend on the machine. Keep "
                "only entries that start with $ORIGIN (`patchelf --set-rpath` or `--remove-rpath`)."
            )
            # A build folder is dead on other machines, but any user has a working folder.
            is_live = any(not folder.startswith("/") for folder in outside)
            severity = error_if((library.role == "shared" and is_live) or promise.is_build)
            yield Finding("rpath/outside", severity, library.path, message, cause="outside")


def check_exec_stack(facts: Facts, promise: Promise) -> Outcomes:
    for library in facts.libraries:
        # Without the marker, glibc takes the stack to be executable on x86, but not on aarch64.
        by_default = library.stack == "unmarked" and library.machine in ("x86_64", "i686")
        if library.role == "shared" and (library.stack == "executable" or by_default):
            cause = "has no GNU_STACK header, which means" if by_default else "asks for"
            message = (
                f"{library.path} {cause} an executable stack. From glibc 2.41 on, loading it fails "
                "with 'cannot enable executable stack as shared object requires'. Link with "
                "-Wl,-z,noexecstack, or run `patchelf --clear-execstack`."
            )
            yield Finding("exec-stack/needed", "error", library.path, message)
