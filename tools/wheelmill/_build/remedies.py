"""Cure what stops a build that has no matrix, and go on."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from wheelmill._base.environment import redacted
from wheelmill._base.errors import InputError
from wheelmill._base.files import code_digest, digest, write_text
from wheelmill._build.compile.cures import CurableError, Cure, distinct, foreseen
from wheelmill._build.entries import (
    cured_entry,
    matrix_text,
    next_cures,
    settings_of,
    written_entries,
)
from wheelmill._build.pipeline import Build
from wheelmill._build.project import OpenProject
from wheelmill._project.matrix import parse_matrix
from wheelmill._project.schema import DEFAULT_GLIBC
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import needs

_MOST_ATTEMPTS = 10
_CURES_FILE = "cures.json"
Attempt = Callable[[OpenProject], tuple[Build, Sequence[Cure]]]


def build_with_cures(project: OpenProject, attempt: Attempt, is_clean: bool) -> Build:
    """`attempt` also gives the cures for what failed in it.

    Cures that worked are kept for as long as the files that called for them stay the same.
    """
    assert project.source
    package, cache, data = project.source, project.toolbox.cache, project.matrix.document.data
    name = f"cures-{digest(package.title, data, package.mentions.digest, code_digest())}"
    kept = cache.area("solved") / name / _CURES_FILE
    if kept.exists() and not is_clean:
        python, rows = json.loads(kept.read_bytes())
        first = [Cure(*row) for row in rows]
        if python != package.mentions.python_digest:
            first = [cure for cure in first if "dependencies" not in cure.settings]
    else:
        first = _available(project, foreseen(package, has_cuda=any(project.matrix.spec.cuda)))
    outcome, applied = _attempts(project, attempt, first)
    if isinstance(outcome, CurableError):
        if applied:
            text = _as_text(project, applied)
            outcome.args = (f"{outcome}\nThis matrix gets as far:\n\n{text}\n",)
        raise outcome

    def keep(folder: Path) -> None:
        rows = [(cure.cause, cure.settings, cure.choice) for cure in applied]
        write_text(folder / _CURES_FILE, json.dumps([package.mentions.python_digest, rows]))

    if (outcome.ok or outcome.out_of_time) and applied:
        cache.entry("solved", name, keep, lambda _: False)
    every = distinct([*applied, *outcome.cures])
    return replace(outcome, cures=tuple(every), matrix=_as_text(project, every))


def _attempts(
    project: OpenProject, attempt: Attempt, new: list[Cure]
) -> tuple[Build | CurableError, list[Cure]]:
    """The last outcome, and the cures that it had."""
    assert project.source
    said = settings_of(project.source)
    applied: list[Cure] = []
    tried: list[Cure] = []
    outcome: Build | CurableError
    for _ in range(_MOST_ATTEMPTS):
        for cure in new:
            settings = matrix_text(cure.settings, on_one_line=True)
            project.toolbox.reporter.note(
                f"{project.source.title} gets {settings}, since {cure.cause}."
            )
        replaced = {cure.choice for cure in new if cure.choice}
        applied = [*(cure for cure in applied if cure.choice not in replaced), *new]
        tried += new
        try:
            outcome, cures = attempt(with_cures(project, applied))
        except CurableError as error:
            outcome, cures = error, error.cures
        if not (new := _available(project, next_cures(cures, tried, said), applied)):
            break
    return outcome, applied


def _available(project: OpenProject, cures: list[Cure], applied: Sequence[Cure] = ()) -> list[Cure]:
    """Without those for which the channel has no packages that fit the toolkit."""

    def can_solve(more: list[Cure]) -> bool:
        spec, host = with_cures(project, [*applied, *more]).matrix.spec, Platform.host()
        try:
            for cuda in spec.cuda:
                need = needs.compilers(cuda, host, host, DEFAULT_GLIBC, spec.packages[0])
                project.toolbox.pins.of(need)
        except InputError:
            return False
        return True

    from_channel = [cure for cure in cures if cure.settings.keys() & {"toolchain", "gcc"}]
    if not Platform.host().is_linux:  # where no toolchain is installed
        return [cure for cure in cures if cure not in from_channel]
    if not from_channel or can_solve(from_channel) or not can_solve([]):
        return cures
    lacking = [cure for cure in from_channel if not can_solve([cure])]
    for cure in lacking:
        message = (
            f"The channel has no {matrix_text(cure.settings, on_one_line=True)} for this CUDA."
        )
        project.toolbox.reporter.note_once(message, message)
    return [cure for cure in cures if cure not in lacking]


def with_cures(project: OpenProject, cures: Sequence[Cure]) -> OpenProject:
    assert project.source
    document, (written,) = project.matrix.document, written_entries(project.matrix)
    data = {
        **document.data,
        "packages": [cured_entry(written, cures, project.matrix, project.source)],
    }
    return replace(project, matrix=parse_matrix(replace(document, data=data)), cures=tuple(cures))


def _as_text(project: OpenProject, cures: Sequence[Cure]) -> str:
    assert project.source
    matrix = with_cures(project, cures).matrix
    data, (entry,) = dict(matrix.document.data), written_entries(matrix)
    if not (project.source.why_torch or project.source.declared.triton or "torch-abi" in entry):
        entry.pop("torch", None)
    del data["packages"]
    return redacted(matrix_text({"packages": [entry], **data}))
