"""python-abi and python-source: extensions load, files parse, and their imports will be there."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelmill._base.errors import listing
from wheelmill._gate.checks.platform_tag import fits
from wheelmill._gate.terms import Finding, Outcomes, Promise, Skipped, error_if, error_or_unknown
from wheelmill._profile.symbols import python_imports
from wheelmill._targets.versions import RUNNING_PYTHON, pythons_in
from wheelmill._wheel.facts import (
    Certainty,
    Facts,
    Library,
    PythonFile,
    Step,
    installed_path,
    is_for_import,
    parents_of,
)
from wheelmill._wheel.requirements import STANDARD_MODULES, Requirements, are_all_known, is_provided

_SUFFIX = re.compile(r"\.(?:cpython-|cp)(3\d{1,2}t?)[dm]*-[^.]*\.(?:so|pyd)$")
_INTERPRETER_LIBRARY = re.compile(r"(?:lib)?python(3)\.?(\d{1,2})(t?)[dm]*\.(?:so|dll)")
_ONE_VERSION = re.compile(r"cp(3\d{1,2}t?)[dmu]*")
_CHECK = "python-source"


def check_abi(facts: Facts, promise: Promise) -> Outcomes:
    if not facts.distribution or not facts.distribution.tags:
        yield Skipped("python-abi", "there is no wheel tag to hold the libraries to.")
        return
    tags = sorted(
        {Tag(tag.interpreter, tag.abi, "any") for tag in facts.distribution.tags}, key=str
    )
    # pip reads py2.py3 as two tags, and one finding serves for both.
    tags = [tag for tag in tags if not tag.interpreter.startswith("py2")] or tags
    shared = [library for library in facts.libraries if library.role == "shared"]
    has_choice = len({(library.format, library.machine) for library in shared}) > 1
    platforms = {tag.platform for tag in facts.distribution.tags}
    for library in shared:
        # Helpers for other systems are platform-tag's to report.
        if not has_choice or any(fits(library, platform) for platform in platforms):
            for tag in tags:
                yield from _check_library(facts, library, tag)


def _check_library(facts: Facts, library: Library, tag: Tag) -> Outcomes:
    spelled = f"{tag.interpreter}-{tag.abi}"
    exact = _ONE_VERSION.fullmatch(tag.interpreter if tag.abi == "none" else tag.abi)
    if built_for := _built_for(library):
        module = _SUFFIX.sub("", library.path)
        versions = {_built_for(o) for o in facts.libraries if _SUFFIX.sub("", o.path) == module}
        if exact and exact[1] in versions:
            return
        message = (
            f"{library.path} is built for CPython {_version(built_for)} alone, but the wheel is "
            f"tagged {spelled}. In other versions it cannot be imported. Tag the wheel "
            f"cp{built_for.rstrip('t')}-cp{built_for}, or build with Py_LIMITED_API as abi3."
        )
        # No version of a usual Python is free-threaded.
        pythons = SpecifierSet("<3" if built_for.endswith("t") else f"=={_version(built_for)}.*")
        severity = error_if(exact or len(versions) == 1)
        needs_python = pythons if len(versions) == 1 else None
        yield Finding(
            "python-abi/one-version", severity, library.path, message, needs_python=needs_python
        )
        return
    if exact or tag.abi not in ("abi3", "abi3t", "none"):
        return
    symbols = python_imports(facts, library)
    floor, needs_python = _oldest_python(facts, tag), None
    if tag.abi == "none" and symbols:
        fault = (
            f"calls CPython ({listing(symbols, 3)}), but the tag {spelled} says that it does not"
        )
        fix = "Tag the wheel abi3 or for one version, or drop the CPython API"
    elif unstable := [name for name, added in symbols.items() if added is None]:
        fault = f"uses {listing(unstable)}, outside the stable ABI that the tag {spelled} promises"
        fix = "Build with Py_LIMITED_API, or tag the wheel for one version"
    elif floor and (late := _newer_than(symbols.items(), floor)):
        newest = max(filter(None, symbols.values()))
        needs_python = SpecifierSet(f">={newest}")
        fault = f"uses {listing(late)}, stable since Python {newest}, under the tag {spelled}"
        fix = f"Set Py_LIMITED_API to the tagged version, or tag the wheel cp3{newest.minor}-abi3"
    else:
        return
    message = (
        f"{library.path} {fault}. In some Pythons that pip accepts, importing it fails with "
        f"'undefined symbol', or crashes. {fix}."
    )
    yield Finding("python-abi/symbols", "error", library.path, message, needs_python=needs_python)


def _oldest_python(facts: Facts, tag: Tag) -> Version | None:
    """That installers accept, by the tag and by Requires-Python."""
    if not (tagged := _ONE_VERSION.fullmatch(tag.interpreter)):
        return None
    assert facts.distribution
    allowed = map(Version, pythons_in(facts.distribution.requirements.pythons))
    oldest = Version(_version(tagged[1].rstrip("t")))
    return max(oldest, min(allowed, default=oldest))


def _built_for(library: Library) -> str | None:
    """`312` or `313t`, where the file name or a linked library binds it to one version."""
    if match := _SUFFIX.search(library.name):
        return match[1]
    matches = map(_INTERPRETER_LIBRARY.match, library.needed)
    return next(("".join(match.groups()) for match in matches if match), None)


def _version(digits: str) -> str:
    return f"3.{digits[1:]}"


def _newer_than(symbols: Iterable[tuple[str, Version | None]], floor: Version) -> list[str]:
    return [name for name, added in symbols if added and added > floor]


def check_source(facts: Facts, promise: Promise) -> Outcomes:
    if facts.kind == "library":
        yield Skipped(_CHECK, "a bare library has no Python files.")
        return
    if unread := [file.path for file in facts.unparsed() if not file.syntax_error]:
        yield Skipped(_CHECK, f"too large or too deeply nested to parse: {listing(unread)}.")
    imports = _certain_imports(facts.traces.values())
    eager_paths = {facts.modules[module] for module, _ in imports if module in facts.modules}
    yield from _syntax_errors(facts, eager_paths)
    if facts.distribution is None:
        yield Skipped(_CHECK, "there is no metadata to say what may be imported.")
        return
    yield from _unprovided_imports(facts, facts.distribution.requirements, imports)
    yield from absent_modules(facts)


def _certain_imports(traces: Iterable[Sequence[Step]]) -> list[tuple[str, Step]]:
    return [
        (module, step)
        for steps in traces
        for step in steps
        if step.kind == "import" and step.certainty == Certainty.ALWAYS
        for module in step.words
    ]


def _vital_imports(facts: Facts) -> set[str]:
    return {module for module, _ in _certain_imports(facts.main_traces)}


def _syntax_errors(facts: Facts, eager_paths: set[str]) -> Outcomes:
    importable = set(facts.modules.values())
    vital = {facts.modules.get(module) for module in _vital_imports(facts)}
    is_too_new = _is_for_later_python(facts)
    for file in facts.unparsed():
        if not file.syntax_error:
            continue
        is_module = file.path in importable and is_for_import(file.path)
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
        is_fatal = file.path in vital and not file.looks_newer
        cause = "later syntax" if may_be_newer else file.path
        severity = error_if(is_certain)
        yield Finding(
            "python-source/syntax", severity, file.path, message, stops_import=is_fatal, cause=cause
        )


def _is_for_later_python(facts: Facts) -> bool:
    known = SpecifierSet(f"<3.{sys.version_info.minor + 1}").to_range()
    return bool(facts.distribution and facts.distribution.requirements.pythons.is_disjoint(known))


def _unprovided_imports(
    facts: Facts, requirements: Requirements, imports: Sequence[tuple[str, Step]]
) -> Outcomes:
    at_hand = set(STANDARD_MODULES) | {path.split("/")[0].partition(".")[0] for path in facts.files}
    at_hand |= {name.partition(".")[0] for name in facts.modules}
    if any(file.adds_folders for file in facts.python_files if file.path in facts.run_by_import):
        # It may carry them inside itself.
        at_hand |= {part.partition(".")[0] for path in facts.files for part in path.split("/")}
    required, with_extras = requirements.names(extras=False), requirements.names(extras=True)
    is_certain = are_all_known(required) and not facts.runs_at_start
    first_steps, vital = dict(reversed(imports)), _vital_imports(facts)
    for module in sorted(first_steps.keys() - at_hand):
        # A part of a namespace package is known only by its distribution's name.
        is_part = canonicalize_name(module) in with_extras - required
        is_of_extra = is_part or is_provided(module, with_extras)
        is_lacking = not is_provided(module, required if module in vital else with_extras)
        if "." in module:
            is_lacking = is_part and module in vital and module not in facts.modules
        if is_lacking:
            step = first_steps[module]
            unless = "" if is_certain else "Unless a dependency brings it along, "
            symptom = f"{unless}importing {'the package' if module in vital else 'it'} fails"
            who = "only an extra" if is_of_extra else "no declared dependency"
            message = (
                f"{step.path}:{step.line} imports {module}, which {who} is known to provide. "
                f"{symptom[0].upper()}{symptom[1:]} with ModuleNotFoundError. Add the dependency, "
                "or guard the import."
            )
            # A module beside the package may be for use inside another program.
            severity = (
                error_or_unknown(is_certain and not is_of_extra) if module in vital else "warning"
            )
            finding = Finding(
                "python-source/dependency", severity, step.path, message, cause=module
            )
            # An installation may hold it all the same, and many leave torch for users to choose.
            if module in vital and module == "torch":
                finding = replace(finding, needs_torch=True)
            elif module in vital and facts.kind == "wheel":
                finding = replace(finding, stops_import=True)
            yield finding


def absent_modules(facts: Facts) -> Iterator[Finding]:
    present, files = _importable_names(facts), {file.path: file for file in facts.python_files}

    def package_around(module: str) -> PythonFile | None:
        """A namespace alone may have other wheels' modules, and a plain module may make some."""
        paths = filter(None, map(facts.modules.get, reversed(parents_of(module))))
        return files.get(path) if (path := next(paths, "")).endswith("/__init__.py") else None

    def first_absent(module: str) -> str | None:
        name = next((name for name in (*parents_of(module), module) if name not in present), "")
        return name if package_around(name) else None

    commands = facts.distribution.commands if facts.distribution else ()
    started = _certain_imports(facts.traces.get(command, ()) for command in commands)
    vital = _vital_imports(facts)
    needed = vital.union(commands, *map(parents_of, commands), (module for module, _ in started))
    named = frozenset().union(*(file.top_imports for file in facts.python_files))
    lacking = {
        m for m in named if (p := package_around(first_absent(m) or "")) and not p.makes_modules
    }
    suspects = (file.path for file in facts.python_files if file.top_imports & lacking)
    for_users = filter(is_for_import, set(suspects).intersection(facts.modules.values()))
    elsewhere = _certain_imports(map(facts.certain_imports, sorted(for_users)))
    imports = _certain_imports(facts.traces.values())
    askers: list[tuple[str, Step | None]] = [*imports, *elsewhere, *((m, None) for m in commands)]
    absent = {name: step for module, step in reversed(askers) if (name := first_absent(module))}
    # Compiled code can make modules too, and so can a hook.
    ran = [files.get(path) for path in facts.run_by_import]
    is_plain = all(file and not file.makes_modules for file in ran) and not facts.runs_at_start
    # With both, the package is seen to serve modules out of one binary.
    has_compiled = any(not path.endswith(".py") for path in facts.run_by_import)
    for name, step in sorted(absent.items()):
        packages = filter(None, map(package_around, (name, *parents_of(name))))
        may_be_made = any(each.makes_modules for each in packages) or (step and step.is_doubtful)
        if may_be_made and (has_compiled or name not in needed):
            continue
        is_sure = is_plain and not may_be_made
        message = (
            f"{f'{step.path}:{step.line}' if step else 'One of its commands'} imports {name}, "
            "which is not in the wheel. "
            f"{'So' if is_sure else 'Unless the package makes it as it runs,'} importing "
            "fails with ImportError. Check which files the build includes."
        )
        severity = error_or_unknown(is_sure) if name in needed else "warning"
        path = step.path if step else facts.name
        yield Finding("python-source/module", severity, path, message, stops_import=name in vital)


def _importable_names(facts: Facts) -> set[str]:
    """Any folder can be imported. A stub or a source that has a module's name cannot."""
    platforms = facts.distribution.platforms if facts.distribution else ()
    of_others = ("-darwin.so", "-musl.so") if any(each.is_linux for each in platforms) else ()
    names: set[str] = set()
    for path in map(installed_path, facts.files):
        name = path.partition(".")[0].replace("/", ".")
        is_module = path.endswith((".py", ".pyc", ".so", ".pyd")) and not path.endswith(of_others)
        names.update(parents_of(name), [name] * is_module)
    return names
