"""cuda-label: the labelled CUDA version is the one that was linked, and that made the code."""

from wheelmill._base.errors import listing
from wheelmill._gate.declare import declaration
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Promise
from wheelmill._profile.gpu_support import path_matches, units_of
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.label import cuda_in_name
from wheelmill._targets.libraries import cuda_major_of
from wheelmill._targets.toolkits import write_the_same_ptx
from wheelmill._wheel.facts import Facts, Library, is_bundled

_CHECK = "cuda-label"


def promised_cuda(facts: Facts, library: Library, promise: Promise) -> Cuda | None:
    """A library that stands beside others has its own, by declaration or by its file name."""
    for exception in promise.gpu_exceptions:
        if exception.cuda and path_matches(library.path, exception.library or ""):
            return exception.cuda
    return cuda_in_name(library.name) or promise.cuda or facts.named_cuda


def check(facts: Facts, promise: Promise) -> Outcomes:
    label = facts.named_cuda
    if label and promise.cuda and not label.agrees_with(promise.cuda):
        message = (
            f"The name {facts.name} says CUDA {label}, but the promise is "
            f"{promise.cuda}. Users pick a wheel by its name. Rebuild it, do not rename."
        )
        yield Finding(_CHECK, "error", facts.name, message)
    for library in facts.libraries:
        if cuda := promised_cuda(facts, library, promise):
            yield from _linked_libraries(library, cuda)
            yield from _toolkits(library, cuda)
        elif library.images or any(map(cuda_major_of, library.needed)):
            yield Skipped(_CHECK, "the name has no CUDA version. Pass --cuda.")


def _linked_libraries(library: Library, cuda: Cuda) -> Outcomes:
    if wrong := [name for name in library.needed if cuda_major_of(name) not in (None, cuda.major)]:
        message = (
            f"{library.path} is labelled CUDA {cuda} but links {listing(wrong)}. "
            f"Beside CUDA {cuda.major}, loading it fails because {wrong[0]} is not found. Build "
            "with the labelled toolkit, or correct the label."
        )
        yield Finding(_CHECK, "error", library.path, message)


def _toolkits(library: Library, cuda: Cuda) -> Outcomes:
    # NVIDIA's libraries, and other bundled ones, need only be of the same major version.
    expected = Cuda(cuda.major) if is_bundled(library) else cuda
    toolkits = list(library.toolkits)
    is_ptx_only = all(image.target.kind == "ptx" for image in library.images)
    if is_ptx_only and len(toolkits) == 1 and write_the_same_ptx(toolkits[0], expected):
        return
    wrong = [toolkit for toolkit in toolkits if not toolkit.agrees_with(expected)]
    # Older code beside the labelled toolkit's comes from prebuilt static libraries, and is fine.
    if not wrong or toolkits[-1].agrees_with(expected):
        return
    units = units_of(library, ())
    declare = declaration(units, units, wrong[-1]) if units else ""
    message = (
        f"{library.path} is labelled CUDA {cuda}, but its device code was made by "
        f"{listing(wrong)}. Users who match the label to their driver and torch "
        f"get other code than they chose. Put the labelled nvcc first, or correct the label. "
        f"{declare}"
    )
    yield Finding(_CHECK, error_if(wrong == toolkits), library.path, message.rstrip())
