"""The symbols and symbol versions that a load asks for and nothing defines."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass

from wheelmill._loader import symbol_owners as owners
from wheelmill._loader.places import Places
from wheelmill._loader.policy import is_system_library
from wheelmill._loader.walk import Load
from wheelmill._targets.libraries import is_driver, is_toolkit, is_torch, stem
from wheelmill._wheel.facts import ANYTHING, GLOBAL_SCOPE, LAZY_BINDING, Library
from wheelmill._wheel.imports import are_all_known

# These version every symbol, so one that has no version was not found in them at link time.
_VERSIONED_RUNTIME = re.compile(
    r"lib(c|m|dl|rt|util|pthread|stdc\+\+|gcc_s|gomp)\.so\.\d|ld-linux.*"
)


@dataclass(frozen=True)
class Unresolved:
    needer: Library
    names: tuple[str, ...]
    source: Library | None  # the library that was linked for them
    is_version: bool = False
    is_sure: bool = True


def unresolved_in(load: Load, places: Places) -> Iterator[Unresolved]:
    is_shared = GLOBAL_SCOPE in load.entry.earlier.words
    scope = [*load.libraries, *(load.earlier if is_shared else ())]
    for library in load.libraries:
        if library.format != "elf":
            continue
        missing = library.imports
        for other in scope:
            missing -= other.exports
        yield from _versioned(library, missing, load)
        if library.path in places.own:
            yield from _unversioned(library, missing - library.import_sources.keys(), load, places)


def _versioned(library: Library, missing: Set[str], load: Load) -> Iterator[Unresolved]:
    for name in dict.fromkeys(name for name, _ in library.symbol_versions):
        source = load.by_name.get(name)
        if not isinstance(source, Library):
            continue
        asked = {version for owner, version in library.symbol_versions if owner == name}
        symbols = sorted(symbol for symbol in missing if library.import_sources.get(symbol) == name)
        if source.defined_versions and (absent := sorted(asked - source.defined_versions)):
            yield Unresolved(library, tuple(absent), source, is_version=True)
        elif symbols and LAZY_BINDING not in load.entry.earlier.words:
            yield Unresolved(library, tuple(symbols), source)


def _unversioned(
    library: Library, missing: Set[str], load: Load, places: Places
) -> Iterator[Unresolved]:
    earlier = load.entry.earlier
    # Its host, or a library that went before, may have put them in the global scope.
    if not earlier.is_whole or ANYTHING in earlier.words or GLOBAL_SCOPE in earlier.words:
        missing -= places.facts.exports
    if not missing or LAZY_BINDING in earlier.words:
        return
    homeless = set(_homeless(missing, load))
    sure = _own_named(missing, load, places) | {s for s in missing if owners.is_device_link(s)}
    if _is_scope_known(load, places):
        sure |= homeless
    elif homeless:
        # The usual fault: a template that is instantiated for some types and not for others.
        defined = {owners.first_name(symbol) for symbol in library.exports if "_Z" in symbol[:2]}
        sure |= {symbol for symbol in homeless if owners.first_name(symbol) in defined - {""}}
    if any("dlopen" in other.imports for other in load.earlier):
        sure -= places.facts.exports
    if names := sure or (homeless if earlier.is_whole else set()):
        yield Unresolved(library, tuple(sorted(names)), None, is_sure=bool(sure))


def _own_named(missing: Set[str], load: Load, places: Places) -> set[str]:
    """Those in the package's own namespace, unless something else goes by its name too."""
    others = " ".join([*load.outside, *load.entry.earlier.modules, *places.dependencies]).lower()
    tops = {name.partition(".")[0].strip("_").lower() for name in places.facts.modules}
    own = {top for top in tops if top not in others}
    return {symbol for symbol in missing if owners.first_name(symbol).lower() in own}


def _is_scope_known(load: Load, places: Places) -> bool:
    """What another package loads for all to use, as TensorFlow and MPI do, cannot be seen."""
    earlier = load.entry.earlier
    if earlier.has_strangers or earlier.words & {ANYTHING, GLOBAL_SCOPE}:
        return False
    return earlier.is_whole or are_all_known(places.dependencies)


def _homeless(missing: Set[str], load: Load) -> Iterator[str]:
    """Those that none of the libraries which we cannot read would define."""
    earlier = load.entry.earlier
    unread = [name for name in load.outside if not _VERSIONED_RUNTIME.fullmatch(name)]
    others = [n for n in unread if not (is_torch(n) or is_toolkit(n) or is_driver(n))]
    if not all(map(is_system_library, others)):
        return
    read = [library.name for library in load.libraries]
    may_have_torch = (
        "torch" in earlier.modules or not earlier.is_whole or any(map(is_torch, unread))
    )
    has_cxx = may_have_torch or any(n.startswith("libstdc++") for n in (*load.outside, *read))
    toolkit = tuple(stem(name).removesuffix("rt") for name in read if is_toolkit(name))
    strangers = [module.lower() for module in earlier.modules if module != "torch"]
    # The system's other libraries are C, and have no versions. Nor has a libc that is not linked.
    has_unread_c = bool(others) or any(map(owners.is_of_libc, missing))
    for symbol in missing:
        name = owners.first_name(symbol)
        if symbol.lower().lstrip("_").startswith(toolkit):
            is_excused = may_have_torch
        elif owners.is_of_torch(symbol):
            is_excused = not any(map(is_torch, read))
        elif owners.comes_with_torch(symbol):
            is_excused = may_have_torch or has_unread_c
        elif symbol.startswith("_Z"):
            is_excused = has_cxx if owners.is_of_cxx_runtime(symbol) else owners.is_of_cuda(name)
        else:
            is_excused = (
                has_unread_c or owners.is_in_every_process(symbol) or owners.is_of_cuda(symbol)
            )
        if not is_excused and name.lower() not in strangers:
            yield symbol
