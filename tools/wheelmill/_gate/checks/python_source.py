"""python-source: the Python files parse, and what they import will be there."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping

from packaging.specifiers import SpecifierSet

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.imports import STANDARD_MODULES, are_all_known, is_provided
from wheelmill._gate.promise import Promise
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._wheel.facts import Facts, Import, PythonFile
from wheelmill._wheel.requirements import Requirements

_CHECK = "python-source"
_NOT_FOR_IMPORT = re.compile(r"(^|/)(_?tests?|testdata|test_data|examples?|templates?|fixtures)/")


def check(facts: Facts, promise: Promise) -> Outcomes:
    if facts.kind == "library":
        yield Skipped(_CHECK, "a bare library has no Python files.")
        return
    if unread := [file.path for file in facts.python_files if not file.is_read]:
        yield Skipped(_CHECK, f"too large or too deeply nested to parse: {listing(unread)}.")
    by_path = {file.path: file for file in facts.python_files}
    files = {name: by_path[path] for name, path in facts.modules.items() if path in by_path}
    eager = _loaded_at_import(facts, files)
    yield from _syntax_errors(facts, {files[name].path for name in eager})
    if facts.distribution is None:
        yield Skipped(_CHECK, "there is no metadata to say what may be imported.")
        return
    yield from _unprovided_imports(facts, facts.distribution.requirements, files, eager)
    yield from _absent_modules(facts, files, eager)


def _loaded_at_import(facts: Facts, files: Mapping[str, PythonFile]) -> set[str]:
    """The modules that run, with no guard, when a user imports an outermost package."""
    waiting = [name for name in files if not any(p in facts.modules for p in _parents(name))]
    # Under a namespace package, only a real package counts as an entry.
    waiting = [n for n in waiting if "." not in n or files[n].path.endswith("/__init__.py")]
    waiting = [name for name in waiting if not _NOT_FOR_IMPORT.search(files[name].path)]
    loaded: set[str] = set()
    while waiting:
        name = waiting.pop()
        if name in files and name not in loaded:
            loaded.add(name)
            for line in files[name].imports:
                waiting += [line.module, *_parents(line.module)]
                waiting += (f"{line.module}.{member}" for member in line.names)
    return loaded


def _parents(module: str) -> Iterator[str]:
    while module := module.rpartition(".")[0]:
        yield module


def _syntax_errors(facts: Facts, eager_paths: set[str]) -> Outcomes:
    importable = set(facts.modules.values())
    is_too_new = _is_for_later_python(facts)
    for file in facts.python_files:
        if not file.syntax_error:
            continue
        is_module = file.path in importable and not _NOT_FOR_IMPORT.search(file.path)
        # A package may keep later syntax in a module that only later Pythons import.
        may_be_newer = (is_too_new and file.syntax_error.startswith("SyntaxError")) or (
            file.looks_newer and file.path not in eager_paths
        )
        message = (
            f"{file.path} does not parse under Python {RUNNING_PYTHON} ({file.syntax_error}), and "
            "importing it raises that error. Correct the file"
            f"{', or verify with the later Python that it is for' * may_be_newer}."
        )
        is_certain = (is_module or file.path in eager_paths) and not may_be_newer
        yield Finding(_CHECK, error_if(is_certain), file.path, message)


def _is_for_later_python(facts: Facts) -> bool:
    known = SpecifierSet(f"<3.{sys.version_info.minor + 1}").to_range()
    return bool(facts.distribution and facts.distribution.requirements.pythons.is_disjoint(known))


def _unprovided_imports(
    facts: Facts, requirements: Requirements, files: Mapping[str, PythonFile], eager: set[str]
) -> Outcomes:
    at_hand = set(STANDARD_MODULES) | {path.split("/")[0].partition(".")[0] for path in facts.files}
    at_hand |= {name.partition(".")[0] for name in facts.modules}
    dependencies = requirements.names(extras=True)
    places: dict[str, list[tuple[str, Import]]] = defaultdict(list)
    for name, file in files.items():
        for line in file.imports if name in eager else ():
            if (top := line.module.partition(".")[0]) not in at_hand:
                places[top].append((file.path, line))
    is_certain = are_all_known(requirements.names(extras=False))
    for module, found in sorted(places.items()):
        if not is_provided(module, dependencies):
            path, line = min(found, key=lambda place: (place[0].count("/"), place[0]))
            unless = "" if is_certain else "Unless a dependency brings it along, "
            symptom = f"{unless}importing the package fails with ModuleNotFoundError"
            message = (
                f"{path}:{line.line} imports {module}, which no declared dependency is known to "
                f"provide. {symptom[0].upper()}{symptom[1:]}. Add the dependency, or guard the "
                "import."
            )
            yield Finding(_CHECK, error_if(is_certain), path, message)


def _absent_modules(facts: Facts, files: Mapping[str, PythonFile], eager: set[str]) -> Outcomes:
    """A warning, as a package can also make modules while it runs."""
    folders = {parent for name in facts.modules for parent in _parents(name)}
    stems = {path.partition(".")[0].replace("/", ".") for path in facts.files}
    folders |= {parent for stem in stems for parent in _parents(stem)}
    present = facts.modules.keys() | folders | stems
    for name in sorted(eager):
        for line in files[name].imports:
            parent = next((p for p in _parents(line.module) if p in present), "")
            is_package = parent in files and files[parent].path.endswith("/__init__.py")
            if line.module not in present and is_package:
                message = (
                    f"{files[name].path}:{line.line} imports {line.module}, which is not in the "
                    "wheel, so importing the package probably fails with ModuleNotFoundError. "
                    "Check which packages the build includes."
                )
                yield Finding(_CHECK, "warning", files[name].path, message)
