"""python-source: the Python files parse, and what they import will be there."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from wheelmill._base.errors import listing
from wheelmill._gate.finding import Finding, Outcomes, Skipped, error_if
from wheelmill._gate.promise import Promise
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._wheel.facts import Certainty, Facts, Step, installed_path, is_for_import, parents_of
from wheelmill._wheel.requirements import STANDARD_MODULES, Requirements, are_all_known, is_provided

_CHECK = "python-source"


def check(facts: Facts, promise: Promise) -> Outcomes:
    if facts.kind == "library":
        yield Skipped(_CHECK, "a bare library has no Python files.")
        return
    if unread := [file.path for file in facts.python_files if not file.is_read]:
        yield Skipped(_CHECK, f"too large or too deeply nested to parse: {listing(unread)}.")
    imports = _certain_imports(facts.traces.values())
    eager_paths = {facts.modules[module] for module, _ in imports if module in facts.modules}
    yield from _syntax_errors(facts, eager_paths)
    if facts.distribution is None:
        yield Skipped(_CHECK, "there is no metadata to say what may be imported.")
        return
    yield from _unprovided_imports(facts, facts.distribution.requirements, imports)
    yield from _absent_modules(facts, imports)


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
    for file in facts.python_files:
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
    dependencies = requirements.names(extras=True)
    is_certain = are_all_known(requirements.names(extras=False)) and not facts.runs_at_start
    first_steps, vital = dict(reversed(imports)), _vital_imports(facts)
    for module in sorted(first_steps.keys() - at_hand):
        if "." not in module and not is_provided(module, dependencies):
            step = first_steps[module]
            unless = "" if is_certain else "Unless a dependency brings it along, "
            symptom = f"{unless}importing the package fails with ModuleNotFoundError"
            message = (
                f"{step.path}:{step.line} imports {module}, which no declared dependency is known "
                f"to provide. {symptom[0].upper()}{symptom[1:]}. Add the dependency, or guard the "
                "import."
            )
            finding = Finding("python-source/dependency", error_if(is_certain), step.path, message)
            # An installation may hold it all the same, and many leave torch for users to choose.
            if module in vital and module == "torch":
                finding = replace(finding, needs_torch=True)
            elif module in vital and facts.kind == "wheel":
                finding = replace(finding, stops_import=True)
            yield finding


def _absent_modules(facts: Facts, imports: Sequence[tuple[str, Step]]) -> Outcomes:
    """A warning, as a package can also make modules while it runs."""
    stems = {installed_path(path).partition(".")[0].replace("/", ".") for path in facts.files}
    present = stems | {parent for stem in stems for parent in parents_of(stem)}
    absent = [(module, step) for module, step in imports if module not in present]
    parents = {parent for module, _ in absent for parent in parents_of(module)}
    plain_packages = {
        file.path
        for file in facts.python_files
        if file.path.endswith("/__init__.py") and not file.extends_path
    }
    for module, step in absent:
        holder = next((name for name in reversed(parents_of(module)) if name in present), "")
        if module not in parents and facts.modules.get(holder) in plain_packages:
            message = (
                f"{step.path}:{step.line} imports {module}, which is not in the wheel, so "
                "importing the package probably fails with ModuleNotFoundError. Check which "
                "packages the build includes."
            )
            yield Finding("python-source/module", "warning", step.path, message)
