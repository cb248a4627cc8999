"""A project's own GitHub workflows: what starts each, what its jobs run, and where it publishes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain, product
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._init.expressions import Context, filled, holds
from wheelmill._init.shell import UNKNOWN, Command, Found, Maybe, Repository, Shell, both
from wheelmill._project.document import Document, KeyPath, parse_document

PYPI, GITHUB, PAGES, ELSEWHERE = "PyPI", "a GitHub release", "GitHub Pages", "another server"
_TEST_PYPI, _FOLDER = "TestPyPI", ".github/workflows"
_MAX_DEPTH = 4
_ANY_INPUT = Found(UNKNOWN, "")
# An action counts as a command: its name, and then its inputs.
_PUBLISHES = {
    _TEST_PYPI: r"(pypi-publish|twine upload|uv publish)\b.*test\.?pypi",
    ELSEWHERE: r"\b(aws s3 (sync|cp)|gsutil( -m)? (cp|rsync)|rclone (copy|sync)) +(?!\w+://)"
    r"|(pypi-publish|twine upload|uv publish)\b.*-url[= ](?!\S*pypi\.org)",
    PYPI: r"gh-action-pypi-publish|\btwine upload|\b(uv|poetry|hatch|flit|pdm|maturin) publish",
    GITHUB: r"\bgh release (create|upload)|action-gh-release|upload-release-(asset|action)"
    r"|/release-action|uploads\.github\.com|\bupload_url\b",
    PAGES: r"deploy-pages|actions-gh-pages|github-pages-deploy|mkdocs gh-deploy|\bmike deploy"
    r"|git push.*gh-pages",
}
_OURS = re.compile(r"\bnox\b.* (build-|publish|test-wheels)|\bwheelmill ")
_LIST_IN_A_SCRIPT = re.compile(
    r"""(?<![\w-])([\w-]++)\\?['"]?\s*(?:[=:]|in )\s*@?[\[(]([\w\s.,'"\\+-]+)[\])]"""
)


@dataclass(frozen=True)
class Run:
    """One job, with one set of its matrix's values."""

    job: str
    where: str
    runner: str
    values: Mapping[str, Found]  # the matrix's, and the inputs of a workflow that is called
    commands: tuple[Command, ...]
    needs: tuple[str, ...]
    caveats: tuple[str, ...]  # on what could not be read of it

    def places(self) -> Iterator[tuple[str, str]]:
        """Where it publishes, and the line that does."""
        for command in self.commands:
            matching = (p for p, pattern in _PUBLISHES.items() if re.search(pattern, command.text))
            if place := next(matching, None):
                yield place, command.where


@dataclass(frozen=True)
class Workflow:
    path: str
    events: tuple[str, ...]
    tags: tuple[Found, ...]  # the patterns of the tags that start it
    schedule: Found | None
    runs: tuple[Run, ...]  # in a release
    places: Mapping[str, str]  # where it publishes, and the line that does
    publishes_on_schedule: bool

    def starts_on(self, tag: str) -> bool:
        """Drafting a release on GitHub makes its tag too."""
        # GitHub's + repeats the character before it.
        patterns = [(each.text[0] != "!", each.text.lstrip("!")) for each in self.tags if each.text]
        matching = [yes for yes, text in patterns if fnmatchcase(tag, text.replace("+", "*"))]
        return "release" in self.events or matching[-1:] == [True]


def read_workflows(root: Path) -> tuple[list[Workflow], list[str]]:
    """All but wheelmill's own, and a note on each that cannot be read."""
    workflows, notes = [], []
    for path in sorted((root / _FOLDER).glob("*.y*ml")):
        name = path.relative_to(root).as_posix()
        try:
            workflow = _Reader(Repository(root), name).workflow()
        except (InputError, RecursionError) as error:
            cause = str(error).partition(". ")[0].removeprefix(f"{name}:").rstrip(".")
            notes.append(
                f"{name} cannot be read ({re.sub(r'^(?=[0-9])', 'line ', cause.strip())}), so "
                "nothing is taken from it. Check yourself whether it builds or publishes wheels."
            )
            continue
        if not any(_OURS.search(each.text) for run in workflow.runs for each in run.commands):
            workflows.append(workflow)
    return workflows, notes


def publishing_workflows(root: Path) -> list[Workflow]:
    """The project's own that send files anywhere, its Pages site included."""
    return [workflow for workflow in read_workflows(root)[0] if workflow.places]


def table(value: object) -> Mapping[str, object]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value] if value else []


def _text(value: object) -> str:
    return value if isinstance(value, str) else " ".join(map(_text, _items(value)))


def _items(value: object) -> list[object]:
    return list(value.values()) if isinstance(value, dict) else _list(value)


@lru_cache(maxsize=16)  # a workflow is called once for each cell of a matrix
def _parsed(text: str, name: str) -> Document:
    return parse_document(text.encode(), Path(name))


class _Reader:
    def __init__(self, repository: Repository, name: str, depth: int = 0) -> None:
        if (text := repository.read(name)) is None:
            message = "it is larger than 1 MB, or no file of this repository"
            raise InputError("cannot-read", message)
        repository.spend(len(text) // 1000)
        self._repository, self._name, self._depth = repository, name, depth
        self._lines = text.splitlines()
        self._document = _parsed(text, name)

    def _at(self, *location: str | int) -> object:
        value: object = self._document.data
        for key in location:
            value = _list(value)[key] if isinstance(key, int) else table(value).get(key)
        return value

    def _found(self, location: KeyPath, context: Context) -> dict[str, Found]:
        return {
            key: Found(filled(_text(value), context), self._document.where((*location, key)))
            for key, value in table(self._at(*location)).items()
        }

    def workflow(self) -> Workflow:
        on = self._at("on")
        events = tuple(map(_text, on if isinstance(on, dict) else _list(on)))
        tags = [
            Found(_text(pattern), self._document.where(("on", event, "tags")))
            for event in ("push", "create")
            for pattern in _list(self._at("on", event, "tags"))
        ]
        filters = {"tags", "branches", "branches-ignore"} & table(self._at("on", "push")).keys()
        if ("push" in events and not filters) or ("create" in events and not tags):
            tags.append(Found("**", self._document.where(("on",))))
        crons = [_text(table(each).get("cron")) for each in _list(self._at("on", "schedule"))]
        schedule = Found(crons[0], self._document.where(("on", "schedule", 0))) if crons else None
        # Which of several starts a release is not known, but none of them is a pull request.
        starts = [e for e in ("release", "push", "create", "workflow_dispatch") if e in events]
        by_event = [self._runs_on(event, {}) for event in starts or events[:1]]
        scheduled = self._runs_on("schedule", {}) if crons else []
        # Whoever starts it by hand may choose to publish.
        inputs = dict.fromkeys(table(self._at("on", "workflow_dispatch", "inputs")), _ANY_INPUT)
        by_hand = self._runs_on("workflow_dispatch", inputs) if inputs else []
        places = dict(p for run in chain(by_hand, scheduled, *by_event) for p in run.places())
        runs = max(map(tuple, by_event), key=len) if by_event else ()
        is_nightly = any(place != PAGES for run in scheduled for place, _ in run.places())
        return Workflow(self._name, events, tuple(tags), schedule, runs, places, is_nightly)

    def _runs_on(self, event: str, inputs: Mapping[str, Found]) -> list[Run]:
        return list(self.runs({"github.event_name": event}, inputs))

    def runs(self, outer: Context, given: Mapping[str, Found]) -> Iterator[Run]:
        inputs = {
            name: Found(_text(default), self._document.where(("on", event, "inputs", name)))
            for event in ("workflow_dispatch", "workflow_call")
            for name, spec in table(self._at("on", event, "inputs")).items()
            if (default := table(spec).get("default"))
        } | dict(given)
        outer = {**outer, **_named("inputs", inputs), **_named("github.event.inputs", inputs)}
        for job in table(self._at("jobs")):
            if holds(_text(self._at("jobs", job, "if")), outer) is not False:
                cells, caveats = self._cells(job, outer)
                for cell in cells:
                    self._repository.spend()
                    context = {**outer, "matrix": UNKNOWN if caveats else ""}
                    context |= _named("matrix", cell)
                    yield from self._job(job, context, inputs | cell, caveats)

    def _cells(self, job: str, context: Context) -> tuple[list[dict[str, Found]], tuple[str, ...]]:
        """By GitHub's rules for `include` and `exclude`."""
        location = ("jobs", job, "strategy", "matrix")
        matrix, caveats = self._at(*location), []

        def entries(key: str) -> list[dict[str, Found]]:
            places = ((*location, key, n) for n in range(len(_list(table(matrix).get(key)))))
            return [self._flat(place, context) for place in places]

        axes = {
            key: [{".".join(filter(None, (key, k))): v for k, v in e.items()} for e in entries(key)]
            for key in table(matrix)
            if key not in ("include", "exclude")
        }
        texts = [matrix, *table(matrix).values()]
        if any(isinstance(text, str) and "${{" in text for text in texts):
            where = self._document.where(location)
            axes |= (guessed := self._lists_of_earlier_jobs(job))
            taken = f"init took the lists {', '.join(guessed)} from that script, and no exclusion"
            caveats.append(
                f"{where}: A script computes this matrix, and "
                f"{taken if guessed else 'init cannot tell its values'}. Compare the two."
            )
        self._repository.spend(math.prod(map(len, axes.values())))
        cells = [
            {k: v for part in parts for k, v in part.items()} for parts in product(*axes.values())
        ]
        for entry in filter(None, entries("exclude")):
            self._repository.spend(len(cells) // 10)
            cells = [cell for cell in cells if not _agrees(cell, entry)]
        original, added = cells if axes else [], []
        for entry in entries("include"):
            self._repository.spend(len(cells) // 10)
            own = {key: value for key, value in entry.items() if key.split(".")[0] in axes}
            for cell in (fitting := [cell for cell in original if _agrees(cell, own)]):
                cell.update({key: value for key, value in entry.items() if key not in own})
            added += [] if fitting else [entry]
        return [*original, *added] or [{}], tuple(caveats)

    def _flat(self, location: KeyPath, context: Context) -> dict[str, Found]:
        """By the dotted path of each value. A plain one has the empty path."""
        value = self._at(*location)
        if isinstance(value, str):
            return {"": Found(filled(value, context), self._document.where(location))}
        return {
            ".".join(filter(None, (str(key), path))): found
            for key in (value if isinstance(value, dict) else range(len(_list(value))))
            for path, found in self._flat((*location, key), context).items()
        }

    def _lists_of_earlier_jobs(self, job: str) -> dict[str, list[dict[str, Found]]]:
        """Those that are written out, as in JSON, Python or PowerShell, and that this job uses."""
        lists: dict[str, list[dict[str, Found]]] = {}
        used = re.findall(r"matrix\.([\w-]+)", _text(self._at("jobs", job)))
        for earlier in map(_text, _list(self._at("jobs", job, "needs"))):
            where, script = self._document.where(("jobs", earlier)), self._at("jobs", earlier)
            for name, items in _LIST_IN_A_SCRIPT.findall(_text(script)):
                keys = [key for key in used if name.lower() in (key, f"{key}s", f"{key}es")]
                if keys or re.match(r"(?i)(cu|cuda|torch|python)_vers", name):
                    key, texts = [*keys, name][0], re.findall(r"[\w.+-]+", items)
                    lists.setdefault(key, [{key: Found(text, where)} for text in texts])
        return lists

    def _job(
        self, job: str, context: Context, values: dict[str, Found], caveats: tuple[str, ...]
    ) -> Iterator[Run]:
        at, where = ("jobs", job), self._document.where(("jobs", job))
        needs = tuple(map(_text, _list(self._at(*at, "needs"))))
        if called := _text(self._at(*at, "uses")):
            if not called.startswith("./") or self._depth >= _MAX_DEPTH:
                command = Command(called, where, called, True, {})
                values |= self._found((*at, "with"), context)
                caveat = f"{where}: This job runs a workflow that init cannot read."
                yield Run(job, where, "", values, (command,), needs, (*caveats, caveat))
                return
            reader = _Reader(self._repository, called.removeprefix("./"), self._depth + 1)
            outer = {key: text for key, text in context.items() if key.startswith("github.event_")}
            for run in reader.runs(outer, self._found((*at, "with"), context)):
                merged = values | {k: v for k, v in run.values.items() if k not in values}
                yield replace(run, values=merged, caveats=(*caveats, *run.caveats))
            return
        runner = filled(_text(self._at(*at, "runs-on")), context)
        system = "Windows" if "win" in runner else "macOS" if "mac" in runner.lower() else "Linux"
        cpu = "ARM64" if re.search(r"(?i)\barm|aarch64", runner) else "X64"
        context = {**context, "runner.os": system, "runner.arch": cpu}
        variables = {"RUNNER_OS": Found(system, where), "RUNNER_ARCH": Found(cpu, where)}
        for location in (("env",), (*at, "env")):
            variables |= self._found(location, context)
        commands = [_setting(name, found) for name, found in variables.items()]
        if image := filled(_text(self._at(*at, "container")), context):
            commands.append(Command(image, self._document.where((*at, "container")), "", True, {}))
        defaults = {**table(self._at("defaults", "run")), **table(self._at(*at, "defaults", "run"))}
        defaults.setdefault("shell", "pwsh" if system == "Windows" else "bash")
        commands += self._steps((*at, "steps"), context, variables, defaults, True)
        yield Run(job, where, runner, values, tuple(commands), needs, caveats)

    def _steps(
        self,
        location: KeyPath,
        context: Context,
        variables: dict[str, Found],
        defaults: Mapping[str, object],
        outer: Maybe,
    ) -> Iterator[Command]:
        """`variables` gains those that a step hands on to the later ones."""
        for number, each in enumerate(_list(self._at(*location))):
            self._repository.spend()
            at, step = (*location, number), {**defaults, **table(each)}
            context = {**context, **_named("env", variables)}
            if (runs := both(outer, holds(_text(step.get("if")), context))) is False:
                continue
            own, where = self._found((*at, "env"), context), self._document.where(at)
            yield from (_setting(name, found, bool(runs)) for name, found in own.items())
            context = {**context, **_named("env", own)}
            if action := _text(step.get("uses")):
                inputs = self._found((*at, "with"), context)
                text = " ".join([action, *(f"{key}={found.text}" for key, found in inputs.items())])
                yield Command(text, where, action, bool(runs), variables | own)
                yield from self._local_action(action, context, inputs, variables, runs)
                continue
            script = filled(_text(step.get("run")), context)
            if folder := filled(_text(step.get("working-directory")), context):
                own["PWD"] = Found(folder, where)
            shell, first = Shell(self._repository, variables | own), self._first_line((*at, "run"))
            if re.match(r"(?i)pwsh|powershell|cmd|python", _text(step["shell"])):
                shell.skim(script, self._name, first)
            else:
                shell.read(script, self._name, first, runs)
            variables |= shell.for_later_steps
            yield from shell.commands

    def _local_action(
        self,
        action: str,
        context: Context,
        given: Mapping[str, Found],
        variables: dict[str, Found],
        runs: Maybe,
    ) -> Iterator[Command]:
        for name in (f"{action[2:].rstrip('/')}/action.{ending}" for ending in ("yml", "yaml")):
            if action.startswith("./") and self._depth < _MAX_DEPTH and self._repository.read(name):
                reader = _Reader(self._repository, name, self._depth + 1)
                specs = table(reader._at("inputs")).items()
                usual = {f"inputs.{k.lower()}": _text(table(v).get("default")) for k, v in specs}
                inner = {**context, **usual, **_named("inputs", given)}
                yield from reader._steps(("runs", "steps"), inner, variables, {"shell": ""}, runs)

    def _first_line(self, location: KeyPath) -> int:
        number = self._document.lines.get(location, 1)
        is_block = re.search(r":\s*[|>][-+]?\s*(#.*)?$", "".join(self._lines[number - 1 : number]))
        return number + bool(is_block)


def _named(prefix: str, values: Mapping[str, Found]) -> dict[str, str]:
    return {f"{prefix}.{key.lower()}": found.text for key, found in values.items()}


def _setting(name: str, found: Found, is_sure: bool = True) -> Command:
    return Command(f"{name}={found.text}", found.where, "", is_sure, {})


def _agrees(cell: Mapping[str, Found], entry: Mapping[str, Found]) -> bool:
    return all(
        key in cell and cell[key].text == found.text != UNKNOWN for key, found in entry.items()
    )
