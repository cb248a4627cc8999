"""cuda-label: the labelled CUDA version is the one that was linked, and that made the code."""

from wheelmill._base.errors import listing
from wheelmill._gate.declare import declaration
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Terms
from wheelmill._support.gpu_support import path_matches, units_of
from wheelmill._support.libraries import cuda_major_of, is_bundled
from wheelmill._targets.label import cuda_in_name
from wheelmill._targets.rules import CudaVersion, cuda_version, dotted
from wheelmill._wheel.facts import Facts, Library

_CHECK = "cuda-label"


def own_cuda(library: Library, terms: Terms) -> CudaVersion | None:
    """The version of a library that stands beside others, by declaration or by its file name."""
    for exception in terms.exceptions:
        if exception.cuda and path_matches(library.path, exception.library or ""):
            return cuda_version(exception.cuda)
    return cuda_in_name(library.name)


def check(facts: Facts, terms: Terms) -> Outcomes:
    label = facts.label.cuda
    if label and terms.cuda and not _agree(label, terms.cuda):
        message = (
            f"The name {facts.name} says CUDA {dotted(label)}, but the promise is "
            f"{dotted(terms.cuda)}. Users pick a wheel by its name. Rebuild it, do not rename."
        )
        yield Finding(_CHECK, "error", facts.name, message)
    for library in facts.libraries:
        if cuda := own_cuda(library, terms) or terms.cuda:
            yield from _linked_libraries(library, cuda)
            yield from _toolkits(library, cuda, terms)
        elif library.images or any(map(cuda_major_of, library.needed)):
            yield Skipped(_CHECK, "the name has no CUDA version. Pass --cuda.")


def _linked_libraries(library: Library, cuda: CudaVersion) -> Outcomes:
    if wrong := [name for name in library.needed if cuda_major_of(name) not in (None, cuda[0])]:
        message = (
            f"{library.path} is labelled CUDA {dotted(cuda)} but links {listing(wrong)}. "
            f"Beside CUDA {cuda[0]}, loading it fails because {wrong[0]} is not found. Build with "
            "the labelled toolkit, or correct the label."
        )
        yield Finding(_CHECK, "error", library.path, message)


def _toolkits(library: Library, cuda: CudaVersion, terms: Terms) -> Outcomes:
    # NVIDIA's libraries, and other bundled ones, need only be of the same major version.
    expected = cuda[:1] if is_bundled(library) else cuda
    toolkits = list(library.toolkits)
    is_ptx_only = all(image.target.kind == "ptx" for image in library.images)
    if is_ptx_only and toolkits == [(12, 6)] and expected == (12, 5):
        return  # these two share a PTX version
    wrong = [toolkit for toolkit in toolkits if not _agree(toolkit, expected)]
    # Older code beside the labelled toolkit's comes from prebuilt static libraries, and is fine.
    if not wrong or _agree(toolkits[-1], expected):
        return
    units = units_of(library, ())
    declare = declaration(units, units, dotted(wrong[-1])) if units else ""
    message = (
        f"{library.path} is labelled CUDA {dotted(cuda)}, but its device code was made by "
        f"{listing(map(dotted, wrong))}. Users who match the label to their driver and torch "
        f"get other code than they chose. Put the labelled nvcc first, or correct the label. "
        f"{declare}"
    )
    yield Finding(_CHECK, error_if(wrong == toolkits), library.path, message.rstrip())


def _agree(first: CudaVersion, second: CudaVersion) -> bool:
    return all(a == b for a, b in zip(first, second, strict=False))
