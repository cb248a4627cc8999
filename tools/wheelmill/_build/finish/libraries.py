"""Whose each library in a compiled wheel is, and which of NVIDIA's it can leave to others."""

import zipfile
from collections.abc import Iterator, Set
from pathlib import Path

from wheelmill._base.errors import StepError, listing
from wheelmill._base.units import format_size
from wheelmill._payloads.compiler_shim.fingerprint import code_fingerprint
from wheelmill._plan.variant import CudaVariant
from wheelmill._profile.symbols import TorchUse, torch_use
from wheelmill._targets.cuda_libraries import cuda_library_named
from wheelmill._targets.libraries import is_toolkit, is_torch, stem, without_hash
from wheelmill._wheel.facts import Facts, Library


def links_torch(facts: Facts) -> bool:
    return any(
        torch_use(facts, library) != TorchUse() or any(map(is_torch, library.needed))
        for library in facts.libraries
    )


def check_made_here(wheel: Path, facts: Facts, fingerprints: Set[str]) -> None:
    """A project may carry others' ready-made libraries. Its modules and kernels must be ours."""
    with zipfile.ZipFile(wheel) as archive:

        def is_foreign(library: Library) -> bool:
            with archive.open(library.path) as file:
                return code_fingerprint(file) not in fingerprints

        foreign = [lib.path for lib in facts.libraries if _is_own(lib) and is_foreign(lib)]
    if foreign:
        raise StepError(
            f"wheelmill's compilers did not make {listing(foreign)}, so nothing vouches for its "
            "GPUs, CUDA or torch. The project probably downloaded a ready wheel, or keeps old "
            "build output among its sources. Set its switch for building with --env, or remove "
            "the file. To ship it all the same: --no-adjust own-libraries."
        )


def _is_own(library: Library) -> bool:
    has_code = library.is_extension_module or bool(library.fatbins)
    return library.role == "shared" and has_code and not is_toolkit(library.name)


def bundling_notes(facts: Facts) -> Iterator[str]:
    cuda = facts.record.cuda if facts.record else None
    for library in facts.libraries:
        if cuda and is_toolkit(library.name):
            note = f"The wheel bundles {without_hash(library.name)} ({format_size(library.size)})."
            if (known := cuda_library_named(stem(library.name))) and known.component:
                note += (
                    f" To load it from a dependency: --set dependencies={known.requirement(cuda)}"
                )
            yield note


def provided_libraries(facts: Facts, variant: CudaVariant, torch: Path | None) -> dict[str, str]:
    """The folder, from site-packages, of each library that a dependency is certain to bring.

    `torch` is the site-packages of the one torch that the wheel will require.
    """
    provided, patterns = {}, ["torch/lib/*.so*"]
    if variant.package.declared.adjusts("nvidia-libraries"):
        assert facts.distribution
        patterns.append("nvidia/*/lib/*.so*")
        required = facts.distribution.requirements.names(extras=False)
        required |= variant.package.requirements.names(extras=False)
        for name in {name for library in facts.libraries for name in library.needed}:
            known = cuda_library_named(stem(name))
            if known and known.component and known.requirement(variant.cuda) in required:
                provided[name] = known.folder(variant.cuda)
    if torch:
        paths = (path for pattern in patterns for path in torch.glob(pattern))
        provided |= {path.name: path.parent.relative_to(torch).as_posix() for path in paths}
    return provided
