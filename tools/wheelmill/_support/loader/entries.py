"""The files that Python code loads or runs itself, and what has happened by then."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from enum import IntEnum
from fnmatch import fnmatchcase

from wheelmill._support.libraries import stem
from wheelmill._wheel.facts import ANYTHING, Certainty, Facts, Step, is_for_import, module_name
from wheelmill._wheel.imports import is_familiar

_SHORTEST_PREFIX = 4


class Reach(IntEnum):
    """How surely importing the package loads a file."""

    NEVER = 0  # a plugin or a helper
    ON_REQUEST = 1  # a module or a command that users can ask for by name
    POSSIBLE = 2  # under a condition, or with its failure caught
    LIKELY = 3  # not certain, but the package has nothing else to load
    CERTAIN = 4


@dataclass(frozen=True)
class Earlier:
    """What the process may have done before a load."""

    paths: frozenset[str] = frozenset()  # the wheel's own files that it loaded
    modules: frozenset[str] = frozenset()  # top-level ones of other distributions
    words: frozenset[str] = frozenset()  # that reached loads of other files
    siblings: frozenset[str] = frozenset()  # names of the files that the same call may load
    is_whole: bool = True  # False where code that was not followed runs first

    @property
    def has_strangers(self) -> bool:
        """Whether a package was imported that may load libraries of which we know nothing."""
        return not all(map(is_familiar, self.modules))

    def may_have_loaded(self, name: str) -> bool:
        if name in self.siblings or ANYTHING in self.words:
            return True
        return bool(_named_by(self.words, [name]))


@dataclass(frozen=True)
class Entry:
    path: str
    reach: Reach
    earlier: Earlier


def entries_of(facts: Facts) -> list[Entry]:
    """Each file that the import asks for, and each other that no library of the wheel needs."""
    shared = [library.path for library in facts.libraries if library.role == "shared"]
    shared += [file.path for file in facts.unread if file.is_placeholder]
    programs = [library.path for library in facts.libraries if library.role == "executable"]
    main = [row for steps in facts.main_traces for row in _follow(facts, steps, shared, programs)]
    # Of a compiled module with no package around it, users are told what to import first.
    bare = {steps[0].path for steps in facts.main_traces}.intersection(shared)
    bare -= {path for _, path, _ in main}
    is_any_certain = bare or any(certainty == Certainty.ALWAYS for certainty, _, _ in main)
    reach_of = {
        Certainty.ALWAYS: Reach.CERTAIN,
        Certainty.MAYBE: Reach.POSSIBLE if is_any_certain else Reach.LIKELY,
        Certainty.GUARDED: Reach.POSSIBLE,
    }
    entries = [Entry(path, reach_of[certainty], earlier) for certainty, path, earlier in main]
    for steps in (steps for steps in facts.traces.values() if steps not in facts.main_traces):
        rows = _follow(facts, steps, shared, programs)
        entries += (Entry(path, Reach.ON_REQUEST, earlier) for _, path, earlier in rows)

    needed = {name for library in facts.libraries for name in library.needed}
    compiled, taken = set(facts.modules.values()), {entry.path for entry in entries}
    roots = [p for p in shared if p not in taken and (p in compiled or _name(p) not in needed)]
    mains = set() if main or bare else set(_main_files(facts, roots or programs))
    later = _after_import(facts, entries)
    for path in (*roots, *(path for path in programs if path not in taken)):
        reach = Reach.NEVER
        if path in bare:
            reach = Reach.CERTAIN
        elif path in mains and is_for_import(path):
            reach = Reach.LIKELY
        elif (path in compiled and is_for_import(path)) or ".data/scripts/" in path:
            reach = Reach.ON_REQUEST
        entries.append(Entry(path, reach, later))
    return entries


def _follow(
    facts: Facts, steps: Sequence[Step], shared: Sequence[str], programs: Sequence[str]
) -> Iterator[tuple[Certainty, str, Earlier]]:
    by_module: dict[str | None, list[str]] = {}
    for path in shared:
        by_module.setdefault(module_name(path), []).append(path)
    own = {name.partition(".")[0] for name in facts.modules}
    earlier = Earlier()
    for step in steps:
        if step.kind == "import":
            (module,) = step.words
            is_python = facts.modules.get(module, "").endswith(".py")
            paths = [] if is_python else by_module.get(module, [])
            if "." not in module and module not in own:
                earlier = replace(earlier, modules=earlier.modules | step.words)
        else:
            paths = _named_by(step.words, programs if step.kind == "run" else shared)
        certainty = step.certainty
        if step.kind != "import" and paths and not _is_plain_choice(step.words, paths):
            certainty = min(certainty, Certainty.MAYBE)
        # A loop may come to them in any order.
        siblings = paths if step.kind == "load" and ANYTHING in step.words else ()
        before = replace(earlier, siblings=frozenset(map(_name, siblings)))
        yield from ((certainty, path, before) for path in paths if path != step.path)
        if step.kind == "load" and (not paths or ANYTHING in step.words):
            earlier = replace(earlier, words=earlier.words | step.words)
        if paths and step.kind != "run":
            earlier = replace(earlier, paths=earlier.paths.union(paths))


def _named_by(words: Set[str], paths: Sequence[str]) -> list[str]:
    """The files that these pieces of a path spell most exactly."""
    names = {_name(word) for word in words if word != ANYTHING}
    if exact := [path for path in paths if _name(path) in names]:
        return exact
    stems = {stem(name.partition(".")[0]) for name in names if name.partition(".")[0]}
    patterns = [name for name in names if "*" in name]
    patterns += [f"{name}*" for name in names if len(name) >= _SHORTEST_PREFIX]
    return [
        path
        for path in paths
        if stem(_name(path).partition(".")[0]) in stems
        or any(fnmatchcase(_name(path), pattern) for pattern in patterns)
    ]


def _is_plain_choice(words: Set[str], paths: Sequence[str]) -> bool:
    """Whether the words leave no doubt that this one file is meant."""
    names = set(map(_name, words))
    is_other_named = any(".so" in name.removeprefix(".so") for name in names - {"*.so"})
    return len(paths) == 1 and (_name(paths[0]) in names or not is_other_named)


def _main_files(facts: Facts, paths: Sequence[str]) -> Sequence[str]:
    """No load was seen. What the package is about, unless other modules are there to load it."""
    steps = [step for steps in facts.main_traces for step in steps]
    imported = {name for step in steps if step.kind == "import" for name in step.words}
    ran = {facts.modules[name] for name in imported & facts.modules.keys()}
    rest = (path for path in facts.modules.values() if path.endswith(".py") and path not in ran)
    if not any(map(is_for_import, rest)):
        return paths
    names = {_name(w) for file in facts.python_files if file.path in ran for w in file.load_words}
    return [path for path in paths if _name(path) in names]


def _after_import(facts: Facts, entries: Sequence[Entry]) -> Earlier:
    steps = [step for steps in facts.traces.values() for step in steps]
    own = {name.partition(".")[0] for name in facts.modules}
    tops = {name for step in steps if step.kind == "import" for name in step.words}
    words = [step.words for step in steps if step.kind == "load"]
    words += (file.load_words for file in facts.python_files)
    return Earlier(
        paths=frozenset(entry.path for entry in entries),
        modules=frozenset(name for name in tops - own if "." not in name),
        words=frozenset().union(*words),
        is_whole=False,
    )


def _name(path: str) -> str:
    return path.rpartition("/")[2]
